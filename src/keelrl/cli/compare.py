"""`keelrl compare`."""

import json
import warnings
from collections.abc import Sequence

from keelrl.cli._parser import Parser, number


def run(argv: Sequence[str]) -> int:
    parser = Parser(
        "compare",
        "Compare the final scores of runs, in groups that differ only in seed: their mean and "
        "interquartile mean (IQM) with 95% intervals, and the probability of improvement.",
    )
    parser.add_argument("runs", metavar="DIR", nargs="+", help="a run, or a folder of runs")
    parser.add_argument("--metric", metavar="NAME", help="a name in metrics.jsonl (mean_return)")
    parser.add_argument(
        "--at", type=number, metavar="STEPS", help="take each run's score there, and not at its end"
    )
    parser.add_argument(
        "--normalize",
        metavar="minmax|FILE",
        help="pool the environments, scaled by their lowest and highest run or by a TOML file",
    )
    parser.add_argument(
        "--format", choices=("table", "markdown", "csv", "json"), help="what to print (table)"
    )
    parser.add_argument("--json", action="store_true", help="the same as --format json")
    arguments = parser.parse(argv)
    if arguments.json and arguments.format not in (None, "json"):
        parser.error(f"Give --json or --format {arguments.format}, and not both.")
    form = "json" if arguments.json else arguments.format or "table"

    from keelrl.experiments import compare

    with warnings.catch_warnings():
        if form in ("table", "markdown"):  # which end with the notes
            warnings.filterwarnings("ignore", category=RuntimeWarning, module=__name__)
        table = compare(
            arguments.runs, metric=arguments.metric, at=arguments.at, normalize=arguments.normalize
        )
    if form == "json":
        print(json.dumps(table.to_dict()))
    elif form == "csv":
        print(table.to_csv(), end="")
    else:
        print(table.to_markdown() if form == "markdown" else table)
    return 0
