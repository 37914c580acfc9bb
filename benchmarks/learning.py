"""Scores of the presets: the median over five seeds of 100 episodes on Gymnasium's environments.

By default it runs the presets that have a target.
"""

from _common import SEEDS, print_setup, verdict  # isort: skip

import argparse
import tempfile
from statistics import median

import keelrl
from keelrl.training._presets import PRESETS

# The most steps allowed, the score to reach, and RL Zoo's published single run.
TARGETS = {
    ("ppo", "CartPole-v1"): (100_000, 495, "500"),
    ("a2c", "CartPole-v1"): (500_000, 490, "500"),
    ("pg", "CartPole-v1"): (500_000, 475, "none"),
    ("ppo", "Pendulum-v1"): (300_000, -180, "-172 at 100k"),
    ("ppo", "Acrobot-v1"): (1_000_000, -85, "-73.5"),
    ("dqn", "CartPole-v1"): (100_000, 475, "500"),
    ("dqn", "MountainCar-v0"): (150_000, -115, "-101"),
    ("sac", "Pendulum-v1"): (20_000, -170, "-157"),
    ("td3", "Pendulum-v1"): (20_000, -170, "-152"),
    ("pqn", "CartPole-v1"): (500_000, 475, "not compared"),
    ("tqc", "Pendulum-v1"): (20_000, -200, "not compared"),
    ("crossq", "Pendulum-v1"): (20_000, -200, "not compared"),
}
# long_runs.py, memory.py, masks.py, agents.py and hindsight.py score these.
ELSEWHERE = "atari", "mujoco", "CartPoleNoVel", "PendulumNoVel", "popgym", "Taxi"
ELSEWHERE += "connect_four", "FetchReach", "many_envs"
ONLINE = sorted({algorithm for algorithm, _ in TARGETS})  # offline_learning.py has the rest


def median_score(algorithm, env, seeds, *, digits=1, **settings):
    runs, scores = [], []
    for seed in seeds:
        with tempfile.TemporaryDirectory() as folder:
            runs.append(keelrl.train(algorithm, env, seed=seed, out=folder, **settings))
            scores.append(keelrl.evaluate(folder, episodes=100, seed=seed).mean_return)
    seconds = median(run.train_seconds for run in runs)
    each = ", ".join(f"{score:.{digits}f}" for score in scores)
    given = "".join(f", {name}={value}" for name, value in settings.items())
    print(
        f"{algorithm} {env}{given}: {runs[0].steps:,} steps, {seconds:.0f} s, "
        f"median {median(scores):.{digits}f} of {each}",
        flush=True,
    )
    return runs[0].steps, median(scores)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("algorithms", nargs="*", default=ONLINE, help="only these")
    parser.add_argument("--others", action="store_true", help="those with no target, on 3 seeds")
    arguments = parser.parse_args()
    print_setup()
    met = []
    for task in ((name, env) for name in arguments.algorithms for env in PRESETS[name]):
        if task not in TARGETS and arguments.others and not task[1].startswith(ELSEWHERE):
            median_score(*task, SEEDS[:3])
        elif task in TARGETS and not arguments.others:
            (budget, target, zoo), (steps, score) = TARGETS[task], median_score(*task, SEEDS)
            assert steps <= budget, f"{task} took {steps} steps"
            met.append(verdict(f"  RL Zoo {zoo}, keelrl", score, target))
    return all(met)


if __name__ == "__main__":
    raise SystemExit(not main())
