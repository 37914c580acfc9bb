"""The text that names a factory in a module, or an entry of PettingZoo's registry."""

import pkgutil
import re
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from keelrl._support import (
    UnknownSourceError,
    import_module,
    install_command,
    nearest_name,
    unknown_name_in,
)

_VERSIONED = re.compile(r"(.+)[-_]v(\d+)")
_FACTORIES = ("parallel_env", "env")  # the first is faster, where a game has both
_KINDS = ("parallel", "aec")
# The package that registers each namespace.
_PACKAGES = dict.fromkeys(("atari", "butterfly", "classic", "sisl"), "pettingzoo") | {"mpe": "mpe2"}


@dataclass(frozen=True, slots=True)
class Named:
    """What a text stands for.

    Attributes:
        name: The text in full, with its version and the module to import.
        task: As in "simple_spread_v4", if the name has a version.
    """

    name: str
    label: str
    task: str | None
    factory: Callable[..., Any]


def find_named(text: str) -> Named | None:
    """For `module:factory`, a game's own module, or a registered id. None for other text."""
    module, _, name = text.rpartition(":")
    if module and name.isidentifier():
        found = _imported(module, text)
        if callable(getattr(found, name, None)):
            return _in_module(module, name)
        if any(callable(getattr(found, each, None)) for each in _FACTORIES):
            raise ValueError(f"{module} has no such factory. {unknown_name_in(found, name)}")
    is_path = all(part.isidentifier() for part in name.split("."))
    if not module and is_path and "." in name:
        found = _imported(name)
        if factory := next((each for each in _FACTORIES if hasattr(found, each)), None):
            return _in_module(name, factory)
        raise ValueError(
            f"The module {name} has neither parallel_env nor env. Name the function that makes "
            f"the environment, as in {name}:make_env"
        )
    named = find_registered(name, module)
    if named is None and not module and name.isidentifier() and _task(name):
        raise UnknownSourceError(
            f"Unknown environment {name!r}. Name a PettingZoo game with its package, as in "
            f"mpe2.{name} or pettingzoo.classic.{name}. Gymnasium's ids end as in CartPole-v1."
        )
    return named


def find_registered(env_id: str, module: str = "") -> Named | None:
    """An id in PettingZoo's registry. Its older releases have none."""
    if not module and (module := _PACKAGES.get(env_id.rpartition("/")[0], "")):
        _imported(module, env_id)
    pettingzoo = sys.modules.get("pettingzoo")
    registries = {kind: getattr(pettingzoo, f"{kind}_registry", {}) for kind in _KINDS}
    base, version = _split(env_id)
    # A stable sort, so that a game which has both interfaces is played in parallel.
    matches = sorted(
        ((kind, key) for kind in _KINDS for key in registries[kind] if _split(key)[0] == base),
        key=lambda match: -(_split(match[1])[1] or 0),
    )
    for kind, key in matches:
        if version in (None, _split(key)[1]):
            task = _task(key.rpartition("/")[2])
            factory = partial(_make_registered, kind, registries[kind][key])
            return Named(f"{module}:{key}" if module else key, task or base, task, factory)
    if matches:
        raise ValueError(f"Unknown environment {env_id!r}. Did you mean {matches[0][1]!r}?")
    namespace = env_id.rpartition("/")[0]
    known = [key for key in registries["aec"] if namespace and key.startswith(f"{namespace}/")]
    if known:
        nearest = nearest_name(env_id, known)
        advice = f"Did you mean {nearest!r}?" if nearest else f"Choose from: {', '.join(known)}."
        raise UnknownSourceError(f"Unknown environment {env_id!r}. {advice}")
    return None


def _in_module(module: str, factory: str) -> Named:
    last = module.rpartition(".")[2]
    task = _task(last) if factory in (*_FACTORIES, "raw_env") else None
    return Named(f"{module}:{factory}", last, task, partial(_make_from, module, factory))


def _make_from(module: str, factory: str, /, **arguments: Any) -> Any:
    return getattr(_imported(module), factory)(**arguments)


def _make_registered(kind: str, spec: Any, /, **arguments: Any) -> Any:
    return _imported("pettingzoo").make(kind, spec, **arguments)


def _imported(module: str, text: str = "") -> Any:
    try:
        return import_module(module, text or module)
    except UnknownSourceError as error:
        package, _, name = module.rpartition(".")
        if (top := module.partition(".")[0]) in _PACKAGES.values() and top not in sys.modules:
            message = f"{text or module} needs {top}. Run: {install_command(top)}"
            raise ImportError(message) from error
        # Each release of a game's package keeps only its newest version.
        others = pkgutil.iter_modules(getattr(sys.modules.get(package), "__path__", []))
        if nearest := nearest_name(name, [each.name for each in others if _task(each.name)]):
            raise UnknownSourceError(
                f"{package} has no module {name}. Did you mean '{package}.{nearest}'?"
            ) from None
        raise


def _split(name: str) -> tuple[str, int | None]:
    match = _VERSIONED.fullmatch(name)
    return (match[1], int(match[2])) if match else (name, None)


def _task(name: str) -> str | None:
    base, version = _split(name)
    return None if version is None else f"{base}_v{version}"
