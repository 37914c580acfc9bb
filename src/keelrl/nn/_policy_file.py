"""Writes a policy's file: its weights, and one way to build the policy again without a pickle.

| `kind`                        | Built by                                                   |
| "actor_critic", "q", ...      | our class, from `options`                                  |
| "algorithm"                   | a user's algorithm, whose `build` made or changed it       |
| "class"                       | a user's class, from the arguments that it was called with |
| "agents"                      | one of the above for each of its `groups`                  |
"""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import gymnasium
from torch import nn

from keelrl import _storage
from keelrl._support import is_ours, source_of
from keelrl.nn._attributes import save_attributes
from keelrl.nn._global_state import seeded
from keelrl.nn._layers import layers_of
from keelrl.nn._torch import weights_of
from keelrl.specs import Spec, as_spec, from_json

if TYPE_CHECKING:
    from keelrl.nn._policy import Policy

KINDS = {"ActorCritic": "actor_critic", "QPolicy": "q", "SquashedActor": "squashed"}


@dataclass(frozen=True)
class Construction:
    """A policy as its constructor left it. `arguments` is None if a file cannot hold them."""

    arguments: list[Any] | None
    structure: str


@dataclass(frozen=True)
class Preprocessing:
    """What happened to observations in training before the policy saw them.

    Attributes:
        frame_stack: The frames that keelrl stacked, which is 1 if they came as stacks.
        statistics: Those of the environment's own wrappers, pooled over the environments.
        action_repeat: The environment's steps that each action was held for.
    """

    frame_stack: int = 1
    statistics: dict[str, Any] | None = None
    action_repeat: int = 1


def noting_construction(constructor: Callable[..., None]) -> Callable[..., None]:
    """The outermost constructor ends last, so its note is the one that stays."""

    @functools.wraps(constructor)
    def construct(policy: Policy, *args: Any, **kwargs: Any) -> None:
        with seeded(None):
            constructor(policy, *args, **kwargs)
        try:
            arguments = [_stored(list(args)), {k: _stored(v, k) for k, v in kwargs.items()}]
        except TypeError:
            arguments = None
        policy._construction = Construction(arguments, _structure(policy))

    return construct


def write_policy_file(path: Path, state: dict[str, Any]) -> None:
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder. Name a file, such as policy.safetensors.")
    with _storage.explaining_write_failures(path):
        path.parent.mkdir(parents=True, exist_ok=True)
    _storage.save(path, state)


def policy_state(policy: Policy) -> dict[str, Any]:
    state = {
        "obs_spec": policy.obs_spec.to_json(),
        "action_spec": policy.action_spec.to_json(),
        "own_network": policy._has_own_network,
        "network": policy._network_source,
        "weights": weights_of(policy),
        "layers": layers_of(policy),
        "attributes": save_attributes(policy),
        "preprocessing": asdict(policy._preprocessing),
        "traits": policy._traits.to_json(),
    }
    return state | _recipe(policy)


def restored(argument: Any, network: Any) -> Any:
    """A constructor's argument, from what the file holds of it."""
    match argument:
        case {"spec": spec}:
            return from_json(spec)
        case {"tuple": parts}:
            return tuple(restored(parts, network))
        case {"network": _}:
            return network
        case list():
            return [restored(part, network) for part in argument]
    return argument


def _recipe(policy: Policy) -> dict[str, Any]:
    kind, maker = type(policy), policy._made_by
    construction = getattr(policy, "_construction", None)
    is_as_built = construction is not None and construction.structure == _structure(policy)
    if maker and any(map(_is_patched, policy.modules())):
        is_as_built = False
    has_makers_network = maker and maker["own_network"] != policy._has_own_network
    if is_ours(kind) and kind.__name__ in KINDS and is_as_built and not has_makers_network:
        options = {name: vars(policy).get(name, value) for name, value in policy._options.items()}
        return {"kind": KINDS[kind.__name__], "options": options}

    custom = {"name": kind.__name__}
    arguments = construction.arguments if construction and is_as_built else None
    source = source_of(kind) if arguments and not has_makers_network else None
    if maker and (maker["algorithm"] or not source):
        return {"kind": "algorithm", **custom, **maker}
    if not source:
        warnings.warn(
            f"The weights of this {kind.__name__} are saved, but load_policy will not be able to "
            "build it. Make it in an algorithm's build, or as a class at the top level of a file, "
            "with only specs, numbers and text as its arguments.",
            RuntimeWarning,
            stacklevel=4,
        )
    return {"kind": "class", **custom, "class": source, "arguments": arguments}


def _stored(argument: Any, name: str = "") -> Any:
    if argument is None or isinstance(argument, (bool, int, float, str)):
        return {"network": True} if name == "network" and argument else argument
    if isinstance(argument, (Spec, gymnasium.Space)):
        return {"spec": as_spec(argument).to_json()}
    if isinstance(argument, (list, tuple)):
        parts = [_stored(part) for part in argument]
        return parts if isinstance(argument, list) else {"tuple": parts}
    if name == "network":
        return {"network": True}
    raise TypeError


def _is_patched(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module))


def _structure(policy: nn.Module) -> str:
    """A user's encoder is left out, since it is given again as it is."""
    encoder = getattr(policy, "encoder", None)
    parts = [(name, part) for name, part in policy.named_children() if part is not encoder]
    tensors = *policy.named_parameters(), *policy.named_buffers()
    names = [name for name, _ in tensors if not name.startswith("encoder.")]
    return f"{parts} {type(encoder).__name__} {names}"
