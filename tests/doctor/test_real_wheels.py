"""Verdicts on published wheels, which these tests download."""

import csv
import platform
import shutil
import sys
from pathlib import Path

import pytest
from doctor.building import Venv, causes, problem, run
from doctor.downloads import download, unpack

from keelrl.doctor import diagnose
from keelrl.doctor._known import PAIRS

pytestmark = pytest.mark.slow

TABLE = Path(__file__).with_name("wheel-pairs.tsv")
HEALTHY = ("torch", "numpy", "scipy", "numba", "llvmlite", "h5py", "ale-py", "mujoco")
# A row can ask for the wheel of another platform than its own.
SUBSTITUTES = {"cp312": ("linux_x86_64", "3.12"), "aarch64": ("linux_aarch64", "3.11")}


def rows(prefixes):
    lines = TABLE.read_text(encoding="utf-8").splitlines()
    table = csv.DictReader(lines, delimiter="\t", restval="")
    return [
        pytest.param(row, id=f"{row['platform']}-{row['torch']}-{row['package']}")
        for row in table
        if row["platform"].startswith(prefixes)
    ]


@pytest.fixture(scope="module")
def wheels(tmp_path_factory):
    return tmp_path_factory.mktemp("wheels")


@pytest.fixture(scope="module")
def healthy(tmp_path_factory):
    if (sys.platform, platform.machine(), sys.version_info[:2]) != ("linux", "x86_64", (3, 11)):
        pytest.skip("these verdicts are for Python 3.11 on Linux x86_64")
    venv = Venv(tmp_path_factory.mktemp("healthy") / "env", pip=True)
    venv.install("torch==2.13.0", *HEALTHY[1:], "pillow", "pyvers", "cloudpickle", "orjson")
    venv.install("tensordict")  # for torchrl
    return venv


@pytest.mark.parametrize("row", rows(("win", "macos")))
def test_pair_for_another_system(row, wheels, tmp_path):
    for requirement in {f"torch=={row['torch']}", row["package"]}:
        unpack(download(requirement, row["platform"], row["python"], wheels), tmp_path / "site")
    report = diagnose(sites=[tmp_path / "site"])
    shutil.rmtree(tmp_path / "site")
    assert report.ok == (row["verdict"] == "ok")
    assert causes(report) == {row["cause"]} - {""}
    evidence = "\n".join(line for module in report.modules for line in module.evidence)
    for library, count in (entry.split("=") for entry in row["missing symbols"].split()):
        assert f"needs {count} symbols that {library}" in evidence


@pytest.mark.parametrize("row", rows("linux"))
def test_pair_on_linux_by_a_real_load(row, healthy, wheels, tmp_path, monkeypatch):
    requirement, _, remark = row["package"].partition(" ")
    name = requirement.partition("==")[0]
    if row["cause"] == "torch-variant" and not list(healthy.packages.glob("torch-*+cpu*")):
        pytest.skip("needs the CPU build of torch")
    own = (row["platform"], row["python"])
    kind = next((kind for word, kind in SUBSTITUTES.items() if word in remark), own)
    wheel = download(requirement, *kind, wheels)
    monkeypatch.setenv("PYTHONPATH", str(unpack(wheel, tmp_path / "site")))
    report = diagnose(name, python=healthy.python)
    assert causes(report) == {row["cause"]} - {""}
    assert "loaded" in {module.checked for module in report.modules}
    monkeypatch.delenv("PYTHONPATH")
    assert causes(diagnose(wheel, python=healthy.python)) == causes(report) - {"numpy-abi"}


@pytest.mark.parametrize("pair", [pair for pair in PAIRS if pair.system != "linux"], ids=str)
def test_known_pair_matches(pair, wheels):
    tag = {"windows": "win_amd64", "macos": "macos_arm64"}[pair.system]
    requirements = (f"{pair.package}=={pair.version}", f"torch=={pair.torch}")
    report = diagnose(*(download(requirement, tag, "3.10", wheels) for requirement in requirements))
    assert report.ok
    assert not any("torch" in name for module in report.modules for name in module.unchecked)


@pytest.mark.parametrize(("torch", "expected"), [("2.1.0", set()), ("2.0.1", {"torch-version"})])
def test_back_ends_for_an_absent_ffmpeg_do_not_change_the_verdict(wheels, torch, expected):
    requirements = ("torchaudio==2.1.0", f"torch=={torch}")
    report = diagnose(*(download(one, "win_amd64", "3.10", wheels) for one in requirements))
    assert causes(report) == expected


@pytest.mark.parametrize("mode", ["loaded", "static", "site"])
def test_healthy_environment_raises_no_alarm(healthy, mode):
    where = {"sites": [healthy.packages]} if mode == "site" else {"python": healthy.python}
    report = diagnose(*HEALTHY, static=mode == "static", **where)
    assert [module for module in report.modules if not module.ok] == []
    assert len(report.modules) > 150
    assert diagnose(static=mode == "static", **where).ok


def test_fix_for_the_numpy_abi_makes_the_module_load(tmp_path):
    if sys.version_info >= (3, 12) or sys.platform != "linux":
        pytest.skip("needs cftime's wheel for Linux and Python 3.11 or earlier")
    venv = Venv(tmp_path / "env", pip=True)
    venv.install("cftime==1.6.2", "numpy>=2")
    assert not venv.imports("cftime")
    run("sh", "-c", problem(diagnose("cftime", python=venv.python)).fix)
    assert venv.imports("cftime")
