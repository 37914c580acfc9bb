"""An algorithm and a policy of your own: quantile regression DQN (Dabney et al. 2018).

python examples/quantile_dqn.py
keelrl train examples/quantile_dqn.py:QuantileDQN CartPole-v1 --quantiles 32
"""

import tempfile
from dataclasses import dataclass

import torch
from torch.nn.functional import huber_loss

import keelrl
from keelrl.algorithms import OffPolicyAlgorithm, OffPolicyConfig, fixed, setting
from keelrl.nn import MLP, QPolicy, polyak_update, target_network


class QuantilePolicy(QPolicy):
    """Predicts quantiles of each action's return, and acts on their mean."""

    def __init__(self, obs_spec, action_spec, *, quantiles, hidden, activation, **options):
        super().__init__(obs_spec, action_spec, hidden=hidden, activation=activation, **options)
        features, outputs = self.feature_sizes[0], self.action_spec.n * quantiles
        self.action_values = MLP(features, hidden, outputs, activation=activation, gain=0.1)

    def quantiles(self, obs):
        """[batch, actions, quantiles]"""
        features, _ = self.features_of(obs)
        return self.action_values(features).unflatten(1, (self.action_spec.n, -1))

    def q_values(self, obs):
        return self.quantiles(obs).mean(2)


@dataclass(frozen=True, kw_only=True)
class QuantileConfig(OffPolicyConfig):
    quantiles: int = setting(16, "quantiles of each action's return", at_least=1)
    target_every: int = setting(100, "updates between copies to the target", at_least=1)
    critic_hidden: tuple[int, ...] | None = fixed(None)

    # Other defaults for inherited settings, which suit CartPole.
    hidden: tuple[int, ...] = (64, 64)
    learning_rate: float = 2e-3
    anneal: bool = True
    batch_size: int = 64
    updates_per_step: float = 0.25
    n_step: int = 5
    capture: str = "always"


class QuantileDQN(OffPolicyAlgorithm):
    Config = QuantileConfig

    def build(self):
        count = self.config.quantiles
        self.policy = self.make_policy(QuantilePolicy, quantiles=count)
        self.target = target_network(self.policy)
        self.optimizer = self.make_optimizer(self.policy.parameters())
        self.levels = (torch.arange(count, device=self.device) + 0.5) / count

    def exploration_rate(self, progress):
        return max(1 - 5 * progress, 0.05)

    def learn(self, batch):
        results = self.gradient_step(self.optimizer, self.loss, batch)
        if self.every(self.config.target_every):
            polyak_update(self.target, self.policy, tau=1)
        return results

    def loss(self, batch):
        """Equation 10 of arXiv:1710.10044, for each pair of a predicted and a target quantile."""
        with torch.no_grad():
            best = self.target.q_values(batch.next_obs).argmax(1)  # which obeys an action mask
            following = of_action(self.target.quantiles(batch.next_obs), best)
            target = batch.reward[:, None] + batch.discount[:, None] * following

        action = self.policy.to_raw_action(batch.action)
        predicted = of_action(self.policy.quantiles(batch.obs), action)
        errors = target[:, None, :] - predicted[:, :, None]  # [batch, predicted, target]
        asymmetry = (self.levels[:, None] - (errors < 0).float()).abs()
        huber = huber_loss(errors, torch.zeros_like(errors), reduction="none")
        losses = (asymmetry * huber).mean(2).sum(1)
        loss = (losses * batch.weight).mean()
        return {"loss": loss, "value_loss": loss, "td_error": losses}


def of_action(quantiles, action):
    """[batch, quantiles], of one action in each row."""
    return quantiles.gather(1, action[:, None, None].expand(-1, 1, quantiles.shape[2]))[:, 0]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        keelrl.train(QuantileDQN, "CartPole-v1", steps=40_000, out=folder)
        print(f"Mean return: {keelrl.evaluate(folder, episodes=16).mean_return:.1f}")
