"""The collector of several agents in this process, and what it shares with a cluster's."""

from abc import ABC, abstractmethod
from collections import deque
from typing import Any, TypeAlias

import numpy as np

from keelrl import tree
from keelrl._random import derive_seed
from keelrl.collector._agents.lineup import Lineup, sides_of
from keelrl.collector._agents.stream import GroupStream, Moves, joined
from keelrl.collector._collector import RECENT_EPISODES
from keelrl.collector._guard import warn_of_glitch
from keelrl.envs import RESTARTED, Env
from keelrl.records import Array, Step

# The moves of each group, and each agent's return in the games that ended.
Taken: TypeAlias = tuple[dict[str, Moves], list[list[float]]]


class MoveSource(ABC):
    """Where the training of several agents gets its moves.

    Attributes:
        steps: Steps of the games so far, over all environments. Turn-based, each is one move.
        episodes: Games that have ended.
    """

    def __init__(self, num_envs: int) -> None:
        self.steps = self.episodes = 0
        self._num_envs = num_envs
        self._metrics: dict[str, float] = {}
        self._recent_returns: deque[list[float]] = deque(maxlen=RECENT_EPISODES)
        self.agent_returns: Array | None = None  # each agent's mean over those games

    def take(self, steps: int, *, uniform: bool = False) -> dict[str, Moves]:
        """Take so many steps in each environment."""
        moves, returns = self._take(steps, uniform)
        self.steps += steps * self._num_envs
        self.episodes += len(returns)
        self._note_returns(returns)
        return moves

    def state_dict(self) -> dict[str, Any]:
        recent = list(self._recent_returns)
        return {"steps": self.steps, "episodes": self.episodes, "recent_returns": recent}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.steps, self.episodes = state["steps"], state["episodes"]
        self._recent_returns.clear()
        self._note_returns(state["recent_returns"])

    def _note_returns(self, returns: list[list[float]]) -> None:
        if returns:
            self._recent_returns.extend(returns)
            self.agent_returns = np.array(self._recent_returns).mean(0)

    @abstractmethod
    def _take(self, steps: int, uniform: bool) -> Taken: ...


class AgentCollector(MoveSource):
    """With past policies, half of the games have them on every side but one."""

    def __init__(self, env: Env, policy: Lineup, *, seed: int, **options: Any) -> None:
        super().__init__(env.num_envs)
        assert env.agents is not None
        self.env, self.policy, self._seed = env, policy, seed
        self._rng = np.random.default_rng(derive_seed(seed, "actions"))
        groups, teams = policy.current.groups, [policy.current, *filter(None, [policy.past])]
        self._streams = {
            name: GroupStream(
                agents,
                [env.agents.index(agent) for agent in agents],
                [team[agents[0]] for team in teams],
                env.num_envs,
                **options,
            )
            for name, agents in groups.items()
        }
        self._sides = sides_of(list(groups.values()), env.agents)
        shape = env.num_envs, len(env.agents)
        self._learns, self._open_returns = np.ones(shape, np.bool_), np.zeros(shape)
        self._has_warned = False
        self._start_games(seed)

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {
            "rng": self._rng.bit_generator.state,
            "env": self.env.state_dict(),
            "arrays": tree.leaves(tree.copy(self._arrays())),
            "streams": [stream.state_dict() for stream in self._streams.values()],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """New games start, unless the environments' own state was saved."""
        super().load_state_dict(state)
        if "rng" in state:
            self._rng.bit_generator.state = state["rng"]
            for stream, saved in zip(self._streams.values(), state["streams"], strict=True):
                stream.load_state_dict(saved)
        else:  # the state is a cluster's
            self._rng = np.random.default_rng(derive_seed(self._seed, f"actions {self.steps}"))
        if self.env.load_state_dict(state.get("env")):
            saved = tree.from_leaves(self._arrays(), state["arrays"])
            self._obs, self._learns, self._open_returns = tree.copy(saved)
        else:
            self._start_games(derive_seed(self._seed, f"resume at {self.steps}"))

    def _arrays(self) -> Any:
        return self._obs, self._learns, self._open_returns

    def _start_games(self, seed: int) -> None:
        self._obs = self.env.reset(seed=seed)
        self._is_mid_step = False
        for stream in self._streams.values():
            stream.start(self._obs)
        self._seat(np.arange(self.env.num_envs))

    def _seat(self, envs: Array) -> None:
        self._open_returns[envs] = 0
        if self.policy.past is not None:
            sides = self._sides[self._rng.integers(len(self._sides), size=len(envs))]
            self._learns[envs] = sides | (self._rng.random((len(envs), 1)) < 0.5)

    def _take(self, steps: int, uniform: bool) -> Taken:
        if self._is_mid_step:  # Ctrl-C or an error: where the games stand is not known
            self._start_games(derive_seed(self._seed, f"resume at {self.steps}"))
        self._is_mid_step = True
        moves: dict[str, list[Moves]] = {name: [] for name in self._streams}
        returns: list[list[float]] = []
        for _ in range(steps):
            actions: dict[str, Any] = {}
            for stream in self._streams.values():
                actions |= stream.act(self._obs, self._learns, uniform, self._rng)
            step = self.env.step(actions)
            self._obs, is_lost = step.obs, step.info.get(RESTARTED)
            for name, stream in self._streams.items():
                moves[name].append(stream.observe(step, is_lost))
            returns += self._finished_returns(step, is_lost)
        self._is_mid_step = False
        self._warn_of_glitches(self.steps // self.env.num_envs + steps)
        return {name: joined(parts) for name, parts in moves.items()}, returns

    def _finished_returns(self, step: Step, is_lost: Array | None) -> list[list[float]]:
        self._open_returns += step.final_obs["reward"]
        if not (ended := step.terminated | step.truncated).any():
            return []
        whole = ended if is_lost is None else ended & ~is_lost
        returns: list[list[float]] = self._open_returns[whole].tolist()
        self._seat(np.flatnonzero(ended))
        return returns

    def _warn_of_glitches(self, step: int) -> None:
        for name, stream in self._streams.items():
            if not self._has_warned and stream.guard and (outlier := stream.guard.outlier()):
                self._has_warned, agents = True, self.policy.current.groups[name]
                env, place = divmod(outlier.env, len(agents))
                where = f"{agents[place]} in environment {env}"
                warn_of_glitch(outlier, f"{where}, at step {step - outlier.steps_since:,}")
