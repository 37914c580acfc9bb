"""Settings that change over a run."""

import math
from dataclasses import dataclass, replace

import numpy as np
import pytest
import torch
from learning.by_hand import OBS, TORQUE, batch_of
from training.runs import metrics, weights

import keelrl
from keelrl.algorithms import A2C, PG, PPO, SAC, PPOConfig, SACConfig, Samples, Schedule, setting
from keelrl.cli import main
from keelrl.collector import Collector
from keelrl.training._config_file import read_toml

slow = pytest.mark.slow
SMALL = {"num_envs": 2, "rollout_steps": 4, "hidden": [4], "epochs": 1, "log_every": 1}
SMALL |= {"steps": 32, "capture": "never"}


def updater(kind=PPO, **settings):
    """An algorithm, and its update at a share of the run."""
    env = keelrl.make_env("CartPole-v1", num_envs=2)
    config = kind.Config(**{"hidden": (4,), "capture": "never"} | settings)
    algorithm = kind(env.obs_spec, env.action_spec, config)
    rollout = Collector(env, algorithm.policy, rollout_steps=4, capture="never").collect()
    return algorithm, lambda progress: algorithm.update(rollout, progress=progress)


@pytest.mark.parametrize(
    ("schedule", "factors"),
    [
        (None, [1, 0.75, 0.5, 0]),
        ("constant", [1, 1, 1, 1]),
        ("cosine", [1, 0.5 + math.sqrt(2) / 4, 0.5, 0]),
        ([0, 2, 1], [0, 1, 2, 1]),
        (lambda done: 0.01**done, [1, math.sqrt(0.1), 0.1, 0.01]),
    ],
)
def test_the_learning_rate_follows_its_schedule_in_place_of_anneal(schedule, factors):
    _, update = updater(PG, learning_rate=0.1, anneal=True, learning_rate_schedule=schedule)
    rates = [update(progress)["learning_rate"] for progress in (0, 0.25, 0.5, 1)]
    assert rates == pytest.approx([0.1 * factor for factor in factors])


class Doubled(PPO):
    """Each action has become twice as likely, and has an advantage of 1."""

    def learn(self, rollout):
        obs, action = rollout.obs.flatten(0, 1), rollout.raw_action.flatten(0, 1)
        old = self.policy.distribution(obs).log_prob(action).detach() - math.log(2)
        ones = torch.ones(len(obs))
        fields = {"obs": obs, "raw_action": action, "advantage": ones, "target": ones}
        return self.fit(Samples(**fields, old_log_prob=old))

    def build(self):
        super().build()
        self.kept = self.config.clip_range

    def loss(self, batch):
        terms = super().loss(batch)
        bonus = terms["policy_loss"] + 0.5 * terms["value_loss"] - terms["loss"]
        return terms | {"weight": bonus / terms["entropy"], "kept": self.kept + 0}


@pytest.mark.parametrize("capture", ["never", pytest.param("always", marks=slow)])
def test_a_users_loss_sees_the_present_values_and_one_recording_serves_them_all(capture):
    schedules = {"clip_range_schedule": "linear", "entropy_coef_schedule": [1, 3]}
    ppo, update = updater(Doubled, clip_range=0.4, entropy_coef=0.1, capture=capture, **schedules)
    for progress, clip_range, weight in ((0, 0.4, 0.1), (0.5, 0.2, 0.2), (0.75, 0.1, 0.25)):
        expected = {"policy_loss": -1 - clip_range, "clip_range": clip_range, "kept": clip_range}
        expected |= {"entropy_coef": weight, "weight": weight}
        found = update(progress)
        assert {name: found[name] for name in expected} == pytest.approx(expected, abs=1e-5)
    assert ppo.config.clip_range == 0.4
    if capture == "always" and ppo._updater.is_captured():
        step = ppo._updater.captured["_step"]
        assert (len(step._entries), step.left_to_torch) == (1, [])


@pytest.mark.parametrize("kind", [PG, A2C])
def test_a_scheduled_entropy_weight_gives_the_step_of_that_constant(kind):
    scheduled, update = updater(kind, entropy_coef=1, entropy_coef_schedule="linear")
    constant, plain_update = updater(kind, entropy_coef=0.25)
    assert update(0.75)["grad_norm"] == plain_update(0.75)["grad_norm"]
    torch.testing.assert_close(scheduled.policy.state_dict(), constant.policy.state_dict())


def test_a_new_config_is_scheduled_from_its_own_value():
    ppo, update = updater(clip_range_schedule="linear", epochs=1)
    update(0.25)
    ppo.config = replace(ppo.config, clip_range=0.4)
    assert update(0.5)["clip_range"] == 0.2
    ppo.config = replace(ppo.config, clip_range_schedule=None)
    assert "clip_range" not in update(0.5)


@dataclass(frozen=True, kw_only=True)
class PenalizedConfig(SACConfig):
    penalty: float = 2.0
    penalty_schedule: Schedule = "linear"


class Penalized(SAC):
    Config = PenalizedConfig

    def actor_loss(self, batch):
        return super().actor_loss(batch) | {"seen": self.config.penalty * 1}


def test_a_users_own_setting_can_have_a_schedule():
    sac = Penalized(OBS, TORQUE, PenalizedConfig(hidden=(4,)))
    assert sac.update(batch_of([[0.0], [0.0]]), progress=0.75)["seen"] == 0.5


@slow
def test_it_is_followed_off_policy_when_the_update_is_captured(tmp_path):
    settings = {"steps": 100, "num_envs": 1, "warmup_steps": 10, "hidden": [4], "log_every": 25}
    settings["updates_per_step"] = 1
    run = keelrl.train(Penalized, "Pendulum-v1", out=tmp_path, capture="always", **settings)
    seen = [(line["seen"], line["penalty"]) for line in metrics(run.path)]
    np.testing.assert_allclose(seen, [[x, x] for x in (1.52, 1.02, 0.52, 0.02)], rtol=1e-6)


def test_a_text_field_with_a_schedules_name_is_the_users_own_if_it_is_read_or_explained():
    @dataclass(frozen=True, kw_only=True)
    class TextConfig(PPOConfig):
        learning_rate_schedule: str = "linear"
        clip_range_schedule: str = setting("linear", "mine")

    class Plain(PPO):
        Config = TextConfig

    class Reading(Plain):
        def build(self):
            super().build()
            self.kind = self.config.learning_rate_schedule

    plain, reading = (updater(kind, epochs=1)[1](0.5) for kind in (Plain, Reading))
    assert (plain["learning_rate"], reading["learning_rate"]) == (1.5e-4, 3e-4)
    assert "clip_range" not in plain


def test_a_run_with_a_lambda_resumes_exactly_without_it(tmp_path):
    settings = SMALL | {"learning_rate_schedule": lambda done: math.exp(-3 * done)}
    settings |= {"clip_range_schedule": lambda done: min(1, 2 - 2 * done), "clip_range": 0.2}
    whole = keelrl.train("ppo", "CartPole-v1", out=tmp_path / "whole", **settings)
    with keelrl.Trainer("ppo", "CartPole-v1", out=tmp_path / "part", **settings) as trainer:
        next(iter(trainer))
    part = keelrl.resume(tmp_path / "part")
    assert (weights(part), metrics(part.path)) == (weights(whole), metrics(whole.path))
    assert [line["clip_range"] for line in metrics(part.path)] == [0.2, 0.2, 0.2, 0.1]
    assert read_toml(part.path / "config.toml")["clip_range_schedule"] == [1, 1, 0]


def test_flags_and_files_give_names_factors_and_functions(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.py").write_text("def rising(done):\n    return 1 + done\n")
    (tmp_path / "mine.toml").write_text('entropy_coef_schedule = "mine.py:rising"')
    flags = "--steps 1 --rollout-steps 2 --epochs 1 --capture never --config mine.toml --out run"
    flags += " --entropy-coef 0.1 --learning-rate-schedule cosine --clip-range-schedule 1 .5 0"
    assert main(["train", "ppo", "CartPole-v1", *flags.split()]) == 0
    stored = read_toml(tmp_path / "run" / "config.toml")
    names = "learning_rate", "clip_range", "entropy_coef"
    assert [stored[f"{name}_schedule"] for name in names] == ["cosine", [1, 0.5, 0], [1, 2]]


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ({"learning_rate": lambda left: 3e-4 * left}, 'learning_rate_schedule="linear"'),
        ({"clip_range": "lin_0.2"}, 'clip_range_schedule="linear"'),
        ({"learning_rate_schedule": lambda left: 3e-4 * left}, "factors on learning_rate, not"),
        ({"learning_rate_schedule": "cosin"}, "Did you mean 'cosine'"),
        ({"learning_rate_schedule": lambda done: 0.5 - done}, r"\(0.501\) must be from 0"),
        ({"learning_rate_schedule": lambda done: 1 / done}, r"\(0.0\) raised ZeroDivisionError"),
        ({"learning_rate_schedule": lambda done: None}, "must be a number"),
        ({"learning_rate_schedule": [1, math.nan]}, "Each entry of learning_rate_schedule"),
        ({"learning_rate_schedule": [1]}, "needs from 2 to 10,001 factors"),
        ({"learning_rate_schedule": True}, "must be constant, linear, cosine"),
        ({"entropy_coef": 0, "entropy_coef_schedule": "linear"}, "entropy_coef, which is 0"),
    ],
)
def test_a_schedule_that_cannot_be_meant_is_refused(settings, complaint, tmp_path):
    with pytest.raises((TypeError, ValueError), match=complaint):
        keelrl.train("ppo", "CartPole-v1", out=tmp_path / "run", **settings)
    assert not (tmp_path / "run").exists()
