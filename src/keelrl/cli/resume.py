"""`keelrl resume`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from keelrl.cli._output import output_of_training, report_run
from keelrl.cli._parser import Parser, number
from keelrl.experiments import SEEDS_FILE, SWEEP_FILE


def run(argv: Sequence[str]) -> int:
    parser = Parser("resume", "Finish a run from its last checkpoint, or train it for longer.")
    parser.epilog = "To change any other setting, edit config.toml in the run's folder."
    parser.add_argument("path", metavar="DIR", help="the folder of a run, of seeds or of a sweep")
    parser.add_argument("--steps", type=number, metavar="N", help="a new total")
    parser.add_argument("--env", metavar="ENV", help="the environment again, if its file has moved")
    parser.add_argument("--dataset", metavar="PATH", help="the dataset again, if it has moved")
    parser.add_argument("--eval-env", metavar="ENV", help="the one for evaluations again")
    parser.add_env_options(", in place of the run's")
    parser.add_own_code_options()
    parser.add_argument("--device", metavar="NAME", help="another device to carry on with")
    parser.add_argument("--workers", type=number, metavar="N", help="another number of workers")
    parser.add_argument("--ray", metavar="ADDRESS", help="another cluster, or off")
    parser.add_argument("--jobs", type=number, metavar="N", help="seeds or trials at once")
    parser.add_argument("--json", action="store_true", help="print the result as one JSON object")
    arguments = vars(parser.parse(argv))
    folder = Path(arguments.pop("path")).expanduser()
    as_json, jobs = arguments.pop("json"), arguments.pop("jobs")
    if (folder / SWEEP_FILE).is_file():
        return _resume_sweep(folder, arguments, jobs, as_json=as_json)
    if (folder / SEEDS_FILE).is_file():
        from keelrl.cli._seeds import resume_seeds

        return resume_seeds(folder, arguments, jobs, as_json=as_json)
    if jobs is not None:
        raise ValueError(f"--jobs is for a folder of seeds or a sweep, and {folder} is neither.")

    from keelrl.training import resume

    with output_of_training(as_json):
        result = resume(folder, progress=True, **arguments)
    report_run(result, as_json=as_json)
    return 0


def _resume_sweep(folder: Path, again: dict[str, Any], jobs: int | None, *, as_json: bool) -> int:
    from keelrl.cli.sweep import report_sweep
    from keelrl.experiments import resume_sweep

    if again["steps"] is not None:
        raise ValueError("The trials of a sweep must all take the same steps. Leave --steps out.")
    with output_of_training(as_json):
        result = resume_sweep(folder, again, jobs=1 if jobs is None else jobs, progress=True)
    report_sweep(result, as_json=as_json)
    return 0
