"""Draws from a NumPy `Generator` inside compiled code, which advances it just as NumPy would.

Compiled code reaches a generator by the address of its `bitgen_t`, which is part of NumPy's C API.
It does not take the generator's lock, so no other thread may draw meanwhile.
"""

import math
from typing import Any, Literal

import numpy as np
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from numba.np.random.distributions import random_standard_normal
from numba.np.random.generator_core import next_double

from keelrl.kernels import BoundCall, Compiled
from keelrl.records import Array

_BITGEN_FIELDS = "state", "fnptr_next_uint64", "fnptr_next_uint32", "fnptr_next_double"


def address_of(rng: np.random.Generator) -> int:
    """It holds while `rng` lives, whatever is assigned to `bit_generator.state`."""
    return int(rng.bit_generator.ctypes.bit_generator.value)


@intrinsic
def bit_generator(_typing_context: Any, address: Any) -> Any:
    """What Numba's own samplers, such as `next_double`, take for the generator at `address`."""
    kind = types.NumPyRandomBitGeneratorType("bit_generator")

    def generate(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        words = builder.inttoptr(arguments[0], context.get_value_type(types.uintp).as_pointer())
        struct = cgutils.create_struct_proxy(kind)(context, builder)
        for index, name in enumerate(_BITGEN_FIELDS):
            setattr(struct, name, builder.load(cgutils.gep(builder, words, index)))
        return struct._getvalue()

    return kind(types.intp), generate


def _random(generator: int, out: Array) -> int:
    bits = bit_generator(generator)
    for index in range(len(out)):
        out[index] = next_double(bits)
    return 0


def _standard_normal(generator: int, out: Array) -> int:
    bits = bit_generator(generator)
    for index in range(len(out)):
        out[index] = random_standard_normal(bits)
    return 0


def _gumbel(generator: int, out: Array) -> int:
    bits = bit_generator(generator)
    for index in range(len(out)):
        uniform = 1.0
        while uniform == 1.0:  # NumPy draws again too
            uniform = 1.0 - next_double(bits)
        out[index] = 0.0 - math.log(-math.log(uniform))
    return 0


_DRAWS = {draw.__name__[1:]: Compiled(draw) for draw in (_random, _standard_normal, _gumbel)}


def bind_draw(
    rng: np.random.Generator, kind: Literal["random", "standard_normal", "gumbel"], out: Array
) -> BoundCall:
    """Fills the flat float32 `out` with what `rng`'s method of that name would give."""
    return _DRAWS[kind].bind(address_of(rng), out, keep=rng)
