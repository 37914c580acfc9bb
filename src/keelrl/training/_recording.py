"""Plays a policy, and writes its episodes as a Minari dataset."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from keelrl import tree
from keelrl.datasets import Episode, statistics_metadata, write_minari
from keelrl.envs import Env, EnvSource
from keelrl.nn import Network, Policy
from keelrl.specs import frame_spec, nbytes_of
from keelrl.training._agents.groups import folder_name
from keelrl.training._episodes import Episodes, PlayedEpisode
from keelrl.training._evaluation import Evaluation, env_for, player_of
from keelrl.training._players import agent_specs
from keelrl.tree import Tree

_LARGEST_BATCHED_OBS = 4096  # bytes; every episode under way is held in memory


def record(
    policy: Policy | Callable[[Any], Any] | str | os.PathLike[str],
    path: str | os.PathLike[str],
    env: Any = None,
    *,
    episodes: int = 100,
    seed: int = 1000,
    sample: bool = False,
    max_steps: int = 100_000,
    network: Network | None = None,
    device: str | torch.device = "cpu",
    algorithm: Any = None,
    best: bool = False,
    env_kwargs: Mapping[str, Any] | None = None,
    wrappers: Sequence[Any] | None = None,
) -> Evaluation:
    """Play as `evaluate` does, and write the episodes as a Minari dataset.

    Nothing is lost to compression. The dataset appears when it is whole, or not at all. It holds
    the environment's own observations, and not the stacks that `frame_stack` made of them.

    With several agents, each agent's part in a game is one episode of the dataset. If there are
    several groups, each gets a dataset of its own, in a subfolder with the group's name.

    Args:
        policy: A policy, the folder of a run, or a function, as in `evaluate`.
        path: A new folder for the dataset.
        env: As in `evaluate`, like the other arguments.
        seed: Decides the episodes. The default is not `evaluate`'s, so that a learner is not scored
            on the episodes that it studied.

    Returns:
        The returns and lengths of the recorded episodes.
    """
    games = Episodes(episodes=episodes, seed=seed, max_steps=max_steps)
    loading = {"network": network, "device": device, "algorithm": algorithm, "best": best}
    player = player_of(policy, sample=sample, **loading)
    source = player.adapted(env_for(policy, env, env_kwargs, wrappers))
    is_stacked = player.preprocessing.frame_stack > 1
    metadata = _about(source) | statistics_metadata(player.preprocessing.statistics)
    obs_bytes = nbytes_of(player.obs_spec_in(source))
    scores: list[PlayedEpisode] = []

    def recorded(batch: Env, agents: tuple[str, ...] = ()) -> Iterator[Episode]:
        scores.clear()
        for played in games.play(player, batch, keep_steps=True):
            scores.append(replace(played, first_obs=None, steps=[]))
            if batch.agents is None:
                yield _episode(played, is_stacked=is_stacked)
            for agent in agents:
                lives = _lives(played, agent, (batch.agents or ()).index(agent))
                yield from (_episode(life, is_stacked=False) for life in lives)

    with games.environments(
        player, source, one_at_a_time=obs_bytes > _LARGEST_BATCHED_OBS
    ) as batch:
        folder = Path(path).expanduser()
        if batch.agents is None:
            obs_spec = frame_spec(batch.obs_spec) if is_stacked else batch.obs_spec
            write_minari(folder, recorded(batch), obs_spec, batch.action_spec, **metadata)
        for name, agents in player.groups.items():  # each plays the same games again
            own = folder if len(player.groups) == 1 else folder / folder_name(name)
            with player.at_home_in(batch):
                write_minari(own, recorded(batch, agents), *agent_specs(batch)[agents[0]])
    return Evaluation._of(scores, batch.agents)


def _lives(game: PlayedEpisode, agent: str, column: int) -> Iterator[PlayedEpisode]:
    """An agent's own episodes in a game, in which a step runs from one action to the next."""
    before, life, reward = game.first_obs, None, 0.0
    for number, (outcome, actions, _) in enumerate(game.steps, 1):
        if before["acts"][column]:
            action, reward = actions[agent], 0.0
            if life is None:
                life = replace(game, first_obs=before["observations"][agent], steps=[])
        before, reward = outcome, reward + outcome["reward"][column]
        terminated = outcome["terminated"][column]
        ends = terminated or outcome["truncated"][column] or number == game.length
        if life is not None and (ends or outcome["acts"][column]):
            life.steps.append((outcome["observations"][agent], action, reward))
            if ends:
                flags = {"terminated": terminated, "truncated": not terminated}
                yield replace(life, length=len(life.steps), **flags)
                life = None


def _episode(played: PlayedEpisode, *, is_stacked: bool) -> Episode:
    obs, actions, rewards = zip(*played.steps, strict=True)
    seen = [played.first_obs, *obs]
    is_last = np.arange(played.length) == played.length - 1
    return Episode(
        observations=_over_time([tree.take(stack, -1) for stack in seen] if is_stacked else seen),
        actions=_over_time(actions),
        rewards=np.array(rewards, np.float64),
        terminations=is_last & played.terminated,
        truncations=is_last & played.truncated,
    )


def _over_time(values: Any) -> Tree:
    return tree.map_leaves(lambda *parts: np.stack(parts), *values)


def _about(source: EnvSource) -> dict[str, str]:
    """What lets Minari make the environment again. For Atari that would lack the preprocessing."""
    if source.registration and source.task != "atari":
        with suppress(TypeError, ValueError):  # it is registered with more than JSON can hold
            return {"env_spec": source.registration.to_json()}
    return {}
