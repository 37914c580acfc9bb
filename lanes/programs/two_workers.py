"""Two workers, from a script with no main guard, step and train a class that it defines."""

import os
import sys

import gymnasium
import numpy as np

import keelrl

print("The script has started.")


class ReportsItsProcess(gymnasium.Wrapper):
    def step(self, action):
        *outcome, _ = self.env.step(action)
        return *outcome, {"process": os.getpid()}


def make():
    return ReportsItsProcess(gymnasium.make("CartPole-v1"))


def play(source, workers, **options):
    with keelrl.make_env(source, num_envs=4, workers=workers, **options) as env:
        env.reset(seed=0)
        return [env.step(np.ones(4, int)) for _ in range(30)][-1]


apart, here = (play(make, workers, info_keys=["process"]) for workers in (2, 0))
assert len(set(apart.info["process"]) - {os.getpid()}) == 2
assert np.array_equal(apart.obs, here.obs)

# Given an id, each worker loads the kernels for itself.
assert np.array_equal(play("CartPole-v1", 2).obs, play("CartPole-v1", 0).obs)

run = keelrl.train("ppo", make, steps=1024, num_envs=4, workers=2, seed=0, out=sys.argv[1])
assert run.episodes > 0
