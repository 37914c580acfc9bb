"""Tells a user's own setting from a new default for keelrl's, where both have one name.

People wrote their own `target_kl` before keelrl had one, and must not get ours on top of it.
"""

import inspect
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import is_dataclass
from functools import cache, cached_property
from types import CodeType, FunctionType, ModuleType
from typing import Any

from keelrl._support import Setting, Settings, capability, is_ours, settings_of

_LIBRARIES = {"keelrl", "torch", "numpy", "gymnasium", *sys.stdlib_module_names}


def inherited_setting(algorithm: Any, name: str) -> Any:
    """The config's `name`, or keelrl's default if a subclass has a setting of its own by that name.

    A built-in algorithm reads a setting this way if subclasses may have added it before keelrl did.
    """
    config = algorithm.config
    hidden = _hidden(type(algorithm), type(config), name)  # type: ignore[arg-type]
    return getattr(config, name) if hidden is None else hidden.default


def delegated(algorithm: Any, name: str) -> Any:
    """The value of a setting that the base classes act on, or False if that is not theirs to do."""
    config = algorithm.config
    return not handles_itself(type(algorithm), type(config), name) and capability(config, name)


def handles_itself(kind: type, config: type, name: str) -> bool:
    """Whether a user's config declares this field, and the code of their classes reads it."""
    if not any(name in inspect.get_annotations(b) for b in config.__mro__ if not is_ours(b)):
        return False
    return any(name in _names_in(each.__code__) for each in _functions_behind([kind, config]))


@cache
def _hidden(kind: type, config: type, name: str) -> Setting | None:
    bases = (base for base in config.__mro__ if issubclass(base, Settings) and is_ours(base))
    ours = next((each[name] for each in map(settings_of, bases) if name in each), None)
    if ours is None:
        return None
    theirs = settings_of(config).get(name, ours)
    differs = (theirs.kind, theirs.about) != (ours.kind, ours.about)
    return ours if differs or handles_itself(kind, config, name) else None


def _functions_behind(waiting: list[Any]) -> Iterator[FunctionType]:
    """The methods of these classes, and whatever of the user's those refer to."""
    seen = set()
    while waiting:
        if id(each := waiting.pop()) in seen:
            continue
        seen.add(id(each))
        if isinstance(each, (staticmethod, classmethod)):
            waiting.append(each.__func__)
        elif isinstance(each, (property, cached_property)):
            waiting.append(each.fget if isinstance(each, property) else each.func)
        elif isinstance(each, (type, FunctionType)) and _is_users(each.__module__):
            if isinstance(each, FunctionType):
                yield each
            waiting += _members_of(each) if isinstance(each, type) else _referred_to_by(each)
        elif callable(each):  # a decorator's work, such as that of `keelrl.capture`
            waiting.append(getattr(each, "__dict__", {}).get("__wrapped__"))


def _members_of(kind: type) -> Iterator[Any]:
    yield from kind.__bases__
    for name, member in vars(kind).items():
        if not (is_dataclass(kind) and name.startswith("__")):  # which name every field
            yield member


def _referred_to_by(function: FunctionType) -> Iterator[Any]:
    names = set(_names_in(function.__code__))
    found = [function.__globals__.get(name) for name in names]
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # it is empty
            found.append(cell.cell_contents)
    for module in [each for each in found if isinstance(each, ModuleType)]:
        found += map(vars(module).get, names)
    yield from (*found, vars(function).get("__wrapped__"))


def _names_in(code: CodeType) -> Iterator[str]:
    """Those of attributes and globals, and its texts, which `getattr` may be given."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)
        elif isinstance(constant, str):
            yield constant


def _is_users(module: str | None) -> bool:
    return str(module).partition(".")[0] not in _LIBRARIES
