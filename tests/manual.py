"""Reads the examples out of the README and the docs, and runs them as a reader would."""

import re
import shlex
from pathlib import Path

from processes import ROOT


def text_of(page):
    return (ROOT / page).read_text(encoding="utf-8")


def code_blocks(page, language="python"):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", text_of(page))


def follow(page, *, commands):
    """Run a page's Python in order, in the current folder, and perhaps its `keelrl` commands.

    A block whose first line is `# name.py` or `# name.toml` is saved as that file.
    """
    names = {"__name__": "manual"}
    for block in re.finditer(r"(?ms)^```(python|sh|toml)\n(.*?)^```", text := text_of(page)):
        language, code = block.groups()
        if language == "sh":
            for line in code.splitlines() if commands else ():
                if line.startswith("keelrl "):
                    _run_command(line)
        elif file := re.match(r"# (\w+\.(?:py|toml))\n", code):
            Path(file[1]).write_text(code, encoding="utf-8")
        elif language == "python":
            above = "\n" * text.count("\n", 0, block.start(2))  # so that tracebacks give its line
            exec(compile(above + code, ROOT / page, "exec"), names)


def _run_command(line):
    from keelrl.cli import main

    try:
        status = main(shlex.split(line, comments=True)[1:])
    except SystemExit as stop:  # as after --help
        status = stop.code
    assert not status, line
