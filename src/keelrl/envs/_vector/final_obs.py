"""The last observation of an episode, where the environment is reset within the same step."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from keelrl import tree
from keelrl._arrays import to_numpy
from keelrl.envs._infos import FINAL_OBS_KEYS, entry_of
from keelrl.envs._tensors import copied
from keelrl.records import Array
from keelrl.tree import Tree

GIVE_FINAL_OBS = "Put a copy of each ended episode's last observation in info['final_obs']."


def final_key(info: Any) -> str | None:
    return next((key for key in FINAL_OBS_KEYS if entry_of(info, key) is not None), None)


def put_final_obs(
    info: Any, ended: Array, into: Tree, convert: Callable[[Any, tuple[int, ...]], Tree]
) -> Array:
    """Write those that `info` holds to their rows, and return which rows these are."""
    if (key := final_key(info)) is None:
        return np.zeros_like(ended)
    final, found = entry_of(info, key), ended.copy()
    if isinstance(info, Mapping) and f"_{key}" in info:
        found &= np.asarray(to_numpy(info[f"_{key}"]), np.bool_)
    if is_one_an_environment(final):
        found &= [each is not None for each in final]
        for index in np.flatnonzero(found):
            tree.put(into, index, convert(final[index], ()))
    else:
        tree.put(into, found, tree.take(convert(final, ended.shape), found))
    return found


def final_arrays(info: Any) -> list[Array]:
    """The arrays that hold them, and not copies, so that later changes show."""
    final = entry_of(info, key) if (key := final_key(info)) else []
    parts = final if is_one_an_environment(final) else [final]
    leaves = (to_numpy(leaf) for part in parts for leaf in tree.leaves(part))
    return [leaf for leaf in leaves if isinstance(leaf, np.ndarray)]


def is_one_an_environment(final: Any) -> bool:
    return isinstance(final, list) or (isinstance(final, np.ndarray) and final.dtype == object)


class KeepsItsEnding:
    """Stands in for an environment whose reset may overwrite what its last step returned."""

    def __init__(self, env: Any) -> None:
        self._env, self._step = env, env.step

    def step(self, action: Any) -> tuple[Any, ...]:
        obs, reward, terminated, truncated, info = self._step(action)
        if terminated or truncated:
            obs = copied(obs)
            info = {k: v.copy() if type(v) is np.ndarray else v for k, v in info.items()}
        return obs, reward, terminated, truncated, info

    def __getattr__(self, name: str) -> Any:
        return getattr(self._env, name)


def keep_endings(env: Any, _: None) -> None:
    """For an environment in a process of its own, where nothing else will see the change."""
    if not isinstance(getattr(env.step, "__self__", None), KeepsItsEnding):
        env.step = KeepsItsEnding(env).step
