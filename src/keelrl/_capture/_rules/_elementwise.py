"""Operators that work on each element alone. A rule is the formula for one element."""

import math
from collections.abc import Callable
from typing import Any

import torch

from keelrl._capture._expressions import Expression, UnsupportedError, cast, load, where
from keelrl._capture._lowering import Lowering, rule
from keelrl._capture._trace import View

Formula = Callable[..., Expression]
Number = Expression | float


def elementwise(*names: str, operands: int = 1) -> Callable[[Formula], Formula]:
    """The first `operands` arguments are promoted to one dtype as torch does it, and come as
    expressions. Further tensors are cast to that dtype too, and other arguments left as they are.
    """

    def register(formula: Formula) -> Formula:
        def apply(lowering: Lowering, out: View, *args: Any, **kwargs: Any) -> None:
            dtype = promoted([arg for arg in args[:operands] if arg is not None])
            if out.dtype.is_floating_point and not dtype.is_floating_point:
                dtype = out.dtype
            values = [
                cast(arg, dtype)
                if isinstance(arg, View) or (arg is not None and n < operands)
                else arg
                for n, arg in enumerate(args)
            ]
            lowering.store(out, formula(*values, **kwargs))

        def apply_to_each(lowering: Lowering, outs: Any, *args: Any, **kwargs: Any) -> None:
            if any(isinstance(arg, View) and arg.ndim for arg in args):  # one scalar for each
                raise UnsupportedError
            for n, out in enumerate(outs or args[0]):
                apply(lowering, out, *(a[n] if isinstance(a, list) else a for a in args), **kwargs)

        rule(*names)(apply)
        rule(*(f"_foreach_{name}" for name in names))(apply_to_each)
        return formula

    return register


def promoted(values: list[Any]) -> torch.dtype:
    """Tensors with axes decide, then those without, then numbers; but a higher kind always wins."""
    dtypes: dict[int, torch.dtype] = {}
    for value in values:
        if isinstance(value, View):
            rank, dtype = int(not value.ndim), value.dtype
        elif isinstance(value, (int, float)):
            by_type = {bool: torch.bool, int: torch.int64}
            rank, dtype = 2, by_type.get(type(value), torch.get_default_dtype())
        else:
            raise UnsupportedError
        dtypes[rank] = torch.promote_types(dtypes.get(rank, dtype), dtype)
    # max takes the first of equals.
    return max(
        (dtypes[rank] for rank in sorted(dtypes)),
        key=lambda d: (d.is_floating_point, d != torch.bool),
    )


def scaled(x: Expression, factor: Number) -> Expression:
    return x if factor == 1 else x * factor


def sigmoid(x: Expression) -> Expression:
    return 1 / (1 + (-x).exp())


def sign(x: Expression) -> Expression:
    return cast(x > 0, x.dtype) - cast(x < 0, x.dtype)


def _rounding(of_size: Formula) -> Formula:
    """A way to round that is the same on both sides of zero."""

    def formula(x: Expression) -> Expression:
        if not x.dtype.is_floating_point:
            return x
        size = of_size(x.abs())
        return where(x > 0, size, where(x < 0, -size, x))

    return formula


def _nearest_even(size: Expression) -> Expression:
    whole = 1 / torch.finfo(size.dtype).eps  # from here on, a float has no bits for a fraction
    return where(size < whole, size + whole - whole, size)


def _hardsigmoid(x: Expression) -> Expression:
    return (x + 3).maximum(0).minimum(6) / 6


_UNARY: dict[str, Formula] = {
    "neg": lambda x: -x,
    "abs": Expression.abs,
    "sqrt": Expression.sqrt,
    "rsqrt": lambda x: 1 / x.sqrt(),
    "reciprocal": lambda x: 1 / x,
    "floor": lambda x: x.floor() if x.dtype.is_floating_point else x,
    "ceil": lambda x: -(-x).floor() if x.dtype.is_floating_point else x,
    "trunc": _rounding(Expression.floor),
    "round.": _rounding(_nearest_even),
    "exp": Expression.exp,
    "expm1": Expression.expm1,
    "log": Expression.log,
    "log1p": Expression.log1p,
    "erf": Expression.erf,
    "atanh": lambda x: 0.5 * (x.log1p() - (-x).log1p()),
    "isnan": Expression.isnan,
    "isinf": lambda x: cast(x, torch.float64).abs().equals(math.inf),
    "logical_not": lambda x: x.equals(0),
    "bitwise_not": lambda x: ~x,
    "tanh": Expression.tanh,
    "sigmoid": sigmoid,
    "relu": lambda x: where(x < 0, 0, x),
    "leaky_relu": lambda x, slope: where(x > 0, x, x * slope),
    "hardtanh": lambda x, low, high: x.maximum(low).minimum(high),
    "silu": lambda x: x * sigmoid(x),
    "mish": lambda x: x * x.exp().log1p().tanh(),
    "softplus": lambda x, beta, limit: where(x * beta > limit, x, (x * beta).exp().log1p() / beta),
    "elu": lambda x, alpha, scale, inner: scale * where(x > 0, x, (x * inner).expm1() * alpha),
    "celu": lambda x, alpha: where(x > 0, x, (x / alpha).expm1() * alpha),
    "threshold": lambda x, limit, value: where(x <= limit, value, x),
    "hardsigmoid": _hardsigmoid,
    "hardswish": lambda x: x * _hardsigmoid(x),
    "hardshrink": lambda x, limit: where(x.abs() <= limit, 0, x),
}
_BINARY: dict[str, Formula] = {
    "add": lambda x, y, alpha=1: x + scaled(y, alpha),
    "sub": lambda x, y, alpha=1: x - scaled(y, alpha),
    "rsub": lambda x, y, alpha=1: y - scaled(x, alpha),
    "mul": lambda x, y: x * y,
    "maximum": Expression.maximum,
    "minimum": Expression.minimum,
    "clamp_min": Expression.maximum,
    "clamp_max": Expression.minimum,
    "eq": Expression.equals,
    "ne": Expression.differs,
    "lt": lambda x, y: x < y,
    "le": lambda x, y: x <= y,
    "gt": lambda x, y: x > y,
    "ge": lambda x, y: x >= y,
    "bitwise_and": lambda x, y: x & y,
    "bitwise_or": lambda x, y: x | y,
    "bitwise_xor": lambda x, y: x ^ y,
    "logical_and": lambda x, y: x.differs(0) & y.differs(0),
    "logical_or": lambda x, y: x.differs(0) | y.differs(0),
    "logical_xor": lambda x, y: x.differs(0) ^ y.differs(0),
    "xlogy": lambda x, y: where(x.equals(0) & ~y.isnan(), 0, x * y.log()),
    "_prelu_kernel": lambda x, slope: where(x > 0, x, x * slope),
    "hardsigmoid_backward": lambda grad, x: where((x > -3) & (x < 3), grad / 6, 0),
    "hardswish_backward": lambda grad, x: where(
        x <= -3, 0, where(x >= 3, grad, grad * (x / 3 + 0.5))
    ),
    "tanh_backward": lambda grad, y: grad * (1 - y * y),
    "sigmoid_backward": lambda grad, y: grad * (1 - y) * y,
    "threshold_backward": lambda grad, x, limit: where(x <= limit, 0, grad),
    "leaky_relu_backward": lambda grad, x, slope, _: where(x > 0, grad, grad * slope),
    "hardtanh_backward": lambda grad, x, low, high: where((x <= low) | (x >= high), 0, grad),
}
for _operands, _table in enumerate((_UNARY, _BINARY), 1):
    for _name, _formula in _table.items():
        elementwise(_name, operands=_operands)(_formula)


@elementwise("sign", "sgn")
def _sign(x: Expression) -> Expression:
    return x if x.dtype == torch.bool else sign(x)


@elementwise("div", operands=2)
def _divide(x: Expression, y: Expression, rounding_mode: str | None = None) -> Expression:
    if rounding_mode == "trunc":
        raise UnsupportedError
    return x / y if rounding_mode is None else _floor_divide(x, y)


@elementwise("floor_divide", operands=2)
def _floor_divide(x: Expression, y: Expression) -> Expression:
    """Only of integers by a positive number, since a processor traps on a division by zero."""
    if x.dtype.is_floating_point or y.primitive != "scalar" or y.number <= 0:
        raise UnsupportedError
    x = cast(x, torch.int64)
    towards_zero = x / y
    return towards_zero - (towards_zero * y > x)


@elementwise("remainder", operands=2)
def _remainder(x: Expression, y: Expression) -> Expression:
    return x - _floor_divide(x, y) * y


@elementwise("addcmul", operands=3)
def _add_product(x: Expression, y: Expression, z: Expression, value: Number = 1) -> Expression:
    return x + scaled(y, value) * z


@elementwise("addcdiv", operands=3)
def _add_quotient(x: Expression, y: Expression, z: Expression, value: Number = 1) -> Expression:
    return x + scaled(y, value) / z


@elementwise("lerp", operands=3)
def _lerp(start: Expression, end: Expression, weight: Expression) -> Expression:
    """From the nearer end, so that a weight of 1 gives `end` exactly."""
    near_start = weight.abs() < 0.5
    return where(near_start, start, end) + where(near_start, weight, weight - 1) * (end - start)


@elementwise("clamp", operands=3)
def _clamp(x: Expression, low: Expression | None, high: Expression | None) -> Expression:
    x = x if low is None else x.maximum(low)
    return x if high is None else x.minimum(high)


@elementwise("pow.Tensor_Scalar", "pow.Scalar", operands=2)
def _power(x: Expression, exponent: Expression) -> Expression:
    forms: dict[float, Callable[[], Expression]] = {
        0: lambda: cast(1, x.dtype),
        1: lambda: x,
        2: lambda: x * x,
        3: lambda: x * x * x,
        0.5: x.sqrt,
        -0.5: lambda: 1 / x.sqrt(),
        -1: lambda: 1 / x,
        -2: lambda: 1 / (x * x),
    }
    if x.primitive == "scalar" and 0 < x.number < 1:  # a discount
        return (exponent * math.log(torch.tensor(x.number, dtype=x.dtype, device="cpu"))).exp()
    if exponent.primitive != "scalar" or exponent.number not in forms:
        raise UnsupportedError
    return forms[exponent.number]()


@elementwise("logaddexp", operands=2)
def _logaddexp(x: Expression, y: Expression) -> Expression:
    is_same_infinity = x.equals(y) & x.abs().equals(math.inf)
    return where(is_same_infinity, x, x.maximum(y) + (-(x - y).abs()).exp().log1p())


@elementwise("nan_to_num")
def _nan_to_num(x: Expression, *replacements: float | None) -> Expression:
    if not x.dtype.is_floating_point:
        return x
    largest = torch.finfo(x.dtype).max
    tests = x.isnan(), x.equals(math.inf), x.equals(-math.inf)
    for test, given, default in zip(tests, replacements, (0, largest, -largest), strict=True):
        x = where(test, default if given is None else given, x)
    return x


@rule("where.self")
def _where(lowering: Lowering, out: View, condition: View, x: View, y: View) -> None:
    lowering.store(out, where(load(condition), cast(x, out.dtype), y))


@rule("masked_fill")
def _masked_fill(lowering: Lowering, out: View, x: View, mask: View, value: Any) -> None:
    lowering.store(out, where(load(mask), cast(value, out.dtype), x))


@rule("_prelu_kernel_backward")
def _prelu_backward(lowering: Lowering, outs: Any, grad: View, x: View, slope: View) -> None:
    lowering.store(outs[0], where(load(x) > 0, grad, load(grad) * slope))
    lowering.store(outs[1], where(load(x) > 0, 0, load(grad) * x))


@rule("log_sigmoid_forward")
def _log_sigmoid(lowering: Lowering, outs: Any, x: View) -> None:
    lowering.store(outs[1], (-load(x).abs()).exp())
    lowering.store(outs[0], load(x).minimum(0) - load(outs[1]).log1p())


@elementwise("log_sigmoid_backward", operands=2)
def _log_sigmoid_backward(grad: Expression, x: Expression, odds: Expression) -> Expression:
    return grad * where(x < 0, 1, odds) / (1 + odds)


@elementwise("elu_backward")
def _elu_backward(
    grad: Expression, alpha: float, scale: float, inner: float, is_result: bool, x: Expression
) -> Expression:
    below = x + alpha * scale if is_result else (x * inner).exp() * (alpha * scale)
    return where(x <= 0, grad * inner * below, grad * scale)


@elementwise("softplus_backward", operands=2)
def _softplus_backward(grad: Expression, x: Expression, beta: float, limit: float) -> Expression:
    odds = (x * beta).exp()
    return where(x * beta > limit, grad, grad * odds / (odds + 1))


@elementwise("silu_backward", operands=2)
def _silu_backward(grad: Expression, x: Expression) -> Expression:
    gate = sigmoid(x)
    return grad * gate * (1 + x * (1 - gate))


@elementwise("mish_backward", operands=2)
def _mish_backward(grad: Expression, x: Expression) -> Expression:
    gate = x.exp().log1p().tanh()
    return grad * (gate + x * sigmoid(x) * (1 - gate * gate))


def _gelu_gate(x: Expression, approximate: str) -> tuple[Expression, Expression]:
    """The normal distribution function, or its approximation by tanh, and its slope."""
    if approximate == "none":
        density = (-0.5 * x * x).exp() * (1 / math.sqrt(math.tau))
        return 0.5 * (1 + (x * math.sqrt(0.5)).erf()), density
    factor, cubic = math.sqrt(2 / math.pi), 0.044715
    inner = (factor * (x + cubic * x * x * x)).tanh()
    return 0.5 * (1 + inner), 0.5 * (1 - inner * inner) * (factor * (1 + 3 * cubic * x * x))


@elementwise("gelu")
def _gelu(x: Expression, approximate: str = "none") -> Expression:
    return x * _gelu_gate(x, approximate)[0]


@elementwise("gelu_backward", operands=2)
def _gelu_backward(grad: Expression, x: Expression, approximate: str = "none") -> Expression:
    gate, slope = _gelu_gate(x, approximate)
    return grad * (gate + x * slope)
