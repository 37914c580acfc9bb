"""A goal environment that random play almost never solves, learned with hindsight replay.

python examples/bit_flipping.py
keelrl train dqn examples/bit_flipping.py:BitFlipping --hindsight future
"""

import tempfile

import gymnasium
import numpy as np

import keelrl

SETTINGS = {
    "steps": 100_000,
    "num_envs": 16,
    "batch_size": 128,
    "updates_per_step": 0.1,
    "hidden": (256,),
    "learning_rate": 2e-3,
    "anneal": True,
    "gamma": 0.9,
    "target_every": 100,
    "dueling": True,
}


class BitFlipping(gymnasium.Env):
    """Turn one random row of bits into another, a flip at a time (Andrychowicz et al. 2017)."""

    def __init__(self, bits=15):
        self.bits = bits
        row = gymnasium.spaces.MultiBinary(bits)
        self.observation_space = gymnasium.spaces.Dict(
            observation=row, achieved_goal=row, desired_goal=row
        )
        self.action_space = gymnasium.spaces.Discrete(bits)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state, self.goal = self.np_random.integers(2, size=(2, self.bits), dtype=np.int8)
        self.flips = 0
        return self.observe(), {}

    def step(self, action):
        self.state[action] ^= 1
        self.flips += 1
        reward = float(self.compute_reward(self.state, self.goal, {}))
        terminated = bool(self.compute_terminated(self.state, self.goal, {}))
        return self.observe(), reward, terminated, self.flips == self.bits, {}

    def compute_terminated(self, achieved_goal, desired_goal, info):
        return (achieved_goal == desired_goal).all(-1)

    def compute_reward(self, achieved_goal, desired_goal, info):
        return self.compute_terminated(achieved_goal, desired_goal, info) - 1.0

    def observe(self):
        state, goal = self.state.copy(), self.goal.copy()
        return {"observation": state, "achieved_goal": state, "desired_goal": goal}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        run = keelrl.train("dqn", BitFlipping, hindsight="future", out=folder, **SETTINGS)
    # A failure returns -15. A perfect player needs 7.5 flips on average, and returns -6.5.
    print(f"Mean return: {keelrl.evaluate(run.policy, BitFlipping, episodes=100).mean_return:.1f}")
