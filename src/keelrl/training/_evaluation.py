"""Scores a policy on whole episodes."""

import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch

from keelrl._random import derive_seed
from keelrl._support import score_text
from keelrl.envs import EnvSource
from keelrl.nn import Network, Policy, using_threads
from keelrl.records import Array
from keelrl.training._config_file import StoredRun
from keelrl.training._directory import RunDirectory
from keelrl.training._episodes import Episodes, PlayedEpisode
from keelrl.training._players import RANDOM, Player
from keelrl.training._policy_file import load_policy
from keelrl.training._video import film


@dataclass(frozen=True, slots=True, kw_only=True, eq=False)
class Evaluation:
    """The episodes that were played.

    Attributes:
        returns: The undiscounted return of each, `[episodes]`. With several agents it is their
            mean, and against an opponent the mean of those that the policy played.
        lengths: The steps in each, `[episodes]`.
        agent_returns: With several agents, the mean return of each. Against an opponent, it is
            over the games in which the policy played that agent.
        win_rates: Against an opponent, the share of those games that the policy won, by ending
            with a higher return than each of the opponent's agents.
    """

    returns: Array
    lengths: Array
    agent_returns: dict[str, float] = field(default_factory=dict)
    win_rates: dict[str, float] = field(default_factory=dict)

    @property
    def episodes(self) -> int:
        """The number of episodes."""
        return len(self.returns)

    @property
    def mean_return(self) -> float:
        """The mean of `returns`."""
        return float(self.returns.mean())

    @property
    def std_return(self) -> float:
        """The standard deviation of `returns`."""
        return float(self.returns.std())

    def __repr__(self) -> str:
        mean, std = score_text(self.mean_return), score_text(self.std_return)
        return f"Evaluation(episodes={self.episodes}, mean_return={mean}, std_return={std})"

    @classmethod
    def _of(cls, played: Iterable[PlayedEpisode], agents: tuple[str, ...] | None) -> "Evaluation":
        scores = [(each.total, each.length, each.side) for each in played]
        totals, lengths, sides = map(np.array, zip(*scores, strict=True))
        if agents is None:
            return cls(returns=totals, lengths=lengths)
        returns = totals.mean(1, where=sides)
        wins = returns > totals.max(1, where=~sides, initial=-np.inf)
        seats = [(agent, i, sides[:, i]) for i, agent in enumerate(agents) if sides[:, i].any()]
        return cls(
            returns=returns,
            lengths=lengths,
            agent_returns={agent: float(totals[games, i].mean()) for agent, i, games in seats},
            win_rates={a: float(wins[games].mean()) for a, _, games in seats if not sides.all()},
        )


def evaluate(
    policy: Policy | Callable[[Any], Any] | Mapping[str, Any] | str | os.PathLike[str],
    env: Any = None,
    *,
    episodes: int = 100,
    seed: int = 0,
    sample: bool = False,
    max_steps: int = 100_000,
    video: str | os.PathLike[str] | None = None,
    network: Network | None = None,
    device: str | torch.device = "cpu",
    algorithm: Any = None,
    opponent: Any = None,
) -> Evaluation:
    """Play whole episodes and score them, changing nothing in the policy.

    Args:
        policy: A policy; the folder of a run to load one from; or a function that takes a batch of
            observations, as arrays of shape `[batch, ...]`, and returns a batch of actions. For
            several agents it may also be a dict with one of those, or "random", for each.
        env: Anything that `make_env` takes. An id gives Gymnasium's own environment, and never the
            compiled one. The default is the run's environment.
        episodes: How many to play. Up to 16 are played side by side.
        seed: Decides the episodes, which differ from those of training with the same seed.
        sample: Draw actions as in training, in place of taking the most likely.
        max_steps: An episode that is still going after this many steps is cut, with a warning.
        video: A .gif or .mp4 file to film one more episode in, which is not scored.
        network: For a run's folder, as in `load_policy`.
        device: For a run's folder, as in `load_policy`.
        algorithm: For a run's folder, as in `load_policy`.
        opponent: Who plays the other agents: "random", or anything that `policy` can be. `policy`
            then takes each side in turn. Without one, it plays all the agents.

    Raises:
        ValueError: There is no environment to play in, or the policy was made for another.
    """
    games = Episodes(episodes=episodes, seed=seed, max_steps=max_steps)
    loading = {"network": network, "device": device, "algorithm": algorithm}
    player, source = player_and_env(policy, env, sample=sample, opponent=opponent, **loading)
    if video is not None:
        with using_threads(1):
            options = {"seed": derive_seed(games.seed, "video"), "max_steps": games.max_steps}
            film(player, source, Path(video).expanduser(), **options)
    with games.environments(player, source) as batch:
        return Evaluation._of(games.play(player, batch), batch.agents)


def player_and_env(
    policy: Any, env: Any, *, sample: bool, opponent: Any = None, **loading: Any
) -> tuple[Player, EnvSource]:
    """Both, taking from a run's folder whichever was not given."""
    if isinstance(policy, (str, os.PathLike)):
        path = Path(policy).expanduser()
        policy = load_policy(path, **loading)
        if env is None:
            directory = RunDirectory(path.parent if path.is_file() else path)
            directory.require_run()
            env = StoredRun.read(directory.config).env_source()
    elif not (callable(policy) or isinstance(policy, Mapping)) or isinstance(policy, type):
        raise TypeError(
            f"Expected a policy, the folder of a run or a function, but got {policy!r}."
        )
    if env is None:
        raise ValueError("There is no environment to play in: a policy has none. Give one as env=.")
    policy, opponent = (_opened(each, loading["device"]) for each in (policy, opponent))
    player = Player(policy, sample=sample, opponent=opponent)
    return player, player.adapted(EnvSource.of(env))


def _opened(players: Any, device: str | torch.device) -> Any:
    """With policies in place of the folders of runs."""
    if isinstance(players, Mapping):
        return {agent: _opened(player, device) for agent, player in players.items()}
    is_folder = isinstance(players, (str, os.PathLike)) and players != RANDOM
    return load_policy(players, device=device) if is_folder else players
