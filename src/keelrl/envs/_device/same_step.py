"""Simulators that reset within the step, and report the last observations beside the new ones."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from keelrl import tree
from keelrl._arrays import is_tensor, to_device, to_numpy
from keelrl.envs._adapter import unwrapped
from keelrl.envs._device.adapter import SimulatorEnv, is_numeric, where
from keelrl.envs._device.logs import LogMeans
from keelrl.envs._infos import Info, column_of, entry_of, keys_of
from keelrl.envs._masking import IN_INFO, IN_METHOD, lacks_mask, mask_method
from keelrl.envs._simulators import plain
from keelrl.envs._vector.final_obs import GIVE_FINAL_OBS, final_key, is_one_an_environment
from keelrl.envs._vector.wrappers import replaced
from keelrl.records import Step
from keelrl.specs import MASK
from keelrl.tree import Tree

_OVERWRITES = "overwrites the last observation as it resets"


class SameStepEnv(SimulatorEnv):
    """As it stands, this steps a batch with Gymnasium's interface."""

    _final_obs_remedy = GIVE_FINAL_OBS

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._logs = LogMeans()
        self._has_mask_in_info = False
        self._bare: tuple[Tree, Tree] | None = None  # obs and final_obs, under the wrappers
        self._last_final: Tree = None  # held, so that no other tensor gets its memory

    def _start(self, seed: int | None) -> Tree:
        obs, info = self._parts("reset", self._env.reset(seed=seed), ("obs", "info"))
        self._begin(info)
        return obs

    def _begin(self, info: Any) -> None:
        self._logs.skip(self._log_in(info))
        self._has_mask_in_info = isinstance(info, Mapping) and MASK in info

    def _advance(self, actions: Tree) -> tuple[Any, ...]:
        names = "obs", "reward", "terminated", "truncated", "info"
        return self._parts("step", self._step_through_wrappers(actions), names)

    def _step_through_wrappers(self, actions: Tree) -> Any:
        if (base := unwrapped(self._env)) is self._env:
            return self._env.step(actions)
        own_step = base.step

        def noting_step(actions: Tree) -> Any:
            result = own_step(actions)
            final = self._final_in(result[-1])
            self._bare = None if final is None else (plain(result[0]), plain(final))
            return result

        with replaced(base, "step", noting_step):
            return self._env.step(actions)

    def _step(self, actions: Tree) -> Step:
        shown, reward, terminated, truncated, info = self._advance(actions)
        obs, reward = self._own(shown), self._column("reward", reward, torch.float32)
        terminated = self._column("terminated", terminated, torch.bool)
        truncated = self._column("truncated", truncated, torch.bool)
        ended, valued = terminated | truncated, truncated & ~terminated
        self._logs.add(self._log_in(info), ended)
        final_obs = self._before
        if self._is_usable(final := self._final_in(info), shown, valued):
            found = entry_of(info, f"_{final_key(info)}")
            final_obs = self._final_obs(obs, shown, final, found, valued)
        return self._finish(obs, final_obs, reward, terminated, truncated, self._info(info, ended))

    def _final_in(self, info: Any) -> Any:
        key = final_key(info)
        return key and entry_of(info, key)

    def _is_usable(self, final: Any, shown: Tree, valued: Tensor) -> bool:
        """`valued` marks the rows in which it matters."""
        problem = "gives no last observation" if final is None else None
        if self._bare and not problem:
            bare_obs, bare_final = self._bare
            shared = _storages(bare_obs) & _storages(bare_final)
            if shared - (_storages(shown) & _storages(final)):
                problem = _OVERWRITES  # and a wrapper hides in which part
            elif _layout(shown) != _layout(bare_obs) and _layout(final) == _layout(bare_final):
                problem = "a wrapper changes the observations but not extras['final_obs']"
        if problem:
            self._note_lost_final_obs(valued, problem, self._final_obs_remedy)
        return not problem

    def _final_obs(self, obs: Tree, shown: Tree, final: Any, found: Any, valued: Tensor) -> Tree:
        """`final` in the rows that `found` marks, or in all, and otherwise the observation before.

        `obs` is our own copy of `shown`.
        """
        given = final
        if is_one_an_environment(final):
            found, final = [each is not None for each in final], self._stacked(final)
            given = next((each for each in given if each is not None), final)
        final = self._own(tree.map_leaves(self._tensor, plain(final)), "final_obs")
        final = self._unless_overwritten(final, plain(given), obs, _storages(shown), valued)
        if found is None:
            return final
        found = self._column("the mask of final_obs", found, torch.bool)
        problem = "gives no last observation for some episodes"
        self._note_lost_final_obs(valued & ~found, problem, self._final_obs_remedy)
        return where(found, final, self._before)

    def _unless_overwritten(
        self, final: Tree, given: Tree, obs: Tree, shown: set[int], valued: Tensor
    ) -> Tree:
        """Where `given` shares memory and values with the new observation, it has been reset.

        The values from before replace those, which loses nothing if they are constants.
        """

        def intact(own: Tensor, theirs: Any, now: Tensor, before: Tensor) -> Any:
            if shown.isdisjoint(_storages(theirs)):
                return own
            is_lost = _same_rows(own, now)
            matters = valued & is_lost & ~_same_rows(own, before)
            self._note_lost_final_obs(matters, _OVERWRITES, self._final_obs_remedy)
            return where(is_lost, before, own)

        final = tree.map_leaves(intact, final, given, obs, self._before)
        last, self._last_final = self._last_final, given
        if (storages := _storages(given)) and storages == _storages(last):
            # It may be the live state, or a buffer of its own whose values agree by chance.
            self._warn_later(
                "final obs",
                f"{self._describe()} resets within the step, and seems to overwrite the last "
                "observation as it does, so truncated episodes are valued by the next one's "
                f"first. {self._final_obs_remedy}",
                valued & _same_rows(final, obs) & ~_same_rows(final, self._before),
            )
        return final

    def _stacked(self, rows: Any) -> Tree:
        """A batch from Gymnasium's form, which has an observation or None for each environment."""
        batch = tree.copy(self._before)
        for index, row in enumerate(rows):
            if row is not None:
                tree.put(batch, index, tree.map_leaves(self._tensor, plain(row)))
        return batch

    def _tensor(self, value: Any) -> Any:
        return value if is_tensor(value) else to_device(np.asarray(value), self.device)

    def _info(self, info: Any, ended: Tensor) -> dict[str, Any]:
        """An ended environment's own entries may have moved to `final_info`."""
        if not self._info_keys:
            return {}
        final_info = entry_of(info, "final_info")
        now, final = self._entries(info), self._entries(final_info)
        objects = {
            key: self._objects(key, now, final, ended)
            for key in self._info_keys
            if not (is_numeric(now.get(key, 0)) and is_numeric(final.get(key, 0)))
        }
        now, final = ({**each, **dict.fromkeys(objects, 0)} for each in (now, final))
        columns, finals = self._info_of(now), self._info_of(final)
        flags = {key: self._info_flags(info, key) for key in columns}
        for key in keys_of(final_info) & columns.keys():
            others = columns[key] if key in now else torch.zeros_like(finals[key])
            columns[key] = where(ended, finals[key], others)
            flags[key] = where(ended, self._info_flags(final_info, key), flags[key])
        return Info(columns | objects, flags)

    def _objects(self, key: str, now: Any, final: Any, ended: Tensor) -> Any:
        """An array of dicts or text, which no tensor can hold. This waits for the device."""
        values, finals = (column_of(each, key, self.num_envs) for each in (now, final))
        if values is None or finals is None:
            return finals if values is None else values
        return np.where(to_numpy(ended), finals, values)

    def _entries(self, info: Any) -> Mapping[str, Any]:
        if isinstance(info, Mapping):
            return info
        return {
            key: column_of(info, key, self.num_envs) if key in self._info_keys else None
            for key in keys_of(info)
        }

    def _log_in(self, info: Any) -> Mapping[str, Any]:
        log = info.get("log") if isinstance(info, Mapping) else None
        return log if isinstance(log, Mapping) else {}

    def _settle(self) -> dict[str, float]:
        return super()._settle() | self._logs.take()

    def _offered_mask(self) -> str | None:
        if self.agents or not lacks_mask(self.obs_spec, self.action_spec):
            return None
        return IN_INFO if self._has_mask_in_info else IN_METHOD if mask_method(self._env) else None

    def _parts(self, method: str, result: Any, names: tuple[str, ...]) -> tuple[Any, ...]:
        if not (isinstance(result, (tuple, list)) and len(result) == len(names)):
            raise self._env_error(None, f"{method} must return ({', '.join(names)}).")
        return tuple(result)


def _tensors(values: Any) -> dict[str, Tensor]:
    return {name: leaf for name, leaf in tree.named_leaves(plain(values), "") if is_tensor(leaf)}


def _storages(values: Any) -> set[int]:
    """The blocks of memory that its tensors lie in, which the host knows without waiting."""
    return {leaf.untyped_storage().data_ptr() for leaf in _tensors(values).values()} - {0}


def _layout(values: Any) -> dict[str, Any]:
    """What differs once a wrapper has replaced, picked, renamed or reshaped any part."""
    return {name: (t.data_ptr(), t.shape, t.stride()) for name, t in _tensors(values).items()}


def _same_rows(first: Tree, second: Tree) -> Tensor:
    pairs = zip(tree.leaves(first), tree.leaves(second), strict=True)
    return torch.cat([(a == b).reshape(len(a), -1) for a, b in pairs], 1).all(1)
