"""Operators that fill, copy and join tensors."""

from collections.abc import Callable
from typing import Any

import torch

from keelrl._capture._expressions import load, where
from keelrl._capture._lowering import Lowering, rule
from keelrl._capture._trace import View


@rule("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided")
def _empty(*_: Any, **__: Any) -> None:
    pass


@rule("zero", "zeros", "zeros_like", "new_zeros")
def _zeros(lowering: Lowering, out: View, *_: Any, **__: Any) -> None:
    lowering.store(out, 0)


@rule("_foreach_zero")
def _zero_each(lowering: Lowering, _none: None, targets: list[View]) -> None:
    for target in targets:
        lowering.store(target, 0)


@rule("ones", "ones_like", "new_ones")
def _ones(lowering: Lowering, out: View, *_: Any, **__: Any) -> None:
    lowering.store(out, 1)


@rule("fill", "full", "full_like", "new_full", "scalar_tensor", "clone", "_to_copy")
def _last_argument(lowering: Lowering, out: View, *args: Any, **_: Any) -> None:
    lowering.store(out, args[-1])


@rule("copy")
def _copy(lowering: Lowering, out: View, _target: View, source: View, _waits: bool) -> None:
    lowering.store(out, source)


@rule("_foreach_copy")
def _copy_each(
    lowering: Lowering, _none: None, targets: list[View], sources: list[View], _waits: bool
) -> None:
    for target, source in zip(targets, sources, strict=True):
        lowering.store(target, source)


def _constant(make: Callable[..., torch.Tensor]) -> Callable[..., None]:
    """For an operator of numbers alone, which torch then computes only once."""

    def apply(lowering: Lowering, out: View, *numbers: float, **_: Any) -> None:
        lowering.store(out, View.external(make(*numbers, dtype=out.dtype, device="cpu")))

    return apply


rule("arange")(_constant(torch.arange))
rule("linspace.")(_constant(torch.linspace))
rule("eye")(_constant(torch.eye))


@rule("cat")
def _cat(lowering: Lowering, out: View, parts: list[View], dim: int) -> None:
    axis, start = dim % out.ndim, 0
    for part in parts:
        if part.numel:
            lowering.store(out.narrow(axis, start, part.shape[axis]), part)
            start += part.shape[axis]


@rule("stack")
def _stack(lowering: Lowering, out: View, parts: list[View], dim: int) -> None:
    for index, part in enumerate(parts):
        lowering.store(out.select(dim % out.ndim, index), part)


@rule("repeat")
def _repeat(lowering: Lowering, out: View, x: View, repeats: list[int]) -> None:
    x = x.unsqueeze(*range(out.ndim - x.ndim))
    for axis in reversed(range(out.ndim)):
        out, x = out.unflatten(axis, repeats[axis]), x.unsqueeze(axis)
    lowering.store(out, x)


@rule("flip")
def _flip(lowering: Lowering, out: View, x: View, dims: list[int]) -> None:
    """No view runs backwards, so each element is looked up from the first along those axes."""
    axes = [dim % x.ndim for dim in dims] if x.ndim else []
    offsets = [(x.shape[n] - 1 - lowering.positions(x.shape, n)) * x.strides[n] for n in axes]
    first = x._replace(strides=tuple(0 if n in axes else s for n, s in enumerate(x.strides)))
    lowering.store(out, load(first, sum(offsets[1:], offsets[0])) if axes else x)


@rule("constant_pad_nd")
def _pad(lowering: Lowering, out: View, x: View, widths: list[int], value: float) -> None:
    """A negative width crops."""
    lowering.store(out, value)
    for axis, before in zip(reversed(range(x.ndim)), widths[::2], strict=False):
        cropped, padded = max(-before, 0), max(before, 0)
        if (length := min(x.shape[axis] - cropped, out.shape[axis] - padded)) <= 0:
            return
        x, out = x.narrow(axis, cropped, length), out.narrow(axis, padded, length)
    lowering.store(out, x)


def _triangle(side: int) -> Callable[..., None]:
    def apply(lowering: Lowering, out: View, x: View, diagonal: int) -> None:
        rows, columns = (lowering.positions(x.shape[-2:], axis) for axis in range(2))
        lowering.store(out, where((columns - rows - diagonal) * side >= 0, x, 0))

    return apply


rule("tril")(_triangle(-1))
rule("triu")(_triangle(1))


@rule("select_backward")
def _select_backward(
    lowering: Lowering, out: View, grad: View, _sizes: list[int], dim: int, index: int
) -> None:
    lowering.store(out, 0)
    lowering.store(out.select(dim % out.ndim, index % out.shape[dim]), grad)


@rule("diagonal_backward")
def _diagonal_backward(
    lowering: Lowering, out: View, grad: View, _sizes: list[int], offset: int, *dims: int
) -> None:
    down, across = (dim % out.ndim for dim in dims)
    start = offset * out.strides[across] if offset > 0 else -offset * out.strides[down]
    others = [stride for axis, stride in enumerate(out.strides) if axis not in (down, across)]
    strides = *others, out.strides[down] + out.strides[across]
    lowering.store(out, 0)
    lowering.store(out._replace(offset=out.offset + start, shape=grad.shape, strides=strides), grad)


@rule("slice_backward")
def _slice_backward(
    lowering: Lowering, out: View, grad: View, _sizes: list[int], dim: int, *bounds: int
) -> None:
    axis, taken = dim % out.ndim, range(out.shape[dim])[slice(*bounds)]
    strides = [stride * taken.step if n == axis else stride for n, stride in enumerate(out.strides)]
    lowering.store(out, 0)
    part = out.narrow(axis, taken.start, len(taken))._replace(strides=tuple(strides))
    lowering.store(part, grad)
