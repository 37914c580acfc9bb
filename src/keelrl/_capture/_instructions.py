"""Chooses the kernels for a loop or a product, and works out their arguments."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache
from typing import Literal

import numpy as np
import torch

from keelrl._capture._blocks import Instruction
from keelrl._capture._expressions import Expression, in_order, map_views
from keelrl._capture._kernels import (
    LONGEST_KNOWN_STRIDE,
    POLYNOMIALS,
    PROCESSOR,
    Access,
    DotKernel,
    Formula,
    LoopKernel,
    Operand,
    ProductKernel,
    Step,
    TransposeKernel,
)
from keelrl._capture._lowering import LEAST_SHARED_ELEMENTS
from keelrl._capture._nodes import Loop, Product
from keelrl._capture._trace import View

Addresses = Callable[[View], int]

_LANES = PROCESSOR.lanes
_PANEL_BYTES = 24 * 1024  # of a product's right matrix at a time
_LEAST_SHARED_PRODUCTS = 2**16  # multiplications for each thread
_UNROLL = 2  # steps of a product's depth in each turn of its loop
_SUMS_AT_ONCE = 4  # vectors of a reduction, which hide each other's latency


def shares(node: Loop | Product, threads: int) -> Sequence[Loop | Product]:
    """Parts of `node` that threads can do at once, each with the same rows from node to node."""
    if isinstance(node, Product):
        work = node.out.numel * max(node.left.shape[2], 8)
        axis = 0 if node.out.shape[0] > 1 else 1
        cuts = _cuts(node.out.shape[axis], min(threads, work // _LEAST_SHARED_PRODUCTS))
        return [_part_of_product(node, axis, *cut) for cut in cuts]
    kept = [axis for axis, stride in enumerate(node.outs[0].strides) if stride]
    if node.index is not None or not kept:
        return [node]
    parts = min(threads, math.prod(node.shape) // LEAST_SHARED_ELEMENTS)
    # Samples, and not the few outputs of a last layer. Partial sums have an axis for the threads.
    is_dot = node.reduction is not None and node.outs[0].strides[-1] == 0
    axis = max(kept, key=node.shape.__getitem__) if is_dot else kept[0]
    if len(cuts := _cuts(node.shape[axis], parts)) == 1:
        return [node]
    return [node.with_views(lambda view, cut=cut: view.narrow(axis, *cut)) for cut in cuts]  # type: ignore[misc]


def instructions(node: Loop | Product, address: Addresses) -> list[Instruction]:
    if isinstance(node, Product):
        return list(_for_product(node, address))
    return [*_transposes(node, address), *_dot_products(node, address)] or [
        _for_loop(node, address)
    ]


def _cuts(size: int, parts: int) -> list[tuple[int, int]]:
    """The start and length of each part: whole vectors, where there are enough."""
    length = -(-size // max(parts, 1))
    length += -length % _LANES if length >= 4 * _LANES else 0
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


class _Steps:
    """Expressions as a formula's steps, with the views and scalars that those refer to."""

    def __init__(self, outs: list[View], expressions: list[Expression]) -> None:
        self.views = {view: number for number, view in enumerate(outs)}
        self.scalars: list[int] = []
        self.number_of: dict[int, int] = {}
        self._steps: dict[Step, int] = {}
        for expression in expressions:
            source = -1
            if expression.view is not None:
                source = self.views.setdefault(expression.view, len(self.views))
            elif expression.primitive == "scalar":
                source = len(self.scalars)
                self.scalars.append(_bits(expression))
            inputs = tuple(self.number_of[id(part)] for part in expression.inputs)
            step = Step(expression.primitive, _name(expression.dtype), inputs, source)
            self.number_of[id(expression)] = self._steps.setdefault(step, len(self._steps))

    def __len__(self) -> int:
        return len(self._steps)

    def formula(self, lane_axis: int) -> Formula:
        operands = (Operand(_name(view.dtype), _access(view, lane_axis)) for view in self.views)
        return Formula(tuple(operands), tuple(self._steps))


def _access(view: View, axis: int) -> Access:
    if not any(view.strides):
        return "fixed"
    stride = view.strides[axis]
    if stride > LONGEST_KNOWN_STRIDE or (stride > 1 and view.dtype != torch.float32):
        return "strided"
    return stride or "repeated"


@cache
def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _bits(scalar: Expression) -> int:
    if not scalar.dtype.is_floating_point:
        return int(scalar.number)
    with np.errstate(over="ignore"):
        number = np.array(scalar.number, _name(scalar.dtype))
    return int(number.view(f"i{number.itemsize}"))


def _for_loop(loop: Loop, address: Addresses) -> Instruction:
    loop = _with_fewest_axes(loop)
    steps = _Steps(loop.outs, loop.expressions)
    vector_axis, lanes = _vectors(loop, steps)
    reduced = [bool(loop.reduction) and not stride for stride in loop.outs[0].strides]
    order = sorted(range(len(reduced)), key=lambda axis: (reduced[axis], axis == vector_axis))
    index = -1 if loop.index is None else steps.number_of[id(loop.index)]
    size = loop.shape[vector_axis]
    kernel = LoopKernel(
        steps.formula(vector_axis),
        tuple((n, steps.number_of[id(value)], index) for n, value in enumerate(loop.values)),
        rank=len(order),
        vector_axis=order.index(vector_axis),
        lanes=lanes,
        has_body=size >= lanes,
        has_tail=size % lanes > 0,
        reduction=loop.reduction,
        reduced_axes=sum(reduced),
    )
    words = [loop.shape[axis] for axis in order]
    for view in steps.views:
        words += [address(view), *(view.strides[axis] * view.dtype.itemsize for axis in order)]
    return Instruction(kernel, words + steps.scalars)


def _with_fewest_axes(loop: Loop) -> Loop:
    """Neighbouring axes become one where every view allows it. At least one is left."""
    views = loop.outs + [e.view for e in loop.expressions if e.view is not None]
    axes: list[int] = []
    shape: list[int] = []
    for axis, size in enumerate(loop.shape):
        if size == 1:
            continue
        if axes and all(view.strides[axes[-1]] == view.strides[axis] * size for view in views):
            axes[-1], shape[-1] = axis, shape[-1] * size
        else:
            axes, shape = [*axes, axis], [*shape, size]
    if not axes:
        return loop.with_views(lambda view: view.permute([]).unsqueeze(0))
    if len(axes) == len(loop.shape):
        return loop
    return loop.with_views(lambda view: view.permute(axes)._replace(shape=tuple(shape)))


def _vectors(loop: Loop, steps: _Steps) -> tuple[int, int]:
    """The axis along which vectors take the fewest instructions, and their lanes."""
    out, last = loop.outs[0], len(loop.shape) - 1
    if loop.index is not None:  # two lanes must never write to one place
        moves = any(e.view.strides[last] for e in in_order([loop.index]) if e.view is not None)
        return last, 1 if moves or not out.strides[last] else _LANES

    arithmetic = len(steps) + 20 * sum(e.primitive in POLYNOMIALS for e in loop.expressions)

    def cost(axis: int) -> float:
        moves = [_access(view, axis) for view in steps.views]
        memory = sum(
            3 * _LANES if m == "strided" else 2 * m for m in moves if m not in ("repeated", "fixed")
        )
        vectors = math.prod(loop.shape) / loop.shape[axis] * -(-loop.shape[axis] // _LANES)
        results = math.prod(n for n, stride in zip(out.shape, out.strides, strict=True) if stride)
        across_lanes = 12 * results if loop.reduction and not out.strides[axis] else 0
        return vectors * (arithmetic + memory) + across_lanes

    axis = min(range(last, -1, -1), key=cost)
    size, wide = loop.shape[axis], _SUMS_AT_ONCE * _LANES
    is_simple = len(steps) <= 4 and all(view.strides[axis] <= 1 for view in steps.views)
    if loop.reduction and is_simple and (size % wide == 0 or size > 4 * wide):
        return axis, wide
    return axis, size if size in (1, 2, 4, 8) and size < _LANES else _LANES


def _transposes(loop: Loop, address: Addresses) -> Iterator[Instruction]:
    """Nothing, unless `loop` only copies whole blocks of float32 across the diagonal."""
    out, source = loop.outs[0], loop.values[0].view
    if source is None or len(loop.expressions) > 1 or len(loop.outs) > 1 or loop.reduction:
        return
    if (
        out.dtype != torch.float32
        or out.ndim < 2
        or (out.strides[-1], source.strides[-2]) != (1, 1)
    ):
        return
    *batch, rows, columns = out.shape
    if rows % _LANES or columns % _LANES or math.prod(batch) > 64:
        return
    for indices in np.ndindex(*batch):
        to, of = out, source
        for index in indices:
            to, of = to.select(0, index), of.select(0, index)
        places = address(to), 4 * to.strides[0], address(of), 4 * of.strides[1]
        yield Instruction(TransposeKernel(), [rows // _LANES, columns // _LANES, *places])


def _dot_products(loop: Loop, address: Addresses) -> Iterator[Instruction]:
    """Nothing, unless `loop` only multiplies a float32 matrix with a few vectors."""
    out, term = loop.outs[0], loop.values[0]
    if loop.reduction != "add" or term.primitive != "mul" or len(loop.expressions) != 3:
        return
    factors = [part.view for part in term.inputs if part.view is not None]
    if len(factors) != 2 or out.dtype != torch.float32 or out.ndim < 2 or not all(out.strides[:-1]):
        return
    if out.shape[-1] % _LANES or any(view.strides[-1] != 1 for view in factors):
        return
    axis = max(range(out.ndim - 1), key=out.shape.__getitem__)
    vector, matrix = sorted(factors, key=lambda view: view.strides[axis])
    others = [n for n in range(out.ndim - 1) if n != axis]
    counts = [out.shape[n] for n in others]
    if vector.strides[axis] or out.shape[axis] < _LANES or math.prod(counts) > 64:
        return
    for indices in np.ndindex(*counts):
        to, of, by = (
            address(view)
            + 4 * sum(i * view.strides[n] for i, n in zip(indices, others, strict=True))
            for view in (out, matrix, vector)
        )
        words = [to, 4 * out.strides[axis], of, 4 * matrix.strides[axis], by]
        kernel = DotKernel(out.strides[axis] == 1)
        yield Instruction(kernel, [out.shape[axis], out.shape[-1] // _LANES, *words])


def _for_product(product: Product, address: Addresses) -> Iterator[Instruction]:
    """Each stretch of the depth adds to the one before, and the last one ends with the epilogue."""
    out, left, right = product.out, product.left, product.right
    (batches, rows, columns), (_, panels, depth, width) = out.shape, right.shape
    plain = _Steps([out], [Expression("product", torch.float32)])
    final = _Steps([out], in_order([product.epilogue]))
    most_depth = max(_PANEL_BYTES // (4 * max(right.strides[2], width)), 64)
    stretches = _cuts(depth, -(-depth // most_depth))
    orders: dict[int, Literal["rows", "depth"]] = {
        left.strides[1]: "rows",
        left.strides[2]: "depth",
    }
    whole, rest = divmod(rows, PROCESSOR.tile_rows)
    groups = [(0, whole, PROCESSOR.tile_rows), (rows - rest, 1, rest)]

    def place(view: View, *index: int) -> list[int]:
        offset = sum(i * stride for i, stride in zip(index, view.strides, strict=True))
        return [address(view) + 4 * offset, 4 * view.strides[-2]]

    for batch, panel, (first, length) in (
        (b, p, cut) for b in range(batches) for p in range(panels) for cut in stretches
    ):
        column = panel * width
        vectors, last_lanes = divmod(min(width, columns - column) - 1, _LANES)
        steps = final if first + length == depth else plain
        start = out if first else product.start
        formula = steps.formula(2)
        kernel = ProductKernel(
            rows=0,
            vectors=vectors + 1,
            is_ragged=last_lanes + 1 < _LANES,
            has_start=start is not None,
            left_order=orders.get(1, "neither"),
            unroll=_UNROLL if length % _UNROLL == 0 and length >= 16 else 1,
            epilogue=replace(formula, operands=(Operand("float32", 1), *formula.operands[1:])),
        )
        for row, tiles, height in groups:
            if tiles * height:
                words = [tiles, length, last_lanes + 1]
                words += [*place(left, batch, row, first), 4 * left.strides[2]]
                words += place(right, batch, panel, first, 0)
                for view in (start or out, *steps.views):
                    words += place(view, batch, row, column)
                yield Instruction(replace(kernel, rows=height), words + steps.scalars)
