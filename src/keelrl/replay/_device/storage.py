"""The rings as one tensor for each column of a row."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from keelrl import tree
from keelrl._arrays import like, to_device, to_numpy
from keelrl.records import Array, Batch
from keelrl.replay._layout import (
    EMPTY,
    REWARD_COLUMN,
    STATUS_COLUMN,
    STEP,
    TERMINAL,
    Column,
    Layout,
)
from keelrl.replay._rings import Rings
from keelrl.tree import Tree


class DeviceStorage(Rings):
    """Its tensors change only in place, so that its methods can be captured.

    A recording copies each view that is written to. So a column is written once in a call, and
    through no view.

    Attributes:
        has_steps: Set by whoever calls `append`, since a replayed call runs no Python.
    """

    def __init__(self, layout: Layout, num_envs: int, ring: int, device: torch.device) -> None:
        super().__init__(layout, num_envs, ring)
        self.device, self.has_steps = device, False
        self._heads = torch.zeros(num_envs, dtype=torch.int64, device=device)
        self._is_open = torch.zeros(num_envs, dtype=torch.bool, device=device)
        self._first_slots = self.arange(num_envs)[:, None] * ring
        self._frames: list[Column] = tree.leaves(layout.obs_columns)
        self._columns = {
            column: to_device(np.zeros(0, column.dtype), device).new_zeros(
                self.slots, *column.newest_frame().shape
            )
            for column in (STATUS_COLUMN, REWARD_COLUMN, *layout.step_columns, *self._frames)
        }
        self._status = self._columns[STATUS_COLUMN]

    @property
    def transitions(self) -> int:
        return int((self._status != EMPTY).sum())

    def is_empty(self) -> bool:
        return not self.has_steps  # a ring always keeps its newest transition

    def arange(self, count: int) -> Tensor:
        return torch.arange(count, device=self.device)

    def append(
        self, reward: Tensor, terminated: Tensor, truncated: Tensor, *fields: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Write one step of each environment. `fields` are in the layout's order.

        Every step writes its whole stack and the next frame. One that continues an episode starts
        a stack earlier, over equal frames. So all rings do the same work, on distinct slots.

        Returns:
            `[env, stack + 1]`: the slot of the new transition, followed by slots that now hold
            none; and which of all those held one before.
        """
        stack, count = self.layout.stack, len(self.layout.step_columns)
        stacks = [
            values.reshape(self.num_envs, stack, *column.newest_frame().shape)
            for column, values in zip(self._frames * 2, fields[count:], strict=True)
        ]
        obs, next_obs = stacks[: len(self._frames)], stacks[len(self._frames) :]
        offsets = self.arange(stack + 1)

        continues, last_stack = self._is_open, self._slots(self._heads - stack, offsets[:-1])
        for column, frames in zip(self._frames, obs, strict=True):
            continues = continues & (self._columns[column][last_stack] == frames).flatten(1).all(1)
        firsts = torch.where(continues, self._heads - stack, self._heads)

        written = self._slots(firsts, offsets)
        for column, frames, later in zip(self._frames, obs, next_obs, strict=True):
            self._columns[column][written] = torch.cat([frames, later[:, -1:]], 1)
        # After the step's own row come its final observation, and rows whose stacks lost a frame.
        changed = self._slots(firsts + (stack - 1), offsets)
        were_transitions = self._status[changed] != EMPTY
        status = STEP + (TERMINAL - STEP) * terminated[:, None]
        self._status[changed] = torch.where(offsets == 0, status, EMPTY).to(torch.uint8)
        step_columns = REWARD_COLUMN, *self.layout.step_columns
        for column, values in zip(step_columns, (reward, *fields[:count]), strict=True):
            self._columns[column][changed[:, 0]] = values
        self._heads.copy_(firsts + (stack + 1))
        self._is_open.copy_(~(terminated | truncated))
        return changed, were_transitions

    def gather(self, columns: Tree, slots: Tensor) -> Tree:
        stack, stacks = self.layout.stack, slots
        if stack > 1 and any(column.frames > 1 for column in tree.leaves(columns)):
            stacks = self.ahead(slots[..., None], self.arange(stack) + (1 - stack))
        return tree.map_leaves(
            lambda column: self._columns[column][stacks if column.frames > 1 else slots], columns
        )

    def read(self, slots: Tensor, n_step: int, gamma: float) -> Batch:
        offsets = self.arange(n_step + 1)
        discounts = torch.full((n_step + 1,), gamma, dtype=torch.float32, device=self.device)
        discounts = discounts.pow(offsets)
        rows = self.ahead(slots[:, None], offsets)
        status, rewards = self.gather((STATUS_COLUMN, REWARD_COLUMN), rows[:, :-1])
        counts = (status == EMPTY).cumsum(1) == 0  # however an episode ends, an EMPTY row follows
        steps, terminated = counts.sum(1), (counts & (status == TERMINAL)).any(1)
        fields = [
            *self.gather(tuple(self.layout.step_columns), slots),
            *self.gather(tuple(self._frames), slots),
            *self.gather(tuple(self._frames), rows.gather(1, steps[:, None])[:, 0]),
        ]
        action, extras, obs, next_obs = self.layout.assemble(iter(fields))
        reward = torch.where(counts, rewards * discounts[:-1], 0).sum(1)
        return Batch(
            obs=obs,
            next_obs=next_obs,
            action=action,
            extras=extras,
            id=self.ids(slots),
            steps=steps,
            terminated=terminated,
            reward=reward,
            discount=discounts[steps] * ~terminated,
            weight=torch.ones_like(reward),
        )

    def locate(self, ids: Tensor) -> Tensor:
        """The slot of each id, or -1 where it names no stored transition."""
        slots, is_transition = self.span(ids % self.num_envs, ids // self.num_envs, 1)
        return torch.where(is_transition, slots, -1)[:, 0]

    def _slots(self, firsts: Tensor, offsets: Tensor) -> Tensor:
        """`[env, offset]`, from a row's number in each ring."""
        return self._first_slots + (firsts[:, None] + offsets) % self.ring

    def _packed_rows(self) -> Array:
        rows = np.zeros((self.slots, self.layout.row_bytes), np.uint8)
        for column, values in self._columns.items():
            _part_of(rows, column)[:] = to_numpy(values.reshape(self.slots, -1))
        return rows

    def _load(self, heads: Array, is_open: Array, rows: list[Array]) -> None:
        packed = np.zeros((self.slots, self.layout.row_bytes), np.uint8)
        for part, saved in zip(self._ranges(heads), rows, strict=True):
            packed[part] = saved
        for column, values in self._columns.items():
            values.copy_(like(_part_of(packed, column), values).reshape(values.shape))
        self._heads.copy_(like(heads, self._heads))
        self._is_open.copy_(like(is_open, self._is_open))
        self.has_steps = bool(self.transitions)


def _part_of(rows: Array, column: Column) -> Any:
    """A view `[slot, entry]` of packed rows."""
    return rows[:, column.offset : column.offset + column.frame_bytes].view(column.dtype)
