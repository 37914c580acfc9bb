"""The loop that runs one environment's functions over a batch.

It reaches those functions as globals, which `bind` supplies, and not through a closure or an
argument: Numba's cache never hits for either of those.
"""

from collections.abc import Callable
from types import FunctionType

from keelrl.envs._dynamics import Random
from keelrl.records import Array

reset: Callable[..., None]
step: Callable[..., tuple[float, bool]]
observe: Callable[..., None]


def bind(**functions: Callable[..., object]) -> FunctionType:
    """A copy of `step_and_reset` that calls the given reset, step and observe."""
    return FunctionType(step_and_reset.__code__, {**globals(), **functions})


def borrowed(array: Array) -> Array:
    """The same array. Compiled, it drops its reference count, which costs more than a step."""
    return array


def clear(array: Array) -> None:
    """Compiled, this and `copy` are one call to C. Numba's own assignment is slow to compile."""
    array[...] = 0


def copy(target: Array, source: Array) -> None:
    target[...] = source


def step_and_reset(
    states: Array,
    elapsed: Array,
    counters: Array,
    max_steps: int,
    actions: Array,
    obs: Array,
    reward: Array,
    terminated: Array,
    truncated: Array,
    final_obs: Array,
) -> int:
    """Given no actions, it only resets the environments that are already marked as ended."""
    states, counters, actions = borrowed(states), borrowed(counters), borrowed(actions)
    obs, final_obs = borrowed(obs), borrowed(final_obs)
    clear(final_obs)
    for env in range(len(actions)):
        rng = Random(counters, env)
        reward[env], terminated[env] = step(states[env], actions[env], rng)  # noqa: F821
        observe(states[env], final_obs[env])  # noqa: F821
        elapsed[env] += 1
        truncated[env] = elapsed[env] >= max_steps
    copy(obs, final_obs)
    for env in range(len(states)):
        if terminated[env] | truncated[env]:
            state, first_obs = states[env], obs[env]
            elapsed[env] = 0
            clear(state)
            clear(first_obs)
            reset(state, Random(counters, env))  # noqa: F821
            observe(state, first_obs)  # noqa: F821
    return 0
