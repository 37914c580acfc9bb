"""Ends a rollout's epochs once the policy has moved by more than `target_kl` allows.

A step's KL is known only when the step returns, and reading it would wait for a device. So the step
that is past the limit is undone in tensors, as is the rest of its epoch. `fit` reads once an epoch.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from keelrl._support import located
from keelrl.algorithms._core._parts import Parts, buffers_in, weights_in
from keelrl.nn import Optimizer

_MARGIN = 1.5  # as in Stable-Baselines3 and Spinning Up


class EarlyStop:
    """
    Attributes:
        goes_on: True until a step of this `fit` has been past the limit.
    """

    def __init__(self, target_kl: float, device: torch.device) -> None:
        self._limit = _MARGIN * target_kl
        self.goes_on = torch.ones((), dtype=torch.bool, device=device)
        self._is_first = self.goes_on.clone()

    def reset(self, device: torch.device, *, is_first: bool) -> None:
        """A rollout's first step is always taken: any KL that it sees is the normalizers' doing."""
        self.goes_on = self.goes_on.to(device).fill_(True)
        self._is_first = self._is_first.to(device).fill_(is_first)

    def undo_if_past(self, kl: Tensor, before: list[tuple[Tensor, Tensor]]) -> None:
        is_past = (kl > self._limit) & ~self._is_first
        self.goes_on.copy_(self.goes_on & ~is_past)
        self._is_first.fill_(False)
        for tensor, earlier in before:
            tensor.copy_(torch.where(self.goes_on.to(tensor.device), tensor, earlier))


def snapshot(parts: Parts) -> list[tuple[Tensor, Tensor]]:
    """Each tensor of the networks and optimizers, with a copy of it."""
    layers = [layer for module in parts.modules.values() for layer in module.modules()]
    tensors: list[Tensor] = [
        weight for layer in layers for weight in layer.parameters(recurse=False)
    ]
    for optimizer in parts.optimizers.values():
        tensors += [*weights_in(optimizer), *_state_of(optimizer)]
    unique = dict.fromkeys([*tensors, *buffers_in(layers)])
    return [(tensor.detach(), tensor.detach().clone()) for tensor in unique if not is_lazy(tensor)]


def mean_kl(algorithm: Any, results: Any, setting: str) -> Tensor:
    """Over all learners, so that they decide alike."""
    kl = results.get("approx_kl") if isinstance(results, dict) else None
    if not isinstance(kl, Tensor) or kl.numel() != 1:
        problem = f'{setting} needs each gradient step to return "approx_kl", as one tensor.'
        raise ValueError(located(algorithm.learn, f"{problem} Return it, or leave {setting} out."))
    mean: Tensor = algorithm._updater.learners.mean(kl.detach().float().reshape(()))
    return mean


def _state_of(optimizer: Any) -> list[Tensor]:
    if isinstance(optimizer, Optimizer):
        return [optimizer._steps, *optimizer._moments.values()]
    values = (value for state in optimizer.state.values() for value in state.values())
    return [value for value in values if isinstance(value, Tensor)]
