"""A buffer's saved state. It is the same on the host and on a device, so either opens the other's.

A device adds `device_rng`, and with priorities the picker's `sums`. Both are optional.
"""

from __future__ import annotations

import os
import warnings
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from keelrl import _storage
from keelrl.errors import CheckpointError
from keelrl.replay._host import HostCalls
from keelrl.replay._samplers import SAMPLERS
from keelrl.specs import first_difference, from_json

if TYPE_CHECKING:
    from keelrl.replay._buffer import ReplayBuffer


def state_of(buffer: ReplayBuffer) -> dict[str, Any]:
    state = {
        "kind": "replay_buffer",
        "form": _form(buffer),
        "n_step": buffer.n_step,
        "gamma": buffer.gamma,
        "sampler_settings": asdict(buffer.sampler),
        "storage": buffer._storage.state_dict(),
        "picker": buffer._picker.state_dict(),
        "rng": buffer._rng.bit_generator.state,
    }
    if buffer._relabeller:
        state["hindsight"] = buffer._relabeller.state_dict()
    if not isinstance(buffer._calls, HostCalls):
        state["device_rng"] = buffer._calls.rng.device_state()
    return state


def restore(buffer: ReplayBuffer, state: dict[str, Any]) -> None:
    for name, ours in _form(buffer).items():
        if (saved := state["form"][name]) != ours:
            found, source = (name, saved, ours), "settings"
            if name.endswith("_spec"):
                found = first_difference(from_json(saved), from_json(ours), name) or found
                source = "environment"
            raise CheckpointError(
                "The saved replay buffer's {} is {}, but this one's is {}. ".format(*found)
                + f"Use the {source} that it was made with."
            )
    buffer._picker.check_state(state["picker"], state["storage"]["rows"])
    buffer._storage.load_state_dict(state["storage"])
    buffer._picker.load_state_dict(state["picker"])
    buffer._rng.bit_generator.state = state["rng"]
    if buffer._relabeller:
        buffer._relabeller.load_state_dict(state.get("hindsight", {}))
    if not isinstance(buffer._calls, HostCalls):
        buffer._calls.rng.load_device_state(state.get("device_rng"))


def save(buffer: ReplayBuffer, path: str | os.PathLike[str]) -> None:
    _storage.save(Path(path).expanduser(), buffer.state_dict())


def load(cls: type[ReplayBuffer], path: str | os.PathLike[str], **options: Any) -> ReplayBuffer:
    """`options` are the constructor's arguments that a file does not hold."""
    state = _storage.load(Path(path).expanduser())
    if state.get("kind") != "replay_buffer":
        raise CheckpointError(f"{path} holds no replay buffer. Give a file from buffer.save.")
    form = state["form"]
    buffer = cls(
        form["capacity"],
        from_json(form["obs_spec"]),
        from_json(form["action_spec"]),
        num_envs=form["num_envs"],
        frame_stack=form["frame_stack"],
        extras={name: from_json(spec) for name, spec in form["extras"].items()},
        sampler=SAMPLERS[form["sampler"]](**state["sampler_settings"]),
        n_step=state["n_step"],
        gamma=state["gamma"],
        **options,
    )
    buffer.load_state_dict(state)
    if "hindsight" in state and buffer.hindsight is None:
        warnings.warn(
            f"{path} was saved with hindsight, whose functions a file does not hold, so its "
            "samples keep their real goals. To relabel them, give hindsight again.",
            RuntimeWarning,
            stacklevel=3,
        )
    return buffer


def _form(buffer: ReplayBuffer) -> dict[str, Any]:
    return {
        "capacity": buffer.capacity,
        "num_envs": buffer.num_envs,
        "frame_stack": buffer.frame_stack,
        "obs_spec": buffer.obs_spec.to_json(),
        "action_spec": buffer.action_spec.to_json(),
        "extras": buffer._extras_spec.to_json()["spaces"],
        "sampler": next(n for n, kind in SAMPLERS.items() if isinstance(buffer.sampler, kind)),
    }
