"""Moves the settings that have a schedule, such as `clip_range` with `clip_range_schedule`.

An algorithm reads them from `self.config` as ever. While it builds and learns, that is a copy with
a tensor in each one's place, so no loss can miss a schedule and one recording serves the whole run.
"""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import is_dataclass
from typing import Any

from keelrl._support import checked_schedule, factor_at, located, settings_of
from keelrl.algorithms._core._own_settings import handles_itself
from keelrl.nn import Dial


class Schedules:
    """
    Attributes:
        of_rate: The learning rates' schedule, or None if they stay. The optimizers hold those.
        dials: The present value of each other setting that changes.
    """

    def __init__(self, algorithm: Any) -> None:
        self._algorithm = algorithm
        self.dials: dict[str, Dial] = {}
        self.read_config()

    def read_config(self) -> None:
        config, chosen = self._algorithm.config, _chosen(self._algorithm)
        chosen.setdefault("learning_rate", "linear" if config.anneal else "constant")
        self._others = {name: each for name, each in chosen.items() if each != "constant"}
        self.of_rate = self._others.pop("learning_rate", None)
        self.dials = {name: self.dials.get(name) or Dial(0) for name in self._others}
        self._config, self._present = config, copy.copy(config)
        self.move_to(0.0, self._algorithm.device)

    def rate_factor(self, progress: float) -> float:
        return 1.0 if self.of_rate is None else factor_at(self.of_rate, progress)

    def move_to(self, progress: float, device: Any) -> None:
        for name, dial in self.dials.items():
            dial.to(device).set(
                getattr(self._config, name) * factor_at(self._others[name], progress)
            )
            object.__setattr__(self._present, name, dial.tensor)

    @contextmanager
    def in_config(self) -> Iterator[None]:
        attributes, config = vars(self._algorithm), self._config
        present = attributes["config"] = self._present if self.dials else config
        try:
            yield
        finally:
            if attributes["config"] is present:
                attributes["config"] = config


def _chosen(algorithm: Any) -> dict[str, Any]:
    """Each schedule that is set, under the name of the setting that it moves."""
    config, chosen = algorithm.config, {}
    for name in _schedule_fields(algorithm):
        if (value := getattr(config, name)) is None:
            continue
        scheduled = name.removesuffix("_schedule")
        chosen[scheduled] = schedule = checked_schedule(name, value)
        if not isinstance(full := getattr(config, scheduled, None), float):
            problem = f"{name} is a Schedule, so its name must be a float setting's and _schedule."
            raise TypeError(located(type(config), problem))
        if full == 0 and schedule != "constant":
            raise ValueError(f"{name} multiplies {scheduled}, which is 0. Set {scheduled} too.")
    return chosen


def _schedule_fields(algorithm: Any) -> Iterator[str]:
    """With any that a user's config has declared again as a str, only to give it a default."""
    config = type(algorithm.config)
    declared = [settings_of(base) for base in config.__mro__ if is_dataclass(base)]
    for name, own in declared[0].items():
        inherited = (each[name] for each in declared if name in each)
        is_inherited = any(each.is_schedule and each.about == own.about for each in inherited)
        if own.is_schedule or (is_inherited and not handles_itself(type(algorithm), config, name)):
            yield name
