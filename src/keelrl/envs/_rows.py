"""Moves single environments' values into and out of a batch, faster than a cast of each tree."""

from collections.abc import Callable, Iterable
from itertools import repeat
from typing import Any, TypeAlias

import numpy as np
from numpy import ndarray

from keelrl.specs import Box, Composite, Discrete, MultiBinary, Spec
from keelrl.tree import Tree

# Does `batch[index] = value`, or returns False and leaves the value to `Spec.cast`, which may
# convert it or say what is wrong with it.
RowWriter: TypeAlias = Callable[[Tree, int, Any], bool]

_INTEGERS = {int, np.int64, np.int32}
_FLOATS = {np.dtype(np.float32), np.dtype(np.float64)}
_BYTES = {np.dtype(np.int8), np.dtype(np.uint8), np.dtype(np.bool_)}


def row_writer(spec: Any) -> RowWriter:
    if isinstance(spec, Composite):
        return _composite_writer(spec)
    if isinstance(spec, Discrete):
        return _integer_writer(spec)
    if isinstance(spec, MultiBinary):
        return _bits_writer(spec)
    return _box_writer(spec) if isinstance(spec, Box) else _integers_writer(spec)


def rows_of(batch: Tree, count: int) -> Iterable[Tree]:
    """`tree.take(batch, index)` for each index."""
    if isinstance(batch, dict):
        return [dict(zip(batch, row, strict=True)) for row in rows_of((*batch.values(),), count)]
    if isinstance(batch, tuple):
        parts = [rows_of(part, count) for part in batch]
        return zip(*parts, strict=True) if parts else repeat((), count)
    rows: Iterable[Tree] = batch
    return rows


def are_bits(array: Any) -> bool:
    """Whether an array has a dtype of one byte, and holds only zeros and ones."""
    return array.dtype in _BYTES and not array.tobytes().strip(b"\0\1")


def _composite_writer(spec: Composite) -> RowWriter:
    spaces: Any = spec.spaces
    kind, size = type(spaces), len(spaces)
    parts = [(key, row_writer(spaces[key])) for key in (spaces if kind is dict else range(size))]

    def write(batch: Tree, index: int, value: Any) -> bool:
        if type(value) is not kind or len(value) != size:
            return False
        try:
            for key, write_part in parts:
                if not write_part(batch[key], index, value[key]):
                    return False
        except KeyError:
            return False
        return True

    return write


def _box_writer(spec: Box) -> RowWriter:
    shape, dtypes = spec.shape, _FLOATS if spec.dtype in _FLOATS else {spec.dtype}

    def write(batch: Tree, index: int, value: Any) -> bool:
        if type(value) is ndarray and value.shape == shape and value.dtype in dtypes:
            batch[index] = value
            return True
        return False

    return write


def _integer_writer(spec: Discrete) -> RowWriter:
    start, stop = spec.start, spec.start + spec.n

    def write(batch: Tree, index: int, value: Any) -> bool:
        if type(value) in _INTEGERS and start <= value < stop:
            batch[index] = value
            return True
        return False

    return write


def _bits_writer(spec: MultiBinary) -> RowWriter:
    shape = spec.shape

    def write(batch: Tree, index: int, value: Any) -> bool:
        if type(value) is ndarray and value.shape == shape and are_bits(value):
            batch[index] = value
            return True
        return False

    return write


def _integers_writer(spec: Spec) -> RowWriter:
    def write(batch: Tree, index: int, value: Any) -> bool:
        if type(value) is not ndarray:
            return False
        try:
            batch[index] = spec.cast(value)
        except (TypeError, ValueError):
            return False
        return True

    return write
