"""What code that may be recorded can ask of the recorder."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Literal

import numpy as np
from torch import Tensor

from keelrl._capture._noise import DeviceRng, eager_noise

_recorder: ContextVar[Any] = ContextVar("recorder", default=None)


def noise_like(
    like: Tensor,
    rng: np.random.Generator,
    method: Literal["standard_normal", "gumbel", "random"] = "standard_normal",
) -> Tensor:
    """float32 values from that method of `rng`, in the shape of `like` and on its device.

    A replay draws them afresh. With a simulator that gives tensors, an algorithm's `rng` draws
    them on the device.
    """
    if isinstance(rng, DeviceRng):
        return rng.noise(method, like.shape).to(like.device)
    recorder = _recorder.get()
    return recorder.draw(rng, method, like) if recorder else eager_noise(rng, method, like)


def refuse(reason: str) -> None:
    """If a function is being recorded, have it run eagerly for this reason."""
    if recorder := _recorder.get():
        recorder.refuse(reason)


@contextmanager
def recording_with(recorder: Any) -> Iterator[None]:
    token = _recorder.set(recorder)
    try:
        yield
    finally:
        _recorder.reset(token)


def is_recording() -> bool:
    return _recorder.get() is not None
