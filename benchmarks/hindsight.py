"""Hindsight replay: its scores on two goal tasks, and its sampling beside Stable-Baselines3's.

Scores are medians over three seeds of the share of 100 episodes that end at their goal.
"""

from _common import SEEDS, print_setup, verdict  # isort: skip

import argparse
import runpy
import tempfile
import time
from pathlib import Path
from statistics import median

import gymnasium
import numpy as np

import keelrl
from keelrl.replay import Hindsight, ReplayBuffer

EXAMPLE = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "bit_flipping.py"))
FETCH = "gymnasium_robotics:FetchReach-v4"
EPISODE, BATCH, ROUNDS, CALLS = 50, 256, 15, 100


def success_rate(policy, env, seed):
    """Both tasks pay 0 at the goal, and -1 elsewhere."""
    successes = 0
    with keelrl.make_env(env) as batch:
        obs = batch.reset(seed=10_000 + seed)
        for _ in range(100):
            while not ((step := batch.step(policy.act(obs))).terminated | step.truncated)[0]:
                obs = step.obs
            obs, successes = step.obs, successes + int(step.reward[0] == 0)
    return successes / 100


def median_success(title, algorithm, env, seeds=SEEDS[:3], **settings):
    runs, rates = [], []
    for seed in seeds:
        with tempfile.TemporaryDirectory() as folder:
            runs.append(keelrl.train(algorithm, env, seed=seed, out=folder, **settings))
        rates.append(success_rate(runs[-1].policy, env, seed))
    seconds = median(run.train_seconds for run in runs)
    each = ", ".join(f"{rate:.2f}" for rate in rates)
    print(f"{title}: {runs[0].steps:,} steps, {seconds:.0f} s, {each}", flush=True)
    return median(rates)


def bits():
    task, settings = ("dqn", EXAMPLE["BitFlipping"]), EXAMPLE["SETTINGS"]
    with_it = median_success("15 bits", *task, hindsight="future", **settings)
    without = median_success("15 bits without hindsight", *task, **settings)
    return [
        verdict("15 bits, success", with_it, 0.9),
        verdict("15 bits without hindsight, success", without, 0.09, at_most=True),
    ]


def fetch():
    rate = median_success("FetchReach", "sac", FETCH, hindsight="future")
    return [verdict("FetchReach, success", rate, 0.95)]


class Reach(gymnasium.Env):
    """FetchReach's spaces and reward, with no simulator."""

    goal = gymnasium.spaces.Box(-np.inf, np.inf, (3,), np.float64)
    observation_space = gymnasium.spaces.Dict(
        observation=gymnasium.spaces.Box(-np.inf, np.inf, (10,), np.float64),
        achieved_goal=goal,
        desired_goal=goal,
    )
    action_space = gymnasium.spaces.Box(-1, 1, (4,))

    def compute_reward(self, achieved_goal, desired_goal, info):
        return -(np.linalg.norm(achieved_goal - desired_goal, axis=-1) > 0.05).astype(np.float32)


def filled_buffers(size, num_envs=20):
    """Each library's way to draw a batch of tensors, from the same `size` transitions."""
    from stable_baselines3 import HerReplayBuffer
    from stable_baselines3.common.vec_env import DummyVecEnv

    rng, env, shape = np.random.default_rng(0), Reach(), (EPISODE + 1, num_envs)
    spaces = env.observation_space, env.action_space
    track = {key: rng.random((*shape, *space.shape)) for key, space in spaces[0].items()}
    track["desired_goal"][:] = track["desired_goal"][0]
    obs, next_obs = ({key: x[part] for key, x in track.items()} for part in np.s_[:-1, 1:])
    action = rng.random((EPISODE, num_envs, 4), np.float32)
    reward = env.compute_reward(next_obs["achieved_goal"], next_obs["desired_goal"], {})
    ends = np.zeros((EPISODE, num_envs), bool)
    ends[-1] = True
    episodes = keelrl.Rollout(
        obs=obs,
        action=action,
        raw_action=None,
        reward=reward,
        terminated=np.zeros_like(ends),
        truncated=ends,
        next_obs=next_obs,
    )

    hindsight, rows = Hindsight(env.compute_reward), size + size // EPISODE
    ours = ReplayBuffer(rows, *spaces, num_envs=num_envs, hindsight=hindsight, seed=0)
    theirs = HerReplayBuffer(size, *spaces, DummyVecEnv([Reach]), device="cpu", n_envs=num_envs)
    for _ in range(size // EPISODE // num_envs):
        ours.extend(episodes)
        for t in range(EPISODE):
            now, then = ({key: x[t] for key, x in each.items()} for each in (obs, next_obs))
            infos = [{"TimeLimit.truncated": t == EPISODE - 1}] * num_envs
            theirs.add(now, then, action[t], reward[t], ends[t], infos)
    assert len(ours) == np.count_nonzero(theirs.ep_length) == size
    return {"keelrl": lambda: ours.sample(BATCH).to("cpu"), "SB3": lambda: theirs.sample(BATCH)}


def speed():
    """The libraries take turns, so that a slow spell falls on both."""
    ratios = {}
    for size in (10_000, 100_000, 1_000_000):
        samplers = filled_buffers(size)
        times = {name: [] for name in samplers}
        for _ in range(ROUNDS):
            for name, sample in samplers.items():
                started = time.perf_counter()
                for _ in range(CALLS):
                    sample()
                times[name].append((time.perf_counter() - started) / CALLS * 1e6)
        ours, theirs = map(median, times.values())
        ratios[size] = theirs / ours
        print(
            f"Sample {BATCH} of {size:,}: keelrl {ours:,.0f} us, SB3 {theirs:,.0f} us, "
            f"{ratios[size]:.1f} times",
            flush=True,
        )
    return [verdict("At the default size of 1,000,000, times SB3", ratios[1_000_000], 5)]


def main():
    parts = {part.__name__: part for part in (bits, fetch, speed)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts), help=f"of {', '.join(parts)}")
    chosen = [parts[name] for name in parser.parse_args().parts]
    print_setup("stable-baselines3", "gymnasium-robotics", "mujoco")
    return all([met for part in chosen for met in part()])  # noqa: C419, since all must run


if __name__ == "__main__":
    raise SystemExit(not main())
