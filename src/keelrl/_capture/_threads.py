"""Helper threads, which take over parts of large instructions. They are ordinary Python threads."""

import ctypes
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from keelrl._capture._kernels import Serve, addresses_of

CALL_KERNEL = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p)  # which releases the GIL

_PATIENCE = 30_000  # empty looks before a helper sleeps: about a millisecond
_lock = threading.Lock()
_helpers: list["Helper"] = []


class Helper:
    """Spins while there is work about, since waking takes longer than most instructions."""

    def __init__(self) -> None:
        self._memory = np.zeros(48, np.int64)  # with cache lines of its own in the middle
        self.mailbox = (self._memory.ctypes.data + 128) // 128 * 128
        self._users: set[int] = set()
        self._wanted = threading.Event()
        serve = CALL_KERNEL(addresses_of([Serve()])[Serve()])
        threading.Thread(
            target=self._serve, args=[serve], name="keelrl-capture", daemon=True
        ).start()

    def _serve(self, serve: CALL_KERNEL) -> None:  # type: ignore[valid-type]
        arguments = np.array([self.mailbox, _PATIENCE], np.int64)
        while self._wanted.wait():
            serve(arguments.ctypes.data)  # type: ignore[misc]
            self._wanted.clear()
            if self._users:
                self._wanted.set()


def helpers(count: int) -> list[Helper]:
    with _lock:
        _helpers.extend(Helper() for _ in range(count - len(_helpers)))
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
