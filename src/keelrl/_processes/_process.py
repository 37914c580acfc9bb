"""Starts one worker process, passes it requests, and notices when it dies or hangs."""

import marshal
import math
import os
import signal
import subprocess
import sys
import threading
import time
import weakref
from contextlib import suppress
from typing import Any

from keelrl._processes._channel import Channel
from keelrl._processes._handles import set_inheritable
from keelrl._processes._interpreter import VARIABLE, find_interpreter
from keelrl._support import STOP_SIGNALS

# It imports only what is built in until it has the parent's path, and never the parent's script.
# A scheduler signals the whole job, and the parent needs its workers until it has saved. So they
# outlast those signals, even during their imports. Not by SIG_IGN, which their children inherit.
_ENTRY_POINT = f"""\
import marshal, sys
version, sys.path[:], sys.argv[:], module, handle, stop_signals = marshal.load(sys.stdin.buffer)
if version != sys.version_info[:2]:
    sys.exit(sys.executable + " is not Python %d.%d. Set {VARIABLE} to one that is." % version)
import signal
for number in stop_signals:
    if signal.getsignal(number) != signal.SIG_IGN:
        signal.signal(number, lambda *_: None)
        if sys.platform != "win32":
            signal.siginterrupt(number, False)
__import__(module, fromlist=["main"]).main(handle)
"""
_SECONDS_BETWEEN_CHECKS = 0.25
_LEAST_WAITS = 20  # in a time limit, of which a suspension uses up one
_SECONDS_TO_EXIT = 5.0


class WorkerLostError(Exception):
    """The worker died or passed its time limit, and its process is gone."""


class TimeLimit:
    """The time that the workers have for one request, counted in short waits.

    A wait counts for no longer than it was meant to last, so that the time for which the whole job
    was suspended is not held against them.
    """

    def __init__(self, seconds: float | None) -> None:
        self.seconds = seconds
        self.seconds_left = math.inf if seconds is None else seconds
        self._longest_wait = min(_SECONDS_BETWEEN_CHECKS, self.seconds_left / _LEAST_WAITS)

    def wait(self, channel: Channel) -> bool:
        """Wait a moment for a message, and return whether there is one."""
        meant, started = max(min(self._longest_wait, self.seconds_left), 0), time.monotonic()
        is_ready = channel.wait(meant)
        self.seconds_left -= min(time.monotonic() - started, meant) if is_ready else meant
        return is_ready


class WorkerProcess:
    """Calls `main(handle)` of `module`, with `variables` as defaults of its environment."""

    def __init__(
        self, module: str, variables: dict[str, str], memory_key: int | str | None = None
    ) -> None:
        interpreter = find_interpreter()
        self.channel, theirs = Channel.pair()
        try:
            self._process = subprocess.Popen(
                [interpreter, "-c", _ENTRY_POINT],
                stdin=subprocess.PIPE,
                env={**variables, **os.environ},
                **_isolation_options(theirs.handle, memory_key),
            )
        finally:
            theirs.close()
        self._killing = threading.RLock()  # the thread that awaits a reply may do it too
        _started.add(self)
        self.busy = False  # a request is still unanswered
        assert self._process.stdin is not None
        with suppress(OSError):  # `reply` reports one that is dead already
            path, argv = (list(map(str, words)) for words in (sys.path, sys.argv))
            signals = list(map(int, (signal.SIGINT, *STOP_SIGNALS)))
            start = sys.version_info[:2], path, argv, module, theirs.handle, signals
            marshal.dump(start, self._process.stdin)
            self._process.stdin.flush()

    @property
    def ended_by_stop_signal(self) -> bool:
        return -(self._process.returncode or 0) in STOP_SIGNALS

    def request(self, message: Any) -> None:
        self.busy = True
        try:
            self.channel.send(message)
        except OSError:  # dead, as `reply` will find
            return

    def reply(self, limit: TimeLimit) -> Any:
        """The answer, if it comes within what is left of the limit."""
        try:
            while not limit.wait(self.channel):
                if self._process.poll() is not None:  # a process that it forked holds the channel
                    raise EOFError
                if limit.seconds_left <= 0:
                    self.kill()
                    raise WorkerLostError(
                        f"did not answer within {limit.seconds:g} s, and was stopped"
                    )
            answer = self.channel.receive()
        except (EOFError, OSError):
            self.finish()
            raise WorkerLostError(f"died ({_describe(self._process.returncode)})") from None
        self.busy = False
        return answer

    def finish(self) -> None:
        """Give the process a moment to exit by itself."""
        try:
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(_SECONDS_TO_EXIT)
        finally:
            self.kill()

    def kill(self) -> None:
        """End the process now and, except on Windows, those that it started."""
        assert self._process.stdin is not None
        with self._killing:
            if self._process.stdin.closed:
                return
            if sys.platform != "win32":
                with suppress(OSError):
                    os.killpg(self._process.pid, signal.SIGKILL)
            self._process.kill()
            self._process.wait()
            self.close_handles()

    def close_handles(self) -> None:
        assert self._process.stdin is not None
        self.channel.close()
        with suppress(OSError):
            self._process.stdin.close()


def _close_all_handles() -> None:
    """A fork of the program must not keep the workers alive, or talk to them."""
    for process in _started:
        process.close_handles()


_started: weakref.WeakSet[WorkerProcess] = weakref.WeakSet()
if sys.platform != "win32":
    os.register_at_fork(after_in_child=_close_all_handles)


def _isolation_options(handle: int, memory_key: int | str | None) -> dict[str, Any]:
    """Inherit only these, and stay out of Ctrl-C's reach: the parent may want to save first."""
    if sys.platform == "win32":
        set_inheritable(handle, True)
        return {
            "startupinfo": subprocess.STARTUPINFO(lpAttributeList={"handle_list": [handle]}),
            "creationflags": subprocess.CREATE_NEW_PROCESS_GROUP,
        }
    inherited = (handle,) if memory_key is None else (handle, memory_key)
    return {"pass_fds": inherited, "start_new_session": True}


def _describe(status: int) -> str:
    if status < 0:
        with suppress(ValueError):
            hint = ": out of memory?" if signal.Signals(-status).name == "SIGKILL" else ""
            return f"signal {signal.Signals(-status).name}{hint}"
    return f"exit status {status:#x}" if status > 255 else f"exit status {status}"
