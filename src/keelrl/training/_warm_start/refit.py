"""Between a policy whose actions are a tanh, and one whose actions are clipped.

The same weights would give actions that differ by up to 0.24, where the bounds are -1 and 1.
"""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from keelrl import tree
from keelrl.nn import ALONE, Adam, Policy, SquashedActor, is_image, usual_modes
from keelrl.training._warm_start.probe import likely_features
from keelrl.training._warm_start.weights import copied, tensors_of

_GAIN = 1.3  # at which tanh(gain * x) is nearest to clip(x)
_GAIN_ERROR = 0.14  # and how far from it that can be
_ROWS, _HELD_OUT, _BATCH, _STEPS, _RATE = 2**14, 2**10, 256, 600, 2e-3


def refit(source: Any, target: Any) -> str:
    """Bring the actions of `target`, which has the source's weights, near the source's again."""
    last, width = target.actor[-1], target.head.width
    for weights in (last.weight, last.bias):
        weights.detach()[:width] *= _GAIN if isinstance(target, SquashedActor) else 1 / _GAIN
    change = "Only one of the two policies ends in a tanh, so the actor was"
    if any(map(is_image, tree.leaves(source._leaf_specs))):  # noise is nothing like a real frame
        return (
            f"{change} rescaled. Its actions differ by up to {_GAIN_ERROR / 2:.0%} of their range."
        )

    features = likely_features(source, source, _ROWS + _HELD_OUT)
    student = copy.deepcopy(target.actor).cpu()  # so that every device and learner gets the same
    with torch.no_grad():
        wanted = _bounded(source)(source.actor(features)[:, :width])
        log_std = student(features)[:, width : len(last.bias)]

    def errors(rows: Any) -> Tensor:
        outputs, is_squashed = student(features[rows]), isinstance(target, SquashedActor)
        actions = outputs[:, :width].tanh() if is_squashed else outputs[:, :width]
        kept = 0.1 * (outputs[:, width : len(last.bias)] - log_std[rows])
        return torch.cat([actions - wanted[rows], kept], 1)

    with usual_modes(), torch.enable_grad(), ALONE.active():
        optimizer = Adam(student.requires_grad_().parameters(), _RATE, 0)
        for step, rows in enumerate(_batches()):
            optimizer.learning_rate = _RATE * min(step / 20, 1 - step / _STEPS) + 1e-9
            optimizer.minimize(errors(rows).square().sum(1).mean())
    copied(tensors_of(student), tensors_of(target.actor))
    with torch.no_grad():
        error = float(errors(slice(_ROWS, None))[:, :width].abs().mean()) / 2
    return (
        f"{change} fitted to the source's actions. On made-up observations they differ by "
        f"{error:.1%} of their range on average."
    )


def _bounded(policy: Policy) -> Callable[[Tensor], Tensor]:
    return torch.tanh if isinstance(policy, SquashedActor) else lambda raw: raw.clamp(-1, 1)


def _batches() -> Tensor:
    return torch.randint(_ROWS, (_STEPS, _BATCH), generator=torch.Generator().manual_seed(0))
