"""File descriptors, or on Windows handles, that a worker inherits."""

import os
import sys


def set_inheritable(handle: int, inheritable: bool) -> None:
    if sys.platform == "win32":
        os.set_handle_inheritable(handle, inheritable)
    else:
        os.set_inheritable(handle, inheritable)


def spare_copy(descriptor: int) -> int:
    """A duplicate that is none of the standard streams, even in a daemon that has closed those."""
    if sys.platform == "win32":
        return os.dup(descriptor)
    import fcntl

    return fcntl.fcntl(descriptor, fcntl.F_DUPFD_CLOEXEC, 3)
