"""Several learners in real processes, which meet on the loopback interface."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from learners.launching import LOCAL, free_port, torchrun
from processes import environment, python

import keelrl
from keelrl.training._config_file import read_toml

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not torch.distributed.is_available(), reason="needs torch.distributed"),
]

SCENARIOS = Path(__file__).with_name("scenarios.py")


def findings(folder, count, *names):
    folder.mkdir(exist_ok=True)
    arguments = SCENARIOS, folder, *names
    done = torchrun(count, *arguments) if count > 1 else python(*arguments, **LOCAL)
    assert done.returncode == 0, done.stderr
    texts = ((folder / f"rank-{n}.json").read_text(encoding="utf-8") for n in range(count))
    return list(map(json.loads, texts))


def test_three_learners_add_up_alike_in_shared_memory_and_on_gloo(tmp_path):
    can_share = sys.platform == "linux" and hasattr(os, "memfd_create")
    names = "sums", "sums_between_machines", *["out_of_step"] * can_share
    everyones = findings(tmp_path, 3, *names)
    for rank, found in enumerate(everyones):
        right = dict.fromkeys(("torch.float32", "torch.int64", "torch.float64"), True)
        right |= {"all": [0, 1, 2], "first": [] if rank else [0, 1, 2]}
        assert found["sums"] == right | {"shares memory": can_share}
        assert found["sums_between_machines"] == right | {"shares memory": False}
    if can_share:
        first, *others = (found["out_of_step"] for found in everyones)
        assert "4 numbers of torch.float32 while learner 1 adds up 5 numbers" in first
        assert all("another learner has died or failed" in text for text in others)


def test_each_learner_reports_the_episodes_of_all(tmp_path):
    assert findings(tmp_path, 2, "episodes") == [{"episodes": [8 / 3, 8 / 3]}] * 2


def test_two_learners_on_halves_of_a_batch_take_the_step_of_one_on_the_whole(tmp_path):
    names = "offline", "parts_of_a_rollout"
    (alone,) = findings(tmp_path / "one", 1, *names)
    first, second = findings(tmp_path / "two", 2, *names)
    for name in ("iql", "bc", "plain"):
        ours = first["offline"][name]
        assert ours == second["offline"][name]
        assert ours["weights"] == pytest.approx(alone["offline"][name]["weights"], abs=2e-6)
        assert ours["captured"] == alone["offline"][name]["captured"]
    assert first["parts_of_a_rollout"] == second["parts_of_a_rollout"]
    for backend, ours in first["parts_of_a_rollout"].items():
        whole = alone["parts_of_a_rollout"][backend]
        assert ours["weights"] == pytest.approx(whole["weights"], abs=2e-5)
        assert ours["metrics"] == pytest.approx(whole["metrics"], rel=1e-3, abs=1e-5)
    assert ["weights differ" in text for text in first["offline"]["warnings"]] == [True]
    assert alone["offline"]["warnings"] == second["offline"]["warnings"] == []


def test_a_run_of_two_resumes_exactly_and_goes_on_with_three_or_one(tmp_path):
    first, second = findings(tmp_path, 2, "online", "agents", "stopping")
    assert first == second
    assert first["stopping"]["updates"] == 5  # at a mean KL of 5, which is past 1.5 * 3
    for name, runs in first["online"].items():
        assert runs["resumed"] == runs["whole"]
        updates = 4 * 2 * 2 if name == "ppo" else (192 - 12) // 6
        assert (runs["whole"]["steps"], runs["whole"]["updates"]) == (192, updates)
        assert read_toml(tmp_path / name / "config.toml")["num_envs"] == 6
    lines = (tmp_path / "sac" / "metrics.jsonl").read_text(encoding="utf-8").splitlines()
    assert [json.loads(line)["steps"] for line in lines] == [96, 192]
    assert all(run["updates"] for run in first["agents"].values())

    three = [each["shared_anew"] for each in findings(tmp_path, 3, "shared_anew")]
    assert three[0] == three[1] == three[2]
    assert [(three[0][name]["envs"], three[0][name]["rows"]) for name in first["online"]] == [
        (2, None),
        (2, 64),
        (2, 64),
    ]
    (alone,) = findings(tmp_path, 1, "shared_anew")
    sac = alone["shared_anew"]["on device"]
    assert (sac["start"], sac["envs"], sac["rows"]) == (198, 6, 198)


def test_each_has_its_own_environments_and_what_does_not_fit_is_refused(tmp_path):
    first, second = findings(tmp_path, 2, "own_environments", "refusals")
    ours, theirs = first["own_environments"], second["own_environments"]
    assert (ours["coins"] != theirs["coins"], ours["noise"] != theirs["noise"]) == (True, True)
    assert (ours["steps"], ours["episodes"], ours["weights"]) == (48, 16, theirs["weights"])

    for refusals in (first["refusals"], second["refusals"]):
        assert "num_envs is 7, which counts over all learners" in refusals["uneven"]
        assert "seed is 0 in process 0 and 1 in process 1" in refusals["seeds"]
        assert "each trains its own" in refusals["apart"]
    assert read_toml(tmp_path / "apart-1" / "config.toml")["seed"] == 1
    assert first["refusals"]["taken"].startswith("FileExistsError")
    assert "another learner has died or failed" in second["refusals"]["taken"]


@pytest.mark.parametrize("on_each_machine", [1, 2])
def test_a_learner_that_dies_ends_the_other_with_a_message_and_the_run_resumes(
    tmp_path, on_each_machine
):
    """Without torchrun, whose own signal would otherwise be what ends the other."""
    group = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "WORLD_SIZE": 2, **LOCAL}
    group["LOCAL_WORLD_SIZE"] = on_each_machine
    command = [sys.executable, str(SCENARIOS), str(tmp_path), "one_dies"]
    dying = subprocess.Popen(command, env=environment(RANK=1, **group))
    try:
        survivor = python(*command[1:], RANK=0, **group)
    finally:
        dying.kill()
    assert (survivor.returncode, dying.wait()) == (1, 9)
    assert "Learner 0 of 2 stops, because another learner has died" in survivor.stderr
    with keelrl.Trainer.resume(tmp_path / "run") as trainer:
        assert trainer.run.steps == 96
        assert next(iter(trainer)).steps == 144


def test_the_command_learns_under_torchrun_and_one_learner_reports(tmp_path):
    done = torchrun(2, "-m", "keelrl", "train", "ppo", "CartPole-v1", "--out", tmp_path, "--json")
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["steps"] == 98_304
    assert keelrl.evaluate(tmp_path, episodes=16).mean_return > 475
