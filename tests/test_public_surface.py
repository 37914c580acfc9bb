"""A program that was written against any release keeps working.

public_surface.txt holds every public name, signature and flag. Add lines to it, and add optional
arguments to a line, but never take a line or an argument away.
"""

from importlib.util import find_spec
from pathlib import Path

import pytest
from surface import command_lines, module_lines, public_modules


def sections():
    text = Path(__file__).with_name("public_surface.txt").read_text(encoding="utf-8")
    blocks = (block.splitlines() for block in text.split("\n\n"))
    return {heading.strip("[]"): set(lines) for heading, *lines in blocks}


PINNED = sections()


def assert_pinned(section, lines):
    gone, new = sorted(PINNED[section] - set(lines)), sorted(set(lines) - PINNED[section])
    changes = "\n".join([*(f"- {line}" for line in gone), *(f"+ {line}" for line in new)])
    assert not gone, f"Users' programs may rely on these:\n{changes}"
    assert not new, f"Make these private, or pin them for good in public_surface.txt:\n{changes}"


def test_the_public_modules_are_those_that_are_pinned():
    assert {*public_modules(), "command line"} == set(PINNED)


@pytest.mark.parametrize("module", [name for name in PINNED if name != "command line"])
def test_a_module_keeps_its_names_and_signatures(module):
    if "torchrl" in module and not find_spec("torchrl"):
        pytest.skip("needs the torchrl extra")
    assert_pinned(module, list(module_lines(module)))


def test_the_commands_keep_their_flags():
    assert_pinned("command line", list(command_lines()))
