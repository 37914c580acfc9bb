"""Plays seeded random actions, and keeps what `check_env` needs to know of the results."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from keelrl import tree
from keelrl.envs._base import Env
from keelrl.envs._legal import legal_actions, part_masks
from keelrl.records import Array
from keelrl.specs import Spec, leaf_specs
from keelrl.tree import Tree

SEED = 0


@dataclass
class Play:
    digests: list[int]  # of the reset, and of each step after it
    lengths: list[int] = field(default_factory=list)  # of the episodes that ended
    terminations: int = 0
    rewards: set[float] = field(default_factory=set)
    has_obs_changed: bool = False
    actors: set[str] = field(default_factory=set)  # the agents that have had to act

    def departure_of(self, other: "Play") -> str | None:
        """Where the two first differ, if they do before the shorter one ends."""
        pairs = enumerate(zip(self.digests, other.digests, strict=False))
        return next((f"step {i}" if i else "reset" for i, (a, b) in pairs if a != b), None)


def play(env: Env, steps: int, problems: dict[str, str], rows: slice = slice(None)) -> Play:
    """Values out of bounds and empty masks go to `problems`. Only `rows` count in the digests.

    The actions are legal ones. The first environment gets the same in a batch of any size.
    """
    parts = [np.arange(1), np.arange(1, env.num_envs)]
    streams = [(np.random.default_rng([SEED, i]), part) for i, part in enumerate(parts)]
    specs = list(tree.named_leaves(leaf_specs(env.obs_spec), "obs"))

    def check_bounds(obs: Tree, when: str) -> None:
        for (name, spec), values in zip(specs, tree.leaves(obs), strict=True):
            is_inside = (values >= spec.low) & (values <= spec.high)
            for value in values[~is_inside.reshape(len(values), -1).all(1)][:1]:
                try:
                    spec.check(value, name=name)
                except ValueError as error:
                    problems.setdefault(f"bounds of {name}", f"At {when}, {error}")

    def digest(values: Tree) -> int:
        return hash(tuple(leaf[rows].tobytes() for leaf in tree.leaves(values)))

    obs = env.reset(seed=SEED)
    check_bounds(obs, "reset")
    played, starts = Play([digest(obs)]), np.zeros(env.num_envs, np.int64)
    first_seen = digest(_seen(env, obs))
    for number in range(1, steps + 1):
        for name, obs_spec, action_spec, own, acts in _actors(env, obs):
            if name is not None and acts.any():
                played.actors.add(name)
            if any((acts & ~m.any(-1)).any() for m in part_masks(obs_spec, action_spec, own)):
                whose = "" if name is None else f" of agent {name!r}"
                problems.setdefault(
                    "empty mask",
                    f"Before step {number}, the action mask{whose} allows no action. End the "
                    "episode when no move is left, or add an action that passes.",
                )
        actions = (_actions(env, obs, part, rng) for rng, part in streams if part.size)
        step = env.step(tree.map_leaves(lambda *parts: np.concatenate(parts), *actions))
        check_bounds(step.final_obs, f"step {number}")
        check_bounds(step.obs, f"the reset after step {number}")
        outcome = step.obs, step.final_obs, step.reward, step.terminated, step.truncated
        played.digests.append(digest(outcome))
        ended = step.terminated | step.truncated
        played.lengths += (number - starts[ended]).tolist()
        starts[ended] = number
        played.terminations += int(np.count_nonzero(step.terminated & ~step.truncated))
        rewards = step.reward if env.agents is None else step.final_obs["reward"]
        played.rewards.update(rewards.ravel().tolist())
        played.has_obs_changed |= digest(_seen(env, step.final_obs)) != first_seen
        obs = step.obs
    return played


def agent_specs(env: Env) -> dict[str | None, tuple[Spec, Spec]]:
    """The specs of each agent's observation and action. A single agent's name is None."""
    if env.agents is None:
        return {None: (env.obs_spec, env.action_spec)}
    obs: Any = env.obs_spec
    actions: Any = env.action_spec
    return {name: (obs["observations"][name], actions[name]) for name in env.agents}


def _actors(env: Env, obs: Tree) -> Iterator[tuple[str | None, Spec, Spec, Tree, Array]]:
    """Each agent's name, specs and observations, and the environments in which it must act."""
    for index, (name, specs) in enumerate(agent_specs(env).items()):
        if name is None:
            yield name, *specs, obs, np.ones(env.num_envs, np.bool_)
        else:
            yield name, *specs, obs["observations"][name], obs["acts"][:, index]


def _actions(env: Env, obs: Tree, rows: Array, rng: np.random.Generator) -> Tree:
    actions = {
        name: legal_actions(obs_spec, action_spec, tree.take(own, rows), len(rows), rng)
        for name, obs_spec, action_spec, own, _ in _actors(env, obs)
    }
    return actions.get(None, actions)


def _seen(env: Env, obs: Tree) -> Tree:
    return obs if env.agents is None else obs["observations"]
