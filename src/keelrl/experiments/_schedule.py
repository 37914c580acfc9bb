"""Keeps a number of jobs going until all are done, or until the user or a scheduler says stop."""

from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from typing import Any, TypeVar

from keelrl._processes import deferred_signals
from keelrl.experiments._jobs import StoppedError

T = TypeVar("T")

_SECONDS_BETWEEN_CHECKS = 0.1


def run_side_by_side(
    calls: Iterator[Callable[[], T]],
    count: int,
    pool: Any,
    *,
    on_result: Callable[[T], object],
    while_waiting: Callable[[], object] = lambda: None,
) -> None:
    """Each call runs a job of `pool`. The next is taken from `calls` only once there is room.

    Raises:
        KeyboardInterrupt: On Ctrl-C, once the running jobs have saved. A second does not wait.
    """
    running: set[Future[T]] = set()
    was_stopped = False
    with deferred_signals() as requests, ThreadPoolExecutor(count) as threads:
        try:
            while True:
                if requests or was_stopped:
                    pool.stop()
                elif len(running) < count and (call := next(calls, None)):
                    running.add(threads.submit(call))
                    continue
                if not running:
                    break
                done, running = wait(running, _SECONDS_BETWEEN_CHECKS, FIRST_COMPLETED)
                for future in done:
                    if isinstance(future.exception(), StoppedError):
                        was_stopped = True
                    else:
                        on_result(future.result())
                while_waiting()
        except BaseException:
            pool.stop()
            pool.close(at_once=True)  # which lets the threads end
            raise
    if was_stopped:
        raise KeyboardInterrupt
