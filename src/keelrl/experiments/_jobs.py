"""Calls functions in other processes, each of which takes one job after another.

A process pays for its imports and its compiling once. This module loads no torch, so that a
command can start its processes first.
"""

import math
import pickle
import queue
import sys
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from keelrl._processes import Failure, TimeLimit, WorkerLostError, WorkerProcess
from keelrl.errors import WorkerError

Ask = Callable[[Any], Any]


@dataclass(frozen=True)
class Job:
    """A call of `module:function`, which if it `asks` also gets a function `ask` to do so."""

    function: str
    arguments: bytes
    folder: str
    threads: int | None  # torch's, which can change the order of a sum
    asks: bool

    @classmethod
    def of(cls, function: str, *arguments: Any, asks: bool = False) -> "Job":
        threads = sys.modules["torch"].get_num_threads() if "torch" in sys.modules else None
        parts: Any = None, arguments
        if "gymnasium" in sys.modules:  # the program may have registered ids, or give objects
            from keelrl.envs import pack

            parts = pack(arguments), None
        return cls(function, pickle.dumps(parts), str(Path.cwd()), threads, asks)


class StoppedError(Exception):
    """The job was asked to stop, and has saved what it had."""


class Processes:
    """Call `run` from as many threads as there are processes."""

    def __init__(self) -> None:
        self._idle: queue.SimpleQueue[WorkerProcess] = queue.SimpleQueue()
        self._all: list[WorkerProcess] = []
        self._warned: set[str] = set()
        self._is_stopping = False

    def start(self, count: int) -> None:
        """Have at least so many ready. Without this, each starts when it is first needed."""
        while len(self._all) < count:
            self._idle.put(self._new())

    def run(self, job: Job, answer: Ask = lambda _: None) -> Any:
        """Its result, or a `Failure`. `answer` gets what it asks.

        Raises:
            StoppedError: `stop` was called, or the process got a signal to stop.
        """
        try:
            process = self._idle.get_nowait()
        except queue.Empty:
            process = self._new()
        process.request(("run", job))
        try:
            while (reply := process.reply(_UntilStopped(self, process)))[0] != "done":
                match reply:
                    case "warn", warning:
                        self._warn(*warning)
                    case "ask", question:
                        process.request(("answer", answer(question)))
                    case _:
                        raise StoppedError
        except WorkerLostError as error:
            # Between runs, a signal ends it at once, and a scheduler's may reach it before us.
            if self._is_stopping or process.ended_by_stop_signal:
                raise StoppedError from None
            return Failure(f"Its process {error}.", "", WorkerError)
        self._idle.put(process)
        return reply[1]

    def stop(self) -> None:
        """Ask each job to save and end."""
        self._is_stopping = True

    def close(self, *, at_once: bool = False) -> None:
        for process in self._all if not at_once else ():
            with suppress(OSError):
                process.channel.send(("exit", None))
        for process in self._all:
            process.kill() if at_once else process.finish()

    def _new(self) -> WorkerProcess:
        self._all.append(process := WorkerProcess("keelrl.experiments._job_process", {}))
        return process

    def _warn(self, message: str, kind: type[Warning], file: str, line: int) -> None:
        if message not in self._warned:  # every seed would repeat it
            self._warned.add(message)
            warnings.warn_explicit(message, kind, file, line)


class _UntilStopped(TimeLimit):
    """No limit. Between its short waits, it passes on a request to stop."""

    def __init__(self, processes: Processes, process: WorkerProcess) -> None:
        super().__init__(math.inf)
        self._processes, self._process = processes, process

    def wait(self, channel: Any) -> bool:
        if self._processes._is_stopping:
            self._process.request(("stop", None))
        return super().wait(channel)
