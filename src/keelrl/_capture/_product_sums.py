"""Turns a long sum of thin matrix products into one product.

The gradient of a weight that is used at each step of a sequence is `a1 @ b1 + a2 @ b2 + ...`, where
every term writes a whole matrix for little arithmetic. That is `[a1 a2 ...] @ [b1; b2; ...]`, which
differs only in the order of its additions, as any two ways to multiply matrices do.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch

from keelrl._capture._trace import Buffer, Call, Draw, Trace, View

aten = torch.ops.aten

_FEWEST_TERMS = 4
_PADDING = 16  # a cache line after each row, so that the rows do not all fall in one cache set


class _Term(NamedTuple):
    """`left.T @ right`, so that both have the depth as their first axis."""

    call: Call
    left: View
    right: View


@dataclass(slots=True)
class _Sum:
    """`out` is the sum of `terms`, by way of `additions`, of which the last gives it."""

    out: View
    terms: list[_Term]
    additions: list[Call]

    def seen_as(self, view: View) -> "_Sum | None":
        if view == self.out:
            return self
        if view == self.out.permute((1, 0)):
            terms = [_Term(term.call, term.right, term.left) for term in self.terms]
            return _Sum(view, terms, self.additions)
        return None


def with_sums_joined(trace: Trace) -> list[Call | Draw]:
    replacements: dict[Call | Draw, list[Call]] = {}
    for total in _sums(trace):
        if len(total.terms) >= _FEWEST_TERMS:
            replacements.update(_as_one_product(total))
    return [new for call in trace.calls for new in replacements.get(call, [call])]


def _sums(trace: Trace) -> list[_Sum]:
    """The longest sums whose terms and partial results nothing else touches."""
    calls = [call for call in trace.calls if isinstance(call, Call)]
    uses = Counter(view.buffer for call in calls for view in call.reads())
    uses.update(view.buffer for view in trace.outputs)
    sums: dict[Buffer, _Sum] = {}

    def operand(view: object, out: View) -> _Sum | None:
        if not isinstance(view, View) or view.shape != out.shape or uses[view.buffer] > 1:
            return None
        return sums[view.buffer].seen_as(view) if view.buffer in sums else None

    for call in calls:
        out = call.result
        if call.operator is aten.mm.default and _is_thin(*call.args):
            left, right = call.args
            sums[out.buffer] = _Sum(out, [_Term(call, left.permute((1, 0)), right)], [])
        elif call.operator is aten.add.Tensor and call.kwargs.get("alpha", 1) == 1:
            first, second = (operand(view, out) for view in call.args)
            if first and second:
                del sums[first.out.buffer], sums[second.out.buffer]
                additions = [*first.additions, *second.additions, call]
                sums[out.buffer] = _Sum(out, first.terms + second.terms, additions)
    return list(sums.values())


def _is_thin(left: View, right: View) -> bool:
    """Whether the factors are no more to copy than their product is to write."""
    size = left.shape[0] * right.shape[1]
    return left.dtype == torch.float32 and 0 < left.numel + right.numel <= size


def _as_one_product(total: _Sum) -> Iterator[tuple[Call, list[Call]]]:
    """Each term's factors are copied where it stood, since they may change afterwards."""
    out, depth = total.out, sum(term.left.shape[0] for term in total.terms)
    left, right = (
        View.new((depth, size + _PADDING), out.dtype).narrow(1, 0, size) for size in out.shape
    )
    start = 0
    for term in total.terms:
        length = term.left.shape[0]
        copies = [
            _copy(stacked.narrow(0, start, length), factor)
            for stacked, factor in ((left, term.left), (right, term.right))
        ]
        yield term.call, copies
        start += length
    yield from ((addition, []) for addition in total.additions[:-1])
    if out.strides[1] != 1:  # a product is fastest along consecutive columns
        out, left, right = out.permute((1, 0)), right, left
    product = Call(aten.mm.default, (left.permute((1, 0)), right), {}, out, [], {0: out})
    yield total.additions[-1], [product]


def _copy(target: View, source: View) -> Call:
    return Call(aten.copy_.default, (target, source), {}, target, [target], {})
