"""Sequences for recurrent networks. `test_against_a_list` checks every field of them."""

import numpy as np
import pytest
from replay.filling import counting, ids_of, remembered

from keelrl.datasets import load_dataset
from keelrl.replay import Prioritized, Uniform

pytestmark = pytest.mark.usefixtures("either_kernels")


def episodes(*ranges, **options):
    buffer = counting([], **options)
    for steps in ranges:
        counting(steps, ending="truncated", into=buffer)
    return buffer


def test_the_mean_is_over_real_rows_and_not_over_padding():
    buffer = episodes([1, 2, 3], [6])
    for _ in range(1000):
        batch = buffer._sample_windows(6, 3, 0)
        values = batch.obs.obs[:, 0]
        if values.tolist() == [1, 2, 3, 6, 6, 6]:
            break
    assert values.tolist() == [1, 2, 3, 6, 6, 6]
    assert (values * batch.weight).mean() == 3


@pytest.mark.parametrize("sampler", [Uniform(), Prioritized(alpha=1, beta=1)], ids=repr)
def test_every_transition_counts_equally_wherever_it_lies(sampler):
    buffer = episodes(range(9), [10], [12], range(20, 27), capacity=18, sampler=sampler)
    buffer.update_priorities(ids_of(buffer), np.linspace(1, 3, 14))
    batch = buffer._sample_windows(80_000, 4, 2)
    totals = np.bincount(batch.obs.obs[:, 0].astype(int), batch.weight)
    assert np.flatnonzero(totals).tolist() == [*range(4, 9), 10, 12, *range(20, 27)]
    assert totals[totals > 0] / totals.sum() == pytest.approx(1 / 14, rel=0.06)


def test_a_window_holds_the_final_observation_and_then_a_start():
    batch = episodes([1, 2, 3], [6, 7], n_step=2)._sample_windows(300, 3, 1)
    sequence = batch.obs.obs.reshape(-1, 3).tolist().index([3, 3, 6])
    window = batch.next_obs.window
    assert batch.next_obs.burn_in["obs"][sequence].tolist() == [[2]]
    assert window["obs"][sequence, :, 0].tolist() == [3, 4, 6, 7, 8]
    assert window["starts"][sequence].tolist() == [False, False, True, False, False]
    assert batch.next_obs.positions[sequence].tolist() == [1, 1, 4]


def test_a_dataset_gives_windows_too(tmp_path):
    np.savez(
        tmp_path / "data.npz",
        observations=np.array([[0.0], [1], [2], [100], [101]]),
        actions=np.zeros((5, 1)),
        rewards=np.ones(5),
        terminals=np.zeros(5, np.bool_),
        timeouts=np.array([0, 0, 1, 0, 1], np.bool_),
    )
    batch = load_dataset(tmp_path / "data.npz", seed=0)._sample_windows(64, 8, 2)
    histories = {tuple(remembered(batch.next_obs, row)[:, 0]) for row in range(64)}
    assert histories == {(0, 1), (0, 1, 2), (100, 101)}


def test_an_empty_buffer_and_a_bad_length_are_refused():
    with pytest.raises(ValueError, match="is empty"):
        counting([])._sample_windows(8, 4, 0)
    with pytest.raises(ValueError, match="length"):
        counting([0])._sample_windows(8, 0, 0)
