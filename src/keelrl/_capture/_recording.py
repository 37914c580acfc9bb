"""Records one call, and makes sure that replaying it has every effect that the call had."""

import gc
import itertools
import random
from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.dlpack import from_dlpack, to_dlpack

from keelrl._capture._autograd import is_spent
from keelrl._capture._cuda import GraphProgram, can_do_without_host
from keelrl._capture._guard import (
    Guard,
    hooks_of,
    hyperparameters,
    layout,
    module_settings,
    unknown_code,
)
from keelrl._capture._program import Program
from keelrl._capture._reach import GENERATORS, Link, Reach
from keelrl._capture._recorder import Recorder
from keelrl._capture._refusal import RefusalError, line_of
from keelrl._capture._replay import OPTIMIZER_ADVICE, Replay
from keelrl._capture._streams import Streams
from keelrl._capture._structure import Slot, flatten, rebuild
from keelrl._capture._trace import Buffer, Call, Draw

_STATEFUL = Tensor, nn.Module, *GENERATORS
_DEVICES = "cpu", "cuda"


class Recording:
    """Looks at all that `function` can reach, both before and after it runs."""

    def __init__(self, function: Callable[..., Any], arguments: Any, *, is_known: bool) -> None:
        self._function, self._arguments, self._line = function, arguments, line_of(function)
        self._inputs: list[Tensor] = []
        self._roots: list[object] = [function]
        flatten(arguments, self._inputs, self._roots)
        self._reach = Reach(self._roots)
        self._tensors = [t for t in self._reach.of_kind(Tensor) if _is_ordinary(t)]
        self._layout = layout(self._tensors)
        self._settings = module_settings(self._reach.of_kind(nn.Module)) + self._reach.vacancies()
        leaves = [
            t for t in self._tensors if t.is_leaf and (t.is_floating_point() or t.is_complex())
        ]
        self._gradients = [Link(leaf, "grad", leaf.grad, is_attribute=True) for leaf in leaves]
        self._outside = self._tensors + [g.value for g in self._gradients if _is_ordinary(g.value)]
        self._versions = {id(t): t._version for t in self._outside if not t.is_inference()}
        optimizers = self._reach.of_kind(torch.optim.Optimizer)
        self._optimizers = [(optimizer, hyperparameters(optimizer)) for optimizer in optimizers]
        # Known code never uses these, and another thread's draws would be taken for its own.
        shared = [] if is_known else [random, np.random]
        self._streams = Streams(
            [torch.default_generator, *shared, *self._reach.of_kind(GENERATORS)]
        )
        self._recorder = Recorder(self._streams)
        self._buffers = self._recorder.buffers
        self.result: Any = None

    def unknown_code(self) -> str | None:
        owner = type(getattr(self._function, "__self__", self))
        if not owner.__module__.startswith("keelrl."):
            return f"{owner.__name__} is a class of your own"
        return unknown_code(self._reach)

    def guard_of_modules(self) -> Guard:
        return Guard(self._reach, self._unchanged_settings())

    def separate_inputs(self) -> None:
        """Inputs are told apart by storage, so one that shares its own gets another over it."""
        storages = Counter(map(_storage, self._inputs + self._outside))
        # Other devices are refused later, and DLPack may not know them.
        shared = [storages[_storage(t)] > 1 and t.device.type in _DEVICES for t in self._inputs]
        pairs = list(zip(self._inputs, shared, strict=True))
        if any(t.requires_grad and (is_shared or not t.is_leaf) for t, is_shared in pairs):
            raise RefusalError(
                "an argument that requires a gradient is the result of other operations, or shares "
                "its memory with another tensor. Detach it, or clone it first",
                self._line,
                may_pass=True,
            )
        if any(tensor.is_meta or tensor.is_conj() or tensor.is_neg() for tensor in self._inputs):
            raise RefusalError("an argument is a meta tensor, or a lazy one", self._line)
        if any(shared):
            # Without `to_dlpack`, torch refuses a tensor on any GPU but the current one.
            self._inputs = [from_dlpack(to_dlpack(t)) if is_shared else t for t, is_shared in pairs]
            self._arguments = rebuild(self._arguments, iter(self._inputs))

    def run(self) -> None:
        """Call the function. `result` is then its own, until `undo`."""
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
        if objects := [value for value in objects if not isinstance(value, type)]:
            kind = type(objects[0]).__name__
            raise RefusalError(
                f"it returns a {kind}. Return tensors, or dicts and tuples of them", self._line
            )
        changed = [link.holder for link in self._gradients if not link.holds()]
        gradients = [leaf.grad for leaf in changed if leaf.grad is not None]
        recorder.trace.outputs = [self._buffers.view(tensor) for tensor in results + gradients]
        self._require_no_other_effects()
        used = self._used()
        is_pure = not (self._buffers.written or changed or self._streams.were_drawn_from)
        differentiable = self._differentiable(results, used, is_pure)
        template = rebuild(self.result, itertools.repeat(Slot()))
        optimizers = self._stepped_optimizers()
        guard = self._guard(used)
        written = [
            t for t in used if id(t) in self._versions and t._version != self._versions[id(t)]
        ]
        self._require_nothing_kept(results, gradients, changed, is_pure and bool(differentiable))
        return Replay(
            function=self._function,
            program=self._program(),
            guard=guard,
            template=template,
            inputs=[(view.buffer in self._buffers.written) for view in recorder.trace.inputs],
            externals={b: b in self._buffers.written for b in self._buffers.externals.values()},
            used=used,
            written=written,
            gradients=[(leaf, leaf.grad is not None) for leaf in changed],
            differentiable=differentiable,
            is_pure=is_pure,
            optimizers=optimizers,
            custom_calls=[
                call
                for call in recorder.trace.calls
                if isinstance(call, Call) and call.operator.namespace != "aten"
            ],
        )

    def close(self) -> None:
        """The recorder's copies can be large, and would otherwise wait for a garbage collection."""
        self._buffers.forget_originals()

    def can_undo(self) -> bool:
        """After a refusal, the recorder no longer follows what changes."""
        return self._recorder.refusal is None

    def undo(self) -> None:
        self._recorder.undo()
        for link in self._gradients:
            if not link.holds():
                link.holder.grad = link.value
        self.result = None

    def _used(self) -> list[Tensor]:
        """The tensors from outside that the call used. Each must be one that a guard can watch."""
        used = {id(t): t for t in self._outside if _storage(t) in self._buffers.externals}
        reached = {self._buffers.externals[_storage(tensor)] for tensor in used.values()}
        for buffer, line in self._buffers.first_use.items():
            if buffer not in reached and buffer not in self._buffers.borrowed:
                raise RefusalError(
                    "it uses a tensor that is held out of sight, where replacing it would go "
                    "unnoticed. Pass it, or hold it in a variable, an attribute, a dict or a list",
                    line or self._line,
                    may_pass=True,
                )
        return list(used.values())

    def _differentiable(
        self, results: list[Tensor], used: list[Tensor], is_pure: bool
    ) -> list[int]:
        """The results that a caller may take gradients through."""
        recorder = self._recorder
        if recorder.accumulated and any(tensor.requires_grad for tensor in self._inputs):
            raise RefusalError(
                "backward() may fill an argument's .grad. Use torch.autograd.grad", self._line
            )
        live = [number for number, result in enumerate(results) if result.requires_grad]
        if recorder.ran_backward:
            live = [number for number in live if not is_spent(results[number])]
        if not live or (recorder.ran_backward and self._buffers.written):
            return live
        if not is_pure:
            raise RefusalError(
                "it changes a tensor or draws noise, and returns a tensor that requires a "
                "gradient. Detach that, or take the gradient inside the function",
                self._line,
            )
        known = {id(tensor) for tensor in used + self._inputs}
        if (
            hooks_of(used)
            or not all(tensor.is_leaf for tensor in used)
            or any(results[n].is_leaf and id(results[n]) not in known for n in live)
        ):
            raise RefusalError(
                "a gradient through it would meet a hook, a graph from outside, or a leaf that it "
                "makes. Take the gradient inside the function, or use torch.no_grad",
                self._line,
            )
        return live

    def _require_no_other_effects(self) -> None:
        inputs: list[Tensor] = []
        if flatten(self._arguments, inputs, []) != self._key or any(
            now is not before for now, before in zip(inputs, self._inputs, strict=True)
        ):
            raise RefusalError(
                "it changes a dict, list or record that it is given, or an argument's "
                "requires_grad. Change a copy, or a detached tensor",
                self._line,
            )
        if (
            Reach(self._roots).bindings(_STATEFUL) != self._reach.bindings(_STATEFUL)
            or layout(self._tensors) != self._layout
            or not all(link.holds() for link in self._settings if link.key == "training")
        ):
            raise RefusalError(
                "it keeps a tensor or module for later, or switches a module's mode. Return the "
                "tensor, or write into one that exists with copy_",
                self._line,
                may_pass=True,
            )
        if self._streams.have_strayed():
            raise RefusalError(
                "it draws from NumPy or the random module, or seeds a generator, so a replay would "
                "repeat the same numbers. Draw with torch or keelrl.nn.noise_like, or pass them in",
                self._line,
            )
        if "manual_seed" in self._reach.names and self._streams.may_hide_seeding:
            raise RefusalError("it may seed a generator", self._line, may_pass=True)
        buffers, written = self._buffers.externals.values(), self._buffers.written
        if any(_share_memory(one, other) for one in written for other in buffers):
            raise RefusalError("it writes to memory that two tensors share", self._line)

    def _stepped_optimizers(self) -> list[Any]:
        if (line := self._recorder.optimizer_line) is None:
            return []
        groups = [group for _, before in self._optimizers for group in before]
        if not groups or any("initial_lr" in group for group in groups):  # a scheduler's mark
            raise RefusalError(OPTIMIZER_ADVICE, line)
        return [(optimizer, before, line) for optimizer, before in self._optimizers]

    def _guard(self, used: list[Tensor]) -> Guard:
        recorder = self._recorder
        others = [call.rng for call in recorder.trace.calls if isinstance(call, Draw)]
        others += self._reach.of_kind((torch.Generator, torch.optim.Optimizer))
        others += self._reach.of_kind(np.ndarray) if self._buffers.borrowed else []
        guard = Guard(self._reach, self._unchanged_settings(), used, others)
        known = set(map(id, used))
        read = [link for link in self._gradients if id(link.value) in known]
        if recorder.touched_grad or read:
            guard.watch_gradients(self._gradients, read)
        return guard

    def _unchanged_settings(self) -> list[Link]:
        return [link for link in self._settings if link.holds()]

    def _require_nothing_kept(
        self, results: list[Tensor], gradients: list[Tensor], changed: list[Tensor], has_graph: bool
    ) -> None:
        """A replay makes no Python objects, so all that the call made must be gone or returned."""
        if has_graph:  # which is alive for good reason
            return
        self.result = rebuild(self.result, (tensor.detach().clone() for tensor in results))
        for leaf in changed:
            leaf.grad = None if leaf.grad is None else leaf.grad.detach().clone()
        results.clear()
        gradients.clear()
        if self._buffers.surviving_line() is not None:
            gc.collect()
            if (line := self._buffers.surviving_line()) is not None:
                raise RefusalError(
                    "this tensor is kept for later. Return it, or write into one that exists "
                    "with copy_",
                    line,
                    may_pass=True,
                )

    def _program(self) -> Program | GraphProgram:
        recorder = self._recorder
        cpu, devices = torch.device("cpu"), self._buffers.devices
        device, *others = devices - {cpu} or [cpu]
        names = " and ".join(sorted(map(str, devices)))
        if others or device.type not in _DEVICES:
            raise RefusalError(
                f"it uses tensors on {names}, and not on the CPU alone or one GPU", self._line
            )
        if device != cpu and not can_do_without_host(
            recorder.trace, self._buffers.externals.values()
        ):
            raise RefusalError(
                f"it uses tensors on {names}. Keep them on the GPU, and use an argument from the "
                "CPU only to copy it there",
                self._line,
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
        and not torch._C._functorch.is_functorch_wrapped_tensor(tensor)
    )


def _storage(tensor: Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


def _share_memory(one: Buffer, other: Buffer) -> bool:
    start = max(one.address, other.address)
    return one is not other and start < min(one.address + one.nbytes, other.address + other.nbytes)
