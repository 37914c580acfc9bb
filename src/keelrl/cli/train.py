"""`keelrl train`. Its flags are made from the settings of the algorithm that is named."""

import argparse
from collections.abc import Sequence
from dataclasses import MISSING
from itertools import pairwise
from typing import Any

from keelrl._support import Setting
from keelrl.algorithms import ALGORITHMS
from keelrl.cli._output import output_of_training, report_run, stdout_reserved
from keelrl.cli._parser import Parser, number
from keelrl.training import (
    OTHER_LIBRARIES,
    AlgorithmSource,
    declared_settings,
    refuse_if_anothers,
    train,
)


def run(argv: Sequence[str]) -> int:
    with stdout_reserved("--json" in argv):  # a user's file may print
        algorithm = AlgorithmSource.of(_algorithm_in(argv))
    arguments = vars(_parser(argv, algorithm).parse(argv, aliases=_ALIASES))
    as_json = arguments.pop("json")
    with output_of_training(as_json):
        result = train(progress=True, **arguments)
    report_run(result, as_json=as_json)
    return 0


def _algorithm_in(argv: Sequence[str]) -> str:
    if argv and not argv[0].startswith("-"):
        return argv[0]
    # Flags came first, or there is no algorithm: argparse will say if one is missing.
    free = [word for before, word in pairwise(argv) if before[:2] != "--" or before == "--json"]
    named = [word for word in argv if word in ALGORITHMS] + [word for word in free if ":" in word]
    return named[0] if named else "ppo"


def _parser(argv: Sequence[str], algorithm: AlgorithmSource) -> Parser:
    parser = Parser(
        "train", "Train an agent. A flag beats the config file, which beats the preset."
    )
    parser.usage = "keelrl train ALGO ENV [options]"
    algorithms = f"{', '.join(ALGORITHMS)}, or your own as file.py:Name"
    parser.add_argument("algorithm", metavar="ALGO", help=algorithms)
    parser.add_argument(
        "env", metavar="ENV", help="a Gymnasium id, a PettingZoo module, or file.py:name"
    )
    parser.add_argument("--out", metavar="DIR", help="a new folder (default: one under runs)")
    parser.add_argument("--config", metavar="FILE", help="a TOML file of the settings below")
    parser.add_argument(
        "--network", metavar="FILE.py:NAME", help="your own encoder of observations"
    )
    parser.add_argument("--json", action="store_true", help="print the result as one JSON object")

    for word in argv:
        if word.startswith("--"):
            refuse_if_anothers(algorithm, word[2:].partition("=")[0].replace("-", "_"))
    own = parser.add_argument_group(f"settings that {algorithm.name} declares")
    inherited = parser.add_argument_group(
        f"settings of {algorithm.name} (defaults where there is no preset)"
    )
    for name, setting in declared_settings(algorithm).items():
        group = own if name in algorithm.own_settings else inherited
        group.add_argument(_flag(name), dest=name, default=argparse.SUPPRESS, **_options(setting))
    return parser


class _Switch(argparse.Action):
    """`--name` and `--no-name`. argparse's own misreads a name that itself begins with "no-"."""

    def __init__(self, option_strings: list[str], **options: Any) -> None:
        (flag,) = option_strings
        super().__init__([flag, f"--no-{flag[2:]}"], nargs=0, **options)

    def __call__(self, _: Any, namespace: Any, __: Any, flag: str | None = None) -> None:
        setattr(namespace, self.dest, flag == self.option_strings[0])


def _options(setting: Setting) -> dict[str, Any]:
    default = setting.default
    if isinstance(default, (tuple, list)):
        default = " ".join(map(str, default))
    shown = "" if default is None else " (required)" if default is MISSING else f" ({default})"
    options: dict[str, Any] = {"help": (setting.about + shown).strip().replace("%", "%%")}
    if setting.kind is bool:
        return options | {"action": _Switch}
    if setting.container:
        options["nargs"] = "*"
    if setting.kind is not str:
        return options | {"type": number, "metavar": "N" if setting.kind is int else "X"}
    return options | {"metavar": "|".join(setting.choices or [_METAVARS.get(setting.name, "NAME")])}


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


_METAVARS = {"dataset": "PATH", "mmap_dir": "DIR", "eval_opponent": "random|DIR"}
_ALIASES = {_flag(theirs): _flag(ours) for theirs, ours in OTHER_LIBRARIES.items()}
