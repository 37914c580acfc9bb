"""The presets for Atari and MuJoCo, scored on whole episodes. Each takes up to half an hour."""

from _common import print_setup, verdict  # isort: skip

import argparse
from pathlib import Path
from statistics import median

import numpy as np

import keelrl

BREAKOUT_STEPS = {"ppo": 399_360, "a2c": 400_000, "dqn": 100_000}


def scores(algorithm, env, steps, seeds, out, **evaluation):
    found = []
    for seed in seeds:
        path = Path(out, f"{algorithm}-{env.removeprefix('ALE/')}-{seed}")
        if path.exists():
            run = keelrl.resume(path)
        else:
            run = keelrl.train(algorithm, env, steps=steps, seed=seed, out=path)
        assert run.steps == steps
        found.append(keelrl.evaluate(path, seed=seed, **evaluation).mean_return)
        print(
            f"{env}, seed {seed}: {found[-1]:,.1f} after {steps:,} steps "
            f"({run.mean_return:,.1f} over the last 100 training episodes)",
            flush=True,
        )
    return found


def random_score(env_id, games):
    rng, totals = np.random.default_rng(0), []
    with keelrl.make_env(env_id) as env:
        env.reset(seed=0)
        total = 0
        while len(totals) < games:
            step = env.step(env.action_spec.sample(1, rng=rng))
            total += step.reward[0]
            if step.terminated[0] or step.truncated[0]:
                totals.append(total)
                total = 0
    return float(np.mean(totals))


def breakout(algorithm, out):
    steps = BREAKOUT_STEPS[algorithm]
    (score,) = scores(algorithm, "ALE/Breakout-v5", steps, [0], out, episodes=48, sample=True)
    random = random_score("ALE/Breakout-v5", games=100)
    return verdict(f"Times the random score of {random:.2f}", score / random, 3)


def cheetah(out):
    found = scores("ppo", "HalfCheetah-v5", 999_424, range(3), out, episodes=16)
    return verdict("HalfCheetah's median", median(found), 1400)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=["breakout", "cheetah"])
    parser.add_argument("--algorithm", choices=BREAKOUT_STEPS, default="ppo", help="for breakout")
    parser.add_argument(
        "--out", default="runs/long", help="runs found here are finished, not redone"
    )
    arguments = parser.parse_args()
    print_setup("ale-py", "mujoco")
    if arguments.task == "breakout":
        raise SystemExit(not breakout(arguments.algorithm, arguments.out))
    raise SystemExit(not cheetah(arguments.out))
