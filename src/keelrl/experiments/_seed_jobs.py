"""The jobs of `_seeds.py`, which run where torch is loaded."""

import os
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

from keelrl._support import command_line
from keelrl.envs import EnvSource
from keelrl.experiments._recipe import Recipe
from keelrl.experiments._seeds import SEEDS_FILE, Seeds, checked_seeds, seed_folder
from keelrl.nn import suitable_threads
from keelrl.training import Plan, Run, RunDirectory, StoredRun, sources_of


def begin_seeds(
    algorithm: Any,
    env: Any,
    arguments: Mapping[str, Any],
    seeds: Sequence[int],
    out: str | os.PathLike[str] | None,
    *,
    picks_jobs: bool,
) -> tuple[Seeds, Recipe]:
    """Check the arguments, and only then write the experiment's file."""
    if "seed" in arguments:
        raise ValueError("Both seed and seeds are given. Leave seed out.")
    recipe, plan = Recipe.of(algorithm, env, arguments)
    recipe = recipe.changed(ray=None) if recipe.settings.get("ray") else recipe
    recipe.settings.pop("seed", None)  # a config file's
    seeds, is_small = checked_seeds(seeds), picks_jobs and _is_small(plan, env, arguments)
    if out is None:
        label = f"{plan.algorithm.name}-{EnvSource.of(env).label}"
        folder = RunDirectory.numbered(Path("runs"), label).path
    else:
        _claim(folder := Path(out).expanduser())
    recipe.write(folder / SEEDS_FILE, seeds=seeds)
    return described(folder, seeds, plan, is_small), recipe


def take_up(folder: Path, again: Mapping[str, Any], picks_jobs: bool) -> Seeds:
    """`again` are the arguments of `resume`."""
    recipe, others = Recipe.read(folder / SEEDS_FILE)
    seeds = checked_seeds(others.get("seeds"))
    recipe.require_same_task(again, folder)
    recipe = recipe.given_again(again)
    plan, arguments = recipe.plan(folder), recipe.arguments(folder)
    changed = (name for name in ("steps", "device", "workers") if again.get(name) is not None)
    kept = {name: getattr(plan.run, name) for name in changed}
    for run in (RunDirectory(seed_folder(folder, seed)) for seed in seeds if "steps" in kept):
        if (done := run.saved_steps()) and plan.run.steps < min(done, _total_of(run)):
            raise ValueError(
                f"{run.path} has already taken {done:,} steps. steps is the new total, "
                f"so to train for {plan.run.steps:,} more, give {done + plan.run.steps}."
            )
    is_small = picks_jobs and _is_small(plan, arguments["env"], arguments)
    if kept:  # for the seeds that this resume does not get to
        total = kept.get("steps", others.get("new_total"))
        recipe.changed(**kept).write(folder / SEEDS_FILE, seeds=seeds, new_total=total)
    return described(folder, seeds, plan, is_small)


def finish_seed(folder: Path, seed: int, again: Mapping[str, Any]) -> dict[str, Any]:
    """The fields of its `Run`, but for the policy."""
    recipe, others = Recipe.read(folder / SEEDS_FILE)
    directory, total = RunDirectory(seed_folder(folder, seed)), others.get("new_total")
    if total and 0 < directory.saved_steps() <= total != _total_of(directory):
        recipe = recipe.given_again({"steps": total})  # an earlier resume did not get to this seed
    run = recipe.given_again(again).changed(seed=seed).finish(directory.path)
    return {each.name: getattr(run, each.name) for each in fields(Run) if each.name != "policy"}


def described(folder: Path, seeds: list[int], plan: Plan, is_small: bool) -> Seeds:
    run = plan.run
    return Seeds(
        folder=folder,
        seeds=seeds,
        title=f"{plan.algorithm.name} on {plan.env or 'your environment'}",
        steps=run.steps,
        is_small=is_small,
        cpus=max(run.threads, run.workers, 1),
        gpus=int(run.device.startswith("cuda")),
    )


def _total_of(run: RunDirectory) -> Any:
    return StoredRun.read(run.config).settings.get("steps", 0)


def _is_small(plan: Plan, env: Any, given: Mapping[str, Any]) -> bool:
    """Whether a run keeps just one core busy."""
    run, source = plan.run, sources_of(plan, EnvSource.of(env), given).training
    if run.device != "cpu" or run.workers or run.threads > 1 or run.backend == "torch":
        return False
    if source.takes_num_envs or source.is_live:
        return False
    with source.open(backend="gymnasium") as one:
        return one.device is None and (run.threads == 1 or suitable_threads(one.obs_spec) == 1)


def _claim(folder: Path) -> None:
    """Seeds of which none has saved anything give way, as a single run does."""
    if not (folder / SEEDS_FILE).exists():
        RunDirectory(folder).require_empty(SEEDS_FILE)
        folder.mkdir(parents=True, exist_ok=True)
    runs = [RunDirectory(path) for path in folder.glob("seed-*") if path.is_dir()]
    if any(run.has_saved() for run in runs):
        raise FileExistsError(
            f"{folder} already holds runs. Choose another folder, or finish those: "
            + command_line("keelrl", "resume", folder)
        )
    for run in runs:
        with run.locked():  # which refuses one that is still training
            run.require_unused()
    for run in runs:
        shutil.rmtree(run.path)
