"""What every worker does first."""

import io
import os
import signal
import sys
import threading
from contextlib import suppress

from keelrl._processes._channel import Channel
from keelrl._support import Tolerant


def become_a_worker(handle: int) -> Channel:
    """Returns the channel to the parent, with which this process will end."""
    _end_with_the_parent()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(line_buffering=True)  # or a kill would lose what was printed
    sys.stdout, sys.stderr = Tolerant(sys.stdout), Tolerant(sys.stderr)
    return Channel.inherited(handle)


def _end_with_the_parent() -> None:
    """Standard input is a pipe that only the parent holds, so it closes when the parent dies."""
    parent_pipe = os.dup(0)
    with open(os.devnull, "rb") as nothing:  # noqa: PTH123
        os.dup2(nothing.fileno(), 0)
    if sys.platform == "linux":
        import fcntl

        # The kernel does it, even while native code hangs with the interpreter's lock.
        with suppress(OSError):
            fcntl.fcntl(parent_pipe, fcntl.F_SETSIG, signal.SIGKILL)
            fcntl.fcntl(parent_pipe, fcntl.F_SETOWN, -os.getpgrp())
            fcntl.fcntl(parent_pipe, fcntl.F_SETFL, os.O_ASYNC)

    def watch() -> None:
        with suppress(OSError):
            os.read(parent_pipe, 1)
        if sys.platform != "win32":
            os.killpg(0, signal.SIGKILL)  # our own group, with any simulator that we started
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
