"""The argument parser that every command uses."""

import argparse
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import zip_longest
from typing import Any, NoReturn

from keelrl._support import unknown_name


class Parser(argparse.ArgumentParser):
    """Reports a wrong call in one line, with the nearest flag to a mistyped one."""

    def __init__(self, command: str, description: str) -> None:
        # An abbreviation that works today would turn ambiguous when a flag is added.
        super().__init__(prog=f"keelrl {command}", description=description, allow_abbrev=False)
        # Before Python 3.14, argparse takes a number such as -1e2 for a flag.
        self._negative_number_matcher = re.compile(r"-\.?\d")

    def parse(
        self, argv: Sequence[str], *, aliases: Mapping[str, str] | None = None
    ) -> argparse.Namespace:
        flags = [flag for action in self._actions for flag in action.option_strings]
        for argument, following in zip_longest(argv, argv[1:], fillvalue=""):
            if argument == "--":
                break
            flag = argument.partition("=")[0]
            if flag.startswith("--") and flag not in flags:
                problem = unknown_name("option", flag, flags, aliases=aliases)
                self.error(f"{problem} {self.epilog}" if self.epilog else problem)
            if flag.startswith("--") and f"--no-{flag[2:]}" in flags:
                value = argument.partition("=")[2] or following
                if value.lower() in ("true", "false", "0", "1"):
                    self.error(f"{flag} takes no value. Write {flag}, or --no-{flag[2:]}.")
        return self.parse_intermixed_args(argv)

    def add_own_code_options(self) -> None:
        """For a command that opens a run, which remembers where these were."""
        for flag in ("algorithm", "network"):
            about = f"your own {flag} again, if the run cannot find it"
            self.add_argument(f"--{flag}", metavar="FILE.py:NAME", help=about)

    def add_env_options(self, whose: str) -> None:
        self.add_argument(
            "--env-kwargs",
            nargs="+",
            action="extend",
            metavar="KEY=VALUE",
            help=f"the environment's arguments{whose}",
        )
        self.add_wrapper_option(f"a wrapper, as file.py:Name; give one flag for each{whose}")

    def add_wrapper_option(self, about: str, default: object = None) -> None:
        options: Any = {"dest": "wrappers", "action": "append", "default": default}
        self.add_argument("--wrapper", metavar="NAME", help=about, **options)

    def add_best_option(self) -> None:
        about = "take the policy of the best evaluation, and not the last"
        self.add_argument("--best", action="store_true", help=about)

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message}\nSee '{self.prog} --help'.\n")


def number(text: str) -> float:
    """An int where the text is one, so that a large seed keeps every digit; else a float."""
    for kind in (int, float):
        with suppress(ValueError):
            return kind(text)
    advice = " Put spaces between numbers, and no commas in them." if "," in text else ""
    raise argparse.ArgumentTypeError(f"{text!r} is not a number.{advice}")
