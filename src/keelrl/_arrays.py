"""Lets one piece of code serve NumPy arrays and tensors. It uses torch only if that is imported."""

import sys
from typing import Any

import numpy as np


def is_tensor(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def namespace(array: Any) -> Any:
    """`numpy` or `torch`, for the functions that have one name and meaning in both."""
    return np if isinstance(array, np.ndarray) or not is_tensor(array) else sys.modules["torch"]


def to_numpy(value: Any) -> Any:
    """A tensor's values as an array, which may share its memory. Anything else is left as it is."""
    if not is_tensor(value):
        return value
    is_foreign = value.dtype == sys.modules["torch"].bfloat16
    return (value.float() if is_foreign else value).numpy(force=True)


def to_device(array: Any, device: Any) -> Any:
    """A copy as a tensor on `device`, or with None the array itself."""
    if device is None:
        return array
    # Before 2.3, torch's only unsigned dtype is uint8. MPS has no float64.
    if array.dtype.kind == "u" and array.itemsize > 1:
        array = array.astype(np.int64)
    elif array.dtype == np.float64 and device.type == "mps":
        array = array.astype(np.float32)
    return sys.modules["torch"].from_numpy(np.array(array, order="C")).to(device)


def usable_device(device: Any) -> Any:
    """As a `torch.device` with its index."""
    try:
        return sys.modules["torch"].empty(0, device=device).device
    except (RuntimeError, AssertionError, TypeError, ImportError) as error:
        raise ValueError(
            f"torch cannot use device={device!r}: {str(error).splitlines()[0].rstrip('.')}. "
            'Give one that this machine has, such as "cpu".'
        ) from error


def saved(array: Any) -> Any:
    """A copy on the host, for a checkpoint."""
    return to_numpy(array).copy()


def like(array: Any, current: Any) -> Any:
    """A copy of a saved array, in the dtype and the place of `current`."""
    if not is_tensor(current):
        return np.array(array, current.dtype)
    return to_device(np.asarray(array), current.device).to(current.dtype)


def rows_of(flags: Any, array: Any) -> Any:
    """`flags`, with axes added so that each covers a whole row of `array`."""
    return flags.reshape(*flags.shape, *[1] * (array.ndim - flags.ndim))
