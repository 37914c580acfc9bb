"""The batched environment that the rest of keelrl sees."""

from __future__ import annotations

import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from keelrl import tree
from keelrl._random import env_seeds
from keelrl._support import nearest_name
from keelrl.envs._key_watch import KeyWatch
from keelrl.errors import EnvError
from keelrl.records import Step
from keelrl.specs import Spec
from keelrl.tree import Tree

RESTARTED = "restarted"  # the info key for environments whose step was lost with their worker


class EnvWarning(RuntimeWarning):
    """An environment has a fault that keelrl cannot make up for."""


@dataclass(frozen=True, kw_only=True)
class Simulator:
    """What a trainer must know of a simulator that gives tensors.

    Attributes:
        critic_keys: The entries of the observation that are meant for the critic alone.
        is_only_instance: Whether making a second one beside it may fail.
        is_in_lockstep: Whether all agents act at every step, and end together.
    """

    critic_keys: tuple[str, ...] = ()
    is_only_instance: bool = False
    is_in_lockstep: bool = True


class Env(ABC):
    """A vectorized environment: a batch of environments that step together.

    Get one from `make_env`. An environment whose episode ends is reset in the same step, so every
    step is a real transition. Use the batch in a `with` block, or call `close` when you are done.

    Attributes:
        obs_spec: The spec of one environment's observation.
        action_spec: The spec of one environment's action.
        num_envs: The number of environments, which is the leading axis of every value.
        agents: For a game of several agents, their names, in the game's own order. None for a
            single agent.
        device: For a simulator that gives tensors, their `torch.device`. Its observations and
            `Step`s then hold tensors on it. None for environments on the host.
    """

    agents: tuple[str, ...] | None = None
    device: Any = None
    _simulator = Simulator()
    _name: str | None = None  # the id or `file.py:name` that it was made from
    _inner: Env | None = None  # the batch that this one wraps
    _vector_env: Any = None  # Gymnasium's, with its wrappers, if that is what this one runs
    _may_keep_statistics = True  # False spares its processes the question
    _key_watch: KeyWatch | None = None  # until every one of `info_keys` has been reported
    # What to `_visit` the environments of a restarted worker with.
    _on_restart: tuple[Callable[[Any, Any], Any], Sequence[Any]] | None = None

    def __init__(self, obs_spec: Spec, action_spec: Spec, num_envs: int) -> None:
        self.obs_spec = obs_spec
        self.action_spec = action_spec
        self.num_envs = num_envs
        self._steps_taken: int | None = None  # since the last reset; None before the first
        self._is_out_of_step = False
        self._closed = False
        self._faults: dict[str, str] = {}  # by kind, for `check_env`; some are made up for
        self._warned: set[str] = set()
        self._first = 0  # the index of the first environment, where this is a shard of a batch

    def reset(self, *, seed: int | None = None) -> Tree:
        """Start a new episode in every environment.

        Args:
            seed: Each environment gets its own seed, derived from this one. With None, their
                random number generators continue from where they were.

        Returns:
            The first observations, `[num_envs, ...]`.

        Raises:
            EnvError: An observation does not fit its spec, or holds NaN or an infinity.
            WorkerError: An environment raised an exception in a worker, or the worker died.
        """
        self._require_open()
        seeds = None if seed is None else env_seeds(seed, self.num_envs)
        self._steps_taken, self._is_out_of_step = 0, False
        obs = self._reset(seeds)
        self._require_finite(obs, "obs")
        return obs

    def step(self, actions: Tree) -> Step:
        """Take one step in every environment.

        On a `device`, the values of tensors are not checked, since that would wait for it.

        Args:
            actions: One action for each environment, `[num_envs, ...]`.

        Returns:
            A `Step` whose arrays are `[num_envs, ...]`. Where an episode ended, `final_obs` is its
                last observation and `obs` is the first of the next episode.

        Raises:
            RuntimeError: The batch has not been reset, or is closed.
            TypeError: The actions are not numbers, or are floats for a discrete spec.
            ValueError: The actions have the wrong shape, are not finite, or are discrete values
                out of range.
            EnvError: An environment's result does not fit its spec, or is not finite.
            WorkerError: An environment raised an exception in a worker, or the worker died.
        """
        self._require_open()
        if self._steps_taken is None:
            raise RuntimeError(
                "The environment has not been reset, or its last step was cut short. "
                "Call reset() before step()."
            )
        actions = self._checked_actions(actions)
        if self._is_out_of_step:
            self._is_out_of_step = False
            warnings.warn(
                "The last step was cut short, so some environments may have moved on unseen. "
                "Do not learn from this one, or call reset() first.",
                RuntimeWarning,
                stacklevel=2,
            )
        self._steps_taken += 1
        try:
            step = self._step(actions)
        except BaseException:
            self._is_out_of_step = self.num_envs > 1
            raise
        return self._checked(step)

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> list[Any]:
        """Call a method of each environment, such as one that sets a curriculum's level.

        The method is looked up through Gymnasium's wrappers. If `name` is an attribute that
        cannot be called, its value is returned. With workers, the arguments and results are
        copied between processes, and `worker_timeout` limits the call as it does a step.
        What a call changes is not saved in a checkpoint, and is lost if a worker is restarted.
        A simulator that holds all its environments in one object is called once, and the result
        is repeated.

        Args:
            name: The name of the method or attribute.
            *args: Positional arguments, the same for every environment.
            **kwargs: Keyword arguments, the same for every environment.

        Returns:
            One result for each environment, in order.

        Raises:
            AttributeError: An environment has nothing of that name.
            TypeError: The batch holds no Python environments, as compiled and Atari batches do not.
            ValueError: `name` is "reset", "step" or "close". Use the batch's own method.
            WorkerError: The method raised an exception in a worker, or the worker died.
        """
        self._require_open()
        if not isinstance(name, str):
            raise TypeError(f"call takes a method's name, such as 'set_level', but got {name!r}.")
        if name in ("reset", "step", "close"):
            raise ValueError(
                f"call({name!r}) would change the environments without the batch knowing. "
                f"Use the batch's own {name}()."
            )
        return self._call(name, args, kwargs)

    def state_dict(self) -> dict[str, Any] | None:
        """Return the state that is needed to continue exactly from this step.

        Returns:
            A dict of arrays and numbers, or None if the state cannot be saved. Compiled
                environments can be saved, and so can those of a run that replays its episodes.
        """
        return None

    def load_state_dict(self, state: dict[str, Any] | None) -> bool:
        """Continue from a saved state.

        Args:
            state: What `state_dict` returned.

        Returns:
            Whether the state was loaded. If it is None or does not fit, nothing changes. If its
                episodes cannot be replayed, there is a warning, and the batch must be reset.
        """
        return False

    def close(self) -> None:
        """Close the environments and stop any workers. Closing twice is harmless."""
        if not self._closed:
            self._closed = True
            self._close()
            self._end_key_watch()

    def __enter__(self) -> Env:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        name = f" {self._name}" if self._name else ""
        return (
            f"<Env{name} ({self._describe()}{', closed' * self._closed}): "
            f"num_envs={self.num_envs}, obs_spec={self.obs_spec}, action_spec={self.action_spec}>"
        )

    def _describe(self) -> str:
        """How the environments are run, for `repr`."""
        return type(self).__name__

    @abstractmethod
    def _reset(self, seeds: list[int] | None) -> Tree: ...

    @abstractmethod
    def _step(self, actions: Tree) -> Step: ...

    def _call(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        raise TypeError(f"{type(self).__name__} cannot call {name!r}. Override its call method.")

    def _visit(self, function: Callable[[Any, Any], Any], values: Sequence[Any]) -> list[Any]:
        """`function(env, value)` for each Python environment, in the process that holds it.

        The result is None where there is no such environment, or it cannot be reached.
        """
        return [None] * self.num_envs

    def _load(self, state: dict[str, Any] | None) -> bool | str:
        """`load_state_dict` without its warning. In place of False, it may give the reason."""
        return self.load_state_dict(state)

    def _is_loaded(self, outcome: bool | str) -> bool:
        """What `load_state_dict` makes of the result of `_load`."""
        if isinstance(outcome, str):
            self._steps_taken = None
            message = f"{outcome}. New episodes start, so this resume is not exact."
            warnings.warn(message, RuntimeWarning, stacklevel=3)
        return outcome is True

    def _offered_mask(self) -> str | None:
        """After a reset: where the environments offer an action mask that the observations lack."""
        return self._inner._offered_mask() if self._inner else None

    def _close(self) -> None:  # noqa: B027
        pass

    def _settle(self) -> dict[str, float]:
        """Give the warnings that steps have put off so as not to wait for a device.

        Returns the means of what the simulator has logged since the last call.
        """
        return self._inner._settle() if self._inner else {}

    def _checked_actions(self, actions: Tree) -> Tree:
        actions = self.action_spec.cast(actions, (self.num_envs,), name="actions")
        if found := _first_non_finite(actions, "actions"):
            name, env, value = found
            raise ValueError(f"{name} holds {value} for environment {env}. Give finite actions.")
        return actions

    def _checked(self, step: Step) -> Step:
        self._require_finite(step.final_obs, "obs")
        self._require_finite(step.obs, "obs")
        self._require_finite(step.reward, "reward")
        if watch := self._key_watch:
            self._watch_keys(watch, step.terminated | step.truncated)
        return step

    def _watch_keys(self, watch: KeyWatch, ended: Any) -> None:
        for key, message in watch.verdicts(ended).items():
            self._warn(f"info key {key}", message)
        self._key_watch = watch if watch.missing else None

    def _end_key_watch(self) -> None:
        for key, message in (self._key_watch.last_verdicts() if self._key_watch else {}).items():
            self._warn(f"info key {key}", message)

    def _warn(self, kind: str, message: str, *, when: bool | np.bool_ = True) -> None:
        """Record a fault, and warn of it the first time that it does harm."""
        self._faults[kind] = message
        if when and kind not in self._warned:
            self._warned.add(kind)
            warnings.warn(message, EnvWarning, stacklevel=4)

    def _env_error(self, env: int | None, problem: object) -> EnvError:
        """An error that says which environment misbehaved, and when."""
        who = "The batch of environments" if env is None else f"Environment {self._first + env}"
        when = f"step {self._steps_taken}" if self._steps_taken else "reset"
        return EnvError(f"{who}, at {when}: {problem}")

    def _no_attribute(self, env: int, name: str, known: Iterable[str] = ()) -> AttributeError:
        nearest = nearest_name(name, known)
        return AttributeError(
            f"Environment {self._first + env} has no method or attribute {name!r}, nor has any of "
            f"its wrappers. {f'Did you mean {nearest!r}?' if nearest else 'Check the name.'}"
        )

    def _require_open(self) -> None:
        if self._closed:
            raise RuntimeError("The environment is closed. Make a new one.")

    def _require_finite(self, values: Tree, name: str) -> None:
        if found := _first_non_finite(values, name):
            name, env, value = found
            raise self._env_error(
                env,
                f"{name} holds {value}. Nothing can be learned from that: "
                "fix the environment, or clip its values with a wrapper.",
            )


def split_envs(num_envs: int, count: int) -> list[range]:
    """Consecutive environments for each of `count` processes, as evenly as can be."""
    return [range(num_envs * i // count, num_envs * (i + 1) // count) for i in range(count)]


def shard_name(kind: str, index: int, indices: range) -> str:
    envs = (
        f"environments {indices[0]} to {indices[-1]}"
        if indices[1:]
        else f"environment {indices[0]}"
    )
    return f"{kind} {index} ({envs})"


def calls_lost(names: Iterable[str]) -> str:
    """A sentence for the warning about a restarted process, if `Env.call` was used before."""
    listed = ", ".join(map(repr, sorted(names)))
    return listed and f" Its new environments have lost the earlier calls of {listed}: repeat them."


def _are_finite(values: Tree) -> bool:
    if type(values) is not np.ndarray and isinstance(values, (dict, tuple)):
        return all(map(_are_finite, values.values() if isinstance(values, dict) else values))
    return bool(values.dtype.kind != "f" or np.count_nonzero(np.isfinite(values)) == values.size)


def _first_non_finite(values: Tree, name: str) -> tuple[str, int, str] | None:
    """The field, the environment and the value of the first NaN or infinity, if there is one."""
    if _are_finite(values):  # naming the leaves would cost more than the check
        return None
    for leaf_name, leaf in tree.named_leaves(values, name):
        if leaf.dtype.kind == "f" and np.count_nonzero(finite := np.isfinite(leaf)) < leaf.size:
            index = tuple(np.argwhere(~finite)[0])
            return leaf_name, int(index[0]), "NaN" if np.isnan(leaf[index]) else str(leaf[index])
    return None
