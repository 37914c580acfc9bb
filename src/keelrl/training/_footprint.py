"""Estimates a run's memory before any is taken, and refuses one that cannot fit.

The system hands out memory on first use, so the failure would otherwise come late and unexplained.
Every figure errs on the low side, so that a run which would have fitted is not refused.
"""

import copy
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import pairwise
from math import ceil, prod
from typing import Any, TypeAlias

import torch

from keelrl import tree
from keelrl._support import capability, gigabytes, memory_limit
from keelrl.algorithms import BatchConfig, CQLConfig, OffPolicyConfig, OnPolicyConfig, TQCConfig
from keelrl.envs import EnvSource
from keelrl.nn import ALONE, Network, active_learners, is_image
from keelrl.specs import Box, MultiBinary, Spec, leaf_specs, nbytes_of
from keelrl.training._collecting import Environments
from keelrl.training._plan import Plan

_Shape: TypeAlias = tuple[int, ...]

_FLOAT = 4
_TRAINED_WEIGHT = 4 * _FLOAT  # itself, its gradient and Adam's two moments
_WORKER = 30_000_000  # Python with NumPy and Gymnasium
_FLAGS_AND_REWARD = 6
_ESTIMATES = 4 * _FLOAT  # two values, an advantage and a target
_MANY_ENVS = 1024  # which take seconds to make
_STOCK = "gymnasium.", "ale_py."
_FEW, _MANY = 2**19, 2**24  # weights and activations of one MLP
_SLOW_TO_START = 2**26  # weights in one layer, whose orthogonal start takes a minute or more
# Widths that stand in for the real ones. As primes, they are unlikely to be any other size.
_STAND_INS = 101, 103, 107, 109, 113, 127, 131, 137, 139, 149, 151, 157, 163, 167, 173, 179


@dataclass(frozen=True)
class _Need:
    size: float
    purpose: str
    remedy: str
    is_on_device: bool = False


def require_room_for_envs(plan: Plan, source: EnvSource, device: torch.device) -> None:
    """Before they are made, since a great many environments or workers take long to start."""
    needs = list(_of_workers(plan))
    if (num_envs := plan.run.num_envs) > _MANY_ENVS:
        obs: Spec = MultiBinary(1)  # the least that it can be
        action = obs
        # Others are not tried, since a simulator may start only once.
        if source.registration and str(source.registration.entry_point).startswith(_STOCK):
            with source.open(1, backend=plan.run.backend) as env:
                obs, action = env.obs_spec, env.action_spec
        needs += _of_rollouts(plan, obs, action, num_envs)
    _refuse_excess(needs, device)


def require_room(
    plan: Plan, envs: Environments, network: Network | None, device: torch.device
) -> None:
    """Raise a MemoryError, which names the setting to lower, if the whole run cannot fit."""
    specs = envs.obs_spec, envs.action_spec
    of_data = *_of_rollouts(plan, *specs, envs.num_envs), *_of_replay(plan, envs)
    needs = [
        *_of_workers(plan),
        *(replace(need, is_on_device=True) if envs.env.device else need for need in of_data),
        *_of_learning(plan, envs, network),
        *_of_recurrence(plan, envs),
    ]
    _refuse_excess(needs, device)
    if (largest := max(map(_largest_layer, _widths(plan).values()))) >= _SLOW_TO_START:
        warnings.warn(
            f"A layer has {largest:,} weights, so setting up the networks can take minutes.",
            RuntimeWarning,
            stacklevel=2,
        )


def _refuse_excess(needs: list[_Need], device: torch.device) -> None:
    places = [(needs, memory_limit(), "this process may use")]
    if device.type == "cuda":
        on_gpu = [need for need in needs if need.is_on_device]
        places = [
            ([need for need in needs if not need.is_on_device], *places[0][1:]),
            (on_gpu, torch.cuda.get_device_properties(device).total_memory, f"{device} has"),
        ]
    for held, limit, has in places:
        if (total := sum(need.size for need in held)) > limit:
            most = max(held, key=lambda need: need.size)
            raise MemoryError(
                f"This run needs {gigabytes(total)} of memory or more, but {has} "
                f"{gigabytes(limit)}. Of that, {gigabytes(most.size)} is for {most.purpose}. "
                f"Lower {most.remedy}."
            )


def _of_workers(plan: Plan) -> Iterator[_Need]:
    if (workers := plan.run.workers) and plan.run.ray is None:
        yield _Need(workers * _WORKER, f"{workers:,} worker processes", "workers")


def _of_rollouts(plan: Plan, obs: Spec, action: Spec, num_envs: int) -> Iterator[_Need]:
    if plan.is_offline:
        return
    rows = plan.config.rollout_steps * num_envs
    size = rows * (2 * nbytes_of(obs) + 2 * _values_in(action) + _FLAGS_AND_REWARD)
    purpose = f"rollouts of {plan.config.rollout_steps:,} steps in {num_envs:,} environments"
    yield _Need(size, purpose, "rollout_steps or num_envs")
    if isinstance(plan.config, OnPolicyConfig):  # as the tensors that `learn` gets
        size = rows * (2 * _values_in(obs) + _ESTIMATES)
        yield _Need(size, purpose, "rollout_steps or num_envs", is_on_device=True)


def _of_replay(plan: Plan, envs: Environments) -> Iterator[_Need]:
    config, obs, action = plan.config, envs.obs_spec, envs.action_spec
    if isinstance(config, OffPolicyConfig) and config.mmap_dir is None:
        # Tensors take all their memory at once, and arrays as it is first written.
        rows = config.buffer_size if envs.env.device else min(config.buffer_size, plan.run.steps)
        rows = active_learners.get().share(rows)
        size = rows * (nbytes_of(obs) // config.frame_stack + nbytes_of(action))
        remedy = "buffer_size, or keep the buffer in a file by setting mmap_dir"
        yield _Need(size, f"{rows:,} rows of replay", remedy)


def _of_learning(plan: Plan, envs: Environments, network: Network | None) -> Iterator[_Need]:
    widths, inputs = _widths(plan), _values_in(envs.obs_spec)
    rows, rows_setting = _rows_in_a_step(plan, envs.num_envs)
    trained: list[_Shape] = []
    fixed: list[_Shape] = []
    # A user's `build` may have side effects, so it is run twice only where memory is likely short.
    is_ours = plan.algorithm.is_built_in and network is None
    flat = sum(prod(s.shape) for s in tree.leaves(leaf_specs(envs.obs_spec)) if not is_image(s))
    one_mlp = max(sum(map(prod, pairwise((rows + flat, *each, rows)))) for each in widths.values())
    if one_mlp > (_FEW if is_ours else _MANY):
        trained, fixed = _weights(plan, envs, network)

    size = _TRAINED_WEIGHT * sum(map(prod, trained)) + _FLOAT * sum(map(prod, fixed))
    setting = max(widths, key=lambda name: _largest_layer(widths[name]))
    purpose = f"networks of widths {list(widths[setting])} and their optimizers"
    yield _Need(size, purpose, setting, is_on_device=True)

    outputs = [shape[0] for shape in trained if len(shape) == 2]
    size = rows * _FLOAT * (inputs + sum(outputs) + max(outputs, default=0))  # and one's gradient
    yield _Need(size, f"a gradient step on {rows:,} rows", rows_setting, is_on_device=True)

    # Two of our losses hold far more than their networks' activations.
    if isinstance(config := plan.config, TQCConfig):
        quantiles = config.num_critics * config.num_quantiles
        pairs = rows * quantiles * (quantiles - config.num_critics * config.dropped_quantiles)
        remedy = "num_quantiles, num_critics or batch_size"
        yield _Need(2 * _FLOAT * pairs, f"{pairs:,} pairs of quantiles", remedy, is_on_device=True)
    elif isinstance(config, CQLConfig) and isinstance(envs.action_spec, Box):
        actions = rows * config.num_samples
        size = 2 * _FLOAT * actions * sum(config.critic_hidden or config.hidden)
        remedy = "num_samples or batch_size"
        yield _Need(size, f"valuing {actions:,} sampled actions", remedy, is_on_device=True)


def _of_recurrence(plan: Plan, envs: Environments) -> Iterator[_Need]:
    """Of one cell with three gates, which is the least that any recurrent policy has."""
    config, width = plan.config, plan.config.recurrent_size
    if not capability(config, "recurrent"):
        return
    purpose = f"a memory of width {width:,}"
    yield _Need(_TRAINED_WEIGHT * 3 * width**2, purpose, "recurrent_size", is_on_device=True)
    if isinstance(config, BatchConfig):
        steps = config.batch_size + config.burn_in * -(-config.batch_size // config.sequence_length)
        size = _FLOAT * steps * (_values_in(envs.obs_spec) + 3 * width)
        remedy = "recurrent_size, burn_in or batch_size"
        yield _Need(size, f"sequences of {steps:,} steps in all", remedy, is_on_device=True)
    else:
        rows = config.rollout_steps * envs.num_envs
        remedy = "recurrent_size, rollout_steps or num_envs"
        yield _Need(2 * _FLOAT * rows * width, f"the recurrent states of {rows:,} steps", remedy)


def _rows_in_a_step(plan: Plan, num_envs: int) -> tuple[int, str]:
    """And the setting that decides them."""
    config = plan.config
    if isinstance(config, BatchConfig):
        return config.batch_size, "batch_size"
    rows = config.rollout_steps * num_envs
    if isinstance(most := getattr(config, "minibatch_size", None), int):
        return rows // ceil(rows / max(most, 1)), "minibatch_size"
    # A user's algorithm may cut its rollouts up in any way.
    return rows if plan.algorithm.is_built_in else 1, "rollout_steps or num_envs"


def _weights(
    plan: Plan, envs: Environments, network: Network | None
) -> tuple[list[_Shape], list[_Shape]]:
    """The shapes of those that are trained, and of the others.

    Only `build` knows what networks an algorithm has, so they are read off a miniature of it.
    """
    widths = _widths(plan)
    wide = sorted({w for each in widths.values() for w in each if w >= _STAND_INS[0]}, reverse=True)
    real = dict(zip(_STAND_INS, wide, strict=False))
    small = dict.fromkeys(wide, 1) | {width: stand_in for stand_in, width in real.items()}
    shrunk: Any = {name: tuple(small.get(w, w) for w in each) for name, each in widths.items()}
    if capability(plan.config, "recurrent"):  # which is counted apart
        shrunk["recurrent"] = None
    try:
        config = replace(plan.config, **shrunk)
        network = copy.deepcopy(network)
        with ALONE.active():
            specs = envs.obs_spec, envs.action_spec
            miniature = plan.algorithm.kind(*specs, config, network=network)
    except Exception:  # a user's class may insist on its widths, and a fault will show again
        return [], []
    parts = miniature._updater.parts
    every = {weight for module in parts.modules.values() for weight in module.parameters()}
    trained = {weight for module in parts.trained for weight in module.parameters()}
    shapes = {weight: tuple(real.get(side, side) for side in weight.shape) for weight in every}
    return [shapes[each] for each in trained], [shapes[each] for each in every - trained]


def _widths(plan: Plan) -> dict[str, tuple[int, ...]]:
    chosen = {name: getattr(plan.config, name) for name in ("hidden", "critic_hidden")}
    return {name: widths for name, widths in chosen.items() if widths is not None}


def _largest_layer(widths: tuple[int, ...]) -> int:
    return max(map(prod, pairwise(widths)), default=0)


def _values_in(spec: Spec) -> int:
    return sum(prod(leaf.shape) for leaf in tree.leaves(leaf_specs(spec)))
