"""Runs of every algorithm, from training to an exported file."""

import pytest
from export.exported import SUFFIXES, assert_acts_alike, load, require
from manual import code_blocks
from processes import ROOT

import keelrl
from keelrl.algorithms import ALGORITHMS
from keelrl.cli import main

OFFLINE = ("bc", "iql", "td3bc", "cql")


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", [name for name in ALGORITHMS if name != "mappo"])
def test_a_trained_run_in_every_format(algorithm, tmp_path):
    env = "CartPole-v1" if algorithm in ("dqn", "pqn", "pg") else "Pendulum-v1"
    settings = {"steps": 3000, "hidden": [16], "normalize_obs": True}
    if algorithm in OFFLINE:
        pytest.importorskip("h5py")
        teacher, dataset = ROOT / "tests/fixtures/format-1/sac", tmp_path / "swings-v0"
        assert main(["data", "record", str(teacher), str(dataset), "--episodes", "2"]) == 0
        settings |= {"steps": 50, "dataset": dataset}
    policy = keelrl.train(algorithm, env, seed=0, out=tmp_path / "run", **settings).policy
    for file in (tmp_path / f"policy{suffix}" for suffix in SUFFIXES):
        require(file.suffix)
        assert main(["export", str(tmp_path / "run"), str(file)]) == 0
        assert_acts_alike(load(file), policy)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.slow
def test_the_manuals_code_runs_and_its_json_is_what_is_written(tmp_path, monkeypatch):
    for suffix in SUFFIXES:
        require(suffix)
    monkeypatch.chdir(tmp_path)
    names = {}
    exec("\n".join(code_blocks("docs/export.md")), names)
    assert names["by_onnx"].tolist() == names["by_pt2"].tolist()
    assert names["by_onnx"].tolist() == names["policy"].act(names["obs"]).tolist()
    written = "".join((tmp_path / "policy.onnx.json").read_text(encoding="utf-8").split())
    (shown,) = code_blocks("docs/export.md", "json")
    assert "".join(shown.split()) in written
