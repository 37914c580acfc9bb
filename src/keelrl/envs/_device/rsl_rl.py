"""Environments with the protocol of rsl_rl's `VecEnv`."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from keelrl import tree
from keelrl._arrays import is_tensor
from keelrl.envs._adapter import unwrapped
from keelrl.envs._device.isaac_lab import ASK_FOR_FINAL_OBS, request_final_obs
from keelrl.envs._device.same_step import SameStepEnv
from keelrl.envs._device.spaces import observed_spec, unbounded
from keelrl.envs._simulators import plain
from keelrl.specs import as_spec
from keelrl.tree import Tree


class RslRlEnv(SameStepEnv):
    _final_obs_remedy = ASK_FOR_FINAL_OBS

    def __init__(self, env: Any, info_keys: Sequence[str]) -> None:
        obs = _current_obs(env)
        space = getattr(unwrapped(env), "single_action_space", None)
        has_space = getattr(space, "shape", None) == (env.num_actions,)
        actions = as_spec(space) if has_space else unbounded((env.num_actions,), torch.float32)
        device = tree.leaves(obs)[0].device
        super().__init__(env, observed_spec(obs), actions, env.num_envs, device, info_keys)
        self._has_stepped = False
        request_final_obs(env)

    def _start(self, seed: int | None) -> Tree:
        """Neither `seed` nor `reset` is part of the protocol, but most environments have both."""
        if seed is not None and callable(getattr(self._env, "seed", None)):
            self._env.seed(seed)
        if hasattr(self._env, "reset"):
            result = self._env.reset()
            self._begin(result[-1] if isinstance(result, tuple) else None)
        elif self._has_stepped:
            self._warn(
                "no reset",
                f"{self._describe()} has no reset method, so its episodes go on, and the first "
                "that end will seem short. Give it a reset() that starts them all anew.",
            )
        return _current_obs(self._env)

    def _advance(self, actions: Tree) -> tuple[Any, ...]:
        names = "obs", "reward", "dones", "extras"
        result, self._has_stepped = self._step_through_wrappers(actions), True
        obs, reward, dones, extras = self._parts("step", result, names)
        ended = self._column("dones", dones, torch.bool)
        truncated = torch.zeros_like(ended)
        if (time_outs := extras.get("time_outs")) is not None:
            # It may be left from an earlier step, so it counts only where an episode ended.
            truncated = ended & self._column("extras['time_outs']", time_outs, torch.bool)
        terminated = ended & ~truncated
        # `dones` cannot show that an episode terminated just as its time ran out. Isaac Lab can.
        if is_tensor(own := getattr(unwrapped(self._env), "reset_terminated", None)):
            terminated |= ended & self._column("reset_terminated", own, torch.bool)
        return _groups(obs, extras), reward, terminated, truncated, extras

    def _log_in(self, info: Any) -> Mapping[str, Any]:
        """rsl_rl takes it under either name."""
        episode = info.get("episode") if isinstance(info, Mapping) else None
        return episode if isinstance(episode, Mapping) else super()._log_in(info)


def _current_obs(env: Any) -> Tree:
    result = env.get_observations()
    return _groups(*result) if isinstance(result, tuple) else plain(result)


def _groups(obs: Any, extras: Mapping[str, Any]) -> Tree:
    """Before version 3, `obs` is the policy's group alone, and `extras` holds the others."""
    groups = extras.get("observations") if is_tensor(obs) else None
    return plain({**groups, "policy": obs} if groups else obs)
