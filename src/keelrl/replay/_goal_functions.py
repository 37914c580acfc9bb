"""Calls an environment's `compute_reward` or `compute_terminated` on a batch of goals."""

from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np

from keelrl import tree
from keelrl.records import Array
from keelrl.specs import Spec, leaf_specs
from keelrl.tree import Tree

_LEAST_PROBE_ROWS = 5


class GoalFunction:
    """Finds out, on some random goals, the quickest way of calling that gives the right values.

    A function that was written for one goal may take a batch without complaint, and return one
    number for it, or mix its rows. So a batch's results are compared with those of its rows.
    """

    def __init__(self, function: Callable[..., Any], name: str, goal_spec: Spec) -> None:
        self._function, self._name = function, name
        results, errors = {}, []
        for way in (self._on_batch, self._on_batch_with_infos, self._on_each_row):
            try:
                with np.errstate(all="ignore"):
                    results[way] = way(*_probe_goals(goal_spec))
            except Exception as error:  # the environment's own, which may be of any type
                errors.append(error)
        if not results:
            self._refuse(next((e for e in errors if isinstance(e, KeyError)), errors[-1]))
        trusted = list(results.values())[-1]
        self._way = next(
            way
            for way, values in results.items()
            if np.allclose(values, trusted, rtol=1e-4, atol=1e-6, equal_nan=True)
        )

    def __call__(self, achieved: Tree, desired: Tree, count: int) -> Array:
        """float32 `[count]`. The function gets copies, since it may work in place."""
        try:
            values = self._way(tree.copy(achieved), tree.copy(desired), count)
        except KeyError as error:
            self._refuse(error)
        if np.count_nonzero(finite := np.isfinite(values)) < count:
            row = finite.argmin()
            raise ValueError(
                f"{self._name} gave {values[row]} for achieved_goal {tree.take(achieved, row)} and "
                f"desired_goal {tree.take(desired, row)}. Make it finite for any pair of goals."
            )
        return values

    def _on_batch(self, achieved: Tree, desired: Tree, count: int) -> Array:
        return _numbers(self._function(achieved, desired, {}), count)

    def _on_batch_with_infos(self, achieved: Tree, desired: Tree, count: int) -> Array:
        """As Stable-Baselines3 calls it."""
        return _numbers(self._function(achieved, desired, [{} for _ in range(count)]), count)

    def _on_each_row(self, achieved: Tree, desired: Tree, count: int) -> Array:
        if not isinstance(achieved, np.ndarray):
            achieved, desired = (
                [tree.take(goals, row) for row in range(count)] for goals in (achieved, desired)
            )
        function, pairs = self._function, zip(achieved, desired, strict=True)
        return _numbers([function(one, other, {}) for one, other in pairs], count)

    def _refuse(self, error: Exception) -> NoReturn:
        if isinstance(error, KeyError):
            raise ValueError(
                f"{self._name} looks up {error}, but replay keeps no info, so hindsight passes an "
                "empty one. Put what it needs in achieved_goal. A part of the reward that does "
                "not depend on the goal can be added in step instead."
            ) from error
        raise ValueError(
            f"hindsight cannot use {self._name}(achieved_goal, desired_goal, info): "
            f"{type(error).__name__}: {error}. It must give one number for each pair of goals "
            "from the observation space, with an empty info."
        ) from error


def _numbers(result: Any, count: int) -> Array:
    values = np.asarray(result)
    if values.dtype.kind not in "biuf":
        raise TypeError(f"its results are of dtype {values.dtype}, and not numbers")
    if values.size != count:
        raise ValueError(f"it gave {values.size} values for {count} pairs of goals")
    return values.astype(np.float32).reshape(count)


def _probe_goals(spec: Spec) -> tuple[Tree, Tree, int]:
    """Pairs of which some are equal. Their count is the size of no axis of a goal."""
    sizes = {size for leaf in tree.leaves(leaf_specs(spec)) for size in leaf.shape}
    count, rng = _LEAST_PROBE_ROWS, np.random.default_rng(0)
    while count in sizes:
        count += 1
    achieved, desired = spec.sample(count, rng=rng), spec.sample(count, rng=rng)
    tree.put(desired, slice(1, 3), tree.take(achieved, slice(1, 3)))
    return achieved, desired, count
