"""Helper threads, which take over parts of large instructions. They are ordinary Python threads."""

import ctypes
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np

from keelrl._capture._kernels import Serve, addresses_of
from keelrl._support import usable_cores

CALL_KERNEL = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p)  # which releases the GIL

_PATIENCE = 30_000  # empty looks before a helper sleeps: about a millisecond
_lock = threading.Lock()
_helpers: list["Helper"] = []


class Helper:
    """Spins while there is work about, since waking takes longer than most instructions."""

    def __init__(self, *, has_thread: bool) -> None:
        self._memory = np.zeros(48, np.int64)  # with cache lines of its own in the middle
        self.mailbox = (self._memory.ctypes.data + 128) // 128 * 128
        self._users: set[int] = set()
        self._wanted = threading.Event()
        if has_thread:
            serve = CALL_KERNEL(addresses_of([Serve()])[Serve()])
            threading.Thread(None, self._serve, "keelrl-capture", [serve], daemon=True).start()

    def _serve(self, serve: Callable[[int], int]) -> None:
        arguments = np.array([self.mailbox, _PATIENCE], np.int64)
        while self._wanted.wait():
            serve(arguments.ctypes.data)
            self._wanted.clear()
            if self._users:
                self._wanted.set()


def helpers(count: int) -> list[Helper]:
    """Spinning without a core only takes time from the rest, so further ones get no thread."""
    cores = usable_cores()
    with _lock:
        _helpers.extend(Helper(has_thread=n + 1 < cores) for n in range(len(_helpers), count))
        return _helpers[:count]


@contextmanager
def awake(wanted: list[Helper]) -> Iterator[None]:
    user = threading.get_ident()
    try:
        for helper in wanted:
            helper._users.add(user)
            if not helper._wanted.is_set():
                helper._wanted.set()
        yield
    finally:
        for helper in wanted:
            helper._users.discard(user)
