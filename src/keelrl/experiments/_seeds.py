"""One configuration on several seeds. Like `_jobs.py`, it loads no torch until it needs to."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

from keelrl._processes import Failure
from keelrl._support import command_line, usable_cores, whole_number
from keelrl.errors import WorkerError
from keelrl.experiments._jobs import Job, Processes
from keelrl.experiments._schedule import run_side_by_side
from keelrl.experiments._status import Status

if TYPE_CHECKING:
    from keelrl.training import Run

SEEDS_FILE, SWEEP_FILE = "seeds.json", "sweep.json"
_MOST_SEEDS = 10_000
_MOST_JOBS = 1024

Outcomes = dict[int, "dict[str, Any] | Failure"]


@dataclass(frozen=True, kw_only=True)
class Seeds:
    """An experiment whose file is written. `cpus` and `gpus` are what each of its runs takes."""

    folder: Path
    seeds: list[int]
    title: str
    steps: int
    is_small: bool
    cpus: int
    gpus: int


def train_seeds(
    algorithm: Any,
    env: Any,
    seeds: Iterable[int],
    *,
    out: str | os.PathLike[str] | None = None,
    jobs: int | None = None,
    ray: str | None = None,
    progress: bool = False,
    **arguments: Any,
) -> list[Run]:
    """Train once for each seed, in other processes. Each run equals `train`'s, bit for bit.

    Args:
        algorithm: As in `keelrl.train`.
        env: As in `keelrl.train`.
        seeds: Such as `range(5)`.
        out: A new or empty folder, which gets `seed-0` and so on. The default is under `runs`.
        jobs: How many train at once. The default is one for each core, or just one if a run takes
            a GPU, workers or several threads. On Ray it is as many as there is room for.
        ray: Run the seeds on this cluster: "local", "auto" or "host:port". All its nodes must
            see the current folder and `out`.
        progress: Print how the runs are doing.
        **arguments: The others of `keelrl.train`.

    Returns:
        The runs, in the order of `seeds`.

    Raises:
        WorkerError: Some seeds failed. It is raised after the others have finished.
    """
    from keelrl.experiments._seed_jobs import begin_seeds

    seeds = checked_seeds(seeds)
    with started_processes(jobs, ray, len(seeds)) as processes:
        begun, recipe = begin_seeds(algorithm, env, arguments, seeds, out, picks_jobs=jobs is None)
        outcomes = finish_seeds(begun, recipe.objects, processes, jobs, ray, progress=progress)
    return _runs(begun, outcomes, recipe.objects)


def resume_seeds(
    path: str | os.PathLike[str],
    *,
    jobs: int | None = None,
    ray: str | None = None,
    progress: bool = False,
    **arguments: Any,
) -> list[Run]:
    """Finish all the seeds in a folder, also those that failed or never began.

    Args:
        path: The folder that `train_seeds` wrote.
        jobs: As in `train_seeds`.
        ray: As in `train_seeds`.
        progress: Print how the runs are doing.
        **arguments: The others of `keelrl.resume`, such as `steps`.
    """
    from keelrl.experiments._seed_jobs import take_up

    if not ((folder := Path(path).expanduser()) / SEEDS_FILE).is_file():
        raise FileNotFoundError(
            f"{folder} holds no {SEEDS_FILE}. Give the folder that train_seeds wrote, or for a "
            "single run use keelrl.resume."
        )
    with started_processes(jobs, ray, 1) as processes:
        begun = take_up(folder, arguments, jobs is None)
        outcomes = finish_seeds(begun, arguments, processes, jobs, ray, progress=progress)
    return _runs(begun, outcomes, arguments)


@contextmanager
def started_processes(jobs: int | None, ray: str | None, count: int) -> Iterator[Processes]:
    """The first of those that will be needed, which import torch while the settings are checked."""
    checked_jobs(jobs)
    if "MASTER_ADDR" in os.environ and os.environ.get("WORLD_SIZE", "1") != "1":
        raise ValueError(
            "Seeds and sweeps start their own processes, which cannot be learners of one run. "
            "Start this without torchrun, or give torchrun one seed at a time."
        )
    processes = Processes()
    try:
        processes.start(0 if _is_cluster(ray) else min(jobs or min(usable_cores(), 2), count))
        yield processes
    except BaseException:
        processes.close(at_once=True)
        raise
    processes.close()


def finish_seeds(
    experiment: Seeds,
    again: Mapping[str, Any],
    processes: Processes,
    jobs: int | None,
    ray: str | None,
    *,
    progress: bool,
) -> Outcomes:
    """Each seed's result or failure. `again` holds the objects, and any changes of a resume."""
    folder, seeds = experiment.folder, experiment.seeds
    outcomes: Outcomes = {}
    status = Status(experiment.steps, shows=progress)

    def finish(seed: int, job: Job) -> tuple[int, Any]:
        with status.following(f"seed {seed}", seed_folder(folder, seed)):
            return seed, pool.run(job)

    def note(ended: tuple[int, Any]) -> None:
        outcomes[ended[0]] = ended[1]
        status.ended(f"seed {ended[0]}", ended[1])

    with ExitStack() as stack:
        pool: Any = processes
        count = jobs or (usable_cores() if experiment.is_small else 1)
        if ray and _is_cluster(ray):
            from keelrl.experiments._ray_jobs import RayTasks

            needs = {"cpus": experiment.cpus, "gpus": experiment.gpus}
            pool, count = stack.enter_context(closing(RayTasks(ray, **needs))), jobs or _MOST_JOBS
        count = min(count, len(seeds))
        status.say(
            f"Training {experiment.title} in {folder}: {len(seeds)} seeds, {count} at a time"
        )
        name = "keelrl.experiments._seed_jobs:finish_seed"
        calls = (partial(finish, seed, Job.of(name, folder, seed, again)) for seed in seeds)
        try:
            run_side_by_side(calls, count, pool, on_result=note, while_waiting=status.show)
        except KeyboardInterrupt:
            status.say(f"Stopped. To go on: {command_line('keelrl', 'resume', folder)}")
            raise
    return {seed: outcomes[seed] for seed in seeds}


def raise_failures(experiment: Seeds, outcomes: Outcomes) -> None:
    failures = {seed: each for seed, each in outcomes.items() if isinstance(each, Failure)}
    if not failures:
        return
    first, messages = next(iter(failures.values())), Counter(f.message for f in failures.values())
    if messages[first.message] == len(outcomes):  # not a matter of the seed
        raise first.error("Every seed")
    lines = [f"seed {seed}: {failure.message}" for seed, failure in islice(failures.items(), 10)]
    resume = command_line("keelrl", "resume", experiment.folder)
    summary = f"{len(failures)} of {len(outcomes)} seeds failed. To try them again: {resume}"
    raise WorkerError("\n".join([summary, *lines]), first.traceback)


def checked_seeds(seeds: Any) -> list[int]:
    if isinstance(seeds, str) or not isinstance(seeds, Iterable):
        raise TypeError(f"seeds must be a list, such as [0, 1, 2], but it is {seeds!r}.")
    found = [whole_number("Each seed", seed, at_least=0) for seed in islice(seeds, _MOST_SEEDS + 1)]
    if not 0 < len(found) <= _MOST_SEEDS:
        raise ValueError(f"Give from 1 to {_MOST_SEEDS:,} seeds, as in: --seeds 0 1 2")
    seed, count = Counter(found).most_common(1)[0]
    if count > 1:
        raise ValueError(f"Seed {seed} is given twice, and would give the same run. Remove one.")
    return found


def checked_jobs(jobs: int | None) -> None:
    if jobs is not None and whole_number("jobs", jobs, at_least=1) > _MOST_JOBS:
        raise ValueError(f"jobs must be at most {_MOST_JOBS}, but it is {jobs}.")


def seed_folder(folder: Path, seed: int) -> Path:
    return folder / f"seed-{seed}"


def _is_cluster(ray: str | None) -> bool:
    return ray not in (None, "off")


def _runs(experiment: Seeds, outcomes: Outcomes, again: Mapping[str, Any]) -> list[Run]:
    from keelrl.training import Run, load_policy

    raise_failures(experiment, outcomes)
    loading: Any = {name: again.get(name) for name in ("network", "algorithm")}
    ended: Any = outcomes.values()
    return [Run(policy=load_policy(each["path"], **loading), **each) for each in ended]
