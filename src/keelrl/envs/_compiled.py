"""A batch of environments that runs a `Dynamics` in a compiled loop."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from keelrl import kernels
from keelrl._random import env_seeds
from keelrl._support import is_ours
from keelrl.envs import _loops
from keelrl.envs._base import Env
from keelrl.envs._dynamics import Dynamics, Random
from keelrl.envs._infos import gathered_info
from keelrl.errors import EnvError
from keelrl.records import Array, Rollout, Step
from keelrl.specs import Box, as_spec

if TYPE_CHECKING:
    from keelrl.envs._compiled_rollout import CompiledRollout

_NEVER = np.iinfo(np.int64).max


class CompiledEnv(Env):
    """Without Numba the same loop runs as ordinary Python, slowly but with the same results."""

    obs_spec: Box

    def __init__(self, dynamics: Dynamics, num_envs: int, info_keys: Sequence[str]) -> None:
        super().__init__(as_spec(dynamics.obs_spec), as_spec(dynamics.action_spec), num_envs)
        state_size = int(dynamics.state_size or self.obs_spec.zeros().size)
        self._info_keys = info_keys
        self._max_steps = int(dynamics.max_steps or _NEVER)
        self._states = np.zeros((num_envs, state_size))
        self._elapsed = np.zeros(num_envs, np.int64)
        self._counters = self._streams(env_seeds(None, num_envs))

        observe = dynamics.observe or _observe_state
        loop = _loops.bind(reset=dynamics.reset, step=dynamics.step, observe=observe)
        # The random streams overflow on purpose.
        self._loop: Callable[..., int] = np.errstate(over="ignore")(loop)
        if kernels.backend() == "numba":
            try:
                self._loop = self._compile(loop)
            except kernels.CompileError as error:
                is_users = not all(map(is_ours, (dynamics.reset, dynamics.step, observe)))
                if is_users and error.objection and _can_compile():
                    raise _refusal(error) from error.__cause__
                kernels.fall_back(error)

    def bind_rollout(self, rollout: Rollout, *arrays: Array, **options: Any) -> CompiledRollout:
        """Calls that step these environments and fill `rollout`. See `CompiledRollout`."""
        from keelrl.envs._compiled_rollout import CompiledRollout  # which needs Numba

        return CompiledRollout(self, rollout, *arrays, **options)

    def state_dict(self) -> dict[str, Any]:
        arrays = {name: array.copy() for name, array in self._arrays().items()}
        return {**arrays, "steps_taken": self._steps_taken}

    def load_state_dict(self, state: dict[str, Any] | None) -> bool:
        arrays = self._arrays()
        if state is None or any(
            np.shape(state.get(name, 0)) != a.shape for name, a in arrays.items()
        ):
            return False
        for name, array in arrays.items():
            array[...] = state[name]
        self._steps_taken = state["steps_taken"]
        return True

    def _arrays(self) -> dict[str, Array]:
        return {"states": self._states, "elapsed": self._elapsed, "counters": self._counters}

    def _streams(self, seeds: list[int]) -> Array:
        """The environment's index goes in the upper half, so that no two streams start alike."""
        indices = np.arange(self._first, self._first + len(seeds), dtype=np.uint64)
        return np.array(seeds, np.uint64) | (indices << np.uint64(32))

    def _describe(self) -> str:
        return "compiled"

    def _reset(self, seeds: list[int] | None) -> Array:
        if seeds is not None:
            self._counters[:] = self._streams(seeds)
        step = self._empty_step(self.num_envs)
        step.terminated[:] = True
        self._advance(self.action_spec.zeros((0,)), step)
        obs: Array = step.obs
        return obs

    def _step(self, actions: Array) -> Step:
        step = self._empty_step(self.num_envs)
        # A copy has one layout, so nothing is compiled twice, and `step` may write to it.
        self._advance(np.array(actions, order="C"), step)
        if self._info_keys:  # as for any environment that does not report them
            step.info = gathered_info([None] * self.num_envs, self._info_keys)
        return step

    def _call(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        raise TypeError(
            f"A compiled batch has no Python environments to call {name!r} on. For one of "
            'Gymnasium\'s classic tasks, set backend="gymnasium".'
        )

    def _bind_step(
        self, actions: Array, step: Step, fail: Callable[[], NoReturn]
    ) -> kernels.BoundCall:
        """A call that fills `step`. It checks nothing, and does not count in `_steps_taken`."""
        assert isinstance(self._loop, kernels.Compiled)
        return self._loop.bind(*self._arguments(self._states, actions, step), fail=fail)

    def _advance(self, actions: Array, step: Step) -> None:
        try:
            self._loop(*self._arguments(self._states, actions, step))
        except IndexError as error:
            raise self._index_error() from error

    def _arguments(self, states: Array, actions: Array, step: Step) -> tuple[Any, ...]:
        outcome = step.obs, step.reward, step.terminated, step.truncated, step.final_obs
        return states, self._elapsed, self._counters, self._max_steps, actions, *outcome

    def _empty_step(self, count: int) -> Step:
        shape, dtype = (count, *self.obs_spec.shape), self.obs_spec.dtype
        return Step(
            obs=np.empty(shape, dtype),
            reward=np.empty(count, np.float32),
            terminated=np.empty(count, np.bool_),
            truncated=np.empty(count, np.bool_),
            final_obs=np.empty(shape, dtype),
        )

    def _index_error(self) -> EnvError:
        return self._env_error(
            None,
            f"an index is out of bounds in reset, step or observe (the state has "
            f"{self._states.shape[1]} entries). "
            "With KEELRL_KERNELS=numpy the traceback has the line.",
        )

    def _compile(self, loop: Callable[..., int]) -> kernels.Compiled:
        with kernels.compiling("environments"):
            from keelrl.envs._jit import compile_loop

            compiled = compile_loop(loop)
        actions = self.action_spec.zeros((0,))
        compiled.compile(*self._arguments(self._states, actions, self._empty_step(0)))
        return compiled


def _can_compile() -> bool:
    """Whether Numba compiles a faultless environment. If it does not, the user is not to blame."""
    try:
        with kernels.compiling("environments"):
            from keelrl.envs._jit import compile_loop

            loop = _loops.bind(reset=_reset_at_random, step=_stay, observe=_observe_state)
            table, numbers, flags = np.zeros((0, 1)), np.zeros(0, np.int64), np.zeros(0, np.bool_)
            state = table, numbers, np.zeros(0, np.uint64), 1
            outcome = table, np.zeros(0), flags, flags, table
            compile_loop(loop, afresh=True).compile(*state, numbers, *outcome)
    except kernels.CompileError:
        return False
    return True


def _refusal(error: kernels.CompileError) -> TypeError:
    lines = re.sub(r"\x1b\[\d*m|_[0-9a-f]{20}_\d+", "", error.objection).splitlines()
    reasons = [line for line in lines if line.strip() and not line.startswith("Failed in")]
    reason = "\n".join(reasons[:12]).partition("\nDuring:")[0]
    return TypeError(
        f"Numba cannot compile this environment:\n{reason}\n"
        "Write reset(state, rng), step(state, action, rng) -> (reward, terminated) and "
        "observe(state, obs) with numbers, NumPy arrays and the math module only. "
        "KEELRL_KERNELS=numpy runs them as ordinary Python, for debugging."
    )


def _reset_at_random(state: Array, rng: Random) -> None:
    state[0] = rng.random()


def _stay(state: Array, action: int, rng: Random) -> tuple[float, bool]:
    return 0.0, False


def _observe_state(state: Array, obs: Array) -> None:
    for index in range(len(obs)):
        obs[index] = state[index]
