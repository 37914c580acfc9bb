"""Seeded random programs, replayed on fresh inputs against eager torch."""

import pytest
import torch
from capture.programs import (
    LARGE,
    OPERATIONS,
    Layout,
    Program,
    assert_same,
    check_product,
    needs_replay,
    replayed,
)
from torch.nn import functional as F

import keelrl

pytestmark = [needs_replay, pytest.mark.filterwarnings("ignore::UserWarning")]


def seeds(quick, slow):
    return [*range(quick), *(pytest.param(n, marks=pytest.mark.slow) for n in range(quick, slow))]


@pytest.mark.parametrize("seed", seeds(10, 600))
def test_a_random_program_has_the_results_gradients_and_effects_of_eager_torch(seed):
    Program(seed, length=4 + seed % 9).check()


@pytest.mark.slow
@pytest.mark.parametrize("operation", OPERATIONS, ids=lambda each: each.name)
def test_an_operation_and_its_gradient_leave_nothing_to_torch(operation):
    dtype = torch.int64 if "bitwise" in operation.name else torch.float32
    layouts = [Layout((4, 4), (4, 1), 0, dtype)] * 3
    for seed in range(4):  # of which some take gradients
        program = Program(seed, length=1, operations=[operation], layouts=layouts)
        assert program.steps or program.learns  # in which case nothing can be written to
        assert program.check(calls=2).left_to_torch == []


@pytest.mark.parametrize("seed", seeds(3, 120))
def test_a_large_program_is_right_on_any_number_of_threads(seed):
    torch.set_num_threads(1 + seed % 3)
    Program(seed, LARGE, length=6).check(calls=2)


@pytest.mark.parametrize("seed", seeds(4, 300))
def test_a_matrix_product_of_any_shape_and_layout_is_right(seed):
    torch.set_num_threads(1 + seed % 3)
    check_product(seed)


@pytest.mark.parametrize("threads", [2, 3])
def test_sums_and_weight_gradients_are_split_among_threads(threads):
    torch.set_num_threads(threads)
    weight = (torch.randn(24, 32) / 5).requires_grad_()

    def gradient(x):
        loss = (x @ weight).tanh().square().mean()
        return loss.detach(), torch.autograd.grad(loss, weight), x.sum(0), x.amax()

    replayed(gradient, torch.randn(1536, 24))


def test_integers_beyond_a_floats_precision_stay_exact():
    big = torch.tensor([2**53 + 1, -(2**62) - 3, 2**63 - 1, -(2**63), 7])

    def arithmetic(x):
        return x * 3 + (2**60 + 1), x > 2**53, x.sum(), x.argmin(), x // 7, x % 7

    replayed(arithmetic, big)


def test_an_overlapping_copy_reads_before_it_writes():
    def shift(x):
        y = x + 0
        y[1:] = y[:-1] * 2
        y += y.flip(0)
        return y

    replayed(shift, torch.arange(40.0))


def test_a_weight_that_changes_between_two_products_is_packed_again():
    def twice(x, weight):
        weight = weight.clone()
        first = F.linear(x, weight)
        weight[3] += 1
        return first, F.linear(x, weight)

    replayed(twice, torch.randn(8, 16), torch.randn(16, 16))


def test_a_tensor_made_inside_starts_afresh_at_every_call():
    captured = keelrl.capture(lambda x: torch.tensor([1.0, 2.0]).add_(x))
    for _ in range(3):
        assert_same(captured(torch.ones(2)), torch.tensor([2.0, 3.0]))
    assert captured.fallback is None
