"""Runs a recording in place of its function."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from keelrl._capture._guard import Guard, hyperparameters
from keelrl._capture._refusal import RefusalError, line_of
from keelrl._capture._structure import flatten, rebuild
from keelrl._capture._trace import copy_into

if TYPE_CHECKING:
    from keelrl._capture._cuda import GraphProgram
    from keelrl._capture._program import Program

OPTIMIZER_ADVICE = (
    "a torch.optim optimizer holds its learning rate as a Python float, which a scheduler or your "
    "code changes. Use keelrl.nn.Adam, and set its learning_rate"
)


def storage_address(tensor: Tensor) -> int:
    return tensor.data_ptr() - int(tensor.storage_offset()) * tensor.element_size()


@dataclass(kw_only=True, eq=False)
class Replay:
    """
    Attributes:
        template: The result, with a slot for each tensor.
        inputs: Whether the function writes to each.
        externals: The same for each other storage, by its address.
        used, written: The tensors from outside that it reads, and that it changes.
        gradients: Each leaf whose `.grad` it sets, and whether to a tensor.
        differentiable: The results that require a gradient, if the function has no effects.
        optimizers: Any of torch's, each with its recorded settings and the line of its step.
    """

    function: Callable[..., Any]
    program: "Program | GraphProgram"
    guard: Guard
    template: Any
    inputs: list[bool]
    externals: dict[int, bool]
    used: list[Tensor]
    written: list[Tensor]
    gradients: list[tuple[Tensor, bool]]
    differentiable: list[int]
    optimizers: list[Any]

    def __post_init__(self) -> None:
        self._written_addresses = {address for address, writes in self.externals.items() if writes}
        self.written = [tensor for tensor in self.written if not tensor.is_inference()]

    def require_fit(self, inputs: list[Tensor]) -> None:
        """A replay works on copies of the inputs, which is the same only if they stand apart."""
        for optimizer, recorded, line in self.optimizers:
            if hyperparameters(optimizer) != recorded:
                raise RefusalError(OPTIMIZER_ADVICE, line)
        addresses = list(map(storage_address, inputs))
        for tensor, address, is_written in zip(inputs, addresses, self.inputs, strict=True):
            if is_written or tensor.requires_grad:
                is_shared = address in self.externals or addresses.count(address) > 1
            else:
                is_shared = address in self._written_addresses
            if (
                (is_shared and tensor.numel())
                or not tensor.is_leaf
                or tensor.is_neg()
                or tensor.is_conj()
            ):
                raise RefusalError(
                    "an argument shares its memory with a tensor that is changed or learned, or is "
                    "the result of operations that require a gradient. Pass a detached clone",
                    line_of(self.function),
                    may_pass=True,
                )

    def __call__(self, arguments: Any, inputs: list[Tensor], times: int) -> Any:
        if self.differentiable:
            tensors = _Recomputed.apply(self, arguments, *inputs, *self.used)  # type: ignore[no-untyped-call]
        else:
            tensors = self.run(inputs, times)
        outputs = iter(tensors)
        result = rebuild(self.template, outputs)
        for leaf, has_gradient in self.gradients:
            leaf.grad = next(outputs) if has_gradient else None
        return result

    def run(self, inputs: list[Tensor], times: int) -> list[Tensor]:
        program = self.program
        for place, tensor in zip(program.inputs, inputs, strict=True):
            copy_into(place, tensor.detach() if tensor.requires_grad else tensor)
        try:
            for _ in range(times):
                program.run()
        finally:
            self.note_writes()
            for place, tensor, is_written in zip(program.inputs, inputs, self.inputs, strict=True):
                if is_written:
                    copy_into(tensor.detach(), place)
        return [output.clone() for output in program.outputs]

    def note_writes(self) -> None:
        """So that autograd refuses a graph from before, as it does after an eager step."""
        for tensor in self.written:
            torch.autograd.graph.increment_version(tensor)


class _Recomputed(torch.autograd.Function):
    """Replays a function without effects. A gradient through it comes from running it eagerly."""

    @staticmethod
    def forward(ctx: Any, replay: Replay, arguments: Any, *tensors: Tensor) -> tuple[Tensor, ...]:
        outputs = replay.run(list(tensors[: len(replay.inputs)]), 1)
        ctx.replay, ctx.arguments = replay, rebuild(arguments, iter(tensors))
        ctx.save_for_backward(*tensors)
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(
            *(t for n, t in enumerate(outputs) if n not in replay.differentiable)
        )
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        replay, tensors, (args, kwargs) = ctx.replay, ctx.saved_tensors, ctx.arguments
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
                [gradients[n] for n in given],  # type: ignore[misc]
                create_graph=torch.is_grad_enabled(),
                allow_unused=True,
            )
        )
        return None, None, *(next(found) if tensor.requires_grad else None for tensor in tensors)
