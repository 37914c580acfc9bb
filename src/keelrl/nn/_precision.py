"""Faster and coarser arithmetic for the networks, with their weights and outputs in float32."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch

PRECISIONS = "float32", "tf32", "bfloat16"


def autocast_for(precision: str, device: torch.device) -> AbstractContextManager[Any]:
    """Enter it within a captured function, which then records the casts."""
    if precision != "bfloat16":
        return nullcontext()
    # A cached cast of a weight would outlast the optimizer's step.
    return torch.autocast(device.type, torch.bfloat16, cache_enabled=False)


def without_autocast(device: torch.device) -> AbstractContextManager[Any]:
    is_on = torch._C._is_any_autocast_enabled()
    return torch.autocast(device.type, enabled=False) if is_on else nullcontext()


@contextmanager
def tf32_products() -> Iterator[None]:
    """The setting is the whole process's. A CUDA graph keeps the kernels that it was made with."""
    matmul: Any = torch.backends.cuda.matmul
    # torch refuses to read the older flag once the newer one has been set.
    is_new = torch.__version__ >= "2.9"
    name, value = ("fp32_precision", "tf32") if is_new else ("allow_tf32", True)
    before = getattr(matmul, name)
    setattr(matmul, name, value)
    try:
        yield
    finally:
        setattr(matmul, name, before)
