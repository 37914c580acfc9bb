"""The few distributions that policies need, without `torch.distributions`' cost per call.

Parameters are `[batch, n]`. Log-probabilities and entropies are `[batch]`, summed over an action's
parts. Noise comes from a NumPy generator, so one seed gives the same draws on every device.
"""

import copy
import math
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from keelrl._capture import noise_like
from keelrl.nn._masks import ruled_out

_HALF_LOG_TAU = 0.5 * math.log(math.tau)


class Distribution(Protocol):
    """A batch of distributions over actions."""

    def sample(self, rng: np.random.Generator) -> Tensor:
        """One raw action for each row, with noise from `rng`."""

    def mode(self) -> Tensor:
        """The most likely raw action of each row."""

    def log_prob(self, action: Tensor) -> Tensor:
        """The log-probability of each row's raw action, `[batch]`."""

    def entropy(self) -> Tensor:
        """The entropy of each row's distribution, `[batch]`."""


class Categorical:
    """A `Distribution` over n actions, given by `softmax(logits)`. Actions are `[batch]`.

    Where `mask`, shaped as the logits, is false, the probability is 0. A row without any legal
    action counts as all legal.
    """

    def __init__(self, logits: Tensor, mask: Tensor | None = None) -> None:
        self.logits = logits if mask is None else ruled_out(logits, mask)

    def _masked(self, mask: Tensor) -> "Categorical":
        masked = copy.copy(self)
        masked.logits = ruled_out(self.logits, mask)
        return masked

    def sample(self, rng: np.random.Generator) -> Tensor:
        return (self.logits + noise_like(self.logits, rng, "gumbel")).argmax(-1)

    def mode(self) -> Tensor:
        return self.logits.argmax(-1)

    def log_prob(self, action: Tensor) -> Tensor:
        _require_shape(action, self.logits.shape[:-1])
        logits = self.logits.movedim(-1, 1) if self.logits.ndim > 2 else self.logits
        return -cross_entropy(logits, action.long(), reduction="none")

    def entropy(self) -> Tensor:
        log_p = self.logits.log_softmax(-1)
        # The floor keeps an action that is ruled out by -inf from giving 0 * inf.
        return -(log_p.exp() * log_p.clamp(min=-1e4)).sum(-1)


class MultiCategorical:
    """A `Distribution` of independent discrete parts, whose logits lie side by side.

    Actions are `[batch, len(sizes)]`. A `mask` is shaped as the logits, as for `Categorical`.
    """

    def __init__(self, logits: Tensor, sizes: Sequence[int], mask: Tensor | None = None) -> None:
        self.parts = [Categorical(part) for part in torch.split(logits, list(sizes), -1)]
        if mask is not None:
            self.parts = self._masked(mask).parts

    def _masked(self, mask: Tensor) -> "MultiCategorical":
        masks = torch.split(mask, [part.logits.shape[-1] for part in self.parts], -1)
        masked = copy.copy(self)
        masked.parts = [part._masked(each) for part, each in zip(self.parts, masks, strict=True)]
        return masked

    def sample(self, rng: np.random.Generator) -> Tensor:
        return torch.stack([part.sample(rng) for part in self.parts], -1)

    def mode(self) -> Tensor:
        return torch.stack([part.mode() for part in self.parts], -1)

    def log_prob(self, action: Tensor) -> Tensor:
        pairs = zip(self.parts, action.unbind(-1), strict=True)
        return torch.stack([part.log_prob(choice) for part, choice in pairs]).sum(0)

    def entropy(self) -> Tensor:
        return torch.stack([part.entropy() for part in self.parts]).sum(0)


class Normal:
    """A `Distribution` of independent Gaussians.

    `log_std` is `[n]` or `[batch, n]`. `mean` and the actions are `[batch, n]`.
    """

    def __init__(self, mean: Tensor, log_std: Tensor) -> None:
        self.mean = mean
        self.log_std = log_std

    def sample(self, rng: np.random.Generator) -> Tensor:
        return torch.addcmul(self.mean, self.log_std.exp(), noise_like(self.mean, rng))

    def mode(self) -> Tensor:
        return self.mean

    def log_prob(self, action: Tensor) -> Tensor:
        _require_shape(action, self.mean.shape)
        z = (action - self.mean) / self.log_std.exp()
        return -torch.addcmul(self.log_std + _HALF_LOG_TAU, z, z, value=0.5).sum(-1)

    def entropy(self) -> Tensor:
        return (self.log_std + (0.5 + _HALF_LOG_TAU)).sum(-1).expand(self.mean.shape[:-1])


class Joint:
    """A `Distribution` of independent parts, for Dict and Tuple actions.

    An action is one row of floats, `[batch, sum(widths)]`, with the parts' own side by side.

    Args:
        mask_widths: Each part's entries in a mask, of which a continuous part has none.
    """

    def __init__(self, parts: Sequence[Any], widths: list[int], mask_widths: list[int]) -> None:
        self.parts, self._widths, self._mask_widths = parts, widths, mask_widths

    def _masked(self, mask: Tensor) -> "Joint":
        masks = iter(torch.split(mask, [width for width in self._mask_widths if width], -1))
        pairs = zip(self.parts, self._mask_widths, strict=True)
        parts = [part._masked(next(masks)) if width else part for part, width in pairs]
        return Joint(parts, self._widths, self._mask_widths)

    def sample(self, rng: np.random.Generator) -> Tensor:
        return torch.cat([part.sample(rng).float() for part in self.parts], -1)

    def mode(self) -> Tensor:
        return torch.cat([part.mode().float() for part in self.parts], -1)

    def log_prob(self, action: Tensor) -> Tensor:
        pairs = zip(self.parts, torch.split(action, self._widths, -1), strict=True)
        return torch.stack([part.log_prob(drawn) for part, drawn in pairs]).sum(0)

    def entropy(self) -> Tensor:
        return torch.stack([part.entropy() for part in self.parts]).sum(0)


def squashed_sample(
    mean: Tensor, log_std: Tensor, rng: np.random.Generator
) -> tuple[Tensor, Tensor]:
    """`tanh` of a Gaussian draw, and its log-probability (appendix C of arXiv:1801.01290).

    Gradients flow through both. The slope of tanh is taken as `4 / (e**u + e**-u) ** 2`, which
    stays accurate where `1 - tanh(u) ** 2` rounds to zero.
    """
    noise = noise_like(mean, rng)
    drawn = torch.addcmul(mean, log_std.exp(), noise)
    constant = -0.5 * noise.square() - (_HALF_LOG_TAU + math.log(4))
    log_prob = torch.add(constant - log_std, torch.logaddexp(drawn, -drawn), alpha=2).sum(-1)
    return drawn.tanh(), log_prob


def squashed(normal: Normal, drawn: Tensor) -> tuple[Tensor, Tensor]:
    """The same, for what `normal` has drawn in any way."""
    log_slope = math.log(4) - 2 * torch.logaddexp(drawn, -drawn)
    return drawn.tanh(), normal.log_prob(drawn) - log_slope.sum(-1)


def _require_shape(action: Tensor, shape: torch.Size) -> None:
    """Broadcasting `[batch]` against `[batch, 1]` would give a wrong answer and no error."""
    if action.shape != shape:
        raise ValueError(
            f"The actions have shape {tuple(action.shape)}, but this distribution draws "
            f"{tuple(shape)}. Pass actions as it drew them, such as a rollout's raw_action."
        )
