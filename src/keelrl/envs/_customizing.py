"""The arguments and wrappers that an environment is made with."""

import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from copy import deepcopy
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import gymnasium

from keelrl._support import (
    absolute_source,
    is_file_source,
    load_object,
    located,
    source_of,
    unknown_name,
)
from keelrl.envs._adapter import close_if_able
from keelrl.envs._arguments import read_call, write_value
from keelrl.envs._atari import Game
from keelrl.envs._batch import is_factory, parameters_of
from keelrl.envs._dynamics import Dynamics
from keelrl.envs._ids import Registered

Wrapper = Callable[[Any], Any]

_NAME_AND_CALL = re.compile(r"\s*(.*?\.py(?::\w+)?|[\w.:]+)\s*(\(.*\))?\s*", re.DOTALL)


@dataclass(frozen=True)
class Customization:
    """`wrappers` are functions of an environment, or text that names them. The first is inmost."""

    kwargs: Mapping[str, Any] = field(default_factory=dict)
    wrappers: tuple[Wrapper | str, ...] = ()

    def __bool__(self) -> bool:
        return bool(self.kwargs or self.wrappers)

    def applied_to(self, source: Any) -> Any:
        """What a batch is built from, in place of `source`."""
        if not self:
            return source
        if isinstance(source, Game):
            return source.customized(self.kwargs, is_wrapped=bool(self.wrappers))
        wrappers = [_loaded(each) if isinstance(each, str) else each for each in self.wrappers]
        if is_factory(source):
            _require_parameters(source, self.kwargs)
            return CustomizedFactory(source, self.kwargs, wrappers)
        if self.kwargs:
            raise ValueError(
                f"env_kwargs cannot be passed to {source}, which is already made. "
                "Give its id, its class or a function that makes it."
            )
        return _wrapped(source, wrappers)


class CustomizedFactory:
    def __init__(
        self, inner: Callable[..., Any], kwargs: Mapping[str, Any], wrappers: Sequence[Wrapper]
    ) -> None:
        self.inner, self.kwargs, self.wrappers = inner, kwargs, wrappers
        parameters = parameters_of(partial(inner, **kwargs)).values()
        self.__signature__ = inspect.Signature([*parameters])  # by which one of batches is known

    def __call__(self, **more: Any) -> Any:
        env = self.inner(**{**self.kwargs, **deepcopy(self._plain_data), **more})
        with ExitStack() as on_failure:
            on_failure.callback(close_if_able, env)
            env = _wrapped(env, self.wrappers)
            on_failure.pop_all()
        return env

    @cached_property
    def _plain_data(self) -> dict[str, Any]:
        """Each environment gets a copy, since one may change a list or an array in place."""
        return {key: value for key, value in self.kwargs.items() if write_value(value)}


def read_wrappers(given: Any) -> tuple[Wrapper | str, ...]:
    """Checked, and with each name in the form that means the same from any folder."""
    if not isinstance(given, (list, tuple)):
        raise TypeError(f"wrappers must be a list, such as [ClipAction], but it is {given!r}.")
    for each in given:
        if not (isinstance(each, str) or is_factory(each)):
            raise TypeError(
                f"wrappers has {each!r}. Give a wrapper's class, its file.py:Name, or a function "
                "that takes an environment and returns one."
            )
    return tuple("".join(_split(each)) if isinstance(each, str) else each for each in given)


def write_wrapper(wrapper: Wrapper | str) -> str | None:
    """Text that finds it again, or None if there is none."""
    if isinstance(wrapper, str):
        return wrapper
    kwargs: dict[str, Any] = {}
    if isinstance(wrapper, partial) and not wrapper.args:
        kwargs, wrapper = wrapper.keywords, wrapper.func
    is_named = isinstance(wrapper, type) or inspect.isfunction(wrapper)
    values = {key: write_value(value) for key, value in kwargs.items()}
    if not (name := is_named and source_of(wrapper)) or None in values.values():  # type: ignore[arg-type]
        return None
    if getattr(gymnasium.wrappers, short := name.rpartition(":")[2], None) is wrapper:
        name = short  # since Gymnasium moves them between its modules
    return f"{name}({', '.join(f'{k}={v}' for k, v in values.items())})" if values else name


def _split(text: str) -> tuple[str, str]:
    if not (match := _NAME_AND_CALL.fullmatch(text)):
        raise ValueError(
            f"{text!r} names no wrapper. Write file.py:Name, package.module:Name or the name of "
            "one of Gymnasium's, with any arguments as in: TimeLimit(max_episode_steps=50)"
        )
    return absolute_source(match[1], "wrapper"), match[2] or ""


def _loaded(text: str) -> Wrapper:
    name, call = _split(text)
    found: Any
    if is_file_source(name) or ":" in name:
        found = load_object(name, "wrapper")
    elif "." in name:  # as RL Zoo writes it
        found = load_object(":".join(name.rsplit(".", 1)), "wrapper")
    elif name in gymnasium.wrappers.__all__:
        found = getattr(gymnasium.wrappers, name)
    else:
        problem = unknown_name("Gymnasium wrapper", name, gymnasium.wrappers.__all__)
        raise ValueError(f"{problem} For your own, write file.py:{name}")
    if not is_factory(found):
        raise TypeError(f"{name} is {found!r}, and not a wrapper's class or a function.")
    args, kwargs = read_call(call, name) if call else ([], {})
    return partial(_call_around, found, args, kwargs)


def _call_around(wrapper: Any, args: list[Any], kwargs: dict[str, Any], env: Any) -> Any:
    try:
        inspect.signature(wrapper).bind(env, *args, **kwargs)
    except TypeError as error:
        name = getattr(wrapper, "__name__", "Wrapper")
        raise TypeError(
            f"The wrapper {name} cannot be called so: {error}. "
            f"Write its arguments after its name, as in: {name}(key=value)"
        ) from None
    return wrapper(env, *args, **kwargs)


def _wrapped(env: Any, wrappers: Sequence[Wrapper]) -> Any:
    if wrappers and isinstance(env, Dynamics):
        raise ValueError(
            "A Dynamics is compiled, so no Python wrapper can go around it. "
            "Make the change in its own functions, and leave wrappers out."
        )
    for number, wrapper in enumerate(wrappers, 1):
        if not hasattr(env := wrapper(env), "step"):
            problem = f"Wrapper {number} returned {env!r}. Return the wrapped environment."
            raise TypeError(located(wrapper, problem))
    return env


def _require_parameters(factory: Any, kwargs: Mapping[str, Any]) -> None:
    if not kwargs:
        return
    is_id = isinstance(factory, Registered)
    parameters = parameters_of(factory.creator() if is_id else factory)
    if any(each.kind is each.VAR_KEYWORD for each in parameters.values()):
        return
    if not parameters and not (inspect.isfunction(factory) or isinstance(factory, type) or is_id):
        return  # native code need not have a signature
    known = [*parameters, *["max_episode_steps"] * is_id]
    for key in kwargs:
        if key not in known:
            advice = "" if known else " It takes none: give it parameters, or leave env_kwargs out."
            raise ValueError(unknown_name("argument of the environment", key, known) + advice)
