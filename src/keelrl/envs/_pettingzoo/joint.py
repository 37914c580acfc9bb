"""One game as one environment, whose observation says who acts, who was paid and who has ended.

The observation is a dict. Its arrays have an entry for each of `possible_agents`, in that order.

    observations  By name. An agent that neither acts nor ends keeps its previous one.
    acts          The agent must act now.
    reward        What it was paid since its last report. Each payment is reported once.
    terminated    Its episode ended in this step, so this observation is its final one.
    truncated     The same, by a time limit.
    state         The game's `state()`, if that was asked for and is implemented.

The action is a dict by name, of which only the entries of the agents that act are used. The
episode of the whole environment ends when no agent is left to act.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from math import isfinite
from typing import Any

import gymnasium
import numpy as np

from keelrl import tree
from keelrl._arrays import to_numpy
from keelrl.envs._adapter import Adapter, AdapterError
from keelrl.envs._infos import gathered_info
from keelrl.envs._legal import legal_actions
from keelrl.envs._masking import IN_INFO, IN_METHOD, OBSERVATION, OFFER_A_MASK, MaskReader
from keelrl.envs._pettingzoo.agents import Agent, agents_of, mask_source
from keelrl.envs._tensors import copied
from keelrl.errors import EnvError
from keelrl.specs import (
    MASK,
    Box,
    Composite,
    Spec,
    as_spec,
    leaf_specs,
    mask_frames,
    nearest_to_zero,
)
from keelrl.tree import Tree

_SEEDS = 2**31  # which any library takes
_PROBE_STEPS = 100


class JointEnv(Adapter, ABC):
    """A subclass plays the game, and reports through `_act`, `_pay` and `_end`."""

    is_turn_based: bool

    def __init__(self, game: Any, info_keys: Sequence[str], *, masked: bool, state: bool) -> None:
        super().__init__(game)
        self._by_id = agents_of(game)
        self._agents = list(self._by_id.values())
        self.agents = tuple(agent.name for agent in self._agents)
        self._info_keys = info_keys
        self._mask_source = mask_source(game, self._by_id, is_turn_based=self.is_turn_based)
        self._masked = self._has_state = False
        self._fillers = {agent.name: _filler(agent.obs_spec) for agent in self._agents}
        self._state: Tree = None
        self._infos: dict[Agent, Any] = {}
        self._rewards = [0.0] * len(self._agents)
        try:
            if masked:
                self._add_masks()
            state_spec = self._find_state_spec() if state else None
        except AdapterError as error:
            raise EnvError(f"As the game was tried out: {error}") from None
        self._has_state = state_spec is not None

        obs_specs = {agent.name: agent.obs_spec for agent in self._agents}
        self.observation_space = joint_spec(obs_specs, state_spec).to_gymnasium()
        actions = Composite({agent.name: agent.action_spec for agent in self._agents})
        self.action_space = actions.to_gymnasium()

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Tree, Any]:
        gymnasium.Env.reset(self, seed=seed)
        # Every game gets a seed, since PettingZoo has no common way to reach its generator.
        self._start(int(self.np_random.integers(_SEEDS)))
        # What was paid at the reset stays in `_rewards`, for the first step to report.
        return self._observation([0.0] * len(self._agents)), {}

    def step(self, action: Tree) -> tuple[Tree, float, bool, bool, dict[str, Any]]:
        is_over = self._advance(action)
        rewards, self._rewards = self._rewards, [0.0] * len(self._agents)
        truncated = is_over and True in self._truncated
        return (
            self._observation(rewards),
            sum(rewards) / len(rewards),
            is_over and not truncated,
            truncated,
            self._info() if self._info_keys else {},
        )

    def offered_mask(self) -> str | None:
        """Where the last step had a mask that an agent's observation lacks."""
        lacking = [each for each in self._agents if each.lacks_mask and not each.mask_reader]
        if self._masked or not lacking:
            return None
        if any(_mask_in(self._latest_info(agent)) is not None for agent in lacking):
            return IN_INFO
        return IN_METHOD if self._mask_source else None

    @abstractmethod
    def _reset_game(self, seed: int) -> None: ...

    @abstractmethod
    def _step_game(self, actions: dict[Any, Any]) -> bool:
        """Play the actions of the agents that act, by id. Returns whether the game is over."""

    @abstractmethod
    def _latest_info(self, agent: Agent) -> Any: ...

    def _start(self, seed: int) -> None:
        self._observations = dict(self._fillers)
        self._rewards = [0.0] * len(self._agents)
        self._clear()
        self._reset_game(seed)
        if not self._acting:
            raise AdapterError(
                "no agent can act after the reset. Let reset fill self.agents, and give each of "
                "those agents an observation."
            )
        self._terminated = self._truncated = [False] * len(self._agents)

    def _advance(self, action: Tree) -> bool:
        actions = {
            agent.id: int(action[agent.name]) if agent.is_discrete else action[agent.name]
            for agent in self._acting
        }
        self._clear()
        return self._step_game(actions)

    def _clear(self) -> None:
        count = len(self._agents)
        self._acting: list[Agent] = []
        self._acts, self._terminated = [False] * count, [False] * count
        self._truncated, self._infos = [False] * count, {}

    def _act(self, agent: Agent, obs: Tree, info: Any) -> None:
        """With no `obs`, the agent acts on its previous one."""
        self._acting.append(agent)
        self._acts[agent.index] = True
        self._observe(agent, obs, info, is_final=False)

    def _end(self, agent: Agent, obs: Tree, info: Any, terminated: Any, truncated: Any) -> None:
        """An agent that leaves with neither flag has terminated."""
        self._terminated[agent.index] = bool(terminated or not truncated)
        self._truncated[agent.index] = bool(truncated)
        self._observe(agent, obs, info, is_final=True)

    def _pay(self, agent: Agent, reward: Any) -> None:
        if type(reward) is not float and type(reward) is not int:
            array = np.asarray(to_numpy(reward))
            reward = array.item() if array.size == 1 and array.dtype.kind in "biuf" else reward
        if not (isinstance(reward, (float, int)) and isfinite(reward)):
            raise AdapterError(
                f"the reward of agent {agent.name!r} is {reward!r}. Give one finite number."
            )
        self._rewards[agent.index] += reward

    def _agent(self, key: Any) -> Agent:
        try:
            return self._by_id[key]
        except KeyError:
            raise AdapterError(
                f"agent {key!r} is not one of possible_agents, {list(self._by_id)}. "
                "List there every agent that can ever take part."
            ) from None

    def _present(self) -> list[Any]:
        try:
            return list(self.env.agents)
        except AttributeError as error:
            raise AdapterError(
                "the game has no attribute agents. Set it in reset, to the list of the agents "
                "that are playing, and keep it up to date in step."
            ) from error

    def _read_state(self) -> None:
        if self._has_state:
            self._state = copied(self.env.state())

    def _observe(self, agent: Agent, obs: Tree, info: Any, *, is_final: bool) -> None:
        self._infos[agent] = info
        if obs is None:
            return
        obs = copied(obs)  # it may be shown again after the game has changed its own array
        if agent.mask_reader:
            obs = {OBSERVATION: obs, MASK: agent.mask_reader.read(self._mask(agent, is_final))}
        elif self._masked and agent.lacks_mask and _mask_in(info) is not None:
            raise AdapterError(
                f"agent {agent.name!r} has an action mask now, but had none at its first move. "
                "Give it one at every move."
            )
        self._observations[agent.name] = obs

    def _mask(self, agent: Agent, is_final: bool) -> Any:
        mask = _mask_in(self._infos.get(agent))
        if mask is None and self._mask_source:
            try:
                mask = self._mask_source(agent.id)
            except Exception:
                if not is_final:  # by then, the game may have dropped the agent
                    raise
        if mask is None and agent.needs_mask and not is_final:
            raise AdapterError(f"agent {agent.name!r} has no action mask. {OFFER_A_MASK}")
        return mask

    def _observation(self, rewards: list[float]) -> Tree:
        obs = {
            "observations": dict(self._observations),
            "acts": np.array(self._acts),
            "reward": np.array(rewards, np.float32),
            "terminated": np.array(self._terminated),
            "truncated": np.array(self._truncated),
        }
        if self._has_state:
            obs["state"] = self._state
        return obs

    def _info(self) -> dict[str, Any]:
        """A column for each agent. Other keys are only named, for the hint about a misspelling."""
        infos = [self._infos.get(agent) for agent in self._agents]
        keys = {key for info in infos if info for key in info}
        info = gathered_info(infos, [key for key in self._info_keys if key in keys])
        info.update(dict.fromkeys(keys - info.keys()))
        return info

    def _add_masks(self) -> None:
        """Mask the agents that have a mask at their first move, and any that a trial never sees."""
        lacking = [agent for agent in self._agents if agent.lacks_mask]
        for agent in lacking:
            name = f"the action mask of agent {agent.name!r}"
            agent.mask_reader = MaskReader(agent.action_spec, name)
        has_mask = self._first_masks(lacking) if lacking else {}
        own = (mask_frames(agent.obs_spec, agent.action_spec) for agent in self._agents)
        if not any(has_mask.values()) and all(frames is None for frames in own):
            raise ValueError(f"masked is set, but no agent has an action mask. {OFFER_A_MASK}")
        for agent in lacking:
            if agent.mask_reader and has_mask.get(agent, True):
                agent.obs_spec = agent.mask_reader.spec_with(agent.obs_spec)
                agent.needs_mask = agent in has_mask
                self._fillers[agent.name] = _filler(agent.obs_spec)
            else:
                agent.mask_reader = None
        self._masked = True

    def _first_masks(self, agents: list[Agent]) -> dict[Agent, bool]:
        """Play legal moves, the same in every copy, until each of `agents` has been seen."""
        rng = np.random.default_rng(0)
        has_mask: dict[Agent, bool] = {}
        self._start(0)
        for _ in range(_PROBE_STEPS):
            for agent in agents:
                if agent in self._acting:
                    has_mask.setdefault(agent, self._mask(agent, is_final=False) is not None)
                elif _mask_in(self._latest_info(agent)) is not None:
                    has_mask.setdefault(agent, True)
            if len(has_mask) == len(agents):
                break
            actions = {agent.name: self._random_move(agent, rng) for agent in self._acting}
            if self._advance(actions):
                break
        return has_mask

    def _random_move(self, agent: Agent, rng: np.random.Generator) -> Tree:
        reader = agent.mask_reader
        spec = reader.spec_with(agent.obs_spec) if reader else agent.obs_spec
        try:
            obs = spec.cast(tree.map_leaves(to_numpy, self._observations[agent.name]), name="obs")
        except (TypeError, ValueError) as error:
            raise AdapterError(f"for agent {agent.name!r}, {error}") from None
        batch = tree.map_leaves(lambda leaf: leaf[None], obs)
        return tree.take(legal_actions(spec, agent.action_spec, batch, 1, rng), 0)

    def _find_state_spec(self) -> Spec | None:
        """None if the game does not implement `state`, which only a call can tell."""
        if not callable(getattr(self.env, "state", None)):
            return None
        self._start(0)
        try:
            state = self.env.state()
        except NotImplementedError:
            return None
        except TypeError:
            if callable(getattr(self.unwrapped, "state", None)):
                raise
            return None  # the game has taken the name for its own data, as PettingZoo's rps has
        if state is None:
            return None
        if (space := getattr(self.env, "state_space", None)) is not None:
            return as_spec(space() if callable(space) else space)
        return as_spec(tree.map_leaves(_box_like, state))


def joint_spec(obs_specs: dict[str, Spec], state_spec: Spec | None) -> Spec:
    shape = (len(obs_specs),)
    flags = Box(0, 1, shape, np.bool_)
    return Composite(
        {} if state_spec is None else {"state": state_spec},
        observations=obs_specs,
        acts=flags,
        reward=Box(-np.inf, np.inf, shape),
        terminated=flags,
        truncated=flags,
    )


def _mask_in(info: Any) -> Any:
    return info.get(MASK) if info and isinstance(info, Mapping) else None


def _filler(spec: Spec) -> Tree:
    """With scalars for discrete values, as games give them."""
    return tree.map_leaves(
        lambda leaf, value: value if isinstance(leaf, Box) else value[()],
        leaf_specs(spec),
        nearest_to_zero(spec),
    )


def _box_like(value: Any) -> Box:
    array = np.asarray(to_numpy(value))
    if array.dtype == np.uint8:
        return Box(0, 255, array.shape, np.uint8)
    return Box(-np.inf, np.inf, array.shape)
