"""Parallelised Q-network (Gallici et al. 2024), arXiv:2407.04811."""

from dataclasses import dataclass

from torch import Tensor

from keelrl import Rollout
from keelrl.algorithms import (
    OnPolicyAlgorithm,
    OnPolicyConfig,
    Samples,
    Schedule,
    fixed,
    inherited_setting,
    setting,
)
from keelrl.nn import QPolicy


@dataclass(frozen=True, kw_only=True)
class PQNConfig(OnPolicyConfig):
    """The settings of `PQN`."""

    rollout_steps: int = 32
    anneal: bool = True
    max_grad_norm: float = 10.0
    hidden: tuple[int, ...] = (128, 128)
    critic_hidden: tuple[int, ...] | None = fixed(None)
    critic_warmup: int = fixed(0)
    max_actor_learning_rate: float = fixed(0.0)
    activation: str = "relu"
    entropy_coef: float = fixed(0.0)
    entropy_coef_schedule: Schedule = fixed(None)  # noqa: RUF009
    value_coef: float = fixed(1.0)
    normalize_advantage: bool = fixed(False)
    adaptive_kl: float = fixed(0.0)
    target_kl: float | None = fixed(None)
    central_critic: bool = fixed(False)
    log_std: float = fixed(0.0)
    epochs: int = setting(4, "passes over each rollout", at_least=1)
    minibatch_size: int = setting(128, "the most transitions in a gradient step", at_least=1)
    q_lambda: float = setting(
        0.65, "from 0, for one-step targets, to 1, for whole returns", at_least=0, at_most=1
    )
    initial_epsilon: float = setting(
        1.0, "the first probability of a random action", at_least=0, at_most=1
    )
    final_epsilon: float = setting(
        0.05, "the final probability of a random action", at_least=0, at_most=1
    )
    exploration_fraction: float = setting(
        0.2, "the share of the run over which that probability falls", above=0, at_most=1
    )


class PQN(OnPolicyAlgorithm):
    """Q-learning from fresh rollouts, with neither a replay buffer nor a target network.

    Many environments take the buffer's place, and layer normalization the target network's.
    """

    Config = PQNConfig
    config: PQNConfig
    policy: QPolicy

    def default_policy(self) -> QPolicy:
        return self.make_policy(QPolicy, norm="layer", epsilon=self.config.final_epsilon)

    def build(self) -> None:
        self.optimizer = self.make_optimizer(self.policy.parameters())

    def exploration_rate(self, progress: float) -> float:
        left = max(1 - progress / self.config.exploration_fraction, 0)
        first = inherited_setting(self, "initial_epsilon") if left else 0.0
        return left * first + (1 - left) * self.config.final_epsilon

    def learn(self, rollout: Rollout) -> dict[str, Tensor]:
        """Fit Q to the returns of Peng's Q(lambda), which are computed once for each rollout.

        ```
        target[t] = reward[t] + gamma * (lambda * target[t + 1] + (1 - lambda) * max Q(next_obs[t]))
        ```

        That is GAE's target when the value of a state is max Q, as it is for a `QPolicy`.
        """
        config = self.config
        samples = self.estimate_advantages(rollout, config.q_lambda)
        return self.fit(samples, epochs=config.epochs, minibatch_size=config.minibatch_size)

    def learn_minibatch(self, batch: Samples) -> dict[str, Tensor]:
        return self.gradient_step(self.optimizer, self.loss, batch)

    def loss(self, batch: Samples) -> dict[str, Tensor]:
        """`(Q(obs, action) - target) ** 2 / 2`."""
        q = self.policy.q_values(batch.obs).gather(1, batch.raw_action.unsqueeze(1)).squeeze(1)
        loss = (q - batch.target).square().mean() / 2
        return {"loss": loss, "value_loss": loss, "mean_value": q.mean()}
