"""Keeps passwords and tokens out of what a run records or sends."""

import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

_HIDDEN = "***"
# In the singular and at a name's end, so that `info_keys` and `max_tokens` are shown.
_NAME = (
    r"(?:token|secret|passw(?:or)?d|passphrase|credentials?|authorization|signature"
    r"|(?:api|access|secret|private)key|(?<![a-z])(?:key|pwd|pass|auth|sig))"
)
_SECRET_NAME = re.compile(rf"{_NAME}$", re.IGNORECASE)
_ASSIGNMENT = re.compile(
    rf"""({_NAME}["']?\s*[=:]\s*)(?:"(?:\\.|[^"\\])*"|'[^']*'|[^&\n]+)""", re.IGNORECASE
)
_USER_IN_URL = re.compile(r"(?<=://)[^/\s]+(?=@)")
_SHORTEST_SECRET = 8


def shown_text(text: str) -> str:
    """Without the login in a URL, a value that is named as a secret, or a secret variable's."""
    for name, value in os.environ.items():
        if len(value) >= _SHORTEST_SECRET and name != "PWD" and _SECRET_NAME.search(name):
            text = text.replace(value, _HIDDEN)
    return _ASSIGNMENT.sub(rf"\1{_HIDDEN}", _USER_IN_URL.sub(_HIDDEN, text))


def shown_command(words: Sequence[str]) -> list[str]:
    return [
        _HIDDEN
        if re.fullmatch(r"-[\w-]+", flag) and _SECRET_NAME.search(flag)
        else shown_text(word)
        for flag, word in zip(["", *words], words, strict=False)
    ]


def shown_setting(value: Any) -> Any:
    """As plain data, of the kinds that JSON has."""
    if isinstance(value, Mapping):
        return {
            str(name): _HIDDEN if _SECRET_NAME.search(str(name)) else shown_setting(each)
            for name, each in value.items()
        }
    if isinstance(value, list | tuple):
        return [shown_setting(each) for each in value]
    return value if isinstance(value, int | float | None) else shown_text(str(value))
