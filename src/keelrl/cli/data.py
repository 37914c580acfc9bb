"""`keelrl data`. Its `info` loads no torch."""

import json
import sys
from collections.abc import Sequence
from pathlib import Path

from keelrl._support import command_line, score_text, unknown_name
from keelrl.cli._parser import Parser, number
from keelrl.cli.eval import add_playing_options

_USAGE = """\
usage: keelrl data info PATH [options]         show what a dataset holds
       keelrl data record DIR PATH [options]   write a run's episodes as a Minari dataset

'keelrl data info --help' and 'keelrl data record --help' list their options."""
_RECORDING_SEED = 1000  # as in `record`, which is not imported for --help


def run(argv: Sequence[str]) -> int:
    actions = {"info": _info, "record": _record}
    if not argv:
        print(_USAGE, file=sys.stderr)
        return 2
    if argv[0] in ("-h", "--help"):
        print(_USAGE)
    elif argv[0] in actions:
        actions[argv[0]](argv[1:])
    else:
        raise ValueError(unknown_name("command", argv[0], actions))
    return 0


def _info(argv: Sequence[str]) -> None:
    parser = Parser("data info", "Read a whole dataset, and show what it holds.")
    parser.add_argument("path", metavar="PATH", help="a file, a Minari folder or a Minari id")
    parser.add_argument(
        "--max-episode-steps",
        type=number,
        metavar="N",
        help="the time limit, for a flat file that does not show it",
    )
    parser.add_argument("--json", action="store_true", help="print the result as one JSON object")
    arguments = parser.parse(argv)

    from keelrl.datasets import inspect_dataset

    summary = inspect_dataset(arguments.path, max_episode_steps=arguments.max_episode_steps)
    if arguments.json:
        print(json.dumps(summary.to_json()))
    else:
        print(summary if summary.info.notes else f"{summary}\nNothing looks suspicious.")


def _record(argv: Sequence[str]) -> None:
    parser = Parser("data record", "Write a saved run's episodes as a Minari dataset.")
    parser.add_argument("policy", metavar="DIR", help="the run's folder")
    parser.add_argument("path", metavar="PATH", help="a new folder for the dataset")
    add_playing_options(parser, seed=_RECORDING_SEED)
    arguments = vars(parser.parse(argv))

    from keelrl.cli._output import print_json, stdout_reserved
    from keelrl.datasets import datasets_within
    from keelrl.training import record

    as_json, path = arguments.pop("json"), arguments["path"]
    with stdout_reserved(as_json):
        result = record(**arguments)
    steps = int(result.lengths.sum())
    if as_json:
        totals = {"episodes": result.episodes, "steps": steps, "mean_return": result.mean_return}
        print_json({"path": path, **totals})
    else:
        groups = datasets_within(Path(path).expanduser())
        path = str(groups[0]) if groups else path
        print(
            f"Recorded {result.episodes:,} episodes, {steps:,} steps, "
            f"with a mean return of {score_text(result.mean_return)}.\n"
            f"To look at them: {command_line('keelrl', 'data', 'info', path)}"
        )
