"""The default policy of on-policy and offline algorithms."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor

from keelrl.nn._actions import action_head
from keelrl.nn._distributions import Distribution
from keelrl.nn._encoders import Network
from keelrl.nn._global_state import seeded
from keelrl.nn._gsde import MLPWithFeatures, StateDependentHead, require_box
from keelrl.nn._mlp import MLP
from keelrl.nn._normalizer import Normalizer
from keelrl.nn._policy import Policy
from keelrl.tree import Tree

DEFAULT_LOG_STD = -0.7


class ActorCritic(Policy):
    """An encoder of observations, followed by one MLP for actions and one for values.

    Args:
        obs_spec: A spec or a Gymnasium space.
        action_spec: Discrete, MultiDiscrete, MultiBinary, a float Box, or a Dict or Tuple of those.
        hidden: The widths of each MLP's hidden layers. May be empty.
        critic_hidden: Those of the critic's MLP, if they differ.
        activation: "tanh", "relu" or "elu".
        network: Your own encoder, or a function that builds one from the observation spec. It
            gets normalized observations and returns `[batch, features]`, or a pair of those
            (the actor's and the critic's).
        normalize_obs: Keep running statistics of each Box that is not an image.
        log_std: For continuous actions, the initial log of the standard deviation, on a scale
            where the bounds are -1 and 1.
        seed: For the initial weights. By default they come from torch's own generator.
        masked: Take only the actions that `obs["action_mask"]` allows.
        recurrent: "gru" or "lstm", for a memory. Act with `step`.
        recurrent_size: The width of that memory.
    """

    _has_critic = _offers_gsde = True
    _masked_methods = ("distribution", "distribution_and_value")

    def __init__(
        self,
        obs_spec: Any,
        action_spec: Any,
        *,
        hidden: Sequence[int] = (64, 64),
        critic_hidden: Sequence[int] | None = None,
        activation: str = "tanh",
        network: Network | None = None,
        normalize_obs: bool = False,
        log_std: float = DEFAULT_LOG_STD,
        seed: int | None = None,
        masked: bool | None = None,
        recurrent: str | None = None,
        recurrent_size: int | None = None,
    ) -> None:
        traits: Any = {"masked": masked, "recurrent": recurrent, "recurrent_size": recurrent_size}
        super().__init__(obs_spec, action_spec, hidden, activation, normalize_obs, **traits)
        if critic_hidden is not None:
            self._options["critic_hidden"] = list(critic_hidden)
        self.head = action_head(self.action_spec, log_std)
        with seeded(seed):
            actor_inputs, critic_inputs = self.build_encoder(network)
            # A small last layer starts the policy off near uniform, whatever it observes.
            self.actor = (MLPWithFeatures if self._traits.gsde else MLP)(
                actor_inputs, hidden, self.head.width, activation=activation, gain=0.01
            )
            self.critic = MLP(
                critic_inputs,
                hidden if critic_hidden is None else critic_hidden,
                1,
                activation=activation,
            )
        if self._traits.gsde:
            box, features = require_box(self.action_spec), [actor_inputs, *hidden][-1]
            self.head = StateDependentHead(box, log_std, features, learns_features=False)
        # Of discounted returns: the critic's values are in the units that it sets.
        self.return_statistics = Normalizer()
        self.eval()

    def distribution(self, obs: Tree) -> Distribution:
        """The distribution of raw actions, for tensors of raw observations."""
        return self.head.distribution(self.actor(self.features_of(obs)[0]))

    def value(self, obs: Tree) -> Tensor:
        """The critic's estimates, `[batch]`."""
        return self._value_of(self.features_of(obs)[1])

    def distribution_and_value(self, obs: Tree) -> tuple[Distribution, Tensor]:
        """Both, for one pass through the encoder."""
        for_actor, for_critic = self.features_of(obs)
        return self.head.distribution(self.actor(for_actor)), self._value_of(for_critic)

    def forward(self, obs: Tree) -> Tree:
        return self.head.to_env(self.distribution(obs).mode())

    def sample_actions(self, obs: Tree, rng: np.random.Generator) -> tuple[Tree, Tensor]:
        raw_action = self.distribution(obs).sample(rng)
        return self.head.to_env(raw_action), raw_action

    def _value_of(self, features: Tensor) -> Tensor:
        if self._critic_view is not None and features.shape[-1] != self.feature_sizes[1]:
            raise TypeError(
                "A central critic needs the whole game's state, and one with critic_keys needs "
                "those entries, which only training has. Pass it batch.obs whole."
            )
        value: Tensor = self.critic(features).squeeze(-1)
        return value
