"""Samplers pick slots, and read no payload.

The public classes are only settings, so one can serve several buffers. Each buffer asks it for
a `Picker`, which holds the state.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn, TypeAlias

import numpy as np

from keelrl._arrays import namespace, to_numpy
from keelrl._support import fraction
from keelrl.errors import CheckpointError
from keelrl.kernels import BoundCall
from keelrl.records import Array
from keelrl.replay._layout import EMPTY, LARGEST_WEIGHT, ROUNDS_OF_REJECTION, STATUS, Staging
from keelrl.replay._rings import Rings
from keelrl.replay._storage import Storage
from keelrl.replay._sum_tree import SumTree


@dataclass(frozen=True)
class Uniform:
    """Uniform sampling with replacement: a batch may hold the same transition twice."""


@dataclass(frozen=True)
class WithoutReplacement:
    """Sampling in shuffled passes over the buffer, like epochs over a dataset.

    Each transition that is stored when a pass begins is drawn once in that pass, unless it is
    overwritten first.
    """


@dataclass(kw_only=True, slots=True)
class Prioritized:
    """Prioritized experience replay (Schaul et al. 2016, arXiv:1511.05952).

    A transition is drawn with probability proportional to `priority ** alpha`. New transitions get
    the largest priority so far, and `ReplayBuffer.update_priorities` sets new ones. A batch's
    importance weights are `probability ** -beta`, divided by the largest in the batch.

    Attributes:
        alpha: How much priorities count, from 0 (uniform) to 1. It cannot be changed later.
        beta: How much the weights correct for the bias, from 0 (not at all) to 1 (fully). To
            anneal it, assign to it between samples.
    """

    alpha: float = 0.6
    beta: float = 0.4

    def __setattr__(self, name: str, value: float) -> None:
        if name == "alpha" and hasattr(self, name):
            raise AttributeError("alpha is worked into the stored priorities, so it cannot change.")
        object.__setattr__(self, name, fraction(name, value))


Sampler: TypeAlias = Uniform | Prioritized | WithoutReplacement
SAMPLERS: dict[str, type[Sampler]] = {
    "uniform": Uniform,
    "prioritized": Prioritized,
    "without_replacement": WithoutReplacement,
}


class Picker(ABC):
    """Slots and weights are arrays on the host, and tensors on a device."""

    def __init__(self, storage: Rings, rng: np.random.Generator) -> None:
        self._storage = storage
        self._rng = rng

    @abstractmethod
    def pick(self, count: int, length: int) -> Any:
        """Slots at which `length` consecutive transitions start."""

    def importance_weights(self, slots: Any, weights: Any) -> None:  # noqa: B027
        """Correct `weights`, which are 1, for the probabilities that `slots` were drawn with."""

    def pick_windows(self, count: int, length: int) -> tuple[Any, Any]:
        """The ring and the first row's number of windows that each hold a transition.

        A picked transition may lie anywhere in its window. So every transition is in `length`
        windows, however near it is to an end of its episode or of its ring.
        """
        rings, numbers = self._storage.numbers(self.pick(count, 1))
        return rings, numbers - self._integers(length, count)

    def window_weights(self, slots: Any, is_transition: Any) -> Any:
        """The importance weight of each window. Both arguments are `[window, row]`."""
        return namespace(slots).ones_like(slots[:, 0])

    def reset(self) -> None:  # noqa: B027
        """Take note of all that has been written to the storage without going through `append`."""

    def prioritize(self, slots: Any, errors: Any) -> None:  # noqa: B027
        """Take new errors for these slots; those of -1 have been overwritten."""

    def state_dict(self) -> dict[str, Any]:
        return {}

    def check_state(self, state: dict[str, Any], rows: list[Array]) -> None:  # noqa: B027
        """Refuse a state that does not go with the saved `rows`, before anything is loaded."""

    def load_state_dict(self, state: dict[str, Any]) -> None:  # noqa: B027
        """Called once the storage has been loaded."""

    def _integers(self, high: int, count: int) -> Any:
        return self._rng.integers(high, size=count)

    def _window_counts(self, length: int) -> Any:
        """How many windows overlap the stored rows of each ring."""
        heads, ring = self._storage.heads, self._storage.ring
        return namespace(heads).where(heads < ring, heads, ring) + (length - 1) * (heads > 0)


class ByPriority(Picker):
    """What prioritized pickers share, whichever tree holds their weights."""

    _settings: Prioritized
    _tree: Any
    _largest: Any

    def window_weights(self, slots: Any, is_transition: Any) -> Any:
        return self._corrections((self._tree.weights[slots] * is_transition).sum(1))

    def state_dict(self) -> dict[str, Any]:
        leaves = to_numpy(self._tree.weights).astype(np.float64, copy=False)
        weights = [leaves[part] for part in self._storage.filled()]
        return {"alpha": self._settings.alpha, "largest": self._largest.item(), "weights": weights}

    def check_state(self, state: dict[str, Any], rows: list[Array]) -> None:
        if state["alpha"] != self._settings.alpha:
            raise CheckpointError(
                f"The saved priorities have an alpha of {state['alpha']}, which cannot change."
            )
        for weights, ring in zip(state["weights"], rows, strict=True):
            if not np.array_equal(weights != 0, ring[:, STATUS] != EMPTY):
                raise CheckpointError("The saved priorities do not match the saved rows.")
            if (
                not (weights >= 0).all()
                or not weights.max(initial=1) <= state["largest"] <= LARGEST_WEIGHT
            ):
                raise CheckpointError("The saved priorities are out of range.")

    def load_state_dict(self, state: dict[str, Any]) -> None:
        weights = np.zeros(self._storage.slots)
        for part, saved in zip(self._storage.filled(), state["weights"], strict=True):
            weights[part] = saved
        self._tree.replace_all(weights)
        self._largest[0] = state["largest"]

    def _corrections(self, priorities: Any) -> Any:
        """The importance weights of draws in proportion to these."""
        return (priorities.min() / priorities) ** self._exponent()

    def _exponent(self) -> Any:
        return self._settings.beta


class HostPicker(Picker):
    _storage: Storage

    def __init__(self, storage: Storage, rng: np.random.Generator) -> None:
        super().__init__(storage, rng)
        self._generator = storage.kernels.generator_handle(rng)
        self._largest = np.ones(1)  # of the weights so far, which new transitions get

    def append(self, staging: Staging) -> None:
        """Write staged steps to the storage, and take note of what that changes."""
        self._storage.append(staging, self._largest)


class BindablePicker(HostPicker):
    """One that also offers its methods as calls that need no Python."""

    @abstractmethod
    def bind_pick(self, slots: Array, on_empty: Callable[[], NoReturn]) -> list[BoundCall]: ...

    def bind_importance_weights(self, slots: Array, beta: Array, weights: Array) -> list[BoundCall]:
        return []

    def bind_append(self, staging: Staging) -> list[BoundCall]:
        return [self._storage.bind_append(staging, self._largest)]

    def bind_prioritize(self, slots: Array, errors: Array) -> list[BoundCall]:
        return []


class UniformPicker(BindablePicker):
    def pick(self, count: int, length: int) -> Array:
        slots = np.empty(count, np.int64)
        if self._storage.draw(self._generator, length, slots):
            return slots
        return self._rng.choice(self._storage.all_usable(length), count)

    def pick_windows(self, count: int, length: int) -> tuple[Array, Array]:
        """Every window is equally likely, where picking transitions would favour full ones."""
        heads = self._storage.heads
        ends = np.cumsum(self._window_counts(length))
        rings, firsts = np.empty((2, count), np.int64)
        missing = np.arange(count)
        while len(missing):
            cells = self._rng.integers(ends[-1], size=len(missing))
            rings[missing] = drawn = ends.searchsorted(cells, "right")
            firsts[missing] = numbers = heads[drawn] - (ends[drawn] - cells)
            missing = missing[~self._storage.span(drawn, numbers, length)[1].any(1)]
        return rings, firsts

    def bind_pick(self, slots: Array, on_empty: Callable[[], NoReturn]) -> list[BoundCall]:
        return [self._storage.bind_draw(self._rng, slots, on_empty)]


class PrioritizedPicker(BindablePicker, ByPriority):
    _tree: SumTree
    BYTES_PER_SLOT = 10

    def __init__(self, storage: Storage, rng: np.random.Generator, settings: Prioritized) -> None:
        super().__init__(storage, rng)
        self._settings = settings
        self._tree = SumTree(storage.slots)
        self._beta = np.zeros(1)

    def pick(self, count: int, length: int) -> Array:
        if length == 1:  # only transitions have weight
            return self._tree.draw(self._generator, count)
        slots = self._draw_usable(count + count // 32 + 2, length)
        for attempt in range(1, ROUNDS_OF_REJECTION):
            if len(slots) >= count:
                return slots[:count]
            more = self._draw_usable((count - len(slots) + 2) << attempt, length)
            slots = np.concatenate([slots, more])
        starts = self._storage.all_usable(length)  # since hardly any are usable
        weights = self._tree.weights[starts]
        return self._rng.choice(starts, count, p=weights / weights.sum())

    def bind_pick(self, slots: Array, on_empty: Callable[[], NoReturn]) -> list[BoundCall]:
        return self._tree.bind_draw(self._rng, slots, on_empty)

    def importance_weights(self, slots: Array, weights: Array) -> None:
        self._beta[0] = self._settings.beta
        self._storage.kernels.importance_weights(self._tree.weights, slots, self._beta, weights)

    def bind_importance_weights(self, slots: Array, beta: Array, weights: Array) -> list[BoundCall]:
        return [
            self._storage.kernels.importance_weights.bind(self._tree.weights, slots, beta, weights)
        ]

    def append(self, staging: Staging) -> None:
        self._storage.append(staging, self._largest)
        self._tree.assign(staging.changed, staging.weights)

    def bind_append(self, staging: Staging) -> list[BoundCall]:
        assign = self._tree.bind_assign(staging.changed, staging.weights)
        return [*super().bind_append(staging), assign]

    def reset(self) -> None:
        self._tree.replace_all(self._storage.is_transition(slice(self._storage.filled()[-1].stop)))
        self._largest[0] = 1

    def prioritize(self, slots: Array, errors: Array) -> None:
        weights, alpha = np.empty(len(slots)), self._settings.alpha
        self._storage.kernels.prioritize(errors, slots, alpha, self._largest, weights)
        self._tree.assign(slots, weights)

    def bind_prioritize(self, slots: Array, errors: Array) -> list[BoundCall]:
        weights, alpha = np.empty(len(slots)), self._settings.alpha
        return [
            self._storage.kernels.prioritize.bind(errors, slots, alpha, self._largest, weights),
            self._tree.bind_assign(slots, weights),
        ]

    def _draw_usable(self, count: int, length: int) -> Array:
        return self._storage.usable(self._tree.draw(self._generator, count), length)


class WithoutReplacementPicker(HostPicker):
    """Keeps ids and not slots, so that a row which is overwritten meanwhile is skipped."""

    def __init__(self, storage: Storage, rng: np.random.Generator) -> None:
        super().__init__(storage, rng)
        self._length = 1
        self._remaining: Array = np.zeros(0, np.int64)

    def pick(self, count: int, length: int) -> Array:
        remaining = self._remaining if length == self._length else self._remaining[:0]
        picked: Array = np.zeros(0, np.int64)
        while (missing := count - len(picked)) > 0:
            if not len(remaining):
                starts = self._rng.permutation(self._storage.all_usable(length))
                # Those already in this batch go last, so that it holds no needless repeat.
                starts = starts[np.argsort(np.isin(starts, picked), kind="stable")]
                remaining = self._storage.ids(starts)
            slots = self._storage.locate(remaining[:missing])
            picked, remaining = np.concatenate([picked, slots[slots >= 0]]), remaining[missing:]
        self._length, self._remaining = length, remaining
        return picked

    def state_dict(self) -> dict[str, Any]:
        return {"length": self._length, "remaining": self._remaining}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._length, self._remaining = state["length"], np.array(state["remaining"], np.int64)


def make_picker(sampler: Sampler, storage: Storage, rng: np.random.Generator) -> HostPicker:
    if isinstance(sampler, Prioritized):
        return PrioritizedPicker(storage, rng, sampler)
    return (UniformPicker if isinstance(sampler, Uniform) else WithoutReplacementPicker)(
        storage, rng
    )
