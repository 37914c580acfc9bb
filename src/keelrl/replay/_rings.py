"""One ring of rows for each environment, wherever the rows are kept.

An episode of L steps takes L + 1 rows, so a step's next observation is the next row's. With a
stack of k frames it takes k - 1 more, for the older frames of its first observation. A row's id is
its number in its environment's whole history, so an id is never used twice. A slot is
`env * ring + position`.
"""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from keelrl._arrays import to_numpy
from keelrl.errors import CheckpointError
from keelrl.records import Array, Batch
from keelrl.replay._layout import EMPTY, STATUS_COLUMN, Layout
from keelrl.tree import Tree


class Rings(ABC):
    """Slots, numbers and ids are arrays on the host, and tensors on a device."""

    _heads: Any
    _is_open: Any  # whether each ring's newest row may have a step taken from it

    def __init__(self, layout: Layout, num_envs: int, ring: int) -> None:
        self.layout, self.num_envs, self.ring = layout, num_envs, ring
        self.slots = num_envs * ring

    @property
    @abstractmethod
    def transitions(self) -> int: ...

    @abstractmethod
    def is_empty(self) -> bool:
        """Unlike `transitions`, this never waits for a device."""

    @abstractmethod
    def arange(self, count: int) -> Any: ...

    @abstractmethod
    def gather(self, columns: Tree, slots: Any) -> Tree:
        """A new array `[*slots.shape, ...]` for each `Column` of a tree."""

    @abstractmethod
    def read(self, slots: Any, n_step: int, gamma: float) -> Batch:
        """The transitions at `slots`, with weight 1."""

    @abstractmethod
    def locate(self, ids: Any) -> Any:
        """The slot of each id, or -1 where its row has been overwritten."""

    @abstractmethod
    def _packed_rows(self) -> Array:
        """`[slot, byte]`, as the layout describes."""

    @abstractmethod
    def _load(self, heads: Array, is_open: Array, rows: list[Array]) -> None:
        """Take a state that has been checked."""

    @property
    def heads(self) -> Any:
        """How many rows each ring has ever written. A row's number is its place in that count."""
        return self._heads

    def filled(self) -> list[slice]:
        """The slots that have been written, one range for each environment."""
        return self._ranges(self._heads)

    def ids(self, slots: Any) -> Any:
        rings, numbers = self.numbers(slots)
        return numbers * self.num_envs + rings

    def numbers(self, slots: Any) -> tuple[Any, Any]:
        """The ring of each slot, and the number of the row that it holds."""
        rings = slots // self.ring
        newest = self._heads[rings] - 1
        return rings, newest - (newest - slots) % self.ring

    def ahead(self, slots: Any, steps: Any) -> Any:
        """The slots so many rows on, around their rings."""
        position = slots % self.ring
        return slots - position + (position + steps) % self.ring

    def span(self, rings: Any, firsts: Any, length: int) -> tuple[Any, Any]:
        """The slots of `length` rows from each number on, and which of them hold transitions.

        The numbers may be of rows that have been overwritten, or are not written yet.
        """
        numbers, heads = firsts[:, None] + self.arange(length), self._heads[rings][:, None]
        slots = numbers % self.ring + rings[:, None] * self.ring
        # A negative number that passes this names a slot that was never written, which is EMPTY.
        is_stored = (numbers < heads) & (numbers >= heads - self.ring)
        return slots, is_stored & (self.gather(STATUS_COLUMN, slots) != EMPTY)

    def state_dict(self) -> dict[str, Any]:
        rows = self._packed_rows()
        return {
            "heads": to_numpy(self._heads).copy(),
            "is_open": to_numpy(self._is_open).copy(),
            "rows": [rows[part] for part in self.filled()],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        heads, saved = np.asarray(state["heads"], np.int64), state["rows"]
        shapes = [(part.stop - part.start, self.layout.row_bytes) for part in self._ranges(heads)]
        if (
            not heads.shape == np.shape(state["is_open"]) == (self.num_envs,)
            or not 0 <= heads.min() <= heads.max() < 2**62 // len(heads)
            or [np.shape(rows) for rows in saved] != shapes
        ):
            raise CheckpointError("The saved rows do not fit this replay buffer's rings.")
        self._load(heads, state["is_open"], saved)

    def _ranges(self, heads: Any) -> list[slice]:
        return [
            slice(env * self.ring, env * self.ring + min(head, self.ring))
            for env, head in enumerate(heads.ravel().tolist())
        ]
