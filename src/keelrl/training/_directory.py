"""The folder that holds one run, and the rules that keep it safe."""

import itertools
import re
import sys
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from keelrl import _storage
from keelrl._storage import PARTIAL, NewerFormatError, State, explaining_write_failures
from keelrl._support import command_line
from keelrl.errors import CheckpointError

_LOCK = ".lock"
_UNSAVED = ".unsaved"  # from a run's start until its first checkpoint
_CHECKPOINTS_KEPT = 2
_CHECKPOINT_NAME = re.compile(r"step-(\d+)\.safetensors")


class RunDirectory:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.config = path / "config.toml"
        self.metrics = path / "metrics.jsonl"
        self.policy = path / "policy.safetensors"
        self.best = path / "best.safetensors"
        self.provenance = path / "provenance.json"
        self.checkpoints = path / "checkpoints"
        self.tensorboard = path / "tensorboard"

    @classmethod
    def numbered(cls, parent: Path, label: str) -> "RunDirectory":
        """Claim the first free folder among `label-1`, `label-2` and so on."""
        stem = re.sub(r"[^\w.-]+", "_", label)[:80]
        with explaining_write_failures(parent):
            parent.mkdir(parents=True, exist_ok=True)
            for number in itertools.count(1):
                with suppress(FileExistsError):
                    (path := parent / f"{stem}-{number}").mkdir()
                    break
        return cls(path)

    def require_run(self) -> None:
        if not self.config.is_file():
            if inner := min(self.path.glob(f"*/{self.config.name}"), default=None):
                raise FileNotFoundError(
                    f"There is no run at {self.path}, but there are runs within it. "
                    f"Give one of them, such as {inner.parent}."
                )
            state = "holds no config.toml" if self.path.exists() else "does not exist"
            raise FileNotFoundError(
                f"There is no run at {self.path}: it {state}. "
                "Give the folder that 'keelrl train' wrote, or train again."
            )

    def has_saved(self) -> bool:
        return bool(self._newest_first()) or self.policy.exists()

    def saved_steps(self) -> int:
        """Of the newest checkpoint, or 0."""
        return next((int(path.stem.removeprefix("step-")) for path in self._newest_first()), 0)

    def require_unused(self) -> None:
        """A run that ended before its first checkpoint has nothing to lose, and gives way."""
        if (self.path / _UNSAVED).exists() and not self.has_saved():
            return
        if self.config.exists():
            raise FileExistsError(
                f"{self.path} already holds a run. Choose another folder, or continue that run: "
                + command_line("keelrl", "resume", self.path)
            )
        self.require_empty(self.config.name)

    def require_empty(self, first_file: str) -> None:
        leftovers = {_LOCK, first_file + PARTIAL}  # of a start that was killed
        if self.path.exists() and (
            not self.path.is_dir() or any(p.name not in leftovers for p in self.path.iterdir())
        ):
            raise FileExistsError(f"{self.path} is not an empty folder. Choose a new one.")

    def begin(self) -> None:
        with explaining_write_failures(self.path):
            (self.path / _UNSAVED).touch()
            for path in (self.best, self.provenance):  # of a run that gave way
                path.unlink(missing_ok=True)

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Be the only writer. The system releases the lock even if this process is killed."""
        lock = FileLock(self.path / _LOCK, timeout=0)
        with explaining_write_failures(self.path):
            self.path.mkdir(parents=True, exist_ok=True)
            if can_lock := _can_lock_in(self.path):
                with suppress(Timeout):
                    lock.acquire()
        if can_lock and not lock.is_locked:
            raise BlockingIOError(
                f"Another process is writing the run at {self.path}. "
                "Wait for it to end, stop it, or choose another folder."
            )
        try:
            yield
        finally:
            lock.release()

    def save_checkpoint(self, steps: int, state: State) -> None:
        with explaining_write_failures(self.checkpoints):
            self.checkpoints.mkdir(exist_ok=True)
        _storage.save(self.checkpoints / f"step-{steps:012d}.safetensors", state)
        stale = *self._newest_first()[_CHECKPOINTS_KEPT:], *self.checkpoints.glob(f"*{PARTIAL}")
        for path in (*stale, self.path / _UNSAVED):
            with suppress(OSError):  # gone, or open on Windows until a later checkpoint
                path.unlink()

    def load_checkpoint(self) -> State | None:
        """The newest checkpoint that is intact, or None if the run stopped before its first."""
        damaged: dict[Path, CheckpointError] = {}
        for path in self._newest_first():
            try:
                state = _storage.load(path)
            except NewerFormatError:
                raise
            except CheckpointError as error:
                damaged[path] = error
                continue
            for bad, problem in damaged.items():
                warnings.warn(f"{problem} Resuming from {path.name}.", RuntimeWarning, stacklevel=2)
                bad.replace(bad.with_name(f"{bad.name}.damaged"))
            return state
        if damaged or self.policy.exists():  # starting over would overwrite a trained policy
            problems = " ".join(map(str, damaged.values())) or f"{self.checkpoints} is empty."
            raise CheckpointError(
                f"{problems} No intact checkpoint is left: restore one from a backup, or train "
                f"anew. Nothing was changed, and 'keelrl eval' needs only {self.policy.name}."
            )
        return None

    def _newest_first(self) -> list[Path]:
        matches = (_CHECKPOINT_NAME.fullmatch(path.name) for path in self.checkpoints.glob("*"))
        numbered = sorted((int(match[1]), match[0]) for match in matches if match)
        return [self.checkpoints / name for _, name in reversed(numbered)]


def _can_lock_in(folder: Path) -> bool:
    """Lustre and NFS may be mounted without locks, and filelock's releases differ on that."""
    if sys.platform != "win32":
        import fcntl

        with tempfile.TemporaryFile(dir=folder) as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError as error:
                warnings.warn(
                    f"The file system of {folder} cannot lock files ({error.strerror}), so the run "
                    "goes on without a lock. Do not start a second process in this folder.",
                    RuntimeWarning,
                    stacklevel=2,
                )
                return False
    return True
