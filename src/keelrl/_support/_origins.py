"""Where a class or function was written: for errors, and so that a run can find it again."""

import inspect
import sys
import sysconfig
from contextlib import suppress
from pathlib import Path
from typing import Any

from keelrl._support._user_files import is_file_source, split_source


def is_ours(definition: Any) -> bool:
    return str(getattr(definition, "__module__", "")).startswith("keelrl.")


def located(definition: Any, problem: str) -> str:
    """`problem`, followed by the file and line of `definition` if they are known."""
    definition = inspect.unwrap(definition)
    if code := getattr(definition, "__code__", None):
        return f"{problem}\n  at {code.co_filename}, line {code.co_firstlineno}"
    with suppress(OSError, TypeError):  # typed at a prompt
        line = inspect.getsourcelines(definition)[1]
        return f"{problem}\n  at {inspect.getfile(definition)}, line {line}"
    return problem


def absolute_source(text: str, kind: str) -> str:
    """`file.py:Name` or `module:Name`, in a form that means the same from any folder."""
    return "{}:{}".format(*split_source(text, kind)) if is_file_source(text) else text


def source_of(kind: type) -> str | None:
    """`file.py:Name`, or `module:Name` if it is installed. None unless it is at the top level.

    A notebook's class is `__main__:Name`, which only that program finds. So is a script's, if
    running the script for its class would do all else that it does.
    """
    module = sys.modules.get(kind.__module__)
    if getattr(module, kind.__name__, None) is not kind:
        return None
    path = Path(getattr(module, "__file__", None) or "").resolve()
    if is_ours(kind) or path.suffix != ".py" or not path.is_file():
        by_file = False
    elif kind.__module__ == "__main__":
        by_file = b"__main__" in path.read_bytes()
    else:
        by_file = Path(sysconfig.get_path("purelib")).resolve() not in path.parents
    return f"{path if by_file else kind.__module__}:{kind.__name__}"
