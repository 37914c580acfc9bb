"""Recurrent cells. Unlike torch's, they can project a whole sequence's inputs in one product."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor, nn

from keelrl.nn._mlp import orthogonal


class Cell(nn.Module, ABC):
    """A state is `parts` tensors of `[batch, size]`, of which the first is the output."""

    gates: int
    parts: int

    def __init__(self, inputs: int, size: int) -> None:
        super().__init__()
        self.size = size
        self.from_input = orthogonal(nn.Linear(inputs, self.gates * size), 1.0)
        self.from_state = orthogonal(nn.Linear(size, self.gates * size), 1.0)

    @abstractmethod
    def forward(self, projected: Tensor, *state: Tensor) -> tuple[Tensor, ...]:
        """The next state. `projected` is `from_input` of one step's features."""


class GRU(Cell):
    """The gated recurrent unit of Cho et al. (2014), with the equations of `torch.nn.GRUCell`."""

    gates, parts = 3, 1

    def forward(self, projected: Tensor, *state: Tensor) -> tuple[Tensor, ...]:
        (hidden,) = state
        input_reset, input_keep, input_new = projected.chunk(3, -1)
        state_reset, state_keep, state_new = self.from_state(hidden).chunk(3, -1)
        reset, keep = (input_reset + state_reset).sigmoid(), (input_keep + state_keep).sigmoid()
        new = (input_new + reset * state_new).tanh()
        return (new + keep * (hidden - new),)


class LSTM(Cell):
    """Long short-term memory, with the equations of `torch.nn.LSTMCell`."""

    gates, parts = 4, 2

    def forward(self, projected: Tensor, *state: Tensor) -> tuple[Tensor, ...]:
        hidden, memory = state
        write, keep, new, read = (projected + self.from_state(hidden)).chunk(4, -1)
        memory = keep.sigmoid() * memory + write.sigmoid() * new.tanh()
        return read.sigmoid() * torch.tanh(memory), memory


CELLS: dict[str, type[Cell]] = {"gru": GRU, "lstm": LSTM}
