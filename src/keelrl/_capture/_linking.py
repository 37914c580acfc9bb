"""Joins recordings and Numba's functions into blocks, for loops that need no Python."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from keelrl._capture._replay import Replay
from keelrl._capture._structure import flatten
from keelrl._capture._trace import Call, Trace, View

if TYPE_CHECKING:
    from keelrl._capture._blocks import Block
    from keelrl.kernels import BoundCall


def sequence(parts: Iterable[Block | BoundCall]) -> Block:
    from keelrl._capture._blocks import Block

    return Block(parts)


def link(replay: Replay, inputs: Any = (), outputs: Any = ()) -> Block | None:
    """`replay`, from and to the tensors in these, with dtypes converted. None if it needs Python.

    Nothing is guarded: before each run, the caller makes sure that `replay` is still `recorded`.
    """
    program = replay.program
    if program.block is None or replay.gradients or replay.optimizers:
        return None
    before = _copies(program.inputs, _tensors_in(inputs))
    after = _copies(_tensors_in(outputs), program.outputs)
    return before and after and sequence([before, program.block, after])


def _tensors_in(value: Any) -> list[Tensor]:
    tensors: list[Tensor] = []
    flatten(value, tensors, [])
    return tensors


def _copies(targets: list[Tensor], sources: list[Tensor]) -> Block | None:
    from keelrl._capture._program import Program

    trace = Trace()
    for target, source in zip(targets, sources, strict=True):
        to, of = View.external(target), View.external(source.view_as(target))
        trace.calls.append(Call(torch.ops.aten.copy_.default, (to, of), {}, to, [to], {}))
    return Program(trace, threads=1).block
