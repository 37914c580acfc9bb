"""The jobs of `_seeds.py`, which run where torch is loaded."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

from keelrl._support import command_line
from keelrl.envs import EnvSource
from keelrl.experiments._recipe import Recipe
from keelrl.experiments._seeds import SEEDS_FILE, Seeds, checked_seeds, seed_folder
from keelrl.nn import suitable_threads
from keelrl.training import Plan, Run, RunDirectory, sources_of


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
        _require_unused(folder := Path(out).expanduser())
    recipe.write(folder / SEEDS_FILE, seeds=seeds)
    return described(folder, seeds, plan, is_small), recipe


def take_up(folder: Path, again: Mapping[str, Any], picks_jobs: bool) -> Seeds:
    """`again` are the arguments of `resume`."""
    recipe, others = Recipe.read(folder / SEEDS_FILE)
    seeds = checked_seeds(others.get("seeds"))
    recipe = recipe.given_again(again)
    plan, arguments = recipe.plan(folder), recipe.arguments(folder)
    changed = (name for name in ("steps", "device", "workers") if again.get(name) is not None)
    kept = {name: getattr(plan.run, name) for name in changed}
    if kept:  # for the seeds that a later resume begins
        recipe.changed(**kept).write(folder / SEEDS_FILE, seeds=seeds)
    is_small = picks_jobs and _is_small(plan, arguments["env"], arguments)
    return described(folder, seeds, plan, is_small)


def finish_seed(folder: Path, seed: int, again: Mapping[str, Any]) -> dict[str, Any]:
    """The fields of its `Run`, but for the policy."""
    recipe = Recipe.read(folder / SEEDS_FILE)[0].given_again(again).changed(seed=seed)
    run = recipe.finish(seed_folder(folder, seed))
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


def _is_small(plan: Plan, env: Any, given: Mapping[str, Any]) -> bool:
    """Whether a run keeps just one core busy."""
    run, source = plan.run, sources_of(plan, EnvSource.of(env), given).training
    if run.device != "cpu" or run.workers or run.threads > 1 or run.backend == "torch":
        return False
    if source.takes_num_envs or source.is_live:
        return False
    with source.open(backend="gymnasium") as one:
        return one.device is None and (run.threads == 1 or suitable_threads(one.obs_spec) == 1)


def _require_unused(folder: Path) -> None:
    """Seeds of which none has saved anything give way, as a single run does."""
    if not (folder / SEEDS_FILE).exists():
        if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
            raise FileExistsError(f"{folder} is not an empty folder. Choose a new one.")
        folder.mkdir(parents=True, exist_ok=True)
    elif any(RunDirectory(path).has_saved() for path in folder.iterdir()):
        raise FileExistsError(
            f"{folder} already holds runs. Choose another folder, or finish those: "
            + command_line("keelrl", "resume", folder)
        )
