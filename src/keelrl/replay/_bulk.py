"""Fills an empty buffer at once, and reads a whole one back."""

from collections.abc import Iterable, Iterator

import numpy as np

from keelrl.records import Batch
from keelrl.replay._buffer import ReplayBuffer
from keelrl.replay._runs import Runs

_BYTES_AT_ONCE = 2**22
_PURPOSE = "Filling or reading a whole buffer at once"


def fill(buffer: ReplayBuffer, pieces: Iterable[Runs]) -> None:
    """Store runs in a buffer of one ring. Each takes `frame_stack` rows beside its steps."""
    for runs in pieces:
        buffer._host(_PURPOSE).storage.append_runs(runs)
        del runs  # so that the next piece is read into the same memory, which is in the cache
    buffer._picker.reset()


def capacity_to_split(source: ReplayBuffer, num_envs: int) -> int:
    """The least capacity of a buffer that `split_into_rings` can copy `source` into."""
    (rows,) = source._host(_PURPOSE).storage.filled()
    return int(-(-rows.stop // num_envs) + source.frame_stack) * num_envs


def split_into_rings(source: ReplayBuffer, target: ReplayBuffer) -> None:
    """Copy a buffer that `fill` filled into the rings of one with the same specs and stacks."""
    target._host(_PURPOSE).storage.split_into_rings(source._host(_PURPOSE).storage)
    target._picker.reset()


def clip_rewards(buffer: ReplayBuffer) -> None:
    buffer._host(_PURPOSE).storage.clip_rewards()


def all_transitions(buffer: ReplayBuffer) -> Iterator[Batch]:
    """Each transition once, as one step, in the order stored. The sampler is not disturbed."""
    storage = buffer._host(_PURPOSE).storage
    size = max(_BYTES_AT_ONCE // storage.layout.staged_bytes, 1)
    for ring in storage.filled():
        for start in range(ring.start, ring.stop, size):
            slots = storage.usable(np.arange(start, min(start + size, ring.stop)), 1)
            if len(slots):
                yield storage.read(slots, 1, buffer.gamma)
