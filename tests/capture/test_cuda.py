"""CUDA graphs: on a GPU if there is one, and on the CPU with a stand-in for the graph."""

import gc
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from capture.programs import (
    LARGE,
    OPERATIONS,
    SMALL,
    Layout,
    Program,
    assert_same,
    needs_gpu,
    needs_replay,
)
from processes import output_of
from torch import nn

import keelrl
from keelrl._capture import forget_recordings_of, noise_like
from keelrl.nn import Adam

pytestmark = needs_replay


@pytest.fixture
def stand_in(monkeypatch):
    """Like a graph, it runs the work beforehand, and leaves its results in the same tensors."""
    from keelrl._capture import _cuda, _recording
    from keelrl._capture._trace import copy_into

    def as_graph(work, *_):
        program = work.__self__
        work()
        outputs = program.outputs

        def replay():
            work()
            for place, result in zip(outputs, program.outputs, strict=True):
                copy_into(place, result)
            program.outputs = outputs

        return Mock(replay=replay)

    def program(recording):
        with torch.no_grad(), recording._recorder.from_the_start():
            trace = recording._recorder.trace
            return _cuda.GraphProgram(trace, recording._inputs, torch.device("cpu"))

    monkeypatch.setattr(_cuda._program, "as_graph", as_graph)
    monkeypatch.setattr(_recording.Recording, "_program", program)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=needs_gpu)])
def device(request):
    if request.param == "cpu":
        request.getfixturevalue("stand_in")
    return request.param


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("seed", range(10))
def test_the_operators_of_a_random_program_are_run_again_rightly(seed, stand_in):
    Program(seed).check()


@needs_gpu
@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("first", range(0, 200, 20))
def test_random_programs_are_right_on_a_gpu(first):
    for seed in range(first, first + 20):
        Program(seed, SMALL if seed % 8 else LARGE, 4 + seed % 12).check(device="cuda")


@needs_gpu
@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("operation", OPERATIONS, ids=lambda each: each.name)
def test_an_operation_and_its_gradient_go_into_a_graph(operation):
    dtype = torch.int64 if "bitwise" in operation.name else torch.float32
    layouts = [Layout((4, 4), (4, 1), 0, dtype)] * 3
    for seed in range(4):
        program = Program(seed, length=1, operations=[operation], layouts=layouts)
        assert program.check(calls=2, device="cuda") is not None


def test_unused_work_stays_out_of_a_graph(device):
    captured = keelrl.capture(lambda x: [x.exp(), x.sin().sum()][0])
    captured(x := torch.ones(2, device=device))
    calls = captured.recorded(x).program._calls
    assert [str(call.operator) for call in calls] == ["aten.exp.default"]


def test_an_unused_draw_still_moves_its_generator(device):
    def following(function):
        torch.manual_seed(0)
        function(torch.ones(4, device=device))
        return torch.rand(4, device=device)

    def step(x):
        torch.rand_like(x)
        return x + 1

    assert_same(following(keelrl.capture(step)), following(step))


def assign(x, index, value):
    x = x.clone()
    x[index] = value
    return x


@pytest.mark.parametrize(
    "function",
    [
        lambda x: torch.normal(x[:, :1], x.exp()),
        lambda x: torch.normal(2.0, x.t().exp()),
        lambda x: x.t().masked_fill(x > 0, x.mean()),
        lambda x: x.clone().masked_fill_(x[0] > 0, x.mean()),
        lambda x: x.index_put([x > 0], x.mean()),
        lambda x: assign(x, x[:, 0] > 0, x.mean()),
        lambda x: assign(x, x > 0, 2),
        lambda x: assign(x, x.argmax(1), 2),
        lambda x: assign(x, 1, 2),
        lambda x: x[[2, 0]] * torch.tensor(3.0),
        lambda x: x + (torch.arange(4) * 2).to(x.device),
        lambda x: x + x.new_tensor([1, 2, 3, 4]),
        lambda x: torch.multinomial(x.softmax(1), 2, replacement=True),
    ],
)
def test_what_eager_torch_does_by_way_of_the_cpu_is_replayed(function, device):
    def three_calls(function):
        torch.manual_seed(0)
        return [function(x) for x in torch.randn(3, 4, 4).to(device)]

    assert_same(three_calls(captured := keelrl.capture(function)), three_calls(function))
    assert captured.fallback is None


def test_training_takes_the_steps_and_draws_of_eager_torch(device):
    def train(wrap):
        torch.manual_seed(0)
        layers = nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Dropout(), nn.Linear(8, 1)
        network = nn.Sequential(*layers).to(device)
        optimizer, rng = Adam(network.parameters(), max_grad_norm=1), np.random.default_rng(0)
        own = torch.Generator(device).manual_seed(1)

        @wrap
        def step(x):
            x.mul_(torch.rand(4, generator=own, device=device))
            optimizer.minimize(loss := network(x + noise_like(x, rng)).square().mean())
            return loss

        batches = torch.randn(4, 16, 4).to(device)
        losses = [step(x) for x in batches]
        assert getattr(step, "fallback", None) is None
        return losses, batches, network.state_dict(), torch.rand(1, device=device), rng.random()

    assert_same(train(keelrl.capture), train(lambda step: step))


def test_a_graph_that_cannot_be_made_leaves_the_effects_of_one_call(stand_in, monkeypatch):
    def as_graph(work, *_):
        work()
        work()
        raise RuntimeError("operation not permitted when stream is capturing")

    monkeypatch.setattr("keelrl._capture._cuda._program.as_graph", as_graph)
    total = torch.zeros(4)
    captured = keelrl.capture(lambda: total.add_(torch.rand(4)))
    with pytest.warns(RuntimeWarning, match="not permitted"):
        captured()
    following = torch.rand(4)
    torch.manual_seed(0)
    assert_same((total, following), (torch.rand(4), torch.rand(4)))


def test_the_graphs_of_learners_that_part_are_ended_and_no_others(stand_in):
    from keelrl.distributed._learners import _sum_operator

    add_up, x = _sum_operator(), torch.ones(2)
    captured = keelrl.capture(lambda x, group: add_up(x * 2, group))
    captured(x, -1), captured(x, -2)
    graphs = [captured.recorded(x, group).program._graph for group in (-1, -2)]
    forget_recordings_of(add_up, -1)
    assert [graph.reset.call_count for graph in graphs] == [1, 0]
    assert [captured.recorded(x, group) is None for group in (-1, -2)] == [True, False]
    assert_same(captured(x, -1), x * 2)


@needs_gpu
def test_a_network_that_moves_to_the_gpu_is_recorded_again():
    network = nn.Linear(4, 4).requires_grad_(False)
    captured = keelrl.capture(network)
    for device in ("cpu", "cuda", "cpu"):
        x = torch.randn(4, 4, device=device)
        network.to(device)
        assert_same(captured(x), network(x))
        assert captured.fallback is None


@needs_gpu
@pytest.mark.parametrize(
    "function",
    [
        lambda x, _: x.cuda().cpu(),
        lambda x, _: (x + 1).cuda(),
        lambda x, _: x.cuda() * x[0],
        lambda x, outside: x.cuda() * outside,
        lambda x, _: x.cuda() + torch.rand(4).cuda(),
    ],
)
def test_work_on_the_cpu_that_a_graph_would_miss_falls_back(function):
    def three_calls(wrap):
        torch.manual_seed(0)
        outside = torch.zeros(())
        step = wrap(lambda x: function(x, outside))
        return step, [step(torch.randn(4) + outside.add_(1)) for _ in range(3)]

    (captured, actual), (_, expected) = three_calls(keelrl.capture), three_calls(lambda step: step)
    assert_same(actual, expected)
    assert "cpu and cuda" in captured.fallback


@needs_gpu
def test_a_replay_never_waits_and_each_gets_its_own_inputs_and_noise():
    def forty_calls(wrap, mode):
        rng, weight = np.random.default_rng(0), torch.eye(4096, device="cuda")

        @wrap
        def step(small, large, *others):
            x = small.cuda()
            slow = (weight @ weight).sum()  # so that the CPU gets ahead
            return x + noise_like(x, rng), large.cuda().sum() + slow, sum(others), x * 2

        others = torch.arange(120.0, device="cuda").view(40, 3)
        step(small := torch.zeros(4), large := torch.zeros(2**18), *others[0])
        torch.cuda.set_sync_debug_mode(mode)
        try:
            return [step(small.fill_(n), large.fill_(n), *others[n]) for n in range(40)]
        finally:
            torch.cuda.set_sync_debug_mode("default")

    assert_same(forty_calls(keelrl.capture, "error"), forty_calls(lambda step: step, "default"))


@needs_gpu
def test_a_graph_outlives_others_and_runs_on_the_callers_stream():
    def product(x):
        return x.mT @ x  # of a shape that cuBLAS splits, in its workspace

    x = torch.randn(8192, 32, device="cuda")
    kept, dropped = keelrl.capture(product), keelrl.capture(product)
    kept(x), dropped(x)
    del dropped
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        assert_same(kept(x * 2), product(x * 2))


@needs_gpu
def test_a_long_chain_of_large_tensors_reuses_their_memory():
    def chain(x):
        for _ in range(64):
            x = x + 1
        return x

    x, captured = torch.zeros(2**24, device="cuda"), keelrl.capture(chain)
    before = torch.cuda.memory_reserved()
    assert captured(x).unique().tolist() == [64]
    torch.cuda.empty_cache()
    assert captured.fallback is None
    assert torch.cuda.memory_reserved() - before < 16 * x.nbytes


@needs_gpu
def test_an_operator_that_waits_falls_back_and_leaves_torch_usable():
    script = """
import gc, torch, keelrl
own, x = torch.Generator("cuda"), torch.eye(3, device="cuda")
draw = lambda: torch.rand(3, device="cuda") + torch.rand(3, device="cuda", generator=own)
inverse = lambda x: torch.linalg.inv(x * 2) + draw()
def results(wrap):
    torch.manual_seed(0), own.manual_seed(0)
    first, second = wrap(inverse), wrap(draw)
    values = [first(x), draw(), first(x), second(), second()]
    print(getattr(first, "fallback", ""), getattr(second, "fallback", ""))
    return torch.cat([value.flatten() for value in values])
assert torch.equal(results(keelrl.capture), results(lambda function: function))
gc.collect(), torch.ones(9).pin_memory(), torch.empty(2**30, device="cuda")
torch.cuda.empty_cache()
assert torch.cuda.memory_reserved() < 2**30
"""
    assert "waits for the GPU, which a graph cannot. None" in output_of("-c", script)
