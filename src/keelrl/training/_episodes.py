"""Plays a number of whole episodes, to be scored or recorded."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from keelrl import tree
from keelrl._random import derive_seed
from keelrl._support import whole_number
from keelrl.envs import Env, EnvSource, on_host
from keelrl.nn import (
    suitable_threads,
    using_threads,
)
from keelrl.records import Array
from keelrl.training._players import Player
from keelrl.tree import Tree

_ENVS_AT_ONCE = 16
_SUSPICIOUS_LENGTH = 30_000  # steps; Atari's own limit is 27,000


@dataclass(slots=True, kw_only=True)
class PlayedEpisode:
    """One episode. If they are kept, `steps` are each one's outcome, action and reward.

    With several agents, `total` has one entry for each, and `side` marks the player's own.
    """

    total: Any
    side: Array | None
    length: int
    terminated: bool
    truncated: bool
    first_obs: Tree
    steps: list[tuple[Tree, Tree, float]]


class Episodes:
    def __init__(self, *, episodes: int, seed: int, max_steps: int) -> None:
        self.episodes = whole_number("episodes", episodes, at_least=1)
        self.seed = whole_number("seed", seed, at_least=0)
        self.max_steps = whole_number("max_steps", max_steps, at_least=1)

    @contextmanager
    def environments(
        self, player: Player, source: EnvSource, *, one_at_a_time: bool = False
    ) -> Iterator[Env]:
        """Gymnasium's own environments, with torch's threads set for playing in them."""
        count = 1 if one_at_a_time else min(self.episodes, _ENVS_AT_ONCE)
        frames = player.preprocessing.frame_stack
        with (
            source.open(default_num_envs=count, backend="gymnasium", frame_stack=frames) as env,
            player.at_home_in(env),
            using_threads(suitable_threads(env.obs_spec)),
        ):
            yield on_host(env)

    def play(
        self, player: Player, env: Env, *, keep_steps: bool = False
    ) -> Iterator[PlayedEpisode]:
        # Each environment plays equally many episodes, so short ones are not over-represented.
        remaining = (self.episodes + np.arange(env.num_envs)[::-1]) // env.num_envs
        seed, max_steps = derive_seed(self.seed, "evaluation"), self.max_steps
        rng = np.random.default_rng(seed)
        totals = np.zeros((env.num_envs, len(env.agents)) if env.agents else env.num_envs)
        ages = np.zeros(env.num_envs, np.int64)
        kept: dict[int, tuple[Tree, list[Any]]] = {}
        obs, cut = env.reset(seed=seed), 0
        while remaining.any():
            counting = (remaining > 0) & (ages < max_steps)
            if not counting.any():  # all that have more to play are stuck in episodes that were cut
                obs = env.reset()
                totals[:], ages[:] = 0, 0
                continue
            actions = player.act(obs, env, rng, ages == 0)
            step = env.step(actions)
            for index in np.flatnonzero(counting).tolist() if keep_steps else ():
                _, steps = kept.setdefault(index, (tree.take(obs, index), []))
                steps.append(
                    (
                        tree.take(step.final_obs, index),
                        tree.take(actions, index),
                        step.reward[index],
                    )
                )
            obs = step.obs
            totals += player.note(step, env)
            ages += 1
            ended = step.terminated | step.truncated
            for index in np.flatnonzero(counting & (ended | (ages == max_steps))).tolist():
                remaining[index] -= 1
                cut += not ended[index]
                first_obs, steps = kept.pop(index, (None, []))
                yield PlayedEpisode(
                    total=totals[index].copy(),
                    side=player.side_in(index),
                    length=ages[index],
                    terminated=step.terminated[index],
                    truncated=step.truncated[index] or not ended[index],
                    first_obs=first_obs,
                    steps=steps,
                )
            totals[ended], ages[ended] = 0, 0
            if ages[0] == _SUSPICIOUS_LENGTH < max_steps and remaining.sum() == self.episodes:
                warnings.warn(
                    f"No episode has ended in {_SUSPICIOUS_LENGTH:,} steps, and each may take "
                    f"{max_steps:,}. Give the environment a time limit, or lower max_steps.",
                    RuntimeWarning,
                    stacklevel=4,
                )
        if cut:
            warnings.warn(
                f"{cut} of {self.episodes} episodes had not ended after {max_steps:,} steps and "
                "were cut. Give the environment a time limit, or raise max_steps.",
                RuntimeWarning,
                stacklevel=4,
            )
