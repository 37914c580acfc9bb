"""The policy of DQN and PQN."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from keelrl._capture import noise_like
from keelrl.nn._actions import CategoricalHead
from keelrl.nn._dial import Dial
from keelrl.nn._encoders import Network
from keelrl.nn._global_state import seeded
from keelrl.nn._masks import ruled_out
from keelrl.nn._mlp import MLP
from keelrl.nn._policy import Policy
from keelrl.specs import Discrete
from keelrl.tree import Tree


class QPolicy(Policy):
    """Takes the action of highest value, or when exploring a random one with probability `epsilon`.

    Args:
        obs_spec: A spec or a Gymnasium space.
        action_spec: A Discrete spec or space.
        hidden: The widths of the MLP's hidden layers. May be empty.
        activation: "tanh", "relu" or "elu".
        network: Your own encoder, as for `ActorCritic`.
        normalize_obs: Keep running statistics of each Box that is not an image.
        seed: For the initial weights. By default they come from torch's own generator.
        dueling: Learn the state's value apart from each action's advantage.
        epsilon: The probability of a random action. The attribute can be set at any time.
        norm: Normalization inside the MLP: "layer" or "batch_renorm". See `MLP`.
        masked: Take only the actions that `obs["action_mask"]` allows.
        recurrent: "gru" or "lstm", for a memory. Act with `step`.
        recurrent_size: The width of that memory.
    """

    _masked_methods = ("q_values",)

    def __init__(
        self,
        obs_spec: Any,
        action_spec: Any,
        *,
        hidden: Sequence[int] = (256, 256),
        activation: str = "relu",
        network: Network | None = None,
        normalize_obs: bool = False,
        seed: int | None = None,
        dueling: bool = False,
        epsilon: float = 0.1,
        norm: str | None = None,
        masked: bool | None = None,
        recurrent: str | None = None,
        recurrent_size: int | None = None,
    ) -> None:
        traits: Any = {"masked": masked, "recurrent": recurrent, "recurrent_size": recurrent_size}
        super().__init__(obs_spec, action_spec, hidden, activation, normalize_obs, **traits)
        if not isinstance(self.action_spec, Discrete):
            raise TypeError(
                f"Q-learning, as in dqn and pqn, needs Discrete actions, but the action space is "
                f"{self.action_spec}. Use sac or td3 for a Box, and ppo for the other kinds."
            )
        self._options |= {"dueling": dueling, "epsilon": epsilon}
        if norm is not None:  # so that other policies' files stay as they were
            self._options["norm"] = norm
        self._epsilon = Dial(epsilon)
        self.head = CategoricalHead(self.action_spec)
        mlp = partial(MLP, activation=activation, gain=0.1, norm=norm)
        with seeded(seed):
            for_actions, for_state = self.build_encoder(network)
            self.action_values = mlp(for_actions, hidden, self.head.width)
            self.state_value = mlp(for_state, hidden, 1) if dueling else None
        self.eval()

    @property
    def epsilon(self) -> float:
        """The probability of a random action when exploring."""
        return self._epsilon.get()

    @epsilon.setter
    def epsilon(self, value: float) -> None:
        self._epsilon.set(value)

    def q_values(self, obs: Tree) -> Tensor:
        """`[batch, actions]`. Dueling gives `V + A - mean(A)`, equation 9 of arXiv:1511.06581.

        With a mask, an illegal action has the lowest float as its value, also in a subclass.
        """
        for_actions, for_state = self.features_of(obs)
        values: Tensor = self.action_values(for_actions)
        if self.state_value is not None:
            values = values + (self.state_value(for_state) - values.mean(-1, keepdim=True))
        return values

    def value(self, obs: Tree) -> Tensor:
        """The value of the best action, `[batch]`."""
        return self.q_values(obs).amax(-1)

    def forward(self, obs: Tree) -> Tensor:
        return self.head.to_env(self.q_values(obs).argmax(-1))

    def sample_actions(self, obs: Tree, rng: np.random.Generator) -> tuple[Tensor, Tensor]:
        best, count = self.q_values(obs).argmax(-1), self.head.width
        explores = noise_like(best, rng, "random") < self._epsilon.tensor
        if (legal := self._legal(obs)) is None:
            at_random = (noise_like(best, rng, "random") * count).long().clamp(max=count - 1)
        else:
            at_random = ruled_out(noise_like(legal.float(), rng, "random"), legal).argmax(-1)
        choice = torch.where(explores, at_random, best)
        return self.head.to_env(choice), choice
