import json
import subprocess
import sys
import time
from contextlib import nullcontext
from pathlib import Path

import pytest
from processes import environment, output_of
from training.runs import metrics

import keelrl
from keelrl._processes import Failure
from keelrl.algorithms import ALGORITHMS
from keelrl.errors import DivergedError, WorkerError
from keelrl.experiments import _sweep, resume_sweep, sweep
from keelrl.experiments._job_process import perform
from keelrl.experiments._space import read_space
from keelrl.training._plan import make_plan

pytest.importorskip("optuna")

TROUBLE = Path(__file__).with_name("trouble.py")
AIMING = [f"{TROUBLE}:Aims", f"{TROUBLE}:Target"]
TINY = {"steps": 50, "num_envs": 2, "rollout_steps": 5, "hidden": [4], "eval_episodes": 1}
AIM = {"aim": {"low": -1, "high": 1}}


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


class Here:
    """In place of the processes, which are slow to start."""

    def run(self, job, answer=None):
        return perform(job, answer)

    def stop(self):
        pass

    def close(self, *, at_once):
        pass


@pytest.fixture
def here(monkeypatch):
    pool = Here()
    monkeypatch.setattr(_sweep, "started_processes", lambda *_: nullcontext(pool))
    monkeypatch.setattr("keelrl.envs.pack", lambda arguments: arguments)
    monkeypatch.setattr("keelrl.envs.unpack", lambda arguments: arguments)
    return pool


def plan_of(name):
    settings = {"dataset": "data"} if name in ("bc", "iql", "td3bc", "cql") else {}
    return make_plan(name, None, settings, own_network=False)


def test_the_winner_is_the_best_trial_and_divergence_and_lagging_are_results():
    space = AIM | {"fault": ["none", "none", "none", "nan"]}
    result = sweep(*AIMING, space=space, trials=16, fresh_seeds=2, out="all", **TINY)
    assert [trial.number for trial in result.trials] == list(range(16))
    assert {trial.outcome for trial in result.trials} == {"finished", "pruned", "diverged"}
    for trial in result.trials:
        diverges = trial.settings["fault"] == "nan"
        assert (trial.outcome == "diverged") == diverges
        expected = None if diverges else pytest.approx(-abs(trial.settings["aim"] - 0.5), abs=1e-6)
        assert trial.score == expected
        if trial.outcome == "pruned":
            assert metrics(result.path / f"trial-{trial.number}")[-1]["steps"] < 50
    assert result.best.score == max(trial.score for trial in result.trials if trial.score)
    assert result.fresh_scores == {1: result.best.score, 2: result.best.score}
    assert keelrl.train(*AIMING, config="all/best.toml").eval_return == result.best.score


@pytest.mark.parametrize("name", ALGORITHMS)
def test_every_algorithm_has_a_default_space_without_what_the_user_fixes(name):
    whole = read_space(None, plan_of(name), set())
    assert len(whole) > 1
    assert read_space(None, plan_of(name), {"learning_rate"}).keys() == whole.keys() - {
        "learning_rate"
    }


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("lr = [1e-3]", "Did you mean 'learning_rate'"),
        ("tau = [0.1]", "tau is a setting of"),
        ("gamma = {low = 0.9, high = 1.5}", "gamma must be at most 1"),
        ("gamma = [0.9, 2]", "gamma must be at most 1"),
        ("gamma = {low = 0.99, high = 0.9}", "Make low less than high"),
        ("gamma = {low = 0, high = 0.9, log = true}", "low must be above 0"),
        ("gamma = {min = 0.9, high = 1}", "Unknown key of a range 'min'"),
        ("gamma = {low = 0.9}", "needs low and high"),
        ("gamma = {low = 0.1, high = 0.9, log = 'yes'}", "true or false"),
        ("gamma = {low = 0.1, high = 0.9, step = 2}", "step of gamma must be at most"),
        ("epochs = {low = 1.5, high = 4}", "whole number"),
        ("gamma = 0.9", "a list of choices"),
        ("gamma = []", "a list of choices"),
        ("hidden = [64, 128]", "a list of lists"),
        ("activation = {low = 0, high = 1}", "takes no range"),
        ("seed = [0, 1]", "the same in all trials"),
        ("clip_range = [0.1]", "both in the space and set"),
        ("", "names no setting"),
        ("gamma = {low: 0.9}", "not valid TOML"),
    ],
)
def test_a_wrong_space_is_refused_by_name(text, message):
    Path("space.toml").write_text(text, encoding="utf-8")
    with pytest.raises((ValueError, TypeError), match=message):
        read_space("space.toml", plan_of("ppo"), {"clip_range"})


def test_a_wrong_space_is_refused_before_anything_is_written():
    with pytest.raises(ValueError, match="Did you mean 'gamma'"):
        sweep("ppo", "CartPole-v1", space={"gama": [0.9]}, out="all")
    assert not Path("all").exists()


def test_quick_failures_do_not_end_a_sweep_whose_first_trial_is_still_going(here):
    def run(job, answer):
        if b"trial-0" not in job.arguments:
            return Failure("on cue", "", ValueError)
        deadline = time.monotonic() + 5
        while Path("all/study.log").read_bytes().count(b"on cue") < 3:
            assert time.monotonic() < deadline
            time.sleep(0.01)
        return {"outcome": "finished", "score": 1.0, "error": None}

    here.run = run
    result = sweep(*AIMING, space=AIM, trials=4, jobs=2, fresh_seeds=0, out="all", **TINY)
    assert [trial.outcome for trial in result.trials] == ["finished", *["failed"] * 3]


def test_a_space_may_have_what_init_from_would_set_and_a_resume_keeps_the_task(here):
    start = keelrl.train(*AIMING, **TINY)
    options = {"trials": 1, "fresh_seeds": 0, "out": "all", "init_from": start, **TINY}
    result = sweep(*AIMING, space={"critic_warmup": [10]}, **options)
    assert "critic_warmup = 10\n" in (result.path / "trial-0/config.toml").read_text("utf-8")
    with pytest.raises(ValueError, match="with other wrappers"):
        resume_sweep(result.path, {"wrappers": ["ClipAction"]}, jobs=1, progress=False)


def test_a_sweep_does_not_move_in_with_an_unsaved_run(here):
    with pytest.raises(KeyError):
        keelrl.train(*AIMING, out="all", fault="raise", **TINY)
    with pytest.raises(FileExistsError, match="not an empty folder"):
        sweep(*AIMING, space=AIM, trials=1, fresh_seeds=0, out="all", **TINY)


@pytest.mark.slow
def test_a_sweep_without_any_score_says_why_and_a_broken_start_frees_its_folder():
    with pytest.raises(WorkerError, match="Every trial raised KeyError"):
        sweep(*AIMING, space=AIM, trials=50, out="all", fault="raise", **TINY)
    with pytest.raises(DivergedError, match="Every trial diverged"):
        sweep(*AIMING, space=AIM, trials=2, out="all", fault="nan", **TINY)
    with pytest.raises(FileExistsError, match="another fault"):
        sweep(*AIMING, space=AIM, trials=2, out="all", **TINY)


@pytest.mark.slow
def test_a_killed_sweep_goes_on_as_it_would_have():
    Path("space.toml").write_text(
        "aim = {low = -1, high = 1}\nhidden = [[4], [3, 3]]\n", encoding="utf-8-sig"
    )
    flags = ["--steps", "50", "--num-envs", "2", "--rollout-steps", "5", "--eval-episodes", "1"]
    words = ["-m", "keelrl", "sweep", *AIMING, "--space", "space.toml", *flags, "--json"]
    whole = json.loads(output_of(*words, "--trials", 12, "--out", "whole"))

    Path("slow-0").touch()
    command = [sys.executable, *words, "--trials", "10", "--out", "cut"]
    with subprocess.Popen(command, env=environment()) as process:
        while not Path("cut/trial-2/best.safetensors").exists():
            assert process.poll() is None
            time.sleep(0.02)
        process.kill()
    with Path("cut/study.log").open("ab") as journal:
        journal.write(b'{"op_code": 5, "wor')
    Path("slow-0").unlink()
    assert len(json.loads(output_of("-m", "keelrl", "resume", "cut", "--json"))["trials"]) == 10
    longer = json.loads(output_of(*words, "--trials", 12, "--out", "cut"))
    assert longer["trials"] == whole["trials"]
    assert Path("cut/best.toml").read_bytes() == Path("whole/best.toml").read_bytes()


@pytest.mark.slow
def test_parallel_trials_of_the_default_space_give_a_config_file():
    result = sweep("dqn", "CartPole-v1", trials=3, jobs=2, fresh_seeds=1, steps=2000)
    assert len({json.dumps(trial.settings) for trial in result.trials}) == 3
    assert keelrl.train("dqn", "CartPole-v1", config=result.config).eval_return == result.best.score
