"""Runs a policy over a whole rollout, in passes of a few shapes, which capture replays."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from keelrl import tree
from keelrl.errors import DivergedError
from keelrl.nn import ActorCritic, autocast_for
from keelrl.records import Rollout
from keelrl.tree import Tree

_VALUES_A_PASS = 2**22  # bounds the memory of a pass over a rollout of images
_ROWS_A_PASS = 8192
_ROWS_AT_ONCE = 1024  # within a pass, which keeps a small network's activations in the cache
_MORE_ON_A_GPU = 16  # times as many values in a pass, and then all of its rows at once


@dataclass(slots=True)
class Estimator:
    policy: ActorCritic
    capture: Callable[[Callable[..., Tensor]], Callable[..., Tensor]]
    precision: str

    def log_probs_and_values(self, rollout: Rollout) -> tuple[Tensor, Tensor]:
        """Of each action as it was drawn, before clipping, and of its observation."""
        obs, action = tree.flatten_time((rollout.obs, rollout.raw_action))
        log_prob, value = self._in_passes(_log_prob_and_value, obs, action)
        return log_prob, value

    def values(self, rollout: Rollout, truncated: Any, known: Tensor | None) -> tuple[Any, Any]:
        """The critic's values of `obs`, unless they are `known`, and of `next_obs`. `[time, env]`.

        Most next observations are the following row's, so only the others are evaluated: those at
        a time limit and those in the last row. After a termination the entry means nothing.
        If `truncated` is a tensor, finding those rows would wait for its device, so all are valued.
        """
        of_obs = self._in_passes(_value, tree.flatten_time(rollout.obs)) if known is None else known
        if isinstance(truncated, Tensor):
            of_next_obs = self._in_passes(_value, tree.flatten_time(rollout.next_obs))
            return of_obs.view(truncated.shape), of_next_obs.view(truncated.shape)
        cut = truncated.copy()
        cut[-1] = True
        rows, num_envs = np.flatnonzero(cut), cut.shape[1]
        padded = torch.from_numpy(np.resize(rows, len(rows) + -len(rows) % num_envs))
        final_obs = tree.take(tree.flatten_time(rollout.next_obs), padded)

        of_final_obs = self._in_passes(_value, final_obs, most_rows=num_envs)[: len(rows)]
        estimates = of_obs.cpu().numpy(), of_final_obs.cpu().numpy()
        if not all(np.isfinite(estimate).all() for estimate in estimates):
            raise DivergedError("Training diverged: the critic gives NaN. Lower learning_rate.")
        value = estimates[0].reshape(cut.shape)
        next_value = np.concatenate([value[1:], value[:1]])
        next_value[cut] = estimates[1]
        return value, next_value

    @torch.no_grad()
    def _in_passes(
        self,
        function: Callable[..., Tensor],
        obs: Tree,
        *others: Any,
        most_rows: int | None = None,
    ) -> Tensor:
        """Results have the rows along their last axis."""
        leaves, captured = tree.leaves(obs), self.capture(function)
        count = len(leaves[0])
        rows = _VALUES_A_PASS * count // sum(x.numel() for x in leaves)
        if self.policy.device.type == "cpu":
            size = max(1, min(rows, most_rows or _ROWS_A_PASS))
        else:
            size = max(1, min(rows * _MORE_ON_A_GPU, most_rows or count))
        if size >= count:
            return captured(self.policy, self.precision, obs, *others)
        parts = (tree.take((obs, *others), slice(at, at + size)) for at in range(0, count, size))
        return torch.cat([captured(self.policy, self.precision, *part) for part in parts], -1)


def _value(policy: ActorCritic, precision: str, obs: Tree) -> Tensor:
    with autocast_for(precision, policy.device):
        return torch.cat([policy.value(part) for (part,) in _in_parts(obs)]).float()


def _log_prob_and_value(policy: ActorCritic, precision: str, obs: Tree, action: Tensor) -> Tensor:
    results = []
    for obs_part, action_part in _in_parts(obs, action):
        with autocast_for(precision, policy.device):
            distribution, value = policy.distribution_and_value(obs_part)
            results.append(torch.stack([distribution.log_prob(action_part), value]))
    return torch.cat(results, 1).float()


def _in_parts(*trees: Tree) -> Iterator[Tree]:
    first = tree.leaves(trees)[0]
    size = _ROWS_AT_ONCE if first.device.type == "cpu" else len(first)
    for start in range(0, len(first), size):
        yield tree.take(trees, slice(start, start + size))
