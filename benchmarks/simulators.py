"""Simulators that give tensors, on the CPU: speed, scores, and two learners against one.

python benchmarks/simulators.py [rsl_rl] [vmas] [learners] [quadrotor] [presets] [--gif FILE]
"""

from _common import SEEDS, print_setup, verdict  # isort: skip

import argparse
import json
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from statistics import median

import _rsl_rl

import keelrl

sys.path.append(str(Path(__file__).parents[1] / "examples"))

NUM_ENVS = 4096
# Isaac Lab's for its CartPole and its quadcopter, and for ANYmal on flat ground; rsl_rl's default.
NETWORKS = (32, 32), (64, 64), (128, 128, 128), (256, 256, 256)
NAVIGATION = "vmas:navigation"
# Those of TorchRL's tutorial on this task. Its minibatch is 400 steps, each of four agents.
TUTORIAL = {
    **{"steps": 60_000, "num_envs": 60, "rollout_steps": 100, "epochs": 30, "minibatch_size": 1600},
    **{"learning_rate": 3e-4, "anneal": False, "max_grad_norm": 1.0, "clip_range": 0.2},
    **{"gamma": 0.99, "gae_lambda": 0.9, "entropy_coef": 1e-4, "hidden": (256, 256)},
    **{"normalize_advantage": False, "normalize_obs": False, "normalize_reward": False},
    "value_coef": 1.0,
}
LEARNER_WORKS = {
    "PPO, 4,096 torch Pendulums": "ppo --backend torch --num-envs 4096 --steps 294912",
    "SAC, 4,096 torch Pendulums": "sac --backend torch --num-envs 4096 --steps 327680",
    "SAC, 2 compiled Pendulums, batch 256": (
        "sac --num-envs 2 --steps 2000 --batch-size 256 --updates-per-step 1"
    ),
}


def trained(algorithm, env, seed, **settings):
    with tempfile.TemporaryDirectory() as folder:
        return keelrl.train(algorithm, env, seed=seed, out=folder, **settings)


def rsl_rl():
    met = []
    for hidden in NETWORKS:
        with _rsl_rl.keelrl_turn(NUM_ENVS, hidden, "cpu") as turn:
            turns = turn, _rsl_rl.rsl_rl_turn(NUM_ENVS, hidden, "cpu")
            ours, theirs = _rsl_rl.steps_a_second(turns, NUM_ENVS, rounds=5)
        name = f"{hidden}: keelrl {ours:,.0f} and rsl_rl {theirs:,.0f} steps a second"
        met.append(verdict(name, ours / theirs, 2))
    return met


def vmas():
    import _torchrl_mappo

    def score(policy, seed):
        with keelrl.make_env(NAVIGATION, num_envs=1000) as env:
            return keelrl.evaluate(policy, env, episodes=1000, seed=seed).mean_return

    rows = []
    for seed in SEEDS[:3]:
        seconds, act = _torchrl_mappo.train_in_vmas("navigation", TUTORIAL, seed)
        runs = trained("mappo", NAVIGATION, seed), trained("mappo", NAVIGATION, seed, **TUTORIAL)
        rows.append([score(act, seed), seconds])
        rows[-1] += [x for run in runs for x in (score(run.policy, seed), run.train_seconds)]
        text = "TorchRL {:.2f} in {:.0f} s, keelrl {:.2f} in {:.0f} s, with TorchRL's settings "
        print(f"Seed {seed}: " + (text + "{:.2f} in {:.0f} s").format(*rows[-1]), flush=True)
    their_score, theirs, *ours = map(median, zip(*rows, strict=True))
    met = []
    for name, (our_score, seconds) in {"The preset": ours[:2], "Equal settings": ours[2:]}.items():
        met.append(verdict(f"{name}: score", our_score, round(their_score, 2)))
        met.append(verdict(f"{name}: TorchRL's time over keelrl's", theirs / seconds, 2))
    return met


def learners():
    """Each learner has one thread. Steps, batches and updates are the same in both.

    The clock starts after the first updates, in which one learner may wait for another to compile.
    """

    def seconds(count, work):
        launcher = "-m", "torch.distributed.run", "--master-addr=127.0.0.1", "--nproc-per-node=2"
        algorithm, *settings = work.split()
        with tempfile.TemporaryDirectory() as folder:
            command = "-m", "keelrl", "train", algorithm, "Pendulum-v1", *settings, "--out", folder
            options = "--hidden", "256", "256", "--threads", "1", "--log-every", "100"
            arguments = [sys.executable, *(launcher if count > 1 else ()), *command, *options]
            subprocess.run(arguments, capture_output=True, check=True)
            text = Path(folder, "metrics.jsonl").read_text(encoding="utf-8")
        first, *_, last = (line for line in map(json.loads, text.splitlines()) if line["updates"])
        return last["train_seconds"] - first["train_seconds"]

    return [
        verdict(name, median(seconds(1, work) / seconds(2, work) for _ in range(5)), 1.6)
        for name, work in LEARNER_WORKS.items()
    ]


def quadrotor(gif):
    from quadrotor import Hover, fly, share_hovering

    rows = []
    for seed in SEEDS[:3]:
        started = time.perf_counter()
        run = trained("ppo", Hover, seed)
        seconds, flights = time.perf_counter() - started, fly(run.policy)
        rows.append((seconds, share_hovering(*flights)))
        print(
            f"Seed {seed}: {rows[-1][1]:.1%} hover within 10 cm after {seconds:.0f} s", flush=True
        )
        if gif and not seed:
            draw_flights(flights[0][::3, :12], gif)
    seconds, share = map(median, zip(*rows, strict=True))
    return [verdict("Seconds", seconds, 300, at_most=True), verdict("Share hovering", share, 0.95)]


def draw_flights(states, path):
    from matplotlib import animation, pyplot
    from quadrotor import ARM, ATTITUDE, DT, PLACE, body_axes

    figure = pyplot.figure(figsize=(4.2, 4.2))
    axes = figure.add_axes((0, 0.03, 0.92, 0.92), projection="3d")

    def draw(frame):
        axes.clear()
        ticks = dict.fromkeys(("xticks", "yticks", "zticks"), (-1, 0, 1))
        limits = dict.fromkeys(("xlim", "ylim", "zlim"), (-1.2, 1.2))
        axes.set(title=f"12 flights to one point, {3 * DT * frame:.1f} s", **ticks, **limits)
        forward, left, _ = body_axes(states[frame, :, ATTITUDE])
        for flight, place in enumerate(states[frame, :, PLACE]):
            colour = f"C{flight}"
            axes.plot(*states[: frame + 1, flight, PLACE].T, color=colour, linewidth=0.6)
            for arm in (forward[flight] + left[flight], forward[flight] - left[flight]):
                ends = zip(place - ARM * arm, place + ARM * arm, strict=True)
                axes.plot(*ends, "o-", color=colour, markersize=3)

    movie = animation.FuncAnimation(figure, draw, frames=45)
    movie.save(path, animation.PillowWriter(fps=round(1 / (3 * DT))), dpi=80)


def presets():
    """The settings for many environments, on one seed each."""
    from quadrotor import Hover, fly, share_hovering

    works = ("ppo", "CartPole-v1"), ("ppo", "Pendulum-v1"), ("sac", "Pendulum-v1"), ("sac", Hover)
    for algorithm, env in works:
        is_classic = isinstance(env, str)
        run = trained(algorithm, env, 0, num_envs=NUM_ENVS, backend="torch")
        if is_classic:
            score = f"{env}: {keelrl.evaluate(run.policy, env).mean_return:.0f}"
        else:
            score = f"quadrotor: {share_hovering(*fly(run.policy)):.1%} hover"
        print(f"{algorithm} {score}, {run.steps:,} steps in {run.train_seconds:.0f} s", flush=True)
    return []


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help="only these")
    parser.add_argument("--gif", help="a file to draw the quadrotors' flights in")
    arguments = parser.parse_args()
    parts = {"rsl_rl": rsl_rl, "vmas": vmas, "learners": learners}
    parts |= {"quadrotor": partial(quadrotor, arguments.gif), "presets": presets}
    print_setup("rsl-rl-lib", "torchrl", "vmas")
    met = [each for name in arguments.parts or parts for each in parts[name]()]
    return all(met)


if __name__ == "__main__":
    raise SystemExit(not main())
