"""Draws indices in proportion to their weights, in a few wide steps."""

import math

import numpy as np
import torch
from torch import Tensor

from keelrl._arrays import like, to_numpy
from keelrl._capture import DeviceRng
from keelrl.records import Array

LARGEST_WEIGHT = 1e28  # so that no float32 sum overflows
_WIDEST = 64


class DeviceSumTree:
    """A tree of float32 sums. They are redone from their children, so they cannot drift.

    A draw takes a new random number at each level, so float32 need only tell siblings apart.

    Attributes:
        spare: An index past the last, for writes that are to have no effect. Its weight stays 0.
    """

    def __init__(self, size: int, device: torch.device) -> None:
        self.spare, nodes = size, size + 1
        self._fan_out = math.ceil(nodes ** (1 / math.ceil(math.log(nodes, _WIDEST)))) + 1
        self._levels: list[Tensor] = []  # from the leaves up to the root's children
        while nodes > 1:
            nodes = -(-nodes // self._fan_out)
            self._levels.append(
                torch.zeros(nodes * self._fan_out, dtype=torch.float32, device=device)
            )
        self.weights = self._levels[0]

    def assign(self, indices: Tensor, weights: Tensor) -> None:
        """An index may repeat only with the same weight, since either write may be the last."""
        self.weights[indices] = weights
        self._add_up(indices)

    def draw(self, rng: DeviceRng, count: int) -> Tensor:
        """Never an index of weight 0, unless all have it."""
        fractions = rng.noise("random", (len(self._levels), count, 1))
        children = torch.arange(self._fan_out, dtype=torch.int32, device=rng.device)
        found = torch.zeros(1, dtype=torch.int64, device=rng.device)
        for level, fraction in zip(reversed(self._levels), fractions, strict=True):
            weights = level.view(-1, self._fan_out)[found]
            ends = weights.cumsum(1)
            is_reached = (weights > 0) & (ends - weights <= fraction * ends[:, -1:])
            found = found * self._fan_out + (is_reached * children).amax(1)
        return found

    def replace_all(self, weights: Array) -> None:
        """Give the first indices these weights, and the rest none."""
        padded = np.zeros(len(self.weights), np.float32)
        padded[: len(weights)] = np.minimum(weights, LARGEST_WEIGHT)
        self.weights.copy_(like(padded, self.weights))
        self._add_up(None)

    def sums(self) -> list[Array]:
        """Their last bits depend on the kernel that added them, so an exact resume needs them."""
        return [to_numpy(level).copy() for level in self._levels[1:]]

    def adopt_sums(self, saved: list[Array]) -> None:
        """Take what `sums` gave, if only rounding sets it apart from the present ones."""
        for level, ours, sums in zip(self._levels[1:], self.sums(), saved, strict=False):
            if sums.shape == ours.shape and np.allclose(sums, ours, rtol=1e-4, atol=0):
                level.copy_(like(sums, level))

    def _add_up(self, changed: Tensor | None) -> None:
        """Redo the sums above these leaves, or above all."""
        for level, parents in zip(self._levels, self._levels[1:], strict=False):
            groups = level.view(-1, self._fan_out)
            if changed is None or len(groups) <= len(changed):
                parents[: len(groups)] = groups.sum(1)
            else:
                changed = changed // self._fan_out
                parents[changed] = groups[changed].sum(1)
