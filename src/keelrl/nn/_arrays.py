"""Checks and converts the arrays that a policy takes and gives."""

from typing import Any

import numpy as np
from torch import Tensor

from keelrl import tree
from keelrl.errors import NAN_ACTIONS, DivergedError
from keelrl.nn._encoders import is_image
from keelrl.records import Array
from keelrl.specs import Box, Leaf, Spec
from keelrl.tree import Tree


def checked_obs(obs: Tree, obs_spec: Spec, specs: Tree) -> Tree:
    """A user's batch, as arrays. `specs` are those of the leaves of `obs_spec`."""
    spec = tree.leaves(specs)[0]
    try:
        shape = tree.leaves(tree.map_leaves(_as_array, specs, obs))[0].shape
    except (LookupError, TypeError, ValueError):
        shape = (1,)  # the cast below names what is wrong
    if not shape or shape == spec.shape:
        how = "np.asarray(obs)[None]"
        if isinstance(specs, (dict, tuple)):
            how = "keelrl.tree.map_leaves(lambda part: np.asarray(part)[None], obs)"
        raise ValueError(
            f"act takes a batch of observations, but got a single one. Give it an axis: {how}"
        )
    obs = obs_spec.cast(obs, shape[:1], name="obs")
    for name, leaf in tree.named_leaves(obs, "obs"):
        if leaf.dtype.kind == "f" and not np.isfinite(leaf).all():
            raise ValueError(f"{name} holds NaN or an infinity. Give finite observations.")
    return obs


def _as_array(_spec: Leaf, leaf: Any) -> Array:
    return np.asarray(leaf)


def tensor_dtype(spec: Leaf) -> type:
    if not isinstance(spec, Box):
        return np.int64
    return np.uint8 if is_image(spec) and spec.dtype == np.uint8 else np.float32


def action_array(spec: Leaf, action: Tensor) -> Array:
    array: Array = action.cpu().numpy().astype(spec.dtype)
    if array.dtype.kind == "f" and np.isnan(array).any():
        raise DivergedError(NAN_ACTIONS)
    if array.dtype == np.float64:  # whose bounds float32 may be unable to meet
        np.clip(array, spec.low, spec.high, out=array)
    return array


def cleared_state(state: Any, starts: Any, shape: tuple[int, int]) -> Array:
    """A checked copy of `state`, with zeros in the rows that start an episode."""
    cleared = np.array(state, np.float32)
    if cleared.shape != shape or not np.isfinite(cleared).all():
        raise ValueError(
            f"state must be finite and of shape {shape}, but its shape is {cleared.shape}. Begin "
            f"with policy.initial_state({shape[0]}), and then pass on what step returns."
        )
    if starts is not None:
        flags = np.asarray(starts)
        if flags.shape != shape[:1] or not np.isin(flags, (0, 1)).all():
            raise ValueError(
                f"starts must hold True or False for each of {shape[0]} observations, "
                f"but it is {starts!r}."
            )
        cleared[flags.astype(np.bool_)] = 0
    return cleared
