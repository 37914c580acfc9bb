"""A critic's own observations, a learning rate that follows the KL, and lower precisions."""

import copy
from dataclasses import dataclass
from functools import partial

import numpy as np
import pytest
import torch
from tensor_toys import Aim, Secret, Team

import keelrl
from keelrl.algorithms import PPO, SAC, PPOConfig, SACConfig
from keelrl.collector import Collector
from keelrl.export import export_policy

QUICK = {"hidden": [16], "learning_rate": 1e-2, "gamma": 0, "capture": "never"}
BOTH_COINS = {"policy": torch.zeros(2, 1), "critic": torch.tensor([[100.0], [101.0]])}


def test_the_critic_values_what_only_it_sees_and_the_actor_does_without(tmp_path):
    settings = {"steps": 1024, "rollout_steps": 8, "epochs": 6, "normalize_reward": False}
    run = keelrl.train("ppo", Secret(16), out=tmp_path / "run", **settings, **QUICK)
    policy = keelrl.load_policy(run)
    assert policy.value(BOTH_COINS).tolist() == pytest.approx([0, 1], abs=0.15)
    first, second = policy.act(BOTH_COINS)
    assert first == second == policy.act({"policy": np.zeros((1, 1))})[0]
    assert list(policy.obs_spec.spaces) == ["policy"]
    assert keelrl.resume(run, env=Secret(16), steps=1152).steps == 1152
    assert keelrl.evaluate(run, Secret(16), episodes=16).episodes == 16


@pytest.mark.slow
def test_an_export_takes_only_the_actors_observations(tmp_path):
    run = keelrl.train("sac", Secret(), out=tmp_path / "run", steps=8, warmup_steps=4, **QUICK)
    export_policy(run.policy, tmp_path / "policy.pt2")
    (action,) = torch.export.load(tmp_path / "policy.pt2").module()(torch.zeros(1, 1))
    assert action.tolist() == pytest.approx(run.policy.act(BOTH_COINS)[0], abs=1e-6)


@pytest.mark.parametrize("memory", [{}, pytest.param({"recurrent": "gru"}, marks=pytest.mark.slow)])
def test_q_critics_see_those_entries_too(memory, tmp_path):
    settings = {"steps": 16 * 60, "warmup_steps": 16, "updates_per_step": 1 / 16, "batch_size": 32}
    with keelrl.Trainer("sac", Secret(16), out=tmp_path, **settings, **memory, **QUICK) as trainer:
        last = list(trainer)[-1]
    assert last.metrics["value_loss"] < 0.03  # a blind critic's is 0.25
    sac = trainer.algorithm
    assert sac.target_critics._critic_view.normalizers is sac.policy._critic_view.normalizers


def test_a_copy_of_the_policy_follows_the_critics_normalizers_too():
    class Copying(PPO):
        def build(self):
            super().build()
            self.target = copy.deepcopy(self.policy)

    config = PPOConfig(hidden=(4,), critic_keys=("critic",))
    first, resumed = (Copying(*Secret.specs, config) for _ in range(2))
    resumed.load_state_dict(first.state_dict())
    for ppo in (first, resumed):
        ppo.policy.update_normalizers(BOTH_COINS)
        assert torch.equal(ppo.target.value(BOTH_COINS), ppo.policy.value(BOTH_COINS))


def test_no_critic_keys_lets_the_actor_see_everything(tmp_path):
    run = keelrl.train(
        "ppo", Secret(), out=tmp_path, steps=1, rollout_steps=2, critic_keys=[], **QUICK
    )
    assert list(run.policy.obs_spec.spaces) == ["critic", "policy"]


@pytest.mark.parametrize(
    ("env", "keys", "complaint"),
    [
        (Secret, ["critc"], "Did you mean 'critic'"),
        (Secret, ["critic", "policy"], "other entries for the actor"),
        (Aim, ["critic"], "needs a dict of observations"),
        (Team, ["critic"], "use central_critic"),
    ],
)
def test_critic_keys_that_do_not_fit_are_refused(env, keys, complaint, tmp_path):
    with pytest.raises(ValueError, match=complaint):
        keelrl.train("ppo", env, out=tmp_path / "run", critic_keys=keys)
    assert not (tmp_path / "run").exists()


class Reporting(PPO):
    """Reports the KL that it is given. Its one weight has a gradient of 1."""

    def build(self):
        self.weight, self.kl = torch.zeros((), requires_grad=True), torch.zeros(())
        self.optimizer = self.make_optimizer([self.weight])

    def loss(self, batch):
        return {"loss": self.weight * 1, "approx_kl": self.kl}


def one_step_a_rollout(kind, **settings):
    env = Aim()
    config = kind.Config(epochs=1, hidden=(4,), max_grad_norm=0, **settings)
    algorithm = kind(env.obs_spec, env.action_spec, config)
    rollout = Collector(env, algorithm.policy, rollout_steps=2, capture="never").collect()
    return algorithm, partial(algorithm.update, rollout)


@pytest.mark.parametrize("capture", ["never", "always"])
def test_the_learning_rate_follows_the_kl_within_its_limits(capture):
    ppo, update = one_step_a_rollout(
        Reporting, learning_rate=4e-3, adaptive_kl=0.01, capture=capture
    )
    rates = []
    for kl in (0.019, 0.006, 0.004, 0.004, 0.004, 0.021):
        ppo.kl.fill_(kl)
        rates.append(update()["learning_rate"])
    assert rates == pytest.approx([4e-3, 4e-3, 6e-3, 9e-3, 1e-2, 1e-2 / 1.5])
    # Adam moves by the rate that the step before it left.
    assert ppo.weight.item() == pytest.approx(-4e-3 - sum(rates[:-1]), rel=1e-4)
    assert ppo._updater.is_captured() == (capture == "always")


def test_adaptive_kl_is_refused_where_it_would_do_nothing():
    class Silent(Reporting):
        def loss(self, batch):
            return {"loss": self.weight * 1}

    class WithTorchs(PPO):
        def build(self):
            self.optimizer = torch.optim.SGD(self.policy.parameters(), 0.1)

    with pytest.raises(ValueError, match='return "approx_kl"'):
        one_step_a_rollout(Silent, adaptive_kl=0.01)[1]()
    with pytest.raises(ValueError, match="torch's optimizers"):
        one_step_a_rollout(WithTorchs, adaptive_kl=0.01)


def test_bfloat16_is_for_the_hidden_layers_alone():
    ppo, update = one_step_a_rollout(PPO, precision="bfloat16", capture="never")
    seen = set()
    for number, layer in enumerate(ppo.policy.actor):
        layer.register_forward_hook(lambda _, __, out, n=number: seen.add((n, out.dtype)))
    exact = one_step_a_rollout(PPO, capture="never")[1]()
    assert update() == pytest.approx(exact, rel=0.05, abs=0.01)
    assert seen == {(0, torch.bfloat16), (1, torch.float32)}
    assert {weight.dtype for weight in ppo.policy.parameters()} == {torch.float32}


@pytest.mark.slow
def test_a_captured_update_in_bfloat16_follows_the_eager_one():
    def weights(capture):
        env = Aim(8)
        config = SACConfig(precision="bfloat16", hidden=(8,), batch_size=8, capture=capture)
        sac = SAC(env.obs_spec, env.action_spec, config)
        buffer = sac.make_buffer(8, device=env.device)
        buffer.extend(Collector(env, sac.policy, rollout_steps=4).collect(uniform=True))
        for _ in range(5):
            sac.update(sac.draw_batch(buffer))
        assert sac._updater.is_captured() == (capture == "auto")
        return sac.critics.state_dict()

    torch.testing.assert_close(weights("auto"), weights("never"), rtol=0, atol=2e-4)


def test_tf32_holds_during_updates_only():
    def allows_tf32():
        matmul = torch.backends.cuda.matmul
        return matmul.fp32_precision == "tf32" if torch.__version__ >= "2.9" else matmul.allow_tf32

    class Looking(PPO):
        def learn(self, rollout):
            return {"tf32": float(allows_tf32())}

    assert one_step_a_rollout(Looking, precision="tf32")[1]()["tf32"] == 1
    assert not allows_tf32()


def test_a_config_that_had_its_own_precision_keeps_it():
    @dataclass(frozen=True, kw_only=True)
    class OwnConfig(PPOConfig):
        precision: str = "half"

    class Own(PPO):
        Config = OwnConfig

    ppo, _ = one_step_a_rollout(Own)
    assert (ppo.config.precision, ppo._updater.precision) == ("half", "float32")
