"""Tiny tasks that need a memory, a mask or a nested action, and tools to look inside them."""

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from toys import Counter

from keelrl.algorithms import PPO
from keelrl.nn import ActorCritic
from keelrl.nn._cells import Cell
from keelrl.specs import Box


class Recall(gym.Env):
    """A coin is shown as -1 or 1, and then 0 for `wait` steps. Naming it at the last pays 1."""

    observation_space, action_space = spaces.Box(-1, 1, (1,)), spaces.Discrete(2)

    def __init__(self, wait=2, continuous=False):
        self.wait = wait
        if continuous:
            self.action_space = spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.coin, self.time = int(self.np_random.integers(2)), 0
        return np.float32([2 * self.coin - 1]), {}

    def step(self, action):
        self.time += 1
        is_over = self.time > self.wait
        is_right = (np.ravel(action)[0] > 0) == self.coin
        return np.zeros(1, np.float32), float(is_over and is_right), is_over, False, {}


class Locks(gym.Env):
    """Three steps with a random mask in the observation. An illegal action raises.

    The reward is the sum of the action's entries, so the highest legal values are the best.
    """

    def __init__(self, action_space=None):
        self.action_space = spaces.Discrete(4, start=-1) if action_space is None else action_space
        is_single = isinstance(self.action_space, spaces.Discrete)
        self.sizes = [self.action_space.n] if is_single else list(self.action_space.nvec)
        mask = spaces.Box(0, 1, (sum(self.sizes),), np.int8)
        self.observation_space = spaces.Dict(time=spaces.Box(0, 3, (1,)), action_mask=mask)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.observe(), {}

    def step(self, action):
        values = np.ravel(action - self.action_space.start)
        assert all(mask[value] for mask, value in zip(self.masks, values, strict=True))
        self.time += 1
        return self.observe(), float(np.sum(action)), False, self.time == 3, {}

    def observe(self):
        self.masks = [self.np_random.permutation(size) < (size + 1) // 2 for size in self.sizes]
        mask = np.concatenate(self.masks).astype(np.int8)
        return {"time": np.float32([self.time]), "action_mask": mask}


class Gripper(gym.Env):
    """One step: open as a coin says, and move to 3 or 5 by it. Tool 7 is best, but 9 is locked."""

    observation_space = spaces.Dict(coin=spaces.Discrete(2), action_mask=spaces.MultiBinary(5))
    action_space = spaces.Dict(
        move=spaces.Box(2, 6, (1,)),
        switches=spaces.Tuple([spaces.Discrete(2), spaces.Discrete(3, start=7)]),
    )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.coin = int(self.np_random.integers(2))
        return self.observe(), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        opens, tool = action["switches"]
        assert tool != 9
        miss = abs(action["move"][0] - (3 + 2 * self.coin))
        return self.observe(), float(opens == self.coin) + (tool == 7) - miss, True, False, {}

    def observe(self):
        return {"coin": self.coin, "action_mask": np.int8([1, 1, 1, 1, 0])}


class FromOne(Counter):
    """Shows 1, 2, 3 and ends on 4, all times `scale`. It notes its actions."""

    action_space = spaces.Box(-1000, 1000, (1,))

    def __init__(self, scale=1, ending="truncated"):
        super().__init__(3, ending)
        self.scale = scale

    def observe(self):
        return np.float32([self.scale * (self.count + 1)])


class Summer(Cell):
    """state' = state + observation."""

    gates = parts = 1

    def __init__(self):
        super().__init__(1, 1)
        self.from_input = torch.nn.Identity()

    def forward(self, projected, *state):
        return (state[0] + projected,)


def summing(policy=None):
    """A recurrent policy whose action and value are both the sum of its episode's observations."""
    if policy is None:
        specs = Box(0, 1000, (1,)), Box(-1000, 1000, (1,))
        policy = ActorCritic(*specs, hidden=(), recurrent="gru", recurrent_size=1)
    policy.encoder.cells = torch.nn.ModuleList([Summer(), Summer()])
    for (layer,), weight in ((policy.actor, 0.001), (policy.critic, 1)):
        layer.weight.data.copy_(torch.tensor([[0, weight]]))
    return policy


class Noting(PPO):
    """Learns nothing, and keeps each rollout and its samples in `notes`."""

    notes = None

    def learn(self, rollout):
        samples = self.estimate_advantages(rollout, self.config.gae_lambda, log_probs=True)
        type(self).notes.append((rollout, samples))
        return {}


# With these, and a critic of zeros, the targets are the plain discounted returns.
PLAIN = {
    **{"hidden": (), "gamma": 0.5, "gae_lambda": 1.0, "normalize_obs": False},
    **{"normalize_reward": False, "normalize_advantage": False},
}
