"""Prints how several runs are doing, from the metrics that they write."""

import json
import os
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from keelrl._processes import Failure
from keelrl._support import say, score_text

_SECONDS_BETWEEN_LINES = 10.0
_MOST_SHOWN = 8
_LONGEST_LINE = 2**16  # bytes


class Status:
    def __init__(self, steps: int, *, shows: bool) -> None:
        self._steps, self._shows = steps, shows
        self._running: dict[str, Path] = {}
        self._next_due = time.monotonic() + _SECONDS_BETWEEN_LINES

    def say(self, line: str) -> None:
        if self._shows:
            say(line)

    @contextmanager
    def following(self, name: str, folder: Path) -> Iterator[None]:
        self._running[name] = folder
        try:
            yield
        finally:
            del self._running[name]

    def show(self) -> None:
        """The running ones, if that is due."""
        if not self._shows or time.monotonic() < self._next_due:
            return
        self._next_due = time.monotonic() + _SECONDS_BETWEEN_LINES
        for name, folder in list(self._running.items())[:_MOST_SHOWN]:
            if line := _last_line(folder / "metrics.jsonl"):
                say(f"  {name}: {line['steps']:,}/{self._steps:,} steps{_scores(line)}")

    def ended(self, name: str, outcome: Mapping[str, Any] | Failure) -> None:
        if isinstance(outcome, Failure):
            self.say(f"{name} failed: {outcome.message.splitlines()[0]}")
        else:
            self.say(f"{name} finished: {outcome['steps']:,} steps{_scores(outcome)}")


def _scores(numbers: Mapping[str, Any]) -> str:
    names = {"mean_return": "return", "eval_return": "eval_return"}
    known = (name for name in names if numbers.get(name) is not None)
    return "".join(f"  {names[name]} {score_text(numbers[name])}" for name in known)


def _last_line(path: Path) -> dict[str, Any] | None:
    with suppress(OSError, ValueError, IndexError), path.open("rb") as file:
        file.seek(max(file.seek(0, os.SEEK_END) - _LONGEST_LINE, 0))
        line: dict[str, Any] = json.loads(file.read().split(b"\n")[-2])
        return line
    return None
