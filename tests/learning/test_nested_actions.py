"""Dict and Tuple actions, with discrete and continuous parts."""

import math

import numpy as np
import pytest
import torch
from tasks import Gripper

import keelrl
from keelrl import tree
from keelrl.collector import Collector
from keelrl.nn import ActorCritic
from keelrl.replay import ReplayBuffer
from keelrl.specs import Box, Composite, Discrete, MultiBinary, MultiDiscrete

ACTION = Composite(
    grid=MultiDiscrete([[2, 3]], start=[[1, 5]]),
    pair=(Box(0, 4, (2, 1), np.float64), Discrete(4, start=-2)),
    switch=MultiBinary(1),
)
OBS = Box(0, 1, (1,))


def uniform_policy(**options):
    policy = ActorCritic(OBS, ACTION, hidden=(), log_std=0, **options)
    policy.actor[0].weight.data.zero_()
    return policy


def test_the_parts_are_independent():
    """Uniform over 2 * 3 * 4 * 2 values, and two standard normals."""
    distribution = uniform_policy().distribution(torch.zeros(1, 1))
    at_the_mode = distribution.log_prob(distribution.mode()).item()
    assert at_the_mode == pytest.approx(-math.log(48) - math.log(math.tau))
    assert distribution.entropy().item() == pytest.approx(math.log(48) + math.log(math.tau) + 1)


def test_actions_fit_their_space_and_lead_back_to_the_raw_ones():
    policy = uniform_policy()
    action, raw = policy.explore(np.zeros((200, 1)), np.random.default_rng(0))
    ACTION.check(action, 200)
    assert action["pair"][0].dtype == np.float64
    assert set(action["grid"][:, 0, 1]) == {5, 6, 7}
    assert set(action["pair"][1]) == {-2, -1, 0, 1}
    raw[:, 2:4] = raw[:, 2:4].clip(-1, 1)
    again = policy.to_raw_action(tree.map_leaves(torch.from_numpy, action))
    np.testing.assert_allclose(again, raw, atol=1e-6)


def test_replay_stores_them():
    env = keelrl.make_env(Gripper)
    policy = ActorCritic(env.obs_spec, env.action_spec, masked=True)
    collector = Collector(env, policy, rollout_steps=1, capture="never")
    for uniform in (False, True):
        (buffer := ReplayBuffer(9, env.obs_spec, env.action_spec)).extend(
            rollout := collector.collect(uniform=uniform)
        )
        np.testing.assert_equal(buffer.sample(1).action, tree.take(rollout.action, 0))


@pytest.mark.parametrize("name", ["dqn", "sac"])
def test_the_algorithms_that_cannot_take_them_name_one_that_can(name, tmp_path):
    with pytest.raises(TypeError, match="ppo"):
        keelrl.train(name, Gripper, out=tmp_path / "a")


@pytest.mark.slow
def test_ppo_learns_every_part_and_bc_and_iql_copy_it(tmp_path):
    pytest.importorskip("h5py")
    settings = {"hidden": [16], "learning_rate": 1e-2, "anneal": True}
    run = keelrl.train("ppo", Gripper, steps=6144, rollout_steps=32, out=tmp_path / "a", **settings)
    assert run.captured
    scores = keelrl.training.record(run, tmp_path / "grips-v0", Gripper, episodes=50)
    assert scores.mean_return > 1.85
    settings |= {"dataset": tmp_path / "grips-v0", "steps": 400, "batch_size": 32}
    for name in ("bc", "iql"):
        assert keelrl.train(name, Gripper, out=tmp_path / name, **settings).mean_return > 1.8
