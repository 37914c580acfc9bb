"""Checks what is given to a buffer, and brings it to the host for one that is kept there."""

import math
from typing import Any

import numpy as np

from keelrl import tree
from keelrl._arrays import is_tensor, to_numpy
from keelrl.records import Array
from keelrl.specs import Box, Spec
from keelrl.tree import Tree


def cast_to_host(spec: Spec, values: Tree, batch: tuple[int, ...], name: str) -> Tree:
    if (
        type(values) is np.ndarray
        and type(spec) is Box
        and values.dtype is spec.dtype
        and values.shape == batch + spec.shape
    ):
        return values  # the usual case, in which every call counts
    try:
        return spec._cast(values, batch, name)
    except (TypeError, RuntimeError):  # NumPy reads only plain tensors on the CPU by itself
        if not any(map(is_tensor, tree.leaves(values))):
            raise
    return spec._cast(tree.map_leaves(_on_host, values), batch, name)


def check_forms(ids: Any, errors: Any) -> None:
    """The dtypes and shapes of what `update_priorities` is given, as arrays or tensors."""
    if kind_of(ids) not in "iu" and 0 not in ids.shape:
        raise TypeError(f"ids must be integers, but their dtype is {ids.dtype}.")
    if kind_of(errors) not in "iuf":
        raise TypeError(f"errors must be numbers, but their dtype is {errors.dtype}.")
    if ids.ndim != 1 or errors.shape != ids.shape:
        raise ValueError(
            f"ids have shape {tuple(ids.shape)} and errors {tuple(errors.shape)}. "
            "Both must be [batch]."
        )


def kind_of(values: Any) -> str:
    """NumPy's letter for the kind of a dtype. A tensor of any integers has "i"."""
    if isinstance(values, np.ndarray):
        return str(values.dtype.kind)
    if values.is_floating_point():
        return "f"
    return "c" if values.is_complex() else "b" if str(values.dtype) == "torch.bool" else "i"


def finite_magnitudes(errors: Array) -> Array:
    magnitudes: Array = np.abs(errors, dtype=np.float64)
    if not math.isfinite(magnitudes[magnitudes.argmax()]):
        raise ValueError("errors holds NaN or an infinity. No priority was changed.")
    return magnitudes


def as_array(values: Any) -> Array:
    return values if type(values) is np.ndarray else np.asarray(_on_host(values))


def _on_host(leaf: Any) -> Any:
    return to_numpy(leaf.cpu()) if is_tensor(leaf) else leaf
