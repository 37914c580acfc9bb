"""When a loop reads its results, which waits for a device and for any other learners."""

from collections.abc import Callable

from keelrl.algorithms import Algorithm

_MOST_TURNS = 64  # between reports, so that Ctrl-C and the display are not kept waiting


class Reports:
    """After each turn, unless they cost a wait and `pause_at` says when they are needed."""

    def __init__(
        self, algorithm: Algorithm, pause_at: Callable[[int], int] | None, steps: int, total: int
    ) -> None:
        updater = algorithm._updater
        waits = algorithm.device.type != "cpu" or updater.is_on_device or updater.learners.count > 1
        self._pause_at = pause_at if waits else None
        self._total, self._last, self._turns = total, steps, 0

    @property
    def are_put_off(self) -> bool:
        return self._pause_at is not None

    def is_due(self, steps: int) -> bool:
        """Ask once after each turn."""
        self._turns += 1
        is_early = self._pause_at and steps < min(self._pause_at(self._last), self._total)
        if is_early and self._turns < _MOST_TURNS:
            return False
        self._last, self._turns = steps, 0
        return True
