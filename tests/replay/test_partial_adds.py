import numpy as np
import pytest
from replay.filling import by_obs, counting

from keelrl import Rollout

pytestmark = pytest.mark.usefixtures("either_kernels")


def rows(obs, reward):
    obs, flags = np.array(obs, np.float32).reshape(-1, 1), np.zeros(len(obs), np.bool_)
    return Rollout(
        obs=obs,
        action=np.zeros(len(obs), np.int64),
        raw_action=None,
        reward=np.array(reward, np.float32),
        terminated=flags,
        truncated=flags,
        next_obs=obs + 1,
    )


def test_returns_sum_over_a_rings_own_turns():
    buffer = counting([], num_envs=3, n_step=2)
    buffer._extend_rings(np.array([2, 0, 2]), rows([10, 0, 11], [2, 100, 4]))
    buffer._extend_rings(np.array([], np.int64), rows([], []))
    buffer._extend_rings(np.array([0]), rows([1], [10]))
    batch = buffer.sample(200)
    assert by_obs(batch, batch.reward).tolist() == [105, 10, 4, 4]


@pytest.mark.parametrize(
    ("rings", "reward", "error", "message"),
    [
        ([0, 3], [1, 1], ValueError, "holds 3, but the buffer's rings are 0 to 2"),
        ([-1, 0], [1, 1], ValueError, "holds -1"),
        ([0.0, 1.0], [1, 1], TypeError, "one integer for each row"),
        ([0], [1, 1], ValueError, "reward"),
        ([0, 2], [1, np.nan], ValueError, "NaN or an infinity for row 1, of ring 2"),
    ],
)
def test_bad_rows_are_refused_and_nothing_is_added(rings, reward, error, message):
    buffer = counting([], num_envs=3)
    with pytest.raises(error, match=message):
        buffer._extend_rings(np.array(rings), rows([0, 0], reward))
    assert len(buffer) == 0
