"""A captured function has the results and effects of the plain one, however it is called."""

import copy
import gc
import io
import pickle
import weakref
from collections import OrderedDict, namedtuple
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from capture.programs import assert_same, needs_replay, replayed
from torch import nn

import keelrl
from keelrl._capture import DeviceRng, noise_like
from keelrl.nn import Adam

pytestmark = needs_replay

Pair = namedtuple("Pair", "first second")


@keelrl.capture
def doubled(x):
    return x * 2


@dataclass
class Scaled:
    values: torch.Tensor

    def __post_init__(self):
        self.scale = self.values + 1


@dataclass(frozen=True, slots=True)
class Sample:
    values: torch.Tensor
    name: str = "sample"


def test_the_caller_owns_the_results():
    state = torch.zeros(4)
    captured = keelrl.capture(lambda x: (x * 2, x, state))
    x = torch.ones(4)
    first = captured(x)
    for result in captured(x * 5):
        result.fill_(-1)
    assert_same(first, (x * 2, torch.ones(4), torch.zeros(4)))
    assert_same(captured(x), first)
    assert captured.fallback is None


def test_tensors_come_and_go_in_dicts_tuples_and_records():
    def swap(batch, *, extra):
        pair = Pair(batch["pair"].second * 2, [extra.values * 2, 3, None])
        return OrderedDict(pair=pair, record=Sample(batch["pair"].first * 2, extra.name))

    captured = keelrl.capture(swap)
    for a, b, c in torch.randn(2, 3, 4):
        result = captured({"pair": Pair(a, b)}, extra=Sample(c, "c"))
        assert (type(result), type(result["pair"])) == (OrderedDict, Pair)
        assert_same(result["pair"], (b * 2, [c * 2, 3, None]))
        assert_same((result["record"].values, result["record"].name), (a * 2, "c"))
    assert captured.fallback is None


def test_a_records_attribute_that_is_no_field_is_an_argument_too():
    captured = keelrl.capture(lambda record: record.scale * 2)
    for record in [Scaled(x) for x in torch.randn(3, 4)]:
        assert_same(captured(record), record.scale * 2)
    assert captured.fallback is None


def test_a_new_shape_dtype_layout_or_python_argument_gets_its_own_recording():
    runs = []
    captured = keelrl.capture(lambda x, factor: runs.append(1) or 1 / (x * factor))
    x = torch.ones(4)
    calls = [(x, 2), (x, 0.0), (x, -0.0), (x[:2], 2), (x[::2], 2), (x.double(), 2)]
    for x, factor in calls * 2:
        assert_same(captured(x, factor), 1 / (x * factor))
    assert len(runs) == len(calls)


def test_an_argument_that_is_written_to_is_changed_for_the_caller():
    captured, table = keelrl.capture(lambda x, y: x.add_(y).sum()), torch.ones(3, 4)
    for row in (0, 1, 0):
        captured(table[row], table[2])
    assert_same(table[:, 0], torch.tensor([3.0, 2, 1]))
    assert captured.fallback is None


@pytest.mark.parametrize("aliased_first", [False, True])
@pytest.mark.parametrize("how", ["same", "overlapping", "through NumPy", "closed over"])
def test_arguments_that_share_memory_see_each_others_writes(how, aliased_first):
    def calls(wrap):
        memory, state = torch.arange(8.0), torch.ones(4)
        aliased = {
            "same": (memory[:4], memory[:4]),
            "overlapping": (memory[:4], memory[2:6]),
            "through NumPy": (memory[:4], torch.from_numpy(memory.numpy()[2:6])),
            "closed over": (state, memory[:4]),
        }[how]
        function = wrap(lambda x, y: x.mul_(2) + y + state)
        both = [aliased, (torch.ones(4), torch.ones(4))][:: 1 if aliased_first else -1]
        return [function(*arguments) for arguments in both * 2], memory, state

    assert_same(calls(keelrl.capture), calls(lambda function: function))


def test_one_tensor_given_twice_is_not_taken_for_one_argument(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "__dlpack__", None)  # which raises for a second GPU's
    captured, (x, y) = keelrl.capture(lambda x, y: x - y), torch.randn(2, 4)
    assert_same([captured(x, x), captured(x, y)], [x - x, x - y])
    assert captured.fallback is None


def test_backward_sets_and_adds_to_grad_as_it_does_eagerly():
    def calls(wrap):
        weight = torch.ones(4, requires_grad=True)
        function, seen = wrap(lambda x: (weight * x).sum().backward()), []
        for call in range(6):
            function(torch.full([4], call + 1.0))
            seen.append(weight.grad if call % 3 == 2 else weight.grad.clone())
            weight.grad = None if call % 3 == 2 else weight.grad
        getattr(function, "repeat", lambda _, x: [function(x) for _ in range(3)])(3, torch.ones(4))
        assert getattr(function, "fallback", None) is None
        return seen, weight.grad

    assert_same(calls(keelrl.capture), calls(lambda function: function))


def test_a_grad_that_is_set_outside_is_read_at_each_call():
    weight = torch.zeros(4)
    captured = keelrl.capture(lambda: weight.grad is None or weight.sub_(weight.grad))
    for gradient in (None, torch.ones(4), torch.full([4], 2.0), None):
        weight.grad = gradient
        captured()
    assert_same(weight, torch.full([4], -3.0))
    assert captured.fallback is None


def test_gradients_of_first_and_second_order_flow_through_a_function_without_effects():
    weight = torch.randn(4, requires_grad=True)

    def gradients(function, x):
        y, _ = function(x := x.clone().requires_grad_())
        slopes = torch.autograd.grad(y.square().sum(), [x, weight], create_graph=True)
        return y, slopes, torch.autograd.grad(slopes[0].sum(), weight)

    def function(x):
        return (x * weight).tanh(), x > 0

    captured = keelrl.capture(function)
    for x in torch.randn(2, 4):
        assert_same(gradients(captured, x), gradients(function, x))
    assert captured.fallback is None


@pytest.mark.parametrize("meets", ["a hook", "a hook on the argument", "a graph from outside"])
def test_a_gradient_through_it_counts_nothing_twice(meets):
    def gradients(wrap):
        weight, x = torch.ones(4, requires_grad=True), torch.ones(4, requires_grad=True)
        other = weight * 3 if meets == "a graph from outside" else torch.ones(4)
        if meets != "a graph from outside":
            (weight if meets == "a hook" else x).register_hook(lambda gradient: gradient * 2)
        wrap(lambda x: x * weight * other)(x).sum().backward()
        return weight.grad, x.grad

    assert_same(gradients(keelrl.capture), gradients(lambda function: function))


def test_a_noisy_penalty_keeps_its_graph():
    weight = torch.ones(4, requires_grad=True)

    def penalty():
        x = torch.rand(4).requires_grad_()
        (slope,) = torch.autograd.grad((x * weight).sum(), x, create_graph=True)
        return slope.square().sum()

    (keelrl.capture(penalty)() + weight.sum()).backward()
    assert_same(weight.grad, torch.full([4], 3.0))


def test_a_step_may_return_its_loss_and_other_terms_without_detaching_them():
    network = nn.Linear(4, 4)
    optimizer = Adam(network.parameters())

    @keelrl.capture
    def step(x):
        y = network(x)
        optimizer.minimize(loss := y.square().mean())
        return loss, y.mean()

    assert not any(result.requires_grad for result in step(torch.randn(4, 4)))
    assert step.fallback is None


def test_a_step_may_return_a_log_whose_graph_it_never_used():
    log_scale = torch.zeros((), requires_grad=True)
    adam = Adam([log_scale], learning_rate=0.5)

    @keelrl.capture
    def step():
        adam.minimize(log_scale * 2)
        return log_scale.exp()

    assert [step().log().item() for _ in range(2)] == pytest.approx([-0.5, -1], rel=1e-4)
    assert step.fallback is None
    with pytest.raises(RuntimeError, match="keeps no graph"):
        step().backward()


def test_a_graph_from_before_a_replayed_write_is_refused_only_if_it_is_eagerly():
    weight = torch.ones(4, requires_grad=True)
    seen = keelrl.capture(torch.no_grad()(lambda: torch._foreach_mul_([weight], 2) and None))
    unseen = keelrl.capture(lambda: weight.data.mul_(2))
    seen(), unseen()
    loss = weight.square().sum()
    unseen()
    loss.backward(retain_graph=True)
    seen()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_the_first_call_is_bit_for_bit_a_replay():
    def run(recorded_at):
        torch.manual_seed(0)
        network = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Tanh(), nn.Dropout())
        optimizer, rng = Adam(network.parameters()), np.random.default_rng(0)

        def step(x):
            return optimizer.minimize(network(x + noise_like(x, rng)).square().mean())

        results = []
        for call, x in enumerate(torch.randn(4, 4, 4)):
            if call in recorded_at:
                captured = keelrl.capture(step)
            results.append(captured(x))
            assert captured.fallback is None
        return results, network.state_dict(), torch.rand(1), rng.random()

    assert_same(run({0}), run({0, 1, 3}), tolerance=0)


@pytest.mark.parametrize("method", ["standard_normal", "gumbel", "random"])
def test_noise_is_what_the_numpy_generator_gives(method):
    captured, x = keelrl.capture(noise_like), torch.zeros(2, 3)
    ours, theirs = np.random.default_rng(1), np.random.default_rng(1)
    for _ in range(3):
        assert_same(captured(x, ours, method), noise_like(x, theirs, method), tolerance=0)
    assert captured.fallback is None


def test_a_method_that_a_device_lacks_is_not_taken_for_another():
    rng = DeviceRng(np.random.default_rng(0), torch.device("cpu"))
    with pytest.raises(ValueError, match="not 'normal'"):
        noise_like(torch.zeros(2), rng, "normal")


def test_repeat_is_as_many_calls():
    count = torch.zeros(4)
    captured = keelrl.capture(lambda x: count.add_(x.add_(1)) * 2)
    assert_same(captured.repeat(3, x := torch.zeros(4)), torch.full([4], 12.0))
    assert_same(x, torch.full([4], 3.0))
    with pytest.raises(ValueError, match="at least 1"):
        captured.repeat(0, x)


def test_a_method_is_recorded_for_each_instance():
    class Scaler:
        def __init__(self, factor):
            self.factor = torch.tensor(factor)

        @keelrl.capture
        def scale(self, x):
            return x * self.factor

    scalers, x = [Scaler(2.0), Scaler(3.0)], torch.ones(4)
    assert [scaler.scale(x)[0] for scaler in scalers * 2] == [2, 3, 2, 3]
    assert scalers[0].scale.fallback is None


def test_one_captured_function_may_call_another():
    replayed(lambda x: doubled(doubled(x)), torch.randn(4))
    doubled(torch.randn(4))
    assert doubled.fallback is None


def test_grad_modes_are_obeyed_in_any_order():
    network, count = nn.Linear(4, 4), torch.zeros(4)
    captured, counting = keelrl.capture(network), keelrl.capture(lambda x: count.add_(x) * 2)
    for mode in [torch.inference_mode, torch.enable_grad, torch.no_grad] * 2:
        with mode():
            actual, expected = captured(x := torch.randn(4, 4)), network(x)
            counting(torch.ones(4))
        assert_same(actual, expected)
        assert actual.requires_grad == expected.requires_grad
        assert (captured.fallback, captured.left_to_torch, counting.fallback) == (None, [], None)
    assert_same(count, torch.full([4], 6.0))


def test_under_autocast_or_a_transform_it_is_the_plain_function():
    captured, x = keelrl.capture(torch.mm), torch.randn(4, 4)
    captured(x, x)
    with torch.autocast("cpu"):
        assert captured(x, x).dtype == torch.bfloat16
    assert_same(torch.vmap(doubled)(x), x * 2)


def test_the_default_device_and_dtype_are_obeyed():
    captured = keelrl.capture(lambda: torch.ones(4))
    with torch.device("cpu"):
        captured()
    assert captured.fallback is None
    captured()
    with torch.device("meta"):
        assert captured().is_meta
    torch.set_default_dtype(torch.float64)
    try:
        assert captured().dtype == torch.float64
    finally:
        torch.set_default_dtype(torch.float32)


def test_threads_that_call_at_once_get_their_own_results():
    count = torch.zeros(4)
    captured = keelrl.capture(lambda x: (count.add_(1), x * 2)[1])
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(captured, inputs := torch.randn(200, 4)))
    assert_same((torch.stack(results), count), (inputs * 2, torch.full([4], 200.0)))
    assert captured.fallback is None


def test_a_deep_copy_works_on_its_own_tensors():
    class Counter:
        def __init__(self):
            self.count, self.step = torch.zeros(4), keelrl.capture(self.add)

        def add(self):
            self.count.add_(1)

    first = Counter()
    first.step()
    second = copy.deepcopy(first)
    second.step()
    assert (first.count[0], second.count[0], second.step.fallback) == (1, 2, None)


def test_a_decorated_function_is_pickled_by_its_name():
    class Finding(pickle.Unpickler):
        def find_class(self, module, name):
            return globals()[name]

    assert Finding(io.BytesIO(pickle.dumps(doubled))).load() is doubled


def test_an_error_in_the_function_reaches_the_caller_with_the_effects_before_it():
    count = torch.zeros(4)
    captured = keelrl.capture(lambda x: count.add_(1) + x)
    with pytest.raises(RuntimeError, match="must match"):
        captured(torch.ones(3))
    assert_same(captured(torch.ones(4)), torch.full([4], 3.0))
    assert captured.fallback is None


def test_recordings_are_bounded_and_ever_new_arguments_end_in_eager_calls():
    captured, x = keelrl.capture(lambda x, factor: x * factor), torch.ones(4)
    for factor in range(60):
        assert captured(x, factor)[0] == factor
    assert sum(captured.recorded(x, factor) is not None for factor in range(60)) <= 16
    assert "new at nearly every call" in captured.fallback


def test_nothing_outlives_the_function_and_no_argument_or_result_is_kept():
    def use():
        network, x = nn.Linear(4, 4), torch.randn(4, 4)
        captured = keelrl.capture(lambda x: network(x).detach())
        return captured, *map(weakref.ref, (network.weight, x, captured(x), captured(x)))

    captured, weight, *passing = use()
    gc.collect()
    assert [reference() for reference in passing] == [None] * 3
    del captured
    gc.collect()
    assert weight() is None


def test_replays_allocate_nothing_that_stays():
    x = torch.ones(4)
    doubled(x)
    before = len(gc.get_objects())
    for _ in range(2000):
        doubled(x)
    assert len(gc.get_objects()) < before + 200


def test_only_a_function_can_be_captured():
    with pytest.raises(TypeError, match="capture takes a function"):
        keelrl.capture(3)
