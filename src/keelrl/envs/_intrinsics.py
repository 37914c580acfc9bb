# mypy: disallow-untyped-decorators=False
"""What the environments' loops do below Numba's own level. Arrays must be contiguous."""

from typing import Any

from numba import types
from numba.core import cgutils
from numba.extending import intrinsic


@intrinsic
def borrowed(_typing_context: Any, array: Any) -> Any:
    """Safe in our loops, whose caller keeps every array alive until they return."""

    def generate(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        view = context.make_array(array)(context, builder, value=arguments[0])
        view.meminfo = view.meminfo.type(None)
        return view._getvalue()

    return array(array), generate


@intrinsic
def clear(_typing_context: Any, array: Any) -> Any:
    def generate(context: Any, builder: Any, _signature: Any, arguments: Any) -> None:
        view = context.make_array(array)(context, builder, value=arguments[0])
        cgutils.memset(builder, view.data, builder.mul(view.nitems, view.itemsize), 0)

    return types.void(array), generate


@intrinsic
def copy(_typing_context: Any, target: Any, source: Any) -> Any:
    def generate(context: Any, builder: Any, _signature: Any, arguments: Any) -> None:
        to, of = (context.make_array(target)(context, builder, value=a) for a in arguments)
        cgutils.raw_memcpy(builder, to.data, of.data, to.nitems, to.itemsize)

    return types.void(target, target), generate


@intrinsic
def copy_bytes(_typing_context: Any, target: Any, source: Any, size: Any) -> Any:
    """From one address to another."""

    def generate(_context: Any, builder: Any, _signature: Any, arguments: Any) -> None:
        to, of = (builder.inttoptr(address, cgutils.voidptr_t) for address in arguments[:2])
        cgutils.raw_memcpy(builder, to, of, arguments[2], 1)

    return types.void(types.intp, types.intp, types.intp), generate
