"""The settings that say what a run's environments are, as text for config.toml and as sources.

An object that no text can stand for is stored as a placeholder, `<Name>`, and must be given again.
"""

import math
import re
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from keelrl.envs import EnvSource, read_arguments, read_wrappers, write_value, write_wrapper

ENV_SETTINGS = "env_kwargs", "wrappers", "eval_env", "eval_env_kwargs"
_ARGUMENTS = {"env_kwargs", "eval_env_kwargs"}
_PLACEHOLDER = re.compile(r"(\w+=)?<[^<>]*>")
_FLAGS = {"wrappers": "--wrapper file.py:Name", "eval_env": "--eval-env file.py:name"}


@dataclass(frozen=True)
class Sources:
    """Where a run trains, and where it is evaluated if that is elsewhere."""

    training: EnvSource
    evaluation: EnvSource | None


def updated(stored: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """Those of `ENV_SETTINGS` that are `given`, as stored. Arguments join the earlier ones."""
    changes = {name: as_stored(name, given[name]) for name in ENV_SETTINGS if name in given}
    for name in changes.keys() & _ARGUMENTS:
        entries = (*as_stored(name, stored.get(name)), *changes[name])
        changes[name] = tuple({_key(entry): entry for entry in entries}.values())
    return changes


def as_stored(name: str, value: Any) -> Any:
    """One of `ENV_SETTINGS`, as config.toml holds it."""
    if value is None:
        return None if name == "eval_env" else ()
    if _placeholders(value):
        return value
    if name == "eval_env":
        return EnvSource.of(value).name or _placeholder(value)
    if name == "wrappers":
        return tuple(write_wrapper(each) or _placeholder(each) for each in read_wrappers(value))
    arguments = read_arguments(value, name).items()
    return tuple(f"{key}={write_value(each) or _placeholder(each)}" for key, each in arguments)


def sources_for(env: EnvSource, stored: Mapping[str, Any], given: Mapping[str, Any]) -> Sources:
    """From a run's settings, and from the values that were `given` for any of `ENV_SETTINGS`."""
    kwargs, wrappers, other, other_kwargs = (usable(name, stored, given) for name in ENV_SETTINGS)
    repeat = stored.get("action_repeat", 1)
    training = env.customized(kwargs, wrappers).adapted(action_repeat=repeat)
    if other is None and not other_kwargs:
        return Sources(training, None)
    if other is None:
        evaluation = env.customized(kwargs | other_kwargs, wrappers)
    else:
        evaluation = EnvSource.of(other)
        if evaluation.is_same_instance(env):
            raise ValueError(
                "eval_env is the very environment that is trained in, so evaluations would end "
                "its episodes. Make a second one, or give an id or a factory."
            )
        evaluation = evaluation.customized(other_kwargs, wrappers if evaluation.name else ())
    return Sources(training, evaluation)


def changed_time_limit(env: EnvSource, stored: Mapping[str, Any]) -> int | None:
    """In the agent's steps, if a run's settings make it another than the id's."""
    entries = [entry for entry in stored["env_kwargs"] if _key(entry) == "max_episode_steps"]
    if not entries and stored["action_repeat"] == 1:
        return None
    limit = getattr(env.customized(entries).registration, "max_episode_steps", None)
    return math.ceil(limit / stored["action_repeat"]) if isinstance(limit, int) else None


def usable(name: str, stored: Mapping[str, Any], given: Mapping[str, Any]) -> Any:
    """A setting's value. Arguments come from their text, so that a resume passes the same."""
    value, original = stored.get(name), given.get(name)
    if _placeholders(original):
        original = None
    if name not in _ARGUMENTS:
        if original is None:
            _refuse_placeholders(name, value)
        return value if original is None else original
    objects = read_arguments(original or (), name)
    again = {_key(entry) for entry in _placeholders(value)} & objects.keys()
    entries = [entry for entry in value or () if _key(entry) not in again]
    _refuse_placeholders(name, entries)
    return read_arguments(entries, name) | {key: objects[key] for key in again}


def warn_of_dropped_wrappers(in_file: Sequence[str], given: Any) -> None:
    """By their bare names, since one may be given again from a file that has moved."""

    def name_of(text: str) -> str:
        return re.split(r"[:.]", re.sub(r"(?s)(?<=\w)\(.*\)\s*$", "", text))[-1].strip("<> ")

    kept = set(map(name_of, as_stored("wrappers", given)))
    if kept and (dropped := [each for each in in_file if name_of(each) not in kept]):
        warnings.warn(
            f"The wrappers that you give replace the config file's, so {dropped[0]} is not used. "
            "To keep it, give it too.",
            RuntimeWarning,
            stacklevel=5,
        )


def _refuse_placeholders(name: str, value: Any) -> None:
    if missing := _placeholders(value):
        flag = f", or with {_FLAGS[name]}" if name in _FLAGS else ""
        raise ValueError(
            f"The run was given {name} with {missing[0]}, an object that a file cannot hold. "
            f"Give it again as {name}={flag}."
        )


def _key(entry: str) -> str:
    return entry.partition("=")[0]


def _placeholder(value: Any) -> str:
    name = getattr(value, "__name__", type(value).__name__)
    return f"<{str(name).strip('<>')}>"


def _placeholders(value: Any) -> list[str]:
    entries = value if isinstance(value, (list, tuple)) else [value]
    return [each for each in entries if isinstance(each, str) and _PLACEHOLDER.fullmatch(each)]
