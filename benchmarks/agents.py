"""Several agents: MAPPO beside TorchRL's, a task that needs talking, and self-play.

Scores are medians over three seeds. Name the parts to run, or none for all.
"""

from _common import SEEDS, print_setup, verdict  # isort: skip

import argparse
import tempfile
import time
from statistics import median

import keelrl
from keelrl.training._presets import preset

SPREAD, SPEAKER = "mpe2.simple_spread_v4", "mpe2.simple_speaker_listener_v4"
CONNECT_FOUR = "pettingzoo.classic.connect_four_v3"
# Those of TorchRL's multi-agent PPO tutorial, in keelrl's names. It has 6,000 steps in a rollout,
# and 400 steps of 3 agents in a minibatch.
TUTORIAL = {
    **{"num_envs": 60, "rollout_steps": 100, "minibatch_size": 1200, "epochs": 30},
    **{"hidden": (256, 256), "learning_rate": 3e-4, "anneal": False, "max_grad_norm": 1.0},
    **{"gamma": 0.9, "gae_lambda": 0.9, "clip_range": 0.2, "entropy_coef": 1e-4},
}


def trained(algorithm, env, seed, **settings):
    with tempfile.TemporaryDirectory() as folder:
        return keelrl.train(algorithm, env, seed=seed, out=folder, **settings)


def score(policy, env, seed):
    return keelrl.evaluate(policy, env, episodes=200, seed=seed).mean_return


def spread():
    """Each library with its own settings, at equal steps. Then a short race at keelrl's."""
    import _torchrl_mappo
    from mpe2.simple_spread_v4 import parallel_env

    ours = {"anneal": False, "max_grad_norm": 0.5} | preset("mappo", "simple_spread_v4")
    rows = []
    for seed in SEEDS[:3]:
        run = trained("mappo", SPREAD, seed)
        seconds, act = _torchrl_mappo.train(parallel_env, TUTORIAL | {"steps": run.steps}, seed)
        scores = score(run.policy, SPREAD, seed), score(act, SPREAD, seed)
        rows.append((*scores, run.train_seconds, seconds, seconds / run.train_seconds))
        text = "scores {:.1f} and {:.1f}, in {:.0f} s and {:.0f} s".format(*rows[-1])
        print(f"Seed {seed}, {run.steps:,} steps, keelrl and TorchRL: {text}", flush=True)
    our_score, their_score, _, _, ratio = map(median, zip(*rows, strict=True))

    ratios, shares, steps = [], [], 6000
    for seed in SEEDS[:3]:
        seconds = trained("mappo", SPREAD, seed, steps=steps).train_seconds
        ratios.append(
            _torchrl_mappo.train(parallel_env, ours | {"steps": steps}, seed)[0] / seconds
        )
        shares.append(seconds_alone(parallel_env(), steps) / seconds)
    print(f"Both with keelrl's settings: {median(ratios):.2f} times as fast")
    print(f"The game's own step and state alone would take {median(shares):.0%} of keelrl's time")
    return [
        verdict("simple_spread's score", our_score, round(their_score, 2)),
        verdict("TorchRL's time over keelrl's", ratio, 5),
    ]


def seconds_alone(game, steps):
    started = time.perf_counter()
    game.reset(seed=0)
    for _ in range(steps):
        if not game.agents:
            game.reset()
        game.step(dict.fromkeys(game.agents, 1))
        game.state()
    return time.perf_counter() - started


def speaker():
    """The listener must do much worse when the speaker talks at random."""
    rows = []
    for seed in SEEDS[:3]:
        policy = trained("mappo", SPEAKER, seed).policy
        babbling = {"speaker_0": "random", "listener_0": policy["listener_0"]}
        at_random = dict.fromkeys(babbling, "random")
        rows.append([score(players, SPEAKER, seed) for players in (policy, babbling, at_random)])
        text = "{:.1f}, with a random speaker {:.1f}, both random {:.1f}".format(*rows[-1])
        print(f"Seed {seed}: {text}", flush=True)
    together, babbling, _ = map(median, zip(*rows, strict=True))
    return [verdict("speaker-listener's score", together, round(babbling / 2, 2))]


def connect_four():
    rows = []
    for seed in SEEDS[:3]:
        started = time.perf_counter()
        policy = trained("ppo", CONNECT_FOUR, seed).policy
        minutes = (time.perf_counter() - started) / 60
        games = keelrl.evaluate(policy, CONNECT_FOUR, opponent="random", episodes=2000, seed=seed)
        rows.append((*games.win_rates.values(), minutes))
        print(f"Seed {seed}: " + "{:.1%} first, {:.1%} second, {:.1f} min".format(*rows[-1]))
    first, second, minutes = map(median, zip(*rows, strict=True))
    return [
        verdict("Wins as the first player, %", 100 * first, 95),
        verdict("Wins as the second player, %", 100 * second, 95),
        verdict("Minutes", minutes, 10, at_most=True),
    ]


if __name__ == "__main__":
    parts = {part.__name__: part for part in (spread, speaker, connect_four)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(parts))
    chosen = parser.parse_args().parts or parts
    print_setup("pettingzoo", "mpe2", "torchrl")
    verdicts = [met for name in chosen for met in parts[name]()]
    raise SystemExit(not all(verdicts))
