"""The flags of `train` and `sweep`, which are made from the settings of the algorithm named."""

import argparse
from collections.abc import Sequence
from dataclasses import MISSING
from itertools import pairwise
from typing import Any

from keelrl._support import Setting
from keelrl.algorithms import ALGORITHMS
from keelrl.cli._output import stdout_reserved
from keelrl.cli._parser import Parser, number
from keelrl.training import (
    OTHER_LIBRARIES,
    AlgorithmSource,
    declared_settings,
    refuse_if_anothers,
)


def parse_train(argv: Sequence[str]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The arguments of `train`, and apart from them `seeds` and `jobs`."""
    parser = Parser(
        "train", "Train an agent. A flag beats the config file, which beats the preset."
    )
    about = "train once for each, in DIR/seed-N; with --ray, on that cluster"
    parser.add_argument("--seeds", dest="_seeds", nargs="+", type=number, metavar="N", help=about)
    about = "seeds at once (one for each core, unless a run takes more)"
    parser.add_argument("--jobs", dest="_jobs", type=number, metavar="N", help=about)
    arguments = parse_settings(parser, argv)
    return arguments, {name: arguments.pop(f"_{name}", None) for name in ("seeds", "jobs")}


def parse_settings(parser: Parser, argv: Sequence[str]) -> dict[str, Any]:
    """With the flags that `parser` has. An algorithm's own setting of the same name wins."""
    with stdout_reserved("--json" in argv):  # a user's file may print
        algorithm = AlgorithmSource.of(_algorithm_in(argv))
    _add_settings(parser, argv, algorithm)
    return vars(parser.parse(argv, aliases=_ALIASES))


def _algorithm_in(argv: Sequence[str]) -> str:
    if argv and not argv[0].startswith("-"):
        return argv[0]
    # Flags came first, or there is no algorithm: argparse will say if one is missing.
    free = [word for before, word in pairwise(argv) if before[:2] != "--" or before == "--json"]
    named = [word for word in argv if word in ALGORITHMS] + [word for word in free if ":" in word]
    return named[0] if named else "ppo"


def _add_settings(parser: Parser, argv: Sequence[str], algorithm: AlgorithmSource) -> None:
    parser.usage, parser.conflict_handler = f"{parser.prog} ALGO ENV [options]", "resolve"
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
    if "wrappers" not in algorithm.own_settings:
        parser.add_wrapper_option("one of --wrappers; it may be repeated", argparse.SUPPRESS)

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
    if setting.name in ("env_kwargs", "eval_env_kwargs", "wrappers") and setting.container:
        options["action"] = "extend"  # so that a second flag does not undo the first
    if setting.kind is not str:
        return options | {"type": number, "metavar": "N" if setting.kind is int else "X"}
    return options | {"metavar": "|".join(setting.choices or [_METAVARS.get(setting.name, "NAME")])}


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


_METAVARS = {"dataset": "PATH", "mmap_dir": "DIR", "eval_opponent": "random|DIR"}
_METAVARS |= {"env_kwargs": "KEY=VALUE", "eval_env_kwargs": "KEY=VALUE", "info_keys": "KEY"}
_METAVARS |= {"eval_env": "ENV", "init_from": "PATH"}
_ALIASES = {_flag(theirs): _flag(ours) for theirs, ours in OTHER_LIBRARIES.items()}
