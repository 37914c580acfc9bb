"""Generalized state-dependent exploration (Raffin, Kober and Stulp 2021), arXiv:2005.05719.

```
action   = mean(obs) + (exp(log_std) * E) @ z(obs)       E ~ N(0, 1), [action size, features]
variance = exp(2 * log_std) @ z(obs) ** 2
```

A collector holds each environment's `E` for several steps. A loss sees the Gaussian that is left
when `E` is integrated out. `z` is the input of the actor's last layer with a 1 appended, scaled to
unit length. So no state is without noise, and `log_std` starts out meaning what it does elsewhere.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from keelrl.nn._actions import GaussianHead
from keelrl.nn._distributions import Normal
from keelrl.nn._mlp import MLP
from keelrl.nn._precision import without_autocast
from keelrl.specs import Box, Spec


@dataclass(slots=True)
class _Held:
    matrices: Tensor
    is_used: bool = False


_held: ContextVar[_Held | None] = ContextVar("held_noise", default=None)


@contextmanager
def holding(matrices: Tensor, policy: nn.Module) -> Iterator[None]:
    """Within this, `policy` samples with these `E`, `[batch, action size, features]`.

    They reach its distribution through a context, so that a subclass need not pass them on.
    """
    token = _held.set(held := _Held(matrices))
    try:
        yield
    finally:
        _held.reset(token)
    if not held.is_used:
        raise ValueError(
            f"gsde is set, but {type(policy).__name__} explores in a way of its own, without that "
            "noise. Let it sample from its head's distribution, or leave gsde out."
        )


class StateDependentNormal(Normal):
    """Without held matrices, each sample is independent of the last, with the same distribution."""

    def __init__(self, mean: Tensor, features: Tensor, std: Tensor) -> None:
        with without_autocast(mean.device):
            super().__init__(mean, 0.5 * (features.square() @ std.square().T).log())
        self._features, self._std = features, std

    def sample(self, rng: np.random.Generator) -> Tensor:
        if (held := _held.get()) is None:
            return super().sample(rng)
        held.is_used = True
        return self.mean + (self._std * held.matrices * self._features[..., None, :]).sum(-1)


class MLPWithFeatures(MLP):
    """Its outputs are followed by the input of its last layer."""

    def forward(self, values: Tensor) -> Tensor:
        outputs, features = self._outputs_and_features(values)
        return torch.cat([outputs, features.to(outputs.dtype)], -1)


class StateDependentHead(GaussianHead):
    """For the outputs of an `MLPWithFeatures`.

    Args:
        learns_features: Whether the variance's gradient reaches the features. As in
            Stable-Baselines3, it does for SAC and does not for PPO.
    """

    def __init__(self, spec: Box, log_std: float, features: int, *, learns_features: bool) -> None:
        super().__init__(spec, log_std)
        self.log_std = nn.Parameter(torch.full((self.width, features + 1), float(log_std)))
        self._features, self._learns_features = features, learns_features

    def distribution(self, outputs: Tensor) -> StateDependentNormal:
        if outputs.shape[-1] != self.width + self._features:
            raise ValueError(
                "gsde needs the features that the policy's own actor gives beside its mean, but "
                "that actor has been replaced. Pass your layers as network=, or leave gsde out."
            )
        mean, features = outputs[..., : self.width], outputs[..., self.width :]
        features = features if self._learns_features else features.detach()
        features = torch.cat([features, torch.ones_like(mean[..., :1])], -1)
        features = features * features.square().sum(-1, keepdim=True).rsqrt()
        return StateDependentNormal(mean, features, self.log_std.exp())


def require_box(spec: Spec) -> Box:
    if not isinstance(spec, Box):
        raise ValueError(
            f"gsde needs continuous actions in one Box, but the action space is {spec}. "
            "Leave gsde out."
        )
    return spec


def noise_shape(policy: Any) -> tuple[int, ...] | None:
    """That of one environment's `E`, or None for a policy without gSDE."""
    if not policy._traits.gsde:
        return None
    if not isinstance(head := getattr(policy, "head", None), StateDependentHead):
        raise ValueError(
            f"gsde is set, but {type(policy).__name__} has replaced the head that holds the "
            "noise. Keep that head, or leave gsde out."
        )
    return tuple(head.log_std.shape)
