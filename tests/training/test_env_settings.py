"""A run remembers its environment's arguments and wrappers. Each return here is worked out."""

import json
from dataclasses import dataclass

import gymnasium as gym
import numpy as np
import pytest
from toys import Counter
from training.runs import SMALL, metrics

import keelrl
from keelrl.algorithms import PPO, PPOConfig
from keelrl.cli import main
from keelrl.training._config_file import StoredRun

TINY = SMALL | {"steps": 100, "epochs": 1, "capture": "never"}
FILE = """
import gymnasium as gym
from toys import Counter

class Other(Counter):
    pass

class Scaled(gym.RewardWrapper):
    def __init__(self, env, by=2):
        super().__init__(env)
        self.by = by

    def reward(self, reward):
        return reward * self.by
"""


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.py").write_text(FILE, encoding="utf-8")


def score(*arguments, **options):
    return keelrl.evaluate(*arguments, episodes=1, **options).mean_return


@pytest.fixture
def run():
    options = {"env_kwargs": {"length": 5}, "wrappers": ["mine.py:Scaled(by=10)"]}
    return keelrl.train("ppo", "mine.py:Counter", out="run", **options, **TINY)


def test_eval_and_resume_rebuild_the_environment_from_any_folder(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path.parent)
    assert run.mean_return == score(tmp_path / "run") == 50
    assert keelrl.resume(tmp_path / "run", steps=700).mean_return == 50


def test_another_environment_gets_the_wrappers_only_if_it_is_named(run, tmp_path):
    assert score(run, "mine.py:Other") == 3 * 10
    assert score(run, Counter) == 3
    assert score(run, env_kwargs={"length": 7}) == 70
    assert score(run, wrappers=[]) == 5
    (tmp_path / "moved").mkdir()
    (tmp_path / "moved/mine.py").write_text(FILE, encoding="utf-8")
    assert score(run, "moved/mine.py:Counter") == 50


def test_flags_and_a_config_file_say_the_same(tmp_path, capsys):
    (tmp_path / "c.toml").write_text(
        'wrappers = ["mine.py:Scaled", "mine.py:Scaled(by=3)"]\n[env_kwargs]\nlength = 4\n',
        encoding="utf-8",
    )
    common = ["train", "ppo", "mine.py:Counter", "--steps", "1", "--capture", "never", "--json"]
    flags = ["--env-kwargs", "length=4", "--wrapper", "mine.py:Scaled"]
    for options in ["--config", "c.toml"], [*flags, "--wrapper", "mine.py:Scaled(by=3)"]:
        assert main([*common, "--epochs", "1", *options]) == 0
        assert json.loads(capsys.readouterr().out)["mean_return"] == 4 * 2 * 3
    first, second = (StoredRun.read(path) for path in tmp_path.glob("runs/*/config.toml"))
    assert first.settings == second.settings


def test_arguments_add_to_those_of_a_file_and_of_the_run(tmp_path):
    (tmp_path / "c.toml").write_text("[env_kwargs]\nlength = 4\nending = 'never'", "utf-8")
    own = {"config": "c.toml", "env_kwargs": {"ending": "terminated"}}
    run = keelrl.train("ppo", "mine.py:Counter", info_keys=["count"], **own, **TINY)
    assert run.mean_return == metrics(run.path)[-1]["info/count"] == 4
    keelrl.resume(run, env_kwargs={"length": 2})
    stored = StoredRun.read(run.path / "config.toml").settings["env_kwargs"]
    assert stored == ["length=2", "ending='terminated'"]


def test_wrappers_that_drop_one_of_a_files_warn_and_export_names_them(tmp_path, capsys):
    (tmp_path / "c.toml").write_text('wrappers = ["TimeLimit(2)", "mine.py:Scaled"]', "utf-8")
    with pytest.warns(RuntimeWarning, match=r"so TimeLimit\(2\) is not used"):
        run = keelrl.train(
            "ppo", Counter, config="c.toml", wrappers=["mine.py:Scaled(by=3)"], **TINY
        )
    assert run.mean_return == 3 * 3
    assert main(["export", str(run.path), "policy.pt"]) == 0
    assert "none of the run's wrappers" in capsys.readouterr().out


def test_the_ids_preset_applies_and_a_factory_is_told_that_it_does_not(capsys):
    small = {"steps": 1, "epochs": 1, "num_envs": 1, "capture": "never", "progress": True}
    run = keelrl.train("ppo", "Pendulum-v1", env_kwargs={"g": 3.0}, **small)
    assert StoredRun.read(run.path / "config.toml").settings["gamma"] == 0.97
    assert "preset" not in capsys.readouterr().out
    keelrl.train("ppo", lambda: gym.make("Pendulum-v1", g=3.0), **small)
    assert "The preset for Pendulum-v1 is not used" in capsys.readouterr().out


def test_objects_that_no_file_can_hold_must_be_given_again():
    class Length(int):
        pass

    objects = {
        "env_kwargs": {"length": Length(4)},
        "wrappers": [lambda env: gym.wrappers.TransformReward(env, lambda reward: -reward)],
    }
    run = keelrl.train("ppo", "mine.py:Counter", **objects, **TINY)
    for name in objects:
        others = {key: value for key, value in objects.items() if key != name}
        with pytest.raises(ValueError, match=f"Give it again as {name}="):
            score(run, **others)
        with pytest.raises(ValueError, match=f"Give it again as {name}="):
            keelrl.resume(run, steps=200, **others)
    assert score(run, **objects) == keelrl.resume(run, steps=200, **objects).mean_return == -4


def test_a_policy_carries_its_action_repeat():
    run = keelrl.train("ppo", Counter, env_kwargs={"length": 6}, action_repeat=3, **TINY)
    assert (run.mean_return, run.episodes) == (6, 4 * 12)
    for policy in run.policy, keelrl.load_policy(run):
        assert keelrl.evaluate(policy, lambda: Counter(9), episodes=1).lengths.tolist() == [3]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"eval_env": "mine.py:Other"}, 3 * 2),
        ({"eval_env": "mine.py:Other", "eval_env_kwargs": {"length": 8}}, 8 * 2),
        ({"eval_env_kwargs": {"length": 9}}, 9 * 2),
        ({"eval_env": lambda: Counter(7)}, 7),
    ],
)
def test_evaluations_are_played_in_eval_env_also_after_a_resume(options, expected):
    own = {"env_kwargs": {"length": 5}, "wrappers": ["mine.py:Scaled"], "eval_every": 100}
    run = keelrl.train("ppo", "mine.py:Counter", **own, **options, **TINY)
    again = {name: value for name, value in options.items() if callable(value)}
    if again:
        with pytest.raises(ValueError, match="Give it again as eval_env="):
            keelrl.resume(run, steps=200)
    keelrl.resume(run, steps=200, **again)
    lines = metrics(run.path)
    assert [(line["mean_return"], line["eval_return"]) for line in lines] == [(10, expected)] * 2


def test_a_live_environment_can_be_trained_in_beside_another():
    live, settings = Counter(), TINY | {"num_envs": 1, "eval_every": 100}
    assert keelrl.train("ppo", live, eval_env=Counter(7), **settings).eval_return == 7
    with pytest.raises(ValueError, match="the very environment"):
        keelrl.train("ppo", live, eval_env=live, **settings)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"eval_env": "Pendulum-v1", "eval_every": 100}, "for evaluations cannot be used"),
        ({"eval_env": Counter}, "Set eval_every too"),
        ({"patience": 2}, "Set eval_every too"),
        ({"env_kwargs": {"size": 2}}, "Unknown argument of the environment 'size'"),
    ],
)
def test_a_mistake_is_refused_before_anything_is_written(options, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        keelrl.train("ppo", Counter, out="run", **options, **TINY)
    assert not (tmp_path / "run").exists()


@dataclass(frozen=True, kw_only=True)
class TheirConfig(PPOConfig):
    wrappers: tuple[str, ...] = ("theirs",)
    action_repeat: int = 4
    patience: float = 0.5
    seeds: int = 1


class Theirs(PPO):
    Config = TheirConfig


def test_a_users_config_keeps_its_own_fields_of_these_names(capsys):
    flags = ["--seeds", "7", "--wrappers", "a", "--steps", "1", "--epochs", "1", "--out", "run"]
    assert main(["train", f"{__file__}:Theirs", "mine.py:Counter", *flags]) == 0
    config = StoredRun.read(keelrl.resume("run").path / "config.toml").plan().config
    assert (config.seeds, config.wrappers, config.action_repeat) == (7, ("a",), 4)
    assert keelrl.evaluate("run", episodes=1).lengths.tolist() == [3]


def test_a_flag_replaces_a_wrapper_of_a_config_file_that_has_moved(run, tmp_path):
    (tmp_path / "mine.py").rename("moved.py")
    again = {"config": run.path / "config.toml", "wrappers": ["moved.py:Scaled(by=10)"]}
    assert keelrl.train("ppo", "moved.py:Counter", **again).mean_return == 50


@pytest.mark.parametrize(
    ("options", "episodes"),
    [({}, 2), ({"env_kwargs": {"max_episode_steps": 50}}, 8), ({"action_repeat": 2}, 4)],
)
def test_a_dataset_without_time_limits_is_cut_at_the_runs_own(options, episodes, capsys):
    rows = {"observations": np.zeros((400, 3)), "actions": np.zeros((400, 1))}
    np.savez("data.npz", **rows, rewards=np.ones(400), terminals=np.zeros(400, bool))
    small = {"steps": 1, "eval_episodes": 1, "hidden": [4], "capture": "never", "progress": True}
    keelrl.train("bc", "Pendulum-v1", dataset="data.npz", **options, **small)
    assert f"in {episodes} episodes" in capsys.readouterr().out
