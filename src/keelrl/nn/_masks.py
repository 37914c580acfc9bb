"""Keeps policies to the legal actions."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from keelrl import tree
from keelrl.specs import DiscreteLeaf, Leaf, Spec, discrete_sizes, leaf_specs
from keelrl.tree import Tree


def or_all(legal: Tensor) -> Tensor:
    """Where no action is legal, as after a game's end, every action counts as legal."""
    return legal | legal.any(-1, keepdim=True).logical_not()


def ruled_out(scores: Tensor, legal: Tensor) -> Tensor:
    """With the lowest float for illegal actions. Unlike -inf, it gives 0 and not NaN times 0."""
    return torch.where(or_all(legal.bool()), scores, torch.finfo(scores.dtype).min)


def obeying_mask(method: Callable[..., Any]) -> Callable[..., Any]:
    """For a policy's method that gives Q-values, a distribution, or a pair that starts with one."""

    @functools.wraps(method)
    def masked(policy: Any, obs: Tree, *args: Any, **kwargs: Any) -> Any:
        result = method(policy, obs, *args, **kwargs)
        legal = policy.legal_actions(obs)
        return result if legal is None else _masked(result, legal)

    return masked


def _masked(result: Any, legal: Tensor) -> Any:
    if isinstance(result, tuple):
        return _masked(result[0], legal), *result[1:]
    if isinstance(result, Tensor):
        return ruled_out(result, legal)
    return result._masked(legal) if hasattr(result, "_masked") else result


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
