"""Lets Ctrl-C, a closed terminal or a scheduler's signal wait for a checkpoint."""

import atexit
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from keelrl._support import STOP_SIGNALS

# A person who sends one of these twice will not wait. The others come in bursts by themselves.
_INSISTENT = signal.SIGINT, signal.SIGTERM


@contextmanager
def deferred_signals() -> Iterator[list[int]]:
    """Yield a list that a request to stop is put in, and honour the request on leaving.

    A second Ctrl-C or SIGTERM acts at once. Signals that the program handles or ignores itself,
    as under nohup, are left alone.
    """
    received: list[int] = []
    defaults: dict[int, Any] = dict.fromkeys(STOP_SIGNALS, signal.SIG_DFL)
    defaults[signal.SIGINT] = signal.default_int_handler
    in_main_thread = threading.current_thread() is threading.main_thread()
    taken = [n for n in defaults if in_main_thread and signal.getsignal(n) == defaults[n]]

    def note(number: int, _frame: object) -> None:
        received.append(number)
        for each in taken:
            if number in _INSISTENT and each in _INSISTENT:
                signal.signal(each, defaults[each])

    for number in taken:
        signal.signal(number, note)
    try:
        yield received
    finally:
        for number in taken:
            signal.signal(number, defaults[number])
    if fatal := [number for number in received if number != signal.SIGINT]:
        # Unwind first, to close environments and Ray, and then end as the sender expects.
        atexit.register(signal.raise_signal, fatal[0])
        raise SystemExit(128 + fatal[0])
    if received:
        raise KeyboardInterrupt
