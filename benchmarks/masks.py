"""Action masks on Taxi: scores, illegal actions, and speed beside MaskablePPO.

A score is the median over seeds 0 to 2 of 100 episodes, with the preset.
"""

from _common import SEEDS, print_setup, verdict  # isort: skip

import argparse
import tempfile
from collections import Counter
from statistics import median

import gymnasium

import keelrl
from keelrl.training._presets import preset

TAXI = "Taxi-v4"


class CountActions(gymnasium.Wrapper):
    """Counts the legal and the illegal actions, by the mask of the state that they are taken in."""

    def __init__(self, counts):
        super().__init__(gymnasium.make(TAXI, disable_env_checker=True))
        self.counts = counts

    def reset(self, **arguments):
        obs, info = self.env.reset(**arguments)
        self.mask = info["action_mask"].copy()
        return obs, info

    def step(self, action):
        self.counts["legal" if self.mask[action] else "illegal"] += 1
        *result, info = self.env.step(action)
        self.mask = info["action_mask"].copy()
        return *result, info


class OfferMask(gymnasium.Wrapper):
    """MaskablePPO asks a method for the mask. This gives Taxi's own, without computing it again."""

    def __init__(self):
        super().__init__(gymnasium.make(TAXI, disable_env_checker=True))

    def reset(self, **arguments):
        obs, self.info = self.env.reset(**arguments)
        return obs, self.info

    def step(self, action):
        *result, self.info = self.env.step(action)
        return *result, self.info

    def action_masks(self):
        return self.info["action_mask"]


def score(algorithm):
    """A factory has no preset of its own, so Taxi's is passed on."""
    counts, runs, returns = Counter(), [], []
    settings = preset(algorithm, TAXI) | {"masked": True}

    def counted():
        return CountActions(counts)

    for seed in SEEDS[:3]:
        with tempfile.TemporaryDirectory() as folder:
            runs.append(keelrl.train(algorithm, counted, seed=seed, out=folder, **settings))
            returns.append(keelrl.evaluate(folder, counted, episodes=100, seed=seed).mean_return)
    assert counts.total() > sum(run.steps for run in runs), "some actions were not counted"
    seconds = median(run.train_seconds for run in runs)
    each = ", ".join(f"{value:.2f}" for value in returns)
    print(f"{algorithm} {TAXI}: {runs[0].steps:,} steps, {seconds:.0f} s, returns {each}")
    return [
        verdict("  Median return", median(returns), 7),
        verdict(f"  Illegal actions of {counts.total():,}", counts["illegal"], 0, at_most=True),
    ]


def scores(_arguments):
    return score("ppo") + score("dqn")


def speed(arguments):
    from _contrib import DEFAULTS, race
    from sb3_contrib import MaskablePPO

    def peer(envs, network, **ppo):
        return MaskablePPO("MlpPolicy", envs, policy_kwargs=network, **ppo)

    tuned = DEFAULTS | preset("ppo", TAXI)
    del tuned["steps"]
    races = {
        "MaskablePPO's defaults": (DEFAULTS | {"rollout_steps": 2048, "minibatch_size": 64}, 4096),
        "The preset's settings": (tuned, 16_384),
    }
    options = {"turns": arguments.turns, "target": 5, "peers_env": OfferMask}
    return [
        race(name, peer, TAXI, settings | {"masked": True}, steps=steps, **options)
        for name, (settings, steps) in races.items()
    ]


def main():
    parts = {part.__name__: part for part in (scores, speed)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=parts, help="these parts")
    parser.add_argument("--turns", type=int, default=5, help="of each side in a race")
    arguments = parser.parse_args()
    print_setup("sb3-contrib")
    verdicts = [met for name in arguments.only for met in parts[name](arguments)]
    return all(verdicts)


if __name__ == "__main__":
    raise SystemExit(not main())
