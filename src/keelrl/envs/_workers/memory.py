"""The arrays that a pool and its workers share.

The memory has no name in any file system, so it goes with its last process however that ends.
"""

import mmap
import os
import secrets
import sys
import tempfile
from dataclasses import dataclass

import numpy as np

from keelrl import tree
from keelrl._processes import spare_copy
from keelrl.records import Array, Step
from keelrl.specs import Box, Composite, Spec, leaf_specs
from keelrl.tree import Tree

_CACHE_LINE = 64


class SharedMemory:
    """Made before the workers, which inherit it, and sized once they have reported their specs.

    `key` is a file descriptor, or on Windows the name of a mapping.
    """

    def __init__(self) -> None:
        self.key: int | str
        if sys.platform == "win32":
            self.key = f"keelrl-{secrets.token_hex(16)}"
        elif hasattr(os, "memfd_create"):  # unlike /dev/shm, not capped in a container
            with os.fdopen(os.memfd_create("keelrl"), "rb") as memory:
                self.key = spare_copy(memory.fileno())
        else:
            with tempfile.TemporaryFile() as file:
                self.key = spare_copy(file.fileno())

    def close(self) -> None:
        if isinstance(self.key, int):
            os.close(self.key)


@dataclass(frozen=True, slots=True)
class Exchange:
    """Views of the shared memory: actions go out, and the fields of a step come back."""

    actions: Tree
    obs: Tree
    final_obs: Tree
    reward: Array
    terminated: Array
    truncated: Array

    @classmethod
    def over(
        cls, key: int | str, obs_spec: Spec, action_spec: Spec, num_envs: int, rows: slice
    ) -> "Exchange":
        """The `rows` of a batch of `num_envs`. Every process works out the same layout."""
        flag = Box(0, 1, (), np.bool_)
        specs = leaf_specs(Composite([action_spec, obs_spec, obs_spec, Box(0, 1, ()), flag, flag]))
        leaves = tree.leaves(specs)
        offsets = [0]
        for leaf in leaves:
            offsets.append(
                offsets[-1] + -(-num_envs * leaf.low.nbytes // _CACHE_LINE) * _CACHE_LINE
            )
        memory = _map(key, offsets[-1])
        views = (
            np.ndarray((num_envs, *leaf.shape), leaf.dtype, memory, offset)[rows]
            for leaf, offset in zip(leaves, offsets, strict=False)
        )
        return cls(*tree.from_leaves(specs, views))

    def write(self, step: Step) -> None:
        tree.put(self.obs, ..., step.obs)
        tree.put(self.final_obs, ..., step.final_obs)
        self.reward[...] = step.reward
        self.terminated[...] = step.terminated
        self.truncated[...] = step.truncated

    def read(self) -> Step:
        return Step(
            obs=tree.copy(self.obs),
            reward=self.reward.copy(),
            terminated=self.terminated.copy(),
            truncated=self.truncated.copy(),
            final_obs=tree.copy(self.final_obs),
        )


def _map(key: int | str, size: int) -> mmap.mmap:
    if sys.platform == "win32":
        return mmap.mmap(-1, size, tagname=str(key))
    if os.fstat(int(key)).st_size < size:  # macOS lets some kinds of file be sized only once
        os.ftruncate(int(key), size)
    return mmap.mmap(int(key), size)
