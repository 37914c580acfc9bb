"""REINFORCE with a learned baseline (Williams 1992)."""

from dataclasses import dataclass

from torch import Tensor
from torch.nn.functional import mse_loss

from keelrl import Rollout
from keelrl.algorithms import OnPolicyAlgorithm, OnPolicyConfig, Samples, fixed
from keelrl.nn import ActorCritic


@dataclass(frozen=True, kw_only=True)
class PGConfig(OnPolicyConfig):
    """The settings of `PG`."""

    rollout_steps: int = 256
    learning_rate: float = 3e-3
    adaptive_kl: float = fixed(0.0)
    target_kl: float | None = fixed(None)


class PG(OnPolicyAlgorithm):
    """One gradient step a rollout, weighting each action by the return that followed it.

    The critic is the baseline. It also stands in for the rest of an episode that a time limit or
    the rollout's end has cut, so that every transition can be used.
    """

    Config = PGConfig
    config: PGConfig
    policy: ActorCritic

    def build(self) -> None:
        self.optimizer = self.make_optimizer(self.policy.parameters())

    def learn(self, rollout: Rollout) -> dict[str, Tensor]:
        # With a lambda of 1, the target is the discounted return, and the advantage that minus V.
        return self.fit(self.estimate_advantages(rollout, gae_lambda=1.0))

    def learn_minibatch(self, batch: Samples) -> dict[str, Tensor]:
        return self.gradient_step(self.optimizer, self.loss, batch)

    def loss(self, batch: Samples) -> dict[str, Tensor]:
        """With G the discounted return:

        ```
        policy_loss = -log policy(action | obs) * (G - V(obs))
        value_loss  = (V(obs) - G) ** 2
        loss        = policy_loss + value_coef * value_loss - entropy_coef * entropy
        ```
        """
        distribution, baseline = self.policy.distribution_and_value(batch.obs)
        policy_loss = -(distribution.log_prob(batch.raw_action) * batch.advantage).mean()
        value_loss = mse_loss(baseline, batch.target)
        entropy = distribution.entropy().mean()
        config = self.config
        return {
            "loss": policy_loss + config.value_coef * value_loss - config.entropy_coef * entropy,
            "policy_loss": policy_loss,
            "value_loss": value_loss,
            "entropy": entropy,
        }
