"""Steps a second on five works, beside rejax, RLtools and Stable-Baselines3. Linux only.

Each contender has a process of its own, on one core with one thread, and an untimed first turn.
rejax and RLtools each need a virtual environment, and RLtools a C++ compiler and a BLAS:

    python3 -m venv ~/rejax && ~/rejax/bin/pip install -r benchmarks/rejax-requirements.txt
    python3 -m venv ~/rltools && ~/rltools/bin/pip install rltools==2.2.1
    python benchmarks/training_speed.py --rejax ~/rejax/bin/python --rltools ~/rltools/bin/python
"""

from _common import THREAD_VARIABLES, print_setup, verdict  # isort: skip

import argparse
import shutil
import sys
from contextlib import ExitStack
from importlib.util import find_spec
from pathlib import Path
from statistics import median

from _contender import Contender
from _works import WORKS

PEERS = {"rejax": "rejax", "rltools": "RLtools", "sb3": "Stable-Baselines3"}
TIMES_REJAX = {"W1": 1.3, "W2": 1.3, "W3": 1.2, "W4": 1.2, "W5": 1.0}
SB3_STEPS = {"W1": 2048, "W2": 16_384, "W3": 100, "W4": 500, "W5": 50}  # fewer, as it is slow
THREADED = "W2", "W5"

AVX2 = {
    "NUMBA_CPU_NAME": "haswell",
    "NUMBA_CPU_FEATURES": "+avx,+avx2,+fma,+bmi,+bmi2,+sse4.2,+popcnt",
    "NUMBA_CACHE_DIR": str(Path(__file__).with_name("__pycache__") / "avx2"),
    "ATEN_CPU_CAPABILITY": "avx2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    # The first flag does not reach YNNPACK, whose matrix products would go on using AVX-512. The
    # second hands them to oneDNN, which obeys its own limit above.
    "XLA_FLAGS": "--xla_cpu_max_isa=AVX2 --xla_cpu_experimental_ynn_fusion_type=",
}


def race(name, contenders, turns):
    """Print each contender's median rate and peak memory, and return the rates by name."""
    work = WORKS[name]
    print(f"\n{name}: {work.algorithm} on {work.env}", flush=True)
    rates = {contender: [] for contender in contenders}
    with ExitStack() as processes:
        for contender in contenders:
            processes.enter_context(contender).turn(0)  # imports and compiles
        for seed in range(1, turns + 1):  # in turns, so that a slow spell falls on all
            for contender in contenders:
                rates[contender].append(contender.turn(seed))
        for contender, rate in rates.items():
            spread = f"({min(rate):,.0f} to {max(rate):,.0f})"
            memory = f"{contender.peak_megabytes():,.0f} MB"
            print(f"  {contender.name:<22}{median(rate):>9,.0f} steps/s {spread:<24}{memory:>9}")
    return {contender.name: median(rate) for contender, rate in rates.items()}


def against_peers(name, pythons, turns, avx2):
    work, variables = WORKS[name], AVX2 if avx2 else {}
    contenders, matches = [], []

    def enter(label, module, work, python=sys.executable):
        contenders.append(Contender(label, module, work, python=python, variables=variables))

    enter("keelrl", "_keelrl", work)
    if "rejax" in pythons:
        enter("rejax", "_rejax", work, pythons["rejax"])
        matches.append(("keelrl", "rejax", 1.0 if avx2 else TIMES_REJAX[name]))
    if "rltools" in pythons and work.algorithm != "dqn":  # it has only continuous actions
        pendulum = work._replace(env="Pendulum-v1")
        where = "" if pendulum == work else " on Pendulum"
        if where:
            enter(f"keelrl{where}", "_keelrl", pendulum)
        enter(f"RLtools{where}", "_rltools", pendulum, pythons["rltools"])
        matches.append((f"keelrl{where}", f"RLtools{where}", 1.0))
    if "sb3" in pythons:
        enter("Stable-Baselines3", "_sb3", work._replace(steps=SB3_STEPS[name]))

    rates = race(name, contenders, turns)
    if "sb3" in pythons:
        print(
            f"{name}, times Stable-Baselines3: {rates['keelrl'] / rates['Stable-Baselines3']:.2f}"
        )
    return [
        verdict(f"{name}, times {peer}", rates[ours] / rates[peer], target)
        for ours, peer, target in matches
    ]


def against_one_thread(name, turns, avx2):
    work, variables = WORKS[name], AVX2 if avx2 else {}
    threaded = work._replace(settings=work.settings | {"threads": 2})
    two = variables | dict.fromkeys(THREAD_VARIABLES, "2")
    contenders = [
        Contender("keelrl, one thread", "_keelrl", work, variables=variables),
        Contender("keelrl, two threads", "_keelrl", threaded, variables=two, pinned=False),
    ]
    one_rate, two_rate = race(name, contenders, turns).values()
    gain = two_rate / one_rate
    if name in THREADED:
        return [verdict(f"{name}, times one thread", gain, 1.5)]
    print(f"{name}, times one thread: {gain:.2f}")
    return []


def peers_pythons(arguments):
    """The interpreter of each peer that will race. Prints why any other will not."""
    pythons = {}
    for peer, label in PEERS.items():
        python = sys.executable if peer == "sb3" else getattr(arguments, peer)
        if peer not in arguments.peers:
            print(f"Skipping {label}: it is not in --peers.")
        elif python is None:
            print(f"Skipping {label}: give its interpreter with --{peer} PYTHON.")
        elif peer == "sb3" and not find_spec("stable_baselines3"):
            print(f"Skipping {label}: it is not installed.")
        elif peer == "rltools" and arguments.avx2:
            print(f"Skipping {label}: it always compiles for the whole processor.")
        else:
            pythons[peer] = python
    return pythons


def interpreter(path):
    if not shutil.which(path):
        raise argparse.ArgumentTypeError(f"{path} is not a program")
    return path


def parse_arguments():
    layout = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=layout)
    add = parser.add_argument
    add("works", nargs="*", help="of W1 to W5; by default all, or with --threads W2 and W5")
    add("--rejax", type=interpreter, metavar="PYTHON", help="an interpreter that has rejax")
    add("--rltools", type=interpreter, metavar="PYTHON", help="an interpreter that has RLtools")
    add("--peers", nargs="*", choices=PEERS, default=list(PEERS), help="only these, or none")
    add("--turns", type=int, default=5, help="timed turns of each contender")
    add("--avx2", action="store_true", help="limit every side to AVX2")
    add("--threads", action="store_true", help="race keelrl's two threads against its one")
    arguments = parser.parse_args()
    if unknown := set(arguments.works) - set(WORKS):
        parser.error(f"there is no work {min(unknown)}; choose from {', '.join(WORKS)}")
    if arguments.turns < 1:
        parser.error("--turns must be at least 1")
    return arguments


def main():
    arguments = parse_arguments()
    print_setup("stable-baselines3")
    met = []
    if arguments.threads:
        for name in arguments.works or THREADED:
            met += against_one_thread(name, arguments.turns, arguments.avx2)
    else:
        pythons = peers_pythons(arguments)
        for name in arguments.works or WORKS:
            met += against_peers(name, pythons, arguments.turns, arguments.avx2)
    return all(met)


if __name__ == "__main__":
    raise SystemExit(not main())
