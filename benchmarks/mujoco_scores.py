"""Short runs of the MuJoCo presets, beside Stable-Baselines3's at the same steps.

It takes hours. Runs that it finds in --out are finished and not redone, so it can be stopped.
"""

from _common import print_setup  # isort: skip

import argparse
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path

from keelrl import experiments

ENVS = "HalfCheetah-v5", "Hopper-v5", "Walker2d-v5"
SEEDS = range(3)
EPISODES = 5
OFF_POLICY = {"steps": 30_000, "eval_every": 2000}
# The critics of TQC's and CrossQ's presets take 20 and 60 times the arithmetic of these.
# TQC's are then those behind the scores that sb3-contrib publishes.
SETTINGS = {
    "sac": OFF_POLICY,
    "td3": OFF_POLICY,
    "tqc": OFF_POLICY | {"num_critics": 2, "critic_hidden": (256, 256)},
    "crossq": OFF_POLICY | {"critic_hidden": (256, 256)},
    "ppo": {"steps": 204_800, "eval_every": 20_480},
}


def train_ours(algorithm, env, out, jobs):
    folder = out / algorithm / env
    if folder.exists():
        experiments.resume_seeds(folder, jobs=jobs, progress=True)
    else:
        options = {"out": folder, "jobs": jobs, "progress": True, "eval_episodes": EPISODES}
        experiments.train_seeds(algorithm, env, SEEDS, **options, **SETTINGS[algorithm])


def train_sb3(algorithm, env, seed, out):
    folder = out / f"sb3-{algorithm}" / env / f"seed-{seed}"
    if not (folder / "config.toml").exists():
        numbers = seed, SETTINGS[algorithm]["steps"], SETTINGS[algorithm]["eval_every"], EPISODES
        script = Path(__file__).with_name("_sb3_mujoco.py")
        command = [sys.executable, script, algorithm, env, *map(str, numbers), folder]
        subprocess.run(command, check=True)


def report(algorithm, out):
    """Prints its table, and draws its curves in `out`."""
    folders = [each for each in (out / algorithm, out / f"sb3-{algorithm}") if each.exists()]
    print(experiments.compare(*folders, metric="eval_return"), end="\n\n")
    picture = out / f"mujoco-{algorithm}.png"
    experiments.plot(*folders, metric="eval_return", intervals=True, out=picture)


def main(algorithms, peers, out, jobs):
    for algorithm, env in product(algorithms, ENVS):
        train_ours(algorithm, env, out, jobs)
    with ThreadPoolExecutor(jobs) as threads:
        list(threads.map(lambda run: train_sb3(*run, out), product(peers, ENVS, SEEDS)))
    for algorithm in algorithms:
        report(algorithm, out)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--algorithms", nargs="*", choices=SETTINGS, default=[*SETTINGS])
    parser.add_argument("--peers", nargs="*", choices=SETTINGS, default=[*SETTINGS])
    parser.add_argument("--out", type=Path, default=Path("runs/mujoco"))
    parser.add_argument("--jobs", type=int, default=2)
    print_setup("mujoco", "stable-baselines3", "sb3-contrib")
    main(**vars(parser.parse_args()))
