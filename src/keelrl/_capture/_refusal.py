"""Why a function cannot be replayed, and where in the user's code."""

import inspect
import os
import sys
import sysconfig
from functools import partial
from pathlib import Path
from types import FrameType
from typing import Any

import torch

_ENGINE, _KEELRL = (f"{folder}{os.sep}" for folder in Path(__file__).parents[:2])
_LIBRARIES = (
    _ENGINE,
    f"{Path(torch.__file__).parent}{os.sep}",
    str(Path(sysconfig.get_path("stdlib"), "copy.py")),
)


class RefusalError(Exception):
    """Never reaches a caller: the function runs eagerly, and this becomes its `fallback`.

    With `may_pass`, the cause can be a first call's alone, such as making an optimizer's state.
    """

    def __init__(self, reason: str, line: str | None = None, *, may_pass: bool = False) -> None:
        super().__init__(f"{line}: {reason}." if line else f"{reason[0].upper()}{reason[1:]}.")
        self.may_pass = may_pass

    @classmethod
    def again(cls, message: str) -> "RefusalError":
        """From an earlier one's text. Keeping the error itself would keep its frames alive."""
        refusal = cls(message)
        refusal.args = (message,)
        return refusal


def users_line() -> str | None:
    """The innermost line of the recorded function that is not torch's, nor ours if possible."""
    frame: FrameType | None = sys._getframe(1)
    ours = None
    while frame is not None:
        file = frame.f_code.co_filename
        if file.startswith(_ENGINE) and frame.f_code.co_name == "run_recorded":
            break
        if not file.startswith(_LIBRARIES):
            if not file.startswith(_KEELRL):
                return f"{file}:{frame.f_lineno}"
            ours = ours or f"{file}:{frame.f_lineno}"
        frame = frame.f_back
    return ours


def line_of(function: Any) -> str | None:
    """Where it is defined: beneath any decorators and partials, and for a module its `forward`."""
    function = inspect.unwrap(function)
    if isinstance(function, (partial, torch.nn.Module)):
        return line_of(function.func if isinstance(function, partial) else function.forward)
    code = getattr(function, "__code__", None)
    return code and f"{code.co_filename}:{code.co_firstlineno}"
