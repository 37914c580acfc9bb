"""Takes a large batch through its nodes a tile of rows at a time, which keeps them in the cache.

Each activation of a batch of thousands would otherwise go out to memory and come back. A stage is
a set of nodes in which a row needs only the same row of the others. Sums over the rows, such as a
weight's gradient, are finished after the stage.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

from keelrl._capture._expressions import cast, load, map_views
from keelrl._capture._nodes import Check, Loop, Node, Product, Tiles
from keelrl._capture._trace import Buffer, Call, Draw, Trace, View

_FEWEST_ROWS, _LEAST_BYTES = 2048, 2**20  # of a product's result, for tiles to repay their cost
_TILE_BYTES = 96 * 1024  # of the widest tensor
_FEWEST_IN_A_TILE = 128  # rows, over which the cost of reading each weight is spread
_EFFECTS = Buffer(0)  # stands for all that must keep its order: draws, errors and lasting writes


def rows_to_tile(trace: Trace) -> int | None:
    """The rows of the batch, if it is large enough, and can be cut into equal tiles."""
    calls = (call for call in trace.calls if isinstance(call, Call))
    results = (c.result for c in calls if c.operator._schema.name in ("aten::mm", "aten::addmm"))
    large = (x for x in results if x.shape[0] >= _FEWEST_ROWS and 4 * x.numel >= _LEAST_BYTES)
    if (largest := max(large, key=lambda view: view.numel, default=None)) is None:
        return None
    rows, columns = largest.shape
    return rows if _FEWEST_IN_A_TILE // 2 <= _tile_size(rows, 4 * columns) <= rows // 2 else None


def tiled(nodes: list[Node], rows: int, trace: Trace, threads: int) -> list[Node]:
    uses = Counter(buffer for node in nodes for buffer in _buffers(node.reads() + node.writes()))
    uses.update(_buffers(trace.inputs + trace.outputs))
    result: list[Node] = []
    for segment in _between_checks(nodes, _buffers(trace.inputs)):
        waiting = segment
        while waiting:
            stage = _Stage(rows)
            for node in waiting:
                stage.offer(node)
            done, waiting = stage.finish(uses, threads)
            result += done
    return result


class _Access(NamedTuple):
    """`axis` is the one along the rows, if any. `overhang` elements lie past the real columns."""

    view: View
    axis: int | None
    overhang: int = 0

    @property
    def row_stride(self) -> int:
        return 0 if self.axis is None else self.view.strides[self.axis]

    @property
    def row_bytes(self) -> int:
        return self.row_stride * self.view.dtype.itemsize

    def keeps_to_its_row(self) -> bool:
        """Whether the buffer is blocks of whole rows, and each index stays within its own row."""
        view = self.view
        if self.axis is None or not (block := view.shape[self.axis] * self.row_stride):
            return False
        others = (n for n in range(view.ndim) if n != self.axis)
        within = sum((view.shape[n] - 1) * (view.strides[n] % block) for n in others)
        is_inside = view.offset % block + within - self.overhang < self.row_stride
        return is_inside and view.buffer.nbytes % (block * view.dtype.itemsize) == 0


class _Touched:
    """The buffers that some nodes read and write."""

    def __init__(self) -> None:
        self.read: set[Buffer] = set()
        self.written: set[Buffer] = set()

    def add(self, node: Node) -> None:
        self.read |= _buffers(node.reads())
        self.written |= _written(node)

    def conflicts_with(self, node: Node) -> bool:
        """Whether the order between these nodes and `node` matters."""
        written = _written(node)
        return bool(self.written & (written | _buffers(node.reads())) or self.read & written)


class _Stage:
    """Sorts nodes into those that run before it, in it, and after it. A sum is in it and after."""

    def __init__(self, rows: int) -> None:
        self._rows = rows
        self._before: list[Node] = []
        self._members: list[Loop | Product] = []
        self._after: list[Node] = []
        self._accesses: dict[Buffer, list[_Access]] = defaultdict(list)
        self._looked_up: set[Buffer] = set()
        self._within, self._later = _Touched(), _Touched()

    def offer(self, node: Node) -> None:
        if isinstance(node, (Loop, Product)) and self._admits(node):
            self._members.append(node)
            if not self._is_sum(node):
                self._within.add(node)
                return
            self._within.read |= _buffers(node.reads())
        elif not (self._within.conflicts_with(node) or self._later.conflicts_with(node)):
            self._before.append(node)
            return
        self._after.append(node)
        self._later.add(node)

    def finish(self, uses: Counter[Buffer], threads: int) -> tuple[list[Node], list[Node]]:
        """The nodes up to the end of the stage, and those that are left."""
        if not self._members:
            return self._before, self._after
        rows, written = self._rows, self._within.written - {_EFFECTS}
        size = _tile_size(rows, max((buffer.nbytes // rows for buffer in written), default=4))
        count = rows // size
        own_uses = Counter(b for n in self._members for b in _buffers(n.reads() + n.writes()))
        private = {
            buffer: Buffer(buffer.nbytes // count)
            for buffer in written
            if own_uses[buffer] == uses[buffer] and not buffer.is_external
        }
        shifts = {b: size * each[0].row_bytes for b, each in self._accesses.items()}
        tiles = Tiles([], count, min(threads, count), set(private.values()), shifts, {})

        def first_tile(access: _Access) -> View:
            view = access.view if access.axis is None else access.view.narrow(access.axis, 0, size)
            if view.buffer not in private:
                return view
            block = rows * access.row_stride
            offset, *strides = (
                n // block * (block // count) + n % block for n in (view.offset, *view.strides)
            )
            return View(private[view.buffer], view.dtype, offset, view.shape, tuple(strides))

        finishing: dict[Node, Node] = {}
        for member in self._members:
            node = _with_accesses(member, rows, first_tile)
            if self._is_sum(member):
                node, finishing[member] = _in_partial_sums(node, tiles, self._before)
            tiles.body.append(node)
        return [*self._before, tiles], [finishing.get(node, node) for node in self._after]

    def _admits(self, node: Loop | Product) -> bool:
        """If so, it also takes note of the node's accesses."""
        if _sizes(node).count(self._rows) != 1:
            return False
        is_sum = self._is_sum(node)
        is_across = isinstance(node, Product) and node.out.shape[1] != self._rows
        if is_across and not (is_sum and node.epilogue.primitive == "product"):  # type: ignore[union-attr]
            return False
        if is_sum:
            is_held_back = bool(self._later.written & _buffers(node.reads()))
        else:
            is_held_back = self._later.conflicts_with(node)

        found: dict[Buffer, list[_Access]] = defaultdict(list)

        def note(access: _Access) -> View:
            found[access.view.buffer].append(access)
            return access.view

        _with_accesses(node, self._rows, note)
        own, looked_up = _buffers(node.writes()), self._looked_up | _looked_up(node)
        if is_sum:
            if isinstance(node, Product) and node.start:  # which is added after the stage
                is_held_back |= node.start.buffer in self._within.written
            is_held_back |= bool(own & _buffers(node.reads()))
            found = {buffer: each for buffer, each in found.items() if buffer not in own}
        for buffer, accesses in found.items():
            together = self._accesses.get(buffer, []) + accesses
            is_held_back |= len({access.row_bytes for access in together}) > 1
            if buffer in own or buffer in self._within.written:
                is_held_back |= not all(access.keeps_to_its_row() for access in together)
                # With room for only one block, a lookup cannot leave its row.
                has_blocks = buffer.nbytes > self._rows * accesses[0].row_bytes
                is_held_back |= has_blocks and buffer in looked_up
        if not is_held_back:
            self._looked_up = looked_up
            for buffer, accesses in found.items():
                self._accesses[buffer] += accesses
        return not is_held_back

    def _is_sum(self, node: Loop | Product) -> bool:
        """Whether it joins all the rows."""
        if isinstance(node, Product):
            return node.left.shape[2] == self._rows
        return node.reduction is not None and not node.outs[0].strides[node.shape.index(self._rows)]


def _with_accesses(
    node: Loop | Product, rows: int, change: Callable[[_Access], View]
) -> Loop | Product:
    if isinstance(node, Loop):
        return node.with_views(lambda view: change(_Access(view, node.shape.index(rows))))
    if node.left.shape[2] == rows:
        _, panels, _, width = node.right.shape
        overhang = panels * width - node.out.shape[2] if node.right.strides[1] == width else 0
        left, right = change(_Access(node.left, 2)), change(_Access(node.right, 2, overhang))
        return replace(node, left=left, right=right)

    def by_rows(view: View) -> View:
        return change(_Access(view, 1))

    return Product(
        by_rows(node.out),
        by_rows(node.left),
        change(_Access(node.right, None)),
        node.start and by_rows(node.start),
        map_views([node.epilogue], by_rows)[0],
    )


def _in_partial_sums(
    node: Loop | Product, tiles: Tiles, before: list[Node]
) -> tuple[Loop | Product, Loop]:
    """The node with a result for each tile or thread, and the loop that then joins those."""
    if isinstance(node, Product):  # whose sums are large, so each thread adds to one of its own
        sums = View.new((tiles.threads, *node.out.shape), node.out.dtype)
        before.append(Loop([sums], [cast(0, sums.dtype)]))
        tiles.thread_shifts[sums.buffer] = sums.buffer.nbytes // tiles.threads
        first = sums.select(0, 0)
        total = sum((load(sums.select(0, n)) for n in range(1, tiles.threads)), load(first))
        finishing = Loop([node.out], [total if node.start is None else total + node.start])
        return replace(node, out=first, start=first), finishing
    (out,) = node.outs
    axes = [axis for axis, stride in enumerate(out.strides) if stride]
    result = out.permute(axes)
    sums = View.new((tiles.count, *result.shape), out.dtype)
    tiles.shifts[sums.buffer] = sums.buffer.nbytes // tiles.count
    first = sums.select(0, 0).unsqueeze(*(n for n in range(out.ndim) if n not in axes))
    finishing = Loop([result.unsqueeze(0).expand(sums.shape)], [load(sums)], node.reduction)
    return replace(node, outs=[first.expand(out.shape)]), finishing


def _between_checks(nodes: list[Node], inputs: set[Buffer]) -> Iterator[list[Node]]:
    """So as to cut no stage, each check comes after only what it needs, and earlier effects."""
    waiting: list[Node] = []
    for node in nodes:
        if not isinstance(node, Check):
            waiting.append(node)
            continue
        needed, first, others = _Touched(), [], []
        needed.add(node)
        needed.read |= inputs  # a write to one lasts too
        for earlier in reversed(waiting):
            if needed.conflicts_with(earlier):
                needed.add(earlier)
                first.append(earlier)
            else:
                others.append(earlier)
        yield first[::-1]
        yield [node]
        waiting = others[::-1]
    yield waiting


def _tile_size(rows: int, row_bytes: int) -> int:
    """The divisor of `rows` that is nearest to the best size."""
    best = max(_TILE_BYTES // max(row_bytes, 1), _FEWEST_IN_A_TILE)
    small = [n for n in range(1, int(rows**0.5) + 1) if rows % n == 0]
    return min(small + [rows // n for n in small], key=lambda n: max(n / best, best / n))


def _sizes(node: Loop | Product) -> tuple[int, ...]:
    return node.shape if isinstance(node, Loop) else (*node.out.shape, node.left.shape[2])


def _buffers(views: Iterable[View]) -> set[Buffer]:
    return {view.buffer for view in views}


def _looked_up(node: Loop | Product) -> set[Buffer]:
    if isinstance(node, Product):
        return set()
    loaded = _buffers(e.view for e in node.expressions if e.view is not None and e.inputs)
    return loaded if node.index is None else loaded | _buffers(node.outs)


def _written(node: Node) -> set[Buffer]:
    written = _buffers(node.writes())
    has_effects = isinstance(node, (Call, Draw, Check)) or any(b.is_external for b in written)
    return written | {_EFFECTS} if has_effects else written
