"""The MLP that every default network ends in."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from keelrl._support import unknown_name
from keelrl.nn._precision import without_autocast
from keelrl.nn._renorm import BatchRenorm

# ELU is in place, so that its gradient comes from its result and needs no second exponential.
_FUNCTIONS: dict[str, Any] = {"tanh": torch.tanh, "relu": torch.relu, "elu": nn.functional.elu_}
ACTIVATIONS = tuple(_FUNCTIONS)
NORMS = ("layer", "batch_renorm")


def orthogonal(layer: nn.Linear | nn.Conv2d, gain: float = math.sqrt(2)) -> Any:
    nn.init.orthogonal_(layer.weight, gain)
    assert layer.bias is not None
    nn.init.zeros_(layer.bias)
    return layer


class MLP(nn.ModuleList):
    """Linear layers with an activation between them, from `[batch, inputs]` to `[batch, outputs]`.

    Weights start orthogonal, and biases at zero. A module without weights that is put in the list,
    such as a dropout, gets no activation.

    Args:
        inputs: The number of input features.
        hidden: The widths of the hidden layers. With none, the network is linear.
        outputs: The number of outputs.
        activation: "tanh", "relu" or "elu".
        gain: The size of the last layer's initial weights.
        norm: "layer" puts a `torch.nn.LayerNorm` before each activation. "batch_renorm" puts a
            `BatchRenorm` before each linear layer, the first and the last included.
    """

    def __init__(
        self,
        inputs: int,
        hidden: Sequence[int],
        outputs: int,
        *,
        activation: str = "relu",
        gain: float = 1.0,
        norm: str | None = None,
    ) -> None:
        if activation not in ACTIVATIONS:
            raise ValueError(unknown_name("activation", str(activation), ACTIVATIONS))
        if norm is not None and norm not in NORMS:
            raise ValueError(unknown_name("norm", str(norm), NORMS))
        widths = [inputs, *hidden]
        layers = [orthogonal(nn.Linear(*pair)) for pair in zip(widths, hidden, strict=False)]
        layers.append(orthogonal(nn.Linear(widths[-1], outputs), gain))
        if norm == "layer":
            layers[:-1] = [nn.Sequential(x, nn.LayerNorm(x.out_features)) for x in layers[:-1]]
        elif norm == "batch_renorm":
            layers = [nn.Sequential(BatchRenorm(x.in_features), x) for x in layers]
        super().__init__(layers)
        self.activation = activation

    def forward(self, values: Tensor) -> Tensor:
        return self._outputs_and_features(values)[0]

    def _outputs_and_features(self, values: Tensor) -> tuple[Tensor, Tensor]:
        *hidden, last = filter(_has_weights, self)
        for layer in self:
            if layer is last:
                features = values
            if layer is last and torch._C._is_any_autocast_enabled():
                # bfloat16's three digits are too few for an action or a value.
                with without_autocast(values.device):
                    values = layer(values.float())
            else:
                values = layer(values)
            if layer in hidden:
                values = _FUNCTIONS[self.activation](values)
        return values, features

    def __repr__(self) -> str:
        return super().__repr__().replace("(", f"(\n  activation={self.activation}", 1)


def _has_weights(layer: nn.Module) -> bool:
    return isinstance(layer, nn.Linear) or any(True for _ in layer.parameters())
