"""Behaviour cloning: supervised learning of the recorded actions."""

from dataclasses import dataclass

from torch import Tensor

from keelrl.algorithms import OfflineAlgorithm, OfflineConfig, fixed
from keelrl.nn import ActorCritic
from keelrl.replay import Batch


@dataclass(frozen=True, kw_only=True)
class BCConfig(OfflineConfig):
    """The settings of `BC`."""

    gamma: float = fixed(0.99)
    critic_hidden: tuple[int, ...] | None = fixed(None)
    critic_warmup: int = fixed(0)
    max_actor_learning_rate: float = fixed(0.0)
    n_step: int = fixed(1)


class BC(OfflineAlgorithm):
    """Makes the recorded actions likely. Rewards are ignored, and no value is learned."""

    Config = BCConfig
    config: BCConfig
    policy: ActorCritic

    def build(self) -> None:
        parts = self.policy.encoder, self.policy.actor, self.policy.head
        self.optimizer = self.make_optimizer(w for part in parts for w in part.parameters())

    def learn(self, batch: Batch) -> dict[str, Tensor]:
        return self.gradient_step(self.optimizer, self.loss, batch)

    def loss(self, batch: Batch) -> dict[str, Tensor]:
        """`-log policy(action | obs)`."""
        action = self.policy.to_raw_action(batch.action)
        log_prob = self.policy.distribution(batch.obs).log_prob(action)
        loss = -(log_prob * batch.weight).mean()
        return {"loss": loss, "policy_loss": loss}
