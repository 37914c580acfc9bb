"""From torch's operators to nodes, by one rule for each. A call without a rule stays torch's."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch

from keelrl._capture._expressions import (
    DTYPES,
    Expression,
    UnsupportedError,
    Value,
    cast,
    in_order,
    load,
    map_views,
)
from keelrl._capture._nodes import Check, Loop, Node
from keelrl._capture._product_sums import with_sums_joined
from keelrl._capture._trace import Call, Draw, Trace, View, find

RuleT = TypeVar("RuleT", bound=Callable[..., None])

RULES: dict[str, Callable[..., None]] = {}
_TAKE_EMPTY = {"empty", "cat", "native_batch_norm", "native_batch_norm_backward"}
_LONGEST_UNROLLED = 4  # a shorter reduction would leave most of a vector's lanes idle
_LONGEST_FLOAT32_SUM = 2**15  # past which rounding errors would add up to more than torch's
LEAST_SHARED_ELEMENTS = 8192  # for each thread; fewer are done before another could start


def rule(*names: str) -> Callable[[RuleT], RuleT]:
    """Registers `function(lowering, result, *arguments)` for ATen's operators of these names.

    A name such as "sum" covers all overloads, and "max.dim" just one. Arguments come by position
    in the schema's order, with its defaults, and the keyword-only ones by name.
    """

    def register(function: RuleT) -> RuleT:
        RULES.update(dict.fromkeys(names, function))
        return function

    return register


def lower(trace: Trace, threads: int, tiled_rows: int | None) -> list[Node]:
    calls = with_sums_joined(trace)
    reads = Counter(view for call in calls for view in call.reads())
    lowering = Lowering(1 if tiled_rows else threads, reads, tiled_rows)  # threads then take tiles
    for call in calls:
        lowering.add(call)
    return lowering.nodes


class Lowering:
    """What rules write with. A value is an expression whose loads broadcast to the result."""

    def __init__(self, threads: int, reads: Counter[View], tiled_rows: int | None) -> None:
        self.threads, self.tiled_rows = threads, tiled_rows
        self.reads = reads  # the calls that take each view
        self.nodes: list[Node] = []
        self.rearranged: dict[View, View] = {}  # copies in another layout, while they hold

    def add(self, call: Call | Draw) -> None:
        count, rearranged = len(self.nodes), dict(self.rearranged)
        try:
            if isinstance(call, Draw):
                raise UnsupportedError
            self._call = call
            self._apply_rule(call)
        except UnsupportedError:
            del self.nodes[count:]
            self.rearranged = rearranged
            self.emit(call)

    def emit(self, node: Node) -> None:
        self.nodes.append(node)
        for written in node.writes():
            for stale in [view for view in self.rearranged if view.overlaps(written)]:
                del self.rearranged[stale]

    def store(self, out: View, value: Value) -> None:
        loop = _simplified(Loop([out], self._broadcast([cast(value, out.dtype)], out.shape)))
        if any(view != loop.outs[0] and view.overlaps(out) for view in loop.reads()):
            self.store(out, self.keep(cast(value, out.dtype), out.shape))
        else:
            self.emit(loop)

    def keep(self, value: Expression, shape: Sequence[int]) -> Expression:
        """`value`, worked out once and held in memory."""
        out = View.new(shape, value.dtype)
        self.store(out, value)
        return load(out)

    def reduce(
        self, primitive: str, value: Expression, shape: Sequence[int], axes: Sequence[int]
    ) -> Expression:
        """`value`, of `shape`, joined over `axes`. They stay in the result, with size 1."""
        (value,) = self._broadcast([value], shape)
        axes = [axis for axis in axes if shape[axis] > 1]
        kept = [1 if axis in axes else size for axis, size in enumerate(shape)]
        count = math.prod(shape[axis] for axis in axes)
        if not axes:
            return value
        if count <= _LONGEST_UNROLLED and len(axes) == 1:
            total, *others = (
                map_views([value], lambda view, at=at: view.narrow(axes[0], at, 1))[0]  # type: ignore[misc]
                for at in range(count)
            )
            for other in others:
                total = Expression(primitive, value.dtype, (total, other))
            return self.keep(total, kept)

        parts = self.threads
        if (
            axes[0] == 0
            and shape[0] % parts == 0
            and parts * LEAST_SHARED_ELEMENTS <= count * math.prod(kept)
            and 1 < parts < shape[0]
        ):
            # Each thread joins the rows that it has just computed, and holds in its own cache.
            (halves,) = map_views([value], lambda view: view.unflatten(0, parts))
            split = (parts, shape[0] // parts, *shape[1:])
            partial = self.reduce(primitive, halves, split, [axis + 1 for axis in axes])
            (value,) = map_views([partial], lambda view: view.select(1, 0))
            shape, axes = (parts, *kept[1:]), [0]

        out = View.new(kept, value.dtype)
        if primitive == "add" and value.dtype == torch.float32 and count > _LONGEST_FLOAT32_SUM:
            value = cast(value, torch.float64)
        self.emit(
            _simplified(Loop([out.expand(shape)], self._broadcast([value], shape), primitive))
        )
        return load(out)

    def scatter(self, out: View, index: Expression, value: Expression) -> None:
        """Store each element `index` elements further on in `out`, one after another."""
        value, index = self._broadcast([cast(value, out.dtype), index], out.shape)
        self.emit(Loop([out.expand(out.shape)], [value], index=index))

    def require(self, holds: Expression, shape: Sequence[int], *indices: View) -> None:
        """Unless `holds` everywhere, raise the error that torch has for these `indices`."""
        fails = self.reduce("maximum", ~holds, shape, range(len(shape)))
        flag = fails.view or self.keep(fails, [1] * len(shape)).view
        assert flag is not None
        self.emit(Check(flag, list(indices), self._call))

    def positions(self, shape: Sequence[int], axis: int) -> Expression:
        """Each element's index along `axis`."""
        numbers = View.external(torch.arange(shape[axis], device="cpu"))
        return load(numbers.unsqueeze(*(n for n in range(len(shape)) if n != axis)))

    def _apply_rule(self, call: Call) -> None:
        schema = call.operator._schema
        namespace, _, name = schema.name.partition("::")
        name = name.removesuffix("_")  # in place, the result is the first argument
        function = RULES.get(f"{name}.{schema.overload_name}") or RULES.get(name)
        views = list(find(View, (call.args, call.kwargs, call.result)))
        if namespace != "aten" or function is None:
            raise UnsupportedError
        if any(view.dtype not in DTYPES for view in views):
            raise UnsupportedError
        if name not in _TAKE_EMPTY and not all(view.numel for view in views):
            raise UnsupportedError
        args, kwargs = list(call.args), dict(call.kwargs)
        for argument in schema.arguments[len(args) :]:
            if argument.is_out:  # its dtype, unlike a result's, need not be the one to compute in
                raise UnsupportedError
            if not argument.kwarg_only:
                args.append(kwargs.pop(argument.name, argument.default_value))
        function(self, call.result, *args, **kwargs)

    @staticmethod
    def _broadcast(values: list[Expression], shape: Sequence[int]) -> list[Expression]:
        return map_views(values, lambda view: view.expand(shape))


def _simplified(loop: Loop) -> Loop:
    """Without axes of size 1, and in the order of memory, so that like loops look alike."""
    views = [e.view for e in in_order(loop.values) if e.view is not None]
    guide = loop.outs[0] if loop.reduction is None or not views else views[0]
    axes = [axis for axis, size in enumerate(loop.shape) if size > 1]
    axes.sort(key=lambda axis: -guide.strides[axis] if guide.strides[axis] else -math.inf)
    return loop.with_views(lambda view: view.permute(axes))


def axes_of(dims: Any, ndim: int) -> list[int]:
    """torch's ways to name axes: one or several, from either end, or none for all."""
    if not ndim:
        return []
    if isinstance(dims, int):
        return [dims % ndim]
    return sorted(dim % ndim for dim in dims) if dims else list(range(ndim))
