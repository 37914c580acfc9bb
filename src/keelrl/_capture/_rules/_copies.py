"""Operators that fill, copy and join tensors."""

from typing import Any

from keelrl._capture._expressions import UnsupportedError
from keelrl._capture._lowering import Lowering, rule
from keelrl._capture._trace import View


@rule("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided")
def _empty(*_: Any, **__: Any) -> None:
    pass


@rule("zero", "zeros", "zeros_like", "new_zeros")
def _zeros(lowering: Lowering, out: View, *_: Any, **__: Any) -> None:
    lowering.store(out, 0)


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


@rule("arange")
def _arange(lowering: Lowering, out: View, *bounds: Any, **_: Any) -> None:
    if not all(isinstance(bound, int) for bound in bounds):
        raise UnsupportedError
    start, step = bounds[0] if bounds[1:] else 0, bounds[2] if bounds[2:] else 1
    lowering.store(out, lowering.positions(out.shape, 0) * step + start)


@rule("cat")
def _cat(lowering: Lowering, out: View, parts: list[View], dim: int) -> None:
    axis, start = dim % out.ndim, 0
    for part in parts:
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


@rule("select_backward")
def _select_backward(
    lowering: Lowering, out: View, grad: View, _sizes: list[int], dim: int, index: int
) -> None:
    lowering.store(out, 0)
    lowering.store(out.select(dim % out.ndim, index % out.shape[dim]), grad)


@rule("slice_backward")
def _slice_backward(
    lowering: Lowering, out: View, grad: View, _sizes: list[int], dim: int, *bounds: int
) -> None:
    axis, taken = dim % out.ndim, range(out.shape[dim])[slice(*bounds)]
    strides = [stride * taken.step if n == axis else stride for n, stride in enumerate(out.strides)]
    lowering.store(out, 0)
    part = out.narrow(axis, taken.start, len(taken))._replace(strides=tuple(strides))
    lowering.store(part, grad)
