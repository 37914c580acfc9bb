"""Bridges to other libraries. Each is an extra, and is imported only by name."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if not TYPE_CHECKING:  # a type checker would take this to allow any name

    def __getattr__(name: str) -> Any:
        if name in ("sb3", "torchrl"):  # so that `import keelrl` is enough
            return import_module(f"{__name__}.{name}")
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
