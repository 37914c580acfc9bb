"""Advantage actor-critic: the synchronous form of Mnih et al. (2016), arXiv:1602.01783."""

from dataclasses import dataclass

from torch import Tensor
from torch.nn.functional import mse_loss

from keelrl import Rollout
from keelrl.algorithms import OnPolicyAlgorithm, OnPolicyConfig, Samples, fixed, setting
from keelrl.nn import ActorCritic


@dataclass(frozen=True, kw_only=True)
class A2CConfig(OnPolicyConfig):
    """The settings of `A2C`."""

    rollout_steps: int = 8
    learning_rate: float = 7e-4
    optimizer: str = "rmsprop"
    normalize_advantage: bool = False
    adaptive_kl: float = fixed(0.0)
    target_kl: float | None = fixed(None)
    gae_lambda: float = setting(1.0, "GAE's lambda; 1 gives n-step returns", at_least=0, at_most=1)


class A2C(OnPolicyAlgorithm):
    """One gradient step on each short rollout, with advantages bootstrapped from the critic."""

    Config = A2CConfig
    config: A2CConfig
    policy: ActorCritic

    def build(self) -> None:
        self.optimizer = self.make_optimizer(self.policy.parameters())

    def learn(self, rollout: Rollout) -> dict[str, Tensor]:
        return self.fit(self.estimate_advantages(rollout, self.config.gae_lambda))

    def learn_minibatch(self, batch: Samples) -> dict[str, Tensor]:
        return self.gradient_step(self.optimizer, self.loss, batch)

    def loss(self, batch: Samples) -> dict[str, Tensor]:
        """The policy gradient, with the critic fitted to its targets beside it.

        ```
        policy_loss = -log policy(action | obs) * advantage
        value_loss  = (V(obs) - target) ** 2
        loss        = policy_loss + value_coef * value_loss - entropy_coef * entropy
        ```
        """
        distribution, value = self.policy.distribution_and_value(batch.obs)
        terms = {
            "policy_loss": -(distribution.log_prob(batch.raw_action) * batch.advantage).mean(),
            "value_loss": mse_loss(value, batch.target),
            "entropy": distribution.entropy().mean(),
        }
        loss = terms["policy_loss"] + self.config.value_coef * terms["value_loss"]
        if self.config.entropy_coef_schedule or self.config.entropy_coef:  # a tensor, if scheduled
            loss = loss - self.config.entropy_coef * terms["entropy"]
        return terms | {"loss": loss}
