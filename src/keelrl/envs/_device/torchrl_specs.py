"""Translates TorchRL's specs, and the values that they describe."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from keelrl._arrays import to_numpy
from keelrl.envs._device.spaces import numpy_dtype, unbounded
from keelrl.specs import Box, Discrete, Leaf, MultiBinary, MultiDiscrete

Key: TypeAlias = tuple[str, ...]


@dataclass(frozen=True, slots=True)
class Entry:
    """One tensor of a TensorDict, or one agent's part of it.

    Attributes:
        spec: TorchRL's, whose first `leading` axes are those of the batch, and then of the agents
            if there is an `index`.
        index: The agent's place along that axis.
        member: The agent's place in its group, if agents differ in their shapes. The group is then
            a lazy stack with a TensorDict for each, which `spec` describes.
    """

    key: Key
    spec: Any
    batch_axes: int
    index: int | None = None
    member: int | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        """Of one value."""
        return tuple(self.spec.shape[self.batch_axes + (self.index is not None) :])

    def read(self, data: Any) -> Tensor:
        """`[num_envs, *shape]`."""
        if self.member is None:
            value = data.get(self.key, None)
        else:
            value = self.member_of(data.get(self.key[0])).get(self.key[1:], None)
        if value is None:
            raise KeyError(self.key)
        rows: Tensor = self._rows(value)
        return rows

    def member_of(self, group: Any) -> Any:
        return group[(*[slice(None)] * self.batch_axes, self.member)]

    def obs_spec(self) -> Leaf:
        """For the values as they are, so a one-hot observation stays one."""
        if any(size < 0 for size in self.shape):
            raise self._unsupported("has no fixed shape", "Pad it")
        if is_a(self.spec, "OneHot", "Binary") or (self.spec.dtype == torch.bool and self.shape):
            return self._bits()
        if is_a(self.spec, "Categorical") and not self.spec.dtype.is_floating_point:
            sizes = self._sizes()
            return MultiDiscrete(sizes) if self.shape else Discrete(int(sizes))
        if not is_a(self.spec, "Bounded"):
            return unbounded(self.shape, self.spec.dtype)
        low, high = self._broadcast(self.spec.space.low), self._broadcast(self.spec.space.high)
        return Box(low.min(0), high.max(0), self.shape, numpy_dtype(self.spec.dtype))

    def action_spec(self) -> Leaf:
        """A one-hot action is its index, and one discrete value has no axis."""
        if is_a(self.spec, "Binary"):
            return self._bits()
        if is_a(self.spec, "Stacked"):
            raise self._unsupported("stacks specs that differ", "Give them the same bounds")
        start: Any = 0
        if is_a(self.spec, "OneHot"):
            parts = self._one_hot_sizes()
            sizes = np.broadcast_to(parts, (*self.shape[:-1], len(parts)))
            sizes = sizes if parts[1:] else sizes[..., 0]
        elif is_a(self.spec, "Categorical"):
            sizes = self._sizes()
        elif not is_a(self.spec, "Bounded", "Unbounded"):
            raise self._unsupported(f"is a {type(self.spec).__name__}", "Use a Categorical")
        elif (box := self.obs_spec()).dtype.kind == "f" or not is_a(self.spec, "Bounded"):
            return box
        else:
            sizes, start = box.high.astype(np.int64) - box.low + 1, box.low
        if sizes.size == 1:
            return Discrete(int(sizes.item()), start=int(np.asarray(start).item()))
        return MultiDiscrete(sizes, start=np.broadcast_to(start, sizes.shape))

    def encode(self, actions: Tensor, batch_size: tuple[int, ...]) -> Tensor:
        """From `[num_envs, ...]` of `action_spec` to what TorchRL takes."""
        if is_a(self.spec, "OneHot"):
            sizes = self._one_hot_sizes()
            indices = actions.reshape(-1, len(sizes)).unbind(1)
            ranges = (torch.arange(size, device=actions.device) for size in sizes)
            actions = torch.cat([a[:, None] == b for a, b in zip(indices, ranges, strict=True)], 1)
        return actions.reshape((*batch_size, *self.shape)).to(self.spec.dtype)

    def _rows(self, value: Any) -> Any:
        if self.index is not None:
            value = value[(*[slice(None)] * self.batch_axes, self.index)]
        return value.reshape(-1, *self.shape)

    def _broadcast(self, bound: Any) -> Any:
        """An array `[num_envs, *shape]`."""
        return self._rows(np.broadcast_to(to_numpy(bound), tuple(self.spec.shape)))

    def _bits(self) -> Leaf:
        return MultiBinary(self.shape[0] if len(self.shape) == 1 else self.shape)

    def _sizes(self) -> Any:
        is_multi = is_a(self.spec, "MultiCategorical")
        return np.asarray(self._broadcast(self.spec.nvec if is_multi else self.spec.n).max(0))

    def _one_hot_sizes(self) -> list[int]:
        is_multi = is_a(self.spec, "MultiOneHot")
        return [int(size) for size in self.spec.nvec] if is_multi else [self.shape[-1]]

    def _unsupported(self, problem: str, remedy: str) -> TypeError:
        return TypeError(
            f"The entry {'.'.join(self.key)} {problem}, which keelrl does not support. {remedy}, "
            "or remove it with a transform."
        )


def leaves_of(composite: Any, path: Key = ()) -> Iterator[tuple[Key, Any]]:
    """The specs of its tensors. Text and other Python values are left out."""
    for name, spec in composite.items():
        if is_a(spec, "Composite"):
            yield from leaves_of(spec, (*path, name))
        elif spec is not None and not is_a(spec, "NonTensor"):
            yield (*path, name), spec


def as_key(key: Any) -> Key:
    return (key,) if isinstance(key, str) else tuple(key)


def is_a(value: object, *names: str) -> bool:
    """By the names of TorchRL's classes, whose modules move between releases."""
    return any(each.__name__ in names for each in type(value).__mro__)
