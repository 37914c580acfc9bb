"""The records that pass between environments, collectors and algorithms."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from importlib import import_module
from typing import TYPE_CHECKING, Any, NoReturn, TypeAlias

import numpy as np
from numpy.typing import NDArray

from keelrl.tree import Node, Tree, map_leaves

if TYPE_CHECKING:
    from torch import Tensor

__all__ = ["Batch", "Rollout", "Step"]

Array: TypeAlias = NDArray[Any]


@dataclass(slots=True, kw_only=True, eq=False)
class Step:
    """One step of every environment in a batch. The caller owns the arrays.

    Where an episode ended, `obs` already starts the next one and `final_obs` holds the
    observation it ended on. Elsewhere the two are equal. If the batch has a `device`, the arrays
    are tensors on it.
    """

    obs: Tree
    reward: NDArray[np.float32]
    terminated: NDArray[np.bool_]
    truncated: NDArray[np.bool_]
    final_obs: Tree
    info: dict[str, Array] = field(default_factory=dict)


@dataclass(slots=True, kw_only=True, eq=False)
class Rollout:
    """Consecutive transitions of a batch of environments. Every array is `[time, env, ...]`.

    `next_obs` is the observation that each action led to, never one from after a reset.
    `action` is what the environment was given. `raw_action` is what the policy's distribution
    drew, before it was clipped, scaled or shifted: take log-probabilities of that one.
    """

    obs: Tree
    action: Tree
    raw_action: Array
    reward: NDArray[np.float32]
    terminated: NDArray[np.bool_]
    truncated: NDArray[np.bool_]
    next_obs: Tree


@dataclass(slots=True, kw_only=True, eq=False)
class RolloutInContext(Rollout):
    """With the entries of a `Context` for `obs` and for `next_obs`: "state" or "critic_obs"."""

    context: dict[str, Tree]
    next_context: dict[str, Tree]


class Context(Node):
    """Observations, with what else a recurrent policy or a central critic needs to read them.

    An algorithm gets one in place of `obs` and `next_obs`, and passes it to the policy and the
    critics as it would the observations. They answer with one row for each row of `obs`, so a loss
    is the same with and without memory. It is a tree, which `keelrl.tree.map_leaves` can index,
    move or join. Its entries can be read as attributes, and it has only those that apply.

    Attributes:
        obs: The raw observations, `[rows, ...]`, or in a rollout `[time, env, ...]`.
        critic_obs: What a central or privileged critic sees beside each of them.
        state: On-policy, the recurrent state with which each row was met, `[rows, state size]`.
        step_id: On-policy, a number for each row, which is one more than that of the step before
            it in its episode. If it is `[time, sequences]`, the state is computed again along each
            sequence, so that gradients flow back through time.
        window: From replay, consecutive steps that hold the rows: "obs", `[sequences, time, ...]`,
            and "starts", `[sequences, time]`, which is true where an episode begins.
        positions: Where in its window each row lies, `[sequences, rows / sequences]`.
        burn_in: The steps before each window, in the same form. They only warm up the state.
    """

    def _with_obs(self, function: Callable[[Tree], Tree]) -> Context:
        """A copy with `function` applied to the policy's observations, wherever they lie."""
        windows = {
            name: self[name] | {"obs": function(self[name]["obs"])}
            for name in ("window", "burn_in")
            if name in self
        }
        return Context(self, obs=function(self.obs), **windows)

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(self._lacks(name))
        return self[name]

    def __missing__(self, key: object) -> NoReturn:
        raise KeyError(self._lacks(key))

    def _lacks(self, name: object) -> str:
        return (
            f"A Context has no {name!r}. With recurrent, central_critic or critic_keys, an "
            "algorithm gets its observations in a Context. Pass that whole to the policy, and read "
            "the raw observations as batch.obs.obs."
        )


@dataclass(slots=True, kw_only=True, eq=False)
class Batch:
    """Transitions drawn from replay. The target is always `reward + discount * value(next_obs)`.

    Attributes:
        reward: The discounted sum over the window of up to n steps.
        discount: Gamma to the power of `steps`, or 0 after a termination.
        next_obs: The observation at the window's end.
        terminated: Whether the window ends in a termination.
        steps: The steps really taken: fewer than n at an episode's end and at the newest rows.
        weight: The importance weight, at most 1.
        id: For `update_priorities`.
    """

    obs: Tree
    action: Tree
    reward: Any
    discount: Any
    next_obs: Tree
    terminated: Any
    steps: Any
    weight: Any
    id: Any
    extras: dict[str, Tree] = field(default_factory=dict)

    def to(self, device: Any) -> Batch:
        """The same batch as tensors on `device`. On the CPU they share its memory.

        Dtypes are kept, except that float64 becomes float32 on MPS, which lacks it.
        """
        torch = import_module("torch")  # only here, so that replay itself works without it
        name = str(device)

        def move(value: Tree) -> Tree:
            is_array = isinstance(value, np.ndarray)
            if is_array and name == "cpu":  # the usual case, in which every call counts
                return torch.from_numpy(value)
            if isinstance(value, (dict, tuple)):
                return map_leaves(move, value)
            tensor = torch.from_numpy(value) if is_array else value
            is_too_wide = tensor.dtype == torch.float64 and name.startswith("mps")
            return (tensor.float() if is_too_wide else tensor).to(device)

        return Batch(**{each: move(getattr(self, each)) for each in self.__dataclass_fields__})


@dataclass(slots=True, kw_only=True, eq=False)
class Samples:
    """A rollout's transitions along one axis, as tensors: what an on-policy `loss` takes.

    Attributes:
        obs: Raw observations, `[batch, ...]`.
        raw_action: The actions as the policy's distribution drew them.
        advantage: `[batch]`, standardized if `normalize_advantage` is set.
        target: The return that the critic should predict, `[batch]`.
        old_log_prob: Of each action when it was drawn, `[batch]`, if that was asked for.
        old_value: The critic's value before the first step, `[batch]`, in the units of `target`,
            if the config has a `clip_range_vf` that is set.
        extras: Further tensors of your own, `[batch, ...]`, which are shuffled with the rest.
    """

    obs: Tree
    raw_action: Tensor
    advantage: Tensor
    target: Tensor
    old_log_prob: Tensor | None = None
    old_value: Tensor | None = None
    extras: dict[str, Tree] = field(default_factory=dict)
