"""Known answers and bad input, for a buffer of tensors."""

import numpy as np
import pytest
import torch
from replay.filling import INDEX, by_obs, counting, ids_of, step_to, uncaptured

from keelrl import Rollout, Step
from keelrl._capture import DeviceRng
from keelrl.replay import (
    Hindsight,
    Prioritized,
    ReplayBuffer,
    Uniform,
    WithoutReplacement,
    all_transitions,
    can_bind,
)
from keelrl.replay._device.sum_tree import DeviceSumTree
from keelrl.specs import Box, Discrete

CPU = torch.device("cpu")


def episodes(*ranges, ending="truncated", **options):
    buffer = uncaptured(counting([], device="cpu", **options))
    for steps in ranges:
        counting(steps, ending=ending, into=buffer)
    return buffer


def by_priority(*ranges, **options):
    return episodes(*ranges, sampler=Prioritized(alpha=1, beta=1), **options)


def targets(buffer):
    batch = buffer.sample(200)
    return by_obs(batch, batch.reward + batch.discount * 10).tolist()


def weights(buffer):
    batch = buffer.sample(500)
    return by_obs(batch, batch.weight).tolist()


def test_three_step_targets_bootstrap_after_a_time_limit_only():
    assert targets(episodes(range(3), n_step=3)) == [3, 4, 6]
    assert targets(episodes(range(3), ending="terminated", n_step=3)) == [1.75, 1.5, 1]


def test_a_reset_by_hand_closes_the_episode_as_truncated():
    assert targets(episodes(range(2), [10], ending=None, n_step=3)) == [4, 6, 6]


def test_a_reused_tensor_is_stored_as_it_was_at_each_step():
    buffer, obs, ended = episodes(), torch.zeros(1, 1), torch.zeros(1, dtype=torch.int64)
    for reward in (1, 0.9, 0.5):
        ended.copy_(obs[0] == 2)
        outcome = {"reward": torch.tensor([reward]), "terminated": ended, "truncated": ended}
        buffer.add(obs, ended, Step(obs=None, final_obs=obs + 1, **outcome))
        obs += 1
    batch = buffer.sample(200)
    assert by_obs(batch, batch.next_obs[:, 0]).tolist() == [1, 2, 3]
    assert targets(buffer) == pytest.approx([6, 5.9, 0.5])


def test_priorities_of_one_and_three():
    buffer = by_priority(range(2))
    buffer.update_priorities(ids_of(buffer), torch.tensor([1.0, -3], requires_grad=True))
    assert buffer.sample(40_000).obs.mean() == pytest.approx(0.75, abs=0.01)
    assert weights(buffer) == pytest.approx([1, 1 / 3], rel=1e-5)


@pytest.mark.parametrize("prepare", [uncaptured, pytest.param(lambda b: b, marks=pytest.mark.slow)])
def test_beta_can_be_annealed(prepare):
    buffer = prepare(counting([], device="cpu", sampler=Prioritized(alpha=1)))
    counting(range(2), into=buffer).update_priorities([0, 1], [1, 4])
    for buffer.sampler.beta, weight in ((0, 1), (0.5, 0.5), (1, 0.25)):
        assert weights(buffer) == pytest.approx([1, weight], rel=1e-5)


def test_a_priority_for_an_overwritten_row_is_dropped():
    buffer = by_priority(range(3), capacity=4)
    stale = ids_of(buffer)
    counting(range(3, 7), into=buffer).update_priorities(stale, [1e6] * 3)
    assert weights(counting([7], into=buffer)) == [1, 1, 1]


def test_bad_errors_and_unknown_ids_are_skipped_and_the_last_of_a_repeat_holds():
    buffer = by_priority(range(3))
    ids, errors = [0, 0, 0, 1, 2, 3, 4, -1, 10**15], [1, 2, np.nan, np.inf, -np.inf, 9, 9, 9, 9]
    buffer.update_priorities(torch.tensor(ids), torch.tensor(errors))
    buffer.update_priorities([], [])
    assert weights(counting([9], into=buffer)) == pytest.approx([0.5, 1, 1, 0.5], rel=1e-5)


def test_a_huge_priority_overflows_nothing_and_leaves_no_trace():
    buffer = by_priority(range(8), capacity=5000)
    buffer.update_priorities([3, 4], [3e38, 3e38])
    assert set(buffer.sample(100).id.tolist()) == {3, 4}
    buffer.update_priorities([3], [1])
    buffer.update_priorities([4], [1])
    assert np.bincount(buffer.sample(16_000).id) == pytest.approx([2000] * 8, rel=0.1)


@pytest.mark.parametrize(("fraction", "index"), [(0, 70), (1, 79), (1 + 2**-23, 79)])
def test_a_draw_at_either_end_finds_a_filled_row(fraction, index):
    tree, rng = DeviceSumTree(5000, CPU), DeviceRng(np.random.default_rng(0), CPU)
    tree.assign(torch.arange(70, 80), torch.full((10,), 0.1))
    rng.noise = lambda _, shape: torch.full(shape, float(fraction))
    assert tree.draw(rng, 1).tolist() == [index]


def test_transitions_are_equally_likely_although_rings_hold_different_numbers():
    buffer = uncaptured(ReplayBuffer(16, INDEX, Discrete(2), num_envs=2, seed=0, device="cpu"))
    for time in range(11):  # the second environment's episodes take two rows for one step
        outcome = {"reward": [0, 0], "terminated": [False, True], "truncated": [False, False]}
        obs = np.array([[time], [100 + time]])
        buffer.add(obs, [0, 0], Step(obs=None, final_obs=obs + 1, **outcome))
    values, counts = np.unique(buffer.sample(44_000).obs, return_counts=True)
    assert values.tolist() == [*range(4, 11), *range(107, 111)]
    assert counts == pytest.approx(4000, rel=0.06)


@pytest.mark.parametrize("sampler", [Uniform(), Prioritized(alpha=1, beta=1)], ids=repr)
def test_every_transition_counts_equally_in_windows(sampler):
    buffer = episodes(range(9), [10], [12], range(20, 27), capacity=18, sampler=sampler)
    buffer.update_priorities(ids_of(buffer), np.linspace(1, 3, 14))
    batch = buffer._sample_windows(80_000, 4, 2)
    totals = np.bincount(batch.obs.obs[:, 0].long(), batch.weight)
    assert totals[totals > 0] / totals.sum() == pytest.approx([1 / 14] * 14, rel=0.06)


def test_the_seed_decides_the_draws():
    first, same, other = (episodes(range(20), seed=seed).sample(32).id for seed in (1, 1, 2))
    assert first.tolist() == same.tolist() != other.tolist()


@pytest.mark.parametrize(
    ("obs", "error", "message"),
    [
        ({"eye": torch.zeros(1, 1, dtype=torch.uint8)}, ValueError, r'obs\["eye"\] has shape'),
        ({"eye": torch.zeros(1, 3)}, TypeError, r'obs\["eye"\] has dtype torch.float32'),
        ({"eye": torch.full((1, 3), 256)}, TypeError, "torch.int64, whose values may not fit"),
        ({"eye": np.full((1, 3), 256)}, ValueError, "holds 256"),
        ({}, ValueError, r'obs\["eye"\] is missing'),
    ],
)
def test_a_wrong_shape_dtype_or_key_is_refused(obs, error, message):
    buffer = ReplayBuffer(8, {"eye": Box(0, 255, (3,), np.uint8)}, Discrete(2), device="cpu")
    with pytest.raises(error, match=message):
        buffer.add(obs, [0], step_to({"eye": torch.zeros(1, 3, dtype=torch.uint8)}))
    with pytest.raises(ValueError, match="is empty"):
        buffer.sample(1)


def test_priorities_of_the_wrong_form_are_refused():
    buffer, ids = by_priority(range(2)), torch.arange(2)
    with pytest.raises(TypeError, match="ids must be integers"):
        buffer.update_priorities(ids.float(), ids)
    with pytest.raises(ValueError, match=r"errors \(2, 1\)"):
        buffer.update_priorities(ids, torch.ones(2, 1))


@pytest.mark.parametrize(
    "use",
    [
        lambda: episodes(mmap_dir="unused"),
        lambda: episodes(sampler=WithoutReplacement()),
        lambda: episodes(hindsight=Hindsight(lambda *_: 0)),
        lambda: episodes(range(3)).sample_sequences(1, 2),
        lambda: episodes()._extend_rings([], Rollout(**dict.fromkeys(Rollout.__slots__))),
        lambda: next(all_transitions(episodes(range(3)))),
    ],
)
def test_what_needs_the_host_names_the_remedy(use):
    with pytest.raises(ValueError, match="Make it with device=None"):
        use()


def test_an_unknown_device_and_too_many_rows_are_refused():
    with pytest.raises(ValueError, match="cannot use device='gpu'"):
        counting([], device="gpu")
    with pytest.raises(MemoryError, match="Lower its capacity"):
        episodes(capacity=10**13)


def test_it_names_its_device_and_cannot_be_bound():
    buffer = episodes(range(2))
    assert (buffer.device, counting([]).device, can_bind(buffer)) == (CPU, None, False)
    assert "2 transitions" in repr(buffer)
    assert "device=cpu" in repr(buffer)
