"""Joins hindsight replay to a run, with the reward and termination functions of its environment."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AsyncVectorEnv, VectorRewardWrapper

from keelrl.envs import Env, EnvSource
from keelrl.replay import Hindsight, require_goals
from keelrl.specs import Spec

_Function = Callable[..., Any]


@contextmanager
def hindsight_for(
    strategy: str,
    share: float,
    source: EnvSource,
    obs_spec: Spec,
    *,
    local_env: Env | None,
    clip_reward: bool,
) -> Iterator[Hindsight]:
    """A `Hindsight` whose functions work until the context is left.

    `local_env` is the run's own batch, if that is in this process. Otherwise one more environment
    is made here, since a round trip to a worker would cost more than the rest of a sample.
    """
    require_goals(obs_spec)
    with ExitStack() as stack:
        env = local_env
        if env is None:
            env = stack.enter_context(source.open(1))
            env.reset(seed=0)  # which may set what the functions read
        layers = _layers_of(env, stack)
        reward, wrappers = _find("compute_reward", layers)
        if reward is None:
            raise ValueError(
                "hindsight needs the environment's compute_reward(achieved_goal, desired_goal, "
                f"info), but {source.name or 'this one'} has none. Define it on the environment "
                "or on a wrapper, or leave hindsight out."
            )
        transforms = list(_reward_transforms(wrappers))
        if clip_reward:
            transforms.append(np.sign)
        yield Hindsight(
            partial(_transformed, reward, transforms) if transforms else reward,
            _find("compute_terminated", layers)[0],
            strategy=strategy,
            share=share,
        )


def _layers_of(env: Env, stack: ExitStack) -> list[Any]:
    """The wrappers and the core of one environment in this process, from the outside in."""
    while env._inner is not None:
        env = env._inner
    vector = getattr(env, "_vector_env", None)
    if isinstance(pool := getattr(vector, "unwrapped", None), AsyncVectorEnv):
        single = pool.env_fns[0]()
        stack.callback(single.close)
        single.reset(seed=0)
    else:
        single = env._visit(lambda each, _: each, [None] * env.num_envs)[0]
    return [*_unwrapping(vector), *_unwrapping(single)]


def _unwrapping(env: Any) -> Iterator[Any]:
    while env is not None:
        yield env
        if (core := getattr(env, "unwrapped", env)) is env:
            return
        env = getattr(env, "__dict__", {}).get("env", core)


def _find(name: str, layers: Sequence[Any]) -> tuple[_Function | None, Sequence[Any]]:
    """The outermost method of that name, and the wrappers around its owner."""
    for depth, layer in enumerate(layers):
        # Some wrappers pass unknown names on, which must not make them look like the owner.
        is_owner = name in dir(layer) or depth == len(layers) - 1
        method = getattr(layer, name, None) if is_owner else None
        if callable(method) and not getattr(method, "__isabstractmethod__", False):
            return method, layers[:depth]
    return None, layers


def _reward_transforms(wrappers: Sequence[Any]) -> Iterator[_Function]:
    """What each reward wrapper does to an array of rewards, from the inside out."""
    for wrapper in reversed(wrappers):
        name = type(wrapper).__name__
        if isinstance(wrapper, gymnasium.RewardWrapper) and _is_stateless(wrapper):
            yield np.vectorize(wrapper.reward, otypes=[np.float64])
        elif isinstance(wrapper, (gymnasium.RewardWrapper, VectorRewardWrapper)) or (
            name == "NormalizeReward"
        ):
            raise ValueError(
                f"{name} changes the rewards that compute_reward gives, in a way that hindsight "
                "cannot repeat for a new goal. Remove the wrapper, or give it a compute_reward "
                "that agrees with its step."
            )


def _is_stateless(wrapper: "gymnasium.RewardWrapper[Any, Any]") -> bool:
    try:
        first, _, again = (float(wrapper.reward(reward)) for reward in (-1.0, 0.0, -1.0))
    except Exception:  # the wrapper's own, which may read what only a step sets
        return False
    return first == again


def _transformed(function: _Function, transforms: Sequence[_Function], *arguments: Any) -> Any:
    reward = function(*arguments)
    for transform in transforms:
        reward = transform(reward)
    return reward
