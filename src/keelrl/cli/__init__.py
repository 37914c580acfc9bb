"""The command line. Each command is a module with `run(argv) -> int`, imported on use."""

import io
import os
import sys
import warnings
from collections.abc import Sequence
from importlib import import_module

from keelrl import __version__
from keelrl._support import collect_garbage_less, unknown_name
from keelrl.cli._failures import explain

__all__ = ["main"]

_COMMANDS = {
    "train": "train an agent: keelrl train ppo CartPole-v1",
    "resume": "finish or extend a saved run",
    "eval": "score a saved run",
    "sweep": "search for the best settings",
    "compare": "compare runs, with intervals",
    "plot": "draw learning curves",
    "export": "write a policy as .pt2, .onnx or TorchScript",
    "data": "inspect or record an offline dataset",
    "check": "find the faults of an environment",
    "doctor": "explain why a native module does not load",
    "libtorch": "build and run C++ or Rust against torch",
}
_INTERRUPTED = 130  # what shells report for Ctrl-C


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command. Returns 0 for success, 1 for a failure or finding, 2 for a wrong call."""
    arguments = list(sys.argv[1:] if argv is None else argv)
    _tolerate_narrow_encodings()
    if argv is None:  # the process is ours
        collect_garbage_less()
    if not arguments:
        print(_usage(), file=sys.stderr)
        return 2
    command = arguments[0]
    if command in ("-h", "--help"):
        print(_usage())
        return 0
    if command == "--version":
        print(f"keelrl {__version__}")
        return 0
    if command not in _COMMANDS:
        print(f"keelrl: {unknown_name('command', command, _COMMANDS)}", file=sys.stderr)
        return 2
    with warnings.catch_warnings():
        warnings.showwarning = _show_warning
        return _run(command, arguments[1:])


def _run(command: str, arguments: list[str]) -> int:
    try:
        status: int = import_module(f"keelrl.cli.{command}").run(arguments)
    except KeyboardInterrupt:
        return _INTERRUPTED
    except Exception as error:
        if isinstance(error, BrokenPipeError) and _reader_has_gone():
            # Python's last flush needs somewhere else to write.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return 1
        if os.environ.get("KEELRL_TRACEBACK"):
            raise
        message, status = explain(error)
        print(f"keelrl {command}: {message}", file=sys.stderr)
    return status


def _reader_has_gone() -> bool:
    """Whether the pipe that broke is standard output, and not an environment's own."""
    try:
        print(flush=True)
    except BrokenPipeError:
        return True
    return False


def _usage() -> str:
    commands = "\n".join(f"  {name:<10}{summary}" for name, summary in _COMMANDS.items())
    return (
        "usage: keelrl COMMAND [options]\n\n"
        f"Reinforcement learning for PyTorch.\n\ncommands:\n{commands}\n\n"
        "'keelrl COMMAND --help' lists a command's options; --version prints the version."
    )


def _show_warning(message: Warning | str, *_: object, **__: object) -> None:
    print(f"warning: {message}", file=sys.stderr)


def _tolerate_narrow_encodings() -> None:
    """A console that cannot show a path's characters must not end the program."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
