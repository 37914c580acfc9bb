"""The policy of DQN."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from keelrl._capture import noise_like
from keelrl.nn._actions import ChoiceHead
from keelrl.nn._dial import Dial
from keelrl.nn._encoders import Network
from keelrl.nn._mlp import MLP
from keelrl.nn._policy import Policy
from keelrl.nn._torch import seeded
from keelrl.specs import Discrete
from keelrl.tree import Tree


class QPolicy(Policy):
    """Takes the action of highest value. When sampling, any action with probability `epsilon`."""

    def __init__(
        self,
        obs_spec: Any,
        action_spec: Any,
        *,
        hidden: Sequence[int],
        activation: str,
        network: Network | None,
        normalize_obs: bool,
        seed: int,
        dueling: bool,
        epsilon: float,
    ) -> None:
        super().__init__(obs_spec, action_spec, hidden, activation, normalize_obs)
        if not isinstance(self.action_spec, Discrete):
            raise TypeError(
                f"dqn needs Discrete actions, but the action space is {self.action_spec}. "
                "Use sac or td3 for a Box, and ppo for the other kinds."
            )
        self._options |= {"dueling": dueling, "epsilon": epsilon}
        self._epsilon = Dial(epsilon)
        self.head = ChoiceHead(self.action_spec)
        with seeded(seed):
            for_actions, for_state = self._build_encoder(network)
            self.action_values = MLP(for_actions, hidden, activation, self.head.width, gain=0.1)
            self.state_value = MLP(for_state, hidden, activation, 1, gain=0.1) if dueling else None
        self.eval()

    @property
    def epsilon(self) -> float:
        return self._epsilon.get()

    @epsilon.setter
    def epsilon(self, value: float) -> None:
        self._epsilon.set(value)

    def q_values(self, obs: Tree) -> Tensor:
        """`[batch, actions]`. Dueling gives `V + A - mean(A)`, equation 9 of arXiv:1511.06581."""
        for_actions, for_state = self._features(obs)
        values: Tensor = self.action_values(for_actions)
        if self.state_value is not None:
            values = values + (self.state_value(for_state) - values.mean(-1, keepdim=True))
        return values

    def forward(self, obs: Tree) -> Tensor:
        return self.head.to_env(self.q_values(obs).argmax(-1))

    def _sample(self, obs: Tree, rng: np.random.Generator) -> tuple[Tensor, Tensor]:
        best, count = self.q_values(obs).argmax(-1), self.head.width
        explores = noise_like(best, rng, "random") < self._epsilon.tensor
        at_random = (noise_like(best, rng, "random") * count).long().clamp(max=count - 1)
        choice = torch.where(explores, at_random, best)
        return self.head.to_env(choice), choice
