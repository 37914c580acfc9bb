"""Checks what `learn` or a loss returns, and turns it into metrics."""

import math
from collections.abc import Callable
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from keelrl._support import is_ours, located
from keelrl.errors import DivergedError
from keelrl.nn import Learners


def checked_results(algorithm: Any, results: Any, method: Callable[..., Any]) -> dict[str, Any]:
    """What `method` returned, detached, with each scalar of shape ()."""
    name = method.__qualname__
    if not isinstance(results, dict) or not all(isinstance(key, str) for key in results):
        problem = f"{name} must return a dict of scalars, not a {type(results).__name__}."
        raise TypeError(located(method, f'{problem} Return {{"loss": loss}}, or {{}}.'))
    checked = {}
    for key, value in results.items():
        if isinstance(value, Tensor) and key == "td_error":
            checked[key] = value.detach()
        elif isinstance(value, Tensor) and value.numel() == 1:
            checked[key] = value.detach().reshape(()) if value.ndim else value.detach()
        elif isinstance(value, Real) and key != "td_error":
            checked[key] = float(value)  # type: ignore[assignment]
        else:
            given = (
                f"has shape {tuple(value.shape)}" if hasattr(value, "shape") else f"is {value!r}"
            )
            wanted = "a tensor" if key == "td_error" else "one number, such as its mean,"
            problem = f"The result {key!r} of {name} {given}. Return {wanted} in its place."
            raise TypeError(located(author_of(algorithm, method), problem))
    return checked


def author_of(algorithm: Any, method: Callable[..., Any]) -> Callable[..., Any]:
    """Our own methods pass on what a user's loss has returned."""
    losses = (getattr(algorithm, n, method) for n in ("loss", "critic_loss", "actor_loss"))
    return next((f for f in (method, *losses) if callable(f) and not is_ours(f)), method)


def means_on_host(
    results: dict[str, Any], device: torch.device, learners: Learners
) -> dict[str, float]:
    tensors = {name: v.to(device) for name, v in results.items() if isinstance(v, Tensor)}
    values = torch.stack(list(tensors.values())).tolist() if tensors else []
    metrics = results | dict(zip(tensors, values, strict=True))
    if learners.count == 1:
        return metrics
    everyones = learners.gather(metrics)
    return {name: _mean([each[name] for each in everyones if name in each]) for name in metrics}


def require_finite(algorithm: Any, metrics: dict[str, float]) -> None:
    for name, value in metrics.items():
        # A user's diagnostic, such as a mean over no rows, may be NaN in a healthy run.
        if not math.isfinite(value) and ("loss" in name or not _may_be_healthy(algorithm)):
            raise DivergedError(
                f"Training diverged: {name} is {value} after update {algorithm._updater.count}. "
                "Lower learning_rate, or normalize the observations and rewards."
            )


def _may_be_healthy(algorithm: Any) -> bool:
    weights = (w for module in algorithm._updater.parts.trained for w in module.parameters())
    return not is_ours(type(algorithm)) and all(weight.isfinite().all() for weight in weights)


def _mean(values: list[float]) -> float:
    return sum(values) / len(values)
