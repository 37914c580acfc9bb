"""Rollouts that are stepped and stored with no Python, held to `Env.step`."""

import dataclasses
import math

import numpy as np
import pytest
from natively import run_natively

from keelrl import Rollout, make_env
from keelrl.envs import Dynamics
from keelrl.errors import DivergedError, EnvError
from keelrl.specs import Box

ROWS, ENVS = 5, 3
BAD_OBS, BAD_REWARD, BAD_INDEX, RAISES = 11, 12, 13, 14


def start(state, rng):
    state[0] = rng.uniform(-1, 1)


def drift(state, action, rng):
    push, action[0] = action[0], 0  # which must not reach the rollout
    state[0] += math.nan if push == BAD_OBS else push * rng.random()
    state[2 if push == BAD_INDEX else 1] += 1
    if push == RAISES:
        raise ZeroDivisionError("the user's own")
    return math.inf if push == BAD_REWARD else min(push, 0) * 3 + (push > 1), state[0] > 1


DRIFT = Dynamics(
    reset=start,
    step=drift,
    obs_spec=Box(-np.inf, np.inf, (2,)),
    action_spec=Box(-1, 20, (1,), np.float64),
    max_steps=4,
)


class Rig:
    def __init__(self, source, **options):
        self.env, self.plain = (make_env(source, num_envs=ENVS) for _ in range(2))
        self.obs, self.plain_obs = self.env.reset(seed=0), self.plain.reset(seed=0)
        self.action, self.raw = self.env.action_spec.zeros(ENVS), np.zeros((ENVS, 2), np.float32)
        self.rollout = Rollout(
            obs=self.env.obs_spec.zeros((ROWS, ENVS)),
            action=self.env.action_spec.zeros((ROWS, ENVS)),
            raw_action=np.zeros((ROWS, ENVS, 2), np.float32),
            reward=np.zeros((ROWS, ENVS), np.float32),
            terminated=np.zeros((ROWS, ENVS), bool),
            truncated=np.zeros((ROWS, ENVS), bool),
            next_obs=self.env.obs_spec.zeros((ROWS, ENVS)),
        )
        self.arrays = self.obs, self.action, self.raw, np.zeros(ENVS), np.zeros(ENVS)
        self.compiled = self.env.bind_rollout(self.rollout, *self.arrays, **options)

    def step(self, action):
        self.action[:] = action
        run_natively(*self.compiled.step_calls)


@pytest.mark.parametrize(("source", "clip_reward"), [("CartPole-v1", 0), (DRIFT, 0), (DRIFT, 1)])
def test_steps_are_stored_as_the_environment_gives_them(source, clip_reward):
    rig, rng = Rig(source, clip_reward=clip_reward, most_rollouts=8), np.random.default_rng(0)
    spec, open_returns, ages = rig.env.action_spec, np.zeros(ENVS), np.zeros(ENVS)
    for _ in range(2):
        returns, lengths = [], []
        for t in range(8 * ROWS):
            action = rng.normal(size=(ENVS, 1)) if source is DRIFT else spec.sample(ENVS, rng=rng)
            rig.raw[:] = t
            rig.step(action)
            action = np.clip(action, spec.low, spec.high)
            step = rig.plain.step(action)
            reward = np.sign(step.reward) if clip_reward else step.reward
            row = rig.plain_obs, action, t, reward, step.terminated, step.truncated, step.final_obs
            for stored, expected in zip(dataclasses.astuple(rig.rollout), row, strict=True):
                assert (stored[t % ROWS] == expected).all()
            rig.plain_obs, ended = step.obs, step.terminated | step.truncated
            open_returns += step.reward
            returns += open_returns[ended].tolist()
            ages += 1
            lengths += ages[ended].tolist()
            open_returns[ended] = ages[ended] = 0
        with pytest.raises(RuntimeError, match="every 40 steps"):
            rig.step(0)
        assert [each.tolist() for each in rig.compiled.finish()] == [returns, lengths] != [[], []]
        np.testing.assert_equal(rig.env.state_dict(), rig.plain.state_dict())


@pytest.mark.parametrize(
    ("source", "action", "kind"),
    [
        (DRIFT, BAD_OBS, EnvError),
        (DRIFT, BAD_REWARD, EnvError),
        (DRIFT, BAD_INDEX, EnvError),
        (DRIFT, RAISES, ZeroDivisionError),
        ("CartPole-v1", 2, ValueError),
        ("Pendulum-v1", np.inf, ValueError),
    ],
)
def test_a_failure_is_the_one_that_step_raises(source, action, kind):
    rig = Rig(source)
    actions = np.zeros_like(rig.action)
    for _ in range(2):
        rig.step(actions)
        rig.plain.step(actions)
    actions[1] = action
    with pytest.raises(kind) as expected:
        rig.plain.step(actions)
    with pytest.raises(kind) as found:
        rig.step(actions)
    assert str(found.value) == str(expected.value)


def test_nan_actions_are_divergence_and_the_next_rollout_starts_afresh():
    rig = Rig(DRIFT)
    rig.step(0.25)
    with pytest.raises(DivergedError, match="NaN actions"):
        rig.step(np.nan)
    rig.step(0.5)
    assert rig.rollout.action[:2, 0, 0].tolist() == [0.5, 0]


def test_arrays_that_do_not_fit_are_refused():
    rig = Rig(DRIFT)
    for index, array in enumerate(rig.arrays):
        for misfit in (array[:2], array.astype(np.int8), np.repeat(array, 2, 0)[::2]):
            arrays = [*rig.arrays[:index], misfit, *rig.arrays[index + 1 :]]
            with pytest.raises(ValueError, match="Expected a contiguous"):
                rig.env.bind_rollout(rig.rollout, *arrays)
