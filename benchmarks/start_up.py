"""How long the README's first command takes as a whole process, on a cold cache and a warm one."""

from _common import print_setup, verdict  # isort: skip

import argparse
import os
import subprocess
import sys
import tempfile
import time
from statistics import median

TRAIN = "-m", "keelrl", "train", "ppo", "CartPole-v1"
IMPORT = "-c", "import torch"


def seconds(arguments, cache):
    variables = os.environ | {"NUMBA_CACHE_DIR": cache}
    with tempfile.TemporaryDirectory() as folder:  # the run is saved under the working directory
        started = time.perf_counter()
        command = [sys.executable, *arguments]
        done = subprocess.run(command, cwd=folder, env=variables, check=False, capture_output=True)
        if done.returncode:
            raise SystemExit(done.stderr.decode())
        return time.perf_counter() - started


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, default=5, help="times to run each command")
    turns = parser.parse_args().turns
    if turns < 1:
        parser.error("--turns must be at least 1")
    print_setup()
    times = {"import torch": [], "Cold cache": [], "Warm cache": []}
    bare, cold, warm = times.values()
    for _ in range(turns):
        with tempfile.TemporaryDirectory() as cache:
            cold.append(seconds(TRAIN, cache))
            warm.append(seconds(TRAIN, cache))
            bare.append(seconds(IMPORT, cache))
    for name, spent in times.items():
        print(f"{name:<14}{median(spent):>6.2f} s ({min(spent):.2f} to {max(spent):.2f})")
    met = [
        verdict("Seconds on a cold cache", median(cold), 25, at_most=True),
        verdict("Seconds on a warm cache", median(warm), 4, at_most=True),
    ]
    return all(met)


if __name__ == "__main__":
    raise SystemExit(not main())
