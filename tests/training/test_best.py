"""The best evaluation's policy, and patience."""

import json
import shutil

import numpy as np
import pytest
from toys import Counter
from training.runs import SMALL, metrics, weights

import keelrl
from keelrl.cli import main
from keelrl.datasets import load_dataset

TINY = SMALL | {"epochs": 1, "capture": "never", "eval_every": 100, "eval_episodes": 1}


class Scripted(Counter):
    """Each episode is one step, which pays the next of `scores`."""

    def __init__(self, scores):
        super().__init__(length=1)
        self.scores = list(scores)

    def step(self, action):
        obs, _, *rest = super().step(action)
        return obs, float(self.scores.pop(0)), *rest


def train(out, scores, **settings):
    settings = TINY | {"steps": 100 * len(scores)} | settings
    return keelrl.train("ppo", Counter, eval_env=Scripted(scores), out=out, **settings)


def resume(run, scores, **changes):
    return keelrl.resume(run, env=Counter, eval_env=Scripted(scores), **changes)


def test_the_best_policy_has_its_own_weights_and_normalizer_across_a_resume(tmp_path):
    run, second = train(tmp_path / "a", [5, 9, 7]), train(tmp_path / "b", [5, 9])
    assert (run.eval_return, run.best_return, run.best_steps) == (7, 9, 200)
    assert weights(run, best=True) == weights(second) != weights(run)

    run = resume(run, [8], steps=400)
    assert (run.eval_return, run.best_return, run.best_steps) == (8, 9, 200)
    assert weights(run, best=True) == weights(second)
    run = resume(run, [10], steps=500)
    assert weights(run, best=True) == weights(run)


def test_the_first_of_falling_negative_scores_is_the_best(tmp_path):
    run = train(tmp_path, [-5, -7, -9])
    assert (run.best_return, run.best_steps) == (-5, 100)


def test_a_best_policy_that_a_kill_left_ahead_of_the_checkpoint_stays(tmp_path):
    ahead, behind = train(tmp_path / "a", [5, 9]), train(tmp_path / "b", [5])
    shutil.copy(ahead.path / "best.safetensors", behind.path)
    assert resume(behind, [6, 7], steps=300).best_return == 9


def test_a_damaged_best_policy_is_set_aside(tmp_path):
    run = train(tmp_path, [5])
    (tmp_path / "best.safetensors").write_bytes(b"torn")
    with pytest.warns(RuntimeWarning, match="best.safetensors.damaged"):
        assert resume(run, [2], steps=200).best_return == 2


def test_patience_counts_evaluations_since_the_best_also_across_a_resume(tmp_path):
    assert train(tmp_path / "a", [5, 4, 6, 6, 1, 9], patience=2).steps == 500
    stopped = keelrl.Trainer(
        "ppo", Counter, eval_env=Scripted([5, 4]), out=tmp_path / "b", patience=2, **TINY
    )
    with stopped:
        for progress in stopped:
            if progress.steps == 200:
                break
    assert resume(stopped.run, [3, 9]).steps == 300
    assert resume(stopped.run, [9]).steps == 300
    assert resume(stopped.run, [1, 1, 9], steps=10_000).steps == 500


def test_the_commands_take_the_best_policy(tmp_path, capsys):
    pytest.importorskip("h5py")
    run = keelrl.train("ppo", "Pendulum-v1", out=tmp_path / "run", steps=100, **TINY)
    policy = keelrl.load_policy(run)
    for weight in policy.parameters():
        weight.data += 1
    policy.save(run.path / "policy.safetensors")

    assert main(["eval", str(run.path), "--best", "--episodes", "1", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["mean_return"] == run.best_return
    data = tmp_path / "best-v0"
    assert main(["data", "record", str(run.path), str(data), "--best", "--episodes", "1"]) == 0
    batch = load_dataset(data).sample(8)
    np.testing.assert_allclose(batch.action, run.policy.act(batch.obs), atol=1e-6)

    import torch

    assert main(["export", str(run.path), str(tmp_path / "p.pt"), "--best"]) == 0
    exported = torch.jit.load(tmp_path / "p.pt")(torch.from_numpy(batch.obs))
    np.testing.assert_allclose(exported, batch.action, atol=1e-6)


def test_best_needs_a_run_that_was_evaluated(tmp_path):
    run = keelrl.train("ppo", Counter, out=tmp_path, steps=100, **TINY | {"eval_every": 0})
    with pytest.raises(FileNotFoundError, match="Train with eval_every"):
        keelrl.load_policy(run, best=True)
    with pytest.raises(ValueError, match="Give the run's folder"):
        keelrl.evaluate(run.policy, Counter, best=True)


def test_evaluations_and_speed_are_shown_and_logged(tmp_path, capsys):
    flags = ["--steps", "1024", "--eval-every", "512", "--eval-episodes", "1", "--log-every", "1"]
    assert main(["train", "ppo", "CartPole-v1", "--out", str(tmp_path), *flags]) == 0
    shown, last = capsys.readouterr().out, metrics(tmp_path)[-1]["eval_return"]
    assert f"eval_return {last:.1f}" in shown or f"eval_return {last:.2f}" in shown
    assert "Last evaluation: " in shown
    assert "Best evaluation: " in shown
    first, second = map(json.loads, (tmp_path / "metrics.jsonl").read_text("utf-8").splitlines())
    seconds = second["train_seconds"] - first["train_seconds"]
    assert 512 / second["steps_per_second"] == pytest.approx(seconds, abs=2e-4)


def test_deleting_the_best_policy_also_forgets_the_score_that_patience_waits_for(tmp_path):
    run = train(tmp_path, [50], patience=2)
    (tmp_path / "best.safetensors").unlink()
    assert resume(run, [1, 2, 3], steps=400).steps == 400
