import json
import signal
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import gymnasium as gym
import pytest
from processes import environment, output_of, python
from toys import Counter
from training.runs import SMALL, metrics, weights

import keelrl
from keelrl.algorithms import PPO, PPOConfig
from keelrl.errors import WorkerError
from keelrl.experiments import resume_seeds, train_seeds

TROUBLE = Path(__file__).with_name("trouble.py")
ON_TARGET = [f"{TROUBLE}:Trouble", f"{TROUBLE}:Target"]
FLAGS = ["--num-envs", "2", "--rollout-steps", "5", "--hidden", "4", "--out", "all"]


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def assert_equals_alone(run, algorithm, env, **settings):
    alone = keelrl.train(algorithm, env, **settings)
    assert weights(run) == weights(alone)
    assert metrics(Path(run)) == metrics(alone.path)
    config = Path(run, "config.toml")
    assert config.read_bytes() == (alone.path / config.name).read_bytes()


def test_each_seed_equals_the_same_seed_alone_and_one_failure_loses_no_other():
    settings = SMALL | {"steps": 200}
    Path("raise-5").touch()
    with pytest.raises(WorkerError, match=r"1 of 3 seeds failed.*\nseed 5: KeyError: 'on cue'"):
        train_seeds(*ON_TARGET, [3, 5, 4], out="all", jobs=1, **settings)
    for seed in 3, 4:
        assert_equals_alone(f"all/seed-{seed}", *ON_TARGET, seed=seed, **settings)
    assert weights("all/seed-3") != weights("all/seed-4")
    with pytest.raises(FileExistsError, match="keelrl resume all"):
        train_seeds(*ON_TARGET, [3], out="all", jobs=1, **settings)
    with pytest.raises(FileNotFoundError, match=r"such as all.seed-3"):
        keelrl.evaluate("all")


@pytest.mark.parametrize(
    ("seeds", "options", "error", "message"),
    [
        (5, {}, TypeError, "must be a list"),
        ([], {}, ValueError, "from 1 to"),
        (range(10**12), {}, ValueError, "from 1 to"),
        ([1, 2, 1], {}, ValueError, "Seed 1 is given twice"),
        ([-1], {}, ValueError, "at least 0"),
        ([0], {"jobs": 0}, ValueError, "jobs must be at least 1"),
        ([0], {"seed": 3}, ValueError, "Leave seed out"),
        ([0], {"gama": 0.9}, ValueError, "Did you mean 'gamma'"),
        ([0], {"env_kwargs": {"size": 3}}, ValueError, "Unknown argument"),
    ],
)
def test_a_mistake_is_refused_before_anything_is_written(seeds, options, error, message):
    with pytest.raises(error, match=message):
        train_seeds("ppo", Counter, seeds, out="all", **options)
    assert not Path("all").exists()


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ["ppo", "dqn"])
def test_captured_runs_in_one_process_equal_those_alone(algorithm):
    settings = {"steps": 2048, "eval_every": 1024, "eval_episodes": 2}
    runs = train_seeds(algorithm, "CartPole-v1", range(3), jobs=2, **settings)
    for seed, run in enumerate(runs):
        assert run.captured
        assert_equals_alone(run, algorithm, "CartPole-v1", seed=seed, **settings)


@pytest.mark.slow
def test_objects_and_registered_ids_reach_the_processes_and_are_asked_for_again():
    @dataclass(frozen=True, kw_only=True)
    class LocalConfig(PPOConfig):
        alpha: float = 1.0

    class Local(PPO):
        Config = LocalConfig

    gym.register("Seeded-v0", Counter)
    try:
        wrappers = [lambda env: gym.wrappers.TransformReward(env, lambda reward: -reward)]
        settings = SMALL | {"steps": 100, "env_kwargs": {"length": 5}, "capture": "never"}
        train_seeds(Local, "Seeded-v0", [0], wrappers=wrappers, out="all", **settings)
        with pytest.raises(ValueError, match="Give it again as wrappers="):
            resume_seeds("all", algorithm=Local)
        (run,) = resume_seeds("all", steps=200, wrappers=wrappers, algorithm=Local)
    finally:
        del gym.registry["Seeded-v0"]
    assert (run.steps, run.mean_return) == (200, -5)


@pytest.mark.slow
def test_resume_finishes_a_seed_whose_process_died():
    Path("exit-0").touch()
    command = "-m", "keelrl", "train", *ON_TARGET, "--seeds", 0, 1, "--jobs", 1, "--steps", 20
    done = python(*command, *FLAGS, "--json")
    first, second = json.loads(done.stdout)["runs"]
    assert (done.returncode, second["steps"]) == (1, 20)
    assert first == {"seed": 0, "error": "Its process died (exit status 3)."}
    assert "Traceback" not in done.stderr

    Path("exit-0").unlink()
    runs = json.loads(output_of("-m", "keelrl", "resume", "all", "--json"))["runs"]
    assert [run["steps"] for run in runs] == [20, 20]


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="sends POSIX signals")
@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGKILL"])
def test_after_a_signal_resume_finishes_the_begun_and_the_waiting_seeds(name):
    Path("slow-0").touch()
    words = ["train", *ON_TARGET, "--seeds", "0", "1", "--jobs", "1", "--steps", "300", *FLAGS]
    with subprocess.Popen([sys.executable, "-m", "keelrl", *words], env=environment()) as process:
        while not Path("learning-0").exists():
            assert process.poll() is None
            time.sleep(0.02)
        process.send_signal(getattr(signal, name))
    assert Path("all/seed-0/policy.safetensors").exists() == (name != "SIGKILL")
    assert not Path("all/seed-1").exists()

    Path("slow-0").unlink()
    assert [run.steps for run in resume_seeds("all")] == [300, 300]


@pytest.mark.slow
def test_the_command_loads_no_torch_itself_and_passes_on_a_wrong_flag():
    script = (
        "import sys; from keelrl.cli import main\n"
        "status = main(['train', 'ppo', 'CartPole-v1', '--seeds', '0', '--gama', '1'])\n"
        "print(status, 'torch' in sys.modules)"
    )
    done = python("-c", script)
    assert done.stdout.split() == ["2", "False"]
    assert "Did you mean '--gamma'" in done.stderr
