"""Gives each buffer a place in one block of memory. Those that are never alive together share."""

from collections import defaultdict
from collections.abc import Collection, Sequence

import torch

from keelrl._capture._nodes import Node
from keelrl._capture._trace import Buffer, View

_CACHE_LINE = 64
_STAGGER = 5 * _CACHE_LINE  # so that large buffers do not all start in one set of the cache


class Arena:
    """`kept` buffers share with none: they hold their contents from one run to the next.

    With `only`, the other buffers are left to another arena.
    """

    def __init__(
        self,
        nodes: Sequence[Node],
        kept: Collection[Buffer],
        only: Collection[Buffer] | None = None,
    ) -> None:
        self._starts: dict[Buffer, int] = {}
        self._size = 0
        self._free: dict[int, list[int]] = defaultdict(list)
        for buffer in kept:
            if not buffer.is_external:
                self._starts[buffer] = self._take(_rounded(buffer.nbytes))

        uses = [
            dict.fromkeys(
                v.buffer
                for v in node.reads() + node.writes()
                if not v.buffer.is_external and (only is None or v.buffer in only)
            )
            for node in nodes
        ]
        last_use = {buffer: at for at, buffers in enumerate(uses) for buffer in buffers}
        for at, buffers in enumerate(uses):
            for buffer in buffers:
                if buffer not in self._starts:
                    self._starts[buffer] = self._take(_rounded(buffer.nbytes))
            for buffer in buffers:
                if last_use[buffer] == at and buffer not in kept:
                    self._free[_rounded(buffer.nbytes)].append(self._starts[buffer])

        self._storage = torch.empty(self._size, dtype=torch.uint8, device="cpu").untyped_storage()
        self._address = self._storage.data_ptr()

    def address(self, view: View) -> int:
        buffer = view.buffer
        first = buffer.address if buffer.is_external else self._address + self._starts[buffer]
        return first + view.offset * view.dtype.itemsize

    def tensor(self, view: View) -> torch.Tensor:
        if view.buffer.storage is not None:
            return view.tensor(view.buffer.storage)
        return view.tensor(self._storage, self._starts[view.buffer])

    def _take(self, size: int) -> int:
        """The place that was given up last is the likeliest to be in the cache."""
        if self._free[size]:
            return self._free[size].pop()
        start, self._size = self._size, self._size + size + _STAGGER * (size >= 4096)
        return start


def _rounded(nbytes: int) -> int:
    return nbytes + -nbytes % _CACHE_LINE
