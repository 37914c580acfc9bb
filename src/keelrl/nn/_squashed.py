"""The actors and critics of SAC and TD3, whose raw actions are squashed into [-1, 1]."""

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from keelrl._capture import noise_like
from keelrl.nn._actions import BoxScale
from keelrl.nn._distributions import squashed_sample
from keelrl.nn._encoders import Network, as_pair
from keelrl.nn._mlp import MLP
from keelrl.nn._policy import Policy
from keelrl.nn._torch import seeded
from keelrl.specs import Box
from keelrl.tree import Tree

_LOG_STD_RANGE = -20.0, 2.0


class SquashedActor(Policy):
    """Acts with the tanh of its output.

    With `noise` of None it also puts out a deviation, and samples before the tanh, as in SAC.
    Otherwise it samples by adding that much Gaussian noise after the tanh, as in TD3.
    """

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
        noise: float | None,
    ) -> None:
        super().__init__(obs_spec, action_spec, hidden, activation, normalize_obs)
        spec = self.action_spec
        head = BoxScale(spec) if isinstance(spec, Box) and spec.dtype.kind == "f" else None
        if head is None or not head.is_bounded:
            raise TypeError(
                f"sac and td3 need a float Box of actions with finite bounds, but the action space "
                f"is {spec}. Bound it, or use dqn for Discrete and ppo for any other kind."
            )
        self._options["noise"] = self.noise = noise
        self.head = head
        with seeded(seed):
            inputs, self.critic_inputs = self._build_encoder(network)
            outputs = head.width * (2 if noise is None else 1)
            self.actor = MLP(inputs, hidden, activation, outputs, gain=0.01)
        self.eval()

    def best_raw_action(self, obs: Tree) -> Tensor:
        outputs: Tensor = self.actor(self._features(obs)[0])
        return outputs[:, : self.head.width].tanh()

    def draw(self, obs: Tree, rng: np.random.Generator) -> tuple[Tensor, Tensor]:
        """A raw action from the learned distribution, and its log-probability."""
        mean, log_std = self.actor(self._features(obs)[0]).chunk(2, -1)
        return squashed_sample(mean, log_std.clamp(*_LOG_STD_RANGE), rng)

    def forward(self, obs: Tree) -> Tensor:
        return self.head.to_env(self.best_raw_action(obs))

    def _sample(self, obs: Tree, rng: np.random.Generator) -> tuple[Tensor, Tensor]:
        if self.noise is None:
            raw_action, _ = self.draw(obs, rng)
        else:
            raw_action = self.best_raw_action(obs)
            raw_action = torch.add(raw_action, noise_like(raw_action, rng), alpha=self.noise)
        return self.head.to_env(raw_action), raw_action


class TwinCritics(nn.Module):
    """Two action-value MLPs.

    They share an encoder, which starts as a copy of the actor's, and use the actor's normalizers.
    """

    def __init__(self, actor: SquashedActor, seed: int) -> None:
        super().__init__()
        hidden, activation = actor._options["hidden"], actor._options["activation"]
        inputs = actor.critic_inputs + actor.head.width
        self._normalized = actor._normalized
        self.encoder = copy.deepcopy(actor.encoder)
        with seeded(seed):
            self.first = MLP(inputs, hidden, activation, 1, gain=0.1)
            self.second = MLP(inputs, hidden, activation, 1, gain=0.1)
        self.eval()

    def forward(self, obs: Tree, raw_action: Tensor) -> Tensor:
        """Both critics' values, `[2, batch]`."""
        inputs = torch.cat([self._features(obs), raw_action], 1)
        return torch.stack([self.first(inputs), self.second(inputs)]).squeeze(2)

    def for_actor(self, obs: Tree, raw_action: Tensor, *, both: bool) -> Tensor:
        """The first critic's values or the lower of both, with no gradient through the encoder."""
        with torch.no_grad():
            features = self._features(obs)
        inputs = torch.cat([features, raw_action], 1)
        value: Tensor = self.first(inputs)
        return (value.minimum(self.second(inputs)) if both else value).squeeze(1)

    def _features(self, obs: Tree) -> Tensor:
        return as_pair(self.encoder(self._normalized(obs)))[1]
