"""Draws indices in proportion to their weights."""

from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np

from keelrl.kernels import BoundCall
from keelrl.records import Array
from keelrl.replay._kernels import replay_kernels
from keelrl.replay._layout import LARGEST_WEIGHT as LARGEST_WEIGHT

_FAN_OUT = 8  # float64 siblings that fill one cache line


class SumTree:
    """A tree of float64 sums, stored level after level with the total first.

    Callers check their own input: indices are below `size`, and weights from 0 to the largest.
    """

    def __init__(self, size: int) -> None:
        widths = [_whole_groups(size)]
        while widths[0] > _FAN_OUT:
            widths.insert(0, _whole_groups(widths[0] // _FAN_OUT))
        *starts, end = np.cumsum([_FAN_OUT, *widths]).tolist()
        padded = np.zeros(end + _FAN_OUT)
        self._nodes = padded[-padded.ctypes.data % 64 // 8 :][:end]
        self._levels = np.array(starts, np.int64)
        self._kernels = replay_kernels()
        self.weights = self._nodes[starts[-1] :][:size]

    @property
    def total(self) -> float:
        return float(self._nodes[0])

    def assign(self, indices: Array, weights: Array) -> None:
        """Negative indices are skipped. Of an index that repeats, the last weight holds."""
        self._kernels.assign(self._nodes, self._levels, indices, weights)

    def find(self, mass: Array) -> Array:
        """The index at each point from 0 to `total`, never one of weight 0. Consumes `mass`."""
        indices = np.empty(len(mass), np.int64)
        self._kernels.descend(self._nodes, self._levels, mass, indices)
        return indices

    def draw(self, generator: Any, count: int) -> Array:
        """`generator` is the kernels' handle for one. The total must not be 0."""
        mass = np.empty(count)
        self._kernels.draw_mass(self._nodes, generator, mass)
        return self.find(mass)

    def bind_assign(self, indices: Array, weights: Array) -> BoundCall:
        call: BoundCall = self._kernels.assign.bind(self._nodes, self._levels, indices, weights)
        return call

    def bind_draw(
        self, rng: np.random.Generator, indices: Array, on_empty: Callable[[], NoReturn]
    ) -> list[BoundCall]:
        mass, generator = np.empty(len(indices)), self._kernels.generator_handle(rng)
        return [
            self._kernels.draw_mass.bind(self._nodes, generator, mass, fail=on_empty, keep=rng),
            self._kernels.descend.bind(self._nodes, self._levels, mass, indices),
        ]

    def replace_all(self, weights: Array) -> None:
        """Give the first indices these weights, and the rest none."""
        self._nodes[:] = 0
        for start in range(0, len(weights), 2**16):  # in pieces, which bounds the twin's memory
            piece = np.array(weights[start : start + 2**16], np.float64)
            self.assign(np.arange(start, start + len(piece), dtype=np.int64), piece)


def _whole_groups(count: int) -> int:
    return count + -count % _FAN_OUT
