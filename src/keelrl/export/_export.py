"""Converts a policy, checks the result, and only then writes it."""

import copy
import hashlib
import json
import logging
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch

from keelrl import __version__
from keelrl._storage import explaining_write_failures, write_atomically
from keelrl._support import listed
from keelrl.export._check import check, sample_batches
from keelrl.export._errors import ExportError
from keelrl.export._formats import FORMATS, Format
from keelrl.export._graph import FlatPolicy
from keelrl.nn import AgentPolicies, Policy, usual_defaults, usual_modes

_DESCRIPTION_VERSION = 1


def export_policy(policy: Policy | AgentPolicies, path: str | os.PathLike[str]) -> None:
    """Writes a policy's deterministic actions as a file that runs without keelrl.

    The file takes raw observations of shape `[batch, ...]`, with one tensor for each part of a
    nested observation. It returns actions of shape `[batch, ...]`, as the environment takes them.
    A nested action is one tensor for each part too. A recurrent policy takes its state last, which
    is zeros at an episode's start, and returns the next one last. The file is compared with the
    policy before anything is written, and its inputs and outputs are described in `<path>.json`.

    Args:
        policy: The policy, such as `run.policy` or the result of `keelrl.load_policy`. Of
            several agents' policies, choose one, unless they all share it.
        path: The file to write. Its suffix picks the format: `.pt2` for `torch.export`, `.onnx`
            for ONNX, or `.pt` for TorchScript.

    Raises:
        ExportError: This version of torch cannot write the format or the network, or the file
            acts differently from the policy. Files that were there before are unchanged.
        ValueError: The suffix is none of the three, or `path` is a folder.
        TypeError: `policy` is not a policy.
        ImportError: ONNX needs the `onnx` extra, which is not installed.
        OSError: The file cannot be written.
    """
    if isinstance(policy, AgentPolicies):
        policy = _only_policy(policy)
    if not isinstance(policy, Policy):
        raise TypeError(
            f"export_policy takes a policy, but got a {type(policy).__name__}. "
            "Pass run.policy, or keelrl.load_policy(folder)."
        )
    file = Path(os.path.expanduser(path))  # noqa: PTH111 (Path's own fails on a name like ~a.pt)
    chosen = _format_of(file)
    with usual_modes(), usual_defaults():  # or the caller's would stay in the file for good
        flat = FlatPolicy(copy.deepcopy(policy).cpu()).eval().requires_grad_(False)
        data = _converted(flat, chosen, file)
    description = {
        "version": _DESCRIPTION_VERSION,
        "format": chosen.name,
        "inputs": [port.to_json() for port in flat.inputs],
        "outputs": [port.to_json() for port in flat.outputs],
        "obs_spec": policy.obs_spec.to_json(),
        "action_spec": policy.action_spec.to_json(),
        "frame_stack": policy._preprocessing.frame_stack,
        "action_repeat": policy._preprocessing.action_repeat,
        "obs_statistics": (statistics := _wrapper_statistics(policy)),
        "sha256": hashlib.sha256(data).hexdigest(),
        "keelrl": __version__,
        "torch": str(torch.__version__),
    }
    _write_both(file, data, (json.dumps(description, indent=2) + "\n").encode())
    if statistics:
        warnings.warn(
            f"{file} cannot include the environment's {statistics[0]['wrapper']} wrapper, so it "
            "takes normalized observations: (obs - mean) / sqrt(var + epsilon). Those statistics "
            f"are under obs_statistics in {description_of(file)}.",
            RuntimeWarning,
            stacklevel=2,
        )


def description_of(file: Path) -> Path:
    """Keeps the suffix, so that `policy.pt` and `policy.onnx` can share a folder."""
    return file.with_name(file.name + ".json")


def _only_policy(policies: AgentPolicies) -> Policy:
    first, *others = policies.groups
    if others:
        raise ValueError(
            f"There is a policy for each of {listed([first, *others])}, and a file holds one. "
            f"Choose it with --agent NAME, or as policy[{first!r}]."
        )
    return policies[first]


def _wrapper_statistics(policy: Policy) -> list[dict[str, Any]]:
    """They stay outside the file, since other wrappers may lie between them and the policy."""
    groups = (policy._preprocessing.statistics or {}).values()
    return [
        {name: np.asarray(value).tolist() for name, value in wrapper.items()}
        for wrappers in groups
        for wrapper in wrappers
    ]


def _format_of(file: Path) -> Format:
    """The format that the name asks for, once it is known that it can be written there."""
    if not (chosen := FORMATS.get(file.suffix.lower())):
        raise ValueError(
            f"Cannot tell a format from the name {file}. End it in .pt2, in .onnx, or in .pt for "
            "the TorchScript that C++ and Rust load."
        )
    for place in (file, description_of(file)):
        if os.path.isdir(place):  # noqa: PTH112 (Path's own fails on an overlong name)
            raise ValueError(f"{place} is a folder. Export under another name.")
    chosen.require()
    return chosen


def _converted(flat: FlatPolicy, chosen: Format, file: Path) -> bytes:
    batches = sample_batches(flat)
    try:
        with torch.no_grad(), _quiet_exporters():
            data = chosen.write(flat)
            check(flat, chosen.load(data), batches)
    except Exception as error:  # each exporter and runtime fails in its own way
        cause = str(error)
        if not isinstance(error, ExportError):
            cause = f"With torch {torch.__version__}, the conversion failed: {_summary(error)}"
        remedy = "Try another format, or a later torch."
        if flat.policy._has_own_network:
            remedy = (
                "A network cannot be exported if it leaves torch, draws at random, or branches on "
                "its input's values or batch size. Rewrite such parts, or try another format."
            )
        raise ExportError(f"{file} was not written. {cause}\n{remedy}") from error
    return data


def _summary(error: BaseException) -> str:
    """The first line of the first cause. torch's wrappers add pages of advice for its own tools."""
    while error.__cause__:
        error = error.__cause__
    lines = str(error).strip().splitlines() or [""]
    # TorchScript puts its traceback first.
    line = lines[-1] if "TorchScript interpreter" in lines[0] else lines[0]
    return f"{type(error).__name__}: {line[:300]}"


@contextmanager
def _quiet_exporters() -> Iterator[None]:
    """Drops torch's remarks on its own internals, but not a TracerWarning about the network."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings():
            for category in (DeprecationWarning, FutureWarning, UserWarning):
                warnings.simplefilter("ignore", category)
            yield
    finally:
        logger.setLevel(level)


def _write_both(file: Path, data: bytes, description: bytes) -> None:
    """The small file goes first, since it is the one that can be put back cheaply."""
    beside = description_of(file)
    with explaining_write_failures(file):
        file.parent.mkdir(parents=True, exist_ok=True)
        before = beside.read_bytes() if beside.exists() else None
    write_atomically(beside, description)
    try:
        write_atomically(file, data)
    except BaseException:
        with suppress(OSError):
            if before is None:
                beside.unlink()
            else:
                write_atomically(beside, before)
        raise
