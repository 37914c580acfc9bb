"""From a rollout's rewards and values to advantages and targets, as arrays or as tensors."""

import math
from typing import Any

from torch import Tensor

from keelrl.nn import Normalizer, active_learners
from keelrl.returns import gae, running_sums, unchecked_gae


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
) -> tuple[Any, Any]:
    """`outcome` is the rewards and both flags, and `values` are of `obs` and of `next_obs`."""
    reward, terminated, truncated = outcome
    if isinstance(reward, Tensor):
        advantage = unchecked_gae(reward, *values, terminated, terminated | truncated, gamma, lam)
    else:
        advantage = gae(reward, *values, terminated, truncated, gamma=gamma, lam=lam)
    target = advantage + values[0]
    if standardizes and len(everyones := active_learners.get().joined(advantage.ravel())) > 1:
        std = everyones.std(unbiased=False) if isinstance(reward, Tensor) else everyones.std()
        advantage = (advantage - everyones.mean()) / (std + 1e-8)
    return advantage.ravel(), target.ravel()
