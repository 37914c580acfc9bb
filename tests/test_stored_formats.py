"""Files of each format version, which must open whole in every release."""

import json
import shutil

import numpy as np
import pytest
from processes import ROOT
from training.runs import metrics

import keelrl
from keelrl.replay import Prioritized, ReplayBuffer

FORMAT_1 = ROOT / "tests" / "fixtures" / "format-1"
RECORDED = json.loads((FORMAT_1 / "recorded.json").read_text(encoding="utf-8"))
OFFLINE = FORMAT_1.with_name("format-1-offline")
OFFLINE_RECORDED = json.loads((OFFLINE / "recorded.json").read_text(encoding="utf-8"))


@pytest.mark.parametrize("name", RECORDED)
def test_a_stored_policy_acts_as_it_did(name):
    actions = keelrl.load_policy(FORMAT_1 / name).act(RECORDED[name]["obs"])
    np.testing.assert_allclose(actions, RECORDED[name]["actions"], atol=1e-5)


@pytest.mark.parametrize("name", RECORDED)
def test_a_stored_run_goes_on_as_it_would_have(name, tmp_path, monkeypatch):
    monkeypatch.setenv("KEELRL_KERNELS", "numba")
    path = shutil.copytree(FORMAT_1 / name, tmp_path / name)
    keelrl.resume(path, steps=RECORDED[name]["next_line"]["steps"])
    assert metrics(path)[:-1] == metrics(FORMAT_1 / name)
    for key, value in RECORDED[name]["next_line"].items():
        close = None if value is None else pytest.approx(value, rel=1e-3, abs=1e-5)
        assert metrics(path)[-1][key] == close


@pytest.mark.parametrize("name", OFFLINE_RECORDED)
def test_a_stored_offline_run_acts_and_goes_on_as_it_did(name, tmp_path):
    """This also reads a dataset as `keelrl data record` wrote it."""
    pytest.importorskip("h5py")
    recorded, path = OFFLINE_RECORDED[name], shutil.copytree(OFFLINE / name, tmp_path / name)
    actions = keelrl.load_policy(path).act(recorded["obs"])
    np.testing.assert_allclose(actions, recorded["actions"], atol=1e-5)
    keelrl.resume(path, steps=recorded["next_line"]["steps"], dataset=OFFLINE / "pendulum-v0")
    assert metrics(path)[:-1] == metrics(OFFLINE / name)
    line = {key: metrics(path)[-1][key] for key in recorded["next_line"]}
    assert line == pytest.approx(recorded["next_line"], rel=1e-3, abs=1e-5)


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
