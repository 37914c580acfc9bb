"""A recording made ready for a GPU."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from keelrl._capture._cuda._graph import as_graph
from keelrl._capture._cuda._host import needs_upload
from keelrl._capture._cuda._rewrites import without_waiting
from keelrl._capture._cuda._schedule import needed_calls
from keelrl._capture._refusal import RefusalError
from keelrl._capture._trace import Buffer, Call, Draw, Trace, View, copy_into, find

_ALIGNMENT = 256


class GraphProgram:
    """Building one runs the operators on `inputs`, so the caller must undo their effects.

    All that comes from the CPU, noise and inputs, lies in one block and goes over in one copy.
    """

    block = None

    def __init__(self, trace: Trace, inputs: list[Tensor], device: torch.device) -> None:
        self._trace, self._calls, self._device = trace, needed_calls(trace), device
        self.left_to_torch: list[str] = []
        draws = [call for call in trace.calls if isinstance(call, Draw)]
        sent = [view for view in trace.inputs if view.buffer.device != device]
        sent += [draw.out for draw in draws]
        self._starts, size = _packed([view.buffer for view in sent])
        self._outbox = torch.zeros(size, dtype=torch.uint8, device="cpu")
        self._inbox = torch.zeros(size, dtype=torch.uint8, device=device)
        self._fixed = dict.fromkeys(self._starts, self._inbox.untyped_storage())
        for buffer in {view.buffer for view in trace.inputs} - self._starts.keys():
            memory = torch.zeros(buffer.nbytes, dtype=torch.uint8, device=device)
            self._fixed[buffer] = memory.untyped_storage()

        self.inputs = [self._place(view) for view in trace.inputs]
        self._draws = [
            (
                partial(getattr(draw.rng, draw.method), size=draw.out.shape),
                self._place(draw.out).numpy(),
            )
            for draw in draws
        ]
        for place, tensor in zip(self.inputs, inputs, strict=True):
            copy_into(place, tensor.detach())
        self._inbox.copy_(self._outbox)
        self._constants: dict[tuple[Call, View], Tensor] = {}
        self.outputs: list[Tensor] = []
        self._graph = self._capture()

    def run(self, times: int) -> None:
        for repeat in range(times):
            for draw, place in self._draws:
                place[...] = draw()
            if self._draws or (self._starts and not repeat):
                # From memory that is not pinned, CUDA takes the bytes before it returns.
                self._inbox.copy_(self._outbox, non_blocking=True)
            self._graph.replay()

    def close(self) -> None:
        """NCCL cannot shut down while a graph uses it, and a traceback may keep this one alive."""
        self._graph.reset()

    def _place(self, view: View) -> Tensor:
        """Where the values of an input or a draw are put before a run."""
        if view.buffer in self._starts:
            return view.tensor(self._outbox.untyped_storage(), self._starts[view.buffer])
        return view.tensor(self._fixed[view.buffer])

    def _capture(self) -> Any:
        given = [(call.args, call.kwargs) for call in self._calls]
        self._running: Call | None = None
        try:
            return as_graph(self._run_calls, self._device, list(find(torch.Generator, given)))
        except RuntimeError as error:
            if self._running is None or "captur" not in str(error):
                raise
            name = self._running.operator.overloadpacket.__name__
            raise RefusalError(f"torch's {name} waits for the GPU, which a graph cannot") from None

    def _run_calls(self) -> None:
        calls, storages = self._calls, dict(self._fixed)
        last_use = {v.buffer: at for at, c in enumerate(calls) for v in c.reads() + c.writes()}
        last_use |= {view.buffer: len(calls) for view in self._trace.outputs}
        for at, call in enumerate(calls):
            self._running = call
            self._run_call(call, storages)
            for view in call.reads() + call.writes():
                if last_use[view.buffer] == at:
                    storages.pop(view.buffer, None)  # for the graph to use again
        self._running = None
        self.outputs = [self._tensor(view, storages) for view in self._trace.outputs]

    def _run_call(self, call: Call, storages: dict[Buffer, torch.UntypedStorage]) -> None:
        def tensor_of(view: View) -> Tensor:
            tensor = self._tensor(view, storages)
            if tensor.device == self._device or not needs_upload(call, view):
                return tensor
            if (call, view) not in self._constants:  # in the run before the capture
                self._constants[call, view] = tensor.to(self._device)
            return self._constants[call, view]

        bound = replace(call.bound(tensor_of), operator=without_waiting(call.operator))
        results = bound.run()
        for number, view in call.made.items():
            if View.of(results[number], view.buffer) != view:
                raise RuntimeError(f"{call.operator} laid out its result in another way.")
            storages[view.buffer] = results[number].untyped_storage()

    def _tensor(self, view: View, storages: dict[Buffer, torch.UntypedStorage]) -> Tensor:
        buffer = view.buffer
        storage = storages[buffer] if buffer.storage is None else buffer.storage
        return view.tensor(storage, self._starts.get(buffer, 0))


def _packed(buffers: list[Buffer]) -> tuple[dict[Buffer, int], int]:
    """Where each starts in one block, and the block's size."""
    starts, size = {}, 0
    for buffer in buffers:
        starts[buffer] = size
        size += buffer.nbytes + -buffer.nbytes % _ALIGNMENT
    return starts, size
