"""From expressions to the formulas that kernels are made from."""

from collections.abc import Callable
from functools import cache

import numpy as np
import torch

from keelrl._capture._expressions import Expression, in_order
from keelrl._capture._kernels import (
    LONGEST_KNOWN_STRIDE,
    POLYNOMIALS,
    PROCESSOR,
    Access,
    Formula,
    Operand,
    Step,
)
from keelrl._capture._nodes import Loop
from keelrl._capture._trace import View

Addresses = Callable[[View], int]

LANES = PROCESSOR.lanes


class Steps:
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
        operands = (Operand(_name(view.dtype), access(view, lane_axis)) for view in self.views)
        return Formula(tuple(operands), tuple(self._steps))


def access(view: View, axis: int) -> Access:
    if not any(view.strides):
        return "fixed"
    stride = view.strides[axis]
    if stride > LONGEST_KNOWN_STRIDE or (stride > 1 and view.dtype != torch.float32):
        return "strided"
    return stride or "repeated"


def effort(loop: Loop, axis: int | None = None) -> int:
    """Roughly the instructions for each vector.

    A lookup takes its elements one by one, unless its index is the same all along `axis`.
    """

    def is_scattered(e: Expression) -> bool:
        return bool(e.view and e.inputs) and (axis is None or varies_along(e.inputs[0], axis))

    return sum(
        20 if e.primitive in POLYNOMIALS else 3 * LANES if is_scattered(e) else 1
        for e in loop.expressions
    )


def varies_along(expression: Expression, axis: int) -> bool:
    return any(e.view.strides[axis] for e in in_order([expression]) if e.view is not None)


@cache
def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _bits(scalar: Expression) -> int:
    if not scalar.dtype.is_floating_point:
        return int(scalar.number)
    with np.errstate(over="ignore"):
        number = np.array(scalar.number, _name(scalar.dtype))
    return int(number.view(f"i{number.itemsize}"))
