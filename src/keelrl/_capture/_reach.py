"""Finds the tensors, modules and generators that a function can reach, and by which links."""

import argparse
import gc
import random
import sys
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from functools import cache, partial
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from keelrl._capture._noise import DeviceRng

GENERATORS = np.random.Generator, np.random.RandomState, random.Random, torch.Generator
_ATOMS = {bool, int, float, str, bytes, type(None)}
_CACHE = type(cache(id))
_OPAQUE = {"numpy", "numba", "llvmlite", "gymnasium", "_pytest", *sys.stdlib_module_names}
_OPAQUE.discard("test")  # more often a script of the user's
_LIBRARIES = {"torch", "keelrl", *_OPAQUE}  # whose globals and classes hold no tensor of a user's
_LONGEST_CONTAINER = 4096  # a longer one is data, which would take too long to look through
_MOST_OBJECTS = 100_000
_MODULE_STATE = frozenset(vars(nn.Module()))


class Link(NamedTuple):
    """`holder[key]` is `value`, or else the attribute `key` is."""

    holder: Any
    key: Any
    value: Any
    is_attribute: bool = False

    def holds(self) -> bool:
        try:
            now = getattr(self.holder, self.key) if self.is_attribute else self.holder[self.key]
        except (LookupError, AttributeError, ValueError):  # deleted
            return False
        return now is self.value


class Reach:
    """
    Attributes:
        containers: Of the objects, the lists and dicts, as against namespaces.
        names: The globals and attributes that the user's functions mention.
    """

    def __init__(self, roots: Iterable[object]) -> None:
        self.objects: dict[int, Any] = {}
        self.containers: set[int] = set()
        self.names: set[str] = set()
        self._vacant: list[Link] = []
        self._ways_to: dict[int, list[tuple[int, Link | None]]] = defaultdict(list)
        waiting: deque[tuple[Any, tuple[str, ...]]] = deque((root, ()) for root in roots)
        visits: set[object] = set()
        while waiting and len(self.objects) < _MOST_OBJECTS:
            holder, names = waiting.popleft()
            # A Python module is seen again for each function's attributes.
            visit = (id(holder), names) if issubclass(type(holder), ModuleType) else id(holder)
            if visit in visits:
                continue
            visits.add(visit)
            self.objects[id(holder)] = holder
            if type(holder) is FunctionType:
                names = _names_in(holder.__code__)
                self.names.update(names if _is_users(holder) else ())
            for child in self._children(holder, names):
                link, value = (child, child.value) if type(child) is Link else (None, child)
                if type(value) not in _ATOMS:
                    self._ways_to[id(value)].append((id(holder), link))
                    waiting.append((value, names))
                if link and (value is None or is_empty(value)):
                    self._vacant.append(link)

    def of_kind(self, kind: Any) -> list[Any]:
        return [value for value in self.objects.values() if issubclass(type(value), kind)]

    def vacancies(self) -> list[Link]:
        """The variables that are None or empty, where the user's code may find a tensor later."""
        return [link for link in self._vacant if link.key in self.names or link.is_attribute]

    def links_to(self, targets: Iterable[object]) -> list[Link]:
        """Every link on any way to one of `targets`."""
        links = (link for _, link in self._ways(targets))
        return list({(id(link.holder), id(link.key)): link for link in links}.values())

    def bindings(self, kind: Any) -> set[tuple[int, Any, int]]:
        """The ways to all of this kind, to compare with those of another time."""
        return {(owner, link.key, id(link.value)) for owner, link in self._ways(self.of_kind(kind))}

    def _ways(self, targets: Iterable[object]) -> Iterator[tuple[int, Link]]:
        waiting = [id(target) for target in targets]
        seen = set(waiting)
        while waiting:
            for owner, link in self._ways_to.get(waiting.pop(), ()):
                if link is not None:
                    yield owner, link
                if owner not in seen:
                    seen.add(owner)
                    waiting.append(owner)

    def _children(self, holder: Any, names: tuple[str, ...]) -> Iterator[Any]:
        """Links for what can be rebound, and the values themselves for what cannot."""
        kind = type(holder)
        if kind is DeviceRng:
            yield Link(vars(holder), "generator", holder.generator)
        if issubclass(kind, (np.ndarray, *GENERATORS)):
            return
        if issubclass(kind, Tensor):
            yield from filter(None, (vars(holder), holder._backward_hooks))
        elif issubclass(kind, (dict, list, deque, tuple)):
            if len(holder) > _LONGEST_CONTAINER:
                return
            self.containers.add(id(holder))
            if isinstance(holder, tuple):
                yield from holder
            else:
                items = dict.items(holder) if isinstance(holder, dict) else enumerate(holder)
                yield from [Link(holder, key, value) for key, value in items]
            if _package(kind.__module__) not in _OPAQUE:  # a subclass, which may hold more
                yield from _held_by_object(holder)
        elif kind is FunctionType:
            yield from _held_by_function(holder, names)
        elif kind is MethodType:
            yield from (holder.__self__, holder.__func__)
        elif kind is partial:
            yield from (holder.func, holder.args, holder.keywords)
        elif kind is _CACHE:
            yield from gc.get_referents(holder)
        elif kind in (staticmethod, classmethod, property):
            yield holder.fget if kind is property else holder.__func__
        elif issubclass(kind, ModuleType):
            if _package(holder.__name__) not in _LIBRARIES:
                yield from _links_in(vars(holder), names)
        elif issubclass(kind, type):
            if _package(holder.__module__) not in _LIBRARIES:
                yield from holder.__bases__
                yield from [Link(vars(holder), *item) for item in vars(holder).items()]
        elif (
            kind in (SimpleNamespace, argparse.Namespace)
            or _package(kind.__module__) not in _OPAQUE
        ):
            yield from _held_by_object(holder)


def is_empty(value: object) -> bool:
    return type(value) in (list, dict, deque) and not value


def _held_by_function(function: FunctionType, names: tuple[str, ...]) -> Iterator[Any]:
    for cell in function.__closure__ or ():
        try:
            yield Link(cell, "cell_contents", cell.cell_contents, is_attribute=True)
        except ValueError:  # not assigned yet
            continue
    yield from (function.__defaults__, function.__kwdefaults__)
    if _is_users(function):
        yield from _links_in(function.__globals__, names)


def _is_users(function: FunctionType) -> bool:
    return _package(function.__globals__.get("__name__")) not in _LIBRARIES


def _held_by_object(holder: Any) -> Iterator[Any]:
    kind: Any = type(holder)
    if getattr(kind, "_hides_state_from_capture", False):
        yield holder.__wrapped__
        return
    yield kind
    if kind.__dictoffset__:
        attributes = vars(holder)
        is_module = isinstance(holder, nn.Module)
        for name, value in list(attributes.items()):
            if is_module and name in _MODULE_STATE:  # which torch changes only in place
                if value and isinstance(value, dict):
                    yield value
            else:
                yield Link(attributes, name, value)
    for name in _slots(kind):
        if hasattr(holder, name):
            yield Link(holder, name, getattr(holder, name), is_attribute=True)


def _links_in(namespace: dict[str, Any], names: tuple[str, ...]) -> list[Link]:
    return [Link(namespace, name, namespace[name]) for name in names if name in namespace]


def _names_in(code: CodeType) -> tuple[str, ...]:
    inner = (_names_in(part) for part in code.co_consts if isinstance(part, CodeType))
    return (*code.co_names, *(name for names in inner for name in names))


def _package(module: object) -> str:
    return str(module).partition(".")[0]


@cache
def _slots(kind: type) -> list[str]:
    declared = (vars(base).get("__slots__", ()) for base in kind.__mro__)
    names = (name for slots in declared for name in ([slots] if isinstance(slots, str) else slots))
    return [name for name in names if not name.startswith("__")]
