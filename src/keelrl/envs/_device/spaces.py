"""One environment's specs, from what a simulator declares and from the tensors that it gives."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

from keelrl import tree
from keelrl._arrays import to_device
from keelrl.specs import (
    Box,
    Composite,
    Leaf,
    Spec,
    as_spec,
    frame_spec,
    is_shaped_as_stacks,
    leaf_specs,
)
from keelrl.tree import Tree


def observed_spec(obs: Tree, declared: Spec | None = None) -> Spec:
    """The spec of a row of `obs`, with the declared bounds for each part that fits them.

    Isaac Lab checks no observation against its space, so tasks give groups and sizes that they do
    not declare, and wrappers change them.
    """
    return as_spec(_observed(obs, None if declared is None else leaf_specs(declared)))


def without_batch_axis(spec: Spec, num_envs: int) -> Spec | None:
    """None if it has no such axis."""
    return frame_spec(spec) if is_shaped_as_stacks(spec, num_envs) else None


def fits(spec: Spec, obs: Tree) -> bool:
    """Whether each part of `spec` has the shape of a row of some part of `obs`."""
    shapes = {tuple(leaf.shape[1:]) for leaf in tree.leaves(obs)}
    return all(leaf.shape in shapes for leaf in tree.leaves(leaf_specs(spec)))


def clipping(spec: Spec, device: torch.device) -> Callable[[Tree], Tree]:
    """Brings continuous values within their bounds, for a simulator that insists on those."""

    def clip_of(leaf: Leaf) -> Callable[[Any], Any]:
        if leaf.dtype.kind != "f":
            return lambda values: values
        return partial(
            torch.clamp, min=to_device(leaf.low, device), max=to_device(leaf.high, device)
        )

    clips = tree.map_leaves(clip_of, leaf_specs(spec))
    return partial(tree.map_leaves, lambda clip, values: clip(values), clips)


def numpy_dtype(dtype: torch.dtype) -> Any:
    """Floats of fewer bits become float32."""
    if dtype.is_floating_point:
        return np.float64 if dtype == torch.float64 else np.float32
    return np.dtype(str(dtype).removeprefix("torch."))


def unbounded(shape: Any, dtype: torch.dtype) -> Box:
    return Box(-np.inf, np.inf, tuple(shape), numpy_dtype(dtype))


def _observed(obs: Tree, declared: Any) -> Any:
    if isinstance(obs, dict):
        parts = declared if isinstance(declared, dict) else {}
        return Composite({key: _observed(part, parts.get(key)) for key, part in obs.items()})
    if isinstance(obs, tuple):
        is_alike = isinstance(declared, tuple) and len(declared) == len(obs)
        return Composite(list(map(_observed, obs, declared if is_alike else [None] * len(obs))))
    has_shape = isinstance(declared, Spec) and getattr(declared, "shape", None) == obs.shape[1:]
    if has_shape and (declared.dtype.kind == "f" or not obs.is_floating_point()):
        return declared
    return unbounded(obs.shape[1:], obs.dtype)
