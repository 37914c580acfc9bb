"""Pickles environments and policies for a process that has not run the user's script."""

import dataclasses
import io
import marshal
import pickle
import sys
import warnings
from dataclasses import replace
from functools import partial
from types import CodeType, FunctionType, ModuleType
from typing import Any, NoReturn

import cloudpickle
import gymnasium
from gymnasium.envs.registration import EnvSpec, load_env_creator

from keelrl._support import was_run_from_file
from keelrl.envs._base import Env


def pack(source: Any) -> bytes:
    """`source`, with Gymnasium's registry as it stands in this process."""
    try:
        pickled = dumps(source)
    except Exception as error:
        raise TypeError(_cannot_send("The environment's factory", repr(error))) from error
    registered = {}
    for env_id, spec in gymnasium.registry.items():
        try:
            registered[env_id] = dumps(_portable(spec))
        except Exception as error:
            registered[env_id] = dumps(_refusing(env_id, error))
    return pickle.dumps((registered, pickled))


def unpack(packed: bytes) -> Any:
    registered, pickled = pickle.loads(packed)
    for env_id, entry in registered.items():
        try:
            gymnasium.registry[env_id] = pickle.loads(entry)
        except Exception as error:
            gymnasium.registry[env_id] = _refusing(env_id, error)
    # A package will register its ids once more, when it is imported here.
    warnings.filterwarnings("ignore", ".*Overriding environment")
    return pickle.loads(pickled)


def pack_call(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bytes:
    """The arguments of `Env.call`, for `answer_call` in another process."""
    try:
        return dumps((name, args, kwargs))
    except Exception as error:
        raise TypeError(
            f"The arguments of {name!r} cannot be sent to another process: {error!r}. "
            "Pass data, and not open files, locks or connections."
        ) from error


def answer_call(env: Env, packed: bytes) -> bytes:
    """The pickled results. As bytes, a value that will not load cannot break the connection."""
    name, args, kwargs = pickle.loads(packed)
    results = env.call(name, *args, **kwargs)
    try:
        return dumps(results)
    except Exception as error:
        raise TypeError(
            f"The result of {name!r} cannot be sent to another process: {error!r}. "
            "Return data, and not open files, locks or connections."
        ) from error


class Pickled:
    """Lets plain pickle carry whatever `dumps` can. It is unpickled as the value itself."""

    def __init__(self, value: Any) -> None:
        self._data = dumps(value)

    def __reduce__(self) -> tuple[Any, ...]:
        return pickle.loads, (self._data,)


def dumps(value: Any) -> bytes:
    """Pickle, with the code itself of whatever another process could not import."""
    with io.BytesIO() as file:
        pickler = _Pickler(file)
        try:
            pickler.dump(value)
        finally:
            for module in pickler.copied:
                cloudpickle.unregister_pickle_by_value(module)
        return file.getvalue()


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """cloudpickle copies `__main__`. This also copies modules that were loaded from a path."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.copied: list[ModuleType] = []
        self._seen = {"__main__", *cloudpickle.list_registry_pickle_by_value()}

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, CodeType):  # cloudpickle would drop the file that tracebacks name
            return marshal.loads, (marshal.dumps(value),)
        if value is dataclasses.MISSING:  # which a copied dataclass's fields are compared with
            return getattr, (dataclasses, "MISSING")
        if isinstance(value, (type, FunctionType)) and value.__module__ not in self._seen:
            self._seen.add(value.__module__)
            module = sys.modules.get(value.__module__)
            if module and _is_source_out_of_reach(module):
                cloudpickle.register_pickle_by_value(module)
                self.copied.append(module)
        return super().reducer_override(value)


def _is_source_out_of_reach(module: ModuleType) -> bool:
    if was_run_from_file(module):
        return True
    if not str(getattr(module, "__file__", "")).endswith(".py"):
        return False
    top = module.__name__.partition(".")[0]
    finders = (finder for finder in sys.meta_path if hasattr(finder, "find_spec"))
    return not any(finder.find_spec(top, None) for finder in finders)


def _portable(spec: EnvSpec) -> EnvSpec:
    """Code is unpacked only if its id is used, since that imports whatever the code needs."""
    creator: Any = spec.entry_point
    if isinstance(creator, str) and creator.startswith("__main__:"):
        creator = load_env_creator(creator)
    if callable(creator):
        creator = partial(_create, dumps(creator))
    return replace(spec, entry_point=creator, vector_entry_point=None)


def _refusing(env_id: str, error: Exception) -> EnvSpec:
    """Stands in for an id that could not travel: that matters only if it is used."""
    return EnvSpec(env_id, partial(_refuse, env_id, repr(error)))


def _refuse(env_id: str, reason: str, /, **_: Any) -> NoReturn:
    raise ValueError(_cannot_send(f"What is registered as {env_id}", reason))


def _cannot_send(what: str, reason: str) -> str:
    return (
        f"{what} cannot be sent to another process: {reason}. Open files, locks and connections "
        "inside the factory, and not in the variables that it uses; or move it to a module."
    )


def _create(creator: bytes, /, **arguments: Any) -> Any:
    return pickle.loads(creator)(**arguments)
