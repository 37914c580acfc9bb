"""The collector of several agents in this process, and what it shares with a cluster's."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from keelrl import tree
from keelrl._arrays import saved
from keelrl._capture import load_rng_state, rng_state
from keelrl._random import derive_seed
from keelrl.collector._acting import action_rng
from keelrl.collector._agents.lineup import Lineup, sides_of
from keelrl.collector._agents.lockstep import LockstepStream
from keelrl.collector._agents.stream import GroupStream, Moves, joined
from keelrl.collector._device import EndedEpisodes
from keelrl.collector._episodes import Episodes, OpenEpisodes
from keelrl.collector._guard import warn_of_glitch
from keelrl.collector._tally import Tally
from keelrl.envs import RESTARTED, Env
from keelrl.records import Array, Step

# The moves of each group, and the games that ended.
Taken: TypeAlias = tuple[dict[str, Moves], Episodes]


class MoveSource(Tally, ABC):
    """Where the training of several agents gets its moves.

    Its steps are those of the games, and its episodes are games. Turn-based, a step is one move.
    """

    _device: Any = None  # of the moves' tensors

    def __init__(self, num_envs: int) -> None:
        super().__init__()
        self._num_envs = num_envs
        self.agent_returns: Array | None = None  # each agent's mean over the recent games

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._average_returns()

    def take(self, steps: int, *, uniform: bool = False, settles: bool = True) -> dict[str, Moves]:
        """Take so many steps in each environment."""
        moves, ended = self._take(steps, uniform)
        self._count_steps(steps * self._num_envs)
        self._count_episodes(ended)
        if settles:
            self._settle()
        return moves

    def _settle(self) -> None:
        before = self.episodes
        super()._settle()
        if self.episodes > before:
            self._average_returns()

    def _average_returns(self) -> None:
        if self._recent.returns:
            self.agent_returns = np.array(self._recent.returns).mean(0)

    @abstractmethod
    def _take(self, steps: int, uniform: bool) -> Taken: ...


class AgentCollector(MoveSource):
    """With past policies, half of the games have them on every side but one."""

    def __init__(
        self, env: Env, policy: Lineup, *, seed: int, info_keys: Sequence[str] = (), **options: Any
    ) -> None:
        super().__init__(env.num_envs)
        assert env.agents is not None
        self.env, self.policy, self._seed = env, policy, seed
        self._device = env.device
        self._rng = action_rng(derive_seed(seed, "actions"), env, policy.current.device)
        groups, teams = policy.current.groups, [policy.current, *filter(None, [policy.past])]
        self._streams: dict[str, Any] = {
            name: (GroupStream if env.device is None else LockstepStream)(
                agents,
                [env.agents.index(agent) for agent in agents],
                [team[agents[0]] for team in teams],
                env,
                **options,
            )
            for name, agents in groups.items()
        }
        self._sides = sides_of(list(groups.values()), env.agents)
        shape = env.num_envs, len(env.agents)
        self._learns = np.ones(shape, np.bool_)
        self._open = OpenEpisodes(shape, info_keys, env.device)
        if env.device is not None:
            self._ended = EndedEpisodes(self._open, options["capture"])
            env._settle()  # which tells it to put off its own warnings from now on
        self._has_warned = False
        self._start_games(seed)

    def state_dict(self) -> dict[str, Any]:
        env_state = self.env.state_dict()
        return super().state_dict() | {
            **rng_state(self._rng),
            "env": env_state,
            **({} if env_state is None else self._open.state_dict()),
            "arrays": list(map(saved, tree.leaves(self._arrays()))),
            "streams": [
                stream.state_dict() | (stream.noise.state_dict() if stream.noise else {})
                for stream in self._streams.values()
            ],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """New games start, unless the environments' own state was saved."""
        super().load_state_dict(state)
        if "rng" in state:
            load_rng_state(self._rng, state)
            for stream, own in zip(self._streams.values(), state["streams"], strict=True):
                stream.load_state_dict(own)
                if stream.noise:
                    stream.noise.load_state_dict(own)
        else:  # the state is a cluster's, or another learner's
            seed = derive_seed(self._seed, f"actions {self.steps}")
            self._rng = action_rng(seed, self.env, self.policy.current.device)
        if self.env.load_state_dict(state.get("env")):
            arrays = tree.from_leaves(self._arrays(), state["arrays"])
            self._obs, self._learns, returns = tree.copy(arrays)
            self._open.load_state_dict(state, returns)
        else:
            self._start_new_episodes()

    def _settle(self) -> None:
        if self._device is not None:
            for stream in self._streams.values():
                stream.watch.settle(self._steps_of_each(self.env.num_envs))
            self._count_episodes(self._ended.settle())
        self._metrics = self.env._settle() or self._metrics
        super()._settle()

    def _start_new_episodes(self) -> None:
        self._start_games(derive_seed(self._seed, f"resume at {self.steps}"))

    def _arrays(self) -> Any:
        return self._obs, self._learns, self._open.returns

    def _start_games(self, seed: int) -> None:
        self._obs = self.env.reset(seed=seed)
        self._is_mid_step = False
        for stream in self._streams.values():
            stream.start(self._obs)
            if stream.noise:
                stream.noise.drop()
        self._open.clear()
        self._seat(np.arange(self.env.num_envs))

    def _seat(self, envs: Array) -> None:
        if self.policy.past is not None:
            sides = self._sides[self._rng.integers(len(self._sides), size=len(envs))]
            self._learns[envs] = sides | (self._rng.random((len(envs), 1)) < 0.5)

    def _take(self, steps: int, uniform: bool) -> Taken:
        if self._is_mid_step:  # Ctrl-C or an error: where the games stand is not known
            self._start_new_episodes()
        self._is_mid_step = True
        moves: dict[str, list[Moves]] = {name: [] for name in self._streams}
        games = Episodes()
        for _ in range(steps):
            actions: dict[str, Any] = {}
            for stream in self._streams.values():
                if stream.noise and not uniform:
                    stream.noise.take(1, steps, self._rng)
                actions |= stream.act(self._obs, self._learns, uniform, self._rng)
            step = self.env.step(actions)
            self._obs, is_lost = step.obs, step.info.get(RESTARTED)
            for name, stream in self._streams.items():
                moves[name].append(stream.observe(step, is_lost))
            self._count_games(step, games)
        self._is_mid_step = False
        self._warn_of_glitches(self._steps_of_each(self.env.num_envs) + steps)
        return {name: joined(parts) for name, parts in moves.items()}, games

    def _count_games(self, step: Step, games: Episodes) -> None:
        reward, ended = step.final_obs["reward"], step.terminated | step.truncated
        if self._device is not None:
            self._ended.start()
            self._ended.read_info(step)
            self._ended.note(reward[None], ended[None])
            return
        self._open.add(reward, step, games)
        if ended.any():
            self._seat(np.flatnonzero(ended))

    def _warn_of_glitches(self, step: int) -> None:
        for stream in self._streams.values():
            if not self._has_warned and stream.guard and (outlier := stream.guard.outlier()):
                self._has_warned, when = True, step - outlier.steps_since
                warn_of_glitch(outlier, f"{stream.who(outlier.env)}, at step {when:,}")
