"""CartPole and Pendulum in torch against Gymnasium's, step by step from the same state."""

import pickle

import gymnasium as gym
import numpy as np
import pytest
import torch
from device_stand_in import MPS, device_stand_in

from keelrl import make_env
from keelrl.envs import EnvSource, check_env, on_host
from keelrl.specs import Box

# Wide enough to meet the end of the track and the speed limit.
STATE_LIMITS = {"CartPole-v1": [2.4, 3, 0.209, 3], "Pendulum-v1": [np.pi, 8]}
each_task = pytest.mark.parametrize("env_id", STATE_LIMITS)


def play(env, count):
    rng = np.random.default_rng(0)
    steps = [env.step(env.action_spec.sample(env.num_envs, rng=rng)) for _ in range(count)]
    return [(step.obs.tolist(), step.reward.tolist(), step.truncated.tolist()) for step in steps]


@each_task
def test_steps_from_all_over_the_state_space_match_gymnasium(env_id):
    env, reference = make_env(env_id, num_envs=100, backend="torch"), gym.make(env_id).unwrapped
    assert env.obs_spec.to_gymnasium() == reference.observation_space
    assert env.action_spec.to_gymnasium() == reference.action_space
    rng, limits, ours = np.random.default_rng(0), np.array(STATE_LIMITS[env_id]), on_host(env)
    ours.reset(seed=0)
    start = env.state_dict()
    start["tensors"][0] = rng.uniform(-limits, limits, (100, len(limits))).T
    assert env.load_state_dict(start)
    terminations = 0
    for _ in range(8):
        states, actions = env.state_dict()["tensors"][0].T, env.action_spec.sample(100, rng=rng)
        if isinstance(env.action_spec, Box):
            actions *= 1.5  # past the bounds too
        step = ours.step(actions)
        expected = []
        for state, action in zip(states, actions, strict=True):
            reference.reset()
            reference.state = state.astype(np.float64)
            expected.append(reference.step(action)[:3])
        obs, reward, terminated = zip(*expected, strict=True)
        np.testing.assert_allclose(step.final_obs, obs, atol=1e-5)
        np.testing.assert_allclose(step.reward, reward, atol=1e-5)
        np.testing.assert_array_equal(step.terminated, terminated)
        assert (np.abs(step.obs[step.terminated]) <= 0.05).all()
        terminations += sum(terminated)
    assert bool(terminations) == (env_id == "CartPole-v1")


def test_an_episode_is_truncated_at_gymnasiums_time_limit():
    env = make_env("Pendulum-v1", backend="torch")
    env.reset(seed=0)
    assert [i for i, (*_, [over]) in enumerate(play(env, 401), 1) if over] == [200, 400]


@each_task
def test_a_seed_gives_the_same_starts_again(env_id):
    env = make_env(env_id, num_envs=2, backend="torch")
    first, other, again = (env.reset(seed=seed).tolist() for seed in (1, 2, 1))
    assert first == again != other
    assert first[0] != first[1]


@pytest.mark.parametrize("frames", [1, 3])
def test_a_saved_state_continues_exactly_through_resets(frames):
    source = EnvSource.of("CartPole-v1")
    env, twin = (source.make(3, backend="torch", frame_stack=frames) for _ in "ab")
    env.reset(seed=0)
    play(env, 5)
    assert twin.load_state_dict(env.state_dict())
    assert play(twin, 50) == play(env, 50)
    assert not source.make(2, backend="torch", frame_stack=frames).load_state_dict(env.state_dict())


@each_task
def test_no_step_waits_for_the_device(env_id):
    with device_stand_in() as device:
        env = make_env(env_id, num_envs=2, backend="torch", device="mps")
        env.reset(seed=0)
        actions = torch.as_tensor(env.action_spec.zeros(2), device="mps")
        with device.no_waiting():
            steps = [env.step(actions) for _ in range(3)]
        assert env.device == steps[-1].obs.device == MPS


def test_the_check_passes():
    check_env(make_env("CartPole-v1", num_envs=2, backend="torch"), steps=40)


def test_what_has_no_torch_version_is_refused():
    with pytest.raises(ValueError, match="no torch version"):
        make_env("Acrobot-v1", backend="torch")
    with pytest.raises(ValueError, match="Leave workers and Ray out"):
        make_env("CartPole-v1", num_envs=2, workers=2, backend="torch")


@each_task
def test_a_pickled_copy_goes_on_as_the_original_does(env_id):
    env = make_env(env_id, num_envs=3, backend="torch")
    env.reset(seed=0)
    play(env, 2)
    copied = pickle.loads(pickle.dumps(env))
    assert play(copied, 30) == play(env, 30)
