"""Finds a recurrent layer in a user's encoder that would take a batch for a sequence."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn

from keelrl import tree
from keelrl._support import is_ours, located
from keelrl.nn._encoders import as_pair
from keelrl.tree import Tree

_is_stored: ContextVar[bool] = ContextVar("is_stored", default=False)


@contextmanager
def opening_stored() -> Iterator[None]:
    """Warn instead of refusing, since what has been stored must open."""
    token = _is_stored.set(True)
    try:
        yield
    finally:
        _is_stored.reset(token)


def refuse_recurrence(encoder: nn.Module, obs: Tree) -> None:
    """One that runs along an axis of each observation, such as a stack of frames, is sound."""
    recurrent = (nn.RNNBase, nn.RNNCellBase)
    layers = [(n, m) for n, m in encoder.named_modules() if isinstance(m, recurrent)]
    if not layers or _treats_rows_apart(encoder, tree.map_leaves(_small, obs), layers):
        return
    name, layer = layers[0]
    problem = (
        f"The network's {type(layer).__name__}{name and f' ({name})'} is recurrent, but gets no "
        "sequence of one environment's steps: the rows of a batch are unrelated observations, and "
        "it would mix them or remember nothing. Remove it and set recurrent to 'gru' or 'lstm', or "
        "set frame_stack and run it along that axis (batch_first=True)."
    )
    owner = type(encoder)
    if not is_ours(owner) and not owner.__module__.startswith("torch."):
        problem = located(owner, problem)
    if not _is_stored.get():
        raise ValueError(problem)
    warnings.warn(problem, RuntimeWarning, stacklevel=2)


def _treats_rows_apart(encoder: nn.Module, obs: Tree, layers: list[tuple[str, Any]]) -> bool:
    """Whether the last row's features are its own, and come from more than one recurrent step."""
    steps = []

    def note(layer: Any, inputs: tuple[Any, ...]) -> None:
        is_batch = isinstance(layer, nn.RNNBase) and getattr(inputs[0], "ndim", 0) == 3
        steps.append(inputs[0].shape[layer.batch_first] if is_batch else 1)

    hooks = [layer.register_forward_pre_hook(note) for _, layer in layers]
    try:
        together = as_pair(encoder(obs))
    finally:
        for hook in hooks:
            hook.remove()
    try:
        apart = as_pair(encoder(tree.take(obs, slice(1, None))))
        pairs = zip(together, apart, strict=True)
        return sum(steps) > len(layers) and all(a[1:].allclose(b, atol=1e-5) for a, b in pairs)
    except (RuntimeError, TypeError, AttributeError):  # it kept a state, or gave one as its output
        return False


def _small(leaf: Tensor) -> Tensor:
    """Large inputs would saturate the gates, and hide the mixing."""
    return torch.tanh(leaf) if leaf.is_floating_point() else leaf
