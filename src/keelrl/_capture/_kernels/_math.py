"""The primitive operations on vectors, which every elementwise rule is written in.

The functions of float32 are polynomials, since libm's take one value at a time. They are within a
few units in the last place, and agree with torch on zeros, subnormals, infinities and NaN.
"""

import math
import operator
from collections.abc import Callable, Sequence

from keelrl._capture._kernels._builder import Vector

_LOG2_HIGH = 0.693359375  # few enough bits for its product with an exponent to be exact
_LOG2_LOW = math.log(2) - _LOG2_HIGH
_ROUNDER = 1.5 * 2**23  # adding it leaves the nearest integer in a float32's low bits

# Minimax fits in x * x. tanh(x) / x up to 9.02, to 2e-8; and atanh(erf(x)) / x up to 4, to 1e-7.
_TANH_TOP = 1, 0.133826842, 0.00349745405, 2.06357618e-05, 1.33842073e-08
_TANH_BOTTOM = 1, 0.467160055, 0.0258843472, 0.000328851136, 7.79021478e-07
_ERF = (
    1.12837927,
    0.102769056,
    -0.000191831506,
    -0.000619784089,
    8.76371253e-05,
    -5.66844435e-06,
    1.41850522e-07,
)


def polynomial(x: Vector, coefficients: Sequence[float]) -> Vector:
    """The constant term comes first."""
    total = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total.multiply_add(x, coefficient)
    return total


def at_least(x: Vector, low: Vector | float) -> Vector:
    """One instruction, which keeps a NaN in `x` but not one in `low`."""
    return x.like(low).where(x < low, x)


def at_most(x: Vector, high: Vector | float) -> Vector:
    return x.like(high).where(x > high, x)


def maximum(x: Vector, y: Vector) -> Vector:
    return y.where(y.differs(y), at_least(x, y)) if x.is_float else at_least(x, y)


def minimum(x: Vector, y: Vector) -> Vector:
    return y.where(y.differs(y), at_most(x, y)) if x.is_float else at_most(x, y)


def absolute(x: Vector) -> Vector:
    return x.apply("fabs") if x.is_float else (-x).where(x < 0, x)


def _expm1_near_zero(x: Vector) -> Vector:
    """Taylor's series, for up to half of log 2 on either side."""
    return (x * x).multiply_add(polynomial(x, [1 / math.factorial(n) for n in range(2, 8)]), x)


def exp(x: Vector) -> Vector:
    """`2 ** n * exp(x - n * log 2)`, with the power in two halves so that each is a float32."""
    x = at_most(at_least(x, -104), 89)
    shifted = x.multiply_add(1 / math.log(2), _ROUNDER)
    n = shifted - _ROUNDER
    result = _expm1_near_zero(n.multiply_add(-_LOG2_LOW, n.multiply_add(-_LOG2_HIGH, x))) + 1
    power = shifted.bits_as("int32") - x.like(_ROUNDER).bits_as("int32")
    for half in (power >> 1, power - (power >> 1)):
        result = result * ((half + 127) << 23).bits_as("float32")
    return result


def expm1(x: Vector) -> Vector:
    result = _expm1_near_zero(x).where(absolute(x) < math.log(2) / 2, exp(x) - 1)
    return result.apply("copysign", x)  # for -0


def log(x: Vector) -> Vector:
    """`n * log 2 + 2 * atanh((m - 1) / (m + 1))`, where `x = m * 2 ** n` and m is near 1."""
    is_subnormal = x < 2.0**-126
    bits = (x * 2.0**24).where(is_subnormal, x).bits_as("int32")
    power = (bits - x.like(math.sqrt(0.5)).bits_as("int32")) >> 23
    mantissa = (bits - (power << 23)).bits_as("float32")
    n = (power - 24).where(is_subnormal, power).to("float32")
    ratio = (mantissa - 1) / (mantissa + 1)
    series = ratio * polynomial(ratio * ratio, [2 / odd for odd in (1, 3, 5, 7, 9)])
    result = n.multiply_add(_LOG2_HIGH, n.multiply_add(_LOG2_LOW, series))
    not_positive = x.like(-math.inf).where(x.equals(0), math.nan)
    return result.where(x < math.inf, x).where(x > 0, not_positive)


def log1p(x: Vector) -> Vector:
    """The quotient makes up for what rounding `1 + x` has lost."""
    rounded = x + 1
    return x.where(rounded.equals(1) | x.equals(math.inf), log(rounded) * (x / (rounded - 1)))


def tanh(x: Vector) -> Vector:
    x = at_most(at_least(x, -10), 10)  # by which the fit has passed 1
    square = x * x
    result = x * polynomial(square, _TANH_TOP) / polynomial(square, _TANH_BOTTOM)
    return at_most(at_least(result, -1), 1)


def erf(x: Vector) -> Vector:
    x = at_most(at_least(x, -5), 5)
    return tanh(x * polynomial(x * x, _ERF))


PRIMITIVES: dict[str, Callable[..., Vector]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "neg": operator.neg,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "lt": operator.lt,
    "le": operator.le,
    "eq": Vector.equals,
    "ne": Vector.differs,
    "where": lambda condition, x, y: x.where(condition, y),
    "maximum": maximum,
    "minimum": minimum,
    "abs": absolute,
    "sqrt": lambda x: x.apply("sqrt"),
    "floor": lambda x: x.apply("floor"),
    "exp": exp,
    "expm1": expm1,
    "log": log,
    "log1p": log1p,
    "tanh": tanh,
    "erf": erf,
}
