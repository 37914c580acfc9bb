"""`keelrl plot`."""

from collections.abc import Sequence
from pathlib import Path

from keelrl._support import counted
from keelrl.cli._parser import Parser


def run(argv: Sequence[str]) -> int:
    parser = Parser(
        "plot",
        "Draw learning curves. Runs that differ only in seed give their median, in a band from "
        "the lowest to the highest.",
    )
    parser.add_argument("runs", metavar="DIR", nargs="+", help="a run, or a folder of runs")
    parser.add_argument(
        "--out", default="curves.png", metavar="FILE", help=".png, .svg or .pdf (curves.png)"
    )
    parser.add_argument("--metric", metavar="NAME", help="a name in metrics.jsonl (mean_return)")
    parser.add_argument(
        "--x", choices=("steps", "time"), default="steps", help="the horizontal axis (steps)"
    )
    parser.add_argument(
        "--intervals",
        action="store_true",
        help="draw the interquartile mean in its 95%% interval, as 'keelrl compare' gives them",
    )
    arguments = parser.parse(argv)

    from keelrl.experiments import draw_runs

    out = Path(arguments.out).expanduser()
    _, count = draw_runs(arguments.runs, arguments.metric, arguments.x, arguments.intervals, out)
    print(f"Drew {counted(count, 'run')} in {out}")
    return 0
