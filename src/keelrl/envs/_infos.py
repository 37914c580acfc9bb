"""Reads the entries that were asked for from `info`."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from keelrl._arrays import to_numpy
from keelrl.records import Array

# Gymnasium's, then its name before version 1.0, then that of Stable-Baselines3.
FINAL_OBS_KEYS = ("final_obs", "final_observation", "terminal_observation")


def batch_info(infos: Sequence[Any], key: str) -> Array:
    """One entry for each environment, with zeros where it did not report `key`."""
    found = {index: to_numpy(info[key]) for index, info in enumerate(infos) if info and key in info}
    absent = np.zeros_like(next(iter(found.values()), 0.0))[()]
    return np.array([found.get(index, absent) for index in range(len(infos))])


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
