"""Nested loops over strided operands: every elementwise operation, reduction and lookup."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from keelrl._capture._kernels._builder import WORD, Builder, Kernel, Vector
from keelrl._capture._kernels._formula import Evaluator, Formula
from keelrl._capture._kernels._math import PRIMITIVES


@dataclass(frozen=True)
class LoopKernel(Kernel):
    """Arguments: each axis's size; each operand's address and strides in bytes; the scalars.

    Attributes:
        stores: Each one's operand, the step that it stores, and the step of its index or -1.
        vector_axis: The axis that is taken `lanes` elements at a time.
        has_body, has_tail: Whether that axis has whole vectors, and a part of one.
        reduction: The primitive that joins the only store's values over the last `reduced_axes`.
    """

    formula: Formula
    stores: tuple[tuple[int, int, int], ...]
    rank: int
    vector_axis: int
    lanes: int
    has_body: bool
    has_tail: bool
    reduction: str | None
    reduced_axes: int

    def emit(self, code: Builder) -> None:
        _Nest(self, code).emit()
        code.ret(WORD(0))


class _Nest:
    def __init__(self, kernel: LoopKernel, code: Builder) -> None:
        self._kernel, self._code = kernel, code
        self._sizes = code.arguments(kernel.rank)
        rows = [code.arguments(1 + kernel.rank) for _ in kernel.formula.operands]
        self._addresses, *self._strides = zip(*rows, strict=True)
        lane_strides = self._strides[kernel.vector_axis]
        self._evaluator = Evaluator(
            code, kernel.formula, kernel.lanes, self._addresses, lane_strides
        )

    def emit(self) -> None:
        self._enter(0, list(self._addresses), None, [])

    def _enter(self, axis: int, addresses: list[Any], mask: Any, total: list[Any]) -> list[Any]:
        """The loops from `axis` inwards. Within a reduction, `total` holds its running value."""
        kernel, code = self._kernel, self._code
        if kernel.reduction and not total and axis == kernel.rank - kernel.reduced_axes:
            self._reduce(axis, addresses, mask)
            return []
        if axis == kernel.rank:
            return self._element(addresses, mask, total)

        lanes = kernel.lanes if axis == kernel.vector_axis else 1

        def turn(index: Any, total: list[Any], mask: Any = mask) -> list[Any]:
            first = code.mul(index, WORD(lanes))
            pairs = zip(addresses, self._strides[axis], strict=True)
            return self._enter(axis + 1, [code.offset(a, first, s) for a, s in pairs], mask, total)

        count = code.udiv(self._sizes[axis], WORD(lanes))
        if lanes == 1 or kernel.has_body:
            total = code.loop(count, turn, total)
        if lanes > 1 and kernel.has_tail:
            left = code.urem(self._sizes[axis], WORD(lanes))
            total = turn(count, total, code.first_lanes(left, lanes))
        return total

    def _element(self, addresses: list[Any], mask: Any, total: list[Any]) -> list[Any]:
        kernel = self._kernel
        values = self._evaluator.evaluate(addresses, mask)
        if kernel.reduction is None:
            for operand, step, index in kernel.stores:
                address = addresses[operand]
                self._evaluator.store(operand, address, values[step], mask, values.get(index))
            return []
        number = kernel.stores[0][1]
        last, before = kernel.formula.steps[number], values[number].holding(total[0])
        if kernel.reduction == "add" and last.primitive == "mul" and before.is_float:
            after = values[last.inputs[0]].multiply_add(values[last.inputs[1]], before)
        else:
            after = PRIMITIVES[kernel.reduction](before, values[number])
        return [after.value if mask is None else self._code.select(mask, after.value, before.value)]

    def _reduce(self, axis: int, addresses: list[Any], mask: Any) -> None:
        kernel, code = self._kernel, self._code
        assert kernel.reduction is not None
        operand, step, _ = kernel.stores[0]
        dtype = kernel.formula.steps[step].dtype
        start = code.constant(_identity(kernel.reduction, dtype), dtype, kernel.lanes)
        total = start.holding(self._enter(axis, addresses, mask, [start.value])[0])
        if kernel.vector_axis >= axis:
            while total.lanes > 1:
                total = PRIMITIVES[kernel.reduction](*_halves(total))
        total = total.to(kernel.formula.operands[operand].dtype)
        self._evaluator.store(operand, addresses[operand], total, mask)


def _halves(vector: Vector) -> list[Vector]:
    half, value = vector.lanes // 2, vector.value
    lanes = [list(range(first, first + half)) for first in (0, half)]
    return [vector.holding(vector.code.shuffle(value, value, part)) for part in lanes]


def _identity(reduction: str, dtype: str) -> float:
    if reduction in ("add", "mul"):
        return reduction == "mul"
    if dtype == "bool":
        return reduction == "minimum"
    if dtype.startswith("float"):
        return math.inf if reduction == "minimum" else -math.inf
    return np.iinfo(dtype).max if reduction == "minimum" else np.iinfo(dtype).min
