"""Lets a clone run on a machine that has torch and Numba, but no network and nothing else.

Import it before keelrl. It takes what the machine lacks from the wheels that `fetch` downloaded,
and installs nothing.
"""

import atexit
import os
import shutil
import subprocess
import sys
import tempfile
from importlib.metadata import distributions
from pathlib import Path
from zipfile import ZipFile

ROOT = Path(__file__).resolve().parents[1]
WHEELS = ROOT / ".wheels"
PACKAGES = (
    *("gymnasium", "farama-notifications", "cloudpickle", "tomli", "tomli-w", "packaging"),
    *("pyelftools", "pefile", "macholib", "altgraph", "filelock"),
    *("pytest", "pluggy", "iniconfig", "pygments", "exceptiongroup", "pytest-xdist", "execnet"),
    *("hypothesis", "sortedcontainers", "rich", "markdown-it-py", "mdurl", "pettingzoo"),
    *("rsl-rl-lib", "gitpython", "gitdb", "smmap", "tensorboard", "protobuf", "absl-py", "pillow"),
    *("tensordict", "pyvers", "orjson", "importlib-metadata", "zipp"),
)


def fetch(python_version):
    """On a machine with a network, and the other one's system and processor."""
    options = "--no-deps", "--only-binary=:all:", "--python-version", python_version, "-d", WHEELS
    subprocess.run([sys.executable, "-m", "pip", "download", *options, *PACKAGES], check=True)


def _plain(name):
    return name.lower().replace("-", "_")


def _use_wheels():
    folder = tempfile.mkdtemp()
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    installed = {_plain(each.metadata["Name"] or "") for each in distributions()}
    for wheel in WHEELS.glob("*.whl"):
        if _plain(wheel.name.partition("-")[0]) not in installed:
            with ZipFile(wheel) as archive:
                archive.extractall(folder)
    ours = [str(ROOT / "src"), folder]
    sys.path[1:1] = ours
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [*ours, os.environ.get("PYTHONPATH")]))


_use_wheels()
