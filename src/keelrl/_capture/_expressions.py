"""The value of one element, as a tree of the kernels' primitives. Rules are written in these."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TypeAlias

import torch

from keelrl._capture._trace import View

DTYPES = {
    torch.float32,
    torch.float64,
    torch.int64,
    torch.int32,
    torch.int16,
    torch.int8,
    torch.uint8,
    torch.bool,
}
_COMPARISONS = ("lt", "le", "eq", "ne")

Value: TypeAlias = "Expression | View | float"


class UnsupportedError(Exception):
    """The kernels cannot do this call, so it is handed to torch."""


def _operator(primitive: str, *, swap: bool = False) -> Callable[[Expression, Value], Expression]:
    def operator(self: Expression, other: Value) -> Expression:
        pair = self, cast(other, self.dtype)
        dtype = torch.bool if primitive in _COMPARISONS else self.dtype
        return Expression(primitive, dtype, pair[::-1] if swap else pair)

    return operator


def _function(primitive: str, *dtypes: torch.dtype) -> Callable[[Expression], Expression]:
    def function(self: Expression) -> Expression:
        if dtypes and self.dtype not in dtypes:
            raise UnsupportedError
        return Expression(primitive, self.dtype, (self,))

    return function


class Expression:
    """The second operand of an operator is cast to the dtype of the first."""

    __slots__ = ("dtype", "inputs", "number", "primitive", "view")

    def __init__(
        self,
        primitive: str,
        dtype: torch.dtype,
        inputs: tuple[Expression, ...] = (),
        view: View | None = None,
        number: float = 0,
    ) -> None:
        if dtype not in DTYPES:
            raise UnsupportedError
        self.primitive, self.dtype, self.inputs = primitive, dtype, inputs
        self.view, self.number = view, number

    __add__, __sub__, __mul__, __truediv__ = map(_operator, ("add", "sub", "mul", "div"))
    __radd__, __rsub__, __rmul__, __rtruediv__ = (
        _operator(name, swap=True) for name in ("add", "sub", "mul", "div")
    )
    __and__, __or__, __xor__ = map(_operator, ("and", "or", "xor"))
    __lt__, __le__, equals, differs = map(_operator, _COMPARISONS)
    __gt__, __ge__ = (_operator(name, swap=True) for name in ("lt", "le"))
    maximum, minimum = map(_operator, ("maximum", "minimum"))
    __neg__, abs = map(_function, ("neg", "abs"))
    sqrt, floor = (_function(name, torch.float32, torch.float64) for name in ("sqrt", "floor"))
    exp, expm1, log, log1p, tanh, erf = (
        _function(name, torch.float32) for name in ("exp", "expm1", "log", "log1p", "tanh", "erf")
    )

    def __invert__(self) -> Expression:
        return self ^ (
            True if self.dtype == torch.bool else 255 if self.dtype == torch.uint8 else -1
        )

    def isnan(self) -> Expression:
        return self.differs(self)


def load(view: View, index: Expression | None = None) -> Expression:
    """The element of `view`, or the one that lies `index` elements further on in memory."""
    return Expression("load", view.dtype, () if index is None else (index,), view)


def cast(value: Value, dtype: torch.dtype) -> Expression:
    if isinstance(value, View):
        value = load(value)
    if isinstance(value, Expression):
        return value if value.dtype == dtype else Expression("cast", dtype, (value,))
    if not isinstance(value, (int, float)) or dtype not in DTYPES:
        raise UnsupportedError
    if dtype == torch.bool:
        value = bool(value)
    elif (
        not dtype.is_floating_point
        and not torch.iinfo(dtype).min <= value <= torch.iinfo(dtype).max
    ):
        raise UnsupportedError  # whether it wraps around depends on the operator
    return Expression("scalar", dtype, number=value)


def where(condition: Expression, x: Value, y: Value) -> Expression:
    """At least one of `x` and `y` must be no plain number."""
    dtype = next(value.dtype for value in (x, y) if isinstance(value, (Expression, View)))
    return Expression("where", dtype, (cast(condition, torch.bool), cast(x, dtype), cast(y, dtype)))


def in_order(roots: Iterable[Expression]) -> list[Expression]:
    """Every expression under `roots` once, after its inputs."""
    seen: dict[int, Expression] = {}

    def visit(expression: Expression) -> None:
        if id(expression) not in seen:
            for part in expression.inputs:
                visit(part)
            seen[id(expression)] = expression

    for root in roots:
        visit(root)
    return list(seen.values())


def replace_loads(
    roots: list[Expression], replacement: Callable[..., Expression]
) -> list[Expression]:
    """`replacement` takes the arguments of `load`. What the roots share stays shared."""
    new: dict[int, Expression] = {}
    for old in in_order(roots):
        inputs = tuple(new[id(part)] for part in old.inputs)
        if old.view is not None:
            new[id(old)] = replacement(old.view, *inputs)
        else:
            new[id(old)] = Expression(old.primitive, old.dtype, inputs) if inputs else old
    return [new[id(root)] for root in roots]


def map_views(roots: list[Expression], change: Callable[[View], View]) -> list[Expression]:
    return replace_loads(roots, lambda view, index=None: load(change(view), index))
