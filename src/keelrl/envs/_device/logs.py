"""Means of what a simulator logs, summed on its device."""

from collections.abc import Mapping
from numbers import Real
from typing import Any

import torch
from torch import Tensor


class LogMeans:
    """Isaac Lab writes most entries only as episodes end, and leaves them there until the next do.

    So an entry counts in a step if it is seen to be new, or if an episode ended.
    """

    def __init__(self) -> None:
        self._last: dict[str, tuple[Any, int]] = {}
        self._totals: dict[str, tuple[Any, Any]] = {}  # sums and counts: numbers or tensors

    def skip(self, log: Mapping[str, Any]) -> None:
        """Take note of entries that no step has made."""
        self._last = {key: (value, _version(value)) for key, value in log.items()}

    def add(self, log: Mapping[str, Any], ended: Tensor) -> None:
        if not log:
            return
        has_ended = ended.any()
        for key, value in log.items():
            if (mean := _mean(value)) is None:
                continue
            last, version = self._last.get(key, (None, 0))
            total, count = self._totals.get(key, (0.0, 0))
            if value is not last or _version(value) != version:
                self._totals[key] = total + mean, count + 1
            else:
                self._totals[key] = total + torch.where(has_ended, mean, 0.0), count + has_ended
        self.skip(log)

    def take(self) -> dict[str, float]:
        """The means since the last call. This waits for the device."""
        totals, self._totals = self._totals, {}
        return {str(key): float(total / count) for key, (total, count) in totals.items() if count}


def _mean(value: Any) -> Any:
    """None for what is not a number, such as text."""
    if isinstance(value, Tensor):
        return value.detach().float().mean() if value.numel() else None
    return float(value) if isinstance(value, Real) else None


def _version(value: Any) -> int:
    """Torch's count of the changes in place, where it keeps one."""
    return value._version if isinstance(value, Tensor) and not value.is_inference() else 0
