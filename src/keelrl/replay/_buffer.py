"""The replay buffer: checks what comes in, and joins the storage to a sampler."""

from __future__ import annotations

import math
import os
import threading
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from keelrl import _storage
from keelrl._random import derive_seed
from keelrl._support import fraction, whole_number
from keelrl.errors import CheckpointError
from keelrl.records import Array, Batch, Rollout, Step
from keelrl.replay._hindsight import Hindsight
from keelrl.replay._layout import Layout, Staging
from keelrl.replay._relabelling import Relabeller
from keelrl.replay._samplers import (
    SAMPLERS,
    Prioritized,
    PrioritizedPicker,
    Sampler,
    Uniform,
    make_picker,
)
from keelrl.replay._storage import Storage
from keelrl.replay._windows import Windows
from keelrl.specs import Box, Composite, as_spec, first_difference, from_json
from keelrl.tree import Tree, flatten_time

_REWARD = Box(-np.inf, np.inf, ())
_FLAG = Box(0, 1, (), np.bool_)
_LARGEST_BATCH = 2**24


class ReplayBuffer:
    """A replay buffer that overwrites its oldest transitions when it is full.

    Each observation is stored once, although it belongs to two transitions and perhaps to several
    frame stacks. One thread may add while another samples. `len(buffer)` counts transitions.

    Args:
        capacity: The number of rows, over all environments. An episode takes one row for each
            step, and `frame_stack` more.
        obs_spec: The spec or Gymnasium space of one observation.
        action_spec: The spec or Gymnasium space of one action.
        num_envs: The number of environments in each step that is added.
        n_step: The length of n-step returns: a sampled reward is a sum over up to this many steps.
        gamma: The discount factor, for `Batch.reward` and `Batch.discount`.
        frame_stack: If above 1, observations are stacks `[frame_stack, ...]` that move on by one
            frame at each step, and only the new frame is stored.
        sampler: `Uniform()`, which is the default, `Prioritized(...)` or `WithoutReplacement()`.
        hindsight: A `Hindsight`, to sample transitions with goals that were achieved later.
        extras: The specs of further fields, by name. Give their values to `add` or `extend`, and
            read them from `Batch.extras`.
        mmap_dir: Keep the rows in a temporary memory-mapped file in this folder.
        seed: Seeds the sampling.

    Raises:
        ValueError: `capacity` cannot hold one step of each environment, or the observations are
            not stacks of `frame_stack` frames, or they or its functions do not suit `hindsight`.
        MemoryError: The buffer would not fit in this machine's memory.
        OSError: The buffer would not fit in `mmap_dir`.
    """

    def __init__(
        self,
        capacity: int,
        obs_spec: Any,
        action_spec: Any,
        *,
        num_envs: int = 1,
        n_step: int = 1,
        gamma: float = 0.99,
        frame_stack: int = 1,
        sampler: Sampler | None = None,
        extras: Mapping[str, Any] | None = None,
        mmap_dir: str | os.PathLike[str] | None = None,
        seed: int | None = None,
        hindsight: Hindsight | None = None,
    ) -> None:
        self.capacity = whole_number("capacity", capacity, at_least=1)
        self.num_envs = whole_number("num_envs", num_envs, at_least=1)
        self.n_step = whole_number("n_step", n_step, at_least=1)
        self.gamma = fraction("gamma", gamma)
        self.frame_stack = whole_number("frame_stack", frame_stack, at_least=1)
        self.obs_spec = as_spec(obs_spec)
        self.action_spec = as_spec(action_spec)
        self._sampler = Uniform() if sampler is None else sampler
        if not isinstance(self.sampler, Sampler):
            raise TypeError(
                "sampler must be Uniform(), Prioritized() or WithoutReplacement(), "
                f"but it is {sampler!r}."
            )
        if not isinstance(extras, Mapping | None):
            raise TypeError(f"extras must be a dict of specs, but it is {extras!r}.")
        if self.capacity < (least := self.num_envs * (self.frame_stack + 1)):
            raise ValueError(
                f"A buffer of size {capacity} is too small: one step of each environment takes "
                f"{least} rows."
            )
        entropy = None if seed is None else whole_number("seed", seed, at_least=0)
        self._rng = np.random.default_rng(
            None if entropy is None else derive_seed(entropy, "replay")
        )

        self._extras_spec = Composite(extras or {})
        layout = Layout(self.obs_spec, self.action_spec, self._extras_spec, self.frame_stack)
        prioritized = isinstance(self.sampler, Prioritized)
        self._storage = Storage(
            layout,
            self.num_envs,
            self.capacity // self.num_envs,
            None if mmap_dir is None else Path(mmap_dir).expanduser(),
            extra_bytes=prioritized * self.capacity * PrioritizedPicker.BYTES_PER_SLOT,
        )
        self._picker = make_picker(self.sampler, self._storage, self._rng)
        self._staging = Staging(layout, (self.num_envs,))
        self._partial: Staging | None = None  # the last of `_extend_rings`, whose size often recurs
        # Of one step's arrays, where having these is all that casting would ask of them.
        self._exact_forms = []
        if not extras and isinstance(self.obs_spec, Box) and isinstance(self.action_spec, Box):
            self._exact_forms = [(view.shape, view.dtype) for view in self._staging.views]
        self._lock = threading.RLock()
        self.hindsight = hindsight

    @property
    def sampler(self) -> Sampler:
        """The sampler that the buffer was made with."""
        return self._sampler

    @property
    def hindsight(self) -> Hindsight | None:
        """How samples are relabelled, if they are. It changes no row, so it can be set any time."""
        return self._relabeller.hindsight if self._relabeller else None

    @hindsight.setter
    def hindsight(self, hindsight: Hindsight | None) -> None:
        if not isinstance(hindsight, Hindsight | None):
            raise TypeError(
                "hindsight must be a keelrl.replay.Hindsight, such as "
                f"Hindsight(env.unwrapped.compute_reward), but it is {hindsight!r}."
            )
        with self._lock:
            self._relabeller = hindsight and Relabeller(
                hindsight, self._storage, self.obs_spec, self._rng
            )
            # `make_buffer` sets this if its config asks for hindsight: it has no environment.
            self._awaits_hindsight = False

    def __len__(self) -> int:
        return self._storage.transitions

    def __repr__(self) -> str:
        settings: dict[str, object] = {
            "capacity": f"{self.capacity:_}",
            "sampler": self.sampler,
            "gamma": self.gamma,
        }
        for name in ("num_envs", "n_step", "frame_stack"):
            if (value := getattr(self, name)) != 1:
                settings[name] = value
        settings |= {"obs_spec": self.obs_spec, "action_spec": self.action_spec}
        if self._extras_spec.spaces:
            settings["extras"] = self._extras_spec.spaces
        if self.hindsight:
            settings["hindsight"] = self.hindsight.strategy
        listed = ", ".join(f"{name}={value}" for name, value in settings.items())
        return f"<ReplayBuffer of {len(self):,} transition{'s' * (len(self) != 1)}: {listed}>"

    def add(self, obs: Tree, actions: Tree, step: Step, *, extras: Tree = None) -> None:
        """Add one step of every environment.

        If `obs` is not where an environment's last step ended, that episode is closed as truncated.

        Args:
            obs: The observations that the actions were chosen from, `[num_envs, ...]`.
            actions: The actions, `[num_envs, ...]`.
            step: What `Env.step` returned for those actions.
            extras: A dict with an array `[num_envs, ...]` for each of the buffer's `extras`.

        Raises:
            TypeError: `step` is not a `Step`, or a value is of the wrong type.
            ValueError: A value does not fit its spec or is not finite, or a frame stack did not
                move on by one frame. Nothing is added.
        """
        if not isinstance(step, Step):
            raise TypeError(f"step must be a keelrl.Step, but it is a {type(step).__name__}.")
        if extras is None and self._exact_forms:
            arrays = step.reward, step.terminated, step.truncated, actions, obs, step.final_obs
            for array, (shape, dtype) in zip(arrays, self._exact_forms):  # noqa: B905
                if (
                    type(array) is not np.ndarray
                    or array.dtype is not dtype
                    or array.shape != shape
                ):
                    break
            else:  # nothing needs casting, which would take longer than all the rest
                self._store(arrays, self._staging)
                return
        checked = self._checked((self.num_envs,), obs, actions, step, step.final_obs, extras)
        self._store(checked, self._staging)

    def extend(self, rollout: Rollout, *, extras: Tree = None) -> None:
        """Add a whole rollout, as if by calling `add` for each step.

        Args:
            rollout: Consecutive steps, with arrays `[time, num_envs, ...]`.
            extras: A dict with an array `[time, num_envs, ...]` for each of the buffer's `extras`.

        Raises:
            TypeError: `rollout` is not a `Rollout`, or a value is of the wrong type.
            ValueError: As for `add`. Nothing is added.
        """
        if not isinstance(rollout, Rollout):
            raise TypeError(f"Expected a keelrl.Rollout, but got a {type(rollout).__name__}.")
        batch = (*np.shape(rollout.reward)[:1], self.num_envs)
        arrays = self._checked(
            batch, rollout.obs, rollout.action, rollout, rollout.next_obs, extras
        )
        if batch[0]:
            self._store(
                arrays, self._staging if batch[0] == 1 else Staging(self._storage.layout, batch)
            )

    def _extend_rings(self, rings: Array, rollout: Rollout, *, extras: Tree = None) -> None:
        """Add transitions `[rows, ...]` in order, each to the ring that `rings` names.

        This serves agents that act at different times: a ring may occur often, or not at all.
        """
        if not isinstance(rollout, Rollout):
            raise TypeError(f"Expected a keelrl.Rollout, but got a {type(rollout).__name__}.")
        rings = np.asarray(rings)
        if rings.ndim != 1 or (rings.dtype.kind not in "iu" and rings.size):
            raise TypeError(
                f"rings must be one integer for each row, but it is {rings.dtype}{rings.shape}."
            )
        arrays = self._checked(
            rings.shape, rollout.obs, rollout.action, rollout, rollout.next_obs, extras
        )
        if not len(rings):
            return
        if (least := rings[rings.argmin()]) < 0 or rings[rings.argmax()] >= self.num_envs:
            raise ValueError(
                f"rings holds {least if least < 0 else rings.max()}, but the buffer's rings are "
                f"0 to {self.num_envs - 1}. Nothing was added."
            )
        with self._lock:
            if self._partial is None or len(self._partial.steps) != len(rings):
                self._partial = Staging(self._storage.layout, rings.shape)
            self._partial.rings = rings.astype(np.int64)
            self._store(arrays, self._partial)

    def sample(self, batch_size: int) -> Batch:
        """Draw a batch of transitions.

        Args:
            batch_size: The number of transitions.

        Returns:
            A `Batch` of new NumPy arrays, `[batch_size, ...]`. `Batch.to` makes tensors of them.

        Raises:
            ValueError: The buffer is empty.
        """
        return self._sample(batch_size, None)

    def sample_sequences(self, batch_size: int, length: int) -> Batch:
        """Draw sequences of consecutive transitions, each from within one episode.

        Args:
            batch_size: The number of sequences.
            length: The number of transitions in each.

        Returns:
            A `Batch` of arrays `[batch_size, length, ...]`, except that `weight` and `id` are
                `[batch_size]`, and belong to the first transition of each sequence.

        Raises:
            ValueError: No stored episode has `length` steps.
        """
        return self._sample(batch_size, whole_number("length", length, at_least=1))

    def update_priorities(self, ids: Any, errors: Any) -> None:
        """Set the priorities of sampled transitions to `abs(errors) + 1e-6`.

        Transitions that have been overwritten since they were drawn are skipped. Only a
        `Prioritized` sampler uses priorities, but the call is valid with any sampler.

        Args:
            ids: A batch's `id`, as an array or tensor `[batch_size]`.
            errors: Usually the TD errors, as an array or tensor `[batch_size]`.

        Raises:
            TypeError: The ids are not integers, or the errors are not numbers.
            ValueError: The shapes differ, an error is not finite, or an id is not from this buffer.
        """
        ids, errors = _on_host(ids), _on_host(errors)
        if ids.dtype.kind not in "iu" and ids.size:
            raise TypeError(f"ids must be integers, but their dtype is {ids.dtype}.")
        if errors.dtype.kind not in "iuf":
            raise TypeError(f"errors must be numbers, but their dtype is {errors.dtype}.")
        if ids.ndim != 1 or errors.shape != ids.shape:
            raise ValueError(
                f"ids have shape {ids.shape} and errors {errors.shape}. Both must be [batch]."
            )
        if not ids.size:
            return
        errors = np.abs(errors, dtype=np.float64)
        if not math.isfinite(errors[errors.argmax()]):
            raise ValueError("errors holds NaN or an infinity. No priority was changed.")
        with self._lock:
            self._picker.prioritize(self._storage.locate(ids.astype(np.int64)), errors)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the buffer to one safetensors file, atomically.

        Args:
            path: The file to write. An existing file is replaced.
        """
        with self._lock:
            _storage.save(Path(path).expanduser(), self.state_dict())

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        *,
        mmap_dir: str | os.PathLike[str] | None = None,
        hindsight: Hindsight | None = None,
    ) -> ReplayBuffer:
        """Read a buffer that `save` wrote.

        Args:
            path: The file.
            mmap_dir: Keep the rows in a temporary memory-mapped file in this folder.
            hindsight: As for a new buffer. A file holds no functions, so give it again.

        Returns:
            A buffer that draws the same samples as the saved one would have drawn next.

        Raises:
            CheckpointError: The file is damaged, is from a newer keelrl, or holds no buffer.

        Warns:
            RuntimeWarning: The buffer was saved with hindsight, and none is given.
        """
        state = _storage.load(Path(path).expanduser())
        if state.get("kind") != "replay_buffer":
            raise CheckpointError(f"{path} holds no replay buffer. Give a file from buffer.save.")
        form = state["form"]
        buffer = cls(
            form["capacity"],
            from_json(form["obs_spec"]),
            from_json(form["action_spec"]),
            num_envs=form["num_envs"],
            frame_stack=form["frame_stack"],
            extras={name: from_json(spec) for name, spec in form["extras"].items()},
            sampler=SAMPLERS[form["sampler"]](**state["sampler_settings"]),
            n_step=state["n_step"],
            gamma=state["gamma"],
            mmap_dir=mmap_dir,
            hindsight=hindsight,
        )
        buffer.load_state_dict(state)
        if "hindsight" in state and hindsight is None:
            warnings.warn(
                f"{path} was saved with hindsight, whose functions a file does not hold, so its "
                "samples keep their real goals. To relabel them, give hindsight again.",
                RuntimeWarning,
                stacklevel=2,
            )
        return buffer

    def state_dict(self) -> dict[str, Any]:
        """Return the contents, the priorities and the random state.

        Returns:
            A dict of arrays and plain values. The large arrays are views and not copies, so they
                change when the buffer does.
        """
        with self._lock:
            return {
                "kind": "replay_buffer",
                "form": self._form(),
                "n_step": self.n_step,
                "gamma": self.gamma,
                "sampler_settings": asdict(self.sampler),
                "storage": self._storage.state_dict(),
                "picker": self._picker.state_dict(),
                "rng": self._rng.bit_generator.state,
                **({"hindsight": self._relabeller.state_dict()} if self._relabeller else {}),
            }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Replace the contents with those of another buffer.

        Args:
            state: What `state_dict` returned.

        Raises:
            CheckpointError: The other buffer differs in its specs, `capacity`, `num_envs`,
                `frame_stack`, `extras`, kind of sampler or `alpha`.
        """
        for name, ours in self._form().items():
            if (saved := state["form"][name]) != ours:
                found, source = (name, saved, ours), "settings"
                if name.endswith("_spec"):
                    found = first_difference(from_json(saved), from_json(ours), name) or found
                    source = "environment"
                raise CheckpointError(
                    "The saved replay buffer's {} is {}, but this one's is {}. ".format(*found)
                    + f"Use the {source} that it was made with."
                )
        self._picker.check_state(state["picker"], state["storage"]["rows"])
        with self._lock:
            self._storage.load_state_dict(state["storage"])
            self._picker.load_state_dict(state["picker"])
            self._rng.bit_generator.state = state["rng"]
            if self._relabeller:
                self._relabeller.load_state_dict(state.get("hindsight", {}))

    def _form(self) -> dict[str, Any]:
        return {
            "capacity": self.capacity,
            "num_envs": self.num_envs,
            "frame_stack": self.frame_stack,
            "obs_spec": self.obs_spec.to_json(),
            "action_spec": self.action_spec.to_json(),
            "extras": self._extras_spec.to_json()["spaces"],
            "sampler": next(n for n, kind in SAMPLERS.items() if isinstance(self.sampler, kind)),
        }

    def _checked(
        self,
        batch: tuple[int, ...],
        obs: Tree,
        action: Tree,
        outcome: Step | Rollout,
        next_obs: Tree,
        extras: Tree,
    ) -> list[Array]:
        """Every array of some steps, in the order of the staging views."""
        if extras is not None or self._extras_spec.spaces:
            extras = self._extras_spec._cast({} if extras is None else extras, batch, "extras")
        next_name = "final_obs" if isinstance(outcome, Step) else "next_obs"
        return [
            _REWARD._cast(outcome.reward, batch, "reward"),
            _FLAG._cast(outcome.terminated, batch, "terminated"),
            _FLAG._cast(outcome.truncated, batch, "truncated"),
            *self._storage.layout.flatten(
                self.action_spec._cast(action, batch, "action"),
                extras or {},
                self.obs_spec._cast(obs, batch, "obs"),
                self.obs_spec._cast(next_obs, batch, next_name),
            ),
        ]

    def _store(self, arrays: Sequence[Array], staging: Staging) -> None:
        with self._lock:
            for view, array in zip(staging.views, arrays):  # noqa: B905
                view[...] = array
            self._picker.append(staging)

    def _sample(self, count: int, length: int | None) -> Batch:
        count = checked_batch_size(count, length or 1)
        with self._lock:
            storage = self._ready_storage()
            slots = starts = self._picker.pick(count, length or 1)
            if length:
                slots = storage.ahead(starts[:, None], np.arange(length))
            batch = storage.read(slots, min(self.n_step, storage.ring), self.gamma)
            if (relabeller := self._relabeller) and length:  # one goal, from after the last step
                goal_slots = relabeller.choose_goals(slots[:, -1].copy()).repeat(length)
                relabeller.relabel(_flattened(batch), slots.ravel(), goal_slots, self.gamma)
            elif relabeller:
                relabeller.relabel(batch, slots, relabeller.choose_goals(slots), self.gamma)
            if length:
                batch.id, batch.weight = batch.id[:, 0].copy(), batch.weight[:, 0].copy()
            self._picker.importance_weights(starts, batch.weight)
        return batch

    def _sample_windows(self, batch_size: int, length: int, burn_in: int) -> Batch:
        """Draw about `batch_size` rows, in sequences of `length`, for a recurrent network.

        The batch is flat, as that of `sample` is, and its observations are `Context`s.
        """
        length = whole_number("length", length, at_least=1)
        burn_in = whole_number("burn_in", burn_in, at_least=0)
        count = max(checked_batch_size(batch_size, 1) // length, 1)
        n_step = min(self.n_step, self._storage.ring)
        checked_batch_size(count, burn_in + length)
        with self._lock:
            storage = self._ready_storage()
            windows = Windows(storage, self._picker, count, length, burn_in, n_step)
            batch = storage.read(windows.row_slots, n_step, self.gamma)
            if self._relabeller:
                windows.relabel(batch, self._relabeller, self.gamma)
            return windows.around(batch)

    def _ready_storage(self) -> Storage:
        if not self._storage.transitions:
            refuse_empty()
        if self._awaits_hindsight:
            raise ValueError(
                "The config asks for hindsight, which needs the environment's functions. In a loop "
                "of your own, set buffer.hindsight = Hindsight(env.unwrapped.compute_reward, ...)."
            )
        return self._storage

    def _for_normalizers(self, obs: Tree) -> Tree:
        """What a policy's normalizers should take in for these added observations.

        With hindsight, achieved goals count as desired ones too. The real ones may never vary, and
        statistics of those alone would clip every new goal to the same value.
        """
        return self._relabeller.with_both_goals(obs) if self._relabeller else obs


def _flattened(batch: Batch) -> Batch:
    """Views of a batch of sequences, along one axis."""
    return Batch(**flatten_time({each.name: getattr(batch, each.name) for each in fields(batch)}))


def checked_batch_size(count: int, length: int) -> int:
    count = whole_number("batch_size", count, at_least=1)
    if count * length > _LARGEST_BATCH:
        raise ValueError(f"A batch can hold {_LARGEST_BATCH:,} transitions. Ask for fewer.")
    return count


def refuse_empty() -> NoReturn:
    raise ValueError("The replay buffer is empty. Add a step before sampling.")


def _on_host(values: Any) -> Array:
    if hasattr(values, "detach"):  # a tensor, told apart without importing torch
        values = values.detach().cpu()
        values = (values.double() if values.is_floating_point() else values).numpy()
    return np.asarray(values)
