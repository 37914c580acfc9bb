"""From a rollout's rewards and values to advantages and targets, as arrays or as tensors."""

import math
from typing import Any

import torch
from torch import Tensor

from keelrl.nn import Normalizer, active_learners
from keelrl.returns import gae, running_sums, unchecked_gae

_ROUNDING = 1e-6  # relative, of a few operations in float32


def scaled_rewards(
    statistics: Normalizer, reward: Any, ended: Any, open_returns: Any, gamma: float
) -> Any:
    """By the returns' root mean square, since their standard deviation is 0 if all are equal."""
    statistics.update(running_sums(reward, ended, open_returns, gamma))
    if isinstance(reward, Tensor):
        return reward / (statistics.mean.square() + statistics.std.square()).sqrt()
    return reward / math.hypot(float(statistics.mean), float(statistics.std))


def advantages_and_targets(
    outcome: tuple[Any, Any, Any],
    values: tuple[Any, Any],
    gamma: float,
    lam: float,
    standardizes: bool,
) -> tuple[Any, Any, Any]:
    """Those two, flat, and the explained variance.

    `outcome` is the rewards and both flags, and `values` are of `obs` and of `next_obs`.
    """
    reward, terminated, truncated = outcome
    if isinstance(reward, Tensor):
        advantage = unchecked_gae(reward, *values, terminated, terminated | truncated, gamma, lam)
    else:
        advantage = gae(reward, *values, terminated, truncated, gamma=gamma, lam=lam)
    target = advantage + values[0]
    learners = active_learners.get()
    everyones = learners.joined(advantage.ravel())
    share = _explained_variance(everyones, learners.joined(target.ravel()))
    if standardizes and len(everyones) > 1:
        std = everyones.std(unbiased=False) if isinstance(reward, Tensor) else everyones.std()
        advantage = (advantage - everyones.mean()) / (std + 1e-8)
    return advantage.ravel(), target.ravel(), share


def _explained_variance(error: Any, target: Any) -> Any:
    """It is 0 if the targets differ by no more than their rounding, with nothing to explain."""
    if not isinstance(target, Tensor):
        error, target = error.astype(float), target.astype(float)  # whose squares cannot overflow
    # Not with `dot`, for which NumPy's BLAS would wake threads that spin beside torch's.
    noise = _ROUNDING**2 * (target * target + error * error).sum()
    error, target = error - error.sum() / len(error), target - target.sum() / len(target)
    unexplained, total = (error * error).sum(), (target * target).sum()
    if isinstance(total, Tensor):
        return torch.where(total > noise, 1 - unexplained / total, 0.0)
    return float(1 - unexplained / total) if total > noise else 0.0
