"""Reads the entries that were asked for from `info`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from keelrl import tree
from keelrl._arrays import to_numpy
from keelrl.records import Array

# Gymnasium's, then its name before version 1.0, then that of Stable-Baselines3.
FINAL_OBS_KEYS = ("final_obs", "final_observation", "terminal_observation")


class Info(dict[str, Any]):
    """Entries that hold zeros where a key was not reported, and that know where it was.

    Attributes:
        reported: By key, flags for each environment, or for each agent of each. Where none
            reported it, they may be zeros without an axis of agents.
    """

    def __init__(self, values: Any = (), reported: Any = ()) -> None:
        """Like any dict, it can be made from its items alone, as `dataclasses.asdict` does."""
        super().__init__(values)
        self.reported = dict(reported)


def map_info(function: Callable[[Any], Any], info: dict[str, Any]) -> dict[str, Any]:
    values: dict[str, Any] = tree.map_leaves(function, dict(info))
    if not isinstance(info, Info):
        return values
    return Info(values, tree.map_leaves(function, info.reported))


def gathered_info(infos: Sequence[Any], keys: Sequence[str]) -> Info:
    """From one `info` for each environment, or for each agent."""
    values = {key: batch_info(infos, key) for key in keys}
    return Info(values, {key: _batch_flags(infos, key) for key in keys})


def batch_info(infos: Sequence[Any], key: str) -> Array:
    """One entry for each environment, with zeros where it did not report `key`."""
    found = {index: to_numpy(info[key]) for index, info in enumerate(infos) if info and key in info}
    absent = np.zeros_like(next(iter(found.values()), 0.0))[()]
    rows = [found.get(index, absent) for index in range(len(infos))]
    try:
        return np.array(rows)
    except ValueError:  # their shapes differ
        return np.fromiter(rows, object)


def flags_of(info: Any, key: str) -> Any:
    """Who reported `key`, from a vector environment's `info` in either form. It may be one bool."""
    if key not in keys_of(info):
        return False
    return info.get(f"_{key}", True) if isinstance(info, Mapping) else _batch_flags(info, key)


def keys_of(info: Any) -> set[Any]:
    """Those of a vector environment's `info`, which is one dict or a dict an environment."""
    if isinstance(info, Mapping):
        return set(info)
    return {key for each in (() if info is None else info) if each for key in each}


def entry_of(info: Any, key: str) -> Any:
    """From `info` in either form. A list holds None for environments without the key."""
    if isinstance(info, Mapping):
        return info.get(key)
    return [each.get(key) if each else None for each in info] if key in keys_of(info) else None


def column_of(info: Any, key: str, num_envs: int) -> Array | None:
    """An entry of `info` in either form, as `batch_info` gives it, or None if there is none."""
    if key not in keys_of(info):
        return None
    if not isinstance(info, Mapping):
        return batch_info(info, key)
    if isinstance(info[key], Mapping):
        part = {name: info[name] for name in (key, f"_{key}") if name in info}
        return batch_info([_row(part, index) for index in range(num_envs)], key)
    return np.array(to_numpy(info[key]))


def _batch_flags(infos: Sequence[Any], key: str) -> Array:
    def own(info: Any) -> Any:
        return info.reported.get(key, True) if isinstance(info, Info) else True

    return batch_info([{key: own(info)} if info and key in info else None for info in infos], key)


def _row(info: Mapping[str, Any], index: int) -> dict[str, Any]:
    row = {}
    for key, value in info.items():
        if f"_{key}" in info and not info[f"_{key}"][index]:
            continue
        if not (str(key).startswith("_") and key[1:] in info):
            is_batched = np.ndim(value := to_numpy(value)) > 0
            part = value[index] if is_batched else value
            row[key] = _row(value, index) if isinstance(value, Mapping) else part
    return row
