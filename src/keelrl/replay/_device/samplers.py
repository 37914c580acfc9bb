"""Pickers whose work has one shape, whatever the buffer holds."""

from abc import abstractmethod
from typing import Any

import numpy as np
import torch
from torch import Tensor

from keelrl._arrays import like, to_numpy
from keelrl._capture import DeviceRng
from keelrl.replay._device.storage import DeviceStorage
from keelrl.replay._device.sum_tree import LARGEST_WEIGHT, DeviceSumTree
from keelrl.replay._layout import EPSILON, ROUNDS_OF_REJECTION
from keelrl.replay._samplers import ByPriority, Picker, Prioritized

_RANDOM_BITS = 30  # in one draw, since MPS draws 32-bit integers


class DevicePicker(Picker):
    """It picks single transitions, so `length` is always 1."""

    _storage: DeviceStorage
    _rng: DeviceRng

    @abstractmethod
    def note_step(self, changed: Tensor, were_transitions: Tensor) -> None:
        """Take what the storage's `append` returned."""

    def refresh(self) -> None:
        """Bring the sampler's settings to the device. A captured call would not see them change."""

    def _integers(self, high: Any, count: int) -> Tensor:
        """`high` may be a tensor."""
        generator, device = self._rng.generator, self._rng.device
        halves = torch.randint(2**_RANDOM_BITS, (2, count), generator=generator, device=device)
        drawn: Tensor = halves[1].add(halves[0], alpha=2**_RANDOM_BITS) % high
        return drawn


class DeviceUniformPicker(DevicePicker):
    """Keeps a queue of each ring's transitions, so that no draw has to be rejected."""

    def __init__(self, storage: DeviceStorage, rng: DeviceRng) -> None:
        super().__init__(storage, rng)
        self._queues = storage.heads.new_zeros(storage.num_envs, storage.ring)
        self._tails = torch.zeros_like(storage.heads)  # where each queue's next slot goes
        self._lengths = torch.zeros_like(storage.heads)

    def note_step(self, changed: Tensor, were_transitions: Tensor) -> None:
        self._queues.scatter_(1, self._tails[:, None], changed[:, :1])
        self._tails.copy_((self._tails + 1) % self._storage.ring)
        self._lengths.add_(1 - were_transitions.sum(1))

    def pick(self, count: int, length: int) -> Tensor:
        rings, back = self._draw_places(self._lengths, count)
        slots: Tensor = self._queues[rings, (self._tails[rings] - back) % self._storage.ring]
        return slots

    def pick_windows(self, count: int, length: int) -> tuple[Tensor, Tensor]:
        """The first of several equally likely windows that holds a transition.

        In the rare case that none does, a window around a picked transition stands in.
        """
        storage = self._storage
        rings, back = self._draw_places(self._window_counts(length), ROUNDS_OF_REJECTION * count)
        sure_rings, sure_firsts = super().pick_windows(count, length)
        firsts = torch.cat([storage.heads[rings] - back, sure_firsts])
        rings = torch.cat([rings, sure_rings])
        is_usable = storage.span(rings, firsts, length)[1].any(1).view(-1, count)
        chosen = is_usable.int().argmax(0) * count + storage.arange(count)
        return rings[chosen], firsts[chosen]

    def load_state_dict(self, state: dict[str, Any]) -> None:
        storage = self._storage
        slots, is_transition = map(
            to_numpy,
            storage.span(
                storage.arange(storage.num_envs), storage.heads - storage.ring, storage.ring
            ),
        )
        # Each queue's transitions go at its end, oldest first.
        order = np.argsort(is_transition, axis=1, kind="stable")
        self._queues.copy_(like(np.take_along_axis(slots, order, 1), self._queues))
        self._lengths.copy_(like(is_transition.sum(1), self._lengths))
        self._tails.zero_()

    def _draw_places(self, sizes: Tensor, count: int) -> tuple[Tensor, Tensor]:
        """Of so many places in each ring, all equally likely: the ring, and from 1 to its size."""
        ends = sizes.cumsum(0)
        places = self._integers(ends[-1], count)
        rings = torch.searchsorted(ends, places, right=True)
        return rings, ends[rings] - places


class DevicePrioritizedPicker(DevicePicker, ByPriority):
    _tree: DeviceSumTree

    def __init__(self, storage: DeviceStorage, rng: DeviceRng, settings: Prioritized) -> None:
        super().__init__(storage, rng)
        self._settings = settings
        self._tree = DeviceSumTree(storage.slots, storage.device)
        self._largest = self._tree.weights.new_ones(1)
        self._beta = self._tree.weights.new_zeros(1)

    def refresh(self) -> None:
        self._beta.fill_(self._settings.beta)

    def note_step(self, changed: Tensor, were_transitions: Tensor) -> None:
        is_new = self._storage.arange(changed.shape[1]) == 0
        self._tree.assign(changed.ravel(), (is_new * self._largest).repeat(len(changed)))

    def pick(self, count: int, length: int) -> Tensor:
        return self._tree.draw(self._rng, count)

    def importance_weights(self, slots: Tensor, weights: Tensor) -> None:
        weights.copy_(self._corrections(self._tree.weights[slots]))

    def prioritize(self, slots: Tensor, errors: Tensor) -> None:
        """An error that is not finite is skipped, as an overwritten slot is."""
        spare, errors = self._tree.spare, errors.abs()
        counts = (slots >= 0) & (errors < torch.inf)
        weights = ((errors + EPSILON) ** self._settings.alpha).clamp(max=LARGEST_WEIGHT)
        weights = torch.where(counts, weights, 0)
        self._largest.copy_(self._largest.maximum(weights.max()))
        # Of a slot that repeats, the last error holds. A device's own writes have no order.
        slots, order = torch.where(counts, slots, spare).sort(stable=True)
        is_last = slots != torch.nn.functional.pad(slots[1:], (0, 1), value=-1)
        self._tree.assign(torch.where(is_last, slots, spare), weights[order] * is_last)

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"sums": self._tree.sums()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state | {"largest": min(state["largest"], LARGEST_WEIGHT)})
        self._tree.adopt_sums(state.get("sums", []))

    def _exponent(self) -> Tensor:
        return self._beta
