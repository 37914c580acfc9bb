"""What a sweep may vary. All of it is checked before anything is trained."""

import json
import os
from collections.abc import Mapping, Set
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from keelrl._support import Setting, unknown_name
from keelrl.algorithms import ALGORITHMS
from keelrl.training import (
    ENV_SETTINGS,
    AlgorithmSource,
    Plan,
    checked_settings,
    declared_settings,
    read_toml,
    with_settings,
)

_KEYS = "low", "high", "log", "step"
_MOST_CHOICES = 1000
_EXAMPLE = "Write {low = 1e-5, high = 1e-2, log = true}, or a list of choices such as [64, 128]."
# Trials that differ in these would not be scored alike.
_NOT_SEARCHED = {"seed", "steps", "eval_every", "eval_episodes", "eval_opponent", *ENV_SETTINGS}
_NOT_SEARCHED |= {"dataset", "init_from"}


@dataclass(frozen=True)
class Choices:
    values: list[Any]

    def suggest(self, trial: Any, name: str) -> Any:
        if not any(isinstance(value, (list, tuple)) for value in self.values):
            return trial.suggest_categorical(name, self.values)
        return json.loads(trial.suggest_categorical(name, list(map(json.dumps, self.values))))

    def to_json(self) -> Any:
        return json.loads(json.dumps(self.values))


@dataclass(frozen=True)
class Range:
    low: float
    high: float
    log: bool = False
    step: float | None = None

    @property
    def values(self) -> list[Any]:
        return [self.low, self.high]

    def suggest(self, trial: Any, name: str) -> Any:
        if isinstance(self.low, int):
            return trial.suggest_int(name, self.low, self.high, log=self.log, step=self.step or 1)
        return trial.suggest_float(name, self.low, self.high, log=self.log, step=self.step)

    def to_json(self) -> Any:
        return {key: value for key, value in vars(self).items() if value is not None}


Space = dict[str, Choices | Range]


def read_space(given: Any, plan: Plan, fixed: Set[str]) -> Space:
    """From a file or a dict, or the algorithm's default. `fixed` are the user's own settings."""
    if given is None:
        return _default_space(plan, fixed)
    if isinstance(given, Mapping):
        return _checked(given, plan, fixed)
    if not isinstance(given, (str, os.PathLike)):
        raise TypeError(f"space must be a TOML file or a dict, but it is {given!r}.")
    table = read_toml(path := Path(given).expanduser(), kind="space", advice=_EXAMPLE)
    try:
        return _checked(table, plan, fixed)
    except (TypeError, ValueError) as error:
        raise type(error)(f"{path}: {error}") from None


def _default_space(plan: Plan, fixed: Set[str]) -> Space:
    tables = read_toml(Path(__file__).with_name("spaces.toml"))
    names = {kind: name for name, kind in ALGORITHMS.items() if name in tables}
    base = next((names[kind] for kind in plan.algorithm.kind.__mro__ if kind in names), "other")
    free = declared_settings(plan.algorithm).keys() - fixed
    if not (table := {name: entry for name, entry in tables[base].items() if name in free}):
        raise ValueError("The settings fix all of the default space. Give another with --space.")
    return _checked(table, plan, fixed)


def _checked(table: Mapping[str, Any], plan: Plan, fixed: Set[str]) -> Space:
    if not table:
        raise ValueError(f"The space names no setting. After a setting's name and =: {_EXAMPLE}")
    space: Space = {}
    for key, entry in table.items():
        if (name := str(key).replace("-", "_")) in space:
            raise ValueError(f"The space has {name} twice. Remove one.")
        setting = _setting(name, plan.algorithm, fixed)
        if isinstance(entry, Mapping):
            space[name] = _range(entry, setting)
        elif isinstance(entry, (list, tuple)) and 0 < len(entry) <= _MOST_CHOICES:
            space[name] = _choices(entry, setting)
        else:
            raise ValueError(
                f"{name} is {str(entry)[:80]} in the space. {_EXAMPLE} It may have from 1 to "
                f"{_MOST_CHOICES:,}. To fix a setting, give it as a flag or in a config file."
            )
    first = {name: dimension.values[0] for name, dimension in space.items()}
    for name, dimension in space.items():
        for value in dimension.values:  # a config may have limits that depend on its other fields
            with_settings(plan, first | {name: value})
    return space


def _setting(name: str, algorithm: AlgorithmSource, fixed: Set[str]) -> Setting:
    if name not in (declared := declared_settings(algorithm)):
        checked_settings(algorithm, {name: None})  # which refuses it, with the nearest name
    if name in _NOT_SEARCHED - algorithm.own_settings:
        raise ValueError(f"{name} must be the same in all trials. Take it out of the space.")
    if name in fixed:
        raise ValueError(f"{name} is both in the space and set to one value. Remove one of them.")
    return declared[name]


def _choices(entry: Any, setting: Setting) -> Choices:
    if setting.container and not any(isinstance(each, (list, tuple, str)) for each in entry):
        raise TypeError(
            f"{setting.name} is itself a list, so its choices are a list of lists, "
            "such as [[64, 64], [256, 256]]."
        )
    return Choices([setting.checked(value) for value in entry])


def _range(entry: Mapping[str, Any], setting: Setting) -> Range:
    name = setting.name
    if setting.container or setting.choices or setting.kind not in (int, float):
        raise ValueError(f"{name} takes no range. Give a list of choices.")
    for key in entry:
        if key not in _KEYS:
            raise ValueError(f"{name}: {unknown_name('key of a range', str(key), _KEYS)}")
    if entry.get("low") is None or entry.get("high") is None:
        raise ValueError(f"The range of {name} needs low and high. {_EXAMPLE}")
    low, high, log = setting.checked(entry["low"]), setting.checked(entry["high"]), entry.get("log")
    if not low < high:
        raise ValueError(f"The range of {name} is from {low} to {high}. Make low less than high.")
    if not isinstance(log, bool | None):
        raise TypeError(f"log must be true or false, but for {name} it is {log!r}.")
    if log and low <= 0:
        raise ValueError(f"The range of {name} is logarithmic, so low must be above 0.")
    if (step := entry.get("step")) is not None:
        spacing = Setting(
            name=f"The step of {name}",
            kind=setting.kind,
            container=None,
            is_optional=False,
            default=None,
            above=0,
            at_most=high - low,
        )
        if log:
            raise ValueError(f"The range of {name} has both log and step. Remove one.")
        step = spacing.checked(step)
    return Range(low, high, bool(log), step)
