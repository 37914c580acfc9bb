"""Adam and RMSprop over one flat vector of gradients, with clipping included.

They take the same steps as torch's. For small networks `torch.optim` costs more in Python than in
arithmetic, and its first use imports the whole compiler stack, so its fused kernel is called
directly where there is one.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable
from functools import cache
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from keelrl.errors import CheckpointError
from keelrl.nn._perceptron import gradient_sink
from keelrl.nn._torch import to_array
from keelrl.records import Array

_EPSILON = 1e-5


class Optimizer(ABC):
    _MOMENTS: ClassVar[tuple[str, ...]]

    def __init__(
        self, parameters: Iterable[Tensor], learning_rate: float, max_grad_norm: float
    ) -> None:
        self.learning_rate = learning_rate
        self.steps = 0
        self._max_grad_norm = max_grad_norm
        self._parameters = [parameter for parameter in parameters if parameter.requires_grad]
        size = sum(parameter.numel() for parameter in self._parameters)
        self._gradient = torch.zeros(size, dtype=torch.float32, device=self._parameters[0].device)
        self._gradient_parts = self._parts(self._gradient)
        self._stretches: dict[tuple[int, ...], Array | None] = {}
        self._moments = {name: torch.zeros_like(self._gradient) for name in self._MOMENTS}
        self._moment_parts = [self._parts(moment) for moment in self._moments.values()]

    def minimize(self, loss: Tensor) -> Tensor:
        """Take one step down `loss`. Returns the gradient's norm before clipping."""
        gradient = self._gradient.zero_()
        token = gradient_sink.set(self._stretch_of)
        try:
            others = torch.autograd.grad(loss, self._parameters, allow_unused=True)
        finally:
            gradient_sink.reset(token)
        with torch.no_grad():
            for part, other in zip(self._gradient_parts, others, strict=True):
                if other is not None:
                    part.add_(other)
            norm = gradient.dot(gradient).sqrt_()
            # Only on the CPU is it free to look at the norm first.
            if (limit := self._max_grad_norm) and not (norm.is_cpu and float(norm) <= limit):
                gradient.div_((norm / limit).clamp_(min=1))
            self.steps += 1
            self._step(gradient)
        return norm

    def __getstate__(self) -> dict[str, Any]:
        """A copy must find its own stretches: these are views of this gradient."""
        return {**vars(self), "_stretches": {}}

    def state_dict(self) -> dict[str, Any]:
        moments = {name: to_array(moment) for name, moment in self._moments.items()}
        return {"steps": self.steps, "moments": moments}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        saved = {name: moment.shape for name, moment in state["moments"].items()}
        if saved != {name: tuple(moment.shape) for name, moment in self._moments.items()}:
            raise CheckpointError(
                "The saved optimizer is of another kind, or trained other parameters. "
                "Use the network and settings that the run was trained with."
            )
        self.steps = state["steps"]
        for name, moment in self._moments.items():
            moment.copy_(torch.tensor(state["moments"][name]))

    @abstractmethod
    def _step(self, gradient: Tensor) -> None:
        """Move the parameters. `gradient` may be overwritten."""

    def _stretch_of(self, addresses: list[int]) -> Array | None:
        """The gradient of the parameters at `addresses`, if they are consecutive ones of ours."""
        if (key := tuple(addresses)) not in self._stretches:
            ours = [parameter.data_ptr() for parameter in self._parameters]
            ends = np.cumsum([0, *(parameter.numel() for parameter in self._parameters)])
            first = ours.index(key[0]) if key[0] in ours else len(ours)
            found = ours[first : first + len(key)] == addresses
            stretch = (
                self._gradient.numpy()[ends[first] : ends[first + len(key)]] if found else None
            )
            self._stretches[key] = stretch
        return self._stretches[key]

    def _descend(self, scale: float) -> None:
        """Step along the direction that has been written over the gradient."""
        torch._foreach_add_(
            self._parameters, self._gradient_parts, alpha=-self.learning_rate * scale
        )

    def _parts(self, flat: Tensor) -> list[Tensor]:
        parts = torch.split(flat, [parameter.numel() for parameter in self._parameters])
        return [part.view_as(p) for part, p in zip(parts, self._parameters, strict=True)]


class Adam(Optimizer):
    """Kingma and Ba (2015), arXiv:1412.6980, with betas of 0.9 and 0.999."""

    _MOMENTS = ("mean", "square")

    def __init__(
        self, parameters: Iterable[Tensor], learning_rate: float, max_grad_norm: float
    ) -> None:
        super().__init__(parameters, learning_rate, max_grad_norm)
        self._count = self._gradient.new_zeros(())
        self._is_fused = _can_fuse(self._gradient.device) and all(
            p.is_contiguous() and p.dtype == torch.float32 for p in self._parameters
        )

    def _step(self, gradient: Tensor) -> None:
        if self._is_fused:
            means, squares = self._moment_parts
            count = self._count.fill_(self.steps)
            _fused(
                self._parameters, self._gradient_parts, means, squares, count, self.learning_rate
            )
            return
        mean = self._moments["mean"].mul_(0.9).add_(gradient, alpha=0.1)  # an old MPS has no lerp
        square = self._moments["square"].mul_(0.999).addcmul_(gradient, gradient, value=0.001)
        correction = math.sqrt(1 - 0.999**self.steps)
        torch.div(mean, torch.sqrt(square, out=gradient).add_(_EPSILON * correction), out=gradient)
        self._descend(correction / (1 - 0.9**self.steps))


class RMSprop(Optimizer):
    """Tieleman and Hinton (2012), with a decay of 0.99."""

    _MOMENTS = ("square",)

    def _step(self, gradient: Tensor) -> None:
        square = self._moments["square"].mul_(0.99).addcmul_(gradient, gradient, value=0.01)
        gradient.div_(square.sqrt().add_(_EPSILON))
        self._descend(1.0)


OPTIMIZERS: dict[str, type[Optimizer]] = {"adam": Adam, "rmsprop": RMSprop}


def _fused(
    parameters: list[Tensor],
    gradients: list[Tensor],
    means: list[Tensor],
    squares: list[Tensor],
    count: Tensor,
    learning_rate: float,
) -> None:
    torch._fused_adam_(
        parameters,
        gradients,
        means,
        squares,
        [],
        [count] * len(parameters),
        lr=learning_rate,
        beta1=0.9,
        beta2=0.999,
        weight_decay=0.0,
        eps=_EPSILON,
        amsgrad=False,
        maximize=False,
    )


@cache
def _can_fuse(device: torch.device) -> bool:
    """The kernel is not public, so trust it only once it has taken a step of the right size."""
    weight, mean, square = (torch.zeros(1, device=device) for _ in range(3))
    one = torch.ones((), device=device)
    try:
        _fused([weight], [one.reshape(1).clone()], [mean], [square], one, 0.5)
    except (AttributeError, RuntimeError, TypeError):
        return False
    return abs(float(weight) + 0.5) < 1e-3
