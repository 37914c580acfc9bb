"""A weight that is used at every step of a sequence, against eager torch."""

import pytest
import torch
from capture.programs import needs_replay, replayed

import keelrl
from keelrl._capture import _lowering
from keelrl.nn._cells import CELLS

pytestmark = needs_replay


@pytest.fixture
def products(monkeypatch):
    """For each recording, the number of matrix products that are left to lower."""
    counts, join = [], _lowering.with_sums_joined

    def counted(trace):
        calls = join(trace)
        counts.append(sum(call.operator is torch.ops.aten.mm.default for call in calls))
        return calls

    monkeypatch.setattr(_lowering, "with_sums_joined", counted)
    return counts


def factors(terms=6):
    """Small whole numbers, whose sums are exact in any order."""
    shapes = (terms, 8, 2), (terms, 2, 8)
    return [torch.randint(-4, 5, shape).float() for shape in shapes]


def added(terms):
    return sum(terms[1:], terms[0])


def test_a_sum_of_six_thin_products_is_one_product(products):
    replayed(lambda a, b: added([a[n] @ b[n] for n in range(6)]), *factors(), tolerance=0)
    assert products == [1]


def test_terms_may_be_transposed_and_added_in_any_order(products):
    def total(a, b):
        terms = [a[n] @ b[n] for n in range(6)]
        return (terms[0].T + terms[1].T).T + (added(terms[2:5]) + terms[5].T)

    replayed(total, *factors(), tolerance=0)
    assert products == [1]


def test_a_partial_sum_that_is_returned_keeps_its_value(products):
    def totals(a, b):
        terms = [a[n] @ b[n] for n in range(6)]
        partial = added(terms[:4])
        return partial, partial + terms[4] + terms[5]

    replayed(totals, *factors(), tolerance=0)
    assert products == [3]


def test_a_factor_that_changes_between_terms_counts_as_it_was(products):
    def total(a, b):
        left = a[0].clone()
        return added([left.add_(1) @ b[n] for n in range(6)])

    replayed(total, *factors(), tolerance=0)
    assert products == [1]


@pytest.mark.parametrize(
    "join",
    [
        lambda total, term: total.add(term, alpha=2),
        lambda total, term: total + term.mul_(2),
        lambda total, term: total + term[:1],
        lambda total, term: total + term + term,
    ],
)
def test_a_term_that_is_not_simply_added_stays_apart(join):
    def total(a, b):
        return join(added([a[n] @ b[n] for n in range(5)]), a[5] @ b[5])

    replayed(total, *factors(), tolerance=0)


def test_a_weight_that_changes_along_the_sequence_is_packed_again():
    def unroll(x, weight):
        weight, outputs = weight.clone(), []
        for _ in range(8):
            outputs.append(x @ weight.T)
            weight.add_(1)
        return outputs

    x, weight = (torch.randint(-4, 5, shape).float() for shape in ((1, 32), (80, 32)))
    replayed(unroll, x, weight, tolerance=0)


@pytest.mark.parametrize(("kind", "batch", "size"), [("lstm", 1, 48), ("gru", 7, 20)])
def test_a_cell_has_eager_gradients_through_time(kind, batch, size):
    torch.manual_seed(0)
    cell = CELLS[kind](3, size)

    def gradients(inputs):
        state, loss = [torch.zeros(batch, size)] * cell.parts, 0
        for projected in cell.from_input(inputs).unbind(0):
            state = cell(projected, *state)
            loss = loss + state[0].square().mean()
        return torch.autograd.grad(loss, list(cell.parameters()))

    replayed(gradients, torch.randn(10, batch, 3))


def test_a_replay_in_place_reads_its_arrays_and_the_current_weights():
    weight, x = torch.tensor([1.0, 2.0]), torch.zeros(2)
    captured = keelrl.capture(lambda x: {"y": x * weight})
    captured(x)
    call = captured.recorded(x).in_place(x)
    call.arguments[:] = 3, 4
    weight += 1
    call.run()
    assert call.result["y"].tolist() == [6, 12]


def test_a_function_that_writes_to_its_argument_is_not_replayed_in_place():
    captured, x = keelrl.capture(lambda x: x.add_(1)), torch.zeros(2)
    captured(x)
    assert captured.recorded(x).in_place(x) is None
