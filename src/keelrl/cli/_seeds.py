"""`keelrl train --seeds`, and `keelrl resume` for its folder. Torch is loaded only in the jobs."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import mean
from typing import Any

from keelrl._processes import Failure
from keelrl._support import command_line, score_text
from keelrl.cli._output import output_of_training, print_json, run_as_json
from keelrl.cli._parser import Parser, number
from keelrl.experiments import Job, finish_seeds, raise_failures, started_processes


def train_seeds(argv: Sequence[str]) -> int:
    peek = Parser("train", "")
    peek.add_argument("--seeds", nargs="*")
    peek.add_argument("--jobs", type=number)
    peek.add_argument("--ray")
    known = peek.parse_known_args(argv)[0]
    begin = Job.of(f"{__name__}:begin", argv)
    return _finish(begin, {}, known.jobs, known.ray, len(known.seeds), as_json="--json" in argv)


def resume_seeds(folder: Path, again: dict[str, Any], jobs: int | None, *, as_json: bool) -> int:
    ray = again.pop("ray")
    take_up = Job.of("keelrl.experiments._seed_jobs:take_up", folder, again, jobs is None)
    return _finish(take_up, again, jobs, ray, 2, as_json=as_json)


def begin(argv: Sequence[str]) -> Any:
    """A job, since the flags depend on the algorithm. For a wrong one it gives the exit status."""
    from keelrl.cli._train_flags import parse_train
    from keelrl.experiments import begin_seeds

    try:
        arguments, several = parse_train(argv)
    except SystemExit as ending:
        return ending.code
    algorithm, env, out, _ = map(arguments.pop, ("algorithm", "env", "out", "json"))
    arguments.pop("ray", None)
    picks_jobs = several["jobs"] is None
    return begin_seeds(algorithm, env, arguments, several["seeds"], out, picks_jobs=picks_jobs)[0]


def _finish(
    first: Job,
    again: Mapping[str, Any],
    jobs: int | None,
    ray: str | None,
    count: int,
    *,
    as_json: bool,
) -> int:
    with output_of_training(as_json), started_processes(jobs, ray, count) as processes:
        experiment = processes.run(first)
        if isinstance(experiment, int):
            return experiment
        if isinstance(experiment, Failure):
            raise experiment.error()
        outcomes = finish_seeds(experiment, again, processes, jobs, ray, progress=True)
    if as_json:
        runs = [{"seed": seed, **_as_json(outcome)} for seed, outcome in outcomes.items()]
        print_json({"path": str(experiment.folder), "runs": runs})
    raise_failures(experiment, outcomes)
    if not as_json:
        _summarize(experiment.folder, [*outcomes.values()])
    return 0


def _as_json(outcome: Any) -> dict[str, Any]:
    return {"error": outcome.message} if isinstance(outcome, Failure) else run_as_json(outcome)


def _summarize(folder: Path, runs: list[Any]) -> None:
    for name, title in ("mean_return", "Final score"), ("eval_return", "Last evaluation"):
        if None not in (scores := [run[name] for run in runs]):
            middle, low, high = (score_text(pick(scores)) for pick in (mean, min, max))
            print(f"{title}: {middle} on average, from {low} to {high}.")
    print(f"For intervals: {command_line('keelrl', 'compare', folder)}")
