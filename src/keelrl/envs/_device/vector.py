"""Gymnasium's vector environments, where they give tensors."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from gymnasium.vector import AutoresetMode, VectorWrapper

from keelrl import tree
from keelrl._arrays import to_device, to_numpy
from keelrl.envs._base import Env, Simulator
from keelrl.envs._device.base import TensorEnv
from keelrl.envs._device.same_step import SameStepEnv
from keelrl.envs._infos import map_info
from keelrl.envs._tensors import RESET_AGAIN, are_equal
from keelrl.envs._vector.adapter import VectorAdapter, declared_mode
from keelrl.records import Step
from keelrl.specs import as_spec
from keelrl.tree import Tree


def vector_batch(env: Any, device: Any, info_keys: Sequence[str]) -> Env:
    # ManiSkill's may declare no mode, and has `auto_reset` instead.
    mode = declared_mode(env) or (getattr(env, "auto_reset", None) and AutoresetMode.SAME_STEP)
    if mode == AutoresetMode.SAME_STEP and not isinstance(env, VectorWrapper):
        return SameStepVector(env, device, info_keys)
    return FromHost(VectorAdapter(env, info_keys), device)


class SameStepVector(SameStepEnv):
    """One that resets itself and has no wrappers, so that the host need not know of endings."""

    def __init__(self, env: Any, device: Any, info_keys: Sequence[str]) -> None:
        specs = as_spec(env.single_observation_space), as_spec(env.single_action_space)
        super().__init__(env, *specs, env.num_envs, device, info_keys)
        self._vector_env, self._simulator = env, Simulator()
        self._seed: int | None = None
        self._takes_arrays: bool | None = None  # until a step has shown it

    def _start(self, seed: int | None) -> Tree:
        self._seed = seed
        return super()._start(seed)

    def _advance(self, actions: Tree) -> tuple[Any, ...]:
        """Like any of the user's environments, it may want arrays though it gives tensors."""
        if self._takes_arrays is not None:
            return self._advance_as(self._takes_arrays, actions)
        try:
            return self._advance_as(False, tree.copy(actions))
        except Exception as error:
            has_same_start = are_equal(self._own(self._start(self._seed)), self._before)
            try:
                result = self._advance_as(True, actions)
            except Exception:
                raise error from None
        if not has_same_start:
            self._warn(
                "action form", f"{RESET_AGAIN} Let it take tensors, or reset it with a seed."
            )
        return result

    def _advance_as(self, arrays: bool, actions: Tree) -> tuple[Any, ...]:
        result = super()._advance(tree.map_leaves(to_numpy, actions) if arrays else actions)
        self._takes_arrays = arrays
        return result

    def _call(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        if not hasattr(self._env, "call"):
            return super()._call(name, args, kwargs)
        return self._one_each(self._env.call(name, *args, **kwargs))


class FromHost(TensorEnv):
    """Shows a `VectorAdapter`'s results as tensors. It reads every step, to reset and to check."""

    def __init__(self, env: VectorAdapter, device: Any) -> None:
        super().__init__(env.obs_spec, env.action_spec, env.num_envs, device)
        self._inner: Env = env
        self._tensors = partial(tree.map_leaves, self._tensor)

    def reset(self, *, seed: int | None = None) -> Tree:
        return self._tensors(self._inner.reset(seed=seed))

    def step(self, actions: Tree) -> Step:
        step = self._inner.step(tree.map_leaves(to_numpy, actions))
        fields = {name: getattr(step, name) for name in Step.__slots__ if name != "info"}
        return Step(**self._tensors(fields), info=map_info(self._tensor, step.info))

    _reset, _step = reset, step  # type: ignore[assignment]  # the inner batch makes the checks

    def _tensor(self, array: Any) -> Any:
        """An entry of `info` may hold objects, which no tensor can."""
        return to_device(array, self.device) if array.dtype.kind in "biuf" else array

    def _call(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        return self._inner.call(name, *args, **kwargs)

    def _close(self) -> None:
        self._inner.close()

    def _describe(self) -> str:
        return f"{self._inner._describe()} on {self.device}"
