"""Notices, before each replay, that something which the recording relies on has been changed."""

from collections.abc import Iterable
from operator import attrgetter, getitem, is_
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as all_modules

from keelrl._capture._reach import Link, Reach, is_empty

_HOOKS = "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"
_GLOBAL_HOOKS = [getattr(all_modules, f"_global{name}", {}) for name in _HOOKS]
_KNOWN_CODE = "keelrl.", "torch.nn."
_MEMBERS = "_parameters", "_buffers", "_modules"
_SETTINGS = {bool, int, float, str, tuple, type(None)}

_facts = attrgetter("requires_grad", "shape", "dtype")
_gradient = attrgetter("grad")
_tensor_hooks = attrgetter("_backward_hooks"), attrgetter("_post_accumulate_grad_hooks")


def layout(tensors: list[Tensor]) -> list[list[Any]]:
    """Where the values of `tensors` lie, and how. `.data = ...` and `module.to` change that."""
    return [list(map(read, tensors)) for read in (Tensor.data_ptr, Tensor.stride, _facts)]


def module_settings(modules: list[nn.Module]) -> list[Link]:
    """Such as `training`, a dropout's `p`, an activation function, and a bias that is None."""
    settings = [
        Link(vars(module), name, value)
        for module in modules
        for name, value in vars(module).items()
        if type(value) in _SETTINGS or callable(value)
        if name[0] != "_" and not name.endswith("_features")
    ]
    members = _dicts(modules, _MEMBERS)
    return settings + [Link(of, name, None) for of in members for name in of if of[name] is None]


def hooks_of(tensors: list[Tensor]) -> list[dict[int, Any]]:
    return [hooks for read in _tensor_hooks for hooks in map(read, tensors) if hooks]


def unknown_code(reach: Reach) -> str | None:
    """What might run beside keelrl's modules and torch.nn's, if anything."""
    for module in reach.of_kind(nn.Module):
        kind = type(module)
        if not kind.__module__.startswith(_KNOWN_CODE) or any(map(callable, _overrides(module))):
            return f"{kind.__name__} is a module of your own"
        if any(getattr(module, name) for name in _HOOKS) or any(_GLOBAL_HOOKS):
            return f"a {kind.__name__} has a hook"
    return "a parameter has a hook" if hooks_of(reach.of_kind(Tensor)) else None


def _overrides(module: nn.Module) -> list[Any]:
    """Functions that were put on the instance, but for those of keelrl's own and torch's."""
    return [
        value
        for value in vars(module).values()
        if not isinstance(value, type)
        and str(getattr(value, "__module__", "")).partition(".")[0] not in ("keelrl", "torch")
    ]


def _dicts(modules: list[nn.Module], names: tuple[str, ...]) -> list[dict[Any, Any]]:
    """Those of a scripted module are no dicts."""
    found = (vars(module).get(name) for module in modules for name in names)
    return [value for value in found if isinstance(value, dict)]


class Guard:
    def __init__(
        self,
        reach: Reach,
        settings: list[Link],
        tensors: Iterable[Tensor] = (),
        others: Iterable[object] = (),
    ) -> None:
        """Watches all the modules in `reach`, and the ways to `tensors` and `others`."""
        modules = reach.of_kind(nn.Module)
        self._tensors = list(tensors)
        self._layout = layout(self._tensors)
        links = reach.links_to([*modules, *self._tensors, *others])
        self._items, self._attributes = (
            _columns([link for link in links + settings if link.is_attribute == is_attribute])
            for is_attribute in (False, True)
        )
        holders = {id(link.holder): link.holder for link in links}
        self._containers = [holders[key] for key in holders.keys() & reach.containers]
        self._containers += [vars(module) for module in modules]  # in case of a new `forward`
        self._containers += [
            members for members in _dicts(modules, _MEMBERS) if id(members) not in holders
        ]
        self._containers += [link.value for link in settings if is_empty(link.value)]
        self._lengths = list(map(len, self._containers))
        self._hooks = [*_GLOBAL_HOOKS, *_dicts(modules, _HOOKS)]
        self._learned = [tensor for tensor in reach.of_kind(Tensor) if tensor.requires_grad]
        self._hook_ids = self._hooks_now()
        self._leaves: list[Tensor] = []
        self._without_gradient: list[bool] = []

    def watch_gradients(self, gradients: list[Link], read: list[Link]) -> None:
        """Which tensors start without a `.grad`, and that the gradients in `read` stay the same."""
        self._leaves = [link.holder for link in gradients]
        self._without_gradient = [link.value is None for link in gradients]
        for column, more in zip(self._attributes, _columns(read), strict=True):
            column.extend(more)

    def holds(self) -> bool:
        (holders, keys, values), (owners, names, attributes) = self._items, self._attributes
        try:
            return (
                list(map(len, self._containers)) == self._lengths
                and all(map(is_, map(getitem, holders, keys), values))
                and all(map(is_, map(getattr, owners, names), attributes))
                and layout(self._tensors) == self._layout
                and self._hooks_now() == self._hook_ids
                and [g is None for g in map(_gradient, self._leaves)] == self._without_gradient
            )
        except (LookupError, AttributeError, ValueError):  # deleted
            return False

    def _hooks_now(self) -> list[list[int]]:
        hooks = *filter(None, self._hooks), *hooks_of(self._learned)
        return list(map(list, hooks))


def _columns(links: list[Link]) -> tuple[list[Any], ...]:
    return tuple([link[column] for link in links] for column in range(3))


def hyperparameters(optimizer: torch.optim.Optimizer) -> list[dict[str, Any]]:
    """The Python values that its step bakes into a recording."""
    return [
        {name: v for name, v in group.items() if name != "params" and not isinstance(v, Tensor)}
        for group in optimizer.param_groups
    ]
