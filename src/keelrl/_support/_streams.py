"""Output that no one is reading any more must not end a run."""

import os
import sys
from contextlib import suppress
from typing import Any, TextIO


class Tolerant:
    """A text stream that drops what it cannot write, as to a closed pipe or terminal."""

    def __init__(self, stream: TextIO | None) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        self._try("write", text)
        return len(text)

    def flush(self) -> None:
        self._try("flush")

    def isatty(self) -> bool:
        return bool(self._try("isatty"))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def _try(self, method: str, *arguments: str) -> Any:
        if self._stream is None or getattr(self._stream, "closed", False):
            return None
        try:
            return getattr(self._stream, method)(*arguments)
        except OSError:
            # So that others who write to it, and Python's last flush, do not fail either.
            with suppress(OSError, AttributeError), open(os.devnull, "wb") as nowhere:  # noqa: PTH123
                os.dup2(nowhere.fileno(), self._stream.fileno())
            return None


def say(*lines: str) -> None:
    """An output that cannot encode a path, such as a pipe on Windows, must not end the run."""
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    text = "\n".join(lines).encode(encoding, "backslashreplace").decode(encoding)
    print(text, file=Tolerant(sys.stdout), flush=True)
