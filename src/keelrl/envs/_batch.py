"""Builds a batch in this process, of whichever class suits what it is given."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import gymnasium

from keelrl._support import FOR_ENV_ARGUMENTS
from keelrl.envs._adapter import close_if_able, unwrapped
from keelrl.envs._adapting import Adaptation
from keelrl.envs._atari import AtariEnv, Game
from keelrl.envs._base import Env
from keelrl.envs._classic import CLASSIC
from keelrl.envs._compiled import CompiledEnv
from keelrl.envs._dynamics import Dynamics
from keelrl.envs._ids import IN_TORCH, InTorch
from keelrl.envs._key_watch import KeyWatch
from keelrl.envs._robotics import mend_joint_types
from keelrl.envs._serial import SerialEnv
from keelrl.envs._simulators import NOT_IN_WORKERS, simulator_batch
from keelrl.envs._single import SingleEnv
from keelrl.envs._vector.adapter import VectorAdapter


def build_batch(
    source: Any,
    num_envs: int | None,
    count: int,
    backend: str,
    info_keys: Sequence[str],
    adaptation: Adaptation,
    *,
    is_shard: bool = False,
    device: Any = None,
) -> Env:
    """`count` environments, unless `source` fixes their number, which must then be `num_envs`.

    A shard is one process's part of a larger batch.
    """
    factory = source if is_factory(source) else None
    first = _first_from(factory, num_envs, count, device) if factory else source
    with ExitStack() as on_failure:
        if factory:
            on_failure.callback(close_if_able, first)
        if backend == "compiled" and not isinstance(first, (Dynamics, CompiledEnv)):
            raise ValueError(
                f"There is no compiled version of {first}. Use backend 'auto', write it as a "
                f"keelrl.envs.Dynamics, or choose from: {', '.join(CLASSIC)}."
            )
        env: Env
        if isinstance(first, Dynamics):
            env = CompiledEnv(first, count, info_keys)
        elif isinstance(first, InTorch):
            env = first.make(count, device, info_keys)
        elif isinstance(first, Game):
            env = AtariEnv(first, count, info_keys, num_threads=1 if is_shard else 0)
        elif is_shard and isinstance(first, (Env, gymnasium.vector.VectorEnv)):
            raise ValueError(
                "The factory returned a batch, which cannot be split between processes. "
                "Give a factory of single environments."
            )
        elif isinstance(first, Env):
            env = first
        elif simulator := simulator_batch(
            first, info_keys, factory, 1 if is_shard else count, state=adaptation.state
        ):
            if is_shard:
                raise ValueError(NOT_IN_WORKERS)
            env = simulator
        elif isinstance(first, gymnasium.vector.VectorEnv):
            env = VectorAdapter(first, info_keys)
        elif not (hasattr(first, "reset") and hasattr(first, "step")):
            raise TypeError(
                f"{'The factory returned' if factory else 'Got'} {first!r} in place of an "
                "environment. Give a Gymnasium id, environment or vector environment, a Dynamics, "
                "or a function that returns one."
            )
        else:
            others = _make_more(factory, first, count - 1, on_failure) if factory else []
            envs = [adaptation.apply(each, info_keys) for each in (first, *others)]
            is_single = not others and not info_keys and SingleEnv.suits(envs[0])
            env = SingleEnv(envs[0]) if is_single else SerialEnv(envs, info_keys)
        if backend == "torch" and env.device is None:
            raise ValueError(
                f"There is no torch version of {getattr(source, 'env_id', first)}. "
                "Use backend 'auto', give a simulator that "
                f"gives tensors, or choose from: {', '.join(IN_TORCH)}."
            )
        if not isinstance(env, SerialEnv):
            adaptation.refuse_action_repeat(env._describe())
        if env.agents is None or env.device is not None:
            adaptation.check_batch(env)
        if info_keys and env is not first and not isinstance(env, AtariEnv):  # which knows its keys
            (env._inner or env)._key_watch = KeyWatch(info_keys, env.num_envs)
        if num_envs not in (None, env.num_envs):
            wanted = "of single environments" if env.device is None else "that takes num_envs"
            raise ValueError(
                f"num_envs is {num_envs}, but the environment given is a batch of {env.num_envs}. "
                f"Leave num_envs out, or give a factory {wanted}."
            )
        on_failure.pop_all()
    return env


def is_factory(source: object) -> bool:
    return isinstance(source, type) or (callable(source) and not hasattr(source, "step"))


def takes_num_envs(source: object) -> bool:
    """Whether it is a factory of whole batches, which can be told their size."""
    return is_factory(source) and "num_envs" in parameters_of(source)


def _first_from(factory: Callable[..., Any], num_envs: int | None, count: int, device: Any) -> Any:
    if takes_num_envs(factory):
        wanted = parameters_of(factory)
        has_default = wanted["num_envs"].default is not inspect.Parameter.empty
        given = {"num_envs": num_envs if has_default else count, "device": device}
        factory = partial(factory, **{k: v for k, v in given.items() if v and k in wanted})
    try:
        return factory()
    except AssertionError:
        if not mend_joint_types():
            raise
        return factory()
    except TypeError as error:
        is_the_call_itself = error.__traceback__ and not error.__traceback__.tb_next
        if not is_the_call_itself or not _needs_arguments(factory):
            raise
        raise TypeError(f"{error}. {FOR_ENV_ARGUMENTS}") from None


def _needs_arguments(factory: Callable[..., Any]) -> bool:
    return any(
        each.default is each.empty and each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
        for each in parameters_of(factory).values()
    )


def parameters_of(factory: Any) -> Mapping[str, inspect.Parameter]:
    call = factory if isinstance(factory, partial) else partial(factory)
    if isinstance(made := call.func, type) and inspect.isfunction(type(made).__call__):
        # A metaclass, such as TorchRL's, hides those of __init__.
        factory = partial(made.__init__, None, *call.args, **call.keywords)  # type: ignore[misc]
    try:
        return inspect.signature(factory).parameters
    except (TypeError, ValueError):  # native code need not have a signature
        return {}


def _make_more(
    factory: Callable[[], Any], first: object, count: int, on_failure: ExitStack
) -> list[Any]:
    envs = []
    for _ in range(count):
        env = factory()
        if unwrapped(env) is unwrapped(first):
            raise ValueError("The factory returned one environment twice. Build one on each call.")
        on_failure.callback(close_if_able, env)
        envs.append(env)
    return envs


def gymnasium_id_of(env: object) -> str | None:
    """Of a batch in this process, if `gymnasium.make` made its environments."""
    batch = getattr(env, "_inner", None) or env
    if not isinstance(batch, SerialEnv):
        return None
    return getattr(getattr(unwrapped(batch._envs[0]), "spec", None), "id", None)
