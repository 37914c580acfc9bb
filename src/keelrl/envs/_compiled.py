"""A batch of environments that runs a `Dynamics` in compiled loops."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from keelrl import kernels
from keelrl._seeds import env_seeds
from keelrl.envs import _loops
from keelrl.envs._base import Env
from keelrl.envs._dynamics import Dynamics
from keelrl.errors import EnvError
from keelrl.records import Array, Step
from keelrl.specs import as_spec

_NEVER = np.iinfo(np.int64).max


class CompiledEnv(Env):
    """Without Numba the same loops run as ordinary Python, slowly but with the same results."""

    def __init__(self, dynamics: Dynamics, num_envs: int, info_keys: Sequence[str]) -> None:
        super().__init__(as_spec(dynamics.obs_spec), as_spec(dynamics.action_spec), num_envs)
        state_size = int(dynamics.state_size or self.obs_spec.zeros().size)
        self._info_keys = info_keys
        self._max_steps = int(dynamics.max_steps or _NEVER)
        self._states = np.zeros((num_envs, state_size))
        self._elapsed = np.zeros(num_envs, np.int64)
        self._counters = self._streams(env_seeds(None, num_envs))

        observe = dynamics.observe or _observe_state
        loops = _loops.bind(reset=dynamics.reset, step=dynamics.step, observe=observe)
        self._reset_where: Callable[..., None]
        self._step_all: Callable[..., None]
        if kernels.backend() == "numba":
            from keelrl.envs._jit import compile_loop, explaining_failures

            self._reset_where, self._step_all = map(compile_loop, loops)
            with explaining_failures():
                self._compile_now()
        else:
            # The random streams overflow on purpose.
            self._reset_where, self._step_all = (np.errstate(over="ignore")(f) for f in loops)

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

    def _reset(self, seeds: list[int] | None) -> Array:
        if seeds is not None:
            self._counters[:] = self._streams(seeds)
        obs: Array = self.obs_spec.zeros(self.num_envs)
        everywhere = np.ones(self.num_envs, np.bool_)
        try:
            self._reset_where(self._states, self._elapsed, self._counters, everywhere, obs)
        except IndexError as error:
            raise self._index_fault() from error
        return obs

    def _step(self, actions: Array) -> Step:
        try:
            return self._advance(self._states, actions)
        except IndexError as error:
            raise self._index_fault() from error

    def _index_fault(self) -> EnvError:
        return self._fault(
            None,
            f"an index is out of bounds in reset, step or observe (the state has "
            f"{self._states.shape[1]} entries). "
            "With KEELRL_KERNELS=numpy the traceback has the line.",
        )

    def _advance(self, states: Array, actions: Array) -> Step:
        count = len(states)
        final_obs = self.obs_spec.zeros((count,))
        reward, terminated = np.empty(count, np.float32), np.empty(count, np.bool_)
        # A copy has one layout, so nothing is compiled twice, and `step` may write to it.
        actions = np.array(actions, order="C")
        self._step_all(states, self._counters, actions, final_obs, reward, terminated)
        self._elapsed[:count] += 1
        truncated = self._elapsed[:count] >= self._max_steps
        obs = final_obs.copy()
        self._reset_where(states, self._elapsed, self._counters, terminated | truncated, obs)
        step = Step(
            obs=obs, reward=reward, terminated=terminated, truncated=truncated, final_obs=final_obs
        )
        for key in self._info_keys:  # as for any environment that does not report it
            step.info[key] = np.zeros(count)
        return step

    def _compile_now(self) -> None:
        """Step no environments at all, so that a function Numba refuses is reported here."""
        self._advance(self._states[:0], self.action_spec.zeros((0,)))


def _observe_state(state: Array, obs: Array) -> None:
    for index in range(len(obs)):
        obs[index] = state[index]
