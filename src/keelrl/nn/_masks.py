"""Keeps policies to the legal actions."""

import functools
import warnings
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import numpy as np
import torch
from torch import Tensor

from keelrl import tree
from keelrl._support import located
from keelrl.specs import DiscreteLeaf, Leaf, Spec, discrete_sizes, leaf_specs
from keelrl.tree import Tree

_masking: ContextVar[int | None] = ContextVar("masking", default=None)  # the policy's id


def or_all(legal: Tensor) -> Tensor:
    """Where no action is legal, as after a game's end, every action counts as legal."""
    return legal.logical_or(legal.any(-1, keepdim=True).logical_not())


def ruled_out(scores: Tensor, legal: Tensor) -> Tensor:
    """With the lowest float for illegal actions. Unlike -inf, it gives 0 and not NaN times 0."""
    return torch.where(or_all(legal.bool()), scores, torch.finfo(scores.dtype).min)


def obeying_mask(method: Callable[..., Any]) -> Callable[..., Any]:
    """For a policy's method that gives Q-values, a distribution, or a pair that starts with one.

    Only the outermost call is masked, so that an override can compute with what `super()` gives.
    """
    if hasattr(method, "_obeys_mask"):
        return method

    @functools.wraps(method)
    def masked(policy: Any, obs: Tree, *args: Any, **kwargs: Any) -> Any:
        if not policy._traits.masked or _masking.get() == id(policy):
            return method(policy, obs, *args, **kwargs)
        token = _masking.set(id(policy))
        try:
            result = method(policy, obs, *args, **kwargs)
        finally:
            _masking.reset(token)
        return _masked(result, policy._legal(obs), method)

    vars(masked)["_obeys_mask"] = True
    return masked


def _masked(result: Any, legal: Tensor, method: Callable[..., Any]) -> Any:
    if isinstance(result, tuple):
        return _masked(result[0], legal, method), *result[1:]
    if isinstance(result, Tensor) and result.ndim == legal.ndim:
        return ruled_out(result, legal)
    if hasattr(result, "_masked"):
        return result._masked(legal)
    if type(result) is torch.distributions.Categorical:
        return type(result)(logits=ruled_out(result.logits, legal), validate_args=False)
    problem = (
        f"keelrl cannot apply the action mask to the {type(result).__name__} that "
        f"{method.__qualname__} returns. Apply self.legal_actions(obs) there, or set masked=False."
    )
    warnings.warn(located(method, problem), RuntimeWarning, stacklevel=1)
    return result


def made_legal(action: Tree, legal: Tensor, spec: Spec) -> Tree:
    """With the first legal value in place of each illegal one, much as a Box's are clipped."""
    masks = iter(legal.split(discrete_sizes(spec), -1))  # type: ignore[no-untyped-call]

    def corrected(part: Leaf, values: Tensor) -> Tensor:
        if not isinstance(part, DiscreteLeaf):
            return values
        starts, columns = np.ravel(part.low).astype(np.int64).tolist(), []
        for start, column in zip(starts, values.reshape(-1, len(starts)).unbind(1), strict=True):
            mask, index = or_all(next(masks)), column.long() - start
            is_legal = mask.gather(1, index[:, None])[:, 0]
            columns.append(torch.where(is_legal, index, mask.float().argmax(-1)) + start)
        return torch.stack(columns, 1).reshape(-1, *part.shape)

    return tree.map_leaves(corrected, leaf_specs(spec), action)
