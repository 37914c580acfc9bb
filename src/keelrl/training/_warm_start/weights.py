"""Compares and copies weights by name."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

Weights = Mapping[str, Any]  # of tensors or arrays


def tensors_of(module: nn.Module) -> dict[str, Tensor]:
    """Its own, so that a change to one is a change to the module."""
    return {name: each for name, each in module.state_dict().items() if isinstance(each, Tensor)}


def within(weights: Weights, *prefixes: str) -> dict[str, Any]:
    return {name: each for name, each in weights.items() if name.startswith(prefixes)}


def copied(source: Weights, target: Mapping[str, Tensor]) -> bool:
    """Copy all of them if their names and shapes agree, and otherwise none.

    In place, since targets and critics share a policy's normalizers.
    """
    if source.keys() != target.keys() or any(source[n].shape != target[n].shape for n in target):
        return False
    for name, tensor in target.items():
        values = source[name]
        tensor.copy_(values if isinstance(values, Tensor) else torch.tensor(values))
    return True
