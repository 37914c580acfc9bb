"""Orders a loop's axes, and picks the one that vectors run along."""

import math

from keelrl._capture._blocks import Instruction
from keelrl._capture._instructions._steps import (
    LANES,
    Addresses,
    Steps,
    access,
    effort,
    varies_along,
)
from keelrl._capture._kernels import (
    LoopKernel,
)
from keelrl._capture._nodes import Loop

_SUMS_AT_ONCE = 4  # vectors of a reduction, which hide each other's latency


def for_loop(loop: Loop, address: Addresses) -> Instruction:
    loop = _with_fewest_axes(loop)
    steps = Steps(loop.outs, loop.expressions)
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


def _vectors(loop: Loop, steps: Steps) -> tuple[int, int]:
    """The axis along which vectors take the fewest instructions, and their lanes."""
    out, last = loop.outs[0], len(loop.shape) - 1
    if loop.index is not None:  # two lanes must never write to one place
        return last, 1 if varies_along(loop.index, last) or not out.strides[last] else LANES

    def cost(axis: int) -> float:
        arithmetic = effort(loop, axis)
        moves = [access(view, axis) for view in steps.views]
        memory = sum(
            3 * LANES if m == "strided" else 2 * m for m in moves if m not in ("repeated", "fixed")
        )
        vectors = math.prod(loop.shape) / loop.shape[axis] * -(-loop.shape[axis] // LANES)
        results = math.prod(n for n, stride in zip(out.shape, out.strides, strict=True) if stride)
        across_lanes = 12 * results if loop.reduction and not out.strides[axis] else 0
        return vectors * (arithmetic + memory) + across_lanes

    axis = min(range(last, -1, -1), key=cost)
    size, wide = loop.shape[axis], _SUMS_AT_ONCE * LANES
    is_simple = len(steps) <= 4 and all(view.strides[axis] <= 1 for view in steps.views)
    if loop.reduction and is_simple and (size % wide == 0 or size > 4 * wide):
        return axis, wide
    return axis, size if size in (1, 2, 4, 8) and size < LANES else LANES
