"""Stopping at a KL, clipped values, and the explained variance."""

import copy
from dataclasses import dataclass
from functools import partial

import numpy as np
import pytest
import torch
from device_stand_in import device_stand_in
from learning.by_hand import OBS, TORQUE, set_layer
from tensor_toys import Aim
from toys import Counter
from training.runs import metrics, weights

import keelrl
from keelrl import Rollout, tree
from keelrl.algorithms import A2C, PG, PPO, OnPolicyAlgorithm, PPOConfig, Samples
from keelrl.collector import Collector

slow = pytest.mark.slow
PLAIN = {"hidden": (), "normalize_obs": False, "normalize_reward": False, "capture": "never"}


def with_rollout(kind=PPO, env="Pendulum-v1", steps=8, **settings):
    env = keelrl.make_env(env, num_envs=2) if isinstance(env, str) else keelrl.make_env(env)
    algorithm = kind(env.obs_spec, env.action_spec, kind.Config(**PLAIN | settings))
    return algorithm, Collector(
        env, algorithm.policy, rollout_steps=steps, capture="never"
    ).collect()


class Drifting(PPO):
    """Each step moves its weight by the learning rate. Its KL is how far the weight has moved."""

    def build(self):
        self.weight = torch.zeros((), requires_grad=True)
        self.optimizer = self.make_optimizer([self.weight])

    def loss(self, batch):
        return {"loss": -self.weight, "approx_kl": self.weight.detach().clone()}


class DriftingOnTorch(Drifting):
    def make_optimizer(self, parameters):
        return torch.optim.SGD(parameters, self.config.learning_rate)


DRIFT = {"learning_rate": 0.01, "max_grad_norm": 0, "epochs": 5}


@pytest.mark.parametrize("kind", [Drifting, DriftingOnTorch])
@pytest.mark.parametrize("minibatch_size", [4, 6, 16])
def test_the_first_step_past_one_and_a_half_times_the_target_is_not_taken(kind, minibatch_size):
    ppo, rollout = with_rollout(kind, target_kl=0.025, minibatch_size=minibatch_size, **DRIFT)
    for taken in (4, 5):  # a rollout's first step is always taken
        ppo.update(rollout)
        assert (ppo.updates, ppo.weight.item()) == (taken, pytest.approx(taken / 100, rel=1e-3))
    ppo.weight.data.fill_(0.02)
    ppo.update(rollout)
    assert (ppo.updates, ppo.weight.item()) == (7, pytest.approx(0.04, rel=1e-3))


def test_the_steps_after_the_one_that_stops_leave_an_adaptive_rate_alone():
    ppo, rollout = with_rollout(Drifting, target_kl=0.1, adaptive_kl=0.1, minibatch_size=4, **DRIFT)
    ppo.weight.data.fill_(1)
    assert ppo.update(rollout)["learning_rate"] == pytest.approx(0.01 / 1.5**2)


class Breaking(PPO):
    """Looks at the KL before each step, as Stable-Baselines3 does."""

    taken, has_stopped = 0, False

    def learn_minibatch(self, batch):
        terms = self.loss(batch)
        self.has_stopped |= terms["approx_kl"].item() > 1.5 * 0.01
        if not self.has_stopped:
            self.optimizer.minimize(terms["loss"])
            self.taken += 1
        return {}


@pytest.mark.parametrize("capture", ["never", pytest.param("auto", marks=slow)])
@pytest.mark.parametrize("memory", [None, pytest.param("gru", marks=slow)])
def test_ppo_ends_with_the_weights_and_moments_of_a_loop_that_breaks(capture, memory):
    settings = {"hidden": (8,), "learning_rate": 5e-3, "minibatch_size": 4, "recurrent": memory}
    settings |= {"recurrent_size": 2, "sequence_length": 2}
    ppo, rollout = with_rollout(target_kl=0.01, capture=capture, **settings)
    naive, _ = with_rollout(Breaking, **settings)
    ppo.update(rollout), naive.update(rollout)
    assert 1 < ppo.updates == ppo.optimizer.steps == naive.taken < 40
    exactly = {"rtol": 0, "atol": 0 if capture == "never" else 1e-5}
    torch.testing.assert_close(ppo.policy.state_dict(), naive.policy.state_dict(), **exactly)
    torch.testing.assert_close(ppo.optimizer.state_dict(), naive.optimizer.state_dict(), **exactly)
    assert ppo._updater.fallback() is None or capture == "never" or torch.__version__ < "2.4"


@pytest.mark.parametrize("capture", ["never", pytest.param("auto", marks=slow)])
def test_a_run_that_stops_its_epochs_resumes_exactly(capture, tmp_path):
    settings = {"num_envs": 2, "rollout_steps": 8, "minibatch_size": 8, "hidden": [4], "epochs": 8}
    settings |= {"target_kl": 0.001, "learning_rate": 0.01, "anneal": False, "log_every": 1}
    train = partial(keelrl.train, "ppo", "Pendulum-v1", capture=capture, **settings)
    whole = train(out=tmp_path / "whole", steps=48)
    part = keelrl.resume(train(out=tmp_path / "part", steps=16), steps=48)
    assert (weights(part), metrics(part.path)) == (weights(whole), metrics(whole.path))
    assert 3 <= whole.updates < 3 * 16


def test_on_a_device_the_kl_is_read_once_an_epoch_and_nothing_else_adds_a_wait():
    def waits(**settings):
        with device_stand_in() as device:
            env = Aim(4, device="mps")
            config = PPOConfig(**PLAIN | {"epochs": 3, "minibatch_size": 2} | settings)
            ppo = PPO(env.obs_spec, env.action_spec, config, device="mps")
            rollout = Collector(env, ppo.policy, rollout_steps=2, capture="never").collect()
            before = len(device.waits)
            ppo.update(rollout)
            return len(device.waits) - before

    others = {"clip_range_vf": 0.2, "clip_range_schedule": "linear", "critic_warmup": 1}
    assert waits() == waits(**others) == waits(target_kl=9) - 3


def test_target_kl_is_refused_where_it_would_do_nothing():
    class Silent(Drifting):
        def loss(self, batch):
            return {"loss": -self.weight}

    class Whole(OnPolicyAlgorithm):
        def learn(self, rollout):
            return {}

    silent, rollout = with_rollout(Silent, target_kl=0.01)
    with pytest.raises(ValueError, match='target_kl needs each gradient step to return "approx'):
        silent.update(rollout)
    with pytest.raises(ValueError, match="has no learn_minibatch"):
        with_rollout(Whole, target_kl=0.01)


def test_an_algorithm_with_a_target_kl_of_its_own_keeps_it():
    @dataclass(frozen=True, kw_only=True)
    class OwnConfig(PPOConfig):
        target_kl: float = 0.001

    class Own(Drifting):
        Config = OwnConfig

        def learn(self, rollout):
            return super().learn(rollout) | {"target": self.config.target_kl}

    ppo, rollout = with_rollout(Own, **DRIFT)
    ppo.update(rollout)
    assert ppo.updates == 5


def test_a_value_gains_nothing_past_the_clip_range_and_still_pays_for_moving_away():
    ppo = PPO(OBS, TORQUE, PPOConfig(clip_range_vf=0.5, value_coef=1, **PLAIN))
    set_layer(ppo.policy.critic, [1.0], [0.0])
    value, zeros = torch.tensor([[1.25], [2.0], [0.0]], requires_grad=True), torch.zeros(3)
    fields = {"raw_action": zeros[:, None], "advantage": zeros, "old_log_prob": zeros}
    terms = ppo.loss(Samples(obs=value, target=zeros + 3, old_value=zeros + 1, **fields))
    # Within the range; clipped to 1.5; and below it, where the plain error is the larger.
    assert terms["value_loss"].item() == pytest.approx((1.75**2 + 1.5**2 + 3**2) / 3)
    (gradient,) = torch.autograd.grad(terms["value_loss"], value)
    assert gradient[:, 0].tolist() == pytest.approx([-3.5 / 3, 0, -6 / 3])


@pytest.mark.parametrize("env", ["Pendulum-v1", Aim(4)])
def test_old_values_are_the_critics_after_the_normalizers_have_moved(env):
    class Looking(PPO):
        def loss(self, batch):
            moved = (self.policy.value(batch.obs) - batch.old_value).abs().max()
            return super().loss(batch) | {"moved": moved}

    settings = {"normalize_obs": True, "normalize_reward": True, "epochs": 1, "clip_range_vf": 0.2}
    ppo, rollout = with_rollout(
        Looking, env if isinstance(env, str) else copy.copy(env), **settings
    )
    assert ppo.update(rollout)["moved"] < 1e-6


@slow
def test_clipped_values_are_learned_alike_captured_and_not():
    settings = {"clip_range_vf": 0.02, "learning_rate": 0.01, "hidden": (8,)}
    found = []
    for more in ({"capture": "auto"}, {}, {"clip_range_vf": None}):
        ppo, rollout = with_rollout(**settings | more)
        ppo.update(rollout)
        found.append(torch.cat([w.detach().ravel() for w in ppo.policy.critic.parameters()]))
    assert (found[0] - found[1]).abs().max() < 1e-5 < 1e-2 < (found[1] - found[2]).abs().max()


def one_step_episodes(obs, reward):
    obs, ends = np.float32(obs).reshape(1, -1, 1), np.ones((1, len(obs)), bool)
    fields = dict.fromkeys(("obs", "next_obs", "action", "raw_action"), obs)
    return fields | {"reward": np.float32([reward]), "terminated": ends, "truncated": ~ends}


@pytest.mark.parametrize("convert", [np.copy, torch.tensor])
@pytest.mark.parametrize(
    ("values", "rewards", "share"),
    [
        ([0, 1, 2], [0, 2, 4], 0.75),
        ([5, 6, 7], [0, 1, 2], 1),
        ([2, 1, 0], [0, 1, 2], -3),
        ([0.3, 1.7, -2.9], [0.1, 0.1, 0.1], 0),
        ([0], [0], 0),
    ],
)
def test_the_explained_variance_is_of_the_values_before_the_update(values, rewards, share, convert):
    pg = PG(OBS, TORQUE, PG.Config(learning_rate=0.5, **PLAIN))
    set_layer(pg.policy.critic, [1.0], [0.0])
    rollout = Rollout(**tree.map_leaves(convert, one_step_episodes(values, rewards)))
    assert pg.update(rollout)["explained_variance"] == pytest.approx(share, abs=1e-6)


def test_a_users_own_explained_variance_is_the_one_that_is_logged():
    class Own(A2C):
        def learn(self, rollout):
            return super().learn(rollout) | {"explained_variance": 7}

    own, rollout = with_rollout(Own, Counter)
    assert own.update(rollout)["explained_variance"] == 7
