"""Operators that join values along axes."""

import math
from collections.abc import Callable
from typing import Any

import torch

from keelrl._capture._expressions import Expression, UnsupportedError, cast, load, where
from keelrl._capture._lowering import Lowering, axes_of, rule
from keelrl._capture._trace import View


class Axes:
    """Reductions of values that have the shape of `x`, over the axes that `dims` names."""

    def __init__(self, lowering: Lowering, x: View, dims: Any) -> None:
        self._lowering, self._shape = lowering, x.shape
        self._axes = axes_of(dims, x.ndim)
        self.count = math.prod(x.shape[axis] for axis in self._axes)
        self.kept_shape = [1 if n in self._axes else size for n, size in enumerate(x.shape)]

    def join(self, primitive: str, value: Expression) -> Expression:
        return self._lowering.reduce(primitive, value, self._shape, self._axes)

    def sum(self, value: Expression) -> Expression:
        return self.join("add", value)

    def mean(self, value: Expression) -> Expression:
        return self.keep(self.sum(value) / self.count)

    def keep(self, value: Expression) -> Expression:
        """Hold a value of the reduced shape, so that it is not worked out for each element."""
        return self._lowering.keep(value, self.kept_shape)

    def store(self, out: View, value: Expression) -> None:
        """`out` has the reduced axes, with size 1, or lacks them all."""
        self._lowering.store(
            out if out.ndim == len(self._shape) else out.unsqueeze(*self._axes), value
        )

    def first_where(self, x: Expression, best: Expression) -> Expression:
        """The first index at which `x` is `best`, or NaN, with the axes taken as one."""
        index = cast(0, torch.int64)
        for axis in self._axes:
            positions = self._lowering.positions(self._shape, axis)
            index = positions if axis == self._axes[0] else index * self._shape[axis] + positions
        return self.join("minimum", where(x.equals(best) | x.isnan(), index, self.count))


def _joining(primitive: str) -> Callable[..., None]:
    def apply(lowering: Lowering, out: View, x: View, dims: Any = None, *_: Any, **__: Any) -> None:
        axes = Axes(lowering, x, dims)
        axes.store(out, axes.join(primitive, cast(x, out.dtype)))

    return apply


def _testing(primitive: str) -> Callable[..., None]:
    def apply(
        lowering: Lowering, out: View, x: View, dims: Any = None, _keep: bool = False
    ) -> None:
        if dims == []:  # which here means no axis
            raise UnsupportedError
        axes = Axes(lowering, x, dims)
        axes.store(out, axes.join(primitive, cast(x, torch.bool)))

    return apply


def _locating(primitive: str) -> Callable[..., None]:
    def apply(lowering: Lowering, outs: Any, x: View, dim: int | None, _keep: bool) -> None:
        axes = Axes(lowering, x, dim)
        best = axes.join(primitive, load(x))
        if not isinstance(outs, View):
            axes.store(outs[0], best)
        axes.store(outs if isinstance(outs, View) else outs[1], axes.first_where(load(x), best))

    return apply


rule("sum")(_joining("add"))
rule("prod")(_joining("mul"))
rule("amax", "max.")(_joining("maximum"))
rule("amin", "min.")(_joining("minimum"))
rule("any")(_testing("maximum"))
rule("all")(_testing("minimum"))
rule("argmax", "max.dim")(_locating("maximum"))
rule("argmin", "min.dim")(_locating("minimum"))


@rule("mean")
def _mean(lowering: Lowering, out: View, x: View, dims: Any = None, *_: Any, **__: Any) -> None:
    axes = Axes(lowering, x, dims)
    axes.store(out, axes.sum(cast(x, out.dtype)) / axes.count)


def _spread(from_variance: Callable[[Expression], Expression]) -> Callable[..., None]:
    def apply(
        lowering: Lowering, outs: Any, x: View, dims: Any, correction: Any = None, **_: Any
    ) -> None:
        axes = Axes(lowering, x, dims)
        values = cast(x, torch.float64)  # as torch does, so that a large mean costs no precision
        deviation = values - (mean := axes.mean(values))
        freedom = max(axes.count - (1 if correction is None else correction), 0)
        spread = from_variance(axes.sum(deviation * deviation) / freedom)
        axes.store(outs if isinstance(outs, View) else outs[0], spread)
        if not isinstance(outs, View):
            axes.store(outs[1], mean)

    return apply


rule("var.correction", "var_mean.correction")(_spread(lambda variance: variance))
rule("std.correction", "std_mean.correction")(_spread(Expression.sqrt))


@rule("linalg_vector_norm")
def _norm(
    lowering: Lowering, out: View, x: View, order: float, dims: Any = None, *_: Any, **__: Any
) -> None:
    axes, values = Axes(lowering, x, dims), cast(x, out.dtype)
    if order == 2:
        axes.store(out, axes.sum(values * values).sqrt())
    elif order in (1, math.inf):
        axes.store(out, axes.join("add" if order == 1 else "maximum", values.abs()))
    else:
        raise UnsupportedError


@rule("_foreach_norm")
def _norms(lowering: Lowering, outs: list[View], xs: list[View], order: float, *_: Any) -> None:
    for out, x in zip(outs, xs, strict=True):
        _norm(lowering, out, x, order)


@rule("dot", "vdot")
def _dot(lowering: Lowering, out: View, x: View, y: View) -> None:
    axes = Axes(lowering, x, 0)
    axes.store(out, axes.sum(load(x) * y))


@rule("logsumexp")
def _logsumexp(lowering: Lowering, out: View, x: View, dims: Any, _keep: bool) -> None:
    axes, values = Axes(lowering, x, dims), cast(x, out.dtype)
    peak = axes.join("maximum", values)
    peak = axes.keep(where(peak.abs().equals(math.inf), 0, peak))
    axes.store(out, axes.sum((values - peak).exp()).log() + peak)


@rule("_softmax")
def _softmax(lowering: Lowering, out: View, x: View, dim: int, _to_float: bool) -> None:
    axes = Axes(lowering, x, dim)
    weights = lowering.keep((load(x) - axes.join("maximum", load(x))).exp(), x.shape)
    lowering.store(out, weights / axes.sum(weights))


@rule("_safe_softmax")
def _safe_softmax(lowering: Lowering, out: View, x: View, dim: int, _dtype: Any) -> None:
    """Attention's, in which a row that is wholly masked gives zeros."""
    if x.dtype != out.dtype:
        raise UnsupportedError
    _softmax(lowering, out, x, dim, False)
    is_masked = Axes(lowering, x, dim).join("minimum", load(x).equals(-math.inf))
    lowering.store(out, where(is_masked, 0, out))


@rule("_log_softmax")
def _log_softmax(lowering: Lowering, out: View, x: View, dim: int, _to_float: bool) -> None:
    axes = Axes(lowering, x, dim)
    shifted = load(x) - axes.join("maximum", load(x))
    lowering.store(out, shifted - axes.keep(axes.sum(shifted.exp()).log()))


@rule("_softmax_backward_data")
def _softmax_backward(lowering: Lowering, out: View, grad: View, y: View, dim: int, _: Any) -> None:
    lowering.store(out, load(y) * (load(grad) - Axes(lowering, y, dim).sum(load(grad) * y)))


@rule("_log_softmax_backward_data")
def _log_softmax_backward(
    lowering: Lowering, out: View, grad: View, y: View, dim: int, _: Any
) -> None:
    lowering.store(out, load(grad) - load(y).exp() * Axes(lowering, y, dim).sum(load(grad)))
