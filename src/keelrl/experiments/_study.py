"""A sweep's Optuna study, in a file that outlives a kill. Only the sweep's process writes it."""

import math
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from keelrl._random import derive_seed
from keelrl._support import require
from keelrl.experiments._space import Space

_NAME = "keelrl"
_TRIALS_BEFORE_PRUNING = 5
_RANDOM_TRIALS = 8


@dataclass(frozen=True, kw_only=True)
class Trial:
    """One trial of a sweep.

    Attributes:
        number: From 0. Its run is in the folder `trial-NUMBER`.
        settings: Its values for the space.
        outcome: "finished"; "pruned", if it was stopped for lagging; "diverged"; or "failed".
        score: The mean return of its last evaluation, or None if it diverged or failed.
        error: Why it diverged or failed.
    """

    number: int
    settings: dict[str, Any]
    outcome: str
    score: float | None
    error: str | None = None


def optuna_module() -> Any:
    return require("optuna", extra="sweep", purpose="A sweep")


class Study:
    def __init__(self, path: Path, space: Space, *, seed: int, prunes: bool) -> None:
        self._optuna = optuna = optuna_module()
        self._space, self._seed = space, seed
        if path.exists() and (data := path.read_bytes())[-1:] != b"\n":
            os.truncate(path, data.rfind(b"\n") + 1)  # a kill has cut its last line short
        journal = optuna.storages.journal
        storage = journal.JournalStorage(journal.JournalFileBackend(str(path), _NoLock()))
        # The first evaluation says little, and would favour whatever starts fast.
        median = optuna.pruners.MedianPruner(_TRIALS_BEFORE_PRUNING, n_warmup_steps=2)
        self._study = optuna.create_study(
            study_name=_NAME,
            storage=storage,
            direction="maximize",
            pruner=median if prunes else optuna.pruners.NopPruner(),
            load_if_exists=True,
        )

    def to_run(self, total: int) -> Iterator[tuple[Any, dict[str, Any]]]:
        """Each trial with its settings: first those that were cut off, and then new ones."""
        for earlier in self._study.get_trials(states=[self._optuna.trial.TrialState.RUNNING]):
            self._seed_for(earlier.number)
            yield self._suggested(self._optuna.Trial(self._study, earlier._trial_id))
        for number in range(len(self._study.get_trials(deepcopy=False)), total):
            self._seed_for(number)
            yield self._suggested(self._study.ask())

    def goes_on(self, trial: Any, evaluation: int, score: float) -> bool:
        """Note an evaluation, and say whether the trial keeps up with the earlier ones."""
        known = self._study.get_trials(deepcopy=False)[trial.number].intermediate_values
        if evaluation not in known:  # as it is if a kill came before the next checkpoint
            trial.report(score, evaluation)
        return not trial.should_prune()

    def end(self, trial: Any, outcome: str, score: float | None, error: str | None) -> None:
        states = self._optuna.trial.TrialState
        trial.set_user_attr("result", {"outcome": outcome, "score": score, "error": error})
        if outcome in ("pruned", "failed"):
            self._study.tell(trial, state=states.PRUNED if outcome == "pruned" else states.FAIL)
        else:  # the sampler ignores a failure, and would go back to settings that diverge
            self._study.tell(trial, -math.inf if score is None else score)

    def trials(self) -> list[Trial]:
        """Those that have ended."""
        return [
            Trial(number=each.number, settings=own["settings"], **own["result"])
            for each in self._study.get_trials(deepcopy=False)
            if each.state.is_finished() and "result" in (own := each.user_attrs)
        ]

    def _seed_for(self, number: int) -> None:
        """A sampler for each trial, so that a sweep which was killed goes on as it would have."""
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", self._optuna.exceptions.ExperimentalWarning)
            self._study.sampler = self._optuna.samplers.TPESampler(
                seed=derive_seed(self._seed, f"trial {number}") % 2**32,
                n_startup_trials=_RANDOM_TRIALS,
                multivariate=True,
                constant_liar=True,  # keeps parallel trials apart
            )

    def _suggested(self, trial: Any) -> tuple[Any, dict[str, Any]]:
        settings = {name: each.suggest(trial, name) for name, each in self._space.items()}
        trial.set_user_attr("settings", settings)
        return trial, settings


@contextmanager
def optuna_quiet() -> Iterator[None]:
    logging = optuna_module().logging
    before = logging.get_verbosity()
    logging.set_verbosity(logging.ERROR)
    try:
        yield
    finally:
        logging.set_verbosity(before)


class _NoLock:
    """The sweep's folder is locked already. Optuna's own lock is a file that a kill would leave."""

    def acquire(self) -> bool:
        return True

    def release(self) -> None:
        pass
