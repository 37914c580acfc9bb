"""Finds the Python to start workers with, also inside a program that embeds Python."""

import os
import re
import shutil
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path

VARIABLE = "KEELRL_PYTHON"


def find_interpreter() -> Path:
    if chosen := os.environ.get(VARIABLE):
        if not (found := shutil.which(chosen)):
            raise FileNotFoundError(f"{VARIABLE} is {chosen!r}, which is no program. Correct it.")
        return Path(found)
    for path in _candidates():
        if path.is_file() and os.access(path, os.X_OK):
            return path
    raise FileNotFoundError(
        f"Workers need a Python {sys.version_info.major}.{sys.version_info.minor} to run in, and "
        f"this program has none beside it. Set {VARIABLE} to one's path, or use workers=0."
    )


def _candidates() -> Iterator[Path]:
    """In a host program, `sys.executable` is the host itself, or any Python that was on PATH."""
    prefixes = [Path(sys.exec_prefix), Path(sys.base_exec_prefix)]
    running = Path(sys.executable or "")
    is_python = re.fullmatch(r"python[\d.]*[a-z]?(\.exe)?", running.name, re.IGNORECASE)
    if is_python and any(prefix in running.parents for prefix in prefixes):
        yield running

    name = f"python{sys.version_info.major}.{sys.version_info.minor}"
    places = ["python.exe", "Scripts/python.exe"] if sys.platform == "win32" else [f"bin/{name}"]
    yield from (prefix / place for prefix in prefixes for place in places)
    if is_python:
        yield running
    if built_in := sysconfig.get_config_var("BINDIR"):
        yield Path(built_in, name)
    if on_path := shutil.which(name):
        yield Path(on_path)
