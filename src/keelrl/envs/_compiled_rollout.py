"""Steps a compiled environment and records a rollout, in calls that need no Python.

The loops here know nothing of the dynamics, so all environments with the same dtypes share them.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, NoReturn

import numpy as np

from keelrl.envs._intrinsics import copy_bytes
from keelrl.errors import NAN_ACTIONS, DivergedError
from keelrl.kernels import BoundCall, Compiled, require_array
from keelrl.records import Array, Rollout, Step
from keelrl.specs import Box, Leaf

if TYPE_CHECKING:
    from keelrl.envs._compiled import CompiledEnv

# Counts: the rollout's next row, and the steps and episodes since the last `finish`.
_ROW, _STEPS, _EPISODES = range(3)
# What becomes of an action outside its spec's bounds.
_ALLOW, _CLIP, _REFUSE = range(3)


class CompiledRollout:
    """Each run of `step_calls` takes one step and stores it in the rollout's next row, wrapping.

    Args:
        obs: The current observations, which each step replaces.
        action, raw_action: Written by the caller before each step, which may alter `action`.
        open_returns, open_lengths: Those so far of the episodes under way, in float64.
        most_rollouts: How many may be collected before `finish` has to be called.
        bind_changes: Gives calls that alter each step, after its returns are counted and before
            it is stored.
    """

    def __init__(
        self,
        env: CompiledEnv,
        rollout: Rollout,
        obs: Array,
        action: Array,
        raw_action: Array,
        open_returns: Array,
        open_lengths: Array,
        *,
        clip_reward: bool = False,
        most_rollouts: int = 1,
        bind_changes: Callable[[Step], list[BoundCall]] | None = None,
    ) -> None:
        spec, rows = env.action_spec, len(rollout.reward)
        assert isinstance(spec, Leaf)
        step = env._empty_step(env.num_envs)
        require_array(obs, step.obs.shape, step.obs.dtype)
        require_array(action, (env.num_envs, *spec.shape), spec.dtype)
        for sums in (open_returns, open_lengths):
            require_array(sums, (env.num_envs,), np.dtype(np.float64))
        env._end_key_watch()  # which will see no more steps, and these have no info
        step.obs = obs
        self._env, self._rollout, self._action = env, rollout, action
        self._counts = np.zeros(3, np.int64)
        self._most_steps = most_rollouts * rows
        self._returns, self._lengths = np.empty((2, self._most_steps * env.num_envs))
        # Machine code cannot hand over an exception, so a step that fails is taken again in Python.
        self._before = {name: array[None].copy() for name, array in env._arrays().items()}

        inputs = [(rollout.obs, obs), (rollout.action, action), (rollout.raw_action, raw_action)]
        outcomes = [
            (rollout.reward, step.reward),
            (rollout.terminated, step.terminated),
            (rollout.truncated, step.truncated),
            (rollout.next_obs, step.final_obs),
        ]
        if any(len(stored) != rows for stored, _ in inputs + outcomes):
            raise ValueError("The rollout's arrays differ in length.")
        inputs += [(self._before[name], array) for name, array in env._arrays().items()]
        # An action that was computed in float32 may be unable to meet bounds in float64.
        rule = _CLIP if spec.dtype == np.float64 else _ALLOW if isinstance(spec, Box) else _REFUSE
        self.step_calls = [
            _store_inputs.bind(
                self._counts,
                self._most_steps,
                _copies(inputs),
                action.reshape(-1),
                *(np.tile(bound.ravel(), env.num_envs) for bound in (spec.low, spec.high)),
                rule,
                fail=self._refuse_step,
                keep=inputs,
            ),
            env._bind_step(action, step, self._repeat_step),
            _count_outcomes.bind(
                self._counts,
                obs.reshape(-1),
                step.final_obs.reshape(-1),
                step.reward,
                step.terminated,
                step.truncated,
                open_returns,
                open_lengths,
                self._returns,
                self._lengths,
                int(clip_reward),
                fail=self._repeat_step,
            ),
            *(bind_changes(step) if bind_changes else ()),
            _store_outcomes.bind(self._counts, rows, _copies(outcomes), keep=outcomes),
        ]

    def finish(self) -> tuple[Array, Array]:
        """Tell the environment of its steps.

        Returns the returns and the lengths of the episodes that they ended, until the next step.
        """
        self._count_steps()
        count, self._counts[_EPISODES] = self._counts[_EPISODES], 0
        return self._returns[:count], self._lengths[:count]

    def _count_steps(self) -> None:
        self._env._steps_taken = (self._env._steps_taken or 0) + int(self._counts[_STEPS])
        self._counts[_STEPS] = 0

    def _refuse_step(self) -> NoReturn:
        if self._counts[_STEPS] == self._most_steps:
            raise RuntimeError(f"finish() must be called every {self._most_steps} steps.")
        self._abandon()
        if np.isnan(self._action).any():
            raise DivergedError(NAN_ACTIONS)
        self._raise_from_step(self._action)

    def _repeat_step(self) -> NoReturn:
        action = self._rollout.action[self._counts[_ROW]]
        self._abandon()
        for name, array in self._env._arrays().items():
            array[...] = self._before[name][0]
        self._raise_from_step(action)

    def _abandon(self) -> None:
        self.finish()
        self._counts[_ROW] = 0

    def _raise_from_step(self, action: Array) -> NoReturn:
        self._env.step(action)
        raise self._env._env_error(None, "a step failed, but not when it was taken again.")


def _copies(pairs: list[tuple[Array, Array]]) -> Array:
    """For `(rows, values)`: both addresses, the bytes, and the stride, which is 0 for one row."""
    for rows, values in pairs:
        require_array(rows[0], values.shape, values.dtype)
        require_array(values, values.shape, values.dtype)
    return np.array(
        [
            (rows.ctypes.data, values.ctypes.data, values.nbytes, rows.strides[0] * (len(rows) > 1))
            for rows, values in pairs
        ],
        np.int64,
    )


@Compiled
def _store_inputs(
    counts: Array, most_steps: int, copies: Array, action: Array, low: Array, high: Array, rule: int
) -> int:
    faults = 0
    for index in range(len(action)):
        value, least, most = action[index], low[index], high[index]
        if (rule != _ALLOW) & ((value < least) | (value > most)):
            if rule == _REFUSE:
                return 1
            value = action[index] = least if value < least else most
        faults += not np.isfinite(value)
    if faults or counts[_STEPS] == most_steps:
        return 1
    for index in range(len(copies)):
        target = copies[index, 0] + counts[_ROW] * copies[index, 3]
        copy_bytes(target, copies[index, 1], copies[index, 2])
    return 0


@Compiled
def _count_outcomes(
    counts: Array,
    obs: Array,
    final_obs: Array,
    reward: Array,
    terminated: Array,
    truncated: Array,
    open_returns: Array,
    open_lengths: Array,
    returns: Array,
    lengths: Array,
    clip_reward: int,
) -> int:
    is_finite = True  # with no early exit, so that the loops are vectorized
    for index in range(len(obs)):
        is_finite &= np.isfinite(obs[index]) & np.isfinite(final_obs[index])
    for env in range(len(reward)):
        is_finite &= np.isfinite(reward[env])
    if not is_finite:
        return 1
    for env in range(len(reward)):
        value = reward[env]
        open_returns[env] += value
        open_lengths[env] += 1
        if terminated[env] | truncated[env]:
            returns[counts[_EPISODES]] = open_returns[env]
            lengths[counts[_EPISODES]] = open_lengths[env]
            counts[_EPISODES] += 1
            open_returns[env] = open_lengths[env] = 0
        if clip_reward:
            reward[env] = 1 if value > 0 else -1 if value < 0 else 0
    return 0


@Compiled
def _store_outcomes(counts: Array, rows: int, copies: Array) -> int:
    row = counts[_ROW]
    for index in range(len(copies)):
        copy_bytes(copies[index, 0] + row * copies[index, 3], copies[index, 1], copies[index, 2])
    counts[_ROW] = row + 1 if row + 1 < rows else 0
    counts[_STEPS] += 1
    return 0
