"""Cuts a matrix product into tiles, and finds the loops that have faster kernels of their own."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Literal

import numpy as np
import torch

from keelrl._capture._blocks import Instruction
from keelrl._capture._expressions import Expression, in_order
from keelrl._capture._instructions._sharing import cuts
from keelrl._capture._instructions._steps import LANES, Addresses, Steps
from keelrl._capture._kernels import (
    PROCESSOR,
    DotKernel,
    Operand,
    ProductKernel,
    TransposeKernel,
)
from keelrl._capture._nodes import Loop, Product
from keelrl._capture._trace import View

_PANEL_BYTES = 24 * 1024  # of a product's right matrix at a time
_UNROLL = 2 if LANES == 16 else 4  # steps of a product's depth in each turn of its loop


def for_product(product: Product, address: Addresses) -> Iterator[Instruction]:
    """Each stretch of the depth adds to the one before, and the last one ends with the epilogue."""
    out, left, right = product.out, product.left, product.right
    (batches, rows, columns), (_, panels, depth, width) = out.shape, right.shape
    plain = Steps([out], [Expression("product", torch.float32)])
    final = Steps([out], in_order([product.epilogue]))
    most_depth = max(_PANEL_BYTES // (4 * max(right.strides[2], width)), 64)
    # A stretch stays in the cache for the next tile of rows, if there is one.
    stretches = cuts(depth, -(-depth // most_depth) if rows > PROCESSOR.tile_rows else 1)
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
        vectors, last_lanes = divmod(min(width, columns - column) - 1, LANES)
        steps = final if first + length == depth else plain
        start = out if first else product.start
        formula = steps.formula(2)
        kernel = ProductKernel(
            rows=0,
            vectors=vectors + 1,
            is_ragged=last_lanes + 1 < LANES,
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


def transposes(loop: Loop, address: Addresses) -> Iterator[Instruction]:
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
    if rows % LANES or columns % LANES or math.prod(batch) > 64:
        return
    for indices in np.ndindex(*batch):
        to, of = out, source
        for index in indices:
            to, of = to.select(0, index), of.select(0, index)
        places = address(to), 4 * to.strides[0], address(of), 4 * of.strides[1]
        yield Instruction(TransposeKernel(), [rows // LANES, columns // LANES, *places])


def dot_products(loop: Loop, address: Addresses) -> Iterator[Instruction]:
    """Nothing, unless `loop` only multiplies a float32 matrix with a few vectors."""
    out, term = loop.outs[0], loop.values[0]
    if loop.reduction != "add" or term.primitive != "mul" or len(loop.expressions) != 3:
        return
    factors = [part.view for part in term.inputs if part.view is not None]
    if len(factors) != 2 or out.dtype != torch.float32 or out.ndim < 2 or not all(out.strides[:-1]):
        return
    if out.shape[-1] % LANES or any(view.strides[-1] != 1 for view in factors):
        return
    axis = max(range(out.ndim - 1), key=out.shape.__getitem__)
    vector, matrix = sorted(factors, key=lambda view: view.strides[axis])
    others = [n for n in range(out.ndim - 1) if n != axis]
    counts = [out.shape[n] for n in others]
    if vector.strides[axis] or out.shape[axis] < LANES or math.prod(counts) > 64:
        return
    for indices in np.ndindex(*counts):
        to, of, by = (
            address(view)
            + 4 * sum(i * view.strides[n] for i, n in zip(indices, others, strict=True))
            for view in (out, matrix, vector)
        )
        words = [to, 4 * out.strides[axis], of, 4 * matrix.strides[axis], by]
        kernel = DotKernel(out.strides[axis] == 1)
        yield Instruction(kernel, [out.shape[axis], out.shape[-1] // LANES, *words])
