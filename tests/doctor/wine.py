"""Windows Python under Wine, for the slow tests.

KEELRL_TEST_WINPY names a launcher that is already built, with the packages below.
"""

import os
import shutil
import subprocess
from pathlib import Path

import pytest
from doctor.building import run
from processes import ROOT

MAKE_PYTHON = ROOT / "lanes/wine/make-python"
PACKAGES = ("pefile", "pyelftools", "macholib", "tomli-w")


def windows(path):
    return "Z:" + str(path).replace("/", "\\")


def windows_python(tmp_path_factory):
    if ready := os.environ.get("KEELRL_TEST_WINPY"):
        return Path(ready)
    if not all(map(shutil.which, ("wine", "micromamba", "x86_64-w64-mingw32-gcc"))):
        pytest.skip("needs Wine, micromamba and MinGW")
    home = tmp_path_factory.getbasetemp() / "wine"
    if not (home / "winpy").exists():
        run("bash", MAKE_PYTHON, home, "3.11", *PACKAGES, source="")
    return home / "winpy"


def call(winpy, *arguments, **variables):
    command, environment = [winpy, "-B", *arguments], {**os.environ, **variables}
    return subprocess.run(
        command, input="", capture_output=True, text=True, env=environment, check=False
    )
