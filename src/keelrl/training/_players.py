"""Who chooses the actions in an evaluation, a recording or a video."""

import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from keelrl import tree
from keelrl._support import listed, located
from keelrl.collector import Masks, sides_of
from keelrl.envs import Env, EnvSource, frozen_statistics
from keelrl.nn import AgentPolicies, Policy, Preprocessing, misfit, require_fit, usual_modes
from keelrl.records import Array, Step
from keelrl.specs import Spec, mask_frames, nearest_to_zero
from keelrl.training._agents.groups import Groups, groups_of
from keelrl.tree import Tree

RANDOM = "random"


class Player:
    """Plays by a policy, or by a function from a batch of observations to actions.

    With several agents, that plays them all, unless it is a mapping with one for each.

    Args:
        opponent: The same, or `RANDOM`, for the other sides. Ours then changes from game to game.

    Attributes:
        groups: In a game of several agents, those that share a policy.
    """

    def __init__(self, policy: Any, *, sample: bool, opponent: Any = None) -> None:
        if sample and not policies_of(policy):
            raise ValueError("sample needs a policy. A function draws its actions as it likes.")
        self._policy, self._opponent, self._sample = policy, opponent, sample
        self.preprocessing = (
            policy._preprocessing if isinstance(policy, Policy) else Preprocessing()
        )
        self.groups: Groups = {}
        self._is_blind = False  # whether a random player has yet to be checked for a missed mask

    def adapted(self, source: EnvSource) -> EnvSource:
        """With the mask in its observations and actions repeated, if a policy was trained so."""
        policies = [*policies_of(self._policy), *policies_of(self._opponent)]
        masked = any(policy._traits.fetches_mask for policy in policies)
        return source.adapted(masked=masked, action_repeat=self.preprocessing.action_repeat)

    def obs_spec_in(self, source: EnvSource) -> Spec:
        if isinstance(self._policy, Policy):
            return self._policy.obs_spec
        with source.open(backend="gymnasium") as env:
            return env.obs_spec

    @contextmanager
    def at_home_in(self, env: Env) -> Iterator[None]:
        """Get ready to play in `env`, with its wrappers' statistics held at those of training."""
        if env.agents is None:
            if self._opponent is not None or isinstance(self._policy, (AgentPolicies, Mapping)):
                what = "An opponent needs" if self._opponent is not None else "These policies need"
                raise ValueError(f"{what} a PettingZoo environment, but this has a single agent.")
            if isinstance(self._policy, Policy):
                require_fit(self._policy, env.obs_spec, env.action_spec)
            self._seat = _Seat(self._policy, env.obs_spec, env.action_spec, env, self._sample)
        else:
            self.take_seats(env)
        needs = isinstance(self._policy, Policy) and env.agents is None
        with frozen_statistics(env, self.preprocessing.statistics, are_needed=needs):
            yield

    def act(self, obs: Tree, env: Env, rng: np.random.Generator, starts: Array) -> Tree:
        """`starts` is true where `obs` begins an episode."""
        if env.agents is None:
            self._seat.state[starts] = 0
            return self._seat.act(obs, slice(None), rng)
        if self._is_blind and (where := env._offered_mask()):
            warnings.warn(
                f"The random player does not see the action mask in {where}, so it may move "
                "illegally. Train with masked=True, or play in make_env(..., masked=True).",
                RuntimeWarning,
                stacklevel=4,
            )
        self._is_blind = False
        self._side[starts] = (self._side[starts] + 1) % len(self._sides)
        actions = tree.copy(self._filler)
        for column, (agent, seats) in enumerate(zip(env.agents, self._seats, strict=True)):
            is_ours = self._sides[self._side, column]
            for seat, plays in zip(seats, (is_ours, ~is_ours), strict=False):
                seat.state[starts] = 0
                if len(rows := np.flatnonzero(obs["acts"][:, column] & plays)):
                    own = tree.take(obs["observations"][agent], rows)
                    tree.put(actions[agent], rows, seat.act(own, rows, rng))
        return actions

    def note(self, step: Step, env: Env) -> Array:
        """The step's rewards: `[env]`, or for several agents `[env, agent]`."""
        if env.agents is None:
            return step.reward
        has_ended = step.final_obs["terminated"] | step.final_obs["truncated"]
        for column, seats in enumerate(self._seats):  # an agent may come back within a game
            for seat in seats:
                seat.state[has_ended[:, column]] = 0
        reward: Array = step.final_obs["reward"]
        return reward

    def side_in(self, index: int) -> Array | None:
        """The agents that it plays in that environment's game, as booleans."""
        return self._sides[self._side[index]] if self.groups else None

    def take_seats(self, env: Any) -> None:
        """In a game of several agents. It refuses players that do not fit theirs."""
        agents, specs = env.agents, agent_specs(env)
        self.groups = groups_of(specs, (), share=True)
        if isinstance(self._policy, AgentPolicies):
            groups = self._policy.groups.items()
            present = {name: tuple(a for a in group if a in agents) for name, group in groups}
            self.groups = {name: group for name, group in present.items() if group}
        teams = [self._policy] + [self._opponent] * (self._opponent is not None)
        self._seats = [
            [_seat_of(team, agent, *specs[agent], env, self._sample) for team in teams]
            for agent in agents
        ]
        self._sides = np.ones((1, len(agents)), np.bool_)
        if self._opponent is not None:
            if len(agents) < 2:
                raise ValueError("An opponent needs a game of two agents or more. Leave it out.")
            self._sides = sides_of(list(self.groups.values()), agents)
        self._side = np.arange(env.num_envs) - 1
        self._filler = nearest_to_zero(env.action_spec, env.num_envs)
        self._is_blind = any(seat.is_blind for seats in self._seats for seat in seats)


class _Seat:
    """One agent's part in each environment, with its memory."""

    def __init__(self, who: Any, obs_spec: Spec, action_spec: Spec, env: Env, sample: bool) -> None:
        self._who, self._action_spec, self._sample = who, action_spec, sample
        size = who._state_size if isinstance(who, Policy) else 0
        self.state = np.zeros((env.num_envs, size), np.float32)
        has_mask = mask_frames(obs_spec, action_spec) is not None
        self._masks = Masks(obs_spec, action_spec) if has_mask else None
        self.is_blind = not (has_mask or callable(who))

    def act(self, obs: Tree, rows: Any, rng: np.random.Generator) -> Tree:
        who, count = self._who, len(tree.leaves(obs)[0])
        if isinstance(who, Policy):
            with usual_modes():
                if not self.state.size:
                    return who.act(obs, deterministic=not self._sample, rng=rng)
                actions, self.state[rows] = Policy.step(
                    who, obs, self.state[rows], deterministic=not self._sample, rng=rng
                )
                return actions
        if callable(who):
            return self._ask(who, obs, count)
        if self._masks:
            return self._masks.random_actions(obs, rng)
        return self._action_spec.sample(count, rng=rng)

    def _ask(self, function: Callable[[Tree], Any], obs: Tree, count: int) -> Tree:
        with torch.no_grad():
            actions = function(tree.copy(obs))
        actions = tree.map_leaves(
            lambda leaf: leaf.cpu().numpy() if isinstance(leaf, torch.Tensor) else leaf, actions
        )
        try:
            return tree.copy(self._action_spec.cast(actions, (count,), name="actions"))
        except (TypeError, ValueError) as error:
            advice = (
                f"The function gets a batch of {count} observations, and must return an "
                "action for each. For a function f of one, give: lambda obs: [f(o) for o in obs]"
            )
            raise type(error)(located(function, f"{error} {advice}")) from None


def agent_specs(env: Any) -> dict[str, tuple[Spec, Spec]]:
    """Each agent's observation and action spec, in the game's order."""
    return {a: (env.obs_spec["observations"][a], env.action_spec[a]) for a in env.agents}


def policies_of(team: Any) -> list[Policy]:
    if isinstance(team, AgentPolicies):
        return list(team.policies)
    if isinstance(team, Mapping):
        return [policy for member in team.values() for policy in policies_of(member)]
    return [team] if isinstance(team, Policy) else []


def _seat_of(
    who: Any, agent: str, obs_spec: Spec, action_spec: Spec, env: Env, sample: bool
) -> _Seat:
    if isinstance(who, (AgentPolicies, Mapping)):
        by_name = {str(name): who[name] for name in who}
        if agent not in by_name:
            raise ValueError(
                f"The game has an agent {agent!r}, but there are only policies for "
                f"{listed(list(by_name))}. To play all agents by one policy, give that one alone."
            )
        return _seat_of(by_name[agent], agent, obs_spec, action_spec, env, sample)
    if isinstance(who, Policy):
        if problem := misfit((who.obs_spec, who.action_spec), (obs_spec, action_spec)):
            raise ValueError(f"{agent}: {problem} Use the environment that it was made for.")
    elif not callable(who) and who != RANDOM:
        raise TypeError(f"{agent} needs a policy, a function or {RANDOM!r}, but got {who!r}.")
    return _Seat(who, obs_spec, action_spec, env, sample)
