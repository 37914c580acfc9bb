"""An exception from another process, as text, since its class may not exist in this one."""

import traceback
from dataclasses import dataclass
from pathlib import Path

from keelrl.errors import CheckpointError, DivergedError, EnvError, WorkerError

_PACKAGE = Path(__file__).parents[1]
_OURS = (
    AttributeError,
    EnvError,
    DivergedError,
    ValueError,
    TypeError,
    ImportError,
    FileNotFoundError,
    FileExistsError,
    BlockingIOError,
    CheckpointError,
)


@dataclass(frozen=True, slots=True)
class Failure:
    message: str
    traceback: str
    our_type: type[Exception] | None  # of one of keelrl's own messages, which needs no traceback

    @classmethod
    def of(cls, error: Exception) -> "Failure":
        place = traceback.extract_tb(error.__traceback__)[-1]
        text = "".join(traceback.format_exception(error))
        is_raised_here = _PACKAGE in Path(place.filename).parents and (place.line or "").startswith(
            "raise "
        )
        if is_raised_here and type(error) in _OURS:
            return cls(str(error), text, type(error))
        if isinstance(error, WorkerError):  # of a worker's own worker
            return cls(error.args[0], text, None)
        summary = f"{type(error).__name__}: {error}\n  at {place.filename}, line {place.lineno}"
        return cls(summary, text, None)

    def error(self, who: str = "") -> Exception:
        if self.our_type:
            return self.our_type(f"{who}: {self.message}" if who else self.message)
        return WorkerError(f"{who} raised {self.message}" if who else self.message, self.traceback)
