"""Lets a subclass keep a buffer, a parameter or a module under the name of a later method."""

from collections.abc import Callable
from typing import Any

from torch import nn

LATER_METHODS = "step", "initial_state", "legal_actions"


class Yielding:
    """A method, unless the instance has registered something of its own by that name."""

    def __init__(self, method: Callable[..., Any]) -> None:
        self.__func__, self._name = method, method.__name__

    def __get__(self, module: nn.Module | None, owner: type | None = None) -> Any:
        if module is not None:
            for kind in ("_buffers", "_parameters", "_modules"):
                if self._name in (registered := vars(module).get(kind, ())):
                    return registered[self._name]
        return self.__func__.__get__(module, owner)


class NamesYield(nn.Module):
    """torch refuses a name that is taken, unless it is among those registered already."""

    def register_buffer(self, name: str, *arguments: Any, **options: Any) -> None:
        if name in LATER_METHODS:
            self._buffers.setdefault(name, None)
        super().register_buffer(name, *arguments, **options)

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        if name in LATER_METHODS:
            self._parameters.setdefault(name, None)
        super().register_parameter(name, param)

    def __init_subclass__(cls, **arguments: Any) -> None:
        super().__init_subclass__(**arguments)
        if NamesYield in cls.__bases__:
            for name in LATER_METHODS:
                setattr(cls, name, Yielding(vars(cls)[name]))
