"""What happens when an environment raises, or a process on either side dies."""

import gc
import signal
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import numpy as np
import psutil
import pytest
from processes import ROOT, environment, python
from workers import faulty
from workers.faulty import CARRY_ON, Frames, Obedient

import keelrl
from keelrl._processes import WorkerProcess
from keelrl.collector import Collector
from keelrl.errors import EnvError, WorkerError
from keelrl.nn import ActorCritic
from keelrl.replay import ReplayBuffer


def third_does(action):
    return [CARRY_ON, CARRY_ON, action, CARRY_ON]


def four_in_two(**options):
    return keelrl.make_env(Obedient, num_envs=4, workers=2, **options)


def is_running(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def survivors(processes):
    deadline = time.monotonic() + 20
    while any(map(is_running, processes)) and time.monotonic() < deadline:
        time.sleep(0.02)
    return list(filter(is_running, processes))


def test_an_exception_arrives_with_its_worker_type_message_and_traceback():
    with four_in_two() as env:
        env.reset()
        with pytest.raises(WorkerError) as caught:
            env.step(third_does(faulty.RAISE))
        assert str(caught.value).startswith("Worker 1 (environments 2 to 3) raised ValueError: x")
        assert 'in step\n    raise ValueError("x")' in str(caught.value)

        # The pool is still in step with its workers, and our own checks name the environment.
        env.reset()
        with pytest.raises(EnvError, match="Environment 2, at step 1: reward holds NaN"):
            env.step(third_does(faulty.GIVE_NAN))
        with pytest.raises(EnvError, match=r"Environment 2, at step 2: obs has shape \(1,\)"):
            env.step(third_does(faulty.GIVE_A_WRONG_SHAPE))


@pytest.mark.parametrize(
    ("action", "limit", "fate"),
    [(faulty.DIE, None, r"died \(exit status 3\)"), (faulty.SLEEP, 1, "did not answer within 1 s")],
)
def test_a_lost_worker_is_named_and_a_reset_replaces_it(action, limit, fate):
    with four_in_two(worker_timeout=limit) as env:
        before = env.reset()[:, 1]
        lost = psutil.Process(int(before[2]))
        with pytest.raises(WorkerError, match=rf"Worker 1 \(environments 2 to 3\) {fate}.*step 1"):
            env.step(third_does(action))
        assert not survivors([lost])
        with pytest.raises(RuntimeError, match=r"Call reset\(\)"):
            env.step([CARRY_ON] * 4)
        assert (env.reset()[:, 1] == before).tolist() == [True, True, False, False]


def test_a_restarted_workers_episodes_close_as_truncated():
    with four_in_two(restart_workers=True) as env:
        env.reset(seed=0)
        last = env.step([CARRY_ON] * 4)
        with pytest.warns(RuntimeWarning, match="Worker 1.*died.*at step 2.*restarted"):
            step = env.step(third_does(faulty.DIE))
        assert step.truncated.tolist() == step.info["restarted"].tolist() == [0, 0, 1, 1]
        assert not step.terminated.any()
        assert step.reward.tolist() == [1, 1, 0, 0]
        assert step.obs[:, 0].tolist() == [2, 2, 0, 0]
        assert step.final_obs[2:].tolist() == last.obs[2:].tolist()
        assert env.step([CARRY_ON] * 4).obs[:, 0].tolist() == [3, 3, 1, 1]


@pytest.mark.filterwarnings("ignore:Worker 0")
def test_restarts_that_never_help_are_given_up():
    with keelrl.make_env(Obedient, workers=1, restart_workers=True) as env:
        env.reset()
        for _ in range(3):
            env.step([faulty.DIE])
        with pytest.raises(WorkerError, match="3 restarts in a row have not helped"):
            env.step([faulty.DIE])


def test_a_restart_puts_no_invented_transition_in_a_rollout(tmp_path):
    factory = partial(Frames, tmp_path / "fuse", dies_at=3)
    with keelrl.make_env(factory, num_envs=2, workers=2, restart_workers=True) as env:
        collector = Collector(env, ActorCritic(env.obs_spec, env.action_spec), rollout_steps=7)
        with pytest.warns(RuntimeWarning, match="restarted"):
            rollout = collector.collect()
    newest = sorted(rollout.obs[:, :, 1, 0].T.tolist())
    assert newest == [[0, 1, 0, 1, 2, 3, 4], [0, 1, 3, 4, 0, 1, 2]]
    assert (rollout.next_obs[:, :, 1] == rollout.obs[:, :, 1] + 1).all()
    assert np.argwhere(rollout.truncated).tolist() == [[1, 0], [1, 1]]
    assert (collector.steps, collector.episodes, collector.mean_return) == (14, 2, 5)

    buffer = ReplayBuffer(100, env.obs_spec, env.action_spec, num_envs=2, frame_stack=2)
    buffer.extend(rollout)
    assert len(buffer) == 14


def test_after_ctrl_c_in_a_step_a_reset_carries_on(monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    with keelrl.make_env(Obedient, workers=1) as env:
        env.reset()
        with monkeypatch.context() as patch:
            patch.setattr(WorkerProcess, "reply", interrupt)
            with pytest.raises(KeyboardInterrupt):
                env.step([faulty.SLEEP])
        assert env.reset()[0, 0] == 0
        assert env.step([CARRY_ON]).obs[0, 0] == 1


def test_a_pool_that_is_dropped_ends_its_processes():
    env = keelrl.make_env(Obedient, workers=1)
    worker = psutil.Process(int(env.reset()[0, 1]))
    del env
    gc.collect()
    assert not survivors([worker])


def shared_files(process):
    lines = Path(f"/proc/{process.pid}/maps").read_text("utf-8", "replace").splitlines()
    return [line for line in lines if line.split()[1] == "rw-s"]


KILLED = """
import os, keelrl
from workers import faulty
env = keelrl.make_env(faulty.Obedient, num_envs=2, workers=2)
env.reset()
if hasattr(os, "fork") and not os.fork():  # a copy of the program that outlives the original
    os._exit(os.read(0, 1) == b"")
env.step([faulty.START_A_CHILD, faulty.CARRY_ON])
env.step([faulty.CARRY_ON, faulty.HOLD_THE_LOCK])
"""
WAITING = KILLED[: KILLED.index("env.step")] + "print('hanging', flush=True); input()"


def test_nothing_is_left_when_the_parent_is_killed(tmp_path):
    """On Linux, not even a worker that hangs in native code, or a process that one started."""
    script = KILLED if sys.platform == "linux" else WAITING
    options = {"cwd": ROOT / "tests", "env": environment(TMPDIR=tmp_path)}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script], **options, **pipes) as parent:
        assert parent.stdout.readline().strip() == b"hanging"
        family = psutil.Process(parent.pid).children(recursive=True)
        family = [process for process in family if script not in process.cmdline()]
        mapped = shared_files(family[0]) if sys.platform == "linux" else None
        parent.kill()
        assert len(family) >= (3 if script is KILLED else 2)
        assert not survivors(family)
    assert not [*tmp_path.iterdir()]
    if mapped is not None:
        assert {name.endswith("(deleted)") for name in mapped} == {True}


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no such signals")
def test_a_worker_outlasts_the_signals_that_a_scheduler_sends_to_all():
    with keelrl.make_env(Obedient, workers=1) as env:
        worker = psutil.Process(int(env.reset()[0, 1]))
        for count, name in enumerate(["SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1"], start=1):
            worker.send_signal(getattr(signal, name))
            assert env.step([CARRY_ON]).obs[0, 0] == count


SUSPENDED = """
import keelrl, os, time
from toys import Counter

class Waits(Counter):
    def step(self, action):
        print(os.getpid(), flush=True)
        while not os.path.exists(os.environ["GO"]):
            time.sleep(0.01)
        return super().step(action)

with keelrl.make_env(Waits, workers=1, worker_timeout=1) as env:
    env.reset()
    print(env.step([0]).obs[0, 0])
"""


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no such signals")
def test_the_time_for_which_a_job_is_suspended_does_not_count_against_its_workers(tmp_path):
    options = {"cwd": ROOT / "tests", "env": environment(GO=tmp_path / "go")}
    with subprocess.Popen(
        [sys.executable, "-c", SUSPENDED], stdout=subprocess.PIPE, **options
    ) as job:
        worker, parent = psutil.Process(int(job.stdout.readline())), psutil.Process(job.pid)
        parent.suspend()
        worker.suspend()
        time.sleep(1.1)
        parent.resume()
        time.sleep(0.1)  # so that it looks at the time before the worker can answer
        (tmp_path / "go").touch()
        worker.resume()
        assert job.stdout.read().strip() == b"1.0"


def test_a_slow_close_is_waited_for_unless_there_is_a_time_limit(tmp_path, monkeypatch):
    class Slow(Obedient):
        def __init__(self, seconds):
            self.seconds = seconds

        def close(self):
            time.sleep(self.seconds)
            (tmp_path / "closed").touch()

    monkeypatch.setattr("keelrl.envs._workers.pool._SECONDS_TO_CLOSE", 0.01)
    with pytest.warns(RuntimeWarning, match="Worker 0.*did not answer.*as it closed"):
        keelrl.make_env(partial(Slow, 100), workers=1, worker_timeout=0.01).close()
    assert not (tmp_path / "closed").exists()
    keelrl.make_env(partial(Slow, 0.5), workers=1).close()
    assert (tmp_path / "closed").exists()


def test_a_time_limit_with_no_worker_to_hold_to_it_warns():
    with pytest.warns(RuntimeWarning, match="do nothing without workers"):
        keelrl.make_env(Obedient, worker_timeout=1)


@pytest.mark.slow
def test_the_command_line_gives_a_workers_exception_in_short(tmp_path):
    (tmp_path / "broken.py").write_text("def make():\n    raise KeyError('arm')\n")
    done = python("-m", "keelrl", "train", "ppo", "broken.py:make", "--workers", 1, cwd=tmp_path)
    assert done.returncode == 1
    assert "Worker 0 (environments 0 to 7) raised KeyError: 'arm'" in done.stderr
    assert "broken.py, line 2" in done.stderr
    assert "most recent call" not in done.stderr
