"""What all algorithms share: settings, a policy, and a state that is saved."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from keelrl._capture import MODES, refuse
from keelrl._random import derive_seed
from keelrl._support import (
    Settings,
    capability,
    fraction,
    is_ours,
    located,
    require_storable,
    setting,
    settings_of,
    source_of,
    unknown_name,
    whole_number,
)
from keelrl.algorithms._core._constants import names_read
from keelrl.algorithms._core._parts import all_normalizers, leader_of, normalizers_in, weights_in
from keelrl.algorithms._core._updater import Updater
from keelrl.nn import (
    ACTIVATIONS,
    DEFAULT_LOG_STD,
    OPTIMIZERS,
    PRECISIONS,
    ActorCritic,
    Adam,
    Network,
    Policy,
    QPolicy,
    Traits,
    asked_traits,
    asking_for,
    has_own_explore,
    keep_heap,
    missing_mask,
    require_fit,
    resolve_device,
    seeded,
    usual_defaults,
    usual_modes,
)
from keelrl.specs import as_spec, leaf_specs, mask_frames

PolicyT = TypeVar("PolicyT", bound=Policy)


@dataclass(frozen=True, kw_only=True)
class AlgorithmConfig(Settings):
    rollout_steps: int = setting(128, "steps in each environment between updates", at_least=1)
    learning_rate: float = setting(3e-4, "the optimizer's step size", above=0, at_most=1e30)
    anneal: bool = setting(False, "lower each learning rate linearly to zero over the run")
    max_grad_norm: float = setting(0.5, "clip the gradient to this norm; 0 never clips", at_least=0)
    gamma: float = setting(0.99, "the discount factor", at_least=0, at_most=1)
    normalize_obs: bool = setting(True, "standardize observations that are not images or discrete")
    replace_outliers: bool = setting(
        True, "replace a rare observation or reward that is far beyond the others"
    )
    frame_stack: int = setting(
        1, "how many of the latest observations the policy sees", at_least=1, at_most=1024
    )
    hidden: tuple[int, ...] = setting(
        (64, 64), "the widths of each MLP's hidden layers", at_least=1, at_most=2**15
    )
    critic_hidden: tuple[int, ...] | None = setting(
        None, "those of the critics, if they differ", at_least=1, at_most=2**15
    )
    activation: str = setting("tanh", "the hidden layers' activation", choices=ACTIVATIONS)
    recurrent: str | None = setting(None, "give the policy a memory", choices=("gru", "lstm"))
    recurrent_size: int = setting(64, "the width of that memory", at_least=1, at_most=2**13)
    sequence_length: int = setting(
        16, "the steps that its gradients flow back through", at_least=1, at_most=2**12
    )
    masked: bool | None = setting(
        None, 'take only legal actions; by default, if there is an obs["action_mask"]'
    )
    critic_keys: tuple[str, ...] | None = setting(
        None, "entries of the observation for the critic alone; by default, Isaac Lab's critic"
    )
    precision: str = setting(
        "float32", "the arithmetic of updates; the others are faster on a GPU", choices=PRECISIONS
    )
    capture: str = setting(
        "auto", "replay updates as machine code; auto leaves your own code eager", choices=MODES
    )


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
        with seeded(derive_seed(seed, "critics"), self.device), asking_for(self._traits_to_ask()):
            self._updater = Updater(self, seed, network)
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

    def _traits_to_ask(self) -> Traits:
        masked, recurrent = (capability(self.config, name) for name in ("masked", "recurrent"))
        if masked and mask_frames(self.obs_spec, self.action_spec) is None:
            raise ValueError(missing_mask(self.obs_spec, self.action_spec))
        return replace(
            asked_traits.get(),
            critic_keys=self._critic_keys(),
            masked=masked is not False,
            fetches_mask=bool(masked),
            recurrent=recurrent or None,
            recurrent_size=self.config.recurrent_size if recurrent else Traits.recurrent_size,
        )

    def _critic_keys(self) -> tuple[str, ...]:
        keys, asked = tuple(capability(self.config, "critic_keys") or ()), asked_traits.get()
        if not keys or keys == asked.critic_keys:  # a saved policy's spec has them taken out
            return keys
        parts = leaf_specs(self.obs_spec)
        if not isinstance(parts, dict) or parts.keys() <= set(keys):
            raise ValueError(
                f"critic_keys needs a dict of observations with other entries for the actor, but "
                f"they are {self.obs_spec}. Leave critic_keys out."
            )
        if unknown := [key for key in keys if key not in parts]:
            raise ValueError(f"critic_keys: {unknown_name('entry', unknown[0], parts)}")
        return keys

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
        self._check_policy()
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

    def _check_policy(self) -> None:
        policy = self.policy
        if not isinstance(policy, Policy):
            raise TypeError(
                located(
                    self.build,
                    f"self.policy must be a keelrl.nn.Policy, but it is a {type(policy).__name__}. "
                    "Subclass Policy or ActorCritic, or pass your module as network=.",
                )
            )
        try:
            require_fit(policy, self.obs_spec, self.action_spec)
        except ValueError as error:
            raise ValueError(located(self.build, str(error))) from None
        parts = self._updater.parts
        held = {id(w) for optimizer in parts.optimizers.values() for w in weights_in(optimizer)}
        reachable = {id(w) for module in parts.modules.values() for w in module.parameters()}
        learns = any(id(weight) in held for weight in policy.parameters())
        if not learns and any(id(w) in held - reachable for w in self._updater.replaced_weights):
            problem = (
                "self.policy was replaced after its optimizer was made, so it would not learn."
            )
            raise ValueError(located(self.build, f"{problem} Set it before super().build()."))
        if self._updater.network is not None and not policy._has_own_network:
            problem = "A network was given, but the policy that build made does not use it."
            raise ValueError(located(self.build, f"{problem} Make it with self.make_policy."))
        if asked_traits.get().critic_obs_spec and policy._critic_view is None:
            problem = f"central_critic is set, but a {type(policy).__name__} has no critic."
            raise ValueError(f"{problem} Use an ActorCritic, or leave central_critic out.")
        if asked_traits.get().recurrent and (not policy._state_size or has_own_explore(policy)):
            problem = (
                f"recurrent is set, but a {type(policy).__name__} cannot have a memory. It needs "
                "the encoder from build_encoder, and sample_actions in place of its own explore."
            )
            raise ValueError(located(type(policy), problem))
        if not isinstance(policy, QPolicy) and self.exploration_rate(0.0) is not None:
            problem = "exploration_rate is for a QPolicy. For another, override set_exploration."
            raise TypeError(located(self.exploration_rate, problem))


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
