"""Advantages and returns of time-major rollouts.

Arrays are `[time, env]`, or `[time]` for one environment. `next_value[t]` is the value of the
observation that step t led to, which at an episode's end is its final one. Termination stops
bootstrapping; either kind of ending stops the sum.
"""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from keelrl._arrays import is_tensor, namespace
from keelrl._support import fraction
from keelrl.kernels import Kernel
from keelrl.records import Array

__all__ = ["discounted_returns", "gae"]


def gae(
    reward: ArrayLike,
    value: ArrayLike,
    next_value: ArrayLike,
    terminated: ArrayLike,
    truncated: ArrayLike,
    *,
    gamma: float = 0.99,
    lam: float = 0.95,
) -> Array:
    """Compute generalized advantage estimates (GAE; Schulman et al. 2016, arXiv:1506.02438).

        delta[t] = reward[t] + gamma * next_value[t] * (not terminated[t]) - value[t]
        advantage[t] = delta[t] + gamma * lam * advantage[t + 1] * (not ended[t])

    A step has ended its episode if it is terminated or truncated. All arrays have the same shape:
    `[time, env]`, or `[time]` for one environment.

    Args:
        reward: The reward of each step.
        value: The value of the observation that each step started from.
        next_value: The value of the observation that each step led to. At an episode's end that
            is the final observation, not the first of the next episode.
        terminated: Whether the step reached a terminal state, so that nothing is bootstrapped.
        truncated: Whether the episode was cut short after the step, as by a time limit.
        gamma: The discount factor, from 0 to 1.
        lam: GAE's lambda, from 0 for one-step TD errors to 1 for Monte Carlo estimates.

    Returns:
        The advantages, in the shape of `reward`: float32 if `value` is, and otherwise float64.
            Add `value` to get the critic's targets.

    Raises:
        TypeError: An array is not numeric.
        ValueError: The shapes differ, a number is NaN or infinite, a flag is not 0 or 1, or
            `gamma` or `lam` is out of range.
    """
    gamma, lam = fraction("gamma", gamma), fraction("lam", lam)
    reward = _numbers("reward", reward)
    if reward.ndim not in (1, 2):
        raise ValueError(f"reward must be [time, env] or [time], but its shape is {reward.shape}.")
    value = _numbers("value", value, like=reward)
    next_value = _numbers("next_value", next_value, like=reward)
    terminated = _flags("terminated", terminated, like=reward)
    ended = terminated | _flags("truncated", truncated, like=reward)

    delta = _td_errors(reward, value, next_value.astype(np.float64), terminated, gamma)
    if not np.isfinite(delta).all():
        index = [int(i) for i in np.argwhere(~np.isfinite(delta))[0]]
        raise ValueError(f"reward, value or next_value is NaN or infinite at {index}.")
    advantage: Array = _discounted_sums(delta, ended, gamma * lam)
    return advantage.astype(np.float32 if value.dtype == np.float32 else np.float64)


def discounted_returns(
    reward: ArrayLike,
    next_value: ArrayLike,
    terminated: ArrayLike,
    truncated: ArrayLike,
    *,
    gamma: float = 0.99,
) -> Array:
    """Compute the discounted sum of rewards from each step to the end of its episode.

        returns[t] = reward[t] + gamma * returns[t + 1]

    All arrays have the same shape: `[time, env]`, or `[time]` for one environment.

    Args:
        reward: The reward of each step.
        next_value: The value of the observation that each step led to. It is used only where an
            episode is truncated or the rollout ends, to stand for the rest of the return.
        terminated: Whether the step reached a terminal state.
        truncated: Whether the episode was cut short after the step, as by a time limit.
        gamma: The discount factor, from 0 to 1.

    Returns:
        The returns, in the shape of `reward`: float32 if `reward` is, and otherwise float64.

    Raises:
        TypeError: An array is not numeric.
        ValueError: The shapes differ, a number is NaN or infinite, a flag is not 0 or 1, or
            `gamma` is out of range.
    """
    reward = _numbers("reward", reward)
    cut = _flags("truncated", truncated, like=reward).copy()
    if cut.ndim:
        cut[-1:] = True
    tail = np.where(cut, _numbers("next_value", next_value, like=reward), 0)
    return gae(reward, np.zeros_like(reward), tail, terminated, cut, gamma=gamma, lam=1.0)


def unchecked_gae(
    reward: Any, value: Any, next_value: Any, terminated: Any, ended: Any, gamma: float, lam: float
) -> Any:
    """`gae` for tensors too, whose values cannot be checked without waiting for their device."""
    delta = _td_errors(reward, value, next_value, terminated, gamma)
    return _discounted_sums(delta, ended, gamma * lam)


def running_sums(reward: Any, ended: Any, carry: Any, gamma: float = 1.0) -> Any:
    """Each episode's rewards so far, with older ones discounted: arrays or tensors `[time, env]`.

    `carry` holds each environment's sum from before, and is updated in place for the next call.
    """
    xp = namespace(reward)
    terms = reward + xp.zeros_like(carry)  # in the wider dtype
    terms[0] += gamma * carry
    stops = xp.concatenate([ended[-1:], ended[:-1]])
    sums = xp.flip(_discounted_sums(xp.flip(terms, (0,)), xp.flip(stops, (0,)), gamma), (0,))
    carry[:] = xp.where(ended[-1], 0, sums[-1])
    return sums


def _td_errors(reward: Any, value: Any, next_value: Any, terminated: Any, gamma: float) -> Any:
    return namespace(value).where(terminated, 0, next_value) * gamma + reward - value


def _discounted_sums(terms: Any, stops: Any, discount: float) -> Any:
    """`sums[t] = terms[t] + discount * sums[t + 1]`, unless `stops[t]`. Overwrites `terms`."""
    if is_tensor(terms):
        _accumulate_twin(terms, stops, discount)
        return terms
    sums = np.ascontiguousarray(terms)
    if sums.size:
        by_time = sums.reshape(len(sums), -1)
        flags = np.array(stops, order="C").reshape(by_time.shape)
        _accumulate_backwards(by_time, flags, float(discount))
    return sums


def _accumulate_loop(sums: Array, stops: Array, discount: float) -> None:
    for t in range(len(sums) - 2, -1, -1):
        for env in range(sums.shape[1]):
            sums[t, env] += (0.0 if stops[t, env] else discount) * sums[t + 1, env]


def _accumulate_twin(sums: Array, stops: Array, discount: float) -> None:
    for t in range(len(sums) - 2, -1, -1):
        sums[t] += discount * ~stops[t] * sums[t + 1]


_accumulate_backwards = Kernel(_accumulate_loop, _accumulate_twin)


def _numbers(name: str, given: ArrayLike, like: Array | None = None) -> Array:
    array = np.asarray(given)
    if array.dtype.kind not in "biuf":
        raise TypeError(f"{name} must be an array of numbers, but its dtype is {array.dtype}.")
    if like is not None and array.shape != like.shape:
        raise ValueError(
            f"{name} has shape {array.shape}, but reward has {like.shape}. "
            "Give one entry for each step of each environment."
        )
    return array


def _flags(name: str, given: ArrayLike, like: Array) -> Array:
    array = _numbers(name, given, like)
    if array.dtype.kind != "b" and not np.isin(array, (0, 1)).all():
        raise ValueError(f"{name} must hold only True and False, or 0 and 1.")
    return array.astype(np.bool_, copy=False)
