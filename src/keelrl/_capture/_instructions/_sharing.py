"""Divides a large loop or product among threads."""

import math
from collections.abc import Sequence

from keelrl._capture._expressions import map_views
from keelrl._capture._instructions._steps import LANES, effort
from keelrl._capture._lowering import LEAST_SHARED_ELEMENTS
from keelrl._capture._nodes import Loop, Product
from keelrl._capture._trace import View

_LEAST_SHARED_PRODUCTS = 2**16  # multiplications for each thread


def shares(node: Loop | Product, threads: int) -> Sequence[Loop | Product]:
    """Parts of `node` that threads can do at once, each with the same rows from node to node."""
    if isinstance(node, Product):
        work = node.out.numel * max(node.left.shape[2], 8)
        axis = 0 if node.out.shape[0] > 1 else 1
        pieces = cuts(node.out.shape[axis], min(threads, work // _LEAST_SHARED_PRODUCTS))
        return [_part_of_product(node, axis, *cut) for cut in pieces]
    kept = [axis for axis, stride in enumerate(node.outs[0].strides) if stride]
    if node.index is not None or not kept:
        return [node]
    parts = min(threads, math.prod(node.shape) * effort(node) // (3 * LEAST_SHARED_ELEMENTS))
    # Samples, and not the few outputs of a last layer. Partial sums have an axis for the threads.
    is_dot = node.reduction is not None and node.outs[0].strides[-1] == 0
    axis = max(kept, key=node.shape.__getitem__) if is_dot else kept[0]
    if len(pieces := cuts(node.shape[axis], parts)) == 1:
        return [node]
    return [node.with_views(lambda view, cut=cut: view.narrow(axis, *cut)) for cut in pieces]  # type: ignore[misc]


def cuts(size: int, parts: int) -> list[tuple[int, int]]:
    """The start and length of each part: whole vectors, where there are enough."""
    length = -(-size // max(parts, 1))
    length += -length % LANES if length >= 4 * LANES else 0
    return [(start, min(length, size - start)) for start in range(0, size, length)]


def _part_of_product(product: Product, axis: int, start: int, length: int) -> Product:
    def part(view: View) -> View:
        return view.narrow(axis, start, length)

    return Product(
        part(product.out),
        part(product.left),
        product.right if axis else part(product.right),
        product.start and part(product.start),
        map_views([product.epilogue], part)[0],
    )
