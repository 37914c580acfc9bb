"""`keelrl export`."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from keelrl._support import printable
from keelrl.cli._parser import Parser


def run(argv: Sequence[str]) -> int:
    parser = Parser(
        "export",
        "Write a run's policy as a file that takes raw observations and gives the environment's"
        " actions, with a JSON description beside it.",
    )
    parser.add_argument("run", metavar="DIR", help="the run's folder, or its policy.safetensors")
    parser.add_argument(
        "file", metavar="FILE", help="ends in .pt2, .onnx, or .pt for TorchScript (C++ and Rust)"
    )
    parser.add_argument("--agent", metavar="NAME", help="with several agents, whose policy")
    parser.add_best_option()
    parser.add_own_code_options()
    options = parser.parse(argv)

    from keelrl.export import BATCH_SIZES, ExportError, description_of, export_policy
    from keelrl.training import load_policy, wrappers_of

    file = Path(options.file)
    try:
        loading = {name: getattr(options, name) for name in ("network", "algorithm", "best")}
        policy = load_policy(options.run, **loading)
        export_policy(policy if options.agent is None else _of_agent(policy, options.agent), file)
    except ExportError as error:
        print(f"keelrl export: {error}", file=sys.stderr)
        return 1
    print(f"Wrote {file}, which acted as the policy does on {sum(BATCH_SIZES)} observations.")
    print(f"Its inputs and outputs are described in {description_of(file)}.")
    if wrappers := wrappers_of(options.run):
        print(
            f"It holds none of the run's wrappers ({printable(', '.join(wrappers))}), so give it "
            "observations as they came out of those."
        )
    return 0


def _of_agent(policies: Any, agent: str) -> Any:
    if not hasattr(policies, "groups"):
        raise ValueError("The run has a single agent. Leave --agent out.")
    try:
        return policies[agent]
    except KeyError as error:
        raise ValueError(*error.args) from None
