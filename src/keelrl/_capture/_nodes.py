"""The few kinds of work that every operator is lowered to. All say what they read and write."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import TypeAlias

from keelrl._capture._expressions import Expression, in_order, map_views
from keelrl._capture._trace import Buffer, Call, Draw, View


@dataclass(frozen=True, eq=False)
class Loop:
    """Stores each of `values` in its view of `outs`, at every index. All views have one shape.

    Attributes:
        reduction: The primitive that joins the values for which the only out has stride 0.
        index: Moves the only out by this many elements, as an indexed `load` is moved.
    """

    outs: list[View]
    values: list[Expression]
    reduction: str | None = None
    index: Expression | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.outs[0].shape

    @cached_property
    def expressions(self) -> list[Expression]:
        return in_order(self.values if self.index is None else [self.index, *self.values])

    @cached_property
    def is_elementwise(self) -> bool:
        return self.reduction is None and self.index is None

    def reads(self) -> list[View]:
        return [reach(e.view, e.inputs) for e in self.expressions if e.view is not None]

    def writes(self) -> list[View]:
        return [reach(out, self.index) for out in self.outs]

    def with_views(self, change: Callable[[View], View]) -> Loop:
        roots = map_views(self.values if self.index is None else [*self.values, self.index], change)
        index = None if self.index is None else roots.pop()
        return Loop([change(out) for out in self.outs], roots, self.reduction, index)


@dataclass(frozen=True, eq=False)
class Product:
    """`out[b] = epilogue(start[b] + left[b] @ right[b])`, in float32.

    Attributes:
        out: `[batch, rows, columns]`, with consecutive columns, as are `start`'s.
        right: `[batch, panels, depth, width]`: its columns in panels, of which the last may be
            partly outside the matrix.
        epilogue: Has the primitive "product" for the sum, and loads of the shape of `out`.
    """

    out: View
    left: View
    right: View
    start: View | None
    epilogue: Expression

    def reads(self) -> list[View]:
        loads = [e.view for e in in_order([self.epilogue]) if e.view is not None]
        return [self.left, self.right, *([] if self.start is None else [self.start]), *loads]

    def writes(self) -> list[View]:
        return [self.out]


@dataclass(frozen=True, eq=False)
class Check:
    """Stops if `flag` is true, and has torch raise its own error by making `call` on `indices`."""

    flag: View
    indices: list[View]
    call: Call

    def reads(self) -> list[View]:
        return [self.flag, *self.indices]

    def writes(self) -> list[View]:
        return []


@dataclass(frozen=True, eq=False)
class Tiles:
    """Runs `body`, which is written for the first tile of a batch's rows, on each of `count`.

    Attributes:
        private: The buffers that only `body` uses. Each thread has its own, for one tile.
        shifts, thread_shifts: The bytes by which other buffers' views move from one tile to the
            next, and from one thread to the next.
    """

    body: list[Loop | Product]
    count: int
    threads: int
    private: set[Buffer]
    shifts: dict[Buffer, int]
    thread_shifts: dict[Buffer, int]

    def reads(self) -> list[View]:
        return self._shared(view for node in self.body for view in node.reads())

    def writes(self) -> list[View]:
        return self._shared(view for node in self.body for view in node.writes())

    def _shared(self, views: Iterable[View]) -> list[View]:
        return [reach(view, index=True) for view in views if view.buffer not in self.private]


# A `Call` here is one that is handed to torch.
Node: TypeAlias = Loop | Product | Check | Tiles | Call | Draw


def reach(view: View, index: object) -> View:
    """All that an access may touch. With an index, that is the whole buffer."""
    if not index:
        return view
    count = -(-view.buffer.nbytes // view.dtype.itemsize)
    return view._replace(offset=0, shape=(count,), strides=(1,))
