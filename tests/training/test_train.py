import io
import random
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import torch
from gymnasium.vector import SyncVectorEnv
from toys import Counter, Tampered, batch_of
from training.runs import SMALL, checkpoints, contents, metrics, weights

import keelrl
from keelrl.errors import DivergedError, EnvError
from keelrl.training._directory import RunDirectory


def test_a_run_reports_and_stores_what_it_did(tmp_path):
    out = tmp_path / "my runs" / "é"
    run = keelrl.train("ppo", Counter, steps=250, epochs=2, minibatch_size=50, out=out, **SMALL)
    assert (run.steps, run.updates, run.episodes, run.mean_return) == (300, 12, 100, 3)
    assert [(line["steps"], line["updates"]) for line in metrics(out)] == [
        (100, 4),
        (200, 8),
        (300, 12),
    ]
    stored = {path.name for path in out.iterdir()} - {".lock"}
    assert stored == {
        *("config.toml", "metrics.jsonl", "provenance.json", "checkpoints", "policy.safetensors")
    }
    torch.testing.assert_close(keelrl.load_policy(out).state_dict(), run.policy.state_dict())


def test_a_seed_decides_the_run_under_both_kernels(tmp_path, either_kernels):
    for name, seed in (("a", 0), ("b", 0), ("c", 1)):
        keelrl.train("ppo", "CartPole-v1", steps=200, seed=seed, out=tmp_path / name, **SMALL)
    assert weights(tmp_path / "a") == weights(tmp_path / "b") != weights(tmp_path / "c")


def test_training_leaves_global_state_as_it_was(tmp_path):
    def state():
        handlers = signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM)
        generators = torch.get_rng_state().tolist(), np.random.get_state()[1].tolist()  # noqa: NPY002
        return torch.get_num_threads(), random.getstate(), generators, handlers

    before = state()
    keelrl.train("a2c", "CartPole-v1", steps=100, out=tmp_path, threads=3, **SMALL)
    keelrl.evaluate(tmp_path, episodes=1)
    assert state() == before


def test_training_works_outside_the_main_thread_and_under_no_grad(tmp_path):
    with ThreadPoolExecutor() as pool:
        train = torch.no_grad()(keelrl.train)
        assert (
            pool.submit(train, "pg", Counter, steps=100, out=tmp_path, **SMALL).result().updates
            == 1
        )


def test_progress_is_shown_on_an_output_that_cannot_encode_the_folders_name(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "stdout", pipe := io.TextIOWrapper(io.BytesIO(), "cp1252"))
    keelrl.train("pg", Counter, steps=100, out=tmp_path / "é跑", progress=True, **SMALL)
    assert b"\xe9\\u8dd1" in pipe.buffer.getvalue()
    assert b"100/100 steps" in pipe.buffer.getvalue()


def test_runs_without_out_get_folders_of_their_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    paths = [keelrl.train("pg", "CartPole-v1", steps=1, **SMALL).path.as_posix() for _ in range(2)]
    assert paths == ["runs/pg-CartPole-v1-1", "runs/pg-CartPole-v1-2"]


def test_out_never_overwrites_anything(tmp_path):
    keelrl.train("pg", Counter, steps=1, out=tmp_path / "a", **SMALL)
    before = contents(tmp_path)
    with pytest.raises(FileExistsError, match=r"already holds a run.*keelrl resume"):
        keelrl.train("pg", Counter, out=tmp_path / "a")
    for occupied in (tmp_path, tmp_path / "a" / "config.toml"):
        with pytest.raises(FileExistsError, match="not an empty folder"):
            keelrl.train("pg", Counter, out=occupied)
    assert contents(tmp_path) == before


def test_a_folder_that_another_run_has_just_claimed_is_refused(tmp_path):
    with (
        RunDirectory(tmp_path).locked(),
        pytest.raises(OSError, match="Another process is writing"),
    ):
        keelrl.train("pg", Counter, out=tmp_path)


def test_only_environments_that_train_made_are_closed(tmp_path):
    made, given = Counter(), SyncVectorEnv([Counter] * 3)
    keelrl.train("pg", batch_of(made), num_envs=1, steps=1, out=tmp_path / "a")
    run = keelrl.train("pg", given, steps=1, rollout_steps=5, out=tmp_path / "b")
    assert (made.closed, given.closed, run.steps) == (True, False, 15)


def test_stop_at_return_waits_for_a_hundred_episodes_and_new_steps_lift_it(tmp_path):
    assert keelrl.train("pg", Counter, stop_at_return=3, out=tmp_path, **SMALL).steps == 300
    assert keelrl.resume(tmp_path, env=Counter).steps == 300
    assert keelrl.resume(tmp_path, env=Counter, steps=500).steps == 500


def test_evaluating_during_training_does_not_disturb_it(tmp_path):
    train = partial(keelrl.train, "ppo", "Pendulum-v1", steps=400, **SMALL)
    train(out=tmp_path / "plain")
    train(out=tmp_path / "scored", eval_every=200, eval_episodes=2)
    assert weights(tmp_path / "plain") == weights(tmp_path / "scored")
    assert [line["steps"] for line in metrics(tmp_path / "scored") if "eval_return" in line] == [
        200,
        400,
    ]


def test_a_nan_from_the_environment_leaves_the_last_checkpoint(tmp_path):
    faulty = partial(Tampered, lambda obs, reward, *rest: (obs, np.nan, *rest), at=60)
    with pytest.raises(EnvError, match="Environment 0, at step 60: reward holds NaN"):
        keelrl.train("a2c", faulty, steps=500, checkpoint_every=100, out=tmp_path, **SMALL)
    assert checkpoints(tmp_path)[-1].name == "step-000000000200.safetensors"
    assert keelrl.resume(tmp_path, env=Counter).steps == 500


@pytest.mark.parametrize("env", ["CartPole-v1", "Pendulum-v1"])
def test_a_diverged_run_keeps_its_last_good_state(tmp_path, env):
    keelrl.train("ppo", env, steps=100, learning_rate=0.125, out=tmp_path, **SMALL)
    good, config = weights(tmp_path), tmp_path / "config.toml"
    config.write_text(config.read_text("utf-8").replace("0.125", "1e30"), "utf-8")
    with pytest.raises(DivergedError, match="Lower learning_rate"):
        keelrl.resume(tmp_path, steps=500)
    assert weights(tmp_path) == good


def test_tensorboard_gets_the_same_numbers_across_a_resume(tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    keelrl.train("pg", Counter, steps=200, tensorboard=True, out=tmp_path, **SMALL)
    keelrl.resume(tmp_path, env=Counter, steps=300)
    scalars = events.EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("mean_return")
    assert [(event.step, event.value) for event in scalars] == [(100, 3), (200, 3), (300, 3)]


def test_a_missing_tensorboard_gets_the_install_command(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorboard", None)
    with pytest.raises(ImportError, match="-m pip install tensorboard"):
        keelrl.train("pg", Counter, tensorboard=True, out=tmp_path / "a")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("presses", "saved"), [(1, ["step-000000000100"]), (2, [])])
def test_ctrl_c_waits_for_a_checkpoint_unless_it_is_pressed_twice(tmp_path, presses, saved):
    def press(*result):
        for _ in range(presses):
            signal.raise_signal(signal.SIGINT)
        return result

    env = batch_of(Tampered(press), Counter(), Counter(), Counter())
    with pytest.raises(KeyboardInterrupt):
        keelrl.train("pg", env, out=tmp_path, **SMALL)
    assert [path.stem for path in checkpoints(tmp_path)] == saved
