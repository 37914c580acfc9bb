"""Recurrent policies: scores on tasks that need a memory, and speed beside RecurrentPPO.

A score is the median over seeds 0 to 2 of 100 episodes, with the task's preset.
"""

from _common import SEEDS, ZOO_CARTPOLE, print_setup, verdict  # isort: skip

import argparse
import sys
from pathlib import Path

import learning

sys.path.append(str(Path(__file__).parents[1]))  # for the module of these two ids
CARTPOLE, PENDULUM = (f"examples.no_velocity:{name}NoVel-v1" for name in ("CartPole", "Pendulum"))
POPGYM = [f"popgym:popgym-{name}Easy-v0" for name in ("RepeatPrevious", "RepeatFirst")]

# The most steps allowed, the score to reach, and sb3-contrib's published score.
TARGETS = {CARTPOLE: (200_000, 475, 500), PENDULUM: (None, -250, -218)}
OTHERS = [("a2c", CARTPOLE), ("pqn", CARTPOLE), ("dqn", CARTPOLE), ("sac", PENDULUM)]


def median_score(algorithm, env, recurrent):
    return learning.median_score(algorithm, env, SEEDS[:3], digits=2, recurrent=recurrent)


def scores(_arguments):
    met = []
    for env, (budget, target, published) in TARGETS.items():
        steps, score = median_score("ppo", env, "lstm")
        assert budget is None or steps <= budget, f"{env} took {steps} steps"
        met.append(verdict(f"  sb3-contrib {published}, keelrl", score, target))
        median_score("ppo", env, None)
    return met


def others(_arguments):
    for algorithm, env in OTHERS:
        median_score(algorithm, env, "gru")
    return []


def popgym(_arguments):
    for env in POPGYM:
        for recurrent in ("gru", None):
            median_score("ppo", env, recurrent)
    return []


def speed(arguments):
    """Both have an LSTM for the actor and one for the critic, and learn along whole rollouts."""
    from _contrib import DEFAULTS, race
    from sb3_contrib import RecurrentPPO

    zoo = {"recurrent_size": 64, "hidden": (64,), "activation": "relu", "normalize_obs": True}
    defaults = {"recurrent_size": 256, "rollout_steps": 128, "minibatch_size": 128}
    races = {
        "RL Zoo's settings": (DEFAULTS | ZOO_CARTPOLE | zoo, 2560),
        "RecurrentPPO's defaults": (DEFAULTS | defaults, 1280),
    }
    met = []
    for name, (given, steps) in races.items():
        settings = given | {"recurrent": "lstm", "sequence_length": given["rollout_steps"]}

        def peer(envs, network, size=given["recurrent_size"], **ppo):
            network |= {"lstm_hidden_size": size, "enable_critic_lstm": True}
            return RecurrentPPO("MlpLstmPolicy", envs, policy_kwargs=network, **ppo)

        met.append(
            race(name, peer, CARTPOLE, settings, steps=steps, turns=arguments.turns, target=10)
        )
    return met


def main():
    parts = {part.__name__: part for part in (scores, others, popgym, speed)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=parts, help="these parts")
    parser.add_argument("--turns", type=int, default=5, help="of each side in a race")
    arguments = parser.parse_args()
    print_setup("sb3-contrib", "popgym")
    verdicts = [met for name in arguments.only for met in parts[name](arguments)]
    return all(verdicts)


if __name__ == "__main__":
    raise SystemExit(not main())
