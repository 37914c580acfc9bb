"""Gymnasium's ids, and what each stands for under each backend."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import gymnasium
from gymnasium.envs.registration import (
    find_highest_version,
    get_env_id,
    load_env_creator,
    parse_env_id,
)

from keelrl import kernels
from keelrl._support import UnknownSourceError, import_module, missing, unknown_name
from keelrl.envs._atari import Game, is_atari, register_if_named
from keelrl.envs._base import Env
from keelrl.envs._classic import CLASSIC
from keelrl.envs._dynamics import Dynamics

IN_TORCH = "CartPole-v0", "CartPole-v1", "Pendulum-v1"


@dataclass(frozen=True, slots=True)
class Registered:
    """The factory of a Gymnasium id."""

    env_id: str

    def __call__(self, **arguments: Any) -> gymnasium.Env[Any, Any]:
        with self._explaining_imports():
            # Every step is checked on our side, with errors in place of warnings.
            return gymnasium.make(self.env_id, disable_env_checker=True, **arguments)

    def creator(self) -> Any:
        """The class or function that the id stands for."""
        entry_point: Any = gymnasium.spec(self.env_id.rpartition(":")[2]).entry_point
        with self._explaining_imports():
            return load_env_creator(entry_point) if isinstance(entry_point, str) else entry_point

    @contextmanager
    def _explaining_imports(self) -> Iterator[None]:
        try:
            yield
        except gymnasium.error.DependencyNotInstalled as error:
            if getattr(error.__cause__, "name", None) == "mujoco":
                raise missing("mujoco", self.env_id) from error
            raise ImportError(f"{self.env_id} needs another package. {error}") from error


@dataclass(frozen=True, slots=True)
class InTorch:
    """The factory of a classic task's batch of tensors."""

    env_id: str

    def make(self, num_envs: int, device: Any, info_keys: Sequence[str]) -> Env:
        from keelrl.envs._device.classic import TorchClassic

        return TorchClassic(self.env_id, num_envs, device or "cpu", info_keys)


def full_id(text: str) -> str:
    """`id` or `module:id` with its version, so that it will mean the same at a later date."""
    module, colon, env_id = text.rpartition(":")
    if module:
        import_module(module, text)
    register_if_named(env_id)
    return f"{module}{colon}{_registered_id(env_id)}"


def implementation_of(env_id: str, backend: str) -> Game | Dynamics | InTorch | Registered:
    if backend == "torch" and env_id in IN_TORCH and _is_stock_classic(env_id):
        return InTorch(env_id)
    if backend == "torch":
        return Registered(env_id)  # which may be a simulator's
    if is_atari(env_id):
        return Game.of(env_id)
    if backend != "gymnasium" and _is_stock_classic(env_id):
        if kernels.backend() == "numba":
            return CLASSIC[env_id]
        if backend == "compiled":
            raise ValueError(
                "backend 'compiled' needs Numba's kernels, but NumPy's are in use. "
                "Use backend 'auto', unset KEELRL_KERNELS, or run 'keelrl doctor'."
            )
    return Registered(env_id)


def _is_stock_classic(env_id: str) -> bool:
    """False too if the user has registered something else under a classic id."""
    if env_id not in CLASSIC:
        return False
    spec = gymnasium.registry[env_id]
    return (
        str(spec.entry_point).startswith("gymnasium.envs.classic_control.")
        and spec.max_episode_steps == CLASSIC[env_id].max_steps
        and not (spec.kwargs or spec.additional_wrappers)
    )


def _registered_id(env_id: str) -> str:
    if env_id in gymnasium.registry:
        return env_id
    try:
        namespace, name, version = parse_env_id(env_id)
    except gymnasium.error.Error:
        pass
    else:
        if namespace and all(spec.namespace != namespace for spec in gymnasium.registry.values()):
            raise UnknownSourceError(
                f"Unknown environment {env_id!r}: nothing has registered {namespace}. "
                f"Install the package that does, and write package:{env_id}"
            )
        newest = find_highest_version(namespace, name)
        if newest is not None:
            newest_id = get_env_id(namespace, name, newest)
            if version is None:
                return newest_id
            raise ValueError(f"Unknown environment {env_id!r}. Did you mean {newest_id!r}?")
    raise UnknownSourceError(
        f"{unknown_name('environment', env_id, gymnasium.registry)} "
        "For an id that another package registers, write package:id; for your own, file.py:name."
    )
