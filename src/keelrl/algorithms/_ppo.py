"""Proximal policy optimization (Schulman et al. 2017), arXiv:1707.06347."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import mse_loss

from keelrl import Rollout
from keelrl.algorithms import (
    OnPolicyAlgorithm,
    OnPolicyConfig,
    Samples,
    Schedule,
    inherited_setting,
    setting,
)
from keelrl.nn import ActorCritic


@dataclass(frozen=True, kw_only=True)
class PPOConfig(OnPolicyConfig):
    """The settings of `PPO`."""

    epochs: int = setting(10, "passes over each rollout", at_least=1)
    minibatch_size: int = setting(128, "the most transitions in a gradient step", at_least=1)
    gae_lambda: float = setting(0.95, "GAE's lambda", at_least=0, at_most=1)
    clip_range: float = setting(0.2, "how far a probability ratio may profitably move", above=0)
    clip_range_schedule: Schedule = setting(  # noqa: RUF009
        None, "how that changes over the run, given as learning_rate_schedule is"
    )
    clip_range_vf: float | None = setting(
        None, "how far a value may profitably move, in scaled rewards; 0 never clips", at_least=0
    )


class PPO(OnPolicyAlgorithm):
    """Several passes over each rollout, with the gain from changing the policy clipped."""

    Config = PPOConfig
    config: PPOConfig
    policy: ActorCritic

    def build(self) -> None:
        self.optimizer = self.make_optimizer(self.policy.parameters())

    def learn(self, rollout: Rollout) -> dict[str, Tensor]:
        config = self.config
        samples = self.estimate_advantages(rollout, config.gae_lambda, log_probs=True)
        return self.fit(samples, epochs=config.epochs, minibatch_size=config.minibatch_size)

    def learn_minibatch(self, batch: Samples) -> dict[str, Tensor]:
        return self.gradient_step(self.optimizer, self.loss, batch)

    def loss(self, batch: Samples) -> dict[str, Tensor]:
        """Equations 7 and 9, with A the advantage and e the clip range.

        ```
        ratio       = policy(action | obs) / old_policy(action | obs)
        policy_loss = -min(ratio * A, clip(ratio, 1 - e, 1 + e) * A)
        value_loss  = (V(obs) - target) ** 2
        loss        = policy_loss + value_coef * value_loss - entropy_coef * entropy
        ```

        With `clip_range_vf`, a row's value loss is the larger of that and the same with V clipped
        to within that range of `old_value`, as in OpenAI's PPO2 and in MAPPO.
        """
        assert batch.old_log_prob is not None
        config = self.config
        distribution, value = self.policy.distribution_and_value(batch.obs)
        log_ratio = distribution.log_prob(batch.raw_action) - batch.old_log_prob
        ratio = log_ratio.exp()
        clipped = ratio.clamp(1 - config.clip_range, 1 + config.clip_range)
        policy_loss = -torch.minimum(ratio * batch.advantage, clipped * batch.advantage).mean()
        if limit := inherited_setting(self, "clip_range_vf"):
            assert batch.old_value is not None, "clip_range_vf needs the old_value of Samples."
            near = value.clamp(batch.old_value - limit, batch.old_value + limit)
            value_loss = torch.maximum(
                (value - batch.target) ** 2, (near - batch.target) ** 2
            ).mean()
        else:
            value_loss = mse_loss(value, batch.target)
        entropy = distribution.entropy().mean()

        loss = policy_loss + config.value_coef * value_loss
        if config.entropy_coef_schedule or config.entropy_coef:  # a tensor, if scheduled
            loss = loss - config.entropy_coef * entropy
        change = log_ratio.detach().expm1()
        return {
            "loss": loss,
            "policy_loss": policy_loss,
            "value_loss": value_loss,
            "entropy": entropy,
            "approx_kl": (change - log_ratio.detach()).mean(),
            "clip_fraction": (change.abs() > config.clip_range).float().mean(),
        }
