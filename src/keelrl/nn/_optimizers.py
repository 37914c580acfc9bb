"""Adam and RMSprop over one flat vector of gradients, with clipping included.

They take the same steps as torch's. The learning rate and the count of steps are tensors, and no
value is read into Python, so a step can be captured and never waits for a GPU.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from numbers import Real
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn.functional import hardshrink

from keelrl.errors import CheckpointError
from keelrl.nn._dial import Dial
from keelrl.nn._learners import active_learners
from keelrl.nn._precision import without_autocast

_EPSILON = 1e-5
# An idle weight's moments decay into subnormal numbers, which are a hundred times slower.
_NEGLIGIBLE = 1e-30
_held: ContextVar[frozenset[int]] = ContextVar("held", default=frozenset())


@contextmanager
def holding(ids: frozenset[int]) -> Iterator[None]:
    """Within this, a step brings the moments of these parameters up to date, but leaves them."""
    token = _held.set(ids)
    try:
        yield
    finally:
        _held.reset(token)


class Optimizer(ABC):
    _MOMENTS: ClassVar[tuple[str, ...]]
    _rate_factor: Tensor | None = None  # by which a captured step itself changes the rate
    _shares: Tensor | None = None  # of the rate, for each entry of each parameter

    def __init__(
        self, parameters: Iterable[Tensor], learning_rate: float = 1e-3, max_grad_norm: float = 0.0
    ) -> None:
        self._parameters = _trainable(parameters)
        self._sizes = [parameter.numel() for parameter in self._parameters]
        self._max_grad_norm = _not_negative("max_grad_norm", max_grad_norm or 0)
        device = self._parameters[0].device
        is_double = any(parameter.dtype == torch.float64 for parameter in self._parameters)
        self._dtype = torch.float64 if is_double else torch.float32
        self._rate = Dial(_not_negative("learning_rate", learning_rate), self._dtype).to(device)
        self._steps = torch.zeros((), dtype=torch.int64, device=device)
        self._moments = {
            name: torch.zeros(sum(self._sizes), dtype=self._dtype, device=device)
            for name in self._MOMENTS
        }

    @property
    def learning_rate(self) -> float:
        """A new value takes effect at the next step, also of a captured function."""
        return self._rate.get()

    @learning_rate.setter
    def learning_rate(self, value: float) -> None:
        self._rate.set(_not_negative("learning_rate", value))

    @property
    def steps(self) -> int:
        return int(self._steps)

    def minimize(self, loss: Tensor) -> Tensor:
        """Take one step down `loss`. Returns the gradient's norm before clipping.

        This is `zero_grad`, `backward`, clipping and `step` in one call, except that no
        parameter's `.grad` is read or written.

        Raises:
            ValueError: `loss` is not a tensor of one number, or has no gradient.
        """
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            given = f"shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else repr(loss)
            raise ValueError(
                f"The loss must be one number in a tensor, not {given}. Take its mean."
            )
        learning = [parameter for parameter in self._parameters if parameter.requires_grad]
        if not loss.requires_grad:
            raise ValueError(
                "The loss has no gradient. Compute it from the network's outputs, outside "
                "torch.no_grad() and without detach()."
            )
        with without_autocast(loss.device):
            return self._descend(torch.autograd.grad(loss, learning, allow_unused=True))

    def _descend(self, gradients: Sequence[Tensor | None]) -> Tensor:
        if all(part is None for part in gradients):
            raise ValueError(
                "The loss depends on none of this optimizer's parameters, so nothing would learn. "
                "Make the optimizer from those of the network that the loss uses."
            )
        found = iter(gradients)
        with torch.no_grad():
            parts = [next(found) if p.requires_grad else None for p in self._parameters]
            gradient = torch.cat(
                [
                    parameter.new_zeros(parameter.numel()) if part is None else part.reshape(-1)
                    for parameter, part in zip(self._parameters, parts, strict=True)
                ]
            ).to(self._dtype)
            if gradient.device != self._steps.device:
                self._move_to(gradient.device)
            gradient = active_learners.get().mean(gradient)
            norm = gradient.dot(gradient).sqrt_()
            self._steps += 1
            if self._max_grad_norm:
                gradient *= (self._max_grad_norm / norm).clamp_(max=1)
            change = self._change(gradient)
            if self._rate_factor is not None:
                change = change * self._rate_factor
            if self._shares is not None:
                change = change * self._shares
            pairs = zip(self._parameters, torch.split(change, self._sizes), strict=True)
            held = _held.get()
            if moving := [(p, part) for p, part in pairs if p.requires_grad and id(p) not in held]:
                _subtract([p for p, _ in moving], [part.view_as(p) for p, part in moving])
        return norm

    def state_dict(self) -> dict[str, Any]:
        moments = {name: moment.clone() for name, moment in self._moments.items()}
        return {"steps": self.steps, "learning_rate": self.learning_rate, "moments": moments}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        saved = {name: tuple(moment.shape) for name, moment in state["moments"].items()}
        if saved != {name: tuple(moment.shape) for name, moment in self._moments.items()}:
            raise CheckpointError(
                "The saved optimizer is of another kind, or trained other parameters. "
                "Use the network and settings that the run was trained with."
            )
        self._steps.fill_(state["steps"])
        self.learning_rate = state.get("learning_rate", self.learning_rate)
        for name, moment in self._moments.items():
            values = state["moments"][name]
            moment.copy_(values if isinstance(values, Tensor) else torch.tensor(values))

    @abstractmethod
    def _change(self, gradient: Tensor) -> Tensor:
        """Bring the moments up to date, and return what to subtract from the parameters."""

    def _root_mean_square(self, gradient: Tensor, decay: float) -> Tensor:
        square = self._moments["square"].mul_(decay).addcmul_(gradient, gradient, value=1 - decay)
        return square.clamp_(min=_NEGLIGIBLE).sqrt()

    def _slow_down(self, ids: frozenset[int], share: float) -> None:
        """Give the parameters with these ids only this share of the learning rate."""
        shares = [share if id(parameter) in ids else 1.0 for parameter in self._parameters]
        flat = torch.tensor(shares, dtype=self._dtype).repeat_interleave(torch.tensor(self._sizes))
        self._shares = flat.to(self._steps.device) if min(shares) < 1 else None

    def _move_to(self, device: torch.device) -> None:
        self._shares = None if self._shares is None else self._shares.to(device)
        self._rate, self._steps = self._rate.to(device), self._steps.to(device)
        self._moments = {name: moment.to(device) for name, moment in self._moments.items()}


class Adam(Optimizer):
    """Kingma and Ba (2015), arXiv:1412.6980, with an epsilon of 1e-5.

    Args:
        parameters: The tensors to train, such as `network.parameters()`.
        learning_rate: The step size. The attribute can be set at any time.
        max_grad_norm: Scale the gradient of all the parameters down to this norm. 0 never does.
        betas: The decay of the gradient's running mean, and of its square's.
    """

    _MOMENTS = ("mean", "square")

    def __init__(
        self,
        parameters: Iterable[Tensor],
        learning_rate: float = 1e-3,
        max_grad_norm: float = 0.0,
        *,
        betas: tuple[float, float] = (0.9, 0.999),
    ) -> None:
        super().__init__(parameters, learning_rate, max_grad_norm)
        is_pair = isinstance(betas, (tuple, list)) and len(betas) == 2
        if not is_pair or any(_not_negative("Each of betas", beta) >= 1 for beta in betas):
            raise ValueError(f"betas must be two numbers below 1, but it is {betas!r}.")
        self._betas = float(betas[0]), float(betas[1])

    def _change(self, gradient: Tensor) -> Tensor:
        steps = self._steps.to(self._dtype)
        decay, square_decay = self._betas
        logs = (math.log(max(beta, _NEGLIGIBLE)) for beta in self._betas)
        first, second = (-(steps * log).expm1() for log in logs)  # 1 - beta ** t
        correction = second.sqrt()
        rate, epsilon = self._rate.tensor * correction / first, _EPSILON * correction
        mean = self._moments["mean"]
        mean.copy_(_flushed(torch.add(decay * mean, gradient, alpha=1 - decay)))
        return rate * mean / self._root_mean_square(gradient, square_decay).add_(epsilon)


class RMSprop(Optimizer):
    """Tieleman and Hinton (2012), with a decay of 0.99."""

    _MOMENTS = ("square",)

    def _change(self, gradient: Tensor) -> Tensor:
        return self._rate.tensor * gradient / self._root_mean_square(gradient, 0.99).add_(_EPSILON)


OPTIMIZERS: dict[str, type[Optimizer]] = {"adam": Adam, "rmsprop": RMSprop}


def _subtract(parameters: list[Tensor], changes: list[Tensor]) -> None:
    if parameters[0].device.type == "mps":  # which has no _foreach operations before torch 2.4
        for parameter, change in zip(parameters, changes, strict=True):
            parameter.sub_(change)
    else:
        torch._foreach_sub_(parameters, changes)


def _flushed(moment: Tensor) -> Tensor:
    """This only spares a CPU time, and MPS has hardshrink in recent torches alone."""
    return moment if moment.device.type == "mps" else hardshrink(moment, _NEGLIGIBLE)


def _trainable(parameters: Iterable[Tensor]) -> list[Tensor]:
    is_list = isinstance(parameters, Iterable) and not isinstance(parameters, Tensor)
    given = list(parameters) if is_list else []
    if not is_list or not all(isinstance(parameter, Tensor) for parameter in given):
        raise TypeError("parameters must be a list of tensors, such as network.parameters().")
    if not (trainable := [p for p in dict.fromkeys(given) if p.requires_grad]):
        raise ValueError("No parameter requires a gradient. Give a fresh network.parameters().")
    return trainable


def _not_negative(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, (float, Real)):
        raise TypeError(f"{name} must be a number, but it is {value!r}.")
    if not 0 <= float(value) < math.inf:
        raise ValueError(f"{name} must be finite and at least 0, but it is {value}.")
    return float(value)
