"""Recognizes simulators that give tensors, without importing torch or any of their libraries."""

import sys
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from inspect import isfunction
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import VectorEnv

from keelrl import tree
from keelrl._arrays import is_tensor
from keelrl._support import require, unknown_name
from keelrl.envs._adapter import unwrapped
from keelrl.envs._base import Env
from keelrl.envs._normalizers import counting_only, layers
from keelrl.envs._pettingzoo.names import Named
from keelrl.envs._tensors import converter_in
from keelrl.tree import Tree

VMAS_PREFIX = "vmas:"
NOT_IN_WORKERS = (
    "A simulator that gives tensors steps all its environments at once, on its own device, so it "
    "cannot be split between processes. Leave workers and Ray out, and raise its num_envs."
)
_VMAS_MAX_STEPS = 100


def simulator_batch(
    env: Any, info_keys: Sequence[str], factory: Any, count: int, *, state: bool
) -> Env | None:
    """None unless `env` is a batch of tensors. Where only a reset can tell, it is reset.

    Only for a TorchRL environment with no batch axis is its `factory` used, to make `count`.
    """
    if "torch" not in sys.modules or isinstance(env, Env):
        return None
    if _is_torchrl(env):
        from keelrl.envs._device.torchrl import torchrl_batch

        return torchrl_batch(env, info_keys, factory, count, state=state)
    if _is_vmas(env):
        from keelrl.envs._device.vmas import VmasEnv

        return VmasEnv(env, info_keys)
    if type(env).__module__.startswith("vmas."):
        raise TypeError(
            f"{type(env).__name__} hides VMAS's agents. Call vmas.make_env without a wrapper."
        )
    if _is_rsl_rl(env):
        from keelrl.envs._device.rsl_rl import RslRlEnv

        return RslRlEnv(env, info_keys)
    if isinstance(env, VectorEnv):
        if (device := _device_of_vector_env(env)) is None:
            return None
        from keelrl.envs._device.vector import vector_batch

        return vector_batch(env, device, info_keys)
    if (obs := _first_batched_obs(env)) is None:
        return None
    from keelrl.envs._device.isaac_lab import IsaacLabAgents, IsaacLabEnv

    if hasattr(unwrapped(env), "possible_agents"):
        return IsaacLabAgents(env, obs, info_keys, state=state)
    return IsaacLabEnv(env, obs, info_keys)


def is_simulator(env: Any) -> bool:
    """Whether its type alone shows that it gives tensors."""
    return _is_torchrl(env) or _is_vmas(env) or _is_rsl_rl(env)


def _is_vmas(env: object) -> bool:
    return _is_a(env, "vmas.simulator.environment", "Environment")


def find_scenario(text: str) -> Named | None:
    """For `vmas:scenario`. None for other text."""
    if not text.startswith(VMAS_PREFIX):
        return None
    vmas, scenario = require("vmas", extra="vmas", purpose=text), text.removeprefix(VMAS_PREFIX)
    files = Path(vmas.__file__).with_name("scenarios").rglob("[!_]*.py")
    if scenario not in (known := sorted(file.stem for file in files)):
        raise ValueError(unknown_name("VMAS scenario", scenario, known))
    return Named(text, f"vmas-{scenario}", text, partial(_make_scenario, scenario))


def plain(values: Any) -> Tree:
    """With dicts in place of other mappings, such as TensorDicts."""
    if isinstance(values, Mapping):
        return {key: plain(part) for key, part in values.items()}
    return tuple(map(plain, values)) if isinstance(values, (tuple, list)) else values


def _make_scenario(scenario: str, /, num_envs: int, device: Any = "cpu", **arguments: Any) -> Any:
    vmas = require("vmas", extra="vmas", purpose=VMAS_PREFIX + scenario)
    return vmas.make_env(scenario, num_envs, device, **{"max_steps": _VMAS_MAX_STEPS} | arguments)


def _is_a(env: object, module: str, name: str) -> bool:
    return isinstance(env, getattr(sys.modules.get(module), name, ()))


def _is_torchrl(env: object) -> bool:
    return _is_a(env, "torchrl.envs", "EnvBase")


def _is_rsl_rl(env: object) -> bool:
    """One of Gymnasium's may have these names by chance."""
    is_gymnasiums = isinstance(env, (gymnasium.Env, VectorEnv))
    if is_gymnasiums and not _is_a(env, "rsl_rl.env", "VecEnv"):
        return False
    return all(hasattr(env, name) for name in ("get_observations", "num_envs", "num_actions"))


def _first_batched_obs(env: Any) -> Tree:
    """Of an environment that has `num_envs`, and gives tensors with that many rows. Or None."""
    count = getattr(env, "num_envs", None) or getattr(unwrapped(env), "num_envs", None)
    if not (isinstance(count, (int, np.integer)) and hasattr(env, "reset")):
        return None
    obs = _tensors_from(env.reset)
    if obs is None or any(leaf.shape[:1] != (count,) for leaf in tree.leaves(obs)):
        return None
    # One environment that observes one number has a first axis of 1 too.
    is_single = count == 1 and all(leaf.ndim == 1 for leaf in tree.leaves(obs))
    return None if is_single and not hasattr(unwrapped(env), "single_action_space") else obs


def _device_of_vector_env(env: Any) -> Any:
    """None for one of arrays. A reset changes it, so one is tried only on a sign of torch."""
    if converter := converter_in(env):
        return getattr(converter, "device", None) or "cpu"
    if not any(map(_uses_torch, layers(env))):
        return None
    with counting_only(env, np.zeros(env.num_envs, np.bool_)):
        obs = _tensors_from(env.reset)
    return None if obs is None else tree.leaves(obs)[0].device


def _uses_torch(layer: Any) -> bool:
    """Whether it has a device or a tensor, or one of its methods names torch."""
    if hasattr(layer, "device") or any(map(is_tensor, getattr(layer, "__dict__", {}).values())):
        return True
    members = (member for each in type(layer).__mro__ for member in vars(each).values())
    return any("torch" in each.__code__.co_names for each in members if isfunction(each))


def _tensors_from(reset: Callable[[], Any]) -> Tree:
    result = reset()
    obs = plain(result[0] if isinstance(result, tuple) else result)
    return obs if tree.leaves(obs) and all(map(is_tensor, tree.leaves(obs))) else None
