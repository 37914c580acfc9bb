"""What the build gives pip."""

import base64
import csv
import hashlib
import shutil
import sys
import zipfile

import pytest
from packaging.requirements import Requirement
from processes import ROOT, output_of

ProjectMetadata = pytest.importorskip("hatchling.metadata.core").ProjectMetadata


def built(kind, checkout):
    checkout.mkdir()
    for name in ("pyproject.toml", "hatch_build.py", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, checkout)
    shutil.copytree(ROOT / "src", checkout / "src", ignore=shutil.ignore_patterns("__pycache__"))
    code = f"from hatchling import build; print(build.build_{kind}('.'))"
    return zipfile.ZipFile(checkout / output_of("-c", code, cwd=checkout).strip())


def test_the_one_wheel_holds_nothing_but_python_and_presets(tmp_path):
    with built("wheel", tmp_path / "checkout") as wheel:
        assert wheel.filename.endswith("-py3-none-any.whl")
        others = [name for name in wheel.namelist() if not name.endswith(".py")]
    assert sorted(name for name in others if ".dist-info/" not in name) == [
        "keelrl/experiments/spaces.toml",
        "keelrl/py.typed",
        "keelrl/training/presets.toml",
    ]


@pytest.mark.parametrize("folder", ["plain", "强化 it's"])
def test_an_editable_install_is_found_in_any_code_page(folder, tmp_path):
    site = tmp_path / "site"
    with built("editable", tmp_path / folder) as wheel:
        wheel.extractall(site)
    (path_file,) = site.glob("*.pth")
    assert path_file.read_bytes().isascii() or sys.version_info >= (3, 12, 4)

    code = "import site; site.addsitedir('.'); import keelrl; print(keelrl.__file__)"
    found = output_of("-S", "-c", code, cwd=site, PYTHONPATH="").strip()
    assert (tmp_path / folder / "src/keelrl/__init__.py").samefile(found)

    (record,) = site.glob("*.dist-info/RECORD")
    entries = {name: rest for name, *rest in csv.reader(record.read_text("utf-8").splitlines())}
    digest = base64.urlsafe_b64encode(hashlib.sha256(path_file.read_bytes()).digest())
    size = path_file.stat().st_size
    assert entries[path_file.name] == [f"sha256={digest.decode().rstrip('=')}", str(size)]


@pytest.mark.parametrize(
    ("system", "machine", "python", "barred"),
    [
        ("darwin", "x86_64", "3.12", ["numba 0.63.0", "numpy 2.1.0"]),
        ("darwin", "x86_64", "3.13", ["numba 0.63.0"]),  # which NumPy 1 does not run on
        ("darwin", "x86_64", "3.14", []),  # nor Numba 0.62
        ("darwin", "arm64", "3.12", []),
        ("linux", "x86_64", "3.12", []),
    ],
)
def test_only_an_intel_mac_is_kept_to_older_releases(system, machine, python, barred):
    where = {"sys_platform": system, "platform_machine": machine, "python_version": python}
    dependencies = map(Requirement, ProjectMetadata(str(ROOT), None).core.dependencies)
    applying = [each for each in dependencies if not each.marker or each.marker.evaluate(where)]
    releases = ("numba", "0.62.1"), ("numba", "0.63.0"), ("numpy", "1.26.4"), ("numpy", "2.1.0")
    assert barred == [
        f"{name} {version}"
        for name, version in releases
        if any(each.name == name and version not in each.specifier for each in applying)
    ]
