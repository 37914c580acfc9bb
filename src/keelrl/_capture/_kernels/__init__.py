"""Machine code for this processor, from LLVM, which comes with Numba.

A kernel is `int64 kernel(int64 *arguments)`, and returns 0 unless it failed. Sizes, strides,
addresses and scalars are arguments, so one kernel serves networks of any width.
"""

from keelrl._capture._kernels._builder import Kernel
from keelrl._capture._kernels._compiler import addresses_of
from keelrl._capture._kernels._control import CallNumba, FailIf, Fork, Sequence, Serve
from keelrl._capture._kernels._formula import (
    LONGEST_KNOWN_STRIDE,
    POLYNOMIALS,
    Access,
    Formula,
    Operand,
    Step,
)
from keelrl._capture._kernels._loops import LoopKernel
from keelrl._capture._kernels._processor import PROCESSOR
from keelrl._capture._kernels._products import DotKernel, ProductKernel, TransposeKernel

__all__ = [
    "LONGEST_KNOWN_STRIDE",
    "POLYNOMIALS",
    "PROCESSOR",
    "Access",
    "CallNumba",
    "DotKernel",
    "FailIf",
    "Fork",
    "Formula",
    "Kernel",
    "LoopKernel",
    "Operand",
    "ProductKernel",
    "Sequence",
    "Serve",
    "Step",
    "TransposeKernel",
    "addresses_of",
]
