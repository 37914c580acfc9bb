"""A buffer's `extend`, `sample` and `update_priorities`, as calls that need no Python.

They run the methods' own loops on the buffer's own arrays, so the two mix freely. They do not take
its lock: no other thread may use the buffer meanwhile.
"""

from collections.abc import Callable
from typing import NoReturn

import numpy as np

from keelrl.kernels import BoundCall, Compiled, require_array
from keelrl.records import Array, Batch, Rollout
from keelrl.replay._buffer import ReplayBuffer, checked_batch_size, refuse_empty
from keelrl.replay._layout import Staging
from keelrl.replay._samplers import BindablePicker
from keelrl.replay._storage import Storage


def can_bind(buffer: ReplayBuffer) -> bool:
    storage = buffer._storage
    return (
        isinstance(storage, Storage)
        and isinstance(buffer._picker, BindablePicker)
        and storage.layout.is_plain  # which rules out hindsight, whose observations are dicts
        and isinstance(storage.kernels.write, Compiled)
    )


def bind_extend(buffer: ReplayBuffer, rollout: Rollout) -> list[BoundCall]:
    """`rollout` has the specs' own dtypes. Its discrete values are taken to exist."""
    staging = Staging(buffer._storage.layout, (len(rollout.reward), buffer.num_envs))
    flags = rollout.terminated, rollout.truncated
    arrays = rollout.reward, *flags, rollout.action, rollout.obs, rollout.next_obs
    fields = []
    for view, array in zip(staging.views, arrays, strict=True):
        require_array(array, view.shape, view.dtype)
        offset = view.ctypes.data - staging.steps.ctypes.data
        fields.append((offset, array.nbytes // len(staging.steps), array.ctypes.data))
    stage = _picker(buffer)._storage.kernels.stage.bind(
        staging.steps, np.array(fields, np.int64), keep=arrays
    )
    return [stage, *_picker(buffer).bind_append(staging)]


def bind_sample(
    buffer: ReplayBuffer, batch_size: int, beta: Array
) -> tuple[Batch, list[BoundCall]]:
    """A batch, and the calls that fill it. `beta[0]` stands in for a `Prioritized` sampler's."""
    require_array(beta, (1,), np.dtype(np.float64))
    picker = _picker(buffer)
    storage = picker._storage
    slots = np.zeros(checked_batch_size(batch_size, 1), np.int64)
    batch, read = storage.bind_read(slots, min(buffer.n_step, storage.ring), buffer.gamma)
    pick = picker.bind_pick(slots, refuse_empty)
    return batch, [*pick, read, *picker.bind_importance_weights(slots, beta, batch.weight)]


def bind_update_priorities(
    buffer: ReplayBuffer, ids: Array, errors: Array, on_non_finite: Callable[[], NoReturn]
) -> list[BoundCall]:
    """`errors` are float32."""
    require_array(ids, (len(ids),), np.dtype(np.int64))
    require_array(errors, ids.shape, np.dtype(np.float32))
    slots = np.zeros(len(ids), np.int64)
    return [
        _picker(buffer)._storage.kernels.count_non_finite.bind(errors, fail=on_non_finite),
        _picker(buffer)._storage.bind_locate(ids, slots),
        *_picker(buffer).bind_prioritize(slots, errors),
    ]


def _picker(buffer: ReplayBuffer) -> BindablePicker:
    assert can_bind(buffer)
    assert isinstance(buffer._picker, BindablePicker)
    return buffer._picker
