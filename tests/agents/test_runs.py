"""Runs of several agents: groups, metrics, evaluation, recording, video and the command line."""

import json
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from games import Lifetimes, Nim, Shapes, Turns
from processes import ROOT
from toys import Counter
from training.runs import metrics

import keelrl
from keelrl.algorithms import ALGORITHMS
from keelrl.cli import main
from keelrl.datasets import load_dataset
from keelrl.errors import CheckpointError
from keelrl.specs import Discrete
from keelrl.training._agents.groups import as_entries, groups_of

SMALL = {"num_envs": 2, "rollout_steps": 4, "steps": 16, "hidden": [4], "capture": "never"}
TWO, THREE = (Discrete(2), Discrete(2)), (Discrete(2), Discrete(3))
TAG = {"adversary_0": TWO, "adversary_1": TWO, "agent_0": THREE, "agent_1": THREE, "judge": TWO}


@pytest.mark.parametrize(
    ("entries", "share", "expected"),
    [
        ([], True, {"agents": "adversary_0 adversary_1 judge", "agent": "agent_0 agent_1"}),
        (
            ["red = adversary_*", "agent_1"],
            True,
            {"red": "adversary_0 adversary_1", **{a: a for a in ("agent_1", "agent_0", "judge")}},
        ),
        (
            [["agent_1", "agent_0"]],
            False,
            {"agent": "agent_0 agent_1", **{a: a for a in TAG if not a.startswith("agent")}},
        ),
    ],
)
def test_who_shares_a_policy(entries, share, expected):
    groups = groups_of(TAG, as_entries(entries), share=share)
    assert {name: " ".join(agents) for name, agents in groups.items()} == expected


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (["judge,agent_0"], r"agent_0 and judge cannot share.*action is Discrete\(3\)"),
        (["juge"], "Did you mean 'judge'"),
        (["judge", "j*"], "judge in two groups"),
        ({"judge": ["agent_0"]}, "'judge', which is taken"),
    ],
)
def test_groups_that_cannot_be_are_refused(given, message):
    with pytest.raises(ValueError, match=message):
        groups_of(TAG, as_entries(given), share=True)


@pytest.mark.parametrize(
    ("name", "env", "settings", "message"),
    [
        ("mappo", Counter, {}, "mappo.*for several agents"),
        ("ppo", Counter, {"opponent_pool": 2}, "opponent_pool is for several agents"),
        ("ppo", Shapes, {"episodic_life": True}, "single agent"),
        ("ppo", Shapes, {"frame_stack": 2}, "recurrent"),
        ("ppo", partial(Lifetimes, {"a": (0, 1)}), {"opponent_pool": 1}, "two agents"),
        ("ppo", Shapes, {"masked": True}, "mask"),
    ],
)
def test_what_cannot_work_is_refused_at_the_start(name, env, settings, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        keelrl.train(name, env, out=tmp_path / "a", **settings)
    assert not (tmp_path / "a").exists()


def test_a_run_has_a_policy_and_metrics_for_each_group(tmp_path):
    """`Shapes` raises on an action outside the agent's own space."""
    run = keelrl.train("ppo", Lifetimes, out=tmp_path / "a", **SMALL)
    assert run.policy["a"] is run.policy["b"]
    assert (run.mean_return, list(run.policy)) == (2, ["a", "b"])

    run = keelrl.train("mappo", Shapes, out=tmp_path / "b", eval_every=16, **SMALL)
    line = metrics(run.path)[-1]
    for group in ("small", "large"):
        assert {f"{group}/{x}" for x in ("mean_return", "eval_return", "entropy")} <= line.keys()
    assert line["mean_return"] == (line["small/mean_return"] + line["large/mean_return"]) / 2
    loaded, obs = keelrl.load_policy(run), np.arange(1, 6)
    assert loaded["large"].act(obs).tolist() == run.policy["large"].act(obs).tolist()
    with pytest.raises(TypeError, match=r"Choose one: policy\['small'\]"):
        loaded.act(obs)
    with pytest.raises(KeyError, match="Did you mean 'large'"):
        loaded["larg"]
    with pytest.raises(TypeError, match="central critic"):
        loaded["large"].value(torch.tensor([1]))


def test_each_group_gets_its_own_copy_of_a_network(tmp_path):
    settings = {"network": torch.nn.Linear(1, 3), "share_policies": False, **SMALL}
    policy = keelrl.train("ppo", Turns, out=tmp_path, **settings).policy
    assert not torch.equal(policy["A"].encoder.weight, policy["B"].encoder.weight)


def test_a_run_does_not_resume_with_other_groups(tmp_path):
    keelrl.train("a2c", Lifetimes, out=tmp_path, **SMALL)
    config = tmp_path / "config.toml"
    text = config.read_text("utf-8").replace("share_policies = true", "share_policies = false")
    config.write_text(text, "utf-8")
    with pytest.raises(CheckpointError, match="share_policies"):
        keelrl.resume(tmp_path, env=Lifetimes, steps=99)


def test_the_groups_settings_change_together_or_not_at_all(tmp_path):
    with keelrl.Trainer("a2c", Shapes, out=tmp_path, **SMALL | {"steps": 32}) as trainer:
        turns, team = iter(trainer), trainer.algorithm
        next(turns)
        team.config = replace(team.config, entropy_coef=0.25)
        next(turns)
        team["small"].config = replace(team.config, entropy_coef=0.5)
        with pytest.warns(RuntimeWarning, match="Set trainer.algorithm.config"):
            next(turns)
    assert [each.config.entropy_coef for each in team] == [0.25, 0.25]
    assert "entropy_coef = 0.25" in (tmp_path / "config.toml").read_text("utf-8")


def test_an_opponent_from_another_game_is_refused_at_the_start(tmp_path):
    other = keelrl.train("a2c", Turns, out=tmp_path / "a", **SMALL)
    with pytest.raises(ValueError, match="only policies for A, B"):
        keelrl.train("a2c", Nim, eval_opponent=other, out=tmp_path / "b", **SMALL)
    assert not (tmp_path / "b").exists()
    mixed = keelrl.evaluate({"A": other, "B": other.policy}, Turns, episodes=1)
    assert mixed.agent_returns == {"A": 3, "B": -1}


def test_a_random_player_that_cannot_see_the_mask_says_so():
    game, players = partial(Nim, 99, "info"), {"first": "random", "second": "random"}
    with pytest.warns(RuntimeWarning) as caught:
        keelrl.evaluate(players, game, episodes=1, max_steps=3)
    assert "does not see the action mask" in str(caught[0].message)
    assert keelrl.evaluate(players, keelrl.make_env(game, masked=True), episodes=2).mean_return == 0


def zeros(obs):
    return np.zeros(len(obs), int)


def test_an_evaluation_has_each_agents_return():
    result = keelrl.evaluate(zeros, Turns, episodes=3)
    assert (result.mean_return, result.agent_returns) == (1, {"A": 3, "B": -1})
    assert (result.lengths.tolist(), result.win_rates) == ([3] * 3, {})


def perfect(obs):
    return np.maximum(obs["observation"].argmax(1) % 4 - 1, 0)


def test_against_an_opponent_the_policy_takes_each_seat():
    """From 5 stones the first player wins if it takes 1, and else loses to a perfect second."""
    result = keelrl.evaluate(perfect, Nim, opponent="random", episodes=320)
    assert result.win_rates == {"first": 1, "second": pytest.approx(2 / 3 + 1 / 3 / 3, abs=0.13)}
    result = keelrl.evaluate(perfect, Nim, opponent=perfect, episodes=32)
    assert (result.agent_returns, result.mean_return) == ({"first": 1, "second": -1}, 0)
    mixed = keelrl.evaluate({"first": perfect, "second": "random"}, Nim, episodes=9)
    assert mixed.agent_returns == {"first": 1, "second": -1}


@pytest.mark.parametrize(
    ("policy", "env", "opponent", "message"),
    [
        (zeros, Counter, "random", "opponent needs a PettingZoo"),
        ({"A": zeros}, Turns, None, "agent 'B', but there are only policies for A"),
        (keelrl.nn.QPolicy(Discrete(2), Discrete(2)), Turns, None, "A: The policy's obs"),
    ],
)
def test_players_that_do_not_fit_the_game_are_refused(policy, env, opponent, message):
    with pytest.raises(ValueError, match=message):
        keelrl.evaluate(policy, env, opponent=opponent)


def test_a_recording_holds_each_agents_own_episodes(tmp_path):
    pytest.importorskip("h5py")
    keelrl.training.record(zeros, tmp_path / "turns-v0", Turns, episodes=1)
    batch = load_dataset(tmp_path / "turns-v0").sample(99)
    columns = batch.obs[:, 0], batch.reward, batch.next_obs[:, 0], batch.terminated
    rows = set(zip(*(column.tolist() for column in columns), strict=True))
    assert rows == {(10, 2, 11, False), (11, 1, 12, True), (20, -1, 21, True)}


def test_each_group_is_recorded_and_cloned_apart(tmp_path):
    pytest.importorskip("h5py")
    teachers = {"small": lambda obs: obs.argmax(1), "large": lambda obs: obs - 1}
    assert keelrl.training.record(teachers, tmp_path / "d", Shapes, episodes=32).mean_return == 1
    assert load_dataset(tmp_path / "d" / "large").action_spec == Discrete(5)
    settings = {"steps": 30, "hidden": [], "learning_rate": 0.1, "capture": "never"}
    run = keelrl.train("bc", Shapes, dataset=tmp_path / "d", out=tmp_path / "a", **settings)
    assert (run.steps, run.mean_return) == (30, 1)
    assert keelrl.resume(run, env=Shapes, steps=32).steps == 32


def test_the_commands_play_film_and_export_a_game(tmp_path, capsys):
    pillow = pytest.importorskip("PIL.Image")
    run, game = str(tmp_path / "run"), f"{ROOT / 'tests' / 'games.py'}:Nim"
    flags = "--steps 32 --num-envs 2 --rollout-steps 4 --capture never --no-share-policies"
    assert main(["train", "ppo", game, "--out", run, *flags.split()]) == 0
    capsys.readouterr()
    video = tmp_path / "game.gif"
    assert main(["eval", run, "--opponent", run, "--video", str(video), "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert sum(result["win_rates"].values()) == 1
    with pillow.open(video) as film:
        film.seek(film.n_frames - 1)
        assert not np.asarray(film.convert("RGB")).any()  # no stone is left

    file = str(tmp_path / "policy.pt")
    assert main(["export", run, file]) == 2
    assert "--agent NAME" in capsys.readouterr().err
    assert main(["export", run, file, "--agent", "second"]) == 0


class Pushes(Shapes):
    """As `Shapes`, but each agent is paid for a continuous action above 0."""

    def action_space(self, agent):
        return keelrl.specs.Box(-1, 1, (1,)).to_gymnasium()

    def step(self, actions):
        assert all(self.action_space(agent).contains(x) for agent, x in actions.items())
        rewards, self.agents = {agent: float(x[0] > 0) for agent, x in actions.items()}, []
        flags = dict.fromkeys(rewards, True), dict.fromkeys(rewards, False)
        return self._observations(), rewards, *flags, {}


@pytest.mark.slow
@pytest.mark.parametrize("name", ["pg", "a2c", "ppo", "mappo", "pqn", "dqn"])
def test_each_algorithm_learns_agents_of_different_shapes(name, tmp_path):
    settings = {"steps": 4096, "hidden": [32], "learning_rate": 3e-3}
    settings |= {} if name == "dqn" else {"rollout_steps": 4}
    run = keelrl.train(name, Shapes, out=tmp_path, **settings)
    assert run.captured
    assert keelrl.evaluate(run, Shapes).agent_returns == {"small": 1, "large": 1}


@pytest.mark.slow
@pytest.mark.parametrize("name", ["sac", "td3", "tqc", "crossq"])
def test_the_continuous_algorithms_train_each_group(name, tmp_path):
    settings = {"steps": 64, "warmup_steps": 16, "hidden": [8], "batch_size": 8}
    with keelrl.Trainer(name, Pushes, out=tmp_path, **settings) as trainer:
        list(trainer)
    assert [type(each) for each in trainer.algorithm] == [ALGORITHMS[name]] * 2
    assert trainer.algorithm["small"].updates == trainer.algorithm["large"].updates == 48


@pytest.mark.slow
@pytest.mark.parametrize(("name", "mask"), [("ppo", "info"), ("dqn", "observation")])
def test_self_play_finds_the_winning_strategy_of_nim(name, mask, tmp_path):
    game = partial(Nim, 10, mask)
    settings = {"steps": 20_000, "hidden": [32], "learning_rate": 3e-3, "masked": True}
    settings |= {"opponent_pool": 4, "opponent_every": 2000, "eval_opponent": "random"}
    settings |= {"rollout_steps": 16, "entropy_coef": 0.05} if name == "ppo" else {}
    run = keelrl.train(name, game, out=tmp_path, eval_every=20_000, **settings)
    assert keelrl.evaluate(run, game, opponent="random").win_rates["first"] == 1
    assert metrics(tmp_path)[-1]["agents/win_rate"] >= 0.7
