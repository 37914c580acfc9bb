"""Takes the tensors out of arguments and results, and puts others in their place."""

import copy
from collections.abc import Hashable, Iterator
from dataclasses import fields, is_dataclass
from enum import Enum
from functools import cache
from operator import attrgetter
from types import MemberDescriptorType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from keelrl._capture._refusal import RefusalError

_PLAIN = {bool, int, str, bytes, type(None), torch.dtype, torch.device, torch.Size, range}
_facts = attrgetter("layout", "is_nested", "dtype", "requires_grad", "device")


class Same:
    """An object in a key, which equals only itself."""

    __slots__ = ("value",)

    def __init__(self, value: object) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Same) and other.value is self.value


def flatten(value: Any, tensors: list[Tensor], objects: list[object]) -> Hashable:
    """Append what `value` holds to the lists, and return all about it but the tensors' values."""
    kind: Any = type(value)
    if kind is Tensor or kind is nn.Parameter:
        facts = _facts(value)
        if facts[0] is not torch.strided or facts[1]:
            raise RefusalError("it takes or returns a tensor that is sparse or nested")
        tensors.append(value)
        return facts, value.shape, value.stride()
    if kind in _PLAIN:
        return kind, value
    if isinstance(value, (tuple, list)):
        return kind, *[flatten(part, tensors, objects) for part in value]
    if isinstance(value, dict):
        return kind, *value, *[flatten(part, tensors, objects) for part in value.values()]
    if (slots := _record_slots(kind)) is not None:
        objects.append(kind)  # whose methods may reach further tensors
        names = *slots, *getattr(value, "__dict__", ())
        return kind, names, *[flatten(getattr(value, name), tensors, objects) for name in names]
    if isinstance(value, (float, complex, np.generic, Enum, slice)):
        return kind, repr(value)  # which tells -0.0 from 0.0, and takes NaN for itself
    if isinstance(value, (np.ndarray, Tensor, set, bytearray)):
        raise RefusalError(
            f"it takes or returns a {kind.__name__}, whose contents a replay would not see. "
            "Use a plain tensor"
        )
    objects.append(value)
    return Same(value)


def rebuild(value: Any, tensors: Iterator[Any]) -> Any:
    """A copy of `value` with the next of `tensors` in place of each tensor or `Slot`."""
    kind: Any = type(value)
    if kind is Slot or isinstance(value, Tensor):
        return next(tensors)
    if kind is dict:
        return {name: rebuild(part, tensors) for name, part in value.items()}
    if isinstance(value, (tuple, list)) and kind is not torch.Size:
        parts = [rebuild(part, tensors) for part in value]
        return kind(*parts) if hasattr(value, "_make") else kind(parts)
    if isinstance(value, dict):
        mapping = copy.copy(value)
        for name, part in value.items():
            mapping[name] = rebuild(part, tensors)
        return mapping
    if (slots := _record_slots(kind)) is not None:
        record = copy.copy(value)
        for name in (*slots, *getattr(value, "__dict__", ())):
            object.__setattr__(record, name, rebuild(getattr(value, name), tensors))
        return record
    return value


class Slot:
    """Where a tensor goes in a result."""


@cache
def _record_slots(kind: type) -> tuple[str, ...] | None:
    """The fields of a dataclass that are not in its `__dict__`. None for any other class."""
    if not is_dataclass(kind) or issubclass(kind, nn.Module):
        return None
    names = (field.name for field in fields(kind))
    return tuple(n for n in names if isinstance(getattr(kind, n, None), MemberDescriptorType))
