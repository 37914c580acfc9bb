"""What the user gave as `env`, resolved once into the value that the rest of keelrl takes."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property
from numbers import Real
from pathlib import Path
from types import ModuleType
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec

from keelrl._support import (
    FOR_ENV_ARGUMENTS,
    is_file_source,
    run_file,
    split_source,
    unknown_name,
    unknown_name_in,
    whole_number,
)
from keelrl.envs import _pickling
from keelrl.envs._adapter import unwrapped
from keelrl.envs._adapting import Adaptation, Replays
from keelrl.envs._arguments import read_arguments
from keelrl.envs._atari import Game, is_atari
from keelrl.envs._base import Env
from keelrl.envs._batch import build_batch, is_factory, takes_num_envs
from keelrl.envs._camera import Camera, filming
from keelrl.envs._customizing import Customization, read_wrappers
from keelrl.envs._dynamics import Dynamics
from keelrl.envs._ids import InTorch, Registered, full_id, implementation_of
from keelrl.envs._on_host import on_host
from keelrl.envs._pettingzoo.names import Named, find_named, find_registered
from keelrl.envs._simulators import NOT_IN_WORKERS, VMAS_PREFIX, find_scenario, is_simulator
from keelrl.envs._stacking import FrameStack, require_one_agent, slides
from keelrl.specs import is_shaped_as_stacks

BACKENDS = ("auto", "compiled", "gymnasium", "torch")
_SAME_TASK = {"CartPole-v0": "CartPole-v1"}


@dataclass(frozen=True, eq=False)
class EnvSource:
    """Where environments come from: an id, a name in a file, or an object. Make one with `of`.

    Attributes:
        name: Text that means the same from another folder and at a later date, for a run to
            store. None for an object.
    """

    name: str | None
    _object: Any = None
    _file: Path | None = None
    _named: Named | None = None  # for text that is neither a file nor a Gymnasium id
    _adaptation: Adaptation = field(default_factory=Adaptation)
    _customization: Customization = field(default_factory=Customization)

    @classmethod
    def of(cls, env: Any) -> EnvSource:
        """Resolve anything that `make_env` takes. A file must exist, and is run on first use.

        Raises:
            FileNotFoundError: The file does not exist.
            UnknownSourceError: Nothing here has that id or module.
        """
        if isinstance(env, EnvSource):
            return env
        if isinstance(env, ModuleType):  # a game's, as PettingZoo's examples import it
            env = env.__name__
        if not isinstance(env, str):
            return cls(None, env)
        if is_file_source(env):
            path, name = split_source(env, "environment")
            return cls(f"{path}:{name}", _file=path)
        if named := find_scenario(env):
            return cls(named.name, named.factory, _named=named)
        try:
            return cls(full_id(env))
        except ValueError:
            if (named := find_named(env)) is None:
                raise
        return cls(named.name, named.factory, _named=named)

    def customized(self, kwargs: Any = None, wrappers: Any = None) -> EnvSource:
        """The same source with more arguments, and more wrappers around those that it has."""
        own = self._customization
        customization = Customization(
            {**own.kwargs, **read_arguments({} if kwargs is None else kwargs, "env_kwargs")},
            own.wrappers + read_wrappers(() if wrappers is None else wrappers),
        )
        return replace(self, _customization=customization) if customization else self

    def adapted(
        self,
        *,
        masked: bool = False,
        state: bool = False,
        replayable: Replays = False,
        action_repeat: int = 1,
    ) -> EnvSource:
        """The same source with more options. Those of earlier calls stay.

        Args:
            masked: Unless the observation holds an action mask, add the one from
                `info["action_mask"]` or `action_masks()`.
            state: Add a PettingZoo game's `state()` to its observation, if it has one.
            replayable: Keep each episode's start and actions, so that `state_dict` can save them.
            action_repeat: Hold each action for so many steps.
        """
        own = self._adaptation
        adaptation = Adaptation(
            masked=own.masked or masked,
            state=own.state or state,
            replayable=own.replayable or replayable,
            action_repeat=max(
                own.action_repeat, whole_number("action_repeat", action_repeat, at_least=1)
            ),
        )
        return self if adaptation == own else replace(self, _adaptation=adaptation)

    @property
    def label(self) -> str:
        """A short name, as for a run's folder."""
        if self._named:
            return self._named.label
        return self._file.stem if self._file else self.name or "custom"

    @property
    def registration(self) -> EnvSpec | None:
        """The entry by which Gymnasium makes the same, if there is an id and nothing around it."""
        if self.name is None or not (self._is_id or isinstance(self._loaded, Registered)):
            return None
        spec = gymnasium.registry.get(self.name.rpartition(":")[2])
        if spec is None or self._customization.wrappers or self._adaptation.action_repeat > 1:
            return None
        if not (kwargs := dict(self._customization.kwargs)):
            return spec
        limit = kwargs.pop("max_episode_steps", None) or spec.max_episode_steps
        limit = None if limit == -1 else limit  # Gymnasium's way to ask for none
        return replace(spec, kwargs=spec.kwargs | kwargs, max_episode_steps=limit)

    @property
    def task(self) -> str | None:
        """The key of its presets: "atari", "mujoco:name", "vmas:name", or the bare id or game.

        None for an object or a file.
        """
        if self._named:
            return self._named.task
        if self.name is None or self._file:
            return None
        if is_atari(self.name):
            return "atari"
        env_id = self.name.rpartition(":")[2]
        spec = gymnasium.registry.get(env_id)
        if spec and str(spec.entry_point).startswith("gymnasium.envs.mujoco."):
            return f"mujoco:{spec.name}"
        return _SAME_TASK.get(env_id, env_id)

    @property
    def is_live(self) -> bool:
        """Whether it is an environment that already exists, so that no more can be made."""
        if self._is_id:
            return False
        return not (isinstance(self._loaded, (Dynamics, Game)) or is_factory(self._loaded))

    def is_same_instance(self, other: EnvSource) -> bool:
        are_live = self.is_live and other.is_live
        return are_live and unwrapped(self._loaded) is unwrapped(other._loaded)

    @property
    def takes_num_envs(self) -> bool:
        """Whether it is a factory of whole batches, which can be told their size."""
        return not self._is_id and takes_num_envs(self._loaded)

    def make(
        self,
        num_envs: int | None = None,
        *,
        default_num_envs: int = 1,
        workers: int = 0,
        backend: str = "auto",
        info_keys: Sequence[str] = (),
        worker_timeout: float | None = None,
        restart_workers: bool = False,
        frame_stack: int = 1,
        unless_stacked: bool = False,
        device: Any = None,
    ) -> Env:
        """A batch, as from `make_env`. A source of fixed size ignores `default_num_envs`.

        It stacks `frame_stack` observations, but with `unless_stacked` not if they come so.
        """
        if num_envs is not None:
            num_envs = whole_number("num_envs", num_envs, at_least=1)
        workers = whole_number("workers", workers, at_least=0)
        if backend not in BACKENDS:
            raise ValueError(unknown_name("backend", str(backend), BACKENDS))
        if isinstance(info_keys, str):
            raise TypeError(f"info_keys must be a sequence of keys, such as [{info_keys!r}].")
        if isinstance(worker_timeout, bool) or not isinstance(worker_timeout, Real | None):
            raise TypeError(f"worker_timeout must be a number of seconds, not {worker_timeout!r}.")
        if worker_timeout is not None and not worker_timeout > 0:
            raise ValueError(f"worker_timeout must be above 0, but it is {worker_timeout}.")

        count = num_envs or default_num_envs
        options: dict[str, Any] = {"backend": backend, "info_keys": tuple(info_keys)}
        if workers and (self._is_simulator or backend == "torch"):
            raise ValueError(NOT_IN_WORKERS)
        if workers > count:
            raise ValueError(
                f"{workers} workers need an environment each, but num_envs is {count}. "
                "Raise num_envs, or use fewer workers."
            )
        if not workers and (worker_timeout is not None or restart_workers):
            warnings.warn(
                "worker_timeout and restart_workers do nothing without workers. Set workers too.",
                RuntimeWarning,
                stacklevel=3,
            )

        def build() -> Env:
            env: Env
            if workers:
                from keelrl.envs._workers.pool import WorkerPool

                packed = self.pack(backend)
                env = WorkerPool(
                    packed,
                    count,
                    workers,
                    timeout=worker_timeout,
                    restart=restart_workers,
                    **options,
                )
            else:
                source = self._under(backend)
                here = {"adaptation": self._adaptation, "device": device}
                env = build_batch(source, num_envs, count, **here, **options)
            env._name = self.name or env._name
            return env

        env = self._stackable(build(), frame_stack)
        if frame_stack > 1 and unless_stacked and is_shaped_as_stacks(env.obs_spec, frame_stack):
            if self.task == "atari":
                return env
            is_kept = self.is_live or env._simulator.is_only_instance
            with nullcontext() if is_kept else env:
                if slides(on_host(env)):
                    frame_stack = 1
            if not is_kept:  # anew, since its wrappers have counted those steps
                env = build()
        return env if frame_stack == 1 else FrameStack(env, frame_stack)

    @contextmanager
    def open(self, num_envs: int | None = None, **options: Any) -> Iterator[Env]:
        """`make` a batch, and close it afterwards unless its environments are the caller's own."""
        env = self.make(num_envs, **options)
        try:
            yield env
        finally:
            if not self.is_live:
                env.close()

    def make_shard(
        self, indices: range, backend: str, info_keys: Sequence[str], frame_stack: int = 1
    ) -> Env:
        """The environments at `indices` of a batch that is split between processes."""
        count = len(indices)
        env = build_batch(
            self._under(backend), count, count, backend, info_keys, self._adaptation, is_shard=True
        )
        env._first = indices.start
        self._stackable(env, frame_stack)
        return env if frame_stack == 1 else FrameStack(env, frame_stack)

    @contextmanager
    def film(self, frame_stack: int = 1) -> Iterator[Camera]:
        """One environment that can be seen in colour."""
        factory = None if self.is_live else self._under("gymnasium")
        with filming(self.open(backend="gymnasium"), factory, self._adaptation) as camera:
            require_one_agent(camera.env, frame_stack)
            is_stacked = frame_stack > 1
            yield replace(camera, env=FrameStack(camera.env, frame_stack)) if is_stacked else camera

    def pack(self, backend: str) -> bytes:
        """For `unpack` in another process. An id is resolved here, and a file is run there."""
        if self._is_simulator or backend == "torch":
            raise ValueError(NOT_IN_WORKERS)
        if self.is_live:
            raise ValueError(
                f"{self.name or self._object} is a live environment, which cannot move to another "
                "process. Give an id or a factory of single environments, or leave workers out."
            )
        source = self.name if self._file else self._plain(backend)
        return _pickling.pack((source, self._adaptation, self._customization))

    @classmethod
    def unpack(cls, packed: bytes) -> EnvSource:
        source, adaptation, customization = _pickling.unpack(packed)
        return replace(cls.of(source), _adaptation=adaptation, _customization=customization)

    @property
    def _is_id(self) -> bool:
        """Whether its name is Gymnasium's id, with or without a module."""
        return bool(self.name) and not (self._file or self._named)

    @property
    def _is_simulator(self) -> bool:
        """Whether it is known to give tensors, before anything is made."""
        return is_simulator(self._object) or (self.name or "").startswith(VMAS_PREFIX)

    def _stackable(self, env: Env, frames: int) -> Env:
        with ExitStack() as on_failure:
            if not self.is_live:
                on_failure.callback(env.close)
            require_one_agent(env, frames)
            on_failure.pop_all()
        return env

    def _under(self, backend: str) -> Any:
        """What a batch is built from."""
        return self._customization.applied_to(self._plain(backend))

    def _plain(self, backend: str) -> Any:
        """The same, before it is customized. Only for an id does the backend decide it."""
        if not (self.name and self._is_id):
            return self._loaded
        if not self._customization and self._adaptation.action_repeat == 1:
            return implementation_of(self.name, backend)
        if backend == "compiled" or isinstance(implementation_of(self.name, backend), InTorch):
            raise ValueError(
                f"The {backend} version of {self.name} is the plain task, without env_kwargs, "
                "wrappers or action_repeat. Use backend 'auto', which then takes Gymnasium's."
            )
        return implementation_of(self.name, "gymnasium")

    @cached_property
    def _loaded(self) -> Any:
        """The object that was given, or that the file holds."""
        if self.name and self._file:
            return _load(self._file, self.name.rpartition(":")[2])
        return self._object


def _load(path: Path, name: str) -> Any:
    if "(" in name:
        raise ValueError(f"{name} is a call, where a name should be. {FOR_ENV_ARGUMENTS}")
    before = set(gymnasium.registry)
    module = run_file(path, "environment")
    if hasattr(module, name):
        return getattr(module, name)
    if name in gymnasium.registry:
        return Registered(name)
    if game := find_registered(name):
        return game.factory
    text = path.read_bytes()  # its ids are not new if it was run before
    ids = [key for key in gymnasium.registry if key not in before or key.encode() in text]
    raise ValueError(f"{path} has no such factory. {unknown_name_in(module, name, ids)}")
