"""A library in a process of its own, which trains for one turn whenever it is sent a seed.

A library's module has `prepare(work)`, which returns `turn(seed)`. That trains a new agent, and
returns the steps, the gradient steps (None if the library does not tell) and the seconds.
"""

import contextlib
import importlib
import json
import os
import re
import subprocess
import sys
from pathlib import Path

from _works import Work


class Contender:
    def __init__(self, name, module, work, *, python=sys.executable, variables=None, pinned=True):
        self.name, self.work, self.pinned = name, work, pinned
        self.command = [python, __file__, module, json.dumps(work)]
        self.variables = os.environ | (variables or {})

    def __enter__(self):
        pipe = subprocess.PIPE
        self.process = subprocess.Popen(
            self.command, stdin=pipe, stdout=pipe, text=True, env=self.variables
        )
        if self.pinned:  # before its first turn, and so before a library counts the cores
            os.sched_setaffinity(self.process.pid, {max(os.sched_getaffinity(0))})
        return self

    def __exit__(self, *_):
        with contextlib.suppress(BrokenPipeError):
            self.process.stdin.close()
        self.process.wait()

    def turn(self, seed):
        """Steps a second."""
        with contextlib.suppress(BrokenPipeError):
            print(seed, file=self.process.stdin, flush=True)
        if not (answer := self.process.stdout.readline()):
            raise SystemExit(f"{self.name} ended with status {self.process.wait()}.")
        steps, updates, seconds = json.loads(answer)
        is_equal = steps == self.work.steps and updates in (None, self.work.updates(steps))
        assert is_equal, f"{self.name} did other work: {steps} steps, {updates} updates"
        return steps / seconds

    def peak_megabytes(self):
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return int(re.search(r"VmHWM:\s*(\d+)", status)[1]) * 1024 / 1e6


def serve(module, work):
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # the libraries print, some of them from C++
    turn = None
    for seed in sys.stdin:
        turn = turn or importlib.import_module(module).prepare(work)
        print(json.dumps(turn(int(seed))), file=answers, flush=True)


if __name__ == "__main__":
    serve(sys.argv[1], Work(*json.loads(sys.argv[2])))
