"""Operators that read or write where a tensor of indices says. Every index is checked first."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from keelrl._capture._expressions import Expression, UnsupportedError, Value, cast, load, where
from keelrl._capture._lowering import Lowering, rule
from keelrl._capture._trace import View


def checked(lowering: Lowering, index: View, low: int, high: int, *others: View) -> None:
    values = cast(index, torch.int64)
    lowering.require((values >= low) & (values < high), index.shape, index, *others)


def along(x: View, dim: int, index: View) -> tuple[View, Expression]:
    """As in `gather`: `x` at the shape of `index`, and how far each element lies from there."""
    if not x.ndim or x.ndim != index.ndim:
        raise UnsupportedError
    axis = dim % x.ndim
    strides = tuple(0 if n == axis else stride for n, stride in enumerate(x.strides))
    offset = cast(index, torch.int64) * x.strides[axis]
    return x._replace(shape=index.shape, strides=strides), offset


def indexed(
    lowering: Lowering, x: View, indices: Sequence[View | None], *, wraps: bool
) -> tuple[View, Expression]:
    """The same for `x[indices]`. With `wraps`, a negative index counts from the end."""
    given = {axis: index for axis, index in enumerate(indices) if index is not None}
    if not x.ndim or any(i.dtype not in (torch.int64, torch.int32) for i in given.values()):
        raise UnsupportedError
    shape = np.broadcast_shapes(*(index.shape for index in given.values()))
    rest = x.permute([axis for axis in range(x.ndim) if axis not in given])
    first = min(given) if max(given) - min(given) < len(given) else 0  # NumPy's rule
    view = rest.unsqueeze(*range(first, first + len(shape)))
    view = view.expand((*rest.shape[:first], *shape, *rest.shape[first:]))

    offsets = []
    for axis, index in given.items():
        size = x.shape[axis]
        checked(lowering, index, -size if wraps else 0, size, *given.values())
        trailing = range(index.ndim, index.ndim + rest.ndim - first)
        values = cast(index.unsqueeze(*trailing), torch.int64)
        offsets.append(
            (where(values < 0, values + size, values) if wraps else values) * x.strides[axis]
        )
    return view, sum(offsets[1:], offsets[0])


def start_from(lowering: Lowering, out: View, x: View, *sources: Any) -> None:
    if any(isinstance(source, View) and source.overlaps(out) for source in sources):
        raise UnsupportedError
    if out != x:
        lowering.store(out, x)


def put(lowering: Lowering, view: View, offset: Expression, value: Value, *, add: bool) -> None:
    lowering.scatter(view, offset, load(view, offset) + value if add else cast(value, view.dtype))


@rule("gather")
def _gather(lowering: Lowering, out: View, x: View, dim: int, index: View, **_: Any) -> None:
    view, offset = along(x, dim, index)
    checked(lowering, index, 0, x.shape[dim])
    lowering.store(out, load(view, offset))


@rule("scatter.src", "scatter.value")
def _scatter(
    lowering: Lowering, out: View, x: View, dim: int, index: View, source: Any, add: bool = False
) -> None:
    view, offset = along(out, dim, index)
    if isinstance(source, View) and source.ndim != index.ndim:
        raise UnsupportedError
    checked(lowering, index, 0, out.shape[dim])
    start_from(lowering, out, x, index, source)
    source = source._replace(shape=index.shape) if isinstance(source, View) else source
    put(lowering, view, offset, source, add=add)


@rule("scatter_add")
def _scatter_add(
    lowering: Lowering, out: View, x: View, dim: int, index: View, source: View
) -> None:
    _scatter(lowering, out, x, dim, index, source, add=True)


@rule("index")
def _index(lowering: Lowering, out: View, x: View, indices: list[View | None]) -> None:
    lowering.store(out, load(*indexed(lowering, x, indices, wraps=True)))


@rule("index_put", "_index_put_impl")
def _index_put(
    lowering: Lowering, out: View, x: View, indices: list[Any], values: View, add: bool, *_: Any
) -> None:
    mask, *others = indices
    if mask is not None and mask.dtype == torch.bool and not (others or add or values.ndim):
        mask = mask.unsqueeze(*range(mask.ndim, x.ndim))
        lowering.store(out, where(load(mask), values, x))
        return
    view, offset = indexed(lowering, out, indices, wraps=True)
    if values.ndim > view.ndim:
        raise UnsupportedError
    start_from(lowering, out, x, values, *indices)
    put(lowering, view, offset, values, add=add)


def _rows(
    lowering: Lowering, x: View, dim: int, index: View, *, wraps: bool = False
) -> tuple[View, Expression]:
    if not x.ndim or index.ndim != 1:
        raise UnsupportedError
    return indexed(lowering, x, [*[None] * (dim % x.ndim), index], wraps=wraps)


@rule("index_select")
def _index_select(lowering: Lowering, out: View, x: View, dim: int, index: View) -> None:
    lowering.store(out, load(*_rows(lowering, x, dim, index)))


@rule("index_add")
def _index_add(
    lowering: Lowering, out: View, x: View, dim: int, index: View, source: View, alpha: float = 1
) -> None:
    view, offset = _rows(lowering, out, dim, index)
    start_from(lowering, out, x, index, source)
    put(lowering, view, offset, load(source) * alpha, add=True)


@rule("index_fill.int_Scalar")
def _index_fill(
    lowering: Lowering, out: View, x: View, dim: int, index: View, value: float
) -> None:
    view, offset = _rows(lowering, out, dim, index, wraps=True)
    start_from(lowering, out, x, index)
    put(lowering, view, offset, value, add=False)


@rule("embedding")
def _embedding(lowering: Lowering, out: View, weight: View, index: View, *_: Any) -> None:
    lowering.store(out, load(*indexed(lowering, weight, [index], wraps=False)))


@rule("embedding_dense_backward")
def _embedding_backward(
    lowering: Lowering, out: View, grad: View, index: View, _rows: int, padding: int, by_count: bool
) -> None:
    if by_count:
        raise UnsupportedError
    view, offset = indexed(lowering, out, [index], wraps=False)
    lowering.store(out, 0)
    is_padding = cast(index.unsqueeze(index.ndim), torch.int64).equals(padding)
    put(lowering, view, offset, where(is_padding, 0, grad), add=True)
