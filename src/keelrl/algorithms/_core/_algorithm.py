"""What all algorithms share: a config, a policy, and a state that is saved."""

import math
from collections.abc import Callable, Iterable
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from keelrl._capture import refuse
from keelrl._random import derive_seed
from keelrl._support import (
    fraction,
    is_ours,
    located,
    require_storable,
    settings_of,
    source_of,
    whole_number,
)
from keelrl.algorithms._core._config import AlgorithmConfig
from keelrl.algorithms._core._constants import names_read
from keelrl.algorithms._core._parts import all_normalizers, leader_of, normalizers_in, weights_in
from keelrl.algorithms._core._policy_checks import check_policy, traits_to_ask
from keelrl.algorithms._core._updater import Updater
from keelrl.nn import (
    DEFAULT_LOG_STD,
    OPTIMIZERS,
    ActorCritic,
    Adam,
    Network,
    Policy,
    asking_for,
    keep_heap,
    resolve_device,
    seeded,
    usual_defaults,
    usual_modes,
)
from keelrl.specs import as_spec

PolicyT = TypeVar("PolicyT", bound=Policy)


class Algorithm:
    """What `OnPolicyAlgorithm`, `OffPolicyAlgorithm` and `OfflineAlgorithm` have in common.

    Subclass one of those three, name your settings in `Config`, and write `build` and `learn`.

    Attributes that are modules, tensors, arrays, optimizers, random generators, numbers or text
    are saved and restored, also inside lists and dicts, as is any object that has `state_dict` and
    `load_state_dict`. Any other attribute is named in a warning.

    Args:
        obs_spec: The observations' spec, or a Gymnasium space.
        action_spec: The actions' spec, or a Gymnasium space.
        config: An instance of `Config`. The default has each setting's default.
        network: Your own encoder of observations. See `keelrl.nn.ActorCritic`.
        device: Where the networks run.
        seed: Decides the initial weights and `rng`.

    Attributes:
        Config: The dataclass of settings. Each field is a keyword of `train`, a flag and a key of
            the config file.
        rng: A NumPy generator for the algorithm's own draws, as with `keelrl.nn.noise_like`.
    """

    Config: ClassVar[type[Any]] = AlgorithmConfig
    config: Any

    def __init__(
        self,
        obs_spec: Any,
        action_spec: Any,
        config: Any = None,
        *,
        network: Network | None = None,
        device: str | torch.device = "cpu",
        seed: int = 0,
    ) -> None:
        self._check_class()
        self.config = self.Config() if config is None else config
        if not isinstance(self.config, self.Config):
            raise TypeError(f"config must be a {self.Config.__name__}, not {config!r}.")
        keep_heap()
        seed = whole_number("seed", seed, at_least=0)
        self.obs_spec, self.action_spec = as_spec(obs_spec), as_spec(action_spec)
        self.device = resolve_device(device)
        self.rng = np.random.default_rng(derive_seed(seed, "updates"))
        with seeded(derive_seed(seed, "critics"), self.device), asking_for(traits_to_ask(self)):
            self._updater = Updater(self, seed, network)
            with self._updater.schedules.in_config():  # since it may keep what it reads
                self.build()
            self._finish_building()

    def build(self) -> None:
        """Make the networks and optimizers, and keep them as attributes.

        `config`, `obs_spec`, `action_spec`, `device` and `policy` exist by now, and you may put
        another policy in `policy`. torch's generator is seeded, so initial weights follow from the
        run's seed. Modules are moved to `device` afterwards.
        """

    def learn(self, batch: Any, /) -> dict[str, Any]:
        """Learn from one batch or rollout of tensors, and return a dict of scalars to log."""
        raise NotImplementedError

    @cached_property
    def policy(self) -> Any:
        """What acts, and is evaluated, saved and exported. Set it before making its optimizer."""
        return self.default_policy()

    def default_policy(self) -> Policy:
        """Make the policy that `policy` is, unless `build` sets another."""
        raise NotImplementedError

    @property
    def updates(self) -> int:
        """The calls of `learn` that have ended, or of `learn_minibatch` if the class has one."""
        refuse("it reads self.updates, which changes. Use self.every(n), or count in a tensor")
        return self._updater.count

    def every(self, period: int) -> bool:
        """Whether this update's number, counting from 1, is a multiple of `period`.

        Write `if self.every(n):` for what only some updates do. Unlike a test of `updates`, it can
        be captured. In a `learn` that calls `fit`, it counts rollouts.
        """
        return self._updater.is_due(period)

    def make_policy(self, kind: type[PolicyT], **options: Any) -> PolicyT:
        """A policy of this class, with the run's specs, `network`, seed and network settings.

        Args:
            kind: `ActorCritic`, `QPolicy`, `SquashedActor`, or a subclass that takes their
                arguments.
            options: Further arguments of its constructor.
        """
        config, updater = self.config, self._updater
        settings = {
            "hidden": config.hidden,
            "activation": config.activation,
            "network": updater.network,
            "normalize_obs": config.normalize_obs,
            "seed": derive_seed(updater.seed, "weights"),
        }
        if issubclass(kind, ActorCritic):  # only if set, so that a subclass need not take them
            defaults = {"critic_hidden": None, "log_std": DEFAULT_LOG_STD}
            chosen = {name: getattr(config, name, default) for name, default in defaults.items()}
            settings |= {name: value for name, value in chosen.items() if value != defaults[name]}
        return kind(self.obs_spec, self.action_spec, **(settings | options)).to(self.device)

    def make_optimizer(self, parameters: Iterable[Tensor]) -> Adam:
        """An optimizer with the config's `learning_rate` and `max_grad_norm`.

        It is Adam, unless an on-policy config's `optimizer` names another.
        """
        kind: Any = OPTIMIZERS.get(getattr(self.config, "optimizer", ""), Adam)
        optimizer: Adam = kind(parameters, self.config.learning_rate, self.config.max_grad_norm)
        return optimizer

    def gradient_step(
        self,
        optimizer: Adam | torch.optim.Optimizer,
        loss: Callable[[Any], dict[str, Tensor]],
        batch: Any,
    ) -> dict[str, Tensor]:
        """Minimize `loss(batch)["loss"]` by one step.

        One of torch's optimizers has its gradient clipped to the config's `max_grad_norm`.

        Returns:
            The other entries of `loss(batch)`, and the gradient's norm as `grad_norm`.

        Raises:
            TypeError: `loss` did not return a dict whose "loss" is one number with a gradient.
        """
        if not callable(loss):
            problem = f"An attribute of {loss!r} hides a loss method of that name. Rename it."
            raise TypeError(located(type(self), problem))
        terms = loss(batch)
        total = terms.get("loss") if isinstance(terms, dict) else None
        if not isinstance(total, Tensor) or total.numel() != 1 or not total.requires_grad:
            raise TypeError(located(loss, _what_a_loss_returns(loss, terms, total)))
        others = {name: term for name, term in terms.items() if name != "loss"}
        if isinstance(optimizer, torch.optim.Optimizer):
            return others | {"grad_norm": _torch_step(optimizer, total, self.config.max_grad_norm)}
        return others | {"grad_norm": optimizer.minimize(total)}

    def exploration_rate(self, progress: float) -> float | None:
        """The `epsilon` of a `QPolicy` at this share of the run, or None to leave it as it is."""
        return None

    def set_exploration(self, progress: float) -> None:
        """Make `policy` explore as it should at this share of the run. It precedes each rollout."""
        rate = self.exploration_rate(fraction("progress", progress))
        if rate is not None:
            self.policy.epsilon = rate

    def state_dict(self) -> dict[str, Any]:
        """All that is saved of the algorithm, as dicts and lists of arrays and plain values."""
        return self._updater.state.save()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go on from a `state_dict`.

        Raises:
            CheckpointError: The state is of other networks or optimizers.
        """
        with usual_modes(), usual_defaults():
            self._updater.state.load(state)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "policy" and isinstance(earlier := vars(self).get(name), nn.Module):
            self._updater.replaced_weights = list(earlier.parameters())
        super().__setattr__(name, value)
        if "_updater" in vars(self) and not isinstance(value, (int, float, Tensor)):
            self._updater.forget_parts()

    if not TYPE_CHECKING:  # a type checker would take this to allow any name

        def __getattribute__(self, name: str) -> Any:
            if (names := names_read.get()) is not None:
                names.add(name)
            return super().__getattribute__(name)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.obs_spec}, {self.action_spec}, {self.config})"

    def _is_before(self, steps: int) -> bool:
        """Whether the next update belongs to the run's first `steps`, as the run counts them."""
        return self._updater.count < steps

    def _after_step(self, results: Any) -> dict[str, Tensor]:
        """A base class's own part of each gradient step, and any more results."""
        return {}

    @classmethod
    def _check_class(cls) -> None:
        family: Any = next(
            base for base in cls.__mro__ if base.__module__.startswith(str(__package__))
        )
        if family.Config is AlgorithmConfig:
            problem = "must subclass OnPolicyAlgorithm, OffPolicyAlgorithm or OfflineAlgorithm"
        elif not (isinstance(cls.Config, type) and issubclass(cls.Config, family.Config)):
            problem = f"needs a Config that subclasses {family.Config.__name__}, not {cls.Config!r}"
        elif cls.learn is family.learn:
            problem = "has no learn method. Write: def learn(self, batch)"
        else:
            return require_storable(cls.Config)
        raise TypeError(located(cls, f"{cls.__name__} {problem}."))

    def _finish_building(self) -> None:
        policy, updater = self.policy, self._updater
        check_policy(self)
        for module in updater.parts.modules.values():
            module.to(self.device)
        for normalizer in all_normalizers(updater.parts.modules.values()):
            normalizer.clip_outliers &= self.config.replace_outliers
        for path, normalizers in normalizers_in(updater.parts):
            # A `deepcopy` would keep the statistics of no observations for good.
            leader = leader_of(path, policy)
            if normalizers is not leader and _if_unused(normalizers) == _if_unused(leader) != {}:
                normalizers.follow(leader)
        policy.eval()
        if not is_ours(type(self)):
            policy._made_by = {
                "algorithm": source_of(type(self)),
                "algorithm_name": type(self).__name__,
                "settings": {name: getattr(self.config, name) for name in settings_of(self.Config)},
                "seed": updater.seed,
                "own_network": updater.network is not None,
            }
        updater.join_learners()
        updater.note_built()


def _if_unused(normalizers: Any) -> dict[str, Any]:
    return {key: each.mean.shape for key, each in normalizers.items() if each.count == 0}


def _torch_step(optimizer: torch.optim.Optimizer, loss: Tensor, max_grad_norm: float) -> Tensor:
    weights = [weight for weight in weights_in(optimizer) if weight.requires_grad]
    optimizer.zero_grad()
    loss.backward(inputs=weights)  # type: ignore[no-untyped-call]
    norm = nn.utils.clip_grad_norm_(weights, max_grad_norm or math.inf)
    optimizer.step()
    return norm


def _what_a_loss_returns(loss: Any, terms: Any, total: Any) -> str:
    if not isinstance(terms, dict):
        found = f"a {type(terms).__name__}"
    elif not isinstance(total, Tensor):
        found = f"a dict with {total!r} under that key"
    elif total.numel() != 1:
        found = f"a loss of shape {tuple(total.shape)}. Take its mean"
    else:
        found = "a loss without a gradient. Compute it outside torch.no_grad()"
    name = getattr(loss, "__qualname__", "The loss")
    return f'{name} must return a dict whose "loss" is one number in a tensor, but gave {found}.'
