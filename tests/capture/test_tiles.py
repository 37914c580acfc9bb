"""A large batch goes through a recording a tile of rows at a time, with eager torch's results."""

import copy

import pytest
import torch
from capture.programs import Program, assert_same, needs_replay, replayed
from torch import nn
from torch.nn import functional as F

import keelrl
from keelrl._capture import _program, _tiling
from keelrl._capture._nodes import Tiles
from keelrl.nn import Adam

pytestmark = [needs_replay, pytest.mark.filterwarnings("ignore::UserWarning")]

ROWS = 48


@pytest.fixture
def stages(monkeypatch):
    """Makes 48 rows a large batch, in tiles of 12, and lists the stages that are then made."""
    found = []

    def tiled(*arguments):
        nodes = _tiling.tiled(*arguments)
        found.extend(node for node in nodes if isinstance(node, Tiles))
        return nodes

    monkeypatch.setattr(_program, "rows_to_tile", lambda _: ROWS)
    monkeypatch.setattr(_program, "tiled", tiled)
    monkeypatch.setattr(_tiling, "_tile_size", lambda *_: 12)
    return found


def seeds(quick, slow):
    return [*range(quick), *(pytest.param(n, marks=pytest.mark.slow) for n in range(quick, slow))]


@pytest.mark.parametrize("seed", seeds(2, 150))
def test_a_random_program_is_right_in_tiles(seed, stages):
    torch.set_num_threads(1 + seed % 3)
    Program(seed, [1, 2, 5, 17, ROWS, ROWS, ROWS], length=4 + seed % 7).check(calls=2)


def test_a_sum_over_the_rows_may_start_from_some_of_them(stages):
    replayed(lambda x: torch.addmm((x + 1)[:16], x.T, x), torch.randn(ROWS, 16))
    assert stages


def test_an_index_into_a_window_reaches_the_rows_of_the_next_tile(stages):
    def ahead(x, steps):
        return torch.cat([x, x]).unfold(0, 3, 1)[:ROWS].gather(1, steps)

    replayed(ahead, torch.randn(ROWS), torch.full([ROWS, 1], 2))
    assert stages


def test_an_index_out_of_range_leaves_the_effects_before_it_and_no_others(stages):
    before, after = torch.zeros(2, ROWS)

    @keelrl.capture
    def look_up(table, index, count):
        before.add_(1), count.add_(1)
        after.add_(table[index])

    table, count = torch.ones(ROWS), torch.zeros(ROWS)
    look_up(table, torch.arange(ROWS), count)
    with pytest.raises(IndexError):
        look_up(table, torch.arange(ROWS) + 1, count)
    assert (before[0], count[0], after[0], look_up.fallback) == (2, 2, 1, None)


LOSSES = {
    "classes": F.cross_entropy,
    "one value each": lambda out, y: out.gather(1, y[:, None]).square().mean(),
    "across the batch": lambda out, _: ((out - out.mean(0)) / out.std(0)).abs().mean(),
    "with the next row": lambda out, _: (out[1:] - out[:-1]).square().sum() + out.flip(0)[3].sum(),
    "all pairs": lambda out, _: (out @ out.T).logsumexp(1).mean(),
}


def trained_both_ways(network, loss, rows):
    def trainer(own):
        optimizer = Adam(own.parameters(), 1e-3)
        return lambda x, y: optimizer.minimize(loss(own(x), y))

    twin = copy.deepcopy(network)
    captured, eager = keelrl.capture(trainer(network)), trainer(twin)
    for _ in range(2):
        batch = torch.randn(rows, 7), torch.randint(5, [rows])
        assert_same(captured(*batch), eager(*batch), 1e-4)
    assert (captured.fallback, set(captured.left_to_torch)) == (None, set())
    assert_same(network.state_dict(), twin.state_dict(), 1e-4)
    return captured


@pytest.mark.parametrize(
    ("name", "threads"),
    [("classes", 2), *(pytest.param(n, t, marks=pytest.mark.slow) for n in LOSSES for t in (1, 3))],
)
def test_a_training_step_is_right_in_tiles(name, threads, stages):
    torch.set_num_threads(threads)
    layers = nn.Linear(7, 100), nn.LayerNorm(100), nn.ELU(), nn.Linear(100, 140), nn.Tanh()
    trained_both_ways(nn.Sequential(*layers, nn.Linear(140, 5, bias=False)), LOSSES[name], ROWS)
    assert any(stage.private for stage in stages)


@pytest.mark.slow
def test_a_large_batch_needs_no_memory_for_its_activations_and_checks_its_indices():
    network = nn.Sequential(nn.Linear(7, 256), nn.ReLU(), nn.Linear(256, 256), nn.Linear(256, 5))
    step = trained_both_ways(network, LOSSES["one value each"], 8192)
    (entry,) = step._entries
    assert entry.outcome.program._arena._size < 8192 * 256 * 4

    before = copy.deepcopy(network.state_dict())
    with pytest.raises((IndexError, RuntimeError), match="out of bounds"):
        step(torch.randn(8192, 7), torch.arange(8192).clamp(max=8190) // 1638)
    assert_same(network.state_dict(), before, 0)
