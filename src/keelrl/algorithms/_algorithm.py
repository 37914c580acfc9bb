"""What all algorithms share: settings, a policy, and a state that can be saved."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from keelrl._checks import fraction, whole_number
from keelrl._seeds import derive_seed
from keelrl._settings import Settings, setting
from keelrl.errors import DivergedError
from keelrl.nn import Policy
from keelrl.nn._encoders import Network
from keelrl.nn._optimizers import Optimizer
from keelrl.nn._perceptron import ACTIVATIONS, compiled_perceptrons
from keelrl.nn._torch import keep_heap, load_weights, resolve_device, weights_of


@dataclass(frozen=True, kw_only=True)
class AlgorithmConfig(Settings):
    rollout_steps: int = setting(128, "steps in each environment between updates", at_least=1)
    learning_rate: float = setting(3e-4, "the optimizer's step size", above=0, at_most=1e30)
    anneal: bool = setting(False, "lower the learning rate linearly to zero over the run")
    max_grad_norm: float = setting(0.5, "clip the gradient to this norm; 0 never clips", at_least=0)
    gamma: float = setting(0.99, "the discount", at_least=0, at_most=1)
    normalize_obs: bool = setting(True, "standardize observations other than images and choices")
    hidden: tuple[int, ...] = setting(
        (64, 64), "the widths of each network's hidden layers", at_least=1, at_most=2**15
    )
    activation: str = setting("tanh", "the hidden layers' activation", choices=ACTIVATIONS)


ConfigT = TypeVar("ConfigT", bound=AlgorithmConfig)
PolicyT = TypeVar("PolicyT", bound=Policy)


class Algorithm(ABC, Generic[ConfigT, PolicyT]):
    """A subclass builds its policy, and then any further networks and its optimizers."""

    _config_type: type[ConfigT]

    def __init__(
        self,
        obs_spec: Any,
        action_spec: Any,
        config: ConfigT | None = None,
        *,
        network: Network | None = None,
        device: str | torch.device = "cpu",
        seed: int = 0,
    ) -> None:
        self.config = config = self._config_type() if config is None else config
        if not isinstance(config, self._config_type):
            raise TypeError(f"config must be a {self._config_type.__name__}, not {config!r}.")
        keep_heap()
        self._seed = whole_number("seed", seed, at_least=0)
        self._rng = np.random.default_rng(derive_seed(self._seed, "updates"))
        self.policy: PolicyT = self._make_policy(
            obs_spec=obs_spec,
            action_spec=action_spec,
            hidden=config.hidden,
            activation=config.activation,
            network=network,
            normalize_obs=config.normalize_obs,
            seed=derive_seed(self._seed, "weights"),
        ).to(resolve_device(device))
        self._networks: dict[str, nn.Module] = {"policy": self.policy}
        self._trained_encoders = [self.policy.encoder]
        self._optimizers: list[Optimizer] = self._set_up()

    @property
    def updates(self) -> int:
        """Gradient steps taken. An actor's that goes with a critic's is not counted again."""
        return self._optimizers[0].steps

    def state_dict(self) -> dict[str, Any]:
        """The weights, the optimizers and the generator, as arrays and primitives."""
        return {
            "networks": {name: weights_of(network) for name, network in self._networks.items()},
            "optimizers": [optimizer.state_dict() for optimizer in self._optimizers],
            "rng": self._rng.bit_generator.state,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, network in self._networks.items():
            load_weights(network, state["networks"].get(name, {}))
        for optimizer, saved in zip(self._optimizers, state["optimizers"], strict=True):
            optimizer.load_state_dict(saved)
        self._rng.bit_generator.state = state["rng"]

    @abstractmethod
    def _make_policy(self, **arguments: Any) -> PolicyT: ...

    @abstractmethod
    def _set_up(self) -> list[Optimizer]:
        """Add to `_networks`, and return the optimizers: first, one that steps in every update."""

    def _anneal(self, progress: float) -> None:
        remaining = 1 - fraction("progress", progress) if self.config.anneal else 1
        for optimizer in self._optimizers:
            optimizer.learning_rate = self.config.learning_rate * remaining

    @contextmanager
    def _learning(self) -> Iterator[None]:
        # Only a user's own network can tell the two modes apart.
        encoders = self._trained_encoders if self.policy._has_own_network else []
        try:
            for encoder in encoders:
                encoder.train()
            with torch.enable_grad(), compiled_perceptrons():
                yield
        finally:
            for encoder in encoders:
                encoder.eval()

    def _report(self, scalars: dict[str, Tensor]) -> dict[str, float]:
        """Bring metrics to the host in one transfer, and stop if any is not finite."""
        values = torch.stack([scalar.detach() for scalar in scalars.values()]).tolist()
        metrics = dict(zip(scalars, values, strict=True))
        for name, value in metrics.items():
            if not math.isfinite(value):
                raise DivergedError(
                    f"Training diverged: {name} is {value} after update {self.updates}. "
                    "Lower learning_rate, or normalize the observations and rewards."
                )
        return {**metrics, "learning_rate": self._optimizers[0].learning_rate}
