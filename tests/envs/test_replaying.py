"""Exact resume of Python environments, by replaying their current episodes."""

import dataclasses
from functools import partial

import gymnasium
import numpy as np
import pytest
from games import Nim, Shapes
from gymnasium import spaces, wrappers

from keelrl import _storage
from keelrl.envs import EnvSource, _episode_log, read_statistics, restore_statistics
from keelrl.envs._play import _actions


def replayable(env, **options):
    return EnvSource.of(env).adapted(replayable=True, **options)


def play(env, obs, steps, seed):
    rng, rows, played = np.random.default_rng(seed), np.arange(env.num_envs), []
    for _ in range(steps):
        step = env.step(_actions(env, obs, rows, rng))
        obs = step.obs
        played.append(dataclasses.astuple(step))
    return obs, played


def stored(state, folder):
    _storage.save(folder / "state.safetensors", state)
    return _storage.load(folder / "state.safetensors")


def assert_resumes(source, steps, folder, workers=(0, 0), num_envs=3, **options):
    """As a run does: the new batch is reset, and gets its statistics before its episodes."""
    open_batch = partial(source.open, num_envs, backend="gymnasium", **options)
    with open_batch(workers=workers[0]) as first, open_batch(workers=workers[1]) as second:
        obs, _ = play(first, first.reset(seed=1), steps, seed=2)
        state = stored({"env": first.state_dict(), "wrappers": read_statistics(first)}, folder)
        second.reset(seed=3)
        restore_statistics(second, state["wrappers"])
        assert second.load_state_dict(state["env"])
        np.testing.assert_equal(read_statistics(second), state["wrappers"])
        np.testing.assert_equal(second.state_dict(), first.state_dict())
        np.testing.assert_equal(play(second, obs, steps + 5, 4), play(first, obs, steps + 5, 4))


class Walk(gymnasium.Env):
    """A noisy walk that ends at random, and clips its action in place."""

    observation_space = spaces.Box(-np.inf, np.inf, (1,), np.float64)
    action_space = spaces.Dict(
        push=spaces.Box(-2, 2, (1,)), gears=spaces.Tuple([spaces.Discrete(2, start=1)] * 2)
    )
    drift = 0.0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place = self.np_random.normal(size=1)
        return self.place, {}

    def step(self, action):
        action["push"] /= 2
        noise = self.np_random.normal() + self.drift
        self.place = self.place + action["push"] * sum(action["gears"]) + noise
        return self.place, self.place[0], self.np_random.random() < 0.1, False, {}


def normalized():
    env = wrappers.NormalizeReward(wrappers.NormalizeObservation(Walk()))
    return wrappers.FrameStackObservation(env, 2)


@pytest.mark.parametrize("steps", [0, 3, 25])
@pytest.mark.parametrize(
    "source",
    [
        replayable(Walk),
        replayable(normalized),
        replayable(Shapes),
        replayable(partial(Nim, 9, "info"), masked=True),
    ],
)
def test_stepping_on_after_a_load_gives_the_same_bits(source, steps, tmp_path):
    assert_resumes(source, steps, tmp_path)


def test_taxi_resumes_in_its_second_episode(tmp_path):
    assert_resumes(replayable("Taxi-v4", masked=True), 205, tmp_path, num_envs=2)


@pytest.mark.parametrize("frames", [1, 3])
def test_a_batch_of_one_and_a_frame_stack_resume(frames, tmp_path):
    assert_resumes(replayable("CartPole-v1"), 40, tmp_path, num_envs=1, frame_stack=frames)


def test_an_environment_that_takes_tensors_is_replayed_with_tensors(tmp_path):
    torch = pytest.importorskip("torch")

    class OfTensors(Walk):
        action_space = spaces.Box(-1, 1, (1,))

        def reset(self, *, seed=None, options=None):
            self.place = torch.as_tensor(super().reset(seed=seed)[0])
            return self.place, {}

        def step(self, action):
            self.place = self.place + action.double()
            return self.place, 0.0, self.np_random.random() < 0.1, False, {}

    assert_resumes(replayable(OfTensors), 15, tmp_path)


def test_the_number_of_workers_may_change(tmp_path):
    assert_resumes(replayable(normalized), 25, tmp_path, workers=(0, 2))


@pytest.mark.slow
@pytest.mark.parametrize("workers", [(0, 0), (2, 0), (2, 3)])
@pytest.mark.parametrize(
    ("package", "name", "steps"),
    [
        ("gymnasium", "Taxi-v4", 230),
        ("gymnasium_robotics", "gymnasium_robotics:FetchReach-v4", 120),
        ("popgym", "popgym:popgym-RepeatPreviousEasy-v0", 130),
        ("popgym", "popgym:popgym-PositionOnlyCartPoleEasy-v0", 130),
        ("mpe2", "mpe2.simple_reference_v3", 60),
        ("pettingzoo", "pettingzoo.classic.connect_four_v3", 70),
    ],
)
def test_real_environments_resume(package, name, steps, workers, tmp_path):
    pytest.importorskip(package)
    assert_resumes(replayable(name, state=True), steps, tmp_path, workers)


def saved_after(steps, source):
    env = source.make(2)
    play(env, env.reset(seed=1), steps, seed=2)
    return env.state_dict(), read_statistics(env)


def drifting():
    env = normalized()
    env.unwrapped.drift = 1e-3
    return env


@pytest.mark.parametrize("workers", [0, pytest.param(2, marks=pytest.mark.slow)])
def test_an_edited_environment_gives_one_warning_and_keeps_its_statistics(workers):
    state, statistics = saved_after(4, replayable(normalized))
    with replayable(drifting).open(2, workers=workers) as env:
        restore_statistics(env, statistics)
        with pytest.warns(RuntimeWarning, match="Environment 0 cannot be restored") as caught:
            assert env.load_state_dict(state) is False
        assert len(caught) == 1
        np.testing.assert_equal(read_statistics(env), statistics)
        with pytest.raises(RuntimeError, match="reset"):
            env.step(env.action_spec.sample(2))


def test_a_difference_that_the_last_observation_hides_is_noticed():
    class Hiding(Walk):
        def step(self, action):
            return np.zeros(1), super().step(action)[1], False, False, {}

    state, _ = saved_after(4, replayable(Hiding))
    Hiding.drift = 1
    with pytest.warns(RuntimeWarning, match="gave other results"):
        assert not replayable(Hiding).make(2).load_state_dict(state)


def test_an_episode_past_the_limit_is_not_kept(monkeypatch):
    monkeypatch.setattr(_episode_log, "MOST_STEPS", 3)
    source = replayable("Taxi-v4")
    assert source.make(2).load_state_dict(saved_after(3, source)[0])
    state, _ = saved_after(4, source)
    assert state["episodes"][0]["actions"] == []
    with pytest.warns(RuntimeWarning, match="longer than the 3 steps"):
        assert not source.make(2).load_state_dict(state)


@pytest.mark.filterwarnings("error")
def test_without_the_option_or_at_another_size_nothing_is_loaded():
    state, _ = saved_after(2, replayable(Walk))
    assert saved_after(2, EnvSource.of(Walk))[0] is None
    assert not EnvSource.of(Walk).make(2).load_state_dict(state)
    assert not replayable(Walk).make(3).load_state_dict(state)
    assert not replayable(Walk).make(2).load_state_dict(None)
