"""Scores a policy on whole episodes."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PureWindowsPath
from typing import Any

import numpy as np
import torch

from keelrl._random import derive_seed
from keelrl._support import is_file_source, score_text
from keelrl.envs import EnvSource
from keelrl.nn import Network, Policy, using_threads
from keelrl.records import Array
from keelrl.training._config_file import StoredRun
from keelrl.training._directory import RunDirectory
from keelrl.training._env_settings import updated, usable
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
    best: bool = False,
    env_kwargs: Mapping[str, Any] | None = None,
    wrappers: Sequence[Any] | None = None,
) -> Evaluation:
    """Play whole episodes and score them, changing nothing in the policy.

    Args:
        policy: A policy; the folder of a run to load one from; or a function that takes a batch of
            observations, as arrays of shape `[batch, ...]`, and returns a batch of actions. For
            several agents it may also be a dict with one of those, or "random", for each.
        env: Anything that `make_env` takes. An id gives Gymnasium's own environment, and never the
            compiled one. The default is the run's environment, with its arguments and wrappers.
            Another that is given by name is put in the run's wrappers too.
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
        best: For a run's folder, play the policy of its best evaluation.
        env_kwargs: Arguments for the environment, which are added to the run's or replace them.
        wrappers: As in `make_env`, in place of the run's.

    Raises:
        ValueError: There is no environment to play in, or the policy was made for another.
    """
    games = Episodes(episodes=episodes, seed=seed, max_steps=max_steps)
    loading = {"network": network, "device": device, "algorithm": algorithm, "best": best}
    player = player_of(policy, sample=sample, opponent=opponent, **loading)
    source = player.adapted(env_for(policy, env, env_kwargs, wrappers))
    if video is not None:
        with using_threads(1):
            options = {"seed": derive_seed(games.seed, "video"), "max_steps": games.max_steps}
            film(player, source, Path(video).expanduser(), **options)
    with games.environments(player, source) as batch:
        return Evaluation._of(games.play(player, batch), batch.agents)


def player_of(policy: Any, *, sample: bool, opponent: Any = None, **loading: Any) -> Player:
    if isinstance(policy, (str, os.PathLike)):
        policy = load_policy(policy, **loading)
    elif not (callable(policy) or isinstance(policy, Mapping)) or isinstance(policy, type):
        raise TypeError(
            f"Expected a policy, the folder of a run or a function, but got {policy!r}."
        )
    elif loading["best"]:
        raise ValueError("best picks a policy from a run. Give the run's folder, or leave it out.")
    policy, opponent = (_opened(each, loading["device"]) for each in (policy, opponent))
    return Player(policy, sample=sample, opponent=opponent)


def env_for(policy: Any, env: Any, kwargs: Any, wrappers: Any) -> EnvSource:
    """Where to play, taking from a run's folder whatever was not given."""
    run = _run_of(policy, is_needed=env is None)
    if run is None and env is None:
        raise ValueError("There is no environment to play in: a policy has none. Give one as env=.")
    source = run.env_source() if run and env is None else EnvSource.of(env)
    stored = run.env_settings() if run else {}
    if run and not _is_the_runs_own(source, run):
        stored = {"wrappers": stored.get("wrappers")} if source.name else {}
    given = {"env_kwargs": kwargs, "wrappers": wrappers}
    stored |= updated(stored, {"env_kwargs": kwargs})
    return source.customized(*(usable(name, stored, given) for name in given))


def wrappers_of(path: str | os.PathLike[str]) -> list[str]:
    """Those of the run that a policy's file or folder belongs to, if any."""
    run = _run_of(path, is_needed=False)
    return list((run and run.env_settings().get("wrappers")) or ())


def _run_of(policy: Any, *, is_needed: bool) -> StoredRun | None:
    if not isinstance(policy, (str, os.PathLike)):
        return None
    path = Path(policy).expanduser()
    directory = RunDirectory(path.parent if path.is_file() else path)
    try:
        directory.require_run()
        return StoredRun.read(directory.config)
    except (FileNotFoundError, ValueError):
        if is_needed:
            raise
        return None  # a policy's file may lie anywhere


def _is_the_runs_own(source: EnvSource, run: StoredRun) -> bool:
    """Also if it is given again, as an object or from a file that has moved."""
    if run.env is None or source.name is None:
        return run.env is None
    if is_file_source(run.env):  # Windows' paths take either separator
        return PureWindowsPath(source.name).name == PureWindowsPath(run.env).name
    return source.name == run.env


def _opened(players: Any, device: str | torch.device) -> Any:
    """With policies in place of the folders of runs."""
    if isinstance(players, Mapping):
        return {agent: _opened(player, device) for agent, player in players.items()}
    is_folder = isinstance(players, (str, os.PathLike)) and players != RANDOM
    return load_policy(players, device=device) if is_folder else players
