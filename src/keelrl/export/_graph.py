"""A policy as every format can hold it: plain tensors in, plain tensors out."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from keelrl import tree
from keelrl.nn import Policy
from keelrl.records import Array
from keelrl.specs import Box, Leaf, as_spec, leaf_specs, nearest_to_zero
from keelrl.tree import Tree

Keys = tuple[str | int, ...]


@dataclass(frozen=True, slots=True)
class Port:
    """One input or output. `path` leads to it within a nested observation or action."""

    name: str
    spec: Leaf
    path: Keys = ()

    @property
    def dtype(self) -> np.dtype[Any]:
        """The spec's own, unless it is one that torch 2.0 and tch do not have."""
        dtype = self.spec.dtype
        if dtype.kind == "u" and dtype.itemsize > 1:
            return np.dtype(np.int64)
        return np.dtype(np.float64) if dtype.itemsize > 8 else dtype

    @property
    def shape(self) -> list[str | int]:
        return ["batch", *self.spec.shape]

    def to_json(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "path": list(self.path),
            "dtype": self.dtype.name,
            "shape": self.shape,
        }


class FlatPolicy(nn.Module):
    """Takes a raw observation's leaves in order, and does to them all that `act` does.

    It gives the action's leaves, as a tuple if there are several. A recurrent policy takes its
    state last, and gives the next one last.

    Attributes:
        structure: The specs of what it is given: the observation, or a pair of that and the state.
    """

    def __init__(self, policy: Policy) -> None:
        super().__init__()
        self.policy, self.is_recurrent = policy, bool(policy._state_size)
        self.structure = obs_specs = leaf_specs(policy.obs_spec)
        self.inputs = list(_ports("obs", obs_specs))
        self.outputs = list(_ports("action", leaf_specs(policy.action_spec)))
        self._dtypes = [x.dtype for x in tree.leaves(policy.to_tensors(_zeros(obs_specs)))]
        for index, port in enumerate(self.outputs):
            if port.dtype == np.float64:  # whose bounds float32 may be unable to meet
                bounds = np.stack([port.spec.low, port.spec.high]).astype(np.float64)
                self.register_buffer(f"bounds_{index}", torch.tensor(bounds))
        if self.is_recurrent:
            state = Box(-np.inf, np.inf, (policy._state_size,))
            self.structure = obs_specs, state
            self.inputs.append(Port("state", state))
            self.outputs.append(Port("next_state", state))
            self._dtypes.append(torch.float32)

    def forward(self, *inputs: Tensor) -> Tensor | tuple[Tensor, ...]:
        # Not `to_tensors`: it names a device, which a trace would keep for good.
        leaves = (leaf.to(dtype) for leaf, dtype in zip(inputs, self._dtypes, strict=True))
        given = tree.from_leaves(self.structure, leaves)
        obs, state = given if self.is_recurrent else (given, None)
        action, _, state = self.policy._decide(obs, state, None)
        results = tree.leaves((action, state) if self.is_recurrent else action)
        for index, port in enumerate(self.outputs):
            results[index] = results[index].to(getattr(torch, port.dtype.name))
            if port.dtype == np.float64:
                low, high = self.get_buffer(f"bounds_{index}").unbind(0)
                results[index] = results[index].maximum(low).minimum(high)
        return tuple(results) if results[1:] else results[0]

    def expected(self, given: Tree, policy: Policy | None = None) -> list[Array]:
        """The outputs, by the policy's own `act` or `step`, or by those of another like it."""
        policy = self.policy if policy is None else policy
        return tree.leaves(Policy.step(policy, *given) if self.is_recurrent else policy.act(given))

    def arguments(self, given: Tree) -> list[Array]:
        """A batch as the exported file takes it."""
        pairs = zip(tree.leaves(given), self.inputs, strict=True)
        return [np.array(leaf, port.dtype, order="C") for leaf, port in pairs]

    def example(self) -> tuple[Tensor, ...]:
        return tuple(map(torch.from_numpy, self.arguments(_zeros(self.structure))))


def _zeros(specs: Tree) -> Tree:
    """A batch of the valid values nearest zero. Exporters take a size of 1 for a constant."""
    return nearest_to_zero(as_spec(specs), 3)


def _ports(root: str, structure: Tree) -> Iterator[Port]:
    """Named as C identifiers, which ONNX asks for, and all differently."""
    taken: set[str] = set()
    for path, spec in zip(_paths(structure), tree.leaves(structure), strict=True):
        name = re.sub(r"\W", "_", "_".join(map(str, (root, *path))), flags=re.ASCII)
        while name in taken:
            name += "_"
        taken.add(name)
        yield Port(name, spec, path)


def _paths(structure: Tree) -> Iterator[Keys]:
    if not isinstance(structure, (dict, tuple)):
        yield ()
        return
    for key in sorted(structure) if isinstance(structure, dict) else range(len(structure)):
        yield from ((key, *rest) for rest in _paths(structure[key]))
