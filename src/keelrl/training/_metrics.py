"""Writes `metrics.jsonl`, and the same numbers for TensorBoard."""

import io
import json
import math
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from keelrl._storage import explaining_write_failures, write_atomically
from keelrl._support import decode_text, require
from keelrl.training._directory import RunDirectory


class MetricsLog:
    """Opens at a checkpoint's `steps`, dropping the later lines: those steps will be redone."""

    def __init__(self, directory: RunDirectory, *, steps: int, tensorboard: bool) -> None:
        self._path = directory.metrics
        self._board: Any = None
        _drop_lines_after(steps, self._path)
        with explaining_write_failures(self._path):
            self._file = self._path.open("ab")
            if tensorboard:
                self._board = summary_writer()(directory.tensorboard, purge_step=steps + 1)

    def write(self, record: dict[str, Any]) -> None:
        record = {k: v if v is None or math.isfinite(v) else None for k, v in record.items()}
        with explaining_write_failures(self._path):
            self._file.write(json.dumps(record).encode("utf-8") + b"\n")
            self._file.flush()
        if self._board is not None:
            for name, value in record.items():
                if name != "steps" and value is not None:
                    self._board.add_scalar(name, value, record["steps"])

    def sync(self) -> None:
        """Put everything on disk."""
        with explaining_write_failures(self._path):
            os.fsync(self._file.fileno())
            if self._board is not None:
                self._board.flush()

    def close(self) -> None:
        with suppress(OSError):  # only what `write` has already failed on can be unflushed
            self._file.close()
        if self._board is not None:
            self._board.close()


class NoLog:
    """For the learners that do not write the run."""

    def write(self, record: dict[str, Any]) -> None:
        pass

    def sync(self) -> None:
        pass

    def close(self) -> None:
        pass


def _drop_lines_after(steps: int, path: Path) -> None:
    """By what the lines say, since git or an editor may have saved the file in another form."""
    before = path.read_bytes() if path.is_file() else b""
    kept = []
    for line in io.StringIO(decode_text(before)):
        try:
            is_kept = json.loads(line)["steps"] <= steps
        except (ValueError, TypeError, KeyError):
            is_kept = line.endswith("\n")  # or else a kill has cut it short
        if is_kept:
            kept.append(line.removesuffix("\n") + "\n")
    after = "".join(kept).encode("utf-8")
    if not before.startswith(after):
        write_atomically(path, after)
    elif after != before:  # in place, since on Windows a reader would block a new file
        with explaining_write_failures(path):
            os.truncate(path, len(after))


def summary_writer() -> Any:
    require("tensorboard", extra="tensorboard", purpose="Logging to TensorBoard")
    from torch.utils.tensorboard import SummaryWriter

    return SummaryWriter
