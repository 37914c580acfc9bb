"""Minari's layout: metadata, and a table for each episode with one more observation than steps."""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, Protocol

import numpy as np

from keelrl import tree
from keelrl.datasets._arrow import ArrowColumn
from keelrl.datasets._columns import Column, JpegColumn, flagged_rows, require_shape
from keelrl.datasets._errors import DatasetError, require_plausible
from keelrl.datasets._hdf5 import Hdf5File
from keelrl.datasets._metadata import StoredSpace
from keelrl.datasets._provenance import Provenance
from keelrl.datasets._source import Source, Table, Wanted, left_out_warning, nested_like
from keelrl.datasets._stacking import size_of, spec_as_stored
from keelrl.records import Array
from keelrl.specs import MASK, Box, Leaf, Spec, first_difference, leaf_specs, nbytes_of
from keelrl.tree import Tree

# Before version 0.5, Minari kept these as attributes of the HDF5 file.
METADATA_KEYS = (
    "observation_space",
    "action_space",
    "total_episodes",
    "total_steps",
    "env_spec",
    "eval_env_spec",
    "ref_min_score",
    "ref_max_score",
)


class Episodes(Protocol):
    @property
    def size(self) -> int: ...

    def numbers(self) -> set[int]: ...

    def columns(self, number: int, keys: Sequence[str]) -> list[Tree]: ...


class Hdf5Episodes:
    def __init__(self, file: Hdf5File) -> None:
        self._file, self.size = file, file.size

    def numbers(self) -> set[int]:
        endings = (name.partition("episode_") for name in self._file.names())
        return {int(number) for before, _, number in endings if not before and number.isdecimal()}

    def columns(self, number: int, keys: Sequence[str]) -> list[Tree]:
        return self._file.columns_in(f"episode_{number}", keys)


class MinariSource(Source):
    def __init__(
        self,
        episodes: Episodes,
        container: str,
        metadata: dict[str, Any],
        wanted: Wanted,
    ) -> None:
        super().__init__()
        self.format = f"Minari {container}"
        self._episodes, self.keeps_episodes_apart = episodes, True
        self.obs_spec, self._obs_layout = self._space(
            metadata, "observation_space", wanted.obs_spec, wanted.frame_stack
        )
        self.action_spec, _ = self._space(metadata, "action_space", wanted.action_spec)
        self.checks_obs = wanted.obs_spec is not None
        self._take(provenance := Provenance(metadata))

        self._unfinished = self._flagged_early = 0
        present = episodes.numbers()
        count = self._count(present, provenance.total_episodes)
        self._ends = [self._ends_of(number) for number in range(count)]
        self.steps = sum(int(ends[-1]) + 1 for ends, _ in self._ends)
        self.max_runs = sum(len(ends) for ends, _ in self._ends)
        if not self.steps:
            raise DatasetError("It holds no steps. Give a dataset with some episodes in it.")
        declared = self.steps * (nbytes_of(self.obs_spec) + nbytes_of(self.action_spec))
        require_plausible(f"With {self.steps:,} steps, it", declared, episodes.size)

        if provenance.total_steps not in (None, self.steps) and count == len(present):
            self.warnings.append(
                f"The metadata counts {provenance.total_steps:,} steps, but there are "
                f"{self.steps:,}. Unless the episodes were edited, download the dataset again."
            )
        if self._unfinished:
            self.notes.append(
                f"Episodes that end with neither flag count as truncated: {self._unfinished:,}."
            )
        if self._flagged_early:
            self.notes.append(
                f"Episodes with a flag set before their last step: {self._flagged_early:,}. "
                "Returns and sequences stop at each such flag."
            )

    def tables(self) -> Iterator[Table]:
        obs_specs, action_specs = leaf_specs(self.obs_spec), leaf_specs(self.action_spec)
        for number, (ends, terminated) in enumerate(self._ends):
            if not (steps := int(ends[-1]) + 1):
                continue
            name = f"episode_{number}"
            keys = "observations", "actions", "rewards"
            obs, action, reward = self._episodes.columns(number, keys)
            obs = nested_like(self._obs_layout, obs, f"{name}/observations")
            obs = tree.map_leaves(_fit_to_spec, obs, obs_specs)
            action = nested_like(action_specs, action, f"{name}/actions")
            action = tree.map_leaves(_fit_to_spec, action, action_specs)
            require_shape(nested_like(None, reward, f"{name}/rewards"), (), "a single number")
            for column in (*tree.leaves(action), reward):
                _require_rows(column, steps)
            for column in tree.leaves(obs):
                if column.rows != steps + 1:
                    raise DatasetError(
                        f"{name} has {steps:,} actions, so {column.name} needs {steps + 1:,} rows, "
                        f"but it has {column.rows:,}. Record the first observation and the last."
                    )
            yield Table(
                obs=obs,
                action=action,
                reward=reward,
                ends=ends,
                terminated=terminated,
                is_episode=True,
            )

    def _space(
        self, metadata: dict[str, Any], key: str, wanted: Spec | None, frames: int = 1
    ) -> tuple[Spec, Tree]:
        """The spec that was asked for if the dataset's means the same, and its stored layout."""
        if metadata.get(key) is None:
            if wanted is None:
                raise DatasetError(
                    f"There is no {key} in its metadata. Keep metadata.json beside the data, "
                    "or give obs_spec and action_spec."
                )
            return wanted, leaf_specs(wanted)
        is_obs = key == "observation_space"
        own = StoredSpace(metadata[key], key, may_leave_out=is_obs)
        if own.left_out:
            self.warnings.append(left_out_warning([f"{n} ({kind})" for n, kind in own.left_out]))
        wanted = wanted and spec_as_stored(wanted, size_of(own.spec), frames)
        compatible = partial(_is_compatible, any_bounds=is_obs)
        if wanted and (found := first_difference(own.spec, wanted, key, compatible)):
            raise DatasetError(
                "Its {} is {}, but the environment's is {}. ".format(*found)
                + "Use the environment that it was recorded in"
                + (", with masked=True." if MASK in getattr(own.spec, "spaces", ()) else ".")
            )
        return wanted or own.spec, own.layout

    def _count(self, present: set[int], count: int | None) -> int:
        if count is None:
            count = max(present, default=-1) + 1
        if (first_absent := min({*range(len(present) + 1)} - present)) < count:
            raise DatasetError(
                f"episode_{first_absent} is missing, of {count:,} in all. "
                "The dataset is incomplete: copy or download it again."
            )
        if len(present) > count:
            self.warnings.append(
                f"It holds {len(present):,} episodes, but the metadata counts {count:,}. "
                "As in Minari, only those are read."
            )
        return count

    def _ends_of(self, number: int) -> tuple[Array, Array]:
        columns = self._episodes.columns(number, ("terminations", "truncations"))
        terminations, truncations = (nested_like(None, c, f"episode_{number}") for c in columns)
        _require_rows(truncations, terminations.rows)
        terminals = flagged_rows(terminations)
        flagged = np.union1d(terminals, flagged_rows(truncations))
        ends = np.union1d(flagged, [terminations.rows - 1])
        self._unfinished += len(ends) > len(flagged) and terminations.rows > 0
        self._flagged_early += len(ends) > 1
        return ends, np.isin(ends, terminals)

    def _take(self, provenance: Provenance) -> None:
        self.warnings += provenance.warnings
        self.reference_scores = provenance.reference_scores
        self.reference_env = provenance.reference_env
        self.statistics = provenance.statistics
        if env := provenance.env:
            self.env_id = env.id
            if env.max_episode_steps and math.isfinite(env.max_episode_steps):
                self.time_limit = int(env.max_episode_steps)
        if self.reference_env not in (None, env):
            self.notes.append(
                f"The reference scores belong to {self.reference_env}, and not to the recorded "
                "environment. So the dataset's own normalized score is only a rough guide."
            )


def _require_rows(column: Column, steps: int) -> None:
    if column.rows != steps:
        raise DatasetError(
            f"{column.name} has {column.rows:,} rows, but the episode's terminations have "
            f"{steps:,}. Give each a row for each step."
        )


def _fit_to_spec(column: Column, spec: Leaf) -> Column:
    if isinstance(column, ArrowColumn) and column.row_shape == (spec.low.size,):
        column.row_shape = spec.shape or (1,)
    # Told by how the rows are stored: releases before JPEG wrote no setting that says so.
    is_bytes = column.dtype == object or (column.dtype == np.uint8 and len(column.row_shape) == 1)
    if is_bytes and spec.dtype == np.uint8 and len(spec.shape) in (2, 3):
        return JpegColumn(column, spec.shape)
    require_shape(column, spec.shape, "its space")
    return column


def _is_compatible(one: Leaf, other: Leaf, *, any_bounds: bool) -> bool:
    if type(one) is not type(other) or one.shape != other.shape:
        return False
    if not isinstance(one, Box):
        return np.array_equal(one.low, other.low) and np.array_equal(one.high, other.high)
    return (one.dtype.kind == "f") == (other.dtype.kind == "f") and (
        any_bounds or (np.allclose(one.low, other.low) and np.allclose(one.high, other.high))
    )
