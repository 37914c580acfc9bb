"""An index of where each stored episode ends. It is derived from the rows, and never saved."""

from collections.abc import Callable

import numpy as np

from keelrl.records import Array
from keelrl.replay._layout import EMPTY, STATUS_COLUMN
from keelrl.replay._storage import Storage

_BYTES_AT_ONCE = 2**22
_OPEN = -1


class EpisodeEnds:
    """Each row is indexed once, and marked once more when its episode ends."""

    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        # For each transition, the position of its episode's final observation in its ring.
        self._ends = np.zeros(storage.slots, np.int32 if storage.ring < 2**31 else np.int64)
        self._unseen, self._open_from = np.zeros((2, len(storage.heads)), np.int64)
        self._heads = b""

    def catch_up(self, on_new: Callable[[Array], None]) -> None:
        """Index what was written since the last call, and pass `on_new` its transitions' slots."""
        storage, heads = self._storage, self._storage.heads
        if (current := heads.tobytes()) == self._heads:
            return
        oldest = heads - storage.ring
        np.maximum(self._unseen, oldest, out=self._unseen)
        np.maximum(self._open_from, oldest, out=self._open_from)
        most = max(_BYTES_AT_ONCE // storage.layout.row_bytes // len(heads), 1)
        # A ring's newest row is left for later, since a step may yet start from it.
        while (counts := np.minimum(np.maximum(heads - 1 - self._unseen, 0), most)).any():
            rings, numbers = np.arange(len(heads)).repeat(counts), _ranges(self._unseen, counts)
            slots = rings * storage.ring + numbers % storage.ring
            is_end = storage.gather(STATUS_COLUMN, slots) == EMPTY
            if len(transitions := slots[~is_end]):
                on_new(transitions)
            self._ends[slots] = _OPEN
            if len(transitions) < len(slots):
                self._close(rings[is_end], numbers[is_end])
            self._unseen += counts
        self._heads = current

    def later_slots(self, slots: Array, fractions: Array) -> Array:
        """The slot of an observation that follows each transition in its episode.

        A fraction of 0 gives the next one, 1 gives the last stored, and a negative one gives -1.
        """
        storage, found = self._storage, np.empty(len(slots), np.int64)
        storage.kernels.later_slots(self._ends, storage.heads, slots, fractions, found)
        return found

    def _close(self, rings: Array, numbers: Array) -> None:
        """End an episode at each of these rows, which are sorted by ring and then by number."""
        ring, is_same_ring = self._storage.ring, rings[1:] == rings[:-1]
        firsts = self._open_from[rings]
        firsts[1:][is_same_ring] = numbers[:-1][is_same_ring] + 1
        counts = numbers - firsts
        slots = (rings * ring).repeat(counts) + _ranges(firsts, counts) % ring
        self._ends[slots] = (numbers % ring).repeat(counts)
        np.maximum.at(self._open_from, rings, numbers + 1)


def _ranges(firsts: Array, counts: Array) -> Array:
    """So many consecutive integers from each first one on, joined."""
    stops = counts.cumsum()
    joined: Array = np.arange(stops[-1]) + (firsts - stops + counts).repeat(counts)
    return joined
