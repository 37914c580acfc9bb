"""Tiny environments whose right answers can be worked out on paper."""

import os
import threading
from typing import ClassVar

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Counter(gym.Env):
    """Observes its step index, pays 1 a step, and ends after `length` steps."""

    observation_space = spaces.Box(0, 1000, (1,))
    action_space = spaces.Discrete(2)

    def __init__(self, length=3, ending="truncated"):
        self.length, self.ending = length, ending
        self.actions = []
        self.closed = False

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.count = 0
        return self.observe(), {"count": 0}

    def step(self, action):
        self.actions.append(action)
        self.count += 1
        over = self.count == self.length
        terminated, truncated = (
            over and self.ending == kind for kind in ("terminated", "truncated")
        )
        return self.observe(), 1.0, terminated, truncated, {"count": self.count}

    def observe(self):
        return np.array([self.count], np.float32)

    def close(self):
        self.closed = True


class Tampered(Counter):
    """A Counter whose `at`-th step goes through `tamper`, as a list of the five results."""

    def __init__(self, tamper, at=1):
        super().__init__()
        self.tamper, self.at = tamper, at

    def step(self, action):
        result = super().step(action)
        return self.tamper(*result) if len(self.actions) == self.at else result


class Levels(Counter):
    """Has methods and an attribute for `Env.call`."""

    level = 0

    def set_level(self, level, name=None):
        self.level = level() if callable(level) else level
        return name

    def pid(self):
        return os.getpid()

    def fail(self):
        raise KeyError("lava")

    def lock(self):
        return threading.Lock()


class Guess(gym.Env):
    """One-step episodes: a coin is tossed and `show`n, and the action is paid by `pay`."""

    def __init__(self, observation_space, show, action_space=None, pay=None):
        self.observation_space, self.show = observation_space, show
        self.action_space = spaces.Discrete(2) if action_space is None else action_space
        self.pay = pay or (lambda coin, action: float(action == coin))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.coin = int(self.np_random.integers(2))
        return self.show(self.coin), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        return self.show(self.coin), self.pay(self.coin, action), True, False, {}


def batch_of(*envs):
    """A factory that hands out these environments, one after another."""
    return iter(envs).__next__


class Thrifty(Counter):
    """A Counter that shows every observation in the same array."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.buffer = np.zeros(1, np.float32)

    def observe(self):
        self.buffer[0] = self.count
        return self.buffer


class Counters(gym.vector.VectorEnv):
    """Counters of lengths 3 and 5, batched by hand, which reset within the step."""

    num_envs = 2
    single_observation_space, single_action_space = Counter.observation_space, Counter.action_space

    def __init__(self, key="final_obs", ending="truncated", mode="SameStep", keep=np.copy):
        self.metadata = {"autoreset_mode": gym.vector.AutoresetMode(mode)} if mode else {}
        self.key, self.ending, self.keep = key, ending, keep

    def reset(self, *, seed=None, options=None):
        self.counts = np.zeros((2, 1), np.float32)
        return self.counts, {}

    def step(self, actions):
        self.counts += 1
        over = self.counts[:, 0] == [3, 5]
        info = {self.key: self.keep(self.counts)} if self.key and over.any() else {}
        self.counts[over] = 0
        endings = (over & (self.ending == kind) for kind in ("terminated", "truncated"))
        return self.counts, np.ones(2), *endings, info


class Walk(gym.Env):
    """A small image that follows the seed and every action, in one array that it reuses."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 1000}  # noqa: RUF012
    render_mode = "rgb_array"
    action_space = spaces.Box(-1, 1, (1,))

    def __init__(self, length, is_nested=False, reuses=False):
        self.length, self.is_nested, self.reuses = length, is_nested, reuses
        image = spaces.Box(0, 255, (2, 2, 3), np.uint8)
        nested = spaces.Dict(image=image, count=spaces.Discrete(9))
        self.observation_space = nested if is_nested else image
        self.image, self.calls = np.zeros((2, 2, 3), np.uint8), []

    def reset(self, *, seed=None, options=None):
        super().reset(seed=self.length if not self.calls else None)
        self.calls.append("reset")
        self.count = 0
        return self.observe(0), {"count": 0}

    def step(self, action):
        self.calls.append(float(action[0]))
        self.count += 1
        is_over, is_even = self.count == self.length, self.calls.count("reset") % 2 == 0
        reward, info = 3 * float(action[0]) + self.count, {"count": self.count}
        return self.observe(action[0]), reward, is_over and is_even, is_over and not is_even, info

    def observe(self, push):
        self.image[:] = self.np_random.integers(50, 150, (2, 2, 3)) + int(20 * push)
        image = self.image if self.reuses else self.image.copy()
        return {"image": image, "count": self.count} if self.is_nested else image

    def render(self):
        return np.full((2, 2, 3), len(self.calls), np.uint8)


NESTED = spaces.Dict(
    push=spaces.Box(-1, 1, (2,)),
    parts=spaces.Tuple(
        [spaces.Discrete(3, start=-1), spaces.MultiBinary(2), spaces.MultiDiscrete([2, 4])]
    ),
)


class Echo(gym.Env):
    """Observes its last action, for two steps."""

    metadata: ClassVar = {"render_modes": ["rgb_array"]}
    observation_space = action_space = NESTED

    def reset(self, *, seed=None, options=None):
        self.time = 0
        bits = np.zeros(2, np.int8)
        return {"push": np.zeros(2, np.float32), "parts": (0, bits, np.zeros(2, np.int64))}, {}

    def step(self, action):
        assert NESTED.contains(action)
        self.time += 1
        return action, 1.0, False, self.time == 2, {}

    def render(self):
        return np.zeros((2, 2, 3), np.uint8)


PLACE = spaces.Box(-9, 9, (1,))


class Line(gym.Env):
    """It walks 0, 1, 2, 3 until a time limit, and never reaches its goal of 9."""

    observation_space = spaces.Dict(observation=PLACE, achieved_goal=PLACE, desired_goal=PLACE)
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.place = 0
        return self.observe(), {}

    def step(self, action):
        self.place += 1
        return self.observe(), -1.0, False, self.place == 3, {}

    def observe(self):
        place = np.float32([self.place])
        return {"observation": place, "achieved_goal": place, "desired_goal": np.float32([9])}

    def compute_reward(self, achieved_goal, desired_goal, info):
        return self.compute_terminated(achieved_goal, desired_goal, info) - 1.0

    def compute_terminated(self, achieved_goal, desired_goal, info):
        return (achieved_goal == desired_goal).all(-1)
