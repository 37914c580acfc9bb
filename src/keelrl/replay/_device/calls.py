"""A buffer's work on a device: adding a step, sampling and prioritizing are each one recording."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from keelrl._arrays import to_device, usable_device
from keelrl._capture import Captured, DeviceRng
from keelrl.records import Batch
from keelrl.replay._device.inputs import cast_to_device, moved
from keelrl.replay._device.samplers import (
    DevicePicker,
    DevicePrioritizedPicker,
    DeviceUniformPicker,
)
from keelrl.replay._device.storage import DeviceStorage
from keelrl.replay._inputs import check_forms
from keelrl.replay._layout import Layout
from keelrl.replay._memory import require_memory
from keelrl.replay._samplers import Prioritized, Sampler
from keelrl.replay._windows import Windows

_PICKER_BYTES = 8  # for each slot, at most


class DeviceCalls:
    """
    Attributes:
        cast: As `cast_to_host`, for this device.
        captured: Each call's `Captured`, by name.
    """

    def __init__(
        self,
        layout: Layout,
        num_envs: int,
        ring: int,
        sampler: Sampler,
        rng: np.random.Generator,
        device: Any,
    ) -> None:
        self.device = device = usable_device(device)
        self.rng = DeviceRng(rng, device)
        self.cast = partial(cast_to_device, device=device)
        if device.type == "cpu":  # where running out ends the process, and raises nothing
            require_memory(num_envs * ring * (2 * layout.row_bytes + _PICKER_BYTES), "")
        try:
            with torch.inference_mode(False):
                self.storage = DeviceStorage(layout, num_envs, ring, device)
                self.picker: DevicePicker = (
                    DevicePrioritizedPicker(self.storage, self.rng, sampler)
                    if isinstance(sampler, Prioritized)
                    else DeviceUniformPicker(self.storage, self.rng)
                )
        except torch.cuda.OutOfMemoryError as error:
            raise MemoryError(
                f"This replay buffer does not fit on {device}. Lower its capacity, or keep it on "
                "the host with device=None."
            ) from error
        self.set_capture("auto")

    def set_capture(self, mode: str) -> None:
        calls: dict[str, Callable[..., Any]] = {
            "append": self._append,
            "sample": self._sample,
            "windows": self._windows,
            "prioritize": self._prioritize,
        }
        self.captured = {name: Captured(call, mode) for name, call in calls.items()}

    def append(self, step: Sequence[Any]) -> None:
        """`step` is in the order of the staging views, and each tensor is `[env, ...]`."""
        self._run("append", *step)
        self.storage.has_steps = True

    def extend(self, steps: Sequence[Any]) -> None:
        """Step by step, so that one recording serves rollouts of any length."""
        for time in range(len(steps[0])):
            self.append([values[time] for values in steps])

    def sample(self, count: int, n_step: int, gamma: float) -> Batch:
        self.picker.refresh()
        batch: Batch = self._run("sample", count, n_step, gamma)
        return batch

    def windows(self, count: int, length: int, burn_in: int, n_step: int, gamma: float) -> Batch:
        self.picker.refresh()
        batch: Batch = self._run("windows", count, length, burn_in, n_step, gamma)
        # A replay returns a copy for each, where the host's two share one window.
        batch.next_obs.update({k: batch.obs[k] for k in ("window", "burn_in") if k in batch.obs})
        return batch

    def prioritize(self, ids: Any, errors: Any) -> None:
        ids, errors = (v if isinstance(v, Tensor) else np.asarray(v) for v in (ids, errors))
        check_forms(ids, errors)
        if len(ids) and isinstance(self.picker, DevicePrioritizedPicker):
            self._run("prioritize", self._to(ids, torch.int64), self._to(errors, torch.float32))

    def _to(self, values: Any, dtype: torch.dtype) -> Tensor:
        tensor = values if isinstance(values, Tensor) else to_device(values, self.device)
        return moved(tensor, self.device, dtype)

    def _run(self, name: str, *arguments: Any) -> Any:
        # Each of the caller's modes would otherwise get a recording, and each copies the rows.
        with torch.inference_mode(False), torch.no_grad():
            return self.captured[name](*arguments)

    def _append(self, *step: Tensor) -> None:
        self.picker.note_step(*self.storage.append(*step))

    def _sample(self, count: int, n_step: int, gamma: float) -> Batch:
        slots = self.picker.pick(count, 1)
        batch = self.storage.read(slots, n_step, gamma)
        self.picker.importance_weights(slots, batch.weight)
        return batch

    def _windows(self, count: int, length: int, burn_in: int, n_step: int, gamma: float) -> Batch:
        windows = Windows(self.storage, self.picker, count, length, burn_in, n_step)
        return windows.around(self.storage.read(windows.row_slots, n_step, gamma))

    def _prioritize(self, ids: Tensor, errors: Tensor) -> None:
        self.picker.prioritize(self.storage.locate(ids), errors)
