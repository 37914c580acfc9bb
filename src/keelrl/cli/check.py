"""`keelrl check`."""

import json
from collections.abc import Sequence
from functools import partial

from keelrl.cli._parser import Parser, number


def run(argv: Sequence[str]) -> int:
    parser = Parser("check", "Play random actions in an environment, and list its faults.")
    parser.add_argument(
        "env", metavar="ENV", help="an id, a PettingZoo module, vmas:scenario, or file.py:name"
    )
    parser.add_argument(
        "--steps", type=number, default=1000, metavar="N", help="in each play (1000)"
    )
    parser.add_argument(
        "--info-keys", nargs="+", default=(), metavar="KEY", help="entries that info should have"
    )
    parser.add_env_options("")
    parser.add_argument("--json", action="store_true", help="print the result as one JSON object")
    arguments = vars(parser.parse(argv))

    from keelrl.envs import EnvSource, examine_env

    as_json = arguments.pop("json")
    source = EnvSource.of(arguments.pop("env"))
    source = source.customized(arguments.pop("env_kwargs"), arguments.pop("wrappers"))
    examine = partial(examine_env, source, **arguments)
    if as_json:
        from keelrl.cli._output import stdout_reserved

        with stdout_reserved(True):
            found = examine()
        lists = {"problems": [*found.problems.values()], "notes": [*found.notes.values()]}
        counts = {"steps": found.steps, "episodes": found.episodes}
        print(json.dumps({"ok": not found.problems, **lists, **counts}))
    else:
        found = examine()
        played = f"steps: {found.steps:,}, finished episodes: {found.episodes:,}"
        print(found.list_problems() if found.problems else f"No problems found ({played}).")
        for note in found.notes.values():
            print(f"Note: {note}")
    return 1 if found.problems else 0
