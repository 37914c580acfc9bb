"""A batch of one, where NumPy's handling of small arrays would take longer than a simple step."""

import struct
from collections.abc import Iterator
from math import isfinite
from typing import Any

import numpy as np
from numpy import ndarray

from keelrl.envs._adapter import specs_of
from keelrl.envs._infos import FINAL_OBS_KEYS
from keelrl.envs._serial import FLAGS, NUMBERS, SerialEnv
from keelrl.records import Step
from keelrl.specs import Box, Discrete
from keelrl.tree import Tree

_MOST_NUMBERS = 256  # in an observation or among the actions; NumPy is as quick for more
_BLOCK_STEPS = 128
_CODES = {np.dtype(np.float32): "f", np.dtype(np.float64): "d", np.dtype(np.int64): "q"}
_INTEGERS = {int, np.int64}
_new = object.__new__


class SingleEnv(SerialEnv):
    """Checks a step's values as Python numbers. Any that it cannot pass go the general way."""

    def __init__(self, env: Any) -> None:
        super().__init__([env], ())
        self._env = env
        obs: Any = self.obs_spec
        action: Any = self.action_spec
        self._is_obs_discrete, self._obs_values = isinstance(obs, Discrete), _values(obs)
        self._actions = {value: action.dtype.type(value) for value in _values(action)}
        self._action_form = (1, *action.shape), action.dtype
        fields = [(name, obs.dtype, (1, *obs.shape)) for name in ("obs", "final_obs")]
        fields += [("reward", "f4", (1,)), ("terminated", "?", (1,)), ("truncated", "?", (1,))]
        self._layout = np.dtype(fields, align=True)
        self._format = f"={2 * obs.low.size}{_CODES[obs.dtype]}f"  # obs, final_obs and reward
        self._block = bytearray()
        self._blanks: Iterator[tuple[Any, ...]] = iter(())

    @staticmethod
    def suits(env: Any) -> bool:
        """Whether observations and actions are each one integer or a short row of floats."""
        obs, action = specs_of(env)
        is_obs_plain = isinstance(obs, Discrete) or _is_short_row(obs)
        is_action_plain = isinstance(action, Discrete) and action.n <= _MOST_NUMBERS
        return is_obs_plain and obs.dtype in _CODES and (is_action_plain or _is_short_row(action))

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_blanks": iter(())}  # a copy must not hand out the same steps

    def step(self, actions: Tree) -> Step:
        action = None
        if type(actions) is not ndarray:
            if type(actions) is list and len(actions) == 1 and type(actions[0]) in _INTEGERS:
                action = self._actions.get(actions[0])
        elif self._actions:
            if actions.shape == (1,) and type(value := actions.item()) is int:
                action = self._actions.get(value)
        elif (actions.shape, actions.dtype) == self._action_form:
            action = actions[0].copy()  # an environment may clip it in place
            action = action if isfinite(sum(action.tolist())) else None
        if action is None or self._steps_taken is None or self._closed or self._device:
            return super().step(actions)

        self._steps_taken += 1
        result = self._env.step(action)
        step = _new(Step)  # at half the cost of its keyword arguments
        offset, step.obs, step.final_obs, step.reward, step.terminated, step.truncated = (
            next(self._blanks, None) or self._allocate()
        )
        step.info = {}
        try:
            obs, reward, terminated, truncated, info = result
            if self._is_obs_discrete:
                values = [obs] if type(obs) in _INTEGERS and int(obs) in self._obs_values else []
            else:
                values = obs.tolist() if type(obs) is ndarray else []
            # This refuses another shape, and a number that is too large for its dtype.
            struct.pack_into(self._format, self._block, offset, *values, *values, reward)
            is_plain = (
                type(result) is tuple
                and type(terminated) in FLAGS
                and type(truncated) in FLAGS
                and type(reward) in NUMBERS
                and isfinite(sum(values))
                and isfinite(reward)
            )
        except (TypeError, ValueError, OverflowError, struct.error):
            is_plain = False
        if is_plain and not (terminated or truncated):
            return step
        if not (is_plain and type(info) is dict and info.keys().isdisjoint(FINAL_OBS_KEYS)):
            return self._checked(self._gather([result]))
        step.terminated[0], step.truncated[0] = terminated, truncated
        self._reset_one(0, step.obs)
        return step if isfinite(sum(step.obs.ravel().tolist())) else self._checked(step)

    def _allocate(self) -> tuple[Any, ...]:
        """Memory for many steps at once. Each takes its offset, and arrays over its own part."""
        size = self._layout.itemsize
        self._block = bytearray(_BLOCK_STEPS * size)
        rows = np.frombuffer(self._block, self._layout)
        columns = [rows[name] for name in self._layout.names or ()]
        self._blanks = zip(range(0, len(self._block), size), *columns, strict=True)
        return next(self._blanks)


def _values(spec: Any) -> range:
    return range(spec.start, spec.start + spec.n) if isinstance(spec, Discrete) else range(0)


def _is_short_row(spec: Any) -> bool:
    is_row = isinstance(spec, Box) and len(spec.shape) == 1 and spec.dtype.kind == "f"
    return is_row and 0 < spec.shape[0] <= _MOST_NUMBERS
