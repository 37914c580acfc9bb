"""`keelrl sweep`."""

from collections.abc import Sequence
from dataclasses import asdict
from statistics import mean

from keelrl._support import command_line, counted, score_text
from keelrl.cli._output import output_of_training, print_json
from keelrl.cli._parser import Parser, number
from keelrl.cli._train_flags import parse_settings
from keelrl.experiments import Sweep, sweep


def run(argv: Sequence[str]) -> int:
    parser = Parser(
        "sweep", "Search for the best settings. Those that you give hold in all trials."
    )
    parser.add_argument("--space", metavar="FILE", help="a TOML file (the algorithm's own space)")
    parser.add_argument("--trials", type=number, default=20, metavar="N", help="runs to try (20)")
    parser.add_argument("--jobs", type=number, default=1, metavar="N", help="trials at once (1)")
    parser.add_argument(
        "--fresh-seeds",
        type=number,
        default=3,
        metavar="N",
        help="other seeds to score the winner on (3)",
    )
    parser.add_argument(
        "--no-prune", dest="prune", action="store_false", help="let lagging trials finish"
    )
    arguments = parse_settings(parser, argv)
    as_json = arguments.pop("json")
    with output_of_training(as_json):
        result = sweep(progress=True, **arguments)
    report_sweep(result, as_json=as_json)
    return 0


def report_sweep(result: Sweep, *, as_json: bool) -> None:
    if as_json:
        print_json(asdict(result) | {"path": str(result.path), "config": str(result.config)})
        return
    best, fresh = result.best, result.fresh_scores
    assert best.score is not None
    ties = sum(each.score == best.score and each.outcome == best.outcome for each in result.trials)
    tie = f", as the first of {ties} with that score" if ties > 1 else ""
    print(f"Trial {best.number} won, with {score_text(best.score)}{tie}:")
    for name, value in best.settings.items():
        print(f"  {name} = {value}")
    if scores := [score for score in fresh.values() if score is not None]:
        middle, low, high = (score_text(pick(scores)) for pick in (mean, min, max))
        seeds = counted(len(scores), "fresh seed")
        print(f"On {seeds} it scores {middle} on average, from {low} to {high}.")
    if len(scores) < len(fresh):
        print(f"It diverged or failed on {len(fresh) - len(scores)} of {len(fresh)} fresh seeds.")
    print(f"To train with these settings, add: {command_line('--config', result.config)}")
