"""Runs a recording in place of its function."""

from bisect import bisect_left
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import accumulate, compress
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from keelrl._capture._guard import Guard, hooks_of, hyperparameters
from keelrl._capture._refusal import RefusalError, line_of
from keelrl._capture._structure import flatten, rebuild
from keelrl._capture._trace import Buffer, Call, copy_into
from keelrl._capture._transfers import Transfers

if TYPE_CHECKING:
    from keelrl._capture._cuda import GraphProgram
    from keelrl._capture._program import Program

_TAKES_LISTS = torch.__version__ >= "2.6"
OPTIMIZER_ADVICE = (
    "a torch.optim optimizer holds its learning rate as a Python float, which a scheduler or your "
    "code changes. Use keelrl.nn.Adam, and set its learning_rate"
)


class _Memory:
    """The addresses that some buffers take up."""

    def __init__(self, buffers: Iterable[Buffer]) -> None:
        spans = sorted((buffer.address, buffer.address + buffer.nbytes) for buffer in buffers)
        self._starts = [start for start, _ in spans]
        self._ends = list(accumulate((end for _, end in spans), max, initial=0))

    def meets(self, start: int, end: int) -> bool:
        return start < self._ends[bisect_left(self._starts, end)]


@dataclass(kw_only=True, eq=False)
class Replay:
    """
    Attributes:
        template: The result, with a slot for each tensor.
        inputs: Whether the function writes to each.
        externals: The same for each other storage.
        used, written: The tensors from outside that it reads, and whose versions it moves.
        gradients: Each leaf whose `.grad` it sets, and whether to a tensor.
        differentiable: The results that require a gradient.
        is_pure: Whether the function has no effects, so that running it again gives that gradient.
        optimizers: Any of torch's, each with its recorded settings and the line of its step.
        custom_calls: Those of operators that are not torch's own.
    """

    function: Callable[..., Any]
    program: "Program | GraphProgram"
    guard: Guard
    template: Any
    inputs: list[bool]
    externals: dict[Buffer, bool]
    used: list[Tensor]
    written: list[Tensor]
    gradients: list[tuple[Tensor, bool]]
    differentiable: list[int]
    is_pure: bool
    optimizers: list[Any]
    custom_calls: list[Call]

    def __post_init__(self) -> None:
        self._used_memory = _Memory(self.externals)
        self._written_memory = _Memory(b for b, is_written in self.externals.items() if is_written)
        self._transfers = Transfers(self.program.inputs, self.program.outputs)

    def require_fit(self, inputs: list[Tensor]) -> None:
        """A replay works on copies of the inputs, which is the same only if they stand apart."""
        for optimizer, recorded, line in self.optimizers:
            if hyperparameters(optimizer) != recorded:
                raise RefusalError(OPTIMIZER_ADVICE, line)
        for number, tensor in enumerate(inputs):
            start, end = self._span(inputs, number)
            if self.inputs[number] or tensor.requires_grad:
                others = (self._span(inputs, n) for n in range(len(inputs)) if n != number)
                is_unfit = (
                    self._used_memory.meets(start, end)
                    or any(start < last and first < end for first, last in others)
                    or not tensor.is_leaf
                    or bool(hooks_of([tensor]))
                )
            else:
                is_unfit = self._written_memory.meets(start, end)
            if is_unfit:
                raise RefusalError(
                    "an argument shares its memory with a tensor that is changed or learned, or "
                    "has a hook or a graph for its gradient. Pass a detached clone",
                    line_of(self.function),
                    may_pass=True,
                )

    def _span(self, inputs: list[Tensor], number: int) -> tuple[int, int]:
        start = inputs[number].data_ptr()
        return start, start + self._transfers.input_bytes[number]

    def __call__(self, arguments: Any, inputs: list[Tensor], times: int) -> Any:
        if self.differentiable and self.is_pure:
            tensors = _Recomputed.apply(self, arguments, *inputs, *self.used)  # type: ignore[no-untyped-call]
        else:
            tensors = self.run(inputs, times)
            for number in self.differentiable:
                tensors[number] = _NoWayBack.apply(tensors[number].requires_grad_())  # type: ignore[no-untyped-call]
        outputs = iter(tensors)
        result = rebuild(self.template, outputs)
        for leaf, has_gradient in self.gradients:
            leaf.grad = next(outputs) if has_gradient else None
        return result

    def run(self, inputs: list[Tensor], times: int) -> list[Tensor]:
        program = self.program
        self._transfers.copy_in(inputs)
        try:
            program.run(times)
        finally:
            self.note_writes()
            for place, tensor in compress(zip(program.inputs, inputs, strict=True), self.inputs):
                copy_into(tensor.detach(), place)
        return self._transfers.copy_out()

    def in_place(self, arguments: Any) -> "InPlace | None":
        """A way round the checks and copies of each call. None unless all is on the CPU.

        Nothing is guarded: the caller makes sure that this is still what is `recorded`.
        """
        program = self.program
        if self.gradients or self.optimizers or self.differentiable or any(self.inputs):
            return None
        if not all(tensor.is_cpu for tensor in (*program.inputs, *program.outputs, *self.used)):
            return None
        arrays = (tensor.numpy() for tensor in program.inputs)
        result = rebuild(self.template, iter(program.outputs))
        return InPlace(self, rebuild(arguments, arrays), result)

    def note_writes(self) -> None:
        """So that autograd refuses a graph from before, as it does after an eager step."""
        for tensors in [self.written] if _TAKES_LISTS else self.written:
            torch.autograd.graph.increment_version(tensors)


@dataclass(frozen=True, slots=True)
class InPlace:
    """Write to the arrays in `arguments`, `run`, and read `result` before the next run."""

    replay: Replay
    arguments: Any
    result: Any

    def run(self) -> None:
        try:
            self.replay.program.run(1)
        finally:
            self.replay.note_writes()


class _NoWayBack(torch.autograd.Function):
    """Stands for a graph that a training step left unused. Such results are nearly always logs."""

    @staticmethod
    def forward(ctx: Any, result: Tensor) -> Tensor:
        return result.clone()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> None:
        raise RuntimeError(
            "This tensor comes from a captured training step, which keeps no graph. Take its "
            "gradient inside the function, or compute it outside."
        )


class _Recomputed(torch.autograd.Function):
    """Replays a function without effects. A gradient through it comes from running it eagerly."""

    @staticmethod
    def forward(ctx: Any, replay: Replay, arguments: Any, *tensors: Tensor) -> tuple[Tensor, ...]:
        outputs = replay.run(list(tensors[: len(replay.inputs)]), 1)
        ctx.replay, ctx.arguments, ctx.tensors = replay, rebuild(arguments, iter(tensors)), tensors
        ctx.save_for_backward(*tensors)
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(
            *(t for n, t in enumerate(outputs) if n not in replay.differentiable)
        )
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        replay, tensors, (args, kwargs) = ctx.replay, ctx.tensors, ctx.arguments
        _ = ctx.saved_tensors  # which raises if one has been written to since
        if not replay.guard.holds():
            raise RuntimeError(
                "A module or tensor that a captured function uses was changed between its call and "
                "the backward pass. Call backward first, or inside the function."
            )
        outputs: list[Tensor] = []
        with torch.enable_grad():
            flatten(replay.function(*args, **kwargs), outputs, [])
        given = [n for n in replay.differentiable if gradients[n] is not None]
        found = iter(
            torch.autograd.grad(
                [outputs[n] for n in given],
                [tensor for tensor in tensors if tensor.requires_grad],
                [gradients[n] for n in given],
                create_graph=torch.is_grad_enabled(),
                allow_unused=True,
            )
        )
        return None, None, *(next(found) if tensor.requires_grad else None for tensor in tensors)
