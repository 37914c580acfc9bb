"""The losses of the on-policy algorithms. All tensors are `[batch]`."""

import torch
from torch import Tensor
from torch.nn.functional import mse_loss

from keelrl.algorithms._on_policy import OnPolicyConfig
from keelrl.algorithms._samples import Samples
from keelrl.nn import ActorCritic, Distribution


def clipped_surrogate(log_ratio: Tensor, advantage: Tensor, clip_range: float) -> Tensor:
    """`-mean(min(ratio * A, clip(ratio, 1 - e, 1 + e) * A))`, equation 7 of arXiv:1707.06347."""
    ratio = log_ratio.exp()
    clipped = ratio.clamp(1 - clip_range, 1 + clip_range)
    return -torch.minimum(ratio * advantage, clipped * advantage).mean()


def with_critic_and_entropy(
    policy_loss: Tensor,
    distribution: Distribution,
    value: Tensor,
    batch: Samples,
    config: OnPolicyConfig,
) -> dict[str, Tensor]:
    """`policy_loss + value_coef * value_loss - entropy_coef * entropy`, and those three terms."""
    value_loss, entropy = mse_loss(value, batch.target), distribution.entropy().mean()
    loss = policy_loss + config.value_coef * value_loss
    if config.entropy_coef:
        loss = loss - config.entropy_coef * entropy
    return {"loss": loss, "policy_loss": policy_loss, "value_loss": value_loss, "entropy": entropy}


def policy_gradient_loss(
    policy: ActorCritic, batch: Samples, config: OnPolicyConfig
) -> dict[str, Tensor]:
    """`-mean(log_prob * A)`, with the critic fitted to its targets beside it."""
    distribution, value = policy.distribution_and_value(batch.obs)
    policy_loss = -(distribution.log_prob(batch.raw_action) * batch.advantage).mean()
    return with_critic_and_entropy(policy_loss, distribution, value, batch, config)
