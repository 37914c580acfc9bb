"""Losses and normalization layers, each with its backward pass."""

from collections.abc import Callable
from typing import Any

import torch

from keelrl._capture._expressions import Expression, UnsupportedError, cast, load, where
from keelrl._capture._lowering import Lowering, rule
from keelrl._capture._rules._reductions import Axes
from keelrl._capture._trace import View

_NONE, _MEAN = 0, 1  # ATen's codes for a loss's reduction; 2 is the sum


def regression_loss(
    name: str, loss: Callable[..., Expression], slope: Callable[..., Expression]
) -> None:
    """Registers a loss and its slope, which are functions of the error and any parameter."""

    def error(x: View, target: View) -> Expression:
        if x.shape != target.shape or x.dtype != target.dtype:
            raise UnsupportedError
        return load(x) - target

    @rule(name)
    def forward(
        lowering: Lowering, out: View, x: View, target: View, reduction: int, *parameters: float
    ) -> None:
        _store_loss(lowering, out, loss(error(x, target), *parameters), x, reduction)

    @rule(f"{name}_backward")
    def backward(
        lowering: Lowering,
        out: View,
        grad: View,
        x: View,
        target: View,
        reduction: int,
        *rest: float,
    ) -> None:
        share = 1 / x.numel if reduction == _MEAN else 1
        lowering.store(out, slope(error(x, target), *rest) * share * grad)


def _store_loss(lowering: Lowering, out: View, losses: Expression, x: View, reduction: int) -> None:
    axes = Axes(lowering, x, None)
    if reduction == _NONE:
        lowering.store(out, losses)
    else:
        axes.store(out, axes.sum(losses) / (axes.count if reduction == _MEAN else 1))


def _huber(error: Expression, delta: float) -> Expression:
    size = error.abs()
    return where(size < delta, 0.5 * size * size, delta * (size - 0.5 * delta))


def _huber_slope(error: Expression, delta: float) -> Expression:
    return error.maximum(-delta).minimum(delta)


def _smooth_l1(huber: Callable[..., Expression]) -> Callable[..., Expression]:
    def divided(error: Expression, beta: float) -> Expression:
        if not beta:
            raise UnsupportedError
        return huber(error, beta) / beta

    return divided


regression_loss("mse_loss", lambda error: error * error, lambda error: 2 * error)
regression_loss("huber_loss", _huber, _huber_slope)
regression_loss("smooth_l1_loss", _smooth_l1(_huber), _smooth_l1(_huber_slope))


@rule("binary_cross_entropy_with_logits")
def _logistic_loss(lowering: Lowering, out: View, x: View, target: View, *rest: Any) -> None:
    weight, positive_weight, reduction = rest
    if weight is not None or positive_weight is not None or x.dtype != target.dtype:
        raise UnsupportedError
    log_sigmoid = load(x).minimum(0) - (-load(x).abs()).exp().log1p()
    _store_loss(lowering, out, (1 - load(target)) * x - log_sigmoid, x, reduction)


@rule("nll_loss_forward")
def _nll_loss(
    lowering: Lowering, outs: Any, x: View, target: View, weight: Any, reduction: int, ignored: int
) -> None:
    if x.ndim != 2 or weight is not None:
        raise UnsupportedError
    classes = cast(target, torch.int64)
    counts = classes.differs(ignored)
    lowering.require(~counts | ((classes >= 0) & (classes < x.shape[1])), target.shape, target)
    losses = where(counts, -load(x.select(1, 0), where(counts, classes, 0) * x.strides[1]), 0)
    if reduction == _NONE:
        lowering.store(outs[0], losses)
        lowering.store(outs[1], 0)
        return
    rows = Axes(lowering, target, 0)
    count = rows.sum(cast(counts, x.dtype))
    rows.store(outs[0], rows.sum(losses) / (count if reduction == _MEAN else 1))
    rows.store(outs[1], count)


@rule("nll_loss_backward")
def _nll_loss_backward(lowering: Lowering, out: View, grad: View, x: View, *rest: Any) -> None:
    target, weight, reduction, ignored, count = rest
    if x.ndim != 2 or weight is not None:
        raise UnsupportedError
    classes = cast(target.unsqueeze(1), torch.int64)
    slope = -load(grad.unsqueeze(grad.ndim))
    is_target = lowering.positions(x.shape, 1).equals(classes) & classes.differs(ignored)
    lowering.store(out, where(is_target, slope / count if reduction == _MEAN else slope, 0))


def _affine(value: Expression, weight: View | None, bias: View | None = None) -> Expression:
    value = value if weight is None else value * weight
    return value if bias is None else value + bias


def _moments(axes: Axes, x: View) -> tuple[Expression, Expression]:
    mean = axes.mean(load(x))
    deviation = load(x) - mean
    return mean, axes.mean(deviation * deviation)


def _through_standardizing(axes: Axes, grad: Expression, standard: Expression) -> Expression:
    """The gradient by x, times the standard deviation, from that by `(x - mean) / std`."""
    return grad - axes.mean(grad) - standard * axes.mean(grad * standard)


@rule("native_layer_norm")
def _layer_norm(
    lowering: Lowering, outs: Any, x: View, shape: list[int], weight: Any, bias: Any, epsilon: float
) -> None:
    axes = Axes(lowering, x, range(-len(shape), 0))
    mean, variance = _moments(axes, x)
    lowering.store(outs[1], mean)
    lowering.store(outs[2], 1 / (variance + epsilon).sqrt())
    lowering.store(outs[0], _affine((load(x) - mean) * outs[2], weight, bias))


@rule("native_layer_norm_backward")
def _layer_norm_backward(
    lowering: Lowering, outs: Any, grad: View, x: View, shape: list[int], *rest: Any
) -> None:
    mean, inverse_std, weight, _bias, _wanted = rest
    if x.ndim == len(shape):
        raise UnsupportedError
    standard = (load(x) - mean) * inverse_std
    if outs[0] is not None:
        features = Axes(lowering, x, range(-len(shape), 0))
        slope = _through_standardizing(features, _affine(load(grad), weight), standard)
        lowering.store(outs[0], slope * inverse_std)
    _affine_backward(Axes(lowering, x, range(x.ndim - len(shape))), outs, grad, standard)


def _affine_backward(samples: Axes, outs: Any, grad: View, standard: Expression) -> None:
    for out, terms in zip(outs[1:], (load(grad) * standard, load(grad)), strict=True):
        if out is not None:
            samples.store(out, samples.sum(terms))


def _by_channel(lowering: Lowering, x: View, vectors: Any) -> tuple[Axes, list[Any]]:
    """All axes but the second, and each of `vectors` along that one, unless it is absent."""
    if not x.numel:
        raise UnsupportedError
    others = [0, *range(2, x.ndim)]
    views = [None if vector is None else vector.unsqueeze(*others) for vector in vectors]
    return Axes(lowering, x, others), views


@rule("native_batch_norm")
def _batch_norm(lowering: Lowering, outs: Any, x: View, *rest: Any) -> None:
    *vectors, training, momentum, epsilon = rest
    samples, (weight, bias, running_mean, running_variance) = _by_channel(lowering, x, vectors)
    if training:
        mean, variance = _moments(samples, x)
    else:
        mean, variance = load(running_mean), load(running_variance)
    inverse_std = samples.keep(1 / (variance + epsilon).sqrt())
    lowering.store(outs[0], _affine((load(x) - mean) * inverse_std, weight, bias))
    if training:
        samples.store(outs[1], mean)
        samples.store(outs[2], inverse_std)
        unbiased = variance * samples.count / (samples.count - 1)
        for running, new in ((running_mean, mean), (running_variance, unbiased)):
            if running is not None:
                lowering.store(running, new * momentum + load(running) * (1 - momentum))


@rule("native_batch_norm_backward")
def _batch_norm_backward(lowering: Lowering, outs: Any, grad: View, x: View, *rest: Any) -> None:
    *vectors, training, epsilon, _wanted = rest
    samples, (weight, running_mean, running_variance, mean, saved) = _by_channel(
        lowering, x, vectors
    )
    if training:
        inverse_std = load(saved)
    else:
        mean = running_mean
        inverse_std = samples.keep(1 / (load(running_variance) + epsilon).sqrt())
    standard = (load(x) - mean) * inverse_std
    if outs[0] is not None:
        slope = _through_standardizing(samples, load(grad), standard) if training else load(grad)
        lowering.store(outs[0], _affine(slope * inverse_std, weight))
    _affine_backward(samples, outs, grad, standard)
