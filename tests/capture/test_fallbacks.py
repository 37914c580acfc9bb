"""What cannot be replayed runs eagerly, once for each call, and says why and where."""

import random
import threading
import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from capture.programs import assert_same, needs_replay
from torch.distributions import Normal

import keelrl
from keelrl._capture import noise_like, refuse

pytestmark = needs_replay


class ReadsForwards(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * x.tolist()[0]


class ReadsBackwards(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * x

    @staticmethod
    def backward(ctx, gradient):
        return gradient * gradient.tolist()[0]


def through_a_function(x):
    x = x.detach().requires_grad_()
    return torch.autograd.grad(ReadsBackwards.apply(x).square().sum(), x)


def through_a_hook(x):
    x = x.detach().requires_grad_()
    x.register_hook(lambda gradient: gradient * float(gradient.numpy()[0]))
    x.square().sum().backward()
    return x.grad


def catching(x):
    try:
        return x[(x[:1] > 0).long() * 9]
    except IndexError:
        return x[:1] * 2


def on_another_thread(x):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(torch.neg, x).result() + 1


def line(function, offset=0):
    return function.__code__.co_firstlineno + offset


# Each has a part of its reason, and then its line if that is not the function's first.
AT_A_LINE = {
    "item": (lambda x, _: x * x[0].item(), ".item()"),
    "float": (lambda x, _: x * float(x[0]), "float()"),
    "tolist": (lambda x, _: x * x.tolist()[0], ".tolist()"),
    "numpy": (lambda x, _: x * float(x.numpy()[0]), ".numpy()"),
    "asarray": (lambda x, _: x * float(np.asarray(x)[0]), "array()"),
    "print": (lambda x, _: print(x) or x, "printing"),
    "format": (lambda x, _: x * len(f"{x[0]:.0f}"), "format()"),
    "if": (lambda x, _: x if x[0] > 0 else -x, "`if`"),
    "equal": (lambda x, _: x * torch.equal(x, x.abs()), "equal"),
    "validation": (lambda x, _: Normal(x, 1, validate_args=True).entropy(), "validate_args=False"),
    "mask": (lambda x, _: x[x > 0], "depends on the data"),
    "nonzero": (lambda x, _: x.relu().nonzero(), "depends on the data"),
    "size": (lambda x, _: x[: (x > 0).sum()], "value into Python"),
    "split": (lambda x, _: x.tensor_split((x > 0).sum()[None]), "tensor_split"),
    "listed": (lambda x, _: torch.tensor([x[0], x[1]]), "torch.stack"),
    "strides": (lambda x, _: x.as_strided([2], [1], 0), "as_strided"),
    "sparse": (lambda x, _: x.to_sparse().to_dense(), "sparse"),
    "asked": (lambda x, _: refuse("it is asked to") or x, "it is asked to"),
    "random": (lambda x, _: x * random.random(), "random module"),
    "global NumPy": (lambda x, _: x * np.random.rand(), "NumPy"),  # noqa: NPY002
    "NumPy": (lambda x, state: x * state.rng.random(), "NumPy"),
    "seeds": (lambda x, _: torch.manual_seed(0) and torch.rand(4), "a generator"),
    "own generator": (lambda x, _: torch.rand(4, generator=torch.Generator()), "that it makes"),
    "own rng": (lambda x, _: noise_like(x, np.random.default_rng(0)), "that it makes"),
    "appends": (lambda x, state: state.kept.append(x * 2) or sum(state.kept), "keeps a tensor"),
    "rebinds": (lambda x, state: setattr(state, "a", state.a + x) or state.a, "keeps a tensor"),
    "swaps": (lambda x, state: state.pair.reverse() or x + state.pair[0], "keeps a tensor"),
    "new data": (lambda x, state: setattr(state.a, "data", state.a + x), "keeps a tensor"),
    "hides": (lambda x, state: setattr(state.hidden, "b", x * 2), "kept for later"),
    "hidden": (lambda x, state: x + state.hidden.a, "out of sight"),
    "reshapes": (lambda x, state: state.a.unsqueeze_(0) + x, "reshapes"),
    "writes NumPy": (lambda x, _: torch.from_numpy(np.ones(4, "f")).add_(x), "NumPy array"),
    "reads grad": (lambda x, _: x * x.grad, "argument's .grad"),
    "wants grad": (lambda x, _: x.requires_grad_().detach(), "requires_grad"),
    "forward": (
        lambda x, _: ReadsForwards.apply(x),
        ".tolist()",
        line(ReadsForwards.forward, 2),
    ),
    "backward": (
        lambda x, _: through_a_function(x),
        ".tolist()",
        line(ReadsBackwards.backward, 2),
    ),
    "hook": (lambda x, _: through_a_hook(x), ".numpy()", line(through_a_hook, 2)),
    "catches": (lambda x, _: catching(x), "catches an error", line(catching, 2)),
    "thread": (lambda x, _: on_another_thread(x), "out of sight", line(on_another_thread, 2)),
}


def five_calls(function):
    """Its results, and all that it may have changed."""
    random.seed(0)
    np.random.seed(0)  # noqa: NPY002
    torch.manual_seed(0)
    state = types.SimpleNamespace(rng=np.random.default_rng(0), kept=[], a=torch.zeros(4))
    state.pair, state.hidden = [torch.zeros(4), torch.ones(4)], threading.local()
    state.hidden.b, results = None, []
    for call in range(5):
        x = torch.tensor([1.0, 2, 3, 4]) * (call + 1) * (-1) ** call
        x.grad, state.hidden.a = x + 1, x + 2
        results.append((function(x, state), x.requires_grad))
    return results, state.a, state.kept, state.hidden.b, torch.rand(1)


@pytest.mark.parametrize("case", AT_A_LINE.values(), ids=AT_A_LINE)
def test_a_fallback_gives_eager_results_and_names_its_cause_and_line(case):
    function, reason, *elsewhere = case
    captured = keelrl.capture(function)
    assert_same(five_calls(captured), five_calls(function), tolerance=0)
    assert reason in captured.fallback
    assert captured.fallback.startswith(f"{__file__}:{[*elsewhere, line(function)][0]}: ")


@pytest.mark.parametrize("name", ["item", "mask", "NumPy", "appends", "backward", "seeds"])
def test_a_function_that_falls_back_runs_once_for_each_call(name):
    function, runs, count = AT_A_LINE[name][0], [], torch.zeros(())

    def counting(x, state):
        runs.append(1)
        count.add_(1)
        return function(x, state)

    five_calls(keelrl.capture(counting))
    assert len(runs) == count == 5


def test_a_cause_that_only_the_first_call_has_is_forgiven():
    state = {}

    @keelrl.capture
    def total(x):
        if not state:
            state["sum"] = torch.zeros(4)
        return state["sum"].add_(x)

    assert [total(torch.ones(4))[0].item() for _ in range(3)] == [1, 2, 3]
    assert total.fallback is None


@pytest.mark.parametrize(
    ("function", "argument", "reason"),
    [
        (lambda x: x * 2, np.ones(4), "ndarray"),
        (lambda x: Normal(x, 1, validate_args=False), torch.ones(4), "returns a Normal"),
        (lambda batch: batch.update(y=batch["x"] * 2), {"x": torch.ones(4)}, "changes a dict"),
        (lambda x: x * 2, torch.ones(4, requires_grad=True) * 2, "result of other operations"),
        (lambda x: x.sum().backward(), torch.ones(4, requires_grad=True), "argument's .grad"),
        (torch.detach, torch.empty(4, device="meta"), "meta"),
        (lambda x: x * 2, torch.ones(4, dtype=torch.cfloat).conj(), "lazy"),
    ],
)
def test_an_argument_or_result_that_a_replay_cannot_handle_is_a_fallback(
    function, argument, reason
):
    captured = keelrl.capture(function)
    captured(argument)
    assert reason in captured.fallback


@pytest.mark.slow  # torch.optim imports torch's compiler, which takes seconds
@pytest.mark.parametrize(
    ("kind", "options", "schedule", "reason"),
    [
        (torch.optim.SGD, {"momentum": 0.9}, None, None),
        (torch.optim.SGD, {}, "scheduler", "keelrl.nn.Adam"),
        (torch.optim.SGD, {}, "by hand", "keelrl.nn.Adam"),
        (torch.optim.RMSprop, {}, None, None),
        (torch.optim.Adam, {}, None, "keelrl.nn.Adam"),
        (torch.optim.Adam, {}, "scheduler", "keelrl.nn.Adam"),
    ],
)
def test_an_optimizer_of_torchs_takes_the_steps_that_it_takes_eagerly(
    kind, options, schedule, reason
):
    def train(wrap):
        weight = torch.ones(4, requires_grad=True)
        optimizer = kind([weight], lr=0.1, **options)
        if schedule == "scheduler":
            scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2)

        @wrap
        def step(x):
            optimizer.zero_grad()
            (loss := (weight * x).square().sum()).backward()
            torch.nn.utils.clip_grad_norm_([weight], 1)
            optimizer.step()
            return loss

        for call in range(6):
            step(torch.arange(4.0) + call)
            if schedule == "scheduler":
                scheduler.step()
            elif schedule and call == 3:
                optimizer.param_groups[0]["lr"] = 0.5
        return step, (weight, weight.grad)

    captured, actual = train(keelrl.capture)
    assert_same(actual, train(lambda step: step)[1])
    assert captured.fallback is None if reason is None else reason in captured.fallback
    assert reason is None or captured.fallback.startswith(__file__)
