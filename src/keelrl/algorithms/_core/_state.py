"""Saves and restores an algorithm's attributes, whatever it has.

Modules go under "networks" and optimizers under "optimizers", each by its path. All other values
go under "attributes".
"""

from __future__ import annotations

import hashlib
import re
import warnings
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn

from keelrl import tree
from keelrl._capture import load_rng_state, rng_state
from keelrl._support import is_ours, located
from keelrl.algorithms._core._parts import attributes_of, leader_of, leaves_within, normalizers_in
from keelrl.errors import CheckpointError
from keelrl.nn import (
    PLAIN,
    Encoder,
    Optimizer,
    decode,
    layers_of,
    load_weights,
    restore,
    to_array,
    users_attributes,
    warn_of_other_layers,
    weights_of,
)

if TYPE_CHECKING:
    from keelrl.algorithms._core._updater import Updater


class State:
    def __init__(self, updater: Updater) -> None:
        self._updater = updater
        self._fingerprints: dict[str, str | None] = {}  # of the attributes, as built
        self._built: list[Any] = []  # every object that `build` made, also inside containers
        self._first_parts: set[str] | None = None
        self._warned: set[str] = set()

    def note_built(self) -> None:
        values = {path: vars(holder)[name] for path, holder, name in self._slots()}
        self._fingerprints = {path: _fingerprint(value) for path, value in values.items()}
        self._built = [*values.values(), *(part for _, part in leaves_within(values, ""))]

    def note_first_update(self) -> None:
        """Later than `note_built`, since a subclass may add to itself in its constructor."""
        self._first_parts = {*self._updater.parts.modules, *self._updater.parts.optimizers}

    def save(self) -> dict[str, Any]:
        updater = self._updater
        updater.forget_parts()
        parts = updater.parts
        values = {path: vars(holder)[name] for path, holder, name in self._slots()}
        as_built = [
            path
            for path, built in self._fingerprints.items()
            if built is not None and built == _fingerprint(values.get(path, self))
        ]
        for path in (*parts.modules, *parts.optimizers):
            if self._first_parts is not None and path not in self._first_parts:
                self._warn(path, "was made after build, and will not be restored. Make it there")
        elsewhere = {id(part) for part in (*parts.modules.values(), *parts.optimizers.values())}
        encoder = Encoder(elsewhere, set(map(id, self._built)), self._warn)
        return {
            "networks": {path: weights_of(module) for path, module in parts.modules.items()},
            "layers": {path: layers_of(module) for path, module in parts.modules.items()},
            "optimizers": [_of_optimizer(*pair, encoder) for pair in parts.optimizers.items()],
            **rng_state(updater.rng),
            "updates": updater.count,
            "rollouts": updater.rollouts,
            "transitions": updater.transitions,
            "following": [path for path, each in normalizers_in(parts) if each.is_following],
            "learning_rates": updater.rates.state_dict(parts.optimizers),
            "gradients": {
                path: to_array(weight.grad.to_dense())
                for path, weight in self._weights().items()
                if weight.grad is not None
            },
            "attributes": {path: encoder.encode(value, path) for path, value in values.items()},
            "as_built": as_built,
            "config": repr(updater.algorithm.config),
        }

    def load(self, state: dict[str, Any]) -> None:
        updater = self._updater
        updater.forget_parts()
        parts = updater.parts
        if "updates" not in state:
            state = _from_first_layout(state, self.save())
        optimizers = {saved["name"]: saved for saved in state["optimizers"]}
        self._require_same("network", parts.modules, state["networks"])
        self._require_same("optimizer", parts.optimizers, optimizers)

        # The policy last, since others share its parts.
        for path, module in reversed(parts.modules.items()):
            load_weights(module, state["networks"][path])
            warn_of_other_layers(module, state.get("layers", {}).get(path), f"self.{path}")
        for path, normalizers in normalizers_in(parts):
            if path in state.get("following", ()):
                normalizers.follow(leader_of(path, updater.algorithm.policy))
        for path, optimizer in parts.optimizers.items():
            _load_optimizer(optimizer, optimizers[path])
        for path, weight in self._weights().items():
            saved = state["gradients"].get(path)
            weight.grad = None if saved is None else torch.tensor(saved).to(weight)
        updater.set_count(state["updates"])
        updater.rollouts, updater.transitions = (
            state.get(n, 0) for n in ("rollouts", "transitions")
        )
        self._load_attributes(state)
        if "device_rng" in state:
            updater.stay_on_device()
        load_rng_state(updater.rng, state)
        updater.rates.load_state_dict(parts.optimizers, state["learning_rates"])

    def _slots(self) -> list[tuple[str, Any, str]]:
        """The algorithm's attributes, and those of the user's modules: a path, a holder, a name."""
        algorithm = self._updater.algorithm
        slots: list[tuple[str, Any, str]] = [(n, algorithm, n) for n in attributes_of(algorithm)]
        for path, module in self._updater.parts.modules.items():
            slots += [(f"{path}.{p}", holder, n) for p, holder, n in users_attributes(module)]
        return slots

    def _weights(self) -> dict[str, Tensor]:
        """Those whose `.grad` torch's optimizers read, and which may add up over several steps."""
        return {
            f"{path}.{group}.{index}": weight
            for path, optimizer in self._updater.parts.optimizers.items()
            if not isinstance(optimizer, Optimizer)
            for group, settings in enumerate(optimizer.param_groups)
            for index, weight in enumerate(settings["params"])
        }

    def _load_attributes(self, state: dict[str, Any]) -> None:
        algorithm, modules = self._updater.algorithm, self._updater.parts.modules
        is_edited = state["config"] != repr(algorithm.config)
        for path, saved in state["attributes"].items():
            # What training never changed, `build` may have worked out from an edited setting.
            if not (is_edited and path in state["as_built"]):
                holder, name = _holder_of(path, algorithm, modules)
                restore(holder, name, saved, algorithm.device, partial(self._lost, path))

    def _lost(self, path: str) -> None:
        self._warn(path, "could not be saved whole, so it is as build left it")

    def _require_same(self, kind: str, ours: dict[str, Any], saved: dict[str, Any]) -> None:
        if missing := sorted(ours.keys() - saved.keys()):
            raise CheckpointError(
                f"The algorithm has a {kind} {missing[0]!r}, which the saved state lacks. "
                "Use the algorithm and settings that the run was trained with."
            )
        for path in saved.keys() - ours.keys():
            self._warn(path, f"is a saved {kind} that build did not make, so it is not restored")

    def _warn(self, path: str, problem: str) -> None:
        if (attribute := re.sub(r"\.\d+", "[...]", path)) not in self._warned:
            self._warned.add(attribute)
            build, message = self._updater.algorithm.build, f"self.{attribute} {problem}."
            warnings.warn(message if is_ours(build) else located(build, message), RuntimeWarning, 2)


def _fingerprint(value: Any) -> str | None:
    """Of plain values, tensors and arrays, and of containers of them. None for anything else."""
    digest = hashlib.sha256()
    for path, leaf in leaves_within(value, ""):
        array = to_array(leaf) if isinstance(leaf, Tensor) and not leaf.is_sparse else leaf
        if not isinstance(array, (*PLAIN, np.ndarray, np.generic)):
            return None
        digest.update(path.encode() + np.asarray(array if array is not None else "").tobytes())
    return digest.hexdigest()


def _of_optimizer(path: str, optimizer: Any, encoder: Encoder) -> dict[str, Any]:
    state = optimizer.state_dict()
    if not isinstance(optimizer, Optimizer):
        return {"name": path, "torch": encoder.encode(state, path)}
    moments = tree.map_leaves(to_array, state["moments"])
    return {"name": path, "steps": state["steps"], "moments": moments}


def _load_optimizer(optimizer: Any, saved: dict[str, Any]) -> None:
    if isinstance(optimizer, Optimizer) == ("torch" in saved):
        raise CheckpointError(
            f"The saved {saved['name']} is another kind of optimizer. "
            "Use the algorithm that the run was trained with."
        )
    if isinstance(optimizer, Optimizer):
        optimizer.load_state_dict(saved)
    else:
        optimizer.load_state_dict(decode(saved["torch"], None, torch.device("cpu"), lambda: None))


def _holder_of(path: str, algorithm: Any, modules: dict[str, nn.Module]) -> tuple[Any, str]:
    owner, _, name = path.rpartition(".")
    for prefix, module in modules.items():
        if owner == prefix or owner.startswith(f"{prefix}."):
            return module.get_submodule(owner[len(prefix) + 1 :]), name
    return algorithm, name


def _from_first_layout(state: dict[str, Any], current: dict[str, Any]) -> dict[str, Any]:
    """Optimizers had no names, twin critics had two, and a subclass's additions were not in it."""
    twins = {"first.": "networks.0.", "second.": "networks.1.", "pair.": "networks."}

    def renamed(weight: str) -> str:
        return re.sub(r"^(first|second|pair)\.", lambda match: twins[match[0]], weight)

    networks = {
        name: {renamed(w) if name.endswith("critics") else w: a for w, a in weights.items()}
        for name, weights in state["networks"].items()
    }
    if len(networks.get("critics", ())) < len(current["networks"].get("critics", ())):
        raise CheckpointError(
            "The saved critics have fewer layers than these. With hidden=(), they were linear in "
            "the action and could not learn. To load them all the same, set critic_hidden=()."
        )
    optimizers = list(current["optimizers"])
    for index, saved in enumerate(state["optimizers"][: len(optimizers)]):
        optimizers[index] = {"name": optimizers[index]["name"], **saved}
    open_returns = state.get("open_returns")
    attributes = {"_open_returns": {"kind": "ndarray", "array": open_returns}}
    return {
        "networks": current["networks"] | networks,
        "optimizers": optimizers,
        "rng": state["rng"],
        "updates": state["optimizers"][0]["steps"],
        "learning_rates": {"factor": 1.0, "rates": {}},
        "gradients": {},
        "attributes": {} if open_returns is None else attributes,
        "as_built": [],
        "config": None,
    }
