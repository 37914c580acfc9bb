"""Keeps vector wrappers right while only some of the environments under them move."""

import copy
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from types import FunctionType
from typing import Any

import numpy as np

from keelrl._arrays import is_tensor
from keelrl.envs._tensors import are_equal, copied
from keelrl.records import Array

_ABSENT = object()


@contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Set an attribute of one object for a moment, so that the user's own stays as it was built."""
    own = vars(owner)
    before, own[name] = own.get(name, _ABSENT), value
    try:
        yield
    finally:
        if before is _ABSENT:
            del own[name]
        else:
            own[name] = before


class LastingOptions(dict[str, Any]):
    """Gymnasium takes `reset_mask` out of the options, before its wrappers have looked for it."""

    def pop(self, key: str, /, *default: Any) -> Any:
        return self[key] if key == "reset_mask" else super().pop(key, *default)


def expects_reset_mask(wrapper: Any) -> bool:
    """Whether a user's own `reset` looks for the mask, to learn that an episode has started."""
    classes = [each for each in type(wrapper).__mro__ if not _is_shipped(each)]
    members = {name: value for each in reversed(classes) for name, value in vars(each).items()}
    waiting, seen = [vars(each).get("reset") for each in classes], set()
    while waiting:  # through the functions, methods and constants that it names
        value = waiting.pop()
        value = value.__func__ if isinstance(value, (staticmethod, classmethod)) else value
        if isinstance(value, str) and value == "reset_mask":
            return True
        if isinstance(value, FunctionType) and value not in seen and not _is_shipped(value):
            seen.add(value)
            names, scope = value.__code__.co_names, value.__globals__ | members
            waiting += [*value.__code__.co_consts, *(scope.get(name) for name in names)]
    return False


def is_renderer(wrapper: Any) -> bool:
    """Whether it draws a frame at each step. Gymnasium's videos follow the first environment."""
    names = (each.__name__ for each in type(wrapper).__mro__ if _is_shipped(each))
    return any(name in ("RecordVideo", "HumanRendering") for name in names)


class Snapshot:
    """The state of some wrappers, from before a step that some environments take no part in.

    Attributes:
        changed: After `restore`, the attributes of users' own wrappers that the step changed.
        shared: Those of them that have no row for each environment.
    """

    def __init__(self, wrappers: Sequence[Any], num_envs: int) -> None:
        self._num_envs = num_envs
        self._saved = [(wrapper, self._copy(vars(wrapper))) for wrapper in wrappers]
        self.changed: list[str] = []
        self.shared: list[str] = []

    def restore(self, rows: Array) -> None:
        """Put back these rows of everything that has a row for each environment."""
        for wrapper, saved in self._saved:
            name = None if _is_shipped(type(wrapper)) else type(wrapper).__name__
            self._restore(vars(wrapper), saved, rows, name)

    def _copy(self, state: dict[Any, Any]) -> dict[Any, Any]:
        saved: dict[Any, Any] = {}
        for key, value in state.items():
            if self._has_rows(value):
                saved[key] = list(map(_copy_row, value)) if type(value) is list else copied(value)
            elif type(value) in (list, deque):
                saved[key] = len(value), value[-1] if value else None  # enough to see it grow
            elif type(value) is dict and any(map(self._has_rows, value.values())):
                saved[key] = self._copy(value)
        return saved

    def _restore(self, state: Any, saved: dict[Any, Any], rows: Array, name: str | None) -> None:
        for key, before in saved.items():
            now, label = state.get(key), name and f"{name}.{key}"
            if type(before) is dict:
                if type(now) is dict:
                    self._restore(now, before, rows, label)
            elif type(before) is tuple:
                is_same = type(now) in (list, deque) and len(now) == before[0]
                if label and not (is_same and (not now or now[-1] is before[1])):
                    self.changed.append(label)
                    self.shared.append(label)
            elif type(now) is type(before) is list and self._has_rows(now):
                self.changed += [label] if label and repr(now) != repr(before) else []
                for index in np.flatnonzero(rows):
                    now[index] = before[index]
            elif type(now) is type(before) is not list and now.shape == before.shape:
                if not are_equal(now, before, rows):
                    self.changed += [label] if label else []
                    state[key] = now = copied(now)  # it may have been handed out
                    now[rows] = before[rows]
            elif label:
                self.changed.append(label)
                self.shared.append(label)

    def _has_rows(self, value: Any) -> bool:
        if type(value) is list:
            return len(value) == self._num_envs
        is_array = (type(value) is np.ndarray and value.dtype != object) or is_tensor(value)
        return is_array and tuple(value.shape[:1]) == (self._num_envs,)


def _copy_row(value: Any) -> Any:
    return copy.copy(value) if type(value) in (list, deque, dict, np.ndarray) else value


def _is_shipped(kind: type | FunctionType) -> bool:
    return str(kind.__module__).partition(".")[0] == "gymnasium"
