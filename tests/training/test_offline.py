"""`keelrl train --dataset`: bc and iql, and a head start for the algorithms that replay."""

import json
import shutil
import warnings

import gymnasium as gym
import numpy as np
import pytest
from datasets.files import contents as transitions
from datasets.files import edit_metadata, without, write_flat
from toys import Counter, Guess
from training.runs import checkpoints, contents, metrics, weights

import keelrl
from keelrl import _storage
from keelrl.algorithms import IQL, PPO, IQLConfig
from keelrl.cli import main
from keelrl.datasets import DatasetError, load_dataset
from keelrl.nn import ActorCritic
from keelrl.replay import Prioritized, ReplayBuffer
from keelrl.training import offline_loop, record

TINY = {"hidden": [4], "batch_size": 8, "log_every": 1, "eval_episodes": 1}
# Pendulum's shapes: episodes of 200 rows, whose speed counts them in 64ths.
ROWS = np.arange(400)
SWINGS = {
    "observations": np.stack([np.cos(ROWS), np.sin(ROWS), ROWS / 64], 1),
    "actions": 2 * np.sin(ROWS * 0.3),
    "rewards": -(ROWS % 5.0),
    "terminals": np.zeros(400),
    "timeouts": ROWS % 200 == 199,
}


@pytest.fixture
def swings(tmp_path):
    return write_flat(tmp_path / "mes données.npz", SWINGS)


@pytest.fixture
def counts(tmp_path):
    """A recording of Counter, with reference scores that put its return of 3 at 25."""
    policy = ActorCritic(Counter.observation_space, Counter.action_space, seed=0)
    record(policy, tmp_path / "counts", Counter, episodes=4, sample=True)
    edit_metadata(tmp_path / "counts" / "data", ref_min_score=1, ref_max_score=9)
    return tmp_path / "counts"


def saved_buffer(run, tmp_path):
    _storage.save(tmp_path / "buffer", _storage.load(checkpoints(run.path)[-1])["buffer"])
    return ReplayBuffer.load(tmp_path / "buffer")


def test_iql_beats_the_poor_play_that_bc_copies(tmp_path):
    """A coin is shown, and guessing it pays 1. The recorded guesses favour the wrong side."""
    rng = np.random.default_rng(0)
    coins, is_right = rng.integers(2, size=400), rng.random(400) < 0.3
    arrays = {"observations": coins, "actions": coins == is_right, "rewards": is_right}
    path = write_flat(
        tmp_path / "a.npz", arrays | {"terminals": np.ones(400), "timeouts": coins < 0}
    )

    def score(algorithm, **settings):
        env = Guess(gym.spaces.Discrete(2), int)
        settings |= {"dataset": path, "steps": 150, "hidden": [], "learning_rate": 0.05}
        return keelrl.train(algorithm, env, out=tmp_path / algorithm, **settings).mean_return

    assert (score("bc"), score("iql", tau=0.1)) == (0, 1)


@pytest.mark.parametrize("algorithm", ["bc", "iql"])
def test_a_resumed_run_ends_as_an_uninterrupted_one(algorithm, swings, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    settings = {**TINY, "dataset": swings.name, "steps": 12, "checkpoint_every": 7, "eval_every": 9}
    whole = keelrl.train(algorithm, "Pendulum-v1", out=tmp_path / "whole", **settings)
    cut = shutil.copytree(whole.path, tmp_path / "cut")
    checkpoints(cut)[-1].unlink()
    monkeypatch.chdir(cut)
    resumed = keelrl.resume(cut)
    assert (weights(cut), metrics(cut)) == (weights(whole.path), metrics(whole.path))
    assert [line["steps"] for line in metrics(cut) if "eval_return" in line] == [9, 12]
    assert (resumed.steps, resumed.updates, resumed.episodes) == (12, 12, 0)
    assert resumed.mean_return == keelrl.resume(cut).mean_return == metrics(cut)[-1]["eval_return"]
    normalizer = resumed.policy.obs_normalizers["0"]
    assert (normalizer.count, normalizer.mean[2]) == (398, pytest.approx(199 / 64))


def test_resume_takes_a_moved_dataset_and_no_other(swings, tmp_path):
    path = keelrl.train(
        "bc", "Pendulum-v1", dataset=swings, steps=2, out=tmp_path / "a", **TINY
    ).path
    moved, before = swings.rename(tmp_path / "moved.npz"), contents(path)
    with pytest.raises(FileNotFoundError, match=r"no longer at .* --dataset"):
        keelrl.resume(path, steps=3)
    other = write_flat(tmp_path / "other.npz", SWINGS | {"rewards": ROWS})
    with pytest.raises(DatasetError, match="not the dataset that the run began with"):
        keelrl.resume(path, steps=3, dataset=other)
    with pytest.raises(ValueError, match=r"workers is a setting of .* not bc"):
        keelrl.resume(path, steps=3, workers=2)
    assert contents(path) == before
    assert main(["resume", str(path), "--steps", "3", "--dataset", str(moved)]) == 0
    assert keelrl.resume(path, steps=4).steps == 4


@pytest.mark.filterwarnings("ignore:.*episodes reach 201")
def test_resume_knows_a_dataset_by_its_content(swings, tmp_path):
    settings = {**TINY, "steps": 1, "capture": "never", "clip_reward": True}
    path = keelrl.train("bc", "Pendulum-v1", dataset=swings, out=tmp_path / "a", **settings).path
    with_the_same_totals = {
        "actions": {"actions": SWINGS["actions"] * (ROWS != 7)},
        "rewards": {"rewards": SWINGS["rewards"][::-1]},
        "observations and next observations": {"observations": -SWINGS["observations"]},
        "episode lengths": {"timeouts": np.isin(ROWS, (198, 399))},
    }
    for names, change in with_the_same_totals.items():
        with pytest.raises(DatasetError, match=f"began with: its (.* and )?{names}.* differ"):
            keelrl.resume(path, steps=2, dataset=write_flat(tmp_path / "b.npz", SWINGS | change))
    resaved = {name: np.float32(values) for name, values in SWINGS.items()}
    assert keelrl.resume(path, steps=2, dataset=write_flat(tmp_path / "c.h5", resaved)).steps == 2


def test_the_command_reports_the_dataset_and_the_normalized_score(counts, tmp_path, capfd):
    env = tmp_path / "env.py"
    env.write_text("from toys import Counter", encoding="utf-8")
    command = ["train", "iql", f"{env}:Counter", "--dataset", str(counts), "--steps", "2"]
    assert main([*command, "--out", str(tmp_path / "a")]) == 0
    shown = capfd.readouterr().out
    for words in ("12 transitions in 4 episodes", "Final score: 3.0", "Normalized score: 25.0"):
        assert words in shown
    assert metrics(tmp_path / "a")[-1]["normalized_score"] == 25
    assert main(["resume", str(tmp_path / "a"), "--json"]) == 0
    said = json.loads(capfd.readouterr().out)
    assert [said[name] for name in ("steps", "mean_return", "normalized_score")] == [2, 3, 25]


def test_a_dataset_of_another_task_with_the_same_specs_gives_a_warning(tmp_path):
    with keelrl.make_env("CartPole-v1", backend="gymnasium") as env:
        policy = ActorCritic(env.obs_spec, env.action_spec, hidden=[], seed=0)
    record(policy, path := tmp_path / "pole", "CartPole-v1", episodes=1)

    def warned(env_id):
        edit_metadata(path / "data", env_spec=json.dumps({"id": env_id}))
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            keelrl.train("bc", "CartPole-v1", dataset=path, steps=1, out=tmp_path / env_id, **TINY)
        return f"recorded in '{env_id}'" in " ".join(str(each.message) for each in caught)

    assert (warned("CartPole-v0"), warned("Tightrope-v1")) == (False, True)


def test_a_flag_about_collecting_is_refused_by_name(capsys):
    assert main(["train", "bc", "Pendulum-v1", "--num-envs", "4"]) == 2
    online = "pg, a2c, ppo, mappo, dqn, pqn, sac, td3, tqc, crossq"
    assert f"num_envs is a setting of {online}, not bc" in capsys.readouterr().err


def test_an_offline_run_stops_at_a_good_enough_evaluation(counts, tmp_path):
    settings = {**TINY, "dataset": counts, "steps": 50, "eval_every": 4, "stop_at_return": 3}
    assert keelrl.train("bc", Counter, out=tmp_path / "a", **settings).steps == 4


def test_the_environments_time_limit_stands_in_for_timeouts(tmp_path):
    path = write_flat(tmp_path / "a.npz", without(SWINGS, "timeouts"))
    for name, limit, count in (("a", None, 398), ("b", 100, 396)):
        settings = {**TINY, "dataset": path, "steps": 1, "max_episode_steps": limit}
        run = keelrl.train("bc", "Pendulum-v1", out=tmp_path / name, **settings)
        assert run.policy.obs_normalizers["0"].count == count


@pytest.mark.parametrize(
    ("algorithm", "env", "settings", "words"),
    [
        ("iql", "Pendulum-v1", {"dataset": None}, "Give one with --dataset"),
        ("ppo", "Pendulum-v1", {}, "cannot use a dataset"),
        ("iql", "Pendulum-v1", {"ray": "local"}, "ray is a setting of"),
        ("bc", "Pendulum-v1", {"gamma": 0.5}, "gamma is a setting of"),
        ("sac", "Pendulum-v1", {"dataset": None, "max_episode_steps": 5}, "none is given"),
        ("bc", "CartPole-v1", {}, r"Each row of observations has shape \(3,\)"),
        ("dqn", "CartPole-v1", {}, r"Each row of observations has shape \(3,\)"),
    ],
)
def test_a_wrong_call_writes_nothing(algorithm, env, settings, words, swings, tmp_path):
    with pytest.raises(ValueError, match=words):
        keelrl.train(algorithm, env, out=tmp_path / "a", **{"dataset": swings} | settings)
    assert not (tmp_path / "a").exists()


@pytest.mark.parametrize("algorithm", ["sac", "td3"])
def test_a_dataset_fills_the_buffer_once(algorithm, swings, tmp_path):
    settings = {**TINY, "num_envs": 3, "warmup_steps": 0, "buffer_size": 100, "prioritized": True}
    with pytest.warns(RuntimeWarning, match="takes 405 rows, and buffer_size is 100"):
        keelrl.train(
            algorithm, "Pendulum-v1", dataset=swings, steps=3, out=tmp_path / "a", **settings
        )
    swings.unlink()  # the checkpoint has all of it
    with pytest.warns(RuntimeWarning, match="the dataset is not read"):
        run = keelrl.resume(tmp_path / "a", steps=6, dataset=tmp_path / "another.npz")
    assert "another.npz" not in (run.path / "config.toml").read_text(encoding="utf-8")
    held = transitions(saved_buffer(keelrl.resume(run.path), tmp_path))
    assert len(held.reward) == 398 + 6
    recorded = held.next_obs[:, 2] == held.obs[:, 2] + 1 / 64
    assert (64 * held.obs[recorded, 2]).tolist() == ROWS[~SWINGS["timeouts"]].tolist()


def test_dqn_clips_a_datasets_rewards_like_its_own(tmp_path):
    arrays = {"observations": [5.0, 6, 7], "actions": [0, 1, 0], "rewards": [-4, 0, 9]}
    path = write_flat(tmp_path / "a.npz", arrays | {"terminals": [0, 0, 1], "timeouts": [0] * 3})
    settings = {**TINY, "num_envs": 1, "steps": 1, "warmup_steps": 0, "buffer_size": 50}
    run = keelrl.train(
        "dqn", Counter, dataset=path, clip_reward=True, out=tmp_path / "a", **settings
    )
    held = transitions(saved_buffer(run, tmp_path))
    assert (held.obs.ravel().tolist(), held.reward.tolist()) == ([5, 6, 7, 0], [-1, 0, 1, 1])


def test_your_own_loop_updates_priorities_and_checks_the_discount(swings):
    data = load_dataset(swings, gamma=0.5, sampler=Prioritized(), seed=0)
    iql = IQL(data.obs_spec, data.action_spec, IQLConfig(hidden=[4], gamma=0.5))
    assert (data.sample(100).weight == 1).all()
    assert [progress.steps for progress in offline_loop(iql, data, steps=3)] == [1, 2, 3]
    assert data.sample(100).weight.min() < 1
    with pytest.raises(ValueError, match=r"Give load_dataset gamma=0\.5"):
        next(offline_loop(iql, load_dataset(swings), steps=4))
    with pytest.raises(ValueError, match="Give the policy's specs"):
        next(offline_loop(IQL(data.obs_spec, gym.spaces.Discrete(2)), data, steps=1))
    with pytest.raises(TypeError, match="PPO cannot learn from a dataset"):
        next(offline_loop(PPO(data.obs_spec, data.action_spec), data, steps=1))
    with pytest.raises(TypeError, match="must come from load_dataset"):
        next(offline_loop(iql, swings, steps=4))
