"""A buffer's work on the host. `_device/calls.py` has the same methods for tensors."""

from collections.abc import Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

import numpy as np

from keelrl.records import Array, Batch
from keelrl.replay._hindsight import Hindsight
from keelrl.replay._inputs import as_array, cast_to_host, check_forms, finite_magnitudes
from keelrl.replay._layout import Layout, Staging
from keelrl.replay._relabelling import Relabeller
from keelrl.replay._samplers import Prioritized, PrioritizedPicker, Sampler, make_picker
from keelrl.replay._storage import Storage
from keelrl.replay._windows import Windows
from keelrl.specs import Spec
from keelrl.tree import flatten_time


class HostCalls:
    """Steps come as checked arrays, in the order of the staging views."""

    device = None

    def __init__(
        self,
        layout: Layout,
        num_envs: int,
        ring: int,
        sampler: Sampler,
        rng: np.random.Generator,
        mmap_dir: Path | None,
    ) -> None:
        per_slot = isinstance(sampler, Prioritized) * PrioritizedPicker.BYTES_PER_SLOT
        self.storage = Storage(layout, num_envs, ring, mmap_dir, per_slot * num_envs * ring)
        self.picker = make_picker(sampler, self.storage, rng)
        self.cast, self._rng = cast_to_host, rng
        self.relabeller: Relabeller | None = None
        self.staging = Staging(layout, (num_envs,))
        self._partial: Staging | None = None  # the last of `extend_rings`, whose size often recurs

    def set_hindsight(self, hindsight: Hindsight | None, obs_spec: Spec) -> None:
        self.relabeller = (
            Relabeller(hindsight, self.storage, obs_spec, self._rng) if hindsight else None
        )

    def append(self, arrays: Sequence[Array], staging: Staging | None = None) -> None:
        staging = staging or self.staging
        for view, array in zip(staging.views, arrays):  # noqa: B905
            view[...] = array
        self.picker.append(staging)

    def extend(self, arrays: Sequence[Array]) -> None:
        batch = arrays[0].shape
        if batch[0]:
            self.append(arrays, None if batch[0] == 1 else Staging(self.storage.layout, batch))

    def extend_rings(self, rings: Array, arrays: Sequence[Array]) -> None:
        count = self.storage.num_envs
        if (least := rings[rings.argmin()]) < 0 or rings[rings.argmax()] >= count:
            raise ValueError(
                f"rings holds {least if least < 0 else rings.max()}, but the buffer's rings are "
                f"0 to {count - 1}. Nothing was added."
            )
        if self._partial is None or len(self._partial.steps) != len(rings):
            self._partial = Staging(self.storage.layout, rings.shape)
        self._partial.rings = rings.astype(np.int64)
        self.append(arrays, self._partial)

    def sample(self, count: int, n_step: int, gamma: float) -> Batch:
        slots = self.picker.pick(count, 1)
        batch = self.storage.read(slots, n_step, gamma)
        if relabeller := self.relabeller:
            relabeller.relabel(batch, slots, relabeller.choose_goals(slots), gamma)
        self.picker.importance_weights(slots, batch.weight)
        return batch

    def sequences(self, count: int, length: int, n_step: int, gamma: float) -> Batch:
        starts = self.picker.pick(count, length)
        slots = self.storage.ahead(starts[:, None], np.arange(length))
        batch = self.storage.read(slots, n_step, gamma)
        if relabeller := self.relabeller:  # one goal, from after the last step
            goal_slots = relabeller.choose_goals(slots[:, -1].copy()).repeat(length)
            relabeller.relabel(_flattened(batch), slots.ravel(), goal_slots, gamma)
        batch.id, batch.weight = batch.id[:, 0].copy(), batch.weight[:, 0].copy()
        self.picker.importance_weights(starts, batch.weight)
        return batch

    def windows(self, count: int, length: int, burn_in: int, n_step: int, gamma: float) -> Batch:
        windows = Windows(self.storage, self.picker, count, length, burn_in, n_step)
        batch = self.storage.read(windows.row_slots, n_step, gamma)
        if self.relabeller:
            windows.relabel(batch, self.relabeller, gamma)
        return windows.around(batch)

    def prioritize(self, ids: Any, errors: Any) -> None:
        ids, errors = as_array(ids), as_array(errors)
        check_forms(ids, errors)
        if ids.size:
            errors = finite_magnitudes(errors)
            self.picker.prioritize(self.storage.locate(ids.astype(np.int64)), errors)


def _flattened(batch: Batch) -> Batch:
    """Views of a batch of sequences, along one axis."""
    return Batch(**flatten_time({each.name: getattr(batch, each.name) for each in fields(batch)}))
