"""Makes fewer passes over memory, and drops the work whose result nothing uses.

No step here changes a value: each element is computed by the same primitives in the same order.
"""

from collections import Counter, defaultdict
from collections.abc import Collection
from dataclasses import replace

from keelrl._capture._expressions import Expression, in_order, load, replace_loads
from keelrl._capture._nodes import Check, Loop, Node, Product, reach
from keelrl._capture._trace import Buffer, Call, View

_MOST_EXPRESSIONS = 96  # in one loop; more would spill registers, and compile slowly
_MOST_OUTS = 24  # most of which turn out to be unused
_LONGEST_EPILOGUE = 16
_MOST_ACCESSES = 32  # to a buffer, past which they count as one to all of it, to keep time linear


def optimize(nodes: list[Node], kept: Collection[Buffer]) -> list[Node]:
    """`kept` are the inputs and outputs, whose contents matter as external buffers' do."""
    nodes = _without_dead_work(_with_constants_inlined(nodes, kept), kept)
    nodes = _without_dead_work(_merge_loops(_with_epilogues(nodes, kept), kept), kept)
    return _without_copies(nodes, kept)


def _without_dead_work(nodes: list[Node], kept: Collection[Buffer]) -> list[Node]:
    live, remaining = set(kept), []

    def matters(view: View) -> bool:
        return view.buffer in live or view.buffer.is_external

    for original in reversed(nodes):
        node = original
        if isinstance(node, (Loop, Product)) and not any(map(matters, node.writes())):
            continue
        if isinstance(node, Loop) and not all(map(matters, node.outs)):
            pairs = [pair for pair in zip(node.outs, node.values, strict=True) if matters(pair[0])]
            node = Loop([out for out, _ in pairs], [value for _, value in pairs])
        live.update(view.buffer for view in node.reads())
        remaining.append(node)
    return remaining[::-1]


def _with_constants_inlined(nodes: list[Node], kept: Collection[Buffer]) -> list[Node]:
    """A tensor that is filled with a number, such as the first gradient, needs no memory."""
    writes = Counter(view.buffer for node in nodes for view in node.writes())
    constants: dict[Buffer, Expression] = {}

    def inlined(view: View, index: Expression | None = None) -> Expression:
        constant = constants.get(view.buffer)
        return constant if constant and constant.dtype == view.dtype else load(view, index)

    result = []
    for original in nodes:
        node = original
        if isinstance(node, Loop) and node.is_elementwise:
            if any(view.buffer in constants for view in node.reads()):
                node = Loop(node.outs, replace_loads(node.values, inlined))
            (out,) = node.outs
            is_final = writes[out.buffer] == 1 and not out.buffer.is_external
            is_small = len(node.expressions) <= _LONGEST_EPILOGUE
            if is_final and is_small and out.is_whole and not node.reads():
                constants[out.buffer] = node.values[0]
        result.append(node)
    return result


def _with_epilogues(nodes: list[Node], kept: Collection[Buffer]) -> list[Node]:
    """Moves a product down into the loop that alone uses it, such as its activation."""
    last_use = {v.buffer: at for at, node in enumerate(nodes) for v in node.reads() + node.writes()}
    unused: dict[Buffer, tuple[int, Product]] = {}  # products that nothing has touched since
    last_write: dict[Buffer, int] = {}
    result: list[Node | None] = list(nodes)
    for at, original in enumerate(nodes):
        node = original
        for view in original.reads() + original.writes():
            if view.buffer not in unused:
                continue
            place, product = unused.pop(view.buffer)
            if not isinstance(node, Loop) or not node.is_elementwise:
                continue
            is_last = last_use[view.buffer] == at and view.buffer not in kept
            is_fresh = all(last_write.get(read.buffer, -1) < place for read in product.reads())
            if is_fresh and (joined := _joined(product, node, is_last)):
                result[place], result[at], node = None, joined, joined
        last_write.update((view.buffer, at) for view in node.writes())
        if isinstance(node, Product) and not node.out.buffer.is_external:
            unused[node.out.buffer] = at, node
    return [node for node in result if node is not None]


def _joined(product: Product, loop: Loop, is_last_use: bool) -> Product | None:
    flat_axes = [axis for axis, size in enumerate(product.out.shape) if size == 1]
    result = product.out.permute([axis for axis in range(3) if axis not in flat_axes])
    loads = [e for e in loop.expressions if e.view is not None]
    others = [view for view in loop.reads() if view != result]
    (out,) = loop.outs
    if (
        loop.shape != result.shape
        or product.out.shape[2] == 1
        or not (is_last_use or out == result)
        or len(others) == len(loads)
        or any(expression.inputs for expression in loads)
        or any(view.buffer is result.buffer for view in others)
        or any(view.overlaps(out) for view in others + product.reads())
        or any(view.dtype != result.dtype or view.strides[-1] > 1 for view in (out, *others))
        or len(loop.expressions) + len(in_order([product.epilogue])) > _LONGEST_EPILOGUE
    ):
        return None

    def in_product(view: View) -> Expression:
        return product.epilogue if view == result else load(view.unsqueeze(*flat_axes))

    (epilogue,) = replace_loads(loop.values, in_product)
    return replace(product, out=out.unsqueeze(*flat_axes), epilogue=epilogue)


def _without_copies(nodes: list[Node], kept: Collection[Buffer]) -> list[Node]:
    """Has a product write straight to where it would be copied, such as into a flat gradient."""
    uses: dict[Buffer, list[tuple[int, View]]] = defaultdict(list)
    for at, node in enumerate(nodes):
        for view in node.reads() + node.writes():
            uses[view.buffer].append((at, view))
    result: list[Node | None] = list(nodes)
    for at, copy in enumerate(nodes):
        if not isinstance(copy, Loop) or not copy.is_elementwise or len(copy.expressions) > 1:
            continue
        (target, *more), source = copy.outs, copy.values[0].view
        if (
            more
            or source is None
            or any(v.buffer.is_external or v.buffer in kept for v in (source, target))
        ):
            continue
        (place, _), *later = uses[source.buffer]
        product = result[place]
        if (
            isinstance(product, Product)
            and len(later) == 1
            and product.out.buffer is source.buffer
            and product.out.is_whole
            and source.is_whole
            and (source.strides, source.dtype) == (target.strides, product.out.dtype)
            and not any(n < at and view.overlaps(target) for n, view in uses[target.buffer])
        ):
            moved = product.out._replace(buffer=target.buffer, offset=target.offset)
            result[place], result[at] = replace(product, out=moved), None
    return [node for node in result if node is not None]


def _merge_loops(nodes: list[Node], kept: Collection[Buffer]) -> list[Node]:
    """Moves each elementwise loop up into the last node that it needs, or the one before it."""
    result: list[Node] = []
    readers: dict[Buffer, list[tuple[int, View]]] = defaultdict(list)
    writers: dict[Buffer, list[tuple[int, View]]] = defaultdict(list)
    may_raise = -1  # an error must find later effects undone, and no bad index used

    def last(accesses: dict[Buffer, list[tuple[int, View]]], views: list[View]) -> int:
        places = (
            at for view in views for at, other in accesses[view.buffer] if view.overlaps(other)
        )
        return max(places, default=-1)

    for node in nodes:
        reads, writes, place = node.reads(), node.writes(), len(result)
        if isinstance(node, Loop) and node.is_elementwise and result:
            earliest = max(last(writers, reads + writes), last(readers, writes))
            looks_up = any(e.view is not None and e.inputs for e in node.expressions)
            if looks_up or any(v.buffer.is_external or v.buffer in kept for v in writes):
                earliest = max(earliest, may_raise)
            for host in sorted({earliest, len(result) - 1} - {-1}):
                if merged := _merged(result[host], node):
                    result[place := host] = merged
                    break
        if place == len(result):
            result.append(node)
        if isinstance(node, (Check, Call)):
            may_raise = place
        for accesses, views in ((readers, reads), (writers, writes)):
            for view in views:
                known = accesses[view.buffer]
                known.append((place, view))
                if len(known) > _MOST_ACCESSES:
                    known[:] = [(max(at for at, _ in known), reach(view, index=True))]
    return result


def _merged(first: Node, second: Loop) -> Loop | None:
    if not isinstance(first, Loop) or not first.is_elementwise or first.shape != second.shape:
        return None
    stored = dict(zip(first.outs, first.values, strict=True))
    if (
        len(first.expressions) + len(second.expressions) > _MOST_EXPRESSIONS
        or len(stored.keys() | second.outs) > _MOST_OUTS
        or _crosses(first.outs, second)
        or _crosses(second.outs, first)
    ):
        return None
    values = replace_loads(
        second.values, lambda view, *index: stored.get(view) or load(view, *index)
    )
    stored.update(zip(second.outs, values, strict=True))
    return Loop(list(stored), list(stored.values()))


def _crosses(outs: list[View], loop: Loop) -> bool:
    """Whether `loop` meets one of `outs` anywhere but at the same element."""
    accesses = [(e.view, bool(e.inputs)) for e in loop.expressions if e.view is not None]
    return any(
        view.buffer is out.buffer and (is_indexed or (view != out and view.overlaps(out)))
        for view, is_indexed in accesses + [(view, False) for view in loop.outs]
        for out in outs
    )
