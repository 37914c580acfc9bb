"""Keeps a simulator's glitches from the policy, the normalizers and replay."""

import math
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from keelrl import tree
from keelrl.collector import _screening as rule
from keelrl.kernels import BoundCall
from keelrl.records import Array, Rollout, Step
from keelrl.specs import Box, Spec, leaf_specs
from keelrl.tree import Tree

LEAST_LIMIT = 500.0  # no value up to this size is an outlier, unless it is far out of its bounds
_UNBOUNDED = 1e6  # a spec's bound from this size up only stands for infinity

WHAT_TO_DO = "If such values are real, set replace_outliers=False (--no-replace-outliers)."


@dataclass(frozen=True, kw_only=True)
class Outlier:
    """A value that was replaced. Each environment has taken `steps_since` steps after it."""

    env: int
    steps_since: int
    name: str
    value: float


class OutlierGuard:
    """Replaces rare values far beyond those seen before, in place, by the rule in `_screening`.

    Args:
        screens_reward: False where rewards are clipped anyway.

    Attributes:
        has_started: Whether it has scales, from `start` or from a saved state.
    """

    def __init__(self, obs_spec: Spec, num_envs: int, *, screens_reward: bool) -> None:
        self.has_started = False
        self._obs = {
            position: _Field(name, spec, num_envs, least_obs_limits(spec))
            for position, (name, spec) in enumerate(tree.named_leaves(leaf_specs(obs_spec), "obs"))
            if can_glitch(spec)
        }
        self._fields = list(self._obs.values())
        self._reward = None
        if screens_reward:
            self._reward = _Field("reward", Box(-np.inf, np.inf, ()), num_envs, LEAST_LIMIT)
            self._fields.append(self._reward)

    def start(self, obs: Tree, following: Tree) -> None:
        """Screen the very first observations, which only those that follow them can judge."""
        first, second = tree.leaves(obs), tree.leaves(following)
        for position, field in self._obs.items():
            field.start_from(first[position], second[position])
        self.has_started = True
        self.screen_obs(obs)

    def screen_obs(self, obs: Tree) -> None:
        """Screen observations that may follow a reset, or may be the latest ones again."""
        leaves = tree.leaves(obs)
        for position, field in self._obs.items() if self.has_started else ():
            field.screen_obs(leaves[position])

    def screen_rollout(self, rollout: Rollout) -> None:
        """Screen steps that were taken elsewhere."""
        rows = len(rollout.reward)
        if not self.has_started:
            following = tree.take(rollout.obs, 1) if rows > 1 else tree.take(rollout.next_obs, 0)
            self.start(tree.take(rollout.obs, 0), following)
        no_ends = np.zeros_like(rollout.terminated[0])  # the next row of `obs` tells of resets
        final_obs = tree.leaves(rollout.next_obs)
        for t in range(rows):
            self.screen_obs(tree.take(rollout.obs, t))
            for position, field in self._obs.items():
                field.screen(final_obs[position][t], final_obs[position][t], no_ends, no_ends)
            if rewards := self._reward:
                ends = rollout.terminated[t], rollout.truncated[t]
                rewards.screen(rollout.reward[t], rewards.no_rows, *ends)

    def screen(self, step: Step) -> None:
        for field, final, first in self._arrays_of(step):
            field.screen(final, first, step.terminated, step.truncated)

    def bind(self, step: Step) -> list[BoundCall]:
        """`screen(step)`, for a step whose arrays are contiguous and are used again."""
        ends = step.terminated, step.truncated
        return [field.bind(final, first, *ends) for field, final, first in self._arrays_of(step)]

    def outlier(self) -> Outlier | None:
        """The first one that has proved to be a glitch, and not the start of a new scale."""
        found = [outlier for field in self._fields if (outlier := field.outlier())]
        return max(found, key=lambda outlier: outlier.steps_since, default=None)

    def state_dict(self) -> dict[str, Any]:
        return {field.name: field.state_dict() for field in self._fields if self.has_started}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """A state that is empty, or is of another batch, leaves it to start afresh."""
        if state and all(field.fits(state.get(field.name)) for field in self._fields):
            self.has_started = True
            for field in self._fields:
                field.load_state_dict(state[field.name])

    def _arrays_of(self, step: Step) -> Iterator[tuple["_Field", Array, Array]]:
        if not isinstance(step.obs, np.ndarray):
            final, first = tree.leaves(step.final_obs), tree.leaves(step.obs)
            yield from ((field, final[at], first[at]) for at, field in self._obs.items())
        elif self._obs:  # which is usual, and much quicker than a tree
            yield self._obs[0], step.final_obs, step.obs
        if self._reward:
            yield self._reward, step.reward[:, None], self._reward.no_rows


def warn_of_glitch(outlier: Outlier, where: str) -> None:
    warnings.warn(
        f"{where}: {outlier.name} is {outlier.value:g}, far beyond its other values. It is taken "
        "for a glitch, and training sees an ordinary value in its place, as for any others. "
        + WHAT_TO_DO,
        RuntimeWarning,
        stacklevel=4,
    )


def can_glitch(spec: Any) -> bool:
    return isinstance(spec, Box) and spec.dtype.kind == "f" and math.prod(spec.shape) > 0


def least_obs_limits(spec: Box) -> Array:
    """For each entry, the size up to which no value is an outlier. Declared bounds are believed."""
    bounds = np.abs(np.stack([spec.low.ravel(), spec.high.ravel()]), dtype=np.float64)
    widest, believed = bounds.max(0), np.where(bounds < _UNBOUNDED, bounds, 0).max(0)
    beyond_bounds = rule.FACTOR * np.clip(widest, 1, _UNBOUNDED)  # since many are declared loosely
    limits: Array = np.maximum(believed, np.minimum(beyond_bounds, LEAST_LIMIT))
    return limits


class _Field:
    """The rewards, or one array of the observations. Bound calls hold its arrays' addresses."""

    def __init__(self, name: str, spec: Box, num_envs: int, least_limits: Array | float) -> None:
        self.name, self._shape = name, spec.shape
        self._frame, width = math.prod(spec.shape[1:]), math.prod(spec.shape)
        dtype = np.promote_types(spec.dtype, np.float32)  # Numba has no float16
        self._latest = np.zeros((2, num_envs, width), dtype)
        self.no_rows = np.zeros((0, width), dtype)
        self._sizes = np.zeros((6, width))
        self._sizes[rule.LEAST_LIMIT] = least_limits
        self._strikes = np.zeros(num_envs)
        self.log = np.zeros(rule.SCALE_THEN + 1)
        self._kernel_state = self._latest, self._sizes, self._strikes, self.log, self._frame

    def start_from(self, first: Array, second: Array) -> None:
        """Go by the lower median of the sizes, since either step may be a glitch in every row."""
        first, second, frame = self._rows(first), self._rows(second), self._frame
        if np.array_equal(first[:, frame:], second[:, :-frame]):  # a stack: take its new frame
            second = np.tile(second[:, -frame:], second.shape[1] // frame)
        rows = np.concatenate([first, second])
        middle = np.argsort(np.abs(rows), axis=0, kind="stable")[(len(rows) - 1) // 2]
        self._latest[:] = typical = rows[middle, np.arange(rows.shape[1])]
        self._sizes[rule.SCALE] = np.abs(typical)

    def screen_obs(self, values: Array) -> None:
        differs = (self._rows(values) != self._latest).any(2)
        if differs[rule.KEPT].any():
            was_reset = differs[rule.KEPT] & differs[rule.RAW]
            self.screen(self.no_rows, values, was_reset, was_reset)

    def screen(self, final: Array, first: Array, terminated: Array, truncated: Array) -> None:
        final_rows, first_rows = self._rows(final), self._rows(first)
        rule.screen(final_rows, first_rows, terminated, truncated, *self._kernel_state)
        if final_rows is not final:  # the kernel may have had a copy
            final[...] = final_rows.reshape(final.shape)
        if first_rows is not first:
            first[...] = first_rows.reshape(first.shape)

    def bind(self, final: Array, first: Array, terminated: Array, truncated: Array) -> BoundCall:
        rows = self._rows(final), self._rows(first)
        return rule.screen.compiled.bind(*rows, terminated, truncated, *self._kernel_state)

    def outlier(self) -> Outlier | None:
        if not self.log[rule.VALUE]:
            return None
        steps, step, env, entry = map(int, self.log[[rule.STEPS, rule.STEP, rule.ENV, rule.ENTRY]])
        value, scale = self.log[rule.VALUE :].tolist()
        if abs(value) <= max(self._sizes[rule.LIMIT, entry], self._sizes[rule.SCALE, entry]):
            return None
        is_over = abs(self._latest[rule.RAW, env, entry]) <= max(2 * scale, abs(value) / 1000)
        if not is_over and steps - step <= rule.PATIENCE:
            return None
        index = [int(i) for i in np.unravel_index(entry, self._shape)] if self._shape else ""
        return Outlier(env=env, steps_since=steps - step, name=f"{self.name}{index}", value=value)

    def state_dict(self) -> dict[str, Array]:
        return {name: array.copy() for name, array in self._state().items()}

    def fits(self, state: dict[str, Array] | None) -> bool:
        return state is not None and np.shape(state["latest"]) == self._latest.shape

    def load_state_dict(self, state: dict[str, Array]) -> None:
        for name, array in self._state().items():
            array[...] = state[name]

    def _state(self) -> dict[str, Array]:
        sizes, counts = self._sizes[: rule.LEAST_LIMIT], self.log[: rule.STEP]
        return {"latest": self._latest, "sizes": sizes, "strikes": self._strikes, "counts": counts}

    def _rows(self, values: Array) -> Array:
        if values.ndim == 2 and values.dtype == self._latest.dtype and values.flags.c_contiguous:
            return values
        return np.ascontiguousarray(values, self._latest.dtype).reshape(len(values), -1)
