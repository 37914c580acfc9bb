"""The processes that train one set of networks together, as far as the networks need to know."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from keelrl._random import derive_seed

T = TypeVar("T")


class Learners:
    """A learner that is alone. A subclass has others, all of which must make the same calls.

    Attributes:
        rank: This one's place among them. The first writes the run.
    """

    rank, count = 0, 1

    def gather(self, value: T) -> list[T]:
        """Each learner's plain value or array, in order of rank."""
        return [value]

    def gather_on_first(self, value: T) -> list[T]:
        """The same for large values. All learners but the first get an empty list."""
        return [value]

    def sum_(self, tensor: Tensor) -> Tensor:
        """Add up a contiguous tensor in place. It can be captured, and does not wait for a GPU."""
        return tensor

    def average_gradients_of(self, weights: list[Tensor]) -> None:
        """From now on, in each backward pass. keelrl's own optimizers need none of this."""

    def mean(self, tensor: Tensor) -> Tensor:
        if self.count == 1:
            return tensor
        return self.sum_((tensor / self.count).contiguous())

    def joined(self, rows: Any) -> Any:
        """All learners' rows, end to end. If they are tensors, each must have equally many."""
        if self.count == 1:
            return rows
        if not isinstance(rows, Tensor):
            return np.concatenate(self.gather(rows))
        parts = [rows if at == self.rank else torch.zeros_like(rows) for at in range(self.count)]
        return self.sum_(torch.cat(parts))

    def share(self, total: int) -> int:
        """This learner's part of a size that counts over all."""
        return -(-total // self.count)

    def own_seed(self, seed: int) -> int:
        """For what must differ between learners. The first keeps `seed`."""
        return derive_seed(seed, f"learner {self.rank}") % 2**63 if self.rank else seed

    @contextmanager
    def active(self) -> Iterator[None]:
        """Within this, optimizers and normalizers work together with the other learners'."""
        token = active_learners.set(self)
        try:
            yield
        finally:
            active_learners.reset(token)

    def __reduce__(self) -> Any:
        """A copy of an algorithm learns alone."""
        return Learners, ()


ALONE = Learners()
active_learners: ContextVar[Learners] = ContextVar("active_learners", default=ALONE)
