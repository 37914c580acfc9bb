"""The rings as packed rows in the host's memory, which compiled loops write and read."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from keelrl.kernels import BoundCall
from keelrl.records import Array, Batch
from keelrl.replay._kernels import replay_kernels, run_kernels
from keelrl.replay._layout import (
    EMPTY,
    FAULT,
    HEADER,
    NOT_FINITE,
    REWARD,
    STATUS,
    STEP,
    TERMINAL,
    TRANSITIONS,
    Column,
    Layout,
    Staging,
)
from keelrl.replay._memory import allocate
from keelrl.replay._rings import Rings
from keelrl.replay._runs import Runs
from keelrl.tree import Tree, map_leaves


class Storage(Rings):
    """Its arrays are only ever changed in place, because bound calls hold their addresses."""

    def __init__(
        self, layout: Layout, num_envs: int, ring: int, mmap_dir: Path | None, extra_bytes: int
    ) -> None:
        super().__init__(layout, num_envs, ring)
        self._rows = allocate((self.slots, layout.row_bytes), mmap_dir, beside=extra_bytes)
        self._heads = np.zeros(num_envs, np.int64)
        self._is_open = np.zeros(num_envs, np.bool_)
        self._counters = np.zeros(FAULT + 3, np.int64)
        self.kernels = replay_kernels()

    @cached_property
    def _run_kernels(self) -> Any:
        return run_kernels()

    @property
    def transitions(self) -> int:
        count: int = self._counters.item(TRANSITIONS)
        return count

    def is_empty(self) -> bool:
        return not self._counters.item(TRANSITIONS)

    def arange(self, count: int) -> Array:
        return np.arange(count)

    def append(self, staging: Staging, new_weight: Array) -> None:
        """Write the staged steps, all or none, and fill in `staging.changed` and its weights."""
        if self.kernels.write(*self._write_arguments(staging, new_weight)):
            self._refuse_steps(staging)

    def bind_append(self, staging: Staging, new_weight: Array) -> BoundCall:
        fail = partial(self._refuse_steps, staging)
        arguments = self._write_arguments(staging, new_weight)
        call: BoundCall = self.kernels.write.bind(*arguments, fail=fail)
        return call

    def _write_arguments(self, staging: Staging, new_weight: Array) -> tuple[Any, ...]:
        layout = self.layout
        return (
            self._rows,
            self._heads,
            self._is_open,
            self._counters,
            staging.steps,
            staging.rings,
            layout.frames,
            layout.stack,
            layout.step_bytes,
            layout.floats,
            staging.changed,
            staging.weights,
            new_weight,
        )

    def append_runs(self, runs: Runs) -> None:
        """Write whole runs to the only ring, which must hold them without wrapping."""
        if not len(runs.counts):
            return
        older = self.layout.stack - 1
        head = int(self._heads[0]) - runs.continues  # its first row is then the last run's final
        finals = head - 1 - older * runs.continues + np.cumsum(runs.counts + older + 1)
        if finals[-1] >= self.ring:
            raise IndexError(f"The runs need {finals[-1] + 1} rows, but there are {self.ring}.")

        def copy(fields: Any, status: int, indices: Array, slots: Array, counts: Any = 1) -> None:
            table = np.empty((len(slots), 3), np.int64)
            table[:, 0], table[:, 1], table[:, 2] = indices, slots, counts
            self._run_kernels.copy_runs(self._rows, fields, table, status)

        layout, firsts = self.layout, finals - runs.counts
        steps = layout.step_fields(runs.reward, runs.action) + layout.frame_fields(runs.obs, older)
        copy(steps, STEP, runs.starts, firsts, runs.counts)
        copy(layout.frame_fields(runs.final_obs, older), EMPTY, np.arange(len(finals)), finals)
        new = slice(int(runs.continues), None)
        for age in range(1, older + 1):
            frames = layout.frame_fields(runs.obs, older - age)
            copy(frames, EMPTY, runs.starts[new], firsts[new] - age)
        self._rows[finals[runs.terminated] - 1, STATUS] = TERMINAL
        self._heads[0] = finals[-1] + 1
        self._counters[TRANSITIONS] += int(runs.counts.sum())

    def split_into_rings(self, source: Storage) -> None:
        """Give each empty ring an equal part of what `append_runs` wrote to `source`.

        An episode that is cut in two loses no transition: both parts get the stack at the cut.
        """
        older, total = self.layout.stack - 1, int(source._heads[0])
        cuts = np.linspace(older, total - 1, len(self._heads) + 1).round().astype(int).tolist()
        for env in range(len(self._heads)):
            part = source._rows[cuts[env] - older : cuts[env + 1] + 1]
            ring = self._rows[env * self.ring :][: self.ring]
            ring[: len(part)] = part
            ring[:older, STATUS] = ring[len(part) - 1, STATUS] = EMPTY
            self._heads[env] = len(part)
        self._counters[TRANSITIONS] = source.transitions

    def clip_rewards(self) -> None:
        """Replace each reward by its sign."""
        for part in self.filled():
            reward = self._rows[part, REWARD:HEADER].view(np.float32)
            np.sign(reward, out=reward)

    def is_transition(self, slots: slice) -> Array:
        marks: Array = self._rows[slots, STATUS] != EMPTY
        return marks

    def draw(self, generator: Any, length: int, slots: Array) -> bool:
        """Fill `slots` with usable ones, all equally likely, unless those are too rare.

        `generator` is the kernels' handle for one.
        """
        length = min(length, self.ring)
        return not self.kernels.draw(
            self._rows, generator, self._heads, self._counters, length, slots
        )

    def bind_draw(
        self, rng: np.random.Generator, slots: Array, on_empty: Callable[[], NoReturn]
    ) -> BoundCall:
        generator = self.kernels.generator_handle(rng)
        call: BoundCall = self.kernels.draw.bind(
            self._rows, generator, self._heads, self._counters, 1, slots, fail=on_empty, keep=rng
        )
        return call

    def usable(self, slots: Array, length: int) -> Array:
        """Those of `slots` at which `length` consecutive steps of one episode start."""
        kept: Array = self.kernels.usable(self._rows, self.ring, slots, min(length, self.ring))
        return kept

    def all_usable(self, length: int) -> Array:
        starts = self.usable(
            np.concatenate([np.arange(r.start, r.stop) for r in self.filled()]), length
        )
        if not len(starts):
            raise ValueError(
                f"No episode in the buffer has {length} steps yet. "
                "Add more, or ask for shorter sequences."
            )
        return starts

    def gather(self, columns: Tree, slots: Array, *, is_next: bool = False) -> Tree:
        """A new array `[*slots.shape, ...]` for each `Column` of a tree.

        With `is_next`, it is read from the row after each slot.
        """
        if not isinstance(columns, Column):
            return map_leaves(partial(self.gather, slots=slots, is_next=is_next), columns)
        values = np.empty((slots.size, columns.frames, columns.frame_bytes), np.uint8)
        self.kernels.gather(self._rows, self.ring, slots.ravel(), columns.offset, is_next, values)
        return np.ndarray(slots.shape + columns.shape, columns.dtype, values)

    def locate(self, ids: Array) -> Array:
        """The slot of each id, or -1 where its row has been overwritten."""
        slots = np.empty(len(ids), np.int64)
        unknown = self.kernels.locate(self._rows, self._heads, self.layout.stack, ids, slots)
        if unknown:
            _refuse_id(ids[unknown - 1])
        return slots

    def bind_locate(self, ids: Array, slots: Array) -> BoundCall:
        arguments = self._rows, self._heads, self.layout.stack, ids, slots
        locate = self.kernels.locate
        call: BoundCall = locate.bind(
            *arguments, fail=lambda: _refuse_id(ids[locate(*arguments) - 1])
        )
        return call

    def read(self, slots: Array, n_step: int, gamma: float) -> Batch:
        """The transitions at `slots`, which may have any shape, with weight 1."""
        outputs = self._outputs(slots.size)
        self.kernels.read(
            self._rows, self._heads, slots.ravel(), self.layout.reads, n_step, gamma, *outputs
        )
        return self._batch(slots.shape, *outputs)

    def bind_read(self, slots: Array, n_step: int, gamma: float) -> tuple[Batch, BoundCall]:
        outputs = self._outputs(len(slots))
        for output in outputs:
            output.fill(0)
        return self._batch(slots.shape, *outputs), self.kernels.read.bind(
            self._rows, self._heads, slots, self.layout.reads, n_step, gamma, *outputs
        )

    def _outputs(self, count: int) -> tuple[Array, Array, Array, Array]:
        numbers, counts = np.empty((3, count), np.float32), np.empty((2, count), np.int64)
        return self.layout.output(count), numbers, counts, np.empty(count, np.bool_)

    def _batch(
        self, shape: tuple[int, ...], block: Array, numbers: Array, counts: Array, terminated: Array
    ) -> Batch:
        if len(shape) > 1:
            terminated = terminated.reshape(shape)
            numbers, counts = numbers.reshape(3, *shape), counts.reshape(2, *shape)
        action, extras, obs, next_obs = self.layout.unpack(block, shape)
        return Batch(
            obs=obs,
            action=action,
            reward=numbers[0],
            discount=numbers[1],
            next_obs=next_obs,
            terminated=terminated,
            steps=counts[1],
            weight=numbers[2],
            id=counts[0],
            extras=extras,
        )

    def _packed_rows(self) -> Array:
        return self._rows

    def _load(self, heads: Array, is_open: Array, rows: list[Array]) -> None:
        parts = self._ranges(heads)
        for old, part, saved in zip(self.filled(), parts, rows, strict=True):
            self._rows[part] = saved  # first, since they may be views of these very rows
            self._rows[part.stop : old.stop] = 0
        self._heads[:], self._is_open[:] = heads, is_open
        self._counters[TRANSITIONS] = sum(int(self.is_transition(part).sum()) for part in parts)

    def _refuse_steps(self, staging: Staging) -> NoReturn:
        kind, index, field = self._counters[FAULT:].tolist()
        time, env = divmod(index, len(self._heads))
        place = f"environment {env}"
        if len(staging.rings):
            place = f"row {index}, of ring {staging.rings[index]}"
        elif len(staging.steps) > len(self._heads):
            place += f", step {time}"
        if kind == NOT_FINITE:
            name = self.layout.float_fields[field].name
            raise ValueError(f"{name} holds NaN or an infinity for {place}. Nothing was added.")
        name = self.layout.fields[field - len(self.layout.frames)].name
        raise ValueError(
            f"The frame stack of {name} does not slide for {place}: all but its newest frame must "
            "be the newest frames of obs. Give final_obs and not a reset's, or use frame_stack=1."
        )


def _refuse_id(unknown: int) -> NoReturn:
    raise ValueError(f"id {unknown} was never issued by this buffer. Pass a batch's own ids.")
