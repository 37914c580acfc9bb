"""Finds room for a buffer's rows, or says at once that there is none."""

import os
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np

from keelrl._storage import explaining_write_failures
from keelrl._support import gigabytes, memory_limit
from keelrl.records import Array


def require_memory(needed: int, other_remedy: str) -> None:
    if needed > (limit := memory_limit()):
        raise MemoryError(
            f"This replay buffer needs {gigabytes(needed)} of memory, but this process may use "
            f"{gigabytes(limit)}. Lower its capacity{other_remedy}."
        )


def allocate(shape: tuple[int, int], mmap_dir: Path | None, *, beside: int) -> Array:
    """Zeroed bytes. `beside` more will be needed in memory wherever these are kept.

    The system hands out memory on first use, so without a check the failure would come hours in.
    """
    size = shape[0] * shape[1]
    remedy = "" if mmap_dir else ", or keep it in a memory-mapped file by setting mmap_dir"
    require_memory(beside + (0 if mmap_dir else size), remedy)
    if mmap_dir is None:
        return np.zeros(shape, np.uint8)

    with explaining_write_failures(mmap_dir):
        mmap_dir.mkdir(parents=True, exist_ok=True)
    if size > (free := shutil.disk_usage(mmap_dir).free):
        raise OSError(
            f"This replay buffer needs {gigabytes(size)}, but {mmap_dir} has {gigabytes(free)} "
            "free. Lower its capacity, or choose another disk."
        )
    # The file has no name, or loses it on closing, so even a killed process leaves nothing behind.
    with explaining_write_failures(mmap_dir), tempfile.TemporaryFile(dir=mmap_dir) as file:
        if sys.platform == "linux":  # a write to a hole on a full disk would be a bus error
            os.posix_fallocate(file.fileno(), 0, size)
        return np.asarray(np.memmap(file, np.uint8, "r+", shape=shape))
