"""The replay buffer: checks what comes in, and joins the storage to a sampler."""

from __future__ import annotations

import os
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from keelrl._random import derive_seed
from keelrl._support import fraction, whole_number
from keelrl.records import Array, Batch, Rollout, Step
from keelrl.replay import _saving
from keelrl.replay._hindsight import Hindsight
from keelrl.replay._host import HostCalls
from keelrl.replay._layout import Layout
from keelrl.replay._relabelling import Relabeller
from keelrl.replay._samplers import Sampler, Uniform, WithoutReplacement
from keelrl.specs import Box, Composite, as_spec
from keelrl.tree import Tree

if TYPE_CHECKING:
    import torch

    from keelrl.replay._device.calls import DeviceCalls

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
        device: Keep the rows as tensors on this torch device, and sample tensors. Nothing then
            waits for the device, so tensors' shapes and dtypes are checked, but not their values.

    Attributes:
        device: The `torch.device`, or None if the rows are NumPy arrays on the host.

    Raises:
        ValueError: `capacity` cannot hold one step of each environment, or the observations are
            not stacks of `frame_stack` frames, or they or its functions do not suit `hindsight`,
            or `device` is given with `mmap_dir`, `hindsight` or `WithoutReplacement`.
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
        device: str | torch.device | None = None,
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
        parts = layout, self.num_envs, self.capacity // self.num_envs, self.sampler, self._rng
        self._calls: HostCalls | DeviceCalls
        # Of one step's arrays, where having these is all that casting would ask of them.
        self._exact_forms = []
        if device is None:
            folder = None if mmap_dir is None else Path(mmap_dir).expanduser()
            self._calls = host = HostCalls(*parts, folder)
            if not extras and isinstance(self.obs_spec, Box) and isinstance(self.action_spec, Box):
                self._exact_forms = [(view.shape, view.dtype) for view in host.staging.views]
        elif mmap_dir is not None or isinstance(self.sampler, WithoutReplacement):
            _refuse_on_device("WithoutReplacement" if mmap_dir is None else "mmap_dir")
        else:
            from keelrl.replay._device import calls  # which imports torch

            self._calls = calls.DeviceCalls(*parts, device)
        self.device: torch.device | None = self._calls.device
        self._storage, self._picker = self._calls.storage, self._calls.picker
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
            if hindsight is not None or self.device is None:
                self._host("hindsight").set_hindsight(hindsight, self.obs_spec)
            # `make_buffer` sets this if its config asks for hindsight: it has no environment.
            self._awaits_hindsight = False

    @property
    def _relabeller(self) -> Relabeller | None:
        return self._calls.relabeller if isinstance(self._calls, HostCalls) else None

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
        if self.device:
            settings["device"] = self.device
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
                with self._lock:
                    self._calls.append(arrays)
                return
        checked = self._checked((self.num_envs,), obs, actions, step, step.final_obs, extras)
        with self._lock:
            self._calls.append(checked)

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
        with self._lock:
            self._calls.extend(arrays)

    def _extend_rings(self, rings: Array, rollout: Rollout, *, extras: Tree = None) -> None:
        """Add transitions `[rows, ...]` in order, each to the ring that `rings` names.

        This serves agents that act at different times: a ring may occur often, or not at all.
        """
        if not isinstance(rollout, Rollout):
            raise TypeError(f"Expected a keelrl.Rollout, but got a {type(rollout).__name__}.")
        host = self._host("Adding to some environments only")
        rings = np.asarray(rings)
        if rings.ndim != 1 or (rings.dtype.kind not in "iu" and rings.size):
            raise TypeError(
                f"rings must be one integer for each row, but it is {rings.dtype}{rings.shape}."
            )
        arrays = self._checked(
            rings.shape, rollout.obs, rollout.action, rollout, rollout.next_obs, extras
        )
        if len(rings):
            with self._lock:
                host.extend_rings(rings, arrays)

    def sample(self, batch_size: int) -> Batch:
        """Draw a batch of transitions.

        Args:
            batch_size: The number of transitions.

        Returns:
            A `Batch` of new NumPy arrays, `[batch_size, ...]`. `Batch.to` makes tensors of them.
                With a `device`, they are tensors on it.

        Raises:
            ValueError: The buffer is empty.
        """
        count = checked_batch_size(batch_size, 1)
        with self._lock:
            return self._calls.sample(count, self._ready_n_step(), self.gamma)

    def sample_sequences(self, batch_size: int, length: int) -> Batch:
        """Draw sequences of consecutive transitions, each from within one episode.

        Args:
            batch_size: The number of sequences.
            length: The number of transitions in each.

        Returns:
            A `Batch` of arrays `[batch_size, length, ...]`, except that `weight` and `id` are
                `[batch_size]`, and belong to the first transition of each sequence.

        Raises:
            ValueError: No stored episode has `length` steps, or the buffer is on a device.
        """
        host, length = self._host("sample_sequences"), whole_number("length", length, at_least=1)
        count = checked_batch_size(batch_size, length)
        with self._lock:
            return host.sequences(count, length, self._ready_n_step(), self.gamma)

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
                On a device, such an error or id is skipped instead.
        """
        with self._lock:
            self._calls.prioritize(ids, errors)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the buffer to one safetensors file, atomically.

        Args:
            path: The file to write. An existing file is replaced.
        """
        with self._lock:
            _saving.save(self, path)

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        *,
        mmap_dir: str | os.PathLike[str] | None = None,
        hindsight: Hindsight | None = None,
        device: str | torch.device | None = None,
    ) -> ReplayBuffer:
        """Read a buffer that `save` wrote.

        Args:
            path: The file.
            mmap_dir: Keep the rows in a temporary memory-mapped file in this folder.
            hindsight: As for a new buffer. A file holds no functions, so give it again.
            device: As for a new buffer. It need not be where the saved one was.

        Returns:
            A buffer that draws the same samples as the saved one would have drawn next, if it is
                on the same kind of device.

        Raises:
            CheckpointError: The file is damaged, is from a newer keelrl, or holds no buffer.

        Warns:
            RuntimeWarning: The buffer was saved with hindsight, and none is given.
        """
        return _saving.load(cls, path, mmap_dir=mmap_dir, hindsight=hindsight, device=device)

    def state_dict(self) -> dict[str, Any]:
        """Return the contents, the priorities and the random state.

        Returns:
            A dict of arrays and plain values. On the host, the large arrays are views and not
                copies, so they change when the buffer does.
        """
        with self._lock:
            return _saving.state_of(self)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Replace the contents with those of another buffer.

        Args:
            state: What `state_dict` returned.

        Raises:
            CheckpointError: The other buffer differs in its specs, `capacity`, `num_envs`,
                `frame_stack`, `extras`, kind of sampler or `alpha`.
        """
        with self._lock:
            _saving.restore(self, state)

    def _set_capture(self, mode: str) -> None:
        if not isinstance(self._calls, HostCalls):
            self._calls.set_capture(mode)

    def _host(self, purpose: str) -> HostCalls:
        if not isinstance(self._calls, HostCalls):
            _refuse_on_device(purpose)
        return self._calls

    def _checked(
        self,
        batch: tuple[int, ...],
        obs: Tree,
        action: Tree,
        outcome: Step | Rollout,
        next_obs: Tree,
        extras: Tree,
    ) -> list[Any]:
        """Every array or tensor of some steps, in the order of the staging views."""
        cast = self._calls.cast
        if extras is not None or self._extras_spec.spaces:
            extras = cast(self._extras_spec, {} if extras is None else extras, batch, "extras")
        next_name = "final_obs" if isinstance(outcome, Step) else "next_obs"
        return [
            cast(_REWARD, outcome.reward, batch, "reward"),
            cast(_FLAG, outcome.terminated, batch, "terminated"),
            cast(_FLAG, outcome.truncated, batch, "truncated"),
            *self._storage.layout.flatten(
                cast(self.action_spec, action, batch, "action"),
                extras or {},
                cast(self.obs_spec, obs, batch, "obs"),
                cast(self.obs_spec, next_obs, batch, next_name),
            ),
        ]

    def _sample_windows(self, batch_size: int, length: int, burn_in: int) -> Batch:
        """Draw about `batch_size` rows, in sequences of `length`, for a recurrent network.

        The batch is flat, as that of `sample` is, and its observations are `Context`s.
        """
        length = whole_number("length", length, at_least=1)
        burn_in = whole_number("burn_in", burn_in, at_least=0)
        count = max(checked_batch_size(batch_size, 1) // length, 1)
        checked_batch_size(count, burn_in + length)
        with self._lock:
            return self._calls.windows(count, length, burn_in, self._ready_n_step(), self.gamma)

    def _ready_n_step(self) -> int:
        """How many steps a sample may span. Raises unless the buffer can be sampled."""
        if self._storage.is_empty():
            refuse_empty()
        if self._awaits_hindsight:
            raise ValueError(
                "The config asks for hindsight, which needs the environment's functions. In a loop "
                "of your own, set buffer.hindsight = Hindsight(env.unwrapped.compute_reward, ...)."
            )
        return min(self.n_step, self._storage.ring)

    def _for_normalizers(self, obs: Tree) -> Tree:
        """What a policy's normalizers should take in for these added observations.

        With hindsight, achieved goals count as desired ones too. The real ones may never vary, and
        statistics of those alone would clip every new goal to the same value.
        """
        return self._relabeller.with_both_goals(obs) if self._relabeller else obs


def checked_batch_size(count: int, length: int) -> int:
    count = whole_number("batch_size", count, at_least=1)
    if count * length > _LARGEST_BATCH:
        raise ValueError(f"A batch can hold {_LARGEST_BATCH:,} transitions. Ask for fewer.")
    return count


def refuse_empty() -> NoReturn:
    raise ValueError("The replay buffer is empty. Add a step before sampling.")


def _refuse_on_device(what: str) -> NoReturn:
    raise ValueError(
        f"{what} needs a replay buffer on the host, but this one has a device. Make it with "
        "device=None: it then copies tensors to the host, and batch.to(device) moves them back."
    )
