"""Deep Q-learning (Mnih et al. 2015), with double (arXiv:1509.06461) and dueling forms."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import huber_loss

from keelrl.algorithms import OffPolicyAlgorithm, OffPolicyConfig, fixed, inherited_setting, setting
from keelrl.nn import QPolicy, polyak_update, target_network
from keelrl.replay import Batch


@dataclass(frozen=True, kw_only=True)
class DQNConfig(OffPolicyConfig):
    """The settings of `DQN`."""

    max_grad_norm: float = 10.0
    critic_hidden: tuple[int, ...] | None = fixed(None)
    critic_warmup: int = fixed(0)
    max_actor_learning_rate: float = fixed(0.0)
    batch_size: int = 64
    updates_per_step: float = 0.25
    double: bool = setting(True, "let the online network choose the action to bootstrap from")
    dueling: bool = setting(False, "learn the state's value apart from each action's advantage")
    huber_delta: float = setting(1.0, "errors past this count linearly, not squared", above=0)
    target_every: int = setting(250, "gradient steps between copies to the target", at_least=1)
    initial_epsilon: float = setting(
        1.0, "the first probability of a random action", at_least=0, at_most=1
    )
    final_epsilon: float = setting(
        0.05, "the final probability of a random action", at_least=0, at_most=1
    )
    exploration_fraction: float = setting(
        0.2, "the share of the run over which that probability falls", above=0, at_most=1
    )


class DQN(OffPolicyAlgorithm):
    """Fits Q to the reward plus the value of the best next action, by a target network."""

    Config = DQNConfig
    config: DQNConfig
    policy: QPolicy

    def default_policy(self) -> QPolicy:
        config = self.config
        return self.make_policy(QPolicy, dueling=config.dueling, epsilon=config.final_epsilon)

    def build(self) -> None:
        self.target = target_network(self.policy)
        self.optimizer = self.make_optimizer(self.policy.parameters())

    def exploration_rate(self, progress: float) -> float:
        left = max(1 - progress / self.config.exploration_fraction, 0)
        first = inherited_setting(self, "initial_epsilon") if left else 0.0
        return left * first + (1 - left) * self.config.final_epsilon

    def learn(self, batch: Batch) -> dict[str, Tensor]:
        results = self.gradient_step(self.optimizer, self.loss, batch)
        if self.every(self.config.target_every):
            polyak_update(self.target, self.policy, tau=1)
        return results

    def loss(self, batch: Batch) -> dict[str, Tensor]:
        """Huber's loss of the TD error. With `double`, Q picks `best`, and otherwise Q_target.

        ```
        target   = reward + discount * Q_target(next_obs, best)
        td_error = Q(obs, action) - target
        ```
        """
        with torch.no_grad():
            next_q = self.target.q_values(batch.next_obs)
            if self.config.double:
                best = self.policy.q_values(batch.next_obs).argmax(1, keepdim=True)
                next_value = next_q.gather(1, best).squeeze(1)
            else:
                next_value = next_q.amax(1)
            target = batch.reward + batch.discount * next_value

        action = self.policy.to_raw_action(batch.action).unsqueeze(1)
        q = self.policy.q_values(batch.obs).gather(1, action).squeeze(1)
        losses = huber_loss(q, target, reduction="none", delta=self.config.huber_delta)
        loss = (losses * batch.weight).mean()
        return {"loss": loss, "value_loss": loss, "mean_value": q.mean(), "td_error": q - target}
