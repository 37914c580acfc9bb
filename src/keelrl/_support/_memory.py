"""The memory and the cores that this process may use."""

import atexit
import ctypes
import gc
import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath


def memory_limit(root: Path = Path("/")) -> int:
    """The machine's memory in bytes, or the share of it that a container or a scheduler gives."""
    if sys.platform == "win32":
        status = (ctypes.c_uint64 * 8)(64)  # MEMORYSTATUSEX starts with its own size
        ctypes.windll.kernel32.GlobalMemoryStatusEx(status)
        return int(status[1])
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    import resource

    if (address_space := resource.getrlimit(resource.RLIMIT_AS)[0]) > 0:  # as from ulimit -v
        limits.append(address_space)
    for file in _cgroup_limit_files(root):
        with suppress(OSError, ValueError):  # it is absent, or says "max"
            limits.append(int(file.read_bytes()))
    return min(limits)


def _cgroup_limit_files(root: Path) -> Iterator[Path]:
    """Those of our group and of each above it: SLURM limits the job, and runs a task far below."""
    lines = ["0::/", "0:memory:/"]
    with suppress(OSError):
        lines += os.fsdecode((root / "proc/self/cgroup").read_bytes()).splitlines()
    for line in lines:
        _, controllers, group = line.split(":", 2)
        if not controllers:
            mount, name = root / "sys/fs/cgroup", "memory.max"
        elif "memory" in controllers.split(","):
            mount, name = root / "sys/fs/cgroup" / controllers, "memory.limit_in_bytes"
        else:
            continue
        path = PurePosixPath(group.lstrip("/"))
        yield from (mount / each / name for each in (path, *path.parents))


def gigabytes(size: float) -> str:
    return f"{size / 1e9:,.1f} GB"


def collect_garbage_less() -> None:
    """torch and Numba make a million lasting objects, which each collection would go through."""
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
