"""The policy of SAC and TD3, whose raw actions are squashed into [-1, 1]."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from keelrl._capture import noise_like
from keelrl.nn._actions import BoxScale
from keelrl.nn._distributions import squashed, squashed_sample
from keelrl.nn._encoders import Network
from keelrl.nn._global_state import seeded
from keelrl.nn._gsde import MLPWithFeatures, StateDependentHead
from keelrl.nn._mlp import MLP
from keelrl.nn._policy import Policy
from keelrl.specs import Box
from keelrl.tree import Tree

_LOG_STD_RANGE = -20.0, 2.0


class SquashedActor(Policy):
    """Acts with the tanh of an MLP's output. Raw actions of -1 and 1 are the Box's bounds.

    Args:
        obs_spec: A spec or a Gymnasium space.
        action_spec: A float Box with finite bounds.
        hidden: The widths of the MLP's hidden layers. May be empty.
        activation: "tanh", "relu" or "elu".
        network: Your own encoder, as for `ActorCritic`.
        normalize_obs: Keep running statistics of each Box that is not an image.
        seed: For the initial weights. By default they come from torch's own generator.
        noise: With None, the MLP also gives a standard deviation, and the policy explores by
            sampling before the tanh, as in SAC. With a number, it explores by adding Gaussian noise
            of that size after the tanh, as in TD3.
        norm: Normalization inside the MLP: "layer" or "batch_renorm". See `MLP`.
        recurrent: "gru" or "lstm", for a memory. Act with `step`.
        recurrent_size: The width of that memory.
    """

    _offers_gsde = True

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
        noise: float | None = None,
        norm: str | None = None,
        recurrent: str | None = None,
        recurrent_size: int | None = None,
    ) -> None:
        traits: Any = {"recurrent": recurrent, "recurrent_size": recurrent_size}
        super().__init__(obs_spec, action_spec, hidden, activation, normalize_obs, **traits)
        spec = self.action_spec
        head = BoxScale(spec) if isinstance(spec, Box) and spec.dtype.kind == "f" else None
        if head is None or not head.is_bounded:
            raise TypeError(
                "sac, td3, tqc, crossq, td3bc and cql need a float Box of actions with finite "
                f"bounds, as does any SquashedActor, but the action space is {spec}. Bound it, or "
                "use dqn for Discrete and ppo for any other kind. On a dataset, use iql or bc."
            )
        if (gsde := self._traits.gsde) and noise is not None:
            raise ValueError(
                "gsde needs a policy that learns its noise, but this one is deterministic, as in "
                "td3 and td3bc. Use sac, tqc or crossq, or leave gsde out."
            )
        self._options["noise"] = self.noise = noise
        if norm is not None:  # so that other policies' files stay as they were
            self._options["norm"] = norm
        self.head = head
        with seeded(seed):
            inputs, _ = self.build_encoder(network)
            outputs = head.width * (2 if noise is None and not gsde else 1)
            self.actor = (MLPWithFeatures if gsde else MLP)(
                inputs, hidden, outputs, activation=activation, gain=0.01, norm=norm
            )
        if gsde:
            assert isinstance(spec, Box)
            self.head = StateDependentHead(spec, 0.0, [inputs, *hidden][-1], learns_features=True)
        self.eval()

    def best_raw_action(self, obs: Tree) -> Tensor:
        """The raw action without noise, `[batch, action size]`."""
        outputs: Tensor = self.actor(self.features_of(obs)[0])
        return outputs[..., : self.head.width].tanh()

    def rsample(self, obs: Tree, rng: np.random.Generator) -> tuple[Tensor, Tensor]:
        """A raw action from the learned distribution, and its log-probability, `[batch]`.

        Gradients flow through both, by the reparameterization trick.

        Raises:
            ValueError: The policy was made with `noise`, so it has no such distribution.
        """
        if self.noise is not None:
            raise ValueError("A policy with noise= is deterministic. Use best_raw_action.")
        outputs = self.actor(self.features_of(obs)[0])
        if isinstance(self.head, StateDependentHead):
            normal = self.head.distribution(outputs)
            return squashed(normal, normal.sample(rng))
        mean, log_std = outputs.chunk(2, -1)
        return squashed_sample(mean, log_std.clamp(*_LOG_STD_RANGE), rng)

    def forward(self, obs: Tree) -> Tensor:
        return self.head.to_env(self.best_raw_action(obs))

    def sample_actions(self, obs: Tree, rng: np.random.Generator) -> tuple[Tensor, Tensor]:
        if self.noise is None:
            raw_action, _ = self.rsample(obs, rng)
        else:
            raw_action = self.best_raw_action(obs)
            raw_action = torch.add(raw_action, noise_like(raw_action, rng), alpha=self.noise)
        return self.head.to_env(raw_action), raw_action
