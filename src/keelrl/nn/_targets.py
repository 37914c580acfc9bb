"""Target networks: slow copies to bootstrap from."""

import copy
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from keelrl.nn._central import CriticView

ModuleT = TypeVar("ModuleT", bound=nn.Module)


def target_network(online: ModuleT) -> ModuleT:
    """A copy of `online` that takes no gradients, and shares its observation normalizers."""
    shared: dict[int, Any] = {id(each): each for each in normalizers_of(online)}
    return copy.deepcopy(online, shared).requires_grad_(False).eval()


def normalizers_of(network: nn.Module) -> list[nn.Module]:
    found = [
        part.normalizers if isinstance(part, CriticView) else getattr(part, "obs_normalizers", None)
        for part in network.modules()
    ]
    return [each for each in found if each is not None]


@torch.no_grad()
def polyak_update(target: nn.Module, online: nn.Module, tau: float) -> None:
    """Set `target = (1 - tau) * target + tau * online`, weight by weight.

    Buffers, such as the statistics of batch normalization, are copied whole.

    Args:
        target: A copy of `online`, as from `target_network`.
        online: The network that learns.
        tau: From 0 to 1. With 1 the weights are copied exactly.
    """
    targets: list[Tensor] = list(target.parameters())
    weights: list[Tensor] = list(online.parameters())
    if tau == 1:
        for ours, theirs in zip(targets, weights, strict=True):
            ours.copy_(theirs)
    elif targets[0].device.type == "mps":  # no _foreach operations before torch 2.4, or lerp in 2.0
        for ours, theirs in zip(targets, weights, strict=True):
            ours.add_(theirs - ours, alpha=tau)
    else:
        torch._foreach_lerp_(targets, weights, tau)
    for part, original in zip(target.modules(), online.modules(), strict=True):
        for name, buffer in part._buffers.items():
            is_constant = name in part._non_persistent_buffers_set
            if buffer is not None and part is not original and not is_constant:
                buffer.copy_(getattr(original, name))
