"""CUDA graphs: on a GPU if there is one, and on the CPU with a stand-in for the graph."""

import numpy as np
import pytest
import torch
from capture.programs import Program, assert_same, needs_replay
from torch import nn

import keelrl
from keelrl._capture import noise_like
from keelrl.nn import Adam

pytestmark = needs_replay
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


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

        return replay

    def program(recording):
        with torch.no_grad(), recording._recorder.from_the_start():
            trace = recording._recorder.trace
            return _cuda.GraphProgram(trace, recording._inputs, torch.device("cpu"))

    monkeypatch.setattr(_cuda, "as_graph", as_graph)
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

    monkeypatch.setattr("keelrl._capture._cuda.as_graph", as_graph)
    total = torch.zeros(4)
    captured = keelrl.capture(lambda: total.add_(torch.rand(4)))
    with pytest.warns(RuntimeWarning, match="not permitted"):
        captured()
    following = torch.rand(4)
    torch.manual_seed(0)
    assert_same((total, following), (torch.rand(4), torch.rand(4)))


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
def test_a_function_of_two_devices_falls_back():
    captured = keelrl.capture(lambda x: x.cuda() * 2)
    assert_same(captured(torch.ones(4)).cpu(), torch.full([4], 2.0))
    assert "cpu and cuda" in captured.fallback
