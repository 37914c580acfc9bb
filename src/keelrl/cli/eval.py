"""`keelrl eval`."""

from collections.abc import Sequence

from keelrl._support import printable, score_text
from keelrl.cli._parser import Parser, number


def run(argv: Sequence[str]) -> int:
    parser = Parser("eval", "Score a saved run on Gymnasium's own environment.")
    parser.add_argument("policy", metavar="DIR", help="the run's folder")
    add_playing_options(parser)
    parser.add_argument("--video", metavar="FILE", help="also film an episode, as .gif or .mp4")
    parser.add_argument(
        "--opponent", metavar="random|DIR", help="who plays the other agents of a game"
    )
    arguments = vars(parser.parse(argv))

    from keelrl.cli._output import print_json, stdout_reserved
    from keelrl.training import evaluate

    as_json = arguments.pop("json")
    with stdout_reserved(as_json):
        result = evaluate(**arguments)
    if as_json:
        print_json(
            {
                "episodes": result.episodes,
                "mean_return": result.mean_return,
                "std_return": result.std_return,
                "mean_length": float(result.lengths.mean()),
            }
            | {name: by for name in ("agent_returns", "win_rates") if (by := getattr(result, name))}
        )
    else:
        print(
            f"Mean return over {result.episodes} episodes: {score_text(result.mean_return)} "
            f"(standard deviation {score_text(result.std_return)}, "
            f"from {score_text(result.returns.min())} to {score_text(result.returns.max())})"
        )
        for agent, mean in result.agent_returns.items():
            wins = f", winning {result.win_rates[agent]:.1%}" if result.win_rates else ""
            print(f"  as {printable(agent)}: {score_text(mean)}{wins}")
        if arguments["video"]:
            print(f"Filmed an episode in {arguments['video']}")
    return 0


def add_playing_options(parser: Parser, *, seed: int = 0) -> None:
    parser.add_argument("--episodes", type=number, default=100, metavar="N", help="(100)")
    parser.add_argument("--seed", type=number, default=seed, metavar="S", help=f"({seed})")
    parser.add_argument("--sample", action="store_true", help="draw actions as in training")
    parser.add_argument(
        "--max-steps",
        type=number,
        default=100_000,
        metavar="N",
        help="cut longer episodes (100000)",
    )
    parser.add_argument("--env", metavar="ENV", help="another id or file.py:name to play in")
    parser.add_env_options(", in place of the run's")
    parser.add_best_option()
    parser.add_own_code_options()
    parser.add_argument("--device", default="cpu", metavar="NAME", help="(cpu)")
    parser.add_argument("--json", action="store_true", help="print the result as one JSON object")
