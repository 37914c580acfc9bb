"""Brings what is given to a buffer to its device. Of a tensor, only the form is checked."""

from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from keelrl._arrays import to_device
from keelrl.replay._inputs import kind_of
from keelrl.specs import Composite, DiscreteLeaf, Leaf, Spec
from keelrl.tree import Tree, branch_name


def cast_to_device(
    spec: Spec, values: Tree, batch: tuple[int, ...], name: str, device: torch.device
) -> Tree:
    """Contiguous tensors of the spec's dtypes, so that one recording serves every call."""
    if isinstance(spec, Composite):
        spec._check_structure(values, name)
        return spec._each(
            lambda key, part: cast_to_device(
                part, values[key], batch, branch_name(name, key), device
            )
        )
    assert isinstance(spec, Leaf)
    if not isinstance(values, Tensor):
        return to_device(spec._cast(values, batch, name), device)
    if values.shape != batch + spec.shape:
        raise ValueError(
            f"{name} has shape {tuple(values.shape)}, but a batch of {batch} of {spec} has "
            f"{batch + spec.shape}. Reshape it, or correct the spec."
        )
    dtype = _tensor_dtype(spec.dtype, device.type)
    if values.dtype != dtype and not _converts_safely(values, spec, dtype):
        raise TypeError(
            f"{name} has dtype {values.dtype}, whose values may not fit its spec's {spec.dtype}. "
            "Convert it, or declare a wider dtype."
        )
    return moved(values, device, dtype)


def moved(values: Tensor, device: torch.device, dtype: torch.dtype) -> Tensor:
    values = values.detach() if values.requires_grad else values
    return values.to(device, dtype).contiguous()


def _converts_safely(values: Tensor, spec: Leaf, dtype: torch.dtype) -> bool:
    kind = kind_of(values)
    if dtype.is_floating_point or kind != "i":
        return kind == "b" or (dtype.is_floating_point and kind != "c")
    if isinstance(spec, DiscreteLeaf) or dtype == torch.bool:
        return True  # every value that the spec allows fits
    given, kept = torch.iinfo(values.dtype), torch.iinfo(dtype)
    return kept.min <= given.min and given.max <= kept.max


@cache
def _tensor_dtype(dtype: np.dtype[Any], device_type: str) -> torch.dtype:
    found: torch.dtype = to_device(np.zeros(0, dtype), torch.device("cpu")).dtype
    return torch.float32 if found == torch.float64 and device_type == "mps" else found
