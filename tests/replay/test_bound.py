"""Replay's calls that need no Python, held to its methods."""

from dataclasses import asdict

import numpy as np
import pytest
from natively import run_natively
from replay.filling import INDEX, counting

from keelrl import Rollout
from keelrl.replay import Prioritized, ReplayBuffer, Uniform, WithoutReplacement
from keelrl.replay._bound import bind_extend, bind_sample, bind_update_priorities, can_bind
from keelrl.specs import Box, Composite, Discrete

STEPS, BATCH = 3, 150


class Rig:
    def __init__(self, sampler, envs=2, stack=1, width=3):
        spec, shape = Box(0, 255, (stack, width), np.uint8), (STEPS, envs)
        options = {"num_envs": envs, "n_step": 3, "frame_stack": stack, "sampler": sampler}
        self.bound, self.plain = (
            ReplayBuffer(20 * envs, spec, Discrete(9), seed=0, **options) for _ in range(2)
        )
        self.rollout = Rollout(
            obs=spec.zeros(shape),
            action=np.zeros(shape, np.int64),
            raw_action=None,
            reward=np.zeros(shape, np.float32),
            terminated=np.zeros(shape, bool),
            truncated=np.zeros(shape, bool),
            next_obs=spec.zeros(shape),
        )
        self.beta, self.errors = np.zeros(1), np.zeros(BATCH, np.float32)
        self.extend = bind_extend(self.bound, self.rollout)
        self.batch, self.sample = bind_sample(self.bound, BATCH, self.beta)
        self.update = bind_update_priorities(self.bound, self.batch.id, self.errors, self.diverge)

    def diverge(self):
        raise ArithmeticError

    def play(self, rng):
        rollout = self.rollout
        for t in range(STEPS):
            rollout.obs[t] = rollout.next_obs[t - 1]
            rollout.next_obs[t] = np.roll(rollout.obs[t], -1, axis=1)
            rollout.next_obs[t, :, -1] = rng.integers(256, size=rollout.obs[t, :, 0].shape)
        rollout.action[:] = rng.integers(9, size=rollout.action.shape)
        rollout.reward[:] = rng.normal(size=rollout.reward.shape)
        rollout.terminated[:], rollout.truncated[:] = rng.random((2, *rollout.reward.shape)) < 0.15


@pytest.mark.parametrize("kind", [Uniform, Prioritized])
@pytest.mark.parametrize("form", [(1, 1, 3), (3, 1, 7), (2, 4, 13), (1, 2, 32), (2, 1, 33)])
def test_the_calls_equal_the_methods_and_mix_with_them(kind, form):
    rig, rng = Rig(kind(), *form), np.random.default_rng(0)
    for turn in range(12):
        rig.play(rng)
        rig.plain.extend(rig.rollout)
        rig.bound.extend(rig.rollout) if turn % 5 == 2 else run_natively(*rig.extend)
        if turn:  # the last batch's, some of which have just been overwritten
            rig.errors[:] = rng.normal(0, turn, BATCH)
            rig.plain.update_priorities(rig.batch.id, rig.errors)
            run_natively(*rig.update)
        if kind is Prioritized:
            rig.plain.sampler.beta = rig.beta[0] = turn / 11
        run_natively(*rig.sample)
        np.testing.assert_equal(asdict(rig.batch), asdict(rig.plain.sample(BATCH)))
        np.testing.assert_equal(rig.bound.state_dict(), rig.plain.state_dict())
        assert len(rig.bound) == len(rig.plain)
        if turn == 6:
            rig.plain.extend(rig.rollout)
            rig.plain.update_priorities(rig.plain.sample(1).id, [99])
            rig.bound.load_state_dict(rig.plain.state_dict())


@pytest.mark.parametrize("kind", [Uniform, Prioritized])
def test_failures_are_those_of_the_methods(kind):
    rig = Rig(kind(), stack=2)
    with pytest.raises(ValueError, match="is empty"):
        run_natively(*rig.sample)
    with pytest.raises(ValueError, match="id 0 was never issued"):
        run_natively(*rig.update)
    rig.rollout.next_obs[2, 0] = 1
    with pytest.raises(ValueError, match="does not slide for environment 0, step 2"):
        run_natively(*rig.extend)
    rig.rollout.reward[1, 1] = rig.errors[5] = np.nan
    with pytest.raises(ValueError, match=r"reward holds NaN .* environment 1, step 1"):
        run_natively(*rig.extend)
    with pytest.raises(ArithmeticError):
        run_natively(*rig.update)
    np.testing.assert_equal(rig.bound.state_dict(), rig.plain.state_dict())
    rig.rollout.action = rig.rollout.action.astype(np.int32)
    with pytest.raises(ValueError, match="Expected a contiguous int64"):
        bind_extend(rig.bound, rig.rollout)


def test_only_plain_buffers_on_compiled_kernels_can_be_bound(either_kernels):
    assert can_bind(ReplayBuffer(9, INDEX, INDEX)) == (either_kernels == "numba")
    assert not can_bind(ReplayBuffer(9, Composite(x=INDEX), INDEX))
    assert not can_bind(ReplayBuffer(9, INDEX, INDEX, extras={"x": INDEX}))
    assert not can_bind(ReplayBuffer(9, INDEX, INDEX, sampler=WithoutReplacement()))


@pytest.mark.parametrize("alpha", [0, 0.3, 0.999, 1])
def test_priorities_of_any_size_are_raised_to_alpha(alpha):
    errors = np.append(10.0 ** np.linspace(-9, 308, 98), [0, np.finfo(float).max])
    buffer = counting(range(100), capacity=101, sampler=Prioritized(alpha=alpha))
    buffer.update_priorities(np.arange(100), errors)
    (weights,) = buffer.state_dict()["picker"]["weights"]
    expected = np.minimum((errors + 1e-6) ** alpha, 1e280)
    np.testing.assert_allclose(weights[:100], expected, rtol=1e-12)
