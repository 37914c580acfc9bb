"""Lays a group's moves out as rollouts of one shape, in which every row is a real transition."""

from typing import Any

import numpy as np

from keelrl import tree
from keelrl.collector._agents.stream import Moves, joined
from keelrl.records import Rollout, RolloutInContext


class Packer:
    """Each slot's moves lie in order, end to end, down one column after another.

    If all slots moved equally often, each has a column to itself. Otherwise the row where a
    slot's moves stop is marked as truncated, so that its value is bootstrapped and no sum runs on.
    """

    def __init__(self, rows: int, slots: int) -> None:
        self._shape, self._size = (slots, rows), rows * slots
        self._waiting: list[Moves] = []
        self._count = 0
        self._saved: list[Any] = []

    @property
    def steps_needed(self) -> int:
        """The fewest steps of the games that could fill the next rollout."""
        return max(-(-(self._size - self._count) // self._shape[0]), 1)

    def add(self, moves: Moves) -> None:
        if self._saved and "slot" not in moves:  # they were left over on the host
            self.clear()
        if self._saved:  # whose structure only new moves can tell
            self._waiting, self._saved = [tree.from_leaves(moves, self._saved)], []
        self._waiting.append(moves)
        self._count += len(moves["reward"])

    @property
    def is_full(self) -> bool:
        return self._count >= self._size

    def clear(self) -> None:
        self._waiting, self._count, self._saved = [], 0, []

    def rollout(self) -> Rollout | None:
        """Of the oldest moves, if there are enough."""
        if not self.is_full:
            return None
        moves = joined(self._waiting)
        if "slot" not in moves:
            self.clear()
            return in_lockstep(moves, self._shape[0])
        self._count -= self._size
        self._waiting = [tree.copy(tree.take(moves, slice(self._size, None)))]
        order = np.argsort(moves["slot"][: self._size], kind="stable")
        packed = tree.take(moves, np.ascontiguousarray(order.reshape(self._shape).T))
        slot, serial = packed.pop("slot"), packed.pop("serial")
        is_cut = (slot[1:] != slot[:-1]) | (serial[1:] != serial[:-1] + 1)
        packed["truncated"][:-1] |= is_cut & ~packed["terminated"][:-1]
        return as_rollout(packed)

    def state_dict(self) -> dict[str, Any]:
        leaves = tree.leaves(joined(self._waiting)) if self._waiting else self._saved
        return {"count": self._count, "leaves": leaves}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._count, self._waiting = state["count"], []
        self._saved = [np.array(leaf) for leaf in state["leaves"]]


def as_rollout(moves: Moves) -> Rollout:
    return RolloutInContext(
        **{name: x for name, x in moves.items() if name not in ("slot", "serial")}
    )


def in_lockstep(moves: Moves, slots: int) -> Rollout:
    """Of moves that came one for each slot at each step, and so carry no slot of their own."""
    steps = len(moves["reward"]) // slots
    return as_rollout(tree.map_leaves(lambda x: x.reshape(steps, slots, *x.shape[1:]), moves))
