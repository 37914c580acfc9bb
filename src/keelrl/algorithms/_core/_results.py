"""Checks what a user's `learn` or loss returns, and points at the method that is at fault."""

from collections.abc import Callable
from numbers import Real
from typing import Any

from torch import Tensor

from keelrl._support import is_ours, located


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
