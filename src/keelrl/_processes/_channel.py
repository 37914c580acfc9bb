"""Messages between a process and one of its workers, over a pair of handles that has no address."""

import ctypes
import os
import pickle
import select
import sys
import time
from collections.abc import Callable
from functools import partial
from multiprocessing import connection
from typing import Any

import cloudpickle

from keelrl._processes._handles import set_inheritable, spare_copy

SPIN_SECONDS = 1e-3  # seconds; enough to span a small policy's forward pass

_CORES = 128  # a header holds the sender's core modulo this, plus this if a pickle follows
_HEADERS = [bytes([value]) for value in range(2 * _CORES)]
_this_core = ctypes.PyDLL(None).sched_getcpu if sys.platform == "linux" else lambda: 0


class Channel:
    """None, which is all that a step needs either way, travels as a header of one byte."""

    def __init__(self, end: Any) -> None:
        self._end = end
        self.handle: int = end.fileno()
        self.their_core = 0  # as of the last message
        self.shares_core = False
        self._write: Callable[[bytes], object] = end.send_bytes
        self._read: Callable[[], bytes] = end.recv_bytes
        self._poll: Callable[[float], object] = lambda milliseconds: end.poll(milliseconds / 1000)
        if sys.platform == "linux":  # at a third of a Connection's cost
            poller = select.poll()
            poller.register(self.handle, select.POLLIN)
            self._write, self._read = (
                partial(os.write, self.handle),
                partial(os.read, self.handle, 1),
            )
            self._poll = poller.poll

    @classmethod
    def pair(cls) -> tuple["Channel", "Channel"]:
        ends: Any = connection.Pipe()
        if sys.platform != "win32":
            with ends[0], ends[1]:
                ends = [connection.Connection(spare_copy(end.fileno())) for end in ends]
        return cls(ends[0]), cls(ends[1])

    @classmethod
    def inherited(cls, handle: int) -> "Channel":
        set_inheritable(handle, False)  # an environment's own processes must not hold it open
        if sys.platform == "win32":
            return cls(connection.PipeConnection(handle))
        return cls(connection.Connection(handle))

    def send(self, message: Any) -> None:
        if self._end.closed:  # its number may belong to another file by now
            raise BrokenPipeError
        if message is None:
            self._write(_HEADERS[_this_core() % _CORES])
        else:
            data = cloudpickle.dumps(message)  # first, so that a failure leaves nothing half sent
            self._write(_HEADERS[_this_core() % _CORES + _CORES])
            self._end.send_bytes(data)

    def receive(self) -> Any:
        """Raises EOFError or OSError once the other process has gone."""
        if not (header := self._read()):
            raise EOFError
        has_pickle, self.their_core = divmod(header[0], _CORES)
        self.shares_core = self.their_core == _this_core() % _CORES
        return pickle.loads(self._end.recv_bytes()) if has_pickle else None

    def wait(self, seconds: float) -> bool:
        """Sleep until there is something to receive, and return whether there is."""
        if self._end.closed:
            raise EOFError
        return bool(self._poll(seconds * 1000))

    def spin_wait(self) -> None:
        """Stay awake a moment for a message: a wake-up from another core outlasts many a step."""
        if sys.platform == "linux" and not self.shares_core and not self._end.closed:
            deadline = time.perf_counter() + SPIN_SECONDS
            while not self._poll(0) and time.perf_counter() < deadline:
                os.sched_yield()

    def close(self) -> None:
        self._end.close()
