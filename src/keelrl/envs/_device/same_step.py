"""Simulators that reset within the step, and report the last observations beside the new ones."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from keelrl import tree
from keelrl._arrays import is_tensor, to_device
from keelrl.envs._device.adapter import SimulatorEnv, where
from keelrl.envs._device.logs import LogMeans
from keelrl.envs._infos import column_of, entry_of, keys_of
from keelrl.envs._masking import IN_INFO, IN_METHOD, lacks_mask, mask_method
from keelrl.envs._simulators import plain
from keelrl.envs._vector.final_obs import GIVE_FINAL_OBS, final_key, is_one_an_environment
from keelrl.records import Step
from keelrl.specs import MASK
from keelrl.tree import Tree

OVERWRITES = "overwrites the last observation as it resets"


class SameStepEnv(SimulatorEnv):
    """As it stands, this steps a batch with Gymnasium's interface."""

    _final_obs_remedy = GIVE_FINAL_OBS

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._logs = LogMeans()
        self._has_mask_in_info = False

    def _start(self, seed: int | None) -> Tree:
        obs, info = self._parts("reset", self._env.reset(seed=seed), ("obs", "info"))
        self._begin(info)
        return obs

    def _begin(self, info: Any) -> None:
        self._logs.skip(self._log_in(info))
        self._has_mask_in_info = isinstance(info, Mapping) and MASK in info

    def _advance(self, actions: Tree) -> tuple[Any, ...]:
        names = "obs", "reward", "terminated", "truncated", "info"
        return self._parts("step", self._env.step(actions), names)

    def _step(self, actions: Tree) -> Step:
        shown, reward, terminated, truncated, info = self._advance(actions)
        obs, reward = self._own(shown), self._column("reward", reward, torch.float32)
        terminated = self._column("terminated", terminated, torch.bool)
        truncated = self._column("truncated", truncated, torch.bool)
        ended = terminated | truncated
        self._logs.add(self._log_in(info), ended)
        key = final_key(info)
        final, found = (entry_of(info, key), entry_of(info, f"_{key}")) if key else (None, None)
        final_obs = self._final_obs(shown, final, found, truncated & ~terminated)
        return self._finish(obs, final_obs, reward, terminated, truncated, self._info(info, ended))

    def _final_obs(self, shown: Tree, final: Any, found: Any, valued: Tensor) -> Tree:
        """`final` in the rows that `found` marks, or in all, and otherwise the observation before.

        `valued` marks the rows in which that difference matters.
        """
        if is_one_an_environment(final):
            found, final = [each is not None for each in final], self._stacked(final)
        if problem := self._fault_of(final, shown):
            self._note_lost_final_obs(valued, problem, self._final_obs_remedy)
            return self._before
        final = self._unless_overwritten(tree.map_leaves(self._tensor, plain(final)), shown, valued)
        if found is None:
            return final
        found = self._column("the mask of final_obs", found, torch.bool)
        problem = "gives no last observation for some episodes"
        self._note_lost_final_obs(valued & ~found, problem, self._final_obs_remedy)
        return where(found, final, self._before)

    def _fault_of(self, final: Any, shown: Tree) -> str | None:
        return "gives no last observation" if final is None else None

    def _unless_overwritten(self, final: Tree, shown: Tree, valued: Tensor) -> Tree:
        """A tensor that the new observation shares has been through the reset.

        The one from before replaces it, which loses nothing if it is a constant.
        """
        shared = addresses(shown)

        def intact(own: Tensor, given: Tensor, before: Tensor) -> Tensor:
            if given.data_ptr() not in shared:
                return own
            changed = (own != before).reshape(self.num_envs, -1).any(1)
            self._note_lost_final_obs(valued & changed, OVERWRITES, self._final_obs_remedy)
            return before

        return tree.map_leaves(intact, self._own(final), final, self._before)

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
        now, final = self._entries(info), self._entries(entry_of(info, "final_info"))
        columns, finals = self._info_of(now), self._info_of(final)
        for key in final.keys() & columns.keys():
            others = columns[key] if key in now else torch.zeros_like(finals[key])
            columns[key] = where(ended, finals[key], others)
        return columns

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


def addresses(values: Any) -> set[int]:
    """Where its tensors start in memory, which the host knows without waiting."""
    return {leaf.data_ptr() for leaf in tree.leaves(plain(values)) if is_tensor(leaf)} - {0}
