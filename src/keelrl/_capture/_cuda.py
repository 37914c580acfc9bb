"""A recording made ready for a GPU, as a CUDA graph of the same operators."""

import threading
from collections.abc import Callable

import numpy as np
import torch

from keelrl._capture._trace import Buffer, Call, Draw, Trace, View, copy_into, find

_capturing = threading.Lock()  # torch allows one capture at a time in a process


class GraphProgram:
    """Building one runs the operators on `inputs`, so the caller must undo their effects."""

    block = None

    def __init__(self, trace: Trace, inputs: list[torch.Tensor], device: torch.device) -> None:
        self._trace = trace
        self.left_to_torch: list[str] = []
        draws = [call for call in trace.calls if isinstance(call, Draw)]
        self._fixed: dict[Buffer, torch.UntypedStorage] = {}
        for view in trace.inputs + [draw.out for draw in draws]:
            memory = torch.zeros(view.buffer.nbytes, dtype=torch.uint8, device=device)
            self._fixed[view.buffer] = memory.untyped_storage()
        self.inputs = [view.tensor(self._fixed[view.buffer]) for view in trace.inputs]
        self._draws = [(draw, draw.out.tensor(self._fixed[draw.out.buffer])) for draw in draws]
        for place, tensor in zip(self.inputs, inputs, strict=True):
            copy_into(place, tensor.detach())
        self.outputs: list[torch.Tensor] = []
        given = [(call.args, call.kwargs) for call in trace.calls if isinstance(call, Call)]
        self._replay = as_graph(self._run_operators, device, list(find(torch.Generator, given)))

    def run(self, times: int) -> None:
        for _ in range(times):
            for draw, place in self._draws:
                noise = getattr(draw.rng, draw.method)(size=place.shape)
                place.copy_(torch.from_numpy(np.asarray(noise, np.float32)))
            self._replay()

    def _run_operators(self) -> None:
        """A result's memory is given up after its last use, for the graph to use again."""
        calls = [call for call in self._trace.calls if isinstance(call, Call)]
        last_use = {
            v.buffer: at for at, call in enumerate(calls) for v in call.reads() + call.writes()
        }
        last_use |= {view.buffer: len(calls) for view in self._trace.outputs}
        storages = dict(self._fixed)

        def tensor_of(view: View) -> torch.Tensor:
            storage = view.buffer.storage
            return view.tensor(storages[view.buffer] if storage is None else storage)

        for at, call in enumerate(calls):
            results = call.bound(tensor_of).run()
            for number, view in call.made.items():
                if View.of(results[number], view.buffer) != view:
                    raise RuntimeError(f"{call.operator} laid out its result in another way.")
                storages[view.buffer] = results[number].untyped_storage()
            for view in call.reads() + call.writes():
                if last_use[view.buffer] == at:
                    storages.pop(view.buffer, None)
        self.outputs = [tensor_of(view) for view in self._trace.outputs]


def as_graph(
    work: Callable[[], None], device: torch.device, generators: list[torch.Generator]
) -> Callable[[], None]:
    """`generators` are those that `work` names. A graph moves only the default one unasked."""
    with _capturing, torch.cuda.device(device):
        stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()  # type: ignore[no-untyped-call]
        for generator in generators:
            graph.register_generator_state(generator)
        caller = torch.cuda.current_stream()
        stream.wait_stream(caller)
        try:
            # Around the capture too, which does not leave its stream if it fails.
            with torch.cuda.stream(stream):
                work()  # libraries set themselves up at their first call on a stream
                with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
                    work()
        finally:
            caller.wait_stream(stream)
    return graph.replay
