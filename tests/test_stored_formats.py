"""Files of each format version, which must open whole in every release."""

import json
import shutil

import numpy as np
import pytest
from games import Nim
from own_code import mine
from processes import ROOT
from toys import Line
from training.runs import checkpoints, metrics

import keelrl
from keelrl import _storage
from keelrl.replay import Prioritized, ReplayBuffer

FORMAT_1 = ROOT / "tests" / "fixtures" / "format-1"
RECORDED = json.loads((FORMAT_1 / "recorded.json").read_text(encoding="utf-8"))
OFFLINE = FORMAT_1.with_name("format-1-offline")
OFFLINE_RECORDED = json.loads((OFFLINE / "recorded.json").read_text(encoding="utf-8"))


@pytest.mark.parametrize("name", RECORDED)
def test_a_stored_policy_acts_as_it_did(name):
    actions = keelrl.load_policy(FORMAT_1 / name).act(RECORDED[name]["obs"])
    np.testing.assert_allclose(actions, RECORDED[name]["actions"], atol=1e-5)


def assert_holds(loaded, stored):
    """The first layout had other names for the twin critics, and none for the optimizers."""
    assert loaded["networks"].keys() == stored["networks"].keys()
    for name, weights in stored["networks"].items():
        np.testing.assert_equal(list(loaded["networks"][name].values()), list(weights.values()))
    for ours, theirs in zip(loaded["optimizers"], stored["optimizers"], strict=True):
        np.testing.assert_equal({key: ours[key] for key in theirs}, theirs)
    assert loaded["rng"] == stored["rng"]
    if len(stored.get("open_returns", ())):
        np.testing.assert_equal(
            loaded["attributes"]["_open_returns"]["array"], stored["open_returns"]
        )


def assert_goes_on(original, path, recorded, **options):
    """All that was stored is loaded, and training goes on from it with the same kind of lines."""
    (stored,) = map(_storage.load, checkpoints(original))
    with keelrl.Trainer.resume(path, steps=recorded["steps"], **options) as trainer:
        assert_holds(trainer.algorithm.state_dict(), stored["algorithm"])
        loaded = trainer._runner.learner.state_dict()
        for state in (loaded, stored):
            (state.get("buffer") or {}).pop("sampler_settings", None)  # the schedule sets beta
        for part in loaded.keys() & stored.keys():
            np.testing.assert_equal(loaded[part], stored[part])
        del loaded
        list(trainer)
    *before, line = metrics(path)
    assert before == metrics(original)
    assert line.keys() >= recorded.keys()
    assert (line["steps"], line["updates"]) == (recorded["steps"], recorded["updates"])


@pytest.mark.parametrize("name", RECORDED)
def test_a_stored_run_opens_whole_and_goes_on(name, tmp_path, monkeypatch):
    monkeypatch.setenv("KEELRL_KERNELS", "numba")
    path = shutil.copytree(FORMAT_1 / name, tmp_path / name)
    assert_goes_on(FORMAT_1 / name, path, RECORDED[name]["next_line"])


@pytest.mark.parametrize("name", OFFLINE_RECORDED)
def test_a_stored_offline_run_acts_as_it_did_and_goes_on(name, tmp_path):
    """This also reads a dataset as `keelrl data record` wrote it."""
    pytest.importorskip("h5py")
    recorded, path = OFFLINE_RECORDED[name], shutil.copytree(OFFLINE / name, tmp_path / name)
    actions = keelrl.load_policy(path).act(recorded["obs"])
    np.testing.assert_allclose(actions, recorded["actions"], atol=1e-5)
    dataset = OFFLINE / "pendulum-v0"
    assert_goes_on(OFFLINE / name, path, recorded["next_line"], dataset=dataset)


def test_a_stored_run_of_a_users_algorithm_opens_whole(tmp_path):
    """It has the state's named layout, every kind of attribute, and a policy that `build` made."""
    pytest.importorskip("h5py")

    class Hoarder(mine.Hoarder):
        def build(self):
            self.policy.actor = keelrl.nn.MLP(3, [2], 1, activation="tanh")
            super().build()

    path = shutil.copytree(FORMAT_1.with_name("format-1-own"), tmp_path / "run")
    action = keelrl.load_policy(path, algorithm=Hoarder).act([[1, 0, 0.5]])
    assert action.item() == pytest.approx(-0.07693325, abs=1e-6)
    stored = _storage.load(checkpoints(path)[-1])["algorithm"]
    with keelrl.Trainer.resume(
        path, steps=4, algorithm=Hoarder, dataset=OFFLINE / "pendulum-v0"
    ) as trainer:
        loaded = trainer.algorithm.state_dict()
        for state in (loaded, stored):
            del state["attributes"]["scheduler"]  # whose entries depend on torch's version
        for part in ("networks", "gradients", "attributes", "learning_rates", "rng", "updates"):
            np.testing.assert_equal(loaded[part], stored[part])
        assert trainer.algorithm.scheduler.last_epoch == 1
        assert {s["step"].item() for s in trainer.algorithm.optimizers["all"].state.values()} == {1}
        assert [progress.updates for progress in trainer] == [4]


def test_a_stored_game_with_memory_and_masks_opens_whole(tmp_path):
    path = shutil.copytree(FORMAT_1.with_name("format-1-agents"), tmp_path / "run")
    obs = {"observation": np.eye(6)[[5]], "action_mask": [[0, 1, 1]]}
    action, state = keelrl.load_policy(path)["first"].step(obs, np.ones((1, 8)))
    assert (action.item(), *state[0, :2]) == pytest.approx((2, 0.00033514, 0.02568402), abs=1e-6)
    assert_reopens(path, Nim, steps=30)


def test_a_stored_run_with_hindsight_opens_whole(tmp_path):
    assert_reopens(shutil.copytree(FORMAT_1.with_name("format-1-goals"), tmp_path / "a"), Line, 9)


def assert_reopens(path, env, steps):
    (stored,) = map(_storage.load, checkpoints(path))
    with keelrl.Trainer.resume(path, env=env, steps=steps) as trainer:
        loaded = trainer._runner.learner.state_dict()
        np.testing.assert_equal(loaded, {part: stored[part] for part in loaded})
        del loaded, stored
        assert [*trainer][-1].steps >= steps


def test_a_stored_buffer_holds_what_was_added(either_kernels):
    """One episode of steps 0 to 5, in stacks of 2, paid 1 each, which wrapped a ring of 6 rows."""
    buffer = ReplayBuffer.load(FORMAT_1 / "buffer.safetensors")
    assert (len(buffer), buffer.sampler) == (4, Prioritized(alpha=1, beta=1))
    batch = buffer.sample(200)
    _, rows = np.unique(batch.id, return_index=True)
    assert batch.obs["frame"][rows].tolist() == [[2, 3], [3, 4], [4, 5], [5, 6]]
    assert batch.next_obs["frame"][rows].tolist() == [[4, 5], [5, 6], [6, 7], [6, 7]]
    assert batch.action[rows].tolist() == [2, 3, 4, 5]
    assert batch.extras["cost"][rows].tolist() == [1, 1.5, 2, 2.5]
    assert batch.reward[rows].tolist() == [1.5, 1.5, 1.5, 1]
    assert batch.discount[rows].tolist() == [0.25, 0.25, 0, 0]
    assert batch.weight[rows] == pytest.approx([1, 1 / 2, 1 / 3, 1 / 4], rel=1e-5)


@pytest.mark.slow
def test_stored_seeds_and_a_stored_sweep_go_on(tmp_path):
    pytest.importorskip("optuna")
    from keelrl.experiments import resume_seeds, resume_sweep

    shutil.copytree(FORMAT_1.with_name("format-1-experiments"), tmp_path, dirs_exist_ok=True)
    runs = resume_seeds(tmp_path / "seeds", steps=96, jobs=1)
    assert [(run.steps, run.best_return, run.best_steps) for run in runs] == [(96, 4, 32)] * 2
    assert keelrl.evaluate(runs[0], best=True, episodes=1).mean_return == 4

    found = resume_sweep(tmp_path / "sweep", {}, jobs=1, progress=False)
    assert [(trial.outcome, trial.score) for trial in found.trials] == [("finished", 5)] * 2
