"""From a network's outputs to a distribution, and from its draws to an environment's actions."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import one_hot

from keelrl import tree
from keelrl.nn._distributions import Categorical, Distribution, Joint, MultiCategorical, Normal
from keelrl.specs import Box, Composite, DiscreteLeaf, Spec, discrete_sizes, leaf_specs
from keelrl.tree import Tree

PRACTICALLY_UNBOUNDED = 1e9  # some environments write the largest float for "no bound"


class CategoricalHead(nn.Module):
    """For Discrete, MultiDiscrete and MultiBinary. Draws count from 0, actions from `start`."""

    start: Tensor

    def __init__(self, spec: DiscreteLeaf) -> None:
        super().__init__()
        self.shape = spec.shape
        low, high = spec.low.astype(np.int64), spec.high.astype(np.int64)
        self.sizes: list[int] = np.ravel(high - low + 1).tolist()
        self.width = sum(self.sizes)
        self._is_plain = not spec.shape and not spec.low
        self.register_buffer("start", torch.from_numpy(low), persistent=False)

    def distribution(self, outputs: Tensor) -> Distribution:
        return MultiCategorical(outputs, self.sizes) if self.shape else Categorical(outputs)

    def to_env(self, raw: Tensor) -> Tensor:
        if self._is_plain:
            return raw
        return (_unflattened(raw, self.shape) if self.shape else raw) + self.start

    def from_env(self, action: Tensor) -> Tensor:
        raw = action if self._is_plain else action - self.start
        return raw.flatten(-len(self.shape)) if len(self.shape) > 1 else raw


class BoxScale(nn.Module):
    """Raw actions from -1 to 1 span a Box's bounds, and any beyond are clipped to them."""

    centre: Tensor
    reach: Tensor
    low: Tensor
    high: Tensor

    def __init__(self, spec: Box) -> None:
        super().__init__()
        self.shape = spec.shape
        self.width = spec.low.size
        low, high = (np.ravel(bound).astype(np.float64) for bound in (spec.low, spec.high))
        bounded = np.maximum(-low, high) < PRACTICALLY_UNBOUNDED
        self.is_bounded = bool(bounded.all())
        centre, reach = np.clip(0, low, high), np.ones(self.width)
        centre[bounded] = (high[bounded] + low[bounded]) / 2
        reach[bounded] = (high[bounded] - low[bounded]) / 2
        values = {"centre": centre, "reach": reach, "low": -_floor32(-low), "high": _floor32(high)}
        for name, value in values.items():
            self.register_buffer(name, torch.from_numpy(value.astype(np.float32)), persistent=False)

    def to_env(self, raw: Tensor) -> Tensor:
        scaled = torch.addcmul(self.centre, self.reach, raw)
        return _unflattened(scaled.clamp(self.low, self.high), self.shape)

    def from_env(self, action: Tensor) -> Tensor:
        """The raw action, `[batch, width]`. It is 0 where the bounds leave no choice."""
        leading = action.shape[: max(action.ndim - len(self.shape), 1)]
        return (action.reshape(*leading, self.width).float() - self.centre) / self.reach.clamp(
            min=1e-30
        )


class GaussianHead(BoxScale):
    """For a Box: a Gaussian whose standard deviation is learned, but the same in every state."""

    def __init__(self, spec: Box, log_std: float) -> None:
        super().__init__(spec)
        self.log_std = nn.Parameter(torch.full((self.width,), float(log_std)))

    def distribution(self, outputs: Tensor) -> Distribution:
        return Normal(outputs, self.log_std)


class NestedHead(nn.Module):
    """For Dict and Tuple actions. A raw action is one row of floats, with the parts in order."""

    def __init__(self, spec: Composite, log_std: float) -> None:
        super().__init__()
        self._specs = leaf_specs(spec)
        if not (leaves := tree.leaves(self._specs)):
            raise ValueError(f"The action space {spec} is empty. Give it a part.")
        self.parts: Any = nn.ModuleList(action_head(leaf, log_std) for leaf in leaves)
        self._outputs: list[Any] = [part.width for part in self.parts]
        self._raw_widths = [leaf.low.size for leaf in leaves]
        self._mask_widths = [sum(discrete_sizes(leaf)) for leaf in leaves]
        self.width = sum(self._outputs)

    def distribution(self, outputs: Tensor) -> Distribution:
        parts = [
            MultiCategorical(each, part.sizes) if _is_discrete(part) else part.distribution(each)
            for part, each in zip(self.parts, torch.split(outputs, self._outputs, -1), strict=True)
        ]
        return Joint(parts, self._raw_widths, self._mask_widths)

    def to_env(self, raw: Tensor) -> Tree:
        actions = (
            _unflattened(each, part.shape) + part.start if _is_discrete(part) else part.to_env(each)
            for part, each in self._apart(raw)
        )
        return tree.from_leaves(self._specs, actions)

    def from_env(self, action: Tree) -> Tensor:
        raw = [
            part.from_env(leaf).float().reshape(*leaf.shape[: leaf.ndim - len(part.shape)], -1)
            for part, leaf in zip(self.parts, tree.leaves(action), strict=True)
        ]
        return torch.cat(raw, -1)

    def as_input(self, raw: Tensor) -> Tensor:
        """For a critic, `[batch, width]`: the discrete values become one-hot."""
        blocks: list[Tensor] = []
        for part, each in self._apart(raw):
            if _is_discrete(part):
                blocks += map(one_hot, each.unbind(-1), part.sizes)
            else:
                blocks.append(each)
        return torch.cat([block.float() for block in blocks], -1)

    def _apart(self, raw: Tensor) -> list[tuple[Any, Tensor]]:
        pairs = zip(self.parts, torch.split(raw, self._raw_widths, -1), strict=True)
        return [(part, each.long() if _is_discrete(part) else each) for part, each in pairs]


def _is_discrete(head: nn.Module) -> bool:
    return isinstance(head, CategoricalHead)


def action_head(spec: Spec, log_std: float) -> CategoricalHead | GaussianHead | NestedHead:
    if isinstance(spec, Composite):
        return NestedHead(spec, log_std)
    if isinstance(spec, DiscreteLeaf):
        return CategoricalHead(spec)
    if isinstance(spec, Box) and spec.dtype.kind == "f":
        return GaussianHead(spec, log_std)
    raise TypeError(
        f"The action space {spec} is not supported. Policies act in Discrete, MultiDiscrete, "
        "MultiBinary, a float Box, or a Dict or Tuple of those. Declare integers as MultiDiscrete."
    )


def _unflattened(raw: Tensor, shape: tuple[int, ...]) -> Tensor:
    """With its last axis in this shape. For one leading axis, an export leaves its size open."""
    return raw.reshape(*(raw.shape[:-1] if raw.ndim > 2 else [-1]), *shape)


def _floor32(bound: np.ndarray) -> np.ndarray:
    """The largest float32 not above `bound`, so that clipping honours float64 bounds too."""
    largest = float(np.finfo(np.float32).max)
    rounded: np.ndarray = np.clip(bound, -largest, largest).astype(np.float32)
    over = rounded > bound
    rounded[over] = np.nextafter(rounded[over], np.float32(-np.inf))
    return rounded
