"""Several learners on `torch.distributed`: NCCL for a GPU's values, and gloo for the host's."""

import atexit
import itertools
import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from keelrl._capture import forget_recordings_of
from keelrl.distributed._one_machine import OneMachine, is_one_machine
from keelrl.errors import WorkerError
from keelrl.nn import ALONE, Learners

T = TypeVar("T")

_groups: dict[int, "_Group"] = {}  # by the number that a recorded operator holds
_numbers = itertools.count()


def launched_rank() -> int:
    """This process's rank if a launcher such as torchrun started it, and otherwise 0."""
    return int(os.environ["RANK"]) if _is_launched() else 0


@contextmanager
def joined_learners() -> Iterator[Learners]:
    """With the processes of torchrun, or of the program's own process group, if there are any."""
    if not _has_default_group() and _is_launched():
        _start_default_group()
    if not _has_default_group() or dist.get_world_size() == 1:
        yield ALONE
        return
    group = _Group()
    try:
        group.connect()
        yield group
    finally:
        group.close()


class _Group(Learners):
    """It has connections of its own, so that closing them tells the others of a failure here."""

    def __init__(self) -> None:
        self.rank, self.count = dist.get_rank(), dist.get_world_size()
        self._number = next(_numbers)
        self._by_backend: dict[str, Any] = {}
        self._hooks: list[Any] = []
        self._machine: OneMachine | None = None
        _groups[self._number] = self

    def connect(self) -> None:
        if all(self.gather(is_one_machine(self.count))):
            with self._explaining_loss():
                self._machine = OneMachine(self.rank, self.count, self.gather)

    def gather(self, value: T) -> list[T]:
        values: list[Any] = [value] * self.count
        with self._explaining_loss():
            if self._machine:
                return self._machine.gather(value)
            if self.count > 1:
                dist.all_gather_object(values, value, self._over("gloo"))
        return values

    def gather_on_first(self, value: T) -> list[T]:
        values: list[Any] = [] if self.rank else [value] * self.count
        with self._explaining_loss():
            if self._machine:
                return self._machine.gather_on_first(value)
            if self.count > 1:
                dist.gather_object(value, values or None, 0, self._over("gloo"))
        return values

    def sum_(self, tensor: Tensor) -> Tensor:
        if self.count > 1:
            _sum_operator()(tensor, self._number)
        return tensor

    def average_gradients_of(self, weights: list[Tensor]) -> None:
        def averaged(gradient: Tensor) -> Tensor:
            # One with a graph of its own is part of a loss, and not yet a step.
            return gradient if gradient.requires_grad else self.mean(gradient)

        learning = (weight for weight in weights if weight.requires_grad)
        self._hooks += [weight.register_hook(averaged) for weight in learning]  # type: ignore[no-untyped-call]

    def close(self) -> None:
        """What outlives the run, such as its policy, is then alone."""
        forget_recordings_of(_sum_operator(), self._number)  # NCCL would wait for their graphs
        del _groups[self._number]
        self.rank, self.count = 0, 1
        for hook in self._hooks:
            hook.remove()
        if self._machine:
            self._machine.close()
            self._machine = None
        while self._by_backend:
            dist.destroy_process_group(self._by_backend.popitem()[1])

    def all_reduce(self, tensor: Tensor) -> None:
        own = tensor if tensor.is_cuda else tensor.cpu()  # gloo knows no other device
        with self._explaining_loss():
            if self._machine and not own.is_cuda:
                self._machine.sum_(own.detach())
            else:
                dist.all_reduce(own, group=self._over("nccl" if own.is_cuda else "gloo"))
        if own is not tensor:
            tensor.copy_(own)

    def _over(self, backend: str) -> Any:
        if backend not in self._by_backend:
            self._by_backend[backend] = dist.new_group(backend=backend)
        return self._by_backend[backend]

    @contextmanager
    def _explaining_loss(self) -> Iterator[None]:
        try:
            yield
        except WorkerError:
            raise
        except (RuntimeError, OSError, EOFError) as error:
            cause = str(error).strip().partition("\n")[0].rpartition("] ")[2].partition(". ")[0]
            cause = cause or "Connection closed by peer"
            raise WorkerError(
                f"Learner {self.rank} of {self.count} stops, because another learner has died or "
                f"failed ({cause}). The run's last checkpoint is kept: go on with 'keelrl resume', "
                "under torchrun or alone."
            ) from None


@cache
def _sum_operator() -> Any:
    """As one operator of torch's, so that capture replays it between its own kernels."""

    def sum_over_learners_(tensor: Tensor, group: int) -> Tensor:
        if group in _groups:
            _groups[group].all_reduce(tensor)
        return tensor

    library = torch.library.Library("keelrl", "DEF")  # type: ignore[no-untyped-call]
    library.define("sum_over_learners_(Tensor(a!) tensor, int group) -> Tensor(a!)")  # type: ignore[no-untyped-call]
    library.impl("sum_over_learners_", sum_over_learners_, "CompositeExplicitAutograd")  # type: ignore[no-untyped-call]
    atexit.register(id, library)  # its operators last only as long as it does
    return torch.ops.keelrl.sum_over_learners_.default


def _is_launched() -> bool:
    is_set = {"RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"} <= os.environ.keys()
    return is_set and os.environ["WORLD_SIZE"] != "1"


def _has_default_group() -> bool:
    return dist.is_available() and dist.is_initialized()


def _start_default_group() -> None:
    """It stays for later runs of this process, since torch cannot be relied on to start twice."""
    if not dist.is_available():
        raise ImportError(
            f"torch {torch.__version__} was built without torch.distributed, so several learners "
            "cannot work together. Install another build, or train without torchrun."
        )
    if (gpu := int(os.environ.get("LOCAL_RANK", "0"))) < torch.cuda.device_count():
        torch.cuda.set_device(gpu)  # which "cuda" then means
    dist.init_process_group("gloo")
    atexit.register(lambda: _has_default_group() and dist.destroy_process_group())
