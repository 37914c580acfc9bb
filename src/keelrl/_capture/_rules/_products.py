"""Matrix products. Each is turned so that vectors run along its longest useful axis."""

import torch

from keelrl._capture._expressions import Expression, UnsupportedError, load
from keelrl._capture._kernels import PROCESSOR
from keelrl._capture._lowering import LEAST_SHARED_ELEMENTS, Lowering, rule
from keelrl._capture._nodes import Product
from keelrl._capture._trace import View

_LARGEST_RIGHT = 2**19  # elements; once that matrix outgrows the cache, BLAS does better
_LONG_ROW = 128  # elements
_MOST_BATCHES = 64
_FEWEST_ROWS_TO_TRANSPOSE = 4
_MANY_USES = 8  # of one right matrix, as along a sequence, which repay packing it once
_SWAP = 0, 2, 1


@rule("mm", "bmm")
def _multiply(lowering: Lowering, out: View, left: View, right: View) -> None:
    product(lowering, out, left, right, None)


@rule("mv")
def _multiply_vector(lowering: Lowering, out: View, matrix: View, vector: View) -> None:
    product(lowering, out.unsqueeze(1), matrix, vector.unsqueeze(1), None)


@rule("addmm", "baddbmm")
def _multiply_add(
    lowering: Lowering,
    out: View,
    start: View,
    left: View,
    right: View,
    beta: float = 1,
    alpha: float = 1,
) -> None:
    if beta != 1 or alpha != 1:
        raise UnsupportedError
    product(lowering, out, left, right, start.expand(out.shape))


def product(lowering: Lowering, out: View, left: View, right: View, start: View | None) -> None:
    """`out = start + left @ right`, with or without an axis of batches."""
    is_reused = lowering.reads[right] >= _MANY_USES
    if out.ndim == 2:
        out, left, right = (view.unsqueeze(0) for view in (out, left, right))
        start = start and start.unsqueeze(0)
    (batch, rows, columns), depth = out.shape, left.shape[2]
    is_large, has_few_rows = depth * columns > _LARGEST_RIGHT, _has_few_rows(left, right)
    if depth == lowering.tiled_rows:  # a weight's gradient, which is summed a tile at a time
        is_large &= rows * columns > _LARGEST_RIGHT
    if out.dtype != torch.float32 or (is_large and not has_few_rows) or batch > _MOST_BATCHES:
        raise UnsupportedError
    if any(view is not None and view.overlaps(out) for view in (left, right, start)):
        raise UnsupportedError

    parts = lowering.threads
    if (
        batch == 1 < parts
        and depth % parts == 0
        and depth >= 4 * max(rows, columns)
        and depth * max(rows, columns) >= parts * LEAST_SHARED_ELEMENTS
    ):
        # A weight's gradient: each thread sums over the samples that are in its own cache.
        partial = View.new((parts, rows, columns), out.dtype)
        lefts = left.select(0, 0).unflatten(1, parts).permute((1, 0, 2))
        product(lowering, partial, lefts, right.select(0, 0).unflatten(0, parts), None)
        _finish(lowering, out, lowering.reduce("add", load(partial), partial.shape, [0]), start)
    elif is_reused and not is_large and columns >= PROCESSOR.lanes and _is_plain(out, start):
        _tiled(lowering, out, left, right, start, is_reused=True)
    elif _suits_dot_products(left, right):
        if right.strides[1] != 1:
            right = _packed(lowering, right.permute(_SWAP)).permute(_SWAP)
        terms = load(left.unsqueeze(2)) * right.permute(_SWAP).unsqueeze(1)
        sums = lowering.reduce("add", terms, (batch, rows, columns, depth), [3])
        _finish(lowering, out.unsqueeze(3), sums, start and start.unsqueeze(3))
    elif has_few_rows or _has_few_columns(left, right):
        swapped = View.new((batch, columns, rows), out.dtype)
        _tiled(lowering, swapped, right.permute(_SWAP), left.permute(_SWAP), None)
        _finish(lowering, out, load(swapped.permute(_SWAP)), start)
    elif columns == 1 or _is_plain(out, start):
        _tiled(lowering, out, left, right, start)
    else:
        plain = View.new(out.shape, out.dtype)
        _tiled(lowering, plain, left, right, None)
        _finish(lowering, out, load(plain), start)


def _is_plain(*views: View | None) -> bool:
    return all(view is None or view.strides[2] == 1 for view in views)


def _suits_dot_products(left: View, right: View) -> bool:
    """Where the columns would fill few lanes, or transposing costs more than the product."""
    (_, rows, depth), columns = left.shape, right.shape[2]
    is_narrow = columns <= PROCESSOR.lanes // 4
    is_short = rows < _FEWEST_ROWS_TO_TRANSPOSE and right.strides[1] == 1
    return (is_narrow or is_short) and left.strides[2] == 1 and depth >= PROCESSOR.lanes


def _has_few_rows(left: View, right: View) -> bool:
    """As when acting: the observations are cheaper to transpose than the weights."""
    (_, rows, depth), columns = left.shape, right.shape[2]
    return rows <= 16 and right.strides[1] == 1 and depth * columns >= 2**14


def _has_few_columns(left: View, right: View) -> bool:
    """As in a first layer's gradient, whose rows are already consecutive."""
    rows, columns = left.shape[1], right.shape[2]
    return columns < rows and columns <= PROCESSOR.lanes // 2 and left.strides[1] == 1


def _finish(lowering: Lowering, out: View, value: Expression, start: View | None) -> None:
    lowering.store(out, value if start is None else value + start)


def _tiled(
    lowering: Lowering,
    out: View,
    left: View,
    right: View,
    start: View | None,
    *,
    is_reused: bool = False,
) -> None:
    if (
        left.strides[1] == 1 < _LONG_ROW < left.strides[2]
        and out.shape[2] >= 8 * PROCESSOR.tile_columns
    ):
        left = _packed(lowering, left)  # or each of many panels would read it across the grain
    result = Expression("product", torch.float32)
    panels = _panels(lowering, right, is_reused or left.shape[1] >= 64)
    lowering.emit(Product(out, left, panels, start, result))


def _panels(lowering: Lowering, right: View, is_read_often: bool) -> View:
    """`[batch, panels, depth, width]`, with consecutive columns.

    Long rows map to few of the cache's sets, so a wide matrix that is read often is copied too.
    """
    (batch, depth, columns), strides = right.shape, right.strides
    width = min(columns, PROCESSOR.tile_columns)
    shape = batch, -(-columns // width), depth, width
    is_scattered = strides[1] > _LONG_ROW and is_read_often
    if (strides[2] == 1 or columns == 1) and not is_scattered:
        return right._replace(shape=shape, strides=(strides[0], width, strides[1], 1))
    key = right.unsqueeze(0)  # apart from the same matrix's plain copy
    if key not in lowering.rearranged:
        packed, whole = View.new(shape, right.dtype), columns // width
        panels = right.narrow(2, 0, whole * width).unflatten(2, whole).permute((0, 2, 1, 3))
        lowering.store(packed.narrow(1, 0, whole), panels)
        if rest := columns % width:
            lowering.store(
                packed.select(1, whole).narrow(2, 0, rest), right.narrow(2, columns - rest, rest)
            )
        lowering.rearranged[key] = packed
    return lowering.rearranged[key]


def _packed(lowering: Lowering, matrix: View) -> View:
    if matrix not in lowering.rearranged:
        packed = View.new(matrix.shape, matrix.dtype)
        lowering.store(packed, matrix)
        lowering.rearranged[matrix] = packed
    return lowering.rearranged[matrix]
