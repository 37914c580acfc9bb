"""Random actions for an off-policy warm-up, drawn on a device."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from keelrl import tree
from keelrl._arrays import to_device
from keelrl.nn import PRACTICALLY_UNBOUNDED, Policy, noise_like
from keelrl.specs import DiscreteLeaf, Leaf, discrete_sizes
from keelrl.tree import Tree


class UniformActions:
    """Uniform among the legal ones, or among all where none is. Normal where a Box has no bound."""

    def __init__(self, policy: Policy, device: torch.device) -> None:
        self._policy, self._sizes = policy, discrete_sizes(policy.action_spec)

        def bounds(spec: Leaf) -> list[Tensor]:
            pair = np.stack([spec.low, spec.high])
            if isinstance(spec, DiscreteLeaf):
                return list(to_device(pair.astype(np.int64), device))
            finite = pair.astype(np.float64).clip(-PRACTICALLY_UNBOUNDED, PRACTICALLY_UNBOUNDED)
            return list(to_device(finite.astype(np.float32), device))

        self._bounds = [bounds(spec) for spec in tree.leaves(policy._action_specs)]

    def draw(self, obs: Tree, rng: np.random.Generator) -> Tree:
        first = tree.leaves(obs)[0]
        count, specs = len(first), self._policy._action_specs

        def noise(method: Any, *shape: int) -> Tensor:
            return noise_like(first.new_empty(count, *shape), rng, method)

        scores = noise("random", sum(self._sizes))
        if (legal := self._policy._legal(obs)) is not None:
            scores = scores + legal
        parts = iter(scores.split(self._sizes, -1) if self._sizes else ())  # type: ignore[no-untyped-call]

        def drawn(spec: Leaf, low: Tensor, high: Tensor) -> Tensor:
            if isinstance(spec, DiscreteLeaf):
                choices = [next(parts).argmax(-1) for _ in range(low.numel())]
                return torch.stack(choices, -1).reshape(count, *spec.shape) + low
            is_bounded = torch.maximum(-low, high) < PRACTICALLY_UNBOUNDED
            within = low + (high - low) * noise("random", *spec.shape)
            free = noise("standard_normal", *spec.shape)
            return torch.where(is_bounded, within, free).clamp(low, high)

        pairs = zip(tree.leaves(specs), self._bounds, strict=True)
        return tree.from_leaves(specs, [drawn(spec, *bounds) for spec, bounds in pairs])
