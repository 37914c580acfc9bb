"""Runs a command on a new terminal, which Wine shows as a console, and prints what it drew."""

import fcntl
import os
import select
import struct
import subprocess
import sys
import termios

ROWS, COLUMNS = 24, 80

screen, terminal = os.openpty()
fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", ROWS, COLUMNS, 0, 0))
with subprocess.Popen(sys.argv[1:], stdin=terminal, stdout=terminal, stderr=terminal) as process:
    # Wine's console outlives the command, so the output has no end to wait for.
    while (has_drawn := select.select([screen], [], [], 1)[0]) or process.poll() is None:
        if has_drawn:
            sys.stdout.buffer.write(os.read(screen, 4096))
sys.exit(process.returncode)
