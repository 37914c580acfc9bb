"""A recording made ready for the CPU: blocks of machine code, with any calls of torch between."""

from collections.abc import Callable, Iterator
from functools import partial
from importlib import import_module
from itertools import groupby
from typing import Any, NoReturn

import torch

from keelrl._capture._blocks import Block, Instruction, Parallel
from keelrl._capture._fusion import optimize
from keelrl._capture._instructions import instructions, shares
from keelrl._capture._kernels import FailIf
from keelrl._capture._lowering import lower
from keelrl._capture._memory import Arena
from keelrl._capture._nodes import Check, Node, Tiles
from keelrl._capture._tiling import rows_to_tile, tiled
from keelrl._capture._trace import Call, Draw, Trace, View, copy_into
from keelrl._random import compiled as compiled_draws
from keelrl.kernels import BoundCall

import_module("keelrl._capture._rules")


class Program:
    """
    Attributes:
        inputs, outputs: The tensors that each run reads and leaves its results in.
        block: All of the program, or None if torch has a part in it.
        left_to_torch: The names of the operators that make up that part.
    """

    def __init__(self, trace: Trace, threads: int) -> None:
        kept = dict.fromkeys(view.buffer for view in trace.inputs + trace.outputs)
        rows = rows_to_tile(trace)
        nodes = optimize(lower(trace, threads, rows), kept)
        if rows:
            nodes = tiled(nodes, rows, trace, threads)
        self._tile_arenas: list[Arena] = []
        self._arena, self._threads = Arena(nodes, kept), threads
        self.inputs = [self._arena.tensor(view) for view in trace.inputs]
        self.outputs = [self._arena.tensor(view) for view in trace.outputs]
        self.left_to_torch = [str(node.operator) for node in nodes if isinstance(node, Call)]

        self._stretches: list[Callable[[], None]] = []
        buffers = {view.buffer for node in nodes for view in node.reads() + node.writes()}
        keep = self._arena, self._tile_arenas, buffers
        block = None if nodes else Block([])
        for is_torchs, stretch in groupby(nodes, lambda node: isinstance(node, Call)):
            if is_torchs:
                self._stretches += [self._through_torch(node) for node in stretch]
            else:
                block = Block((part for node in stretch for part in self._parts(node)), keep)
                self._stretches.append(block.run)
        self.block = None if self.left_to_torch else block

    def run(self, times: int) -> None:
        if self.block is not None and times > 1:
            self.block.repeat(times)
            return
        for stretch in self._stretches * times:
            stretch()

    def close(self) -> None:
        """It holds nothing but memory."""

    def _parts(self, node: Node) -> Iterator[Instruction | Parallel | BoundCall]:
        address = self._arena.address
        assert not isinstance(node, Call)
        if isinstance(node, Draw):
            out = self._arena.tensor(node.out).view(-1).numpy()
            yield compiled_draws.bind_draw(node.rng, node.method, out)  # type: ignore[arg-type]
        elif isinstance(node, Check):
            fail = partial(_raise_as_torch, node, self._arena)
            yield Instruction(FailIf(), [address(node.flag), id(fail)], fail)
        elif isinstance(node, Tiles):
            by_thread = [list(self._tiles_of(node, thread)) for thread in range(node.threads)]
            yield from by_thread[0] if node.threads == 1 else [Parallel(by_thread)]
        elif self._threads > 1 and len(parts := shares(node, self._threads)) > 1:
            yield Parallel([instructions(part, address) for part in parts])
        else:
            yield from instructions(node, address)

    def _tiles_of(self, tiles: Tiles, thread: int) -> Iterator[Instruction]:
        self._tile_arenas.append(arena := Arena(tiles.body, (), only=tiles.private))

        def address(tile: int, view: View) -> int:
            if view.buffer in tiles.private:
                return arena.address(view)
            shift = tile * tiles.shifts.get(view.buffer, 0)
            return (
                self._arena.address(view) + shift + thread * tiles.thread_shifts.get(view.buffer, 0)
            )

        # Only addresses differ between tiles, and by the same amount each time.
        first, second = (
            [each for node in tiles.body for each in instructions(node, partial(address, tile))]
            for tile in (0, 1)
        )
        start, end = (tiles.count * n // tiles.threads for n in (thread, thread + 1))
        for tile in range(start, end):
            for one, next_one in zip(first, second, strict=True):
                pairs = zip(one.words, next_one.words, strict=True)
                yield Instruction(
                    one.kernel, [word + tile * (later - word) for word, later in pairs]
                )

    def _through_torch(self, node: Any) -> Callable[[], None]:
        places = {number: self._arena.tensor(view) for number, view in node.made.items()}
        return partial(_run_through_torch, node.bound(self._arena.tensor), places)


def _run_through_torch(call: Call, places: dict[int, torch.Tensor]) -> None:
    results = call.run()
    for number, place in places.items():
        if results[number].shape != place.shape:
            raise RuntimeError(
                f"{call.operator} gave shape {tuple(results[number].shape)}, but "
                f"{tuple(place.shape)} when it was recorded. Call it outside keelrl.capture."
            )
        copy_into(place, results[number])


def _raise_as_torch(check: Check, arena: Arena) -> NoReturn:
    def stand_in(view: View) -> torch.Tensor:
        if view in check.indices:
            return arena.tensor(view)
        return torch.zeros(view.shape, dtype=view.dtype, device="cpu")

    check.call.bound(stand_in).run()
    raise IndexError(f"An index of {check.call.operator} is out of range.")
