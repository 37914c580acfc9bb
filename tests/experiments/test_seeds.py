import json
import signal
import subprocess
import sys
import time
import warnings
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
from keelrl.experiments import begin_seeds, resume_seeds, train_seeds
from keelrl.experiments._jobs import Job, Processes, StoppedError
from keelrl.experiments._seed_jobs import finish_seed, take_up
from keelrl.training import RunDirectory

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


def begin(seeds, **settings):
    """Here and in `finish`, the jobs run in this process, which is much faster."""
    settings = SMALL | {"steps": 100} | settings
    return begin_seeds(*ON_TARGET, settings, seeds, "all", picks_jobs=False)[0].folder


def finish(*seeds, **again):
    return [finish_seed(Path("all"), seed, again)["steps"] for seed in seeds]


def test_a_new_total_outlives_a_resume_that_was_stopped_unless_it_was_refused():
    folder = begin([0, 1, 2])
    finish(0, 1)
    with pytest.raises(ValueError, match="already taken 100 steps"):
        take_up(folder, {"steps": 50}, False)
    take_up(folder, {"steps": 200}, False)
    assert finish(0, steps=200) == [200]
    keelrl.resume("all/seed-0", steps=300)
    take_up(folder, {}, False)
    assert finish(0, 1, 2) == [300, 200, 200]


def test_a_resume_cannot_give_some_seeds_another_task():
    Path("mine.py").write_text("from gymnasium.wrappers import TimeLimit", encoding="utf-8")
    task = {"env_kwargs": {"g": 3.0}, "wrappers": ["mine.py:TimeLimit(5)"]}
    folder = begin_seeds("ppo", "Pendulum-v1", task, [0], "all", picks_jobs=False)[0].folder
    Path("mine.py").rename("moved.py")
    again = task | {"wrappers": ["moved.py:TimeLimit(5)"]}
    take_up(folder, again, False)
    for change in {"env_kwargs": ["g=4.0"]}, {"wrappers": ["TimeLimit(6)"]}, {"wrappers": []}:
        with pytest.raises(ValueError, match=f"with other {next(iter(change))}"):
            take_up(folder, again | change, False)
    with pytest.raises(TypeError, match="cannot change learning_rate"):
        take_up(folder, again | {"learning_rate": 0.1}, False)


def test_unsaved_seeds_give_way_without_a_trace_but_not_while_they_train():
    begin([7], fault="raise")
    with pytest.raises(KeyError):
        finish(7)
    before = Path("all/seeds.json").read_bytes()
    with RunDirectory(Path("all/seed-7")).locked(), pytest.raises(BlockingIOError):
        begin([0])
    assert Path("all/seeds.json").read_bytes() == before
    assert [path.name for path in begin([0]).iterdir()] == ["seeds.json"]


def test_torchrun_is_refused(monkeypatch):
    for name, value in {"RANK": 0, "WORLD_SIZE": 2, "MASTER_ADDR": "", "MASTER_PORT": 0}.items():
        monkeypatch.setenv(name, str(value))
    with pytest.raises(ValueError, match="without torchrun"):
        train_seeds("ppo", Counter, [0], out="all", gama=0.9)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="sends POSIX signals")
def test_a_signal_that_comes_before_the_run_has_begun_is_a_stop_and_no_failure():
    processes = Processes()
    try:
        with pytest.raises(StoppedError):
            processes.run(Job.of("signal:raise_signal", signal.SIGTERM))
    finally:
        processes.close(at_once=True)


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
def test_a_warning_of_every_seed_arrives_once_with_its_kind():
    def wrapper(env):
        warnings.warn("an old sensor", FutureWarning, stacklevel=1)
        return env

    with pytest.warns(FutureWarning, match="an old sensor") as caught:
        train_seeds("ppo", Counter, [0, 1], jobs=1, wrappers=[wrapper], steps=1, epochs=1)
    assert len(caught) == 1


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
