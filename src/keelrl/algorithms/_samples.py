"""From a time-major rollout to the flat tensors that a gradient step takes."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, fields
from typing import Any

import numpy as np
import torch
from torch import Tensor

from keelrl import tree
from keelrl.errors import DivergedError
from keelrl.nn import ActorCritic
from keelrl.records import Array, Rollout
from keelrl.returns import gae
from keelrl.tree import Tree

_VALUES_A_PASS = 2**22  # bounds the memory of a pass over a rollout of images
_ROWS_A_PASS = 8192
_ROWS_AT_ONCE = 1024  # within a pass, which keeps a small network's activations in the cache


@dataclass(slots=True, kw_only=True)
class Samples:
    """Transitions along the first axis, on the policy's device."""

    obs: Tree
    raw_action: Tensor
    advantage: Tensor
    target: Tensor
    old_log_prob: Tensor | None = None


@dataclass(slots=True)
class Minibatches:
    """The rows of minibatches of one size. All is in tensors, so that taking one is captured."""

    rows: Tensor
    taken: Tensor

    def __len__(self) -> int:
        return len(self.rows)

    def next_of(self, samples: Samples) -> Samples:
        rows = self.rows.index_select(0, self.taken)[0]
        self.taken += 1

        def select(tensor: Tensor | None) -> Tensor | None:
            return None if tensor is None else tensor.index_select(0, rows)

        parts = {field.name: getattr(samples, field.name) for field in fields(samples)}
        return Samples(**tree.map_leaves(select, parts))


def shuffled(
    samples: Samples, size: int, epochs: int, rng: np.random.Generator
) -> Iterator[Minibatches]:
    """Passes in equal parts of at most `size`, so that none is a tiny remainder."""
    count, device = len(samples.target), samples.target.device
    length, longer = divmod(count, -(-count // size))
    middle = longer * (length + 1)
    together = 1 if longer else max(_VALUES_A_PASS // count, 1)
    for done in range(0, epochs, together):
        order = np.concatenate(
            [rng.permutation(count) for _ in range(min(together, epochs - done))]
        )
        for rows, width in ((order[:middle], length + 1), (order[middle:], length)):
            if len(rows):
                table = torch.from_numpy(rows.reshape(-1, width)).to(device)
                yield Minibatches(table, table.new_zeros(1))


def make_samples(
    policy: ActorCritic, rollout: Rollout, advantage: Array, target: Array, *, standardize: bool
) -> Samples:
    if standardize and advantage.size > 1:
        advantage = (advantage - advantage.mean()) / (advantage.std() + 1e-8)
    return Samples(
        obs=policy.to_tensors(tree.flatten_time(rollout.obs)),
        raw_action=_flat_tensor(rollout.raw_action, policy),
        advantage=_flat_tensor(advantage.astype(np.float32), policy),
        target=_flat_tensor(target.astype(np.float32), policy),
    )


@dataclass(slots=True)
class Estimator:
    """Runs a policy over a whole rollout, in passes of a few shapes, which `capture` replays."""

    policy: ActorCritic
    capture: Callable[[Callable[..., Tensor]], Callable[..., Tensor]]

    def gae_samples(
        self,
        rollout: Rollout,
        reward: Array,
        *,
        gamma: float,
        lam: float,
        standardize: bool,
        known_value: Tensor | None = None,
    ) -> Samples:
        value, next_value = self.values(rollout, known_value)
        endings = rollout.terminated, rollout.truncated
        advantage = gae(reward, value, next_value, *endings, gamma=gamma, lam=lam)
        target = advantage + value
        return make_samples(self.policy, rollout, advantage, target, standardize=standardize)

    def log_probs_and_values(self, rollout: Rollout) -> tuple[Tensor, Tensor]:
        """Of each action as it was drawn, before clipping, and of its observation."""
        obs, action = tree.flatten_time(rollout.obs), _flat_tensor(rollout.raw_action, self.policy)
        log_prob, value = self._in_passes(_log_prob_and_value, obs, action)
        return log_prob, value

    def values(self, rollout: Rollout, known: Tensor | None = None) -> tuple[Array, Array]:
        """The critic's values of `obs`, unless they are `known`, and of `next_obs`. `[time, env]`.

        Most next observations are the following row's, so only the others are evaluated: those at
        a time limit and those in the last row. After a termination the entry means nothing.
        """
        cut = rollout.truncated.copy()
        cut[-1] = True
        rows, num_envs = np.flatnonzero(cut), cut.shape[1]
        padded = np.resize(rows, len(rows) + -len(rows) % num_envs)
        final_obs = tree.take(tree.flatten_time(rollout.next_obs), padded)

        of_obs = self._in_passes(_value, tree.flatten_time(rollout.obs)) if known is None else known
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
        most_rows: int = _ROWS_A_PASS,
    ) -> Tensor:
        """Results have the rows along their last axis."""
        leaves, policy, captured = tree.leaves(obs), self.policy, self.capture(function)
        count = len(leaves[0])
        size = max(1, min(_VALUES_A_PASS * count // sum(leaf.size for leaf in leaves), most_rows))
        passes = [
            captured(policy, policy.to_tensors(tree.take(obs, rows)), *tree.take(others, rows))
            for rows in (slice(start, start + size) for start in range(0, count, size))
        ]
        return torch.cat(passes, -1)


def _value(policy: ActorCritic, obs: Tree) -> Tensor:
    return torch.cat([policy.value(part) for (part,) in _in_parts(obs)])


def _log_prob_and_value(policy: ActorCritic, obs: Tree, action: Tensor) -> Tensor:
    results = []
    for obs_part, action_part in _in_parts(obs, action):
        distribution, value = policy.distribution_and_value(obs_part)
        results.append(torch.stack([distribution.log_prob(action_part), value]))
    return torch.cat(results, 1)


def _in_parts(*trees: Tree) -> Iterator[Tree]:
    for start in range(0, len(tree.leaves(trees)[0]), _ROWS_AT_ONCE):
        yield tree.take(trees, slice(start, start + _ROWS_AT_ONCE))


def _flat_tensor(array: Array, policy: ActorCritic) -> Tensor:
    return torch.from_numpy(tree.flatten_time(array)).to(policy.device)
