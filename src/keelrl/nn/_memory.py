"""An encoder with a memory. It reads a `Context`, and answers for each of its rows."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from keelrl.nn._cells import CELLS, Cell
from keelrl.nn._encoders import encoded
from keelrl.records import Context
from keelrl.tree import Tree

Pair: TypeAlias = tuple[Tensor, Tensor]
State: TypeAlias = Sequence[Tensor]


class Recurrent(nn.Module):
    """Puts a cell's output beside the features of `encoder`, which so stay in plain view.

    Args:
        specs: Those of the observation's leaves.
        inputs: The number of features that each cell reads. One cell serves both the actor and the
            critic. With two, each has its own.

    Attributes:
        state_size: The numbers in the state of all cells, which lie side by side.
    """

    def __init__(
        self, encoder: nn.Module, specs: Tree, inputs: Sequence[int], kind: str, size: int
    ) -> None:
        super().__init__()
        self.encoder, self._specs = encoder, specs
        self.cells = nn.ModuleList(CELLS[kind](width, size) for width in inputs)
        self.state_size = len(inputs) * CELLS[kind].parts * size

    def forward(self, context: Context) -> Pair:
        if not isinstance(context, Context) or not context.keys() & {"state", "window"}:
            raise TypeError(
                "A recurrent network needs the steps before an observation. To act, use "
                "policy.step. In a loss, pass on batch.obs or batch.next_obs whole. In a loop of "
                "your own, get batches from algorithm.draw_batch(buffer)."
            )
        if "window" in context:
            return self._replayed(context)
        if "step_id" in context and context.step_id.ndim == 2:
            return self._unrolled(context)
        return self.step(context.obs, context.state)[0]

    def step(self, obs: Tree, state: Tensor) -> tuple[Pair, Tensor]:
        """The features of one step, and the state after it."""
        features = encoded(self.encoder, obs, self._specs)
        after = [
            cell(cell.from_input(inputs), *before)
            for (cell, inputs), before in zip(self._fed(features), self._split(state), strict=True)
        ]
        outputs = [parts[0] for parts in after]
        return _beside(features, outputs), torch.cat([x for parts in after for x in parts], -1)

    def _unrolled(self, context: Context) -> Pair:
        """Where a row does not follow the one before it, the state is the one that it stored."""
        ids = context.step_id
        follows = ids == torch.cat([ids[:1], ids[:-1] + 1])
        features = encoded(self.encoder, context.obs, self._specs)
        stored = self._split(context.state.reshape(*ids.shape, -1))
        outputs = []
        for (cell, inputs), restarts in zip(self._fed(features), stored, strict=True):
            state = [part[0] for part in restarts]
            output, _ = _unroll(cell, inputs.reshape(*ids.shape, -1), state, follows, restarts)
            outputs.append(output.reshape(*inputs.shape[:-1], -1))
        return _beside(features, outputs)

    def _replayed(self, context: Context) -> Pair:
        positions = context.positions
        zeros = positions.new_zeros((len(positions), self.state_size), dtype=torch.float32)
        states = self._split(zeros)
        if "burn_in" in context:
            with torch.no_grad():
                _, states = self._through(context.burn_in, states)
        features, _ = self._through(context.window, states)
        first, second = (
            each.gather(1, positions[..., None].expand(-1, -1, each.shape[-1])).flatten(0, 1)
            for each in features
        )
        return first, second

    def _through(self, window: dict[str, Tree], states: list[State]) -> tuple[Pair, list[State]]:
        """The features of `[sequences, time]` steps, and the states after the last."""
        features = encoded(self.encoder, window["obs"], self._specs)
        follows = window["starts"].logical_not().transpose(0, 1)
        runs = [
            _unroll(cell, inputs.transpose(0, 1), state, follows, None)
            for (cell, inputs), state in zip(self._fed(features), states, strict=True)
        ]
        outputs = [output.transpose(0, 1) for output, _ in runs]
        return _beside(features, outputs), [state for _, state in runs]

    def _fed(self, features: Pair) -> list[tuple[Cell, Tensor]]:
        return list(zip(self.cells, features, strict=False))  # type: ignore[arg-type]

    def _split(self, state: Tensor) -> list[State]:
        cell: Cell = self.cells[0]  # type: ignore[assignment]
        return [each.chunk(cell.parts, -1) for each in state.chunk(len(self.cells), -1)]


def _unroll(
    cell: Cell, inputs: Tensor, state: State, follows: Tensor, restarts: State | None
) -> tuple[Tensor, State]:
    """Along `[time, batch]`. Unless a step `follows`, it meets its row of `restarts`, or zeros."""
    outputs = []
    for time, projected in enumerate(cell.from_input(inputs).unbind(0)):
        others: Any = [0.0] * len(state) if restarts is None else [x[time] for x in restarts]
        keeps = follows[time, :, None]
        met = (torch.where(keeps, part, other) for part, other in zip(state, others, strict=True))
        state = cell(projected, *met)
        outputs.append(state[0])
    return torch.stack(outputs), state


def _beside(features: Pair, outputs: list[Tensor]) -> Pair:
    for_actor = torch.cat([features[0], outputs[0]], -1)
    if len(outputs) == 1 and features[1] is features[0]:
        return for_actor, for_actor
    return for_actor, torch.cat([features[1], outputs[-1]], -1)


def features_by(encoder: nn.Module, obs: Tree, specs: Tree) -> Pair:
    """Of normalized observations or their context, by any encoder."""
    if isinstance(encoder, Recurrent):
        pair: Pair = encoder(obs)
        return pair
    return encoded(encoder, raw_obs(obs), specs)


def raw_obs(obs: Tree) -> Tree:
    return obs.obs if isinstance(obs, Context) else obs
