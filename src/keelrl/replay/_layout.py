"""Where each field lies in a packed row, so that one loop over bytes serves every spec.

A stored row is `status | reward | action | extras | frame`: an observation's newest frame and the
step that was taken from it. A step is staged as `status | reward | action | extras | obs |
next_obs`, with whole stacks, before it is checked and written.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from keelrl import tree
from keelrl.records import Array
from keelrl.specs import Spec, leaf_specs
from keelrl.tree import Tree

# A row's status. No step starts from an EMPTY one: it is an episode's last observation so far, an
# older frame of its first stack, or a row whose stack has been overwritten. So a step that was
# truncated needs no mark of its own: it is the one that an EMPTY row follows.
EMPTY, STEP, TERMINAL = 0, 1, 2
# Byte offsets. The two flags are only staged.
STATUS, TERMINATED, TRUNCATED, REWARD, HEADER = 0, 1, 2, 4, 8
# What writing finds in the staged steps.
VALID, NOT_FINITE, NOT_SLIDING = 0, 1, 2
# A storage's counters: its transitions, and then the last fault's kind, step and row of its table.
TRANSITIONS, FAULT = 0, 1
ROUNDS_OF_REJECTION = 8
EPSILON = 1e-6  # added to every priority
LARGEST_WEIGHT = 1e280  # so that no sum overflows

_ALIGNMENT = 8
_EXPONENT_BITS = {2: 0x7C00, 4: 0x7F80, 8: 0x7FF0}  # of a float's top two bytes, by its size


@dataclass(frozen=True, slots=True)
class Field:
    """One array of a transition, `offset` bytes into a staged step."""

    name: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    offset: int

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


@dataclass(frozen=True, slots=True)
class Column:
    """One array of a stored row, `offset` bytes into it. A stack is spread over `frames` rows."""

    offset: int
    frame_bytes: int
    frames: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    def newest_frame(self) -> "Column":
        return self if self.frames == 1 else replace(self, frames=1, shape=self.shape[1:])


STATUS_COLUMN = Column(STATUS, 1, 1, (), np.dtype(np.uint8))
REWARD_COLUMN = Column(REWARD, 4, 1, (), np.dtype(np.float32))


class Layout:
    """The fields, and the same facts as integer tables for the kernels.

    Attributes:
        is_plain: Observations and actions are single arrays, and there are no extras.
        obs_columns: The tree of an observation, with a `Column` for each leaf.
        step_columns: A `Column` for each leaf of the action, and then of the extras.
        assemble: From an array for each of `fields` to the action, extras, obs and next_obs.
        frames: For each observation leaf: its offset in a row, a frame's bytes, and the offsets
            of the staged `obs` and `next_obs`.
        reads: For each array of a batch: its offset in a row, a frame's bytes, its frames, whether
            it is read at the end of the window, and its place in the output for each sample.
        floats: For each staged array of floats: its offset, bytes, item size and exponent mask.
    """

    def __init__(self, obs_spec: Spec, action_spec: Spec, extras_spec: Spec, stack: int) -> None:
        self.stack = stack
        specs = action_spec, extras_spec, obs_spec, obs_spec
        self._structure = tuple(leaf_specs(spec) for spec in specs)
        self.is_plain = not any(isinstance(self._structure[i], dict | tuple) for i in (0, 2))
        self.is_plain &= not self._structure[1]
        self.assemble = _assembler(self._structure)
        self.staged_bytes = HEADER
        action, extras = self._place("action", 0), self._place("extras", 1)
        self.step_bytes = self.row_bytes = self.staged_bytes
        obs, next_obs = self._place("obs", 2), self._place("next_obs", 3)
        self.fields = [*action, *extras, *obs, *next_obs]

        frames = []
        for now, then in zip(obs, next_obs, strict=True):
            if stack > 1 and now.shape[:1] != (stack,):
                raise ValueError(
                    f"With frame_stack={stack}, each observation must be a stack shaped "
                    f"[{stack}, ...], but {now.name} has shape {now.shape}. "
                    "Give the spec of the stacked observation."
                )
            frames.append((self.row_bytes, now.nbytes // stack, now.offset, then.offset))
            self.row_bytes += now.nbytes // stack
        self.row_bytes += -self.row_bytes % 4  # keeps every reward aligned
        self.frames = _table(frames, 4)
        columns = [
            Column(offset, size, stack, field.shape, field.dtype)
            for (offset, size, _, _), field in zip(frames, obs, strict=True)
        ]
        self.obs_columns = tree.from_leaves(self._structure[2], columns)
        self.step_columns = [
            Column(field.offset, field.nbytes, 1, field.shape, field.dtype)
            for field in (*action, *extras)
        ]

        sources = [(column.offset, column.frame_bytes, 1, 0) for column in self.step_columns]
        sources += [(*frame[:2], stack, late) for late in (0, 1) for frame in frames]
        self.reads = _table([(*s, f.offset - HEADER) for s, f in zip(sources, self.fields)], 5)  # noqa: B905
        self._outputs = [(f.shape, f.dtype, f.offset - HEADER) for f in self.fields]

        self.float_fields = [Field("reward", (), np.dtype(np.float32), REWARD)]
        self.float_fields += [field for field in self.fields if field.dtype.kind == "f"]
        self.floats = _table(
            [
                (f.offset, f.nbytes, f.dtype.itemsize, _EXPONENT_BITS[f.dtype.itemsize])
                for f in self.float_fields
            ],
            4,
        )

    def output(self, count: int) -> Array:
        """Bytes for `count` samples, each field's together."""
        return np.empty(count * (self.staged_bytes - HEADER), np.uint8)

    def unpack(self, block: Array, batch: tuple[int, ...]) -> Tree:
        """The action, extras, obs and next_obs in an output block."""
        count = math.prod(batch)
        arrays: list[Array] = [
            np.ndarray(batch + shape, dtype, block, count * place)
            for shape, dtype, place in self._outputs
        ]
        if self.is_plain:
            return arrays[0], {}, arrays[1], arrays[2]
        return self.assemble(iter(arrays))

    def flatten(self, action: Tree, extras: Tree, obs: Tree, next_obs: Tree) -> list[Array]:
        """The arrays of checked values, in the order of `fields`."""
        if self.is_plain:
            return [action, obs, next_obs]
        return tree.leaves((action, extras, obs, next_obs))

    def step_fields(self, reward: Array, action: Tree) -> list[tuple[int, Array]]:
        """Where in a row each of these contiguous `[row, ...]` arrays goes, and its bytes."""
        actions = zip(self.fields, tree.leaves(action), strict=False)
        return [(REWARD, _bytes(reward)), *((f.offset, _bytes(leaf)) for f, leaf in actions)]

    def frame_fields(self, obs: Tree, frame: int) -> list[tuple[int, Array]]:
        """The same for one frame of each stack."""
        places = zip(self.frames.tolist(), tree.leaves(obs), strict=True)
        return [(at, _bytes(of)[:, frame * size :][:, :size]) for (at, size, _, _), of in places]

    def _place(self, name: str, part: int) -> list[Field]:
        fields = []
        for leaf_name, spec in tree.named_leaves(self._structure[part], name):
            if spec.dtype.itemsize > _ALIGNMENT:
                raise TypeError(f"{leaf_name} has dtype {spec.dtype}. Use at most 64 bits.")
            fields.append(field := Field(leaf_name, spec.shape, spec.dtype, self.staged_bytes))
            self.staged_bytes += field.nbytes + -field.nbytes % _ALIGNMENT
        return fields


class Staging:
    """Room for `[*batch]` steps on their way in, and for what writing them changes.

    `views` are reward, terminated, truncated, and then each field. `rings` names the ring of each
    step, unless it is empty: then the rings take turns.
    """

    def __init__(self, layout: Layout, batch: tuple[int, ...]) -> None:
        self.steps = np.zeros((math.prod(batch), layout.staged_bytes), np.uint8)
        flags = [Field("", (), np.dtype(np.bool_), offset) for offset in (TERMINATED, TRUNCATED)]
        self.views = [
            self.steps[:, f.offset : f.offset + f.nbytes].view(f.dtype).reshape(*batch, *f.shape)
            for f in (layout.float_fields[0], *flags, *layout.fields)
        ]
        self.rings = np.zeros(0, np.int64)
        self.changed = np.empty(len(self.steps) * (layout.stack + 2), np.int64)
        self.weights = np.empty(len(self.changed))


def _assembler(structure: Tree) -> Callable[[Iterator[Array]], Tree]:
    """`tree.from_leaves` for one structure, which is then not examined again for each batch."""
    if isinstance(structure, dict):
        branches = [(key, _assembler(structure[key])) for key in sorted(structure)]
        return lambda leaves: {key: assemble(leaves) for key, assemble in branches}
    if isinstance(structure, tuple):
        parts = [_assembler(branch) for branch in structure]
        return lambda leaves: tuple([assemble(leaves) for assemble in parts])
    return next


def _bytes(values: Array) -> Array:
    return values.reshape(len(values), values.size // len(values)).view(np.uint8)


def _table(rows: list[Any], columns: int) -> Array:
    return np.array(rows, np.int64).reshape(-1, columns)
