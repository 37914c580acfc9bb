"""Records one call, and makes sure that replaying it has every effect that the call had."""

import gc
import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from keelrl._capture._cuda import GraphProgram
from keelrl._capture._guard import Guard, hyperparameters, layout, module_settings, unknown_code
from keelrl._capture._program import Program
from keelrl._capture._reach import GENERATORS, Link, Reach
from keelrl._capture._recorder import Recorder
from keelrl._capture._refusal import RefusalError, line_of
from keelrl._capture._replay import OPTIMIZER_ADVICE, Replay, storage_address
from keelrl._capture._streams import Streams
from keelrl._capture._structure import Slot, flatten, rebuild
from keelrl._capture._trace import Draw

_STATEFUL = Tensor, nn.Module, *GENERATORS


class Recording:
    """Looks at all that `function` can reach, both before and after it runs."""

    def __init__(self, function: Callable[..., Any], arguments: Any) -> None:
        self._function, self._arguments, self._line = function, arguments, line_of(function)
        self._inputs: list[Tensor] = []
        self._roots: list[object] = [function]
        flatten(arguments, self._inputs, self._roots)
        self._reach = Reach(self._roots)
        self._tensors = [t for t in self._reach.of_kind(Tensor) if _is_ordinary(t)]
        self._layout = layout(self._tensors)
        self._settings = module_settings(self._reach.of_kind(nn.Module))
        leaves = [tensor for tensor in self._tensors if tensor.requires_grad and tensor.is_leaf]
        self._gradients = [Link(leaf, "grad", leaf.grad, is_attribute=True) for leaf in leaves]
        optimizers = self._reach.of_kind(torch.optim.Optimizer)
        self._optimizers = [(optimizer, hyperparameters(optimizer)) for optimizer in optimizers]
        self._streams = Streams([torch.default_generator, *self._reach.of_kind(GENERATORS)])
        self.result: Any = None

    def unknown_code(self) -> str | None:
        return unknown_code(self._reach)

    def guard_of_modules(self) -> Guard:
        return Guard(self._reach, self._unchanged_settings())

    def separate_inputs(self) -> None:
        """Inputs are told apart by storage, so give one that shares another over the same memory."""
        storages = [storage_address(tensor) for tensor in self._inputs + self._tensors]
        shared = [storages.count(address) > 1 for address in storages[: len(self._inputs)]]
        pairs = list(zip(self._inputs, shared, strict=True))
        if any(t.requires_grad and (is_shared or not t.is_leaf) for t, is_shared in pairs):
            raise RefusalError(
                "an argument that requires a gradient is the result of other operations, or shares "
                "its memory with another tensor. Detach it, or clone it first",
                self._line,
                may_pass=True,
            )
        if any(shared):
            self._inputs = [torch.from_dlpack(t) if is_shared else t for t, is_shared in pairs]
            self._arguments = rebuild(self._arguments, iter(self._inputs))

    def run(self) -> None:
        """Call the function. `result` is then its own, until `undo`."""
        self._recorder = Recorder(self._streams)
        self._key = flatten(self._arguments, [], [])
        self._recorder.take_inputs(self._inputs)
        self.result = self._recorder.run_recorded(self._function, *self._arguments)

    def replay(self) -> Replay:
        """Raises a `RefusalError`, with the call's effects left in place, if there can be none."""
        recorder = self._recorder
        if recorder.refusal:
            raise recorder.refusal
        results: list[Tensor] = []
        objects: list[object] = []
        flatten(self.result, results, objects)
        if objects:
            kind = type(objects[0]).__name__
            raise RefusalError(
                f"it returns a {kind}. Return tensors, or dicts and tuples of them", self._line
            )
        changed = [link.holder for link in self._gradients if link.holder.grad is not link.value]
        gradients = [leaf.grad for leaf in changed if leaf.grad is not None]
        recorder.trace.outputs = [recorder.view(tensor) for tensor in results + gradients]
        differentiable = self._differentiable([tensor.requires_grad for tensor in results], changed)
        template = rebuild(self.result, itertools.repeat(Slot()))
        self._require_no_other_effects()
        optimizers = self._stepped_optimizers()
        guard, used = self._guard()
        self._require_nothing_kept(results, gradients, changed, bool(differentiable))
        return Replay(
            function=self._function,
            program=self._program(),
            guard=guard,
            template=template,
            inputs=[(view.buffer in recorder.written) for view in recorder.trace.inputs],
            externals={b.address: b in recorder.written for b in recorder.externals.values()},
            used=used,
            written=[
                t
                for t in used
                if recorder.externals[t.untyped_storage()._cdata] in recorder.written
            ],
            gradients=[(leaf, leaf.grad is not None) for leaf in changed],
            differentiable=differentiable,
            optimizers=optimizers,
        )

    def undo(self) -> None:
        self._recorder.undo()
        for leaf, _, before, _ in self._gradients:
            leaf.grad = before
        self.result = None

    def _differentiable(self, requires_grad: list[bool], changed: list[Tensor]) -> list[int]:
        """The results that a caller may take gradients through."""
        recorder = self._recorder
        if recorder.accumulated and any(tensor.requires_grad for tensor in self._inputs):
            raise RefusalError(
                "backward() may fill an argument's .grad. Use torch.autograd.grad", self._line
            )
        if not (recorder.written or changed or self._streams.were_drawn_from):
            return [number for number, wanted in enumerate(requires_grad) if wanted]
        if any(requires_grad) and not recorder.ran_backward:
            raise RefusalError(
                "it changes a tensor or draws noise, and returns a tensor that requires a gradient. "
                "Take the gradient inside the function, or use torch.no_grad",
                self._line,
            )
        return []

    def _require_no_other_effects(self) -> None:
        inputs: list[Tensor] = []
        if flatten(self._arguments, inputs, []) != self._key or any(
            now is not before for now, before in zip(inputs, self._inputs, strict=True)
        ):
            raise RefusalError("it changes a dict, list or record that it is given", self._line)
        if self._streams.have_strayed():
            raise RefusalError(
                "it draws from NumPy or the random module, or seeds a generator, so a replay would "
                "repeat the same numbers. Draw with torch, or pass the numbers as an argument",
                self._line,
            )
        buffers = sorted(self._recorder.externals.values(), key=lambda buffer: buffer.address)
        for one, other in itertools.combinations(buffers, 2):
            if other.address < one.address + one.nbytes and self._recorder.written & {one, other}:
                raise RefusalError("it writes to memory that two tensors share", self._line)

    def _stepped_optimizers(self) -> list[Any]:
        if (line := self._recorder.optimizer_line) is None:
            return []
        groups = [group for _, before in self._optimizers for group in before]
        if not groups or any("initial_lr" in group for group in groups):  # a scheduler's mark
            raise RefusalError(OPTIMIZER_ADVICE, line)
        return [(optimizer, before, line) for optimizer, before in self._optimizers]

    def _guard(self) -> tuple[Guard, list[Tensor]]:
        recorder = self._recorder

        def is_used(tensor: Tensor | None) -> bool:
            return tensor is not None and tensor.untyped_storage()._cdata in recorder.externals

        used = [tensor for tensor in self._tensors if is_used(tensor)]
        generators = [call.rng for call in recorder.trace.calls if isinstance(call, Draw)]
        others = [*generators, *self._reach.of_kind((torch.Generator, torch.optim.Optimizer))]
        guard = Guard(self._reach, self._unchanged_settings(), used, others)
        if recorder.touched_grad:
            guard.watch_gradients(self._gradients, [g for g in self._gradients if is_used(g.value)])
        reached = {storage_address(tensor) for tensor in used}
        for tensor in list(recorder.seen.values()):
            if storage_address(tensor) not in reached:
                guard.watch_unreached(tensor)
                if tensor.requires_grad:
                    used.append(tensor)
        return guard, used

    def _unchanged_settings(self) -> list[Link]:
        return [link for link in self._settings if link.holder.get(link.key) is link.value]

    def _require_nothing_kept(
        self, results: list[Tensor], gradients: list[Tensor], changed: list[Tensor], is_pure: bool
    ) -> None:
        """A replay makes no Python objects, so all that the call made must be gone or returned."""
        kept = RefusalError(
            "it keeps a tensor or module for later, or switches a module's mode. Return the tensor, "
            "or write into one that exists with copy_",
            self._line,
            may_pass=True,
        )
        modes = [link for link in self._settings if link.key == "training"]
        rebinds = (
            _stateful_links(Reach(self._roots)) != _stateful_links(self._reach)
            or layout(self._tensors) != self._layout
            or any(link.holder[link.key] is not link.value for link in modes)
        )
        if rebinds:
            raise kept
        if is_pure:  # its graph is alive for good reason
            return
        self.result = rebuild(self.result, (tensor.detach().clone() for tensor in results))
        for leaf in changed:
            leaf.grad = None if leaf.grad is None else leaf.grad.detach().clone()
        results.clear()
        gradients.clear()
        if self._recorder.surviving_line() is not None:
            gc.collect()
            if (line := self._recorder.surviving_line()) is not None:
                raise RefusalError(
                    "this tensor is kept for later. Return it, or write into one that exists with copy_",
                    line,
                    may_pass=True,
                )

    def _program(self) -> Program | GraphProgram:
        recorder = self._recorder
        device, *others = recorder.devices or [torch.device("cpu")]
        if others or device.type not in ("cpu", "cuda"):
            names = " and ".join(sorted(map(str, recorder.devices)))
            raise RefusalError(
                f"it uses tensors on {names}, and not on the CPU alone or one GPU", self._line
            )
        with torch.inference_mode(False), torch.no_grad():
            if device.type == "cpu":
                return Program(recorder.trace, torch.get_num_threads())
            with recorder.from_the_start():
                return GraphProgram(recorder.trace, self._inputs, device)


def _is_ordinary(tensor: Tensor) -> bool:
    return (
        type(tensor) in (Tensor, nn.Parameter)
        and tensor.layout is torch.strided
        and not tensor.is_nested
    )


def _stateful_links(reach: Reach) -> set[tuple[int, int]]:
    return {(id(link.holder), id(link.value)) for link in reach.links_to(reach.of_kind(_STATEFUL))}
