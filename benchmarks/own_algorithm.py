"""examples/own_algorithm.py with its decorator and without: the whole loop, once it has started."""

from _common import print_setup, verdict  # isort: skip

import time
from pathlib import Path
from statistics import median

EXAMPLE = Path(__file__).parents[1] / "examples" / "own_algorithm.py"
STEPS, TURNS = 100, 9


def loaded(source):
    namespace = {"__name__": "example"}
    exec(compile(source, EXAMPLE, "exec"), namespace)
    namespace["train"](2)  # records and compiles
    return namespace["train"]


def main():
    print_setup()
    source = EXAMPLE.read_text(encoding="utf-8")
    assert source.count("@keelrl.capture\n") == 1
    seconds = {loaded(source): [], loaded(source.replace("@keelrl.capture\n", "")): []}
    for _ in range(TURNS):
        for train, times in seconds.items():
            started = time.perf_counter()
            train(STEPS)
            times.append(time.perf_counter() - started)
    captured, eager = (median(times) / STEPS for times in seconds.values())
    print(f"A step and four updates: {captured * 1e6:,.0f} us captured, {eager * 1e6:,.0f} eager")
    return verdict("Times the eager rate", eager / captured, 4)


if __name__ == "__main__":
    raise SystemExit(not main())
