"""What every policy shares: raw observations in, environment-ready actions out."""

import os
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from keelrl import tree
from keelrl._arrays import to_numpy
from keelrl._support import is_ours, unknown_name, whole_number
from keelrl.nn._arrays import action_array, checked_obs, cleared_state, tensor_dtype
from keelrl.nn._cells import CELLS
from keelrl.nn._central import CriticView, set_apart, split_spec, without
from keelrl.nn._encoders import Network, make_encoder, named_network
from keelrl.nn._fit import missing_mask
from keelrl.nn._global_state import follow_default_dtype
from keelrl.nn._gsde import holding, noise_shape
from keelrl.nn._masks import made_legal, obeying_mask
from keelrl.nn._memory import Recurrent, features_by, raw_obs
from keelrl.nn._mlp import ACTIVATIONS
from keelrl.nn._normalizer import ObsNormalizers, normalizers_for
from keelrl.nn._policy_file import (
    Construction,
    Preprocessing,
    noting_construction,
    policy_state,
    write_policy_file,
)
from keelrl.nn._recurrence import refuse_recurrence
from keelrl.nn._torch import require_numpy_bridge, to_tensor
from keelrl.nn._traits import NO_TRAITS, asked_traits
from keelrl.nn._yielding import NamesYield
from keelrl.records import Array, Context
from keelrl.specs import (
    MASK,
    as_spec,
    leaf_specs,
    mask_frames,
)
from keelrl.tree import Tree

_PROBE_BATCH = 3


class Policy(NamesYield, ABC):
    """Maps batched observations to actions, with its normalization and action scaling inside.

    A subclass writes `forward`, and `sample_actions` if it explores. It may call `build_encoder`
    in its constructor and `features_of` afterwards, to take any kind of observation.

    Args:
        obs_spec: A spec or a Gymnasium space.
        action_spec: A spec or a Gymnasium space.
        hidden: The widths of the hidden layers.
        activation: "tanh", "relu" or "elu".
        normalize_obs: Keep running statistics of each Box that is not an image.
        masked: Take only the actions that `obs["action_mask"]` allows.
        recurrent: "gru" or "lstm", for a memory. Act with `step`.
        recurrent_size: The width of that memory. In an algorithm, all three default to its
            config's.

    Attributes:
        feature_sizes: The number of features that `features_of` gives the actor, and the critic.
        obs_normalizers: Call it on tensors of raw observations to get normalized ones.
        encoder: The network from normalized observations to features. `build_encoder` sets it.
        head: In the built-in policies, `head.to_env(raw_action)` gives the environment's action.
    """

    _anchor: Tensor
    _has_own_network = False
    _network_source: str | None = None
    _construction: Construction
    _preprocessing = Preprocessing()
    _made_by: dict[str, Any] | None = None  # the algorithm, if that is a user's
    _traits = NO_TRAITS
    _has_critic = False  # which then has a memory of its own, and may be central
    _offers_gsde = False
    _masked_methods: tuple[str, ...] = ()  # which obey the mask, as a subclass's own do
    _critic_view: CriticView | None
    # What keelrl sets. Any other attribute is a subclass's state.
    _own_attributes = (
        *("obs_spec", "action_spec", "_options", "_leaf_specs", "_leaf_dtypes", "feature_sizes"),
        *("_has_own_network", "_network_source", "_construction", "_made_by", "_preprocessing"),
        *("_traits", "_critic_view", "_mask_frames", "_action_specs"),
    )

    def __init_subclass__(cls, **arguments: Any) -> None:
        super().__init_subclass__(**arguments)
        if "__init__" in vars(cls):
            cls.__init__ = noting_construction(cls.__init__)  # type: ignore[method-assign]
        for name in cls._masked_methods:  # which may also come from a mixin
            if (masked := obeying_mask(method := getattr(cls, name))) is not method:
                setattr(cls, name, masked)

    def __init__(
        self,
        obs_spec: Any,
        action_spec: Any,
        hidden: Sequence[int],
        activation: str,
        normalize_obs: bool,
        *,
        masked: bool | None = None,
        recurrent: str | None = None,
        recurrent_size: int | None = None,
    ) -> None:
        super().__init__()
        require_numpy_bridge()
        if activation not in ACTIVATIONS:
            raise ValueError(unknown_name("activation", str(activation), ACTIVATIONS))
        # All that a file needs, beside the specs and weights, to build this policy again.
        self._options: dict[str, Any] = {
            "hidden": [whole_number("Each entry of hidden", width, at_least=1) for width in hidden],
            "activation": activation,
            "normalize_obs": normalize_obs,
        }
        self.obs_spec, for_critic = split_spec(as_spec(obs_spec), asked_traits.get().critic_keys)
        self.action_spec = as_spec(action_spec)
        self._leaf_specs = leaf_specs(self.obs_spec)
        if not tree.leaves(self._leaf_specs):
            raise ValueError(f"The observation space {self.obs_spec} is empty. Give it a part.")
        self._leaf_dtypes = tree.map_leaves(tensor_dtype, self._leaf_specs)
        self._action_specs = leaf_specs(self.action_spec)
        self._take_traits(
            masked=masked,
            recurrent=recurrent,
            recurrent_size=recurrent_size,
            critic_obs_spec=for_critic,
        )
        self.obs_normalizers = (
            normalizers_for(self._leaf_specs) if normalize_obs else ObsNormalizers()
        )
        self.register_buffer("_anchor", torch.zeros(0), persistent=False)

    @property
    def device(self) -> torch.device:
        """Where the policy's weights are."""
        return self._anchor.device

    def act(
        self, obs: Tree, deterministic: bool = True, *, rng: np.random.Generator | None = None
    ) -> Any:
        """Actions for a batch of raw observations, as the environment takes them.

        Nothing in the policy changes.

        Args:
            obs: Arrays of shape `[batch, ...]`, nested as the observation spec is.
            deterministic: Take the most likely action. Otherwise explore as in training.
            rng: What exploring draws from. The default is a fresh generator.

        Raises:
            ValueError: `obs` has no batch axis, does not fit the spec, or is not finite.
            TypeError: The policy is recurrent, so it acts with `step`.
        """
        self._refuse_if_recurrent()
        obs = self._checked(obs)
        if not deterministic:
            return self._explore_legally(obs, np.random.default_rng(rng))[0]
        with torch.inference_mode():
            return self._to_host(self._decide(self.to_tensors(obs), None, None)[0])

    def initial_state(self, num_envs: int) -> Array:
        """The state to give `step` at first: zeros of `[num_envs, state size]`.

        That size is 0 unless the policy is recurrent.
        """
        shape = whole_number("num_envs", num_envs, at_least=0), self._state_size
        return np.zeros(shape, np.float32)

    def step(
        self,
        obs: Tree,
        state: Any,
        starts: Any = None,
        deterministic: bool = True,
        *,
        rng: np.random.Generator | None = None,
    ) -> tuple[Any, Array]:
        """Act as `act` does, and carry a memory along. Any policy can be played this way.

        Args:
            obs: Arrays of shape `[batch, ...]`, nested as the observation spec is.
            state: What `initial_state` or the last `step` returned. It is not changed.
            starts: `[batch]`, true where `obs` begins an episode. Those rows' state is cleared.
            deterministic: Take the most likely action. Otherwise explore as in training.
            rng: What exploring draws from. The default is a fresh generator.

        Returns:
            The actions, and the state for the next call.

        Raises:
            ValueError: As for `act`, or `state` or `starts` does not fit the batch.
        """
        obs = self._checked(obs)
        state = cleared_state(
            to_numpy(state), to_numpy(starts), (len(tree.leaves(obs)[0]), self._state_size)
        )
        if not self._state_size:
            return self.act(obs, deterministic, rng=rng), state
        rng = None if deterministic else np.random.default_rng(rng)
        with torch.inference_mode():
            action, _, after = self._decide(
                self.to_tensors(obs), to_tensor(state, self.device), rng
            )
            return self._to_host(action), after.cpu().numpy()

    def legal_actions(self, obs: Tree) -> Tensor | None:
        """The mask in tensors of raw observations, as booleans `[batch, width]`.

        It is None unless the policy is `masked`.
        """
        return self._legal(obs)

    def explore(self, obs: Tree, rng: np.random.Generator) -> tuple[Any, Array]:
        """Sample actions for observations that are known to fit the spec.

        Returns them as the environment takes them, and as the distribution drew them.
        """
        self._refuse_if_recurrent()
        with torch.inference_mode():
            return self._to_arrays(*self.sample_actions(self._to_act_on(obs), rng))

    def to_tensors(self, obs: Tree) -> Tree:
        """Arrays as tensors on this policy's device, not yet normalized. Memory may be shared.

        Images of uint8 stay so, other Boxes become float32, and discrete values become int64.
        """
        device, obs = self.device, set_apart(obs, self._traits.critic_keys)
        if isinstance(obs, Context):
            return tree.map_leaves(lambda x: to_tensor(x, device), obs._with_obs(self.to_tensors))

        def convert(dtype: type, leaf: Array | Tensor) -> Tensor:
            if isinstance(leaf, Tensor):
                return leaf.to(device, getattr(torch, dtype.__name__))
            array: Array = np.asarray(leaf, dtype, order="C")
            return torch.from_numpy(array if array.flags.writeable else array.copy()).to(device)

        return tree.map_leaves(convert, self._leaf_dtypes, obs)

    def update_normalizers(self, obs: Tree) -> None:
        """Add raw observations, with any leading axes, to the running statistics."""
        obs = set_apart(obs, self._traits.critic_keys)
        if isinstance(obs, Context) and self._critic_view is not None:
            self._critic_view.normalizers._take_in(obs.critic_obs)
        self.obs_normalizers._take_in(raw_obs(obs))

    @abstractmethod
    def forward(self, obs: Tree) -> Tree:
        """The deterministic action for tensors of raw observations."""

    def sample_actions(self, obs: Tree, rng: np.random.Generator) -> tuple[Tree, Tensor]:
        """Explore, from tensors of raw observations. By default this is `forward`, twice.

        Returns:
            The actions as the environment takes them, and as the distribution drew them.
        """
        if earlier_name := getattr(self, "_sample", None):  # which subclasses once had to write
            return earlier_name(obs, rng)  # type: ignore[no-any-return]
        action = self(obs)
        return action, action

    def to_raw_action(self, action: Tree) -> Tensor:
        """An environment's actions, such as a batch's, as the policy would have drawn them.

        A Box's bounds become -1 and 1, and discrete actions count from 0. The parts of a Dict or
        Tuple lie side by side in one row of floats.
        """
        raw_action: Tensor = head_of(self).from_env(action)
        return raw_action

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the policy, with its normalizers, to one file that `keelrl.load_policy` opens.

        Args:
            path: The file, whose name usually ends in `.safetensors`. It is replaced in one step.
        """
        write_policy_file(Path(path).expanduser(), self._file_state())

    def _file_state(self) -> dict[str, Any]:
        return policy_state(self)

    def extra_repr(self) -> str:
        return f"obs_spec={self.obs_spec}, action_spec={self.action_spec}"

    def build_encoder(self, network: Network | None = None) -> tuple[int, int]:
        """Set `encoder` to `network`, or to the default for this kind of observation.

        In a recurrent policy, `encoder` is that network followed by the memory.

        Returns:
            The number of features for the actor, and for the critic.

        Raises:
            ValueError: The network's output is not `[batch, features]` or a pair of those, or it
                has a recurrent layer that mixes the rows of a batch.
        """
        self._has_own_network = network is not None
        if isinstance(network, str) and (":" in network or network.endswith(".py")):
            self._network_source, network = named_network(network)
        self.encoder = make_encoder(network, self.obs_spec).cpu().eval()
        follow_default_dtype(self.encoder)
        obs = self.to_tensors(self.obs_spec.sample(_PROBE_BATCH, rng=np.random.default_rng(0)))
        with torch.no_grad():
            refuse_recurrence(self.encoder, self.obs_normalizers(obs))
            pair = self.features_of(obs)
        shapes = [tuple(x.shape) if isinstance(x, Tensor) else type(x).__name__ for x in pair]
        if len(pair) != 2 or any(len(shape) != 2 or shape[0] != _PROBE_BATCH for shape in shapes):
            raise ValueError(
                f"For a batch of {_PROBE_BATCH} observations the network returned {shapes[0]}. "
                "It must return features of shape [batch, n], or a pair of those."
            )
        sizes, traits = [pair[0].shape[1], pair[1].shape[1]], self._traits
        if traits.recurrent:
            inputs, size = sizes[: 1 + self._has_critic], traits.recurrent_size
            self.encoder = Recurrent(self.encoder, self._leaf_specs, inputs, traits.recurrent, size)
            sizes = [width + size for width in sizes]
        if traits.critic_obs_spec is not None and (self._has_critic or traits.critic_keys):
            normalize = self._options["normalize_obs"]
            self._critic_view = CriticView(traits.critic_obs_spec, normalize=normalize)
            sizes[1] += self._critic_view.width * self._has_critic
        self.feature_sizes = sizes[0], sizes[1]
        return self.feature_sizes

    def features_of(self, obs: Tree) -> tuple[Tensor, Tensor]:
        """Normalize and encode tensors of raw observations: for the actor, and for the critic.

        Observations may have several leading axes, such as `[time, env]`, and the features then
        have the same. The encoder gets them merged into one. They may also come in a `Context`.
        """
        if isinstance(obs, Context) and "features" in obs:  # which `_decide` has worked out
            return obs.features  # type: ignore[no-any-return]
        obs = set_apart(obs, self._traits.critic_keys)
        for_actor, for_critic = features_by(
            self.encoder, self.obs_normalizers(obs), self._leaf_specs
        )
        view = self._critic_view if self._has_critic else None
        if view is not None and isinstance(obs, Context) and "critic_obs" in obs:
            for_critic = torch.cat([for_critic, view(obs.critic_obs)], -1)
        return for_actor, for_critic

    @property
    def _state_size(self) -> int:
        encoder = self._modules.get("encoder")
        return encoder.state_size if isinstance(encoder, Recurrent) else 0

    @property
    def _gsde_shape(self) -> tuple[int, ...] | None:
        return noise_shape(self)

    def _with_gsde(self, matrices: Tensor | None) -> AbstractContextManager[None]:
        return nullcontext() if matrices is None else holding(matrices, self)

    def _checked(self, obs: Tree) -> Tree:
        own = tree.map_leaves(to_numpy, without(obs, self._traits.critic_keys))
        return checked_obs(own, self.obs_spec, self._leaf_specs)

    def _to_act_on(self, obs: Tree) -> Tree:
        """As tensors, without what only a critic sees."""
        return self.to_tensors(without(obs, self._traits.critic_keys))

    def _take_traits(self, **given: Any) -> None:
        self._mask_frames = mask_frames(self.obs_spec, self.action_spec)
        if given["masked"] and self._mask_frames is None:
            raise ValueError(missing_mask(self.obs_spec, self.action_spec))
        chosen = {name: value for name, value in given.items() if value is not None}
        if "masked" in chosen:
            chosen["fetches_mask"] = chosen["masked"]
        traits = replace(asked_traits.get(), **chosen)
        if traits.recurrent not in (None, *CELLS):
            raise ValueError(unknown_name("recurrent", str(traits.recurrent), CELLS))
        whole_number("recurrent_size", traits.recurrent_size, at_least=1)
        if traits.gsde and not self._offers_gsde:
            raise ValueError(
                f"gsde needs a Gaussian over continuous actions, which a {type(self).__name__} "
                "does not have. Use an ActorCritic or a SquashedActor, as ppo and sac do, or leave "
                "gsde out."
            )
        if traits.gsde_steps and not traits.gsde:
            raise ValueError("gsde_steps does nothing without gsde. Set gsde too, or set it to 0.")
        self._traits = replace(traits, masked=traits.masked and self._mask_frames is not None)
        self._critic_view = None

    def _decide(
        self, obs: Tree, state: Tensor | None, rng: np.random.Generator | None
    ) -> tuple[Tree, Any, Any]:
        """One step, all in tensors: the action, the raw one if it explores, and the next state."""
        seen = obs
        if state is not None:
            assert isinstance(self.encoder, Recurrent)
            features, state = self.encoder.step(self.obs_normalizers(obs), state)
            seen = Context(obs=obs, features=features)
        action, raw_action = (self(seen), None) if rng is None else self.sample_actions(seen, rng)
        return *self._made_legal(action, raw_action, obs), state

    def _legal(self, obs: Tree) -> Tensor | None:
        if not self._traits.masked:
            return None
        parts = tree.leaves(raw_obs(obs)[MASK])
        legal = torch.cat([part != 0 for part in parts], -1)
        return legal[..., -1, :] if self._mask_frames else legal

    def _made_legal(self, action: Tree, raw_action: Any, obs: Tree) -> tuple[Tree, Any]:
        """A user's own way of choosing may know nothing of masks."""
        legal = None if is_ours(type(self)) else self._legal(obs)
        if legal is None:
            return action, raw_action
        corrected = made_legal(action, legal, self.action_spec)
        if raw_action is not None and hasattr(self, "head"):
            change = self.to_raw_action(corrected) - self.to_raw_action(action)
            raw_action = raw_action + change if change.shape == raw_action.shape else raw_action
        return corrected, raw_action

    def _explore_legally(self, obs: Tree, rng: np.random.Generator) -> tuple[Any, Array]:
        drawn = self.explore(obs, rng)
        if not self._traits.masked or is_ours(type(self)):
            return drawn
        action, raw_action = tree.map_leaves(lambda x: to_tensor(x, self.device), tuple(drawn))
        return self._to_arrays(*self._made_legal(action, raw_action, self.to_tensors(obs)))

    def _refuse_if_recurrent(self) -> None:
        if self._traits.recurrent and self._state_size:
            raise TypeError(
                "This policy is recurrent, so it needs its state. Begin with state = "
                "policy.initial_state(num_envs), and then use: "
                "actions, state = policy.step(obs, state, starts)"
            )

    def _to_arrays(self, action: Tree, raw_action: Tensor) -> tuple[Tree, Array]:
        return self._to_host(action), raw_action.cpu().numpy()

    def _to_host(self, action: Tree) -> Tree:
        return tree.map_leaves(action_array, self._action_specs, action)


def has_own_explore(policy: Policy) -> bool:
    return getattr(policy.explore, "__func__", None) is not Policy.explore


def head_of(policy: Policy) -> Any:
    if not hasattr(policy, "head"):
        raise TypeError(
            f"{type(policy).__name__} has no head, which scales a policy's actions. Subclass "
            "ActorCritic, QPolicy or SquashedActor, and replace the layers that you need to."
        )
    return policy.head
