"""Memory, masks, nested actions and several agents each resume to the bit, also together."""

from functools import partial

import pytest
from games import Doors, Nim, Shapes, late_joiner
from tasks import Gripper, Recall
from training.runs import metrics, weights

import keelrl

MEMORY = {"recurrent": "lstm", "recurrent_size": 3, "sequence_length": 2}
ON = {"rollout_steps": 5}
OFF = {"warmup_steps": 12, "batch_size": 4, "burn_in": 1, "buffer_size": 99}
POOL = {"opponent_pool": 2, "opponent_every": 10}


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("name", "env", "settings"),
    [
        ("ppo", "CartPole-v1", MEMORY | ON | {"epochs": 2}),
        ("dqn", Doors, MEMORY | OFF | {"masked": True, "prioritized": True}),
        ("a2c", Gripper, {}),
        ("mappo", partial(Nim, 9, "info"), MEMORY | ON | POOL | {"masked": True, "epochs": 2}),
        ("dqn", Nim, OFF | POOL | {"n_step": 2}),
        slow("sac", partial(Recall, continuous=True), MEMORY | OFF | {"capture": "auto"}),
        slow("pqn", late_joiner, MEMORY | ON | {"share_policies": False, "capture": "auto"}),
        slow("mappo", Nim, MEMORY | ON | POOL | {"workers": 2, "capture": "auto"}),
        slow("ppo", Gripper, MEMORY | ON | {"workers": 2}),
    ],
)
def test_a_stopped_run_ends_as_an_unbroken_one(name, env, settings, tmp_path):
    settings = {"steps": 80, "num_envs": 2, "hidden": [4], "capture": "never", **settings}
    keelrl.train(name, env, out=tmp_path / "whole", log_every=1, **settings)
    with keelrl.Trainer(name, env, out=tmp_path / "parts", log_every=1, **settings) as trainer:
        next(progress for progress in trainer if progress.steps > 25)
    assert trainer.run.steps < 60
    keelrl.resume(tmp_path / "parts", env=env)
    assert weights(tmp_path / "parts") == weights(tmp_path / "whole")
    assert metrics(tmp_path / "parts") == metrics(tmp_path / "whole")


def test_a_game_that_cannot_be_replayed_starts_anew(tmp_path):
    settings = {"num_envs": 2, "rollout_steps": 2, "capture": "never", "exact_resume": False}
    keelrl.train("a2c", Shapes, steps=8, out=tmp_path, **settings)
    assert keelrl.resume(tmp_path, env=Shapes, steps=16).episodes == 16


def test_a_plain_run_does_not_replay_its_actions(tmp_path):
    """Which could move a real machine."""
    keelrl.train("a2c", Recall, steps=8, num_envs=1, capture="never", out=tmp_path)
    assert "exact_resume = false" in (tmp_path / "config.toml").read_text(encoding="utf-8")
