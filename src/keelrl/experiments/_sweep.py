"""Searches for settings with Optuna, and scores the winner again on seeds that it has not seen."""

import json
import os
import shutil
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

from keelrl._processes import Failure
from keelrl._support import command_line, score_text, whole_number
from keelrl.envs import EnvSource
from keelrl.errors import DivergedError, WorkerError
from keelrl.experiments._jobs import Ask, Job, Processes
from keelrl.experiments._recipe import Recipe
from keelrl.experiments._schedule import run_side_by_side
from keelrl.experiments._seed_jobs import described
from keelrl.experiments._seeds import SEEDS_FILE, SWEEP_FILE, finish_seeds, started_processes
from keelrl.experiments._space import Space, read_space
from keelrl.experiments._status import Status
from keelrl.experiments._study import Study, Trial, optuna_module, optuna_quiet
from keelrl.training import Plan, Progress, RunDirectory, write_settings

_EVALUATIONS = 5  # in a trial, unless eval_every is set
_MOST_TRIALS = 100_000
_FAILURES_TO_GIVE_UP = 3  # if nothing else has come of any trial


@dataclass(frozen=True, kw_only=True)
class Sweep:
    """A finished sweep.

    Attributes:
        path: Its folder.
        config: The file `best.toml`, which `train` takes as `config`.
        best: The trial with the highest score. That score is too high, since luck helped it win.
        fresh_scores: The winner's last evaluation on each seed that no trial had, or None where it
            diverged or failed. These say what to expect of its settings.
        trials: All of them, in order.
    """

    path: Path
    config: Path
    best: Trial
    fresh_scores: dict[int, float | None]
    trials: list[Trial]


@dataclass(frozen=True, kw_only=True)
class _Search:
    """What a sweep's file holds beside its recipe."""

    space: dict[str, Any]
    trials: int
    fresh_seeds: int
    prune: bool

    def __post_init__(self) -> None:
        for name, least in ("trials", 1), ("fresh_seeds", 0):
            count = whole_number(name, getattr(self, name), at_least=least)
            if count > _MOST_TRIALS:
                raise ValueError(f"{name} must be at most {_MOST_TRIALS:,}, but it is {count:,}.")
            object.__setattr__(self, name, count)


def sweep(
    algorithm: Any,
    env: Any,
    *,
    space: str | os.PathLike[str] | Mapping[str, Any] | None = None,
    trials: int = 20,
    out: str | os.PathLike[str] | None = None,
    jobs: int = 1,
    fresh_seeds: int = 3,
    prune: bool = True,
    progress: bool = False,
    **arguments: Any,
) -> Sweep:
    """Search for the settings whose last evaluation is highest. It needs the `sweep` extra.

    Called again with the same arguments, it goes on where it was stopped, or up to more `trials`.

    Args:
        algorithm: As in `keelrl.train`.
        env: As in `keelrl.train`.
        space: A TOML file or a dict. It has a list of choices for each setting, or a range such as
            `{"low": 1e-5, "high": 1e-2, "log": True}`. The default is the algorithm's own space.
        trials: How many runs to try in all.
        out: A new or empty folder. The default is a new one under `runs`.
        jobs: How many trials run at once, each in a process of its own.
        fresh_seeds: On how many other seeds the winner is trained again.
        prune: Stop a trial whose evaluations lag behind the median of the earlier ones.
        progress: Print each trial's result.
        **arguments: The others of `keelrl.train`, which hold for all trials.

    Raises:
        ValueError: The space has a wrong name or range. Nothing has been trained or written.
        DivergedError: No trial has a score, since they all diverged.
    """
    with started_processes(jobs, None, 1) as processes:
        optuna_module()
        recipe, plan = _evaluating(algorithm, env, arguments)
        fixed = recipe.settings
        if space is not None and plan.run.init_from:  # a space beats the settings that it implies
            fixed = _evaluating(algorithm, env, arguments | {"init_from": None})[0].settings
        dimensions = read_space(space, plan, fixed.keys())
        written = {name: dimension.to_json() for name, dimension in dimensions.items()}
        search = _Search(space=written, trials=trials, fresh_seeds=fresh_seeds, prune=prune)
        label = f"sweep-{plan.algorithm.name}-{EnvSource.of(env).label}"
        folder = RunDirectory.numbered(Path("runs"), label).path if out is None else Path(out)
        return _Sweeper(folder.expanduser(), recipe, search, processes, jobs, progress).finish()


def resume_sweep(folder: Path, again: Mapping[str, Any], *, jobs: int, progress: bool) -> Sweep:
    """`again` are the objects that its file could not hold."""
    with started_processes(jobs, None, 1) as processes:
        recipe, stored = Recipe.read(folder / SWEEP_FILE)
        recipe.require_same_task(again, folder)
        search = _Search(**stored["search"])
        return _Sweeper(
            folder, recipe.given_again(again), search, processes, jobs, progress
        ).finish()


def run_trial(recipe: Recipe, out: Path, ask: Ask) -> dict[str, Any]:
    """A job. After each evaluation but the last, it asks whether to go on."""
    plan, outcome = recipe.plan(out.parent), "finished"

    def goes_on(now: Progress) -> bool:
        nonlocal outcome
        report = now.steps // plan.run.eval_every, now.metrics["eval_return"]
        if not ask(report) and now.steps < plan.run.steps:
            outcome = "pruned"
        return outcome != "pruned"

    try:
        score = recipe.finish(out, goes_on).eval_return
    except DivergedError as error:
        return {"outcome": "diverged", "score": None, "error": str(error)}
    if score is None:
        raise ValueError("The run ended before its first evaluation. Lower eval_every.")
    return {"outcome": outcome, "score": score, "error": None}


def _evaluating(algorithm: Any, env: Any, arguments: Mapping[str, Any]) -> tuple[Recipe, Plan]:
    """With evaluations, by which trials are scored. The user's own `eval_every` stays."""
    recipe, plan = Recipe.of(algorithm, env, arguments, defaults={"eval_every": 1})
    steps, every = plan.run.steps, recipe.settings.get("eval_every")
    if every and every > steps:
        raise ValueError(f"eval_every is {every:,}, so no trial of {steps:,} steps has a score.")
    return recipe.changed(eval_every=every or max(steps // _EVALUATIONS, 1)), plan


class _Sweeper:
    def __init__(
        self,
        folder: Path,
        recipe: Recipe,
        search: _Search,
        processes: Processes,
        jobs: int,
        shows: bool,
    ) -> None:
        self._folder, self._recipe, self._search = folder, recipe, search
        self._processes, self._jobs, self._shows = processes, jobs, shows
        self._plan = recipe.plan(folder)
        self._status = Status(self._plan.run.steps, shows=shows)
        self._config = folder / "best.toml"

    def finish(self) -> Sweep:
        search, plan = self._search, self._plan
        space: Space = read_space(search.space, plan, frozenset())
        self._require_ours()
        with RunDirectory(self._folder).locked(), optuna_quiet():
            self._recipe.write(self._folder / SWEEP_FILE, search=vars(search))
            journal = self._folder / "study.log"
            self._study = Study(journal, space, seed=plan.run.seed, prunes=search.prune)
            self._status.say(f"Searching {', '.join(space)} in {self._folder}")
            try:
                run_side_by_side(
                    self._calls(),
                    self._jobs,
                    self._processes,
                    on_result=self._note,
                    while_waiting=self._status.show,
                )
                best = self._write_best() or self._without_a_score()
                fresh = self._score_again(best)
            except KeyboardInterrupt:
                resume = command_line("keelrl", "resume", self._folder)
                self._status.say(f"Stopped. To go on: {resume}")
                raise
        found = {"best": best, "fresh_scores": fresh, "trials": self._study.trials()}
        return Sweep(path=self._folder, config=self._config, **found)  # type: ignore[arg-type]

    def _require_ours(self) -> None:
        """An earlier sweep's trials count only if they were of the same question."""
        folder = self._folder
        if not (folder / SWEEP_FILE).exists():
            RunDirectory(folder).require_empty(SWEEP_FILE)
            return
        recipe, stored = Recipe.read(folder / SWEEP_FILE)
        before = vars(recipe) | recipe.settings | {"space": stored["search"]["space"]}
        now = vars(self._recipe) | self._recipe.settings | {"space": self._search.space}
        names = sorted((before.keys() | now.keys()) - {"settings", "objects"})
        if changed := [name for name in names if before.get(name) != now.get(name)]:
            raise FileExistsError(
                f"{folder} holds a sweep with another {changed[0]}. Choose another folder, or "
                f"finish that one: {command_line('keelrl', 'resume', folder)}"
            )

    def _calls(self) -> Iterator[Callable[[], tuple[Any, Any]]]:
        def run(trial: Any, job: Job, out: Path) -> tuple[Any, Any]:
            with self._status.following(f"trial {trial.number}", out):
                return trial, self._processes.run(job, lambda at: self._study.goes_on(trial, *at))

        for trial, settings in self._study.to_run(self._search.trials):
            out, recipe = self._folder / f"trial-{trial.number}", self._recipe.changed(**settings)
            yield partial(run, trial, Job.of(f"{__name__}:run_trial", recipe, out, asks=True), out)

    def _note(self, ended: tuple[Any, Any]) -> None:
        trial, result = ended
        if isinstance(failure := result, Failure):
            result = {"outcome": "failed", "score": None, "error": failure.message}
        self._study.end(trial, **result)
        self._write_best()
        values = " ".join(f"{k}={_shown(v)}" for k, v in trial.user_attrs["settings"].items())
        score = "" if result["score"] is None else f" at {score_text(result['score'])}"
        why = f"\n  {failure.message}" if isinstance(failure, Failure) else ""
        self._status.say(f"trial {trial.number} {result['outcome']}{score}: {values}{why}")
        outcomes = {each.number: each.outcome for each in self._study.trials()}
        first = range(min(_FAILURES_TO_GIVE_UP, self._search.trials))  # not the quickest to end
        if {*outcomes.values(), *map(outcomes.get, first)} == {"failed"}:
            self._give_up(failure)

    def _give_up(self, failure: Failure) -> None:
        """The cause is not in the space. Once it is mended, the folder can be used afresh."""
        self._processes.close(at_once=True)
        if not any(RunDirectory(path).has_saved() for path in self._folder.glob("trial-*")):
            for path in self._folder.glob("trial-*"):
                shutil.rmtree(path)
            for name in SWEEP_FILE, "study.log":
                (self._folder / name).unlink()
        raise failure.error("Every trial")

    def _write_best(self) -> Trial | None:
        finished = (each for each in self._study.trials() if each.outcome == "finished")
        if best := max(finished, key=lambda each: each.score or 0.0, default=None):
            settings = self._recipe.settings | best.settings
            settings.pop("seed", None)
            write_settings(self._config, self._plan.algorithm, settings)
        return best

    def _without_a_score(self) -> NoReturn:
        trials = self._study.trials()
        if any(each.outcome == "diverged" for each in trials):
            raise DivergedError("Every trial diverged or failed. Lower learning_rate in the space.")
        raise WorkerError(f"No trial finished. The last ended so: {trials[-1].error}")

    def _score_again(self, best: Trial) -> dict[int, float | None]:
        first, count = self._plan.run.seed + 1, self._search.fresh_seeds
        if not (seeds := list(range(first, first + count))):
            return {}
        folder, recipe = (
            self._folder / f"winner-{best.number}",
            self._recipe.changed(**best.settings),
        )
        folder.mkdir(exist_ok=True)
        recipe.write(folder / SEEDS_FILE, seeds=seeds)
        experiment = described(folder, seeds, self._plan, is_small=False)
        outcomes = finish_seeds(
            experiment, recipe.objects, self._processes, self._jobs, None, progress=self._shows
        )
        return {
            seed: None if isinstance(outcome, Failure) else outcome["eval_return"]
            for seed, outcome in outcomes.items()
        }


def _shown(value: Any) -> str:
    return f"{value:.3g}" if isinstance(value, float) else json.dumps(value, separators=(",", ":"))
