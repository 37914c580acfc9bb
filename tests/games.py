"""Tiny PettingZoo games, and masked environments, whose answers can be worked out on paper."""

from typing import ClassVar
from unittest import mock

import gymnasium
import numpy as np
from gymnasium import spaces
from pettingzoo import AECEnv, ParallelEnv

from keelrl.envs import EnvSource


def repacked(source):
    """As another process would get it, without the changes that that makes to its registry."""
    with mock.patch.dict(gymnasium.registry):
        return EnvSource.unpack(source.pack("auto"))


def seen(*values):
    return np.array(values, np.float32)


class _Spaces:
    metadata: ClassVar = {}
    render_mode = None

    def observation_space(self, agent):
        return spaces.Box(-100, 100, (1,))

    def action_space(self, agent):
        return spaces.Discrete(2)


class Lifetimes(_Spaces, ParallelEnv):
    """Each agent plays from one time to another, sees the time, and is paid 1 for each step.

    By default a terminates after 1 step and b after 3. The agents in `truncated` are truncated
    instead. The state is ten times the time.
    """

    def __init__(self, spans=None, truncated=()):
        self.spans, self.truncated = spans or {"a": (0, 1), "b": (0, 3)}, truncated
        self.possible_agents = list(self.spans)
        self.resets, self.received = 0, []

    def reset(self, seed=None, options=None):
        self.time, self.resets = 0, self.resets + 1
        self.agents = self._playing()
        return {agent: seen(0) for agent in self.agents}, {agent: {} for agent in self.agents}

    def step(self, actions):
        assert set(actions) == set(self.agents)
        self.received.append(actions)
        self.time += 1
        self.agents = self._playing()
        shown = [agent for agent in self.spans if agent in actions or agent in self.agents]
        ended = [agent for agent in shown if agent not in self.agents]
        return (
            {agent: seen(self.time) for agent in shown},
            {agent: float(agent in actions) for agent in shown},
            {agent: agent in ended and agent not in self.truncated for agent in shown},
            {agent: agent in ended and agent in self.truncated for agent in shown},
            {agent: {"time": self.time} for agent in shown},
        )

    def state(self):
        return seen(10 * self.time)

    def _playing(self):
        return [agent for agent, (start, end) in self.spans.items() if start <= self.time < end]


def late_joiner():
    """a plays steps 1 and 2, and b plays steps 2 to 4, until a time limit."""
    return Lifetimes({"a": (0, 2), "b": (1, 4)}, truncated=("b",))


class Shapes(_Spaces, ParallelEnv):
    """One step, in which each agent sees a cue and is paid 1 for repeating it.

    small has 3 actions and sees its cue one-hot. large has 5 and sees it as an integer from 1 up.
    """

    def __init__(self):
        self.possible_agents = ["small", "large"]
        self.rng = np.random.default_rng()

    def observation_space(self, agent):
        return spaces.Box(0, 1, (3,)) if agent == "small" else spaces.Discrete(5, start=1)

    def action_space(self, agent):
        return spaces.Discrete(3 if agent == "small" else 5)

    def reset(self, seed=None, options=None):
        self.rng = self.rng if seed is None else np.random.default_rng(seed)
        self.agents = self.possible_agents[:]
        self.cues = {"small": int(self.rng.integers(3)), "large": int(self.rng.integers(5))}
        return self._observations(), {agent: {} for agent in self.agents}

    def step(self, actions):
        assert all(self.action_space(agent).contains(actions[agent]) for agent in self.agents)
        rewards = {agent: float(actions[agent] == cue) for agent, cue in self.cues.items()}
        self.agents = []
        flags = dict.fromkeys(rewards, True), dict.fromkeys(rewards, False)
        return self._observations(), rewards, *flags, {agent: {} for agent in rewards}

    def _observations(self):
        one_hot = np.eye(3, dtype=np.float32)[self.cues["small"]]
        return {"small": one_hot, "large": self.cues["large"] + 1}


class _Turns(_Spaces, AECEnv):
    def _begin(self, agents):
        self.agents = list(agents)
        self.rewards, self._cumulative_rewards = dict.fromkeys(agents, 0), dict.fromkeys(agents, 0)
        self.terminations = dict.fromkeys(agents, False)
        self.truncations = dict.fromkeys(agents, False)
        self.infos = {agent: {} for agent in agents}
        self.agent_selection = self.agents[0]

    def step(self, action):
        agent = self.agent_selection
        if self.terminations[agent] or self.truncations[agent]:
            self._was_dead_step(action)
            return
        self._cumulative_rewards[agent] = 0
        self._clear_rewards()
        self._move(agent, action)
        self._accumulate_rewards()


class Turns(_Turns):
    """Moves A, B, A pay (A, B) = (0, 0), (2, 0), (1, -1), and the game ends.

    A sees 10 and B sees 20, plus the number of moves that each has made. Give other `moves`, as
    pairs of the mover and the payments, for another game. The state is the number of moves.
    """

    def __init__(self, moves=(("A", (0, 0)), ("B", (2, 0)), ("A", (1, -1))), truncates=False):
        self.possible_agents, self.moves, self.truncates = ["A", "B"], moves, truncates

    def reset(self, seed=None, options=None):
        self._begin(self.possible_agents)
        self.played, self.agent_selection = [], self.moves[0][0]

    def observe(self, agent):
        return seen({"A": 10, "B": 20}[agent] + self.played.count(agent))

    def state(self):
        return seen(len(self.played))

    def _move(self, agent, action):
        self.rewards = dict(zip("AB", self.moves[len(self.played)][1], strict=True))
        self.played.append(agent)
        if len(self.played) < len(self.moves):
            self.agent_selection = self.moves[len(self.played)][0]
        else:
            (self.truncations if self.truncates else self.terminations).update(A=True, B=True)


class Nim(_Turns):
    """Two players take 1 to 3 stones in turn, as actions 0 to 2. Taking the last one wins 1.

    Leaving a multiple of 4 wins, so from 5 stones the first player wins by taking 1. The stones
    are seen one-hot, and taking too many raises. `mask` is "observation", "info" or "method".
    """

    metadata: ClassVar = {"name": "nim_v0", "render_modes": ["rgb_array"], "render_fps": 2}

    def __init__(self, stones=5, mask="observation", render_mode=None):
        self.possible_agents = ["first", "second"]
        self.start, self.mask, self.render_mode = stones, mask, render_mode
        if mask == "method":
            self.action_masks = self._legal

    def observation_space(self, agent):
        stones = spaces.Box(0, 1, (self.start + 1,))
        if self.mask != "observation":
            return stones
        return spaces.Dict(observation=stones, action_mask=spaces.Box(0, 1, (3,), np.int8))

    def action_space(self, agent):
        return spaces.Discrete(3)

    def reset(self, seed=None, options=None):
        self._begin(self.possible_agents)
        self.stones = self.start
        self._inform()

    def observe(self, agent):
        stones = np.eye(self.start + 1, dtype=np.float32)[self.stones]
        if self.mask != "observation":
            return stones
        return {"observation": stones, "action_mask": self._legal()}

    def render(self):
        """A white square of 8 pixels for each stone. Like many games, it needs its agents."""
        assert self.agents
        if self.render_mode != "rgb_array":
            return None
        picture = np.zeros((8, 8 * self.start, 3), np.uint8)
        picture[:, : 8 * self.stones] = 255
        return picture

    def _legal(self):
        return (np.arange(3) < self.stones).astype(np.int8)

    def _inform(self):
        if self.mask == "info":
            self.infos = {agent: {} for agent in self.agents}
            self.infos[self.agent_selection] = {"action_mask": self._legal()}

    def _move(self, agent, action):
        assert self._legal()[action], f"{agent} took {action + 1} of {self.stones} stones"
        self.stones -= action + 1
        self.agent_selection = other = "second" if agent == "first" else "first"
        if not self.stones:
            self.rewards = {agent: 1, other: -1}
            self.terminations = dict.fromkeys(self.agents, True)
        self._inform()


class Doors(gymnasium.Env):
    """At time t, door t % 3 is locked, and trying it raises. Door d pays d. It lasts 4 steps.

    The best return is 2 + 2 + 1 + 2. `mask` is "info", "method" or None.
    """

    metadata: ClassVar = {"render_modes": ["rgb_array"]}
    observation_space, action_space = spaces.Discrete(5), spaces.Discrete(3)

    def __init__(self, mask="info"):
        self.mask = mask
        if mask == "method":
            self.action_masks = self._legal

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.time, self._info()

    def step(self, action):
        assert self._legal()[action], f"door {action} is locked"
        self.time += 1
        return self.time, float(action), False, self.time == 4, self._info()

    def render(self):
        return np.full((8, 8, 3), self.time, np.uint8)

    def _legal(self):
        return [door != self.time % 3 for door in range(3)]

    def _info(self):
        return {"action_mask": self._legal()} if self.mask == "info" else {}
