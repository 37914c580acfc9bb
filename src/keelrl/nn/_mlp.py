"""The multilayer perceptron that every default network ends in."""

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

ACTIVATIONS = ("tanh", "relu")


def orthogonal(layer: nn.Linear | nn.Conv2d, gain: float = math.sqrt(2)) -> Any:
    nn.init.orthogonal_(layer.weight, gain)
    assert layer.bias is not None
    nn.init.zeros_(layer.bias)
    return layer


class MLP(nn.ModuleList):
    """Linear layers with an activation between them. The last one's weights are of size `gain`.

    A module without weights that is put in the list, such as a dropout, gets no activation.
    """

    def __init__(
        self, inputs: int, hidden: Sequence[int], activation: str, outputs: int, gain: float
    ) -> None:
        widths = [inputs, *hidden]
        layers = [orthogonal(nn.Linear(*pair)) for pair in zip(widths, hidden, strict=False)]
        super().__init__([*layers, orthogonal(nn.Linear(widths[-1], outputs), gain)])
        self.activation = activation

    def forward(self, values: Tensor) -> Tensor:
        *hidden, _ = filter(_has_weights, self)
        for layer in self:
            values = layer(values)
            if layer in hidden:
                values = values.tanh() if self.activation == "tanh" else values.relu()
        return values


def _has_weights(layer: nn.Module) -> bool:
    return isinstance(layer, nn.Linear) or any(True for _ in layer.parameters())
