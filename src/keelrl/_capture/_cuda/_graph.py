"""Captures work as a CUDA graph, and leaves torch usable if that fails."""

import gc
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

import torch

_FINDS_GENERATORS = torch.__version__ >= "2.14"  # and prints a warning for each that it is told of
_capturing = threading.Lock()  # torch allows one capture at a time in a process
_failed_graphs: list[Any] = []  # torch's allocators go on pointing to these


def as_graph(
    work: Callable[[], None], device: torch.device, generators: list[torch.Generator]
) -> Any:
    """`work` runs once before it is captured.

    `generators` are those that it names. Older graphs move only the default one unasked.
    """
    with _capturing, torch.cuda.device(device):
        # The origin does no work, in case torch frees its cuBLAS workspace along with a graph.
        origin, stream = _streams(device)
        with _forked(origin):
            with _forked(stream):
                work()  # libraries set themselves up at their first call on a stream
            torch.cuda.empty_cache()  # which a capture that runs out of memory cannot do
            graph = torch.cuda.CUDAGraph()
            try:
                with _captured_in(graph, generators), _forked(stream):
                    work()
            except BaseException:
                _failed_graphs.append(graph)
                # Only a capture that succeeds lets the generators be drawn from again.
                with _captured_in(torch.cuda.CUDAGraph(), generators):
                    pass
                raise
    return graph


@cache
def _streams(device: torch.device) -> list[Any]:
    """All graphs share these, because cuBLAS keeps tens of megabytes for each."""
    return [torch.cuda.Stream(device) for _ in range(2)]  # type: ignore[no-untyped-call]


@contextmanager
def _forked(stream: Any) -> Iterator[None]:
    """Work on `stream`, after the current stream's work so far and before any more of it."""
    current = torch.cuda.current_stream()
    stream.wait_stream(current)
    try:
        with torch.cuda.stream(stream):
            yield
    finally:
        current.wait_stream(stream)


@contextmanager
def _captured_in(graph: Any, generators: list[torch.Generator]) -> Iterator[None]:
    for generator in () if _FINDS_GENERATORS else generators:
        graph.register_generator_state(generator)
    pool = torch.cuda.graph_pool_handle()
    with _without_garbage_collection(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The CUDA Graph is empty")
        graph.capture_begin(pool, capture_error_mode="thread_local")
        try:
            yield
        finally:
            try:
                graph.capture_end()
            except RuntimeError:
                _abandon(pool)
                raise


def _abandon(pool: Any) -> None:
    """Most releases of torch go on allocating for a capture that failed, and so free nothing."""
    end = getattr(torch._C, "_cuda_endAllocateToPool", None)
    end = end or torch._C._cuda_endAllocateCurrentStreamToPool  # type: ignore[attr-defined]
    with suppress(RuntimeError):
        end(torch.cuda.current_device(), pool)
        torch._C._cuda_releasePool(torch.cuda.current_device(), pool)


@contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """Destroying an old graph would spoil the capture of a new one."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
