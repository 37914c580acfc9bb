"""Learners on one Linux machine add up in shared memory, and signal over sockets of their own.

gloo hands each call to threads, which must wait for a core when every core has a learner. That
takes milliseconds, as a whole update does.
"""

import mmap
import os
import secrets
import socket
import struct
import sys
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any, TypeVar

import torch
from torch import Tensor

from keelrl._processes import Channel
from keelrl.errors import WorkerError

T = TypeVar("T")

_SLOT_BYTES = 1 << 21  # a larger tensor is added up in pieces
_CREDENTIALS = struct.Struct("iII")  # a process, its user and its group


def is_one_machine(count: int) -> bool:
    is_able = sys.platform == "linux" and hasattr(os, "memfd_create")
    return is_able and os.environ.get("LOCAL_WORLD_SIZE") == str(count)


class OneMachine:
    """The first learner has a channel to each of the others.

    Its methods raise EOFError or OSError once another learner has gone.
    """

    def __init__(self, rank: int, count: int, gather: Callable[[Any], list[Any]]) -> None:
        """They find each other through `gather`."""
        self._rank, self._count = rank, count
        size = (count + 1) * _SLOT_BYTES  # a slot for each, and one for the sum
        ends, descriptor = _connect(gather) if rank else _accept(gather, size)
        self._channels = [Channel(Connection(end.detach())) for end in ends]
        with os.fdopen(descriptor, "rb") as file:
            memory = mmap.mmap(file.fileno(), size)
        self._slots = torch.frombuffer(memory, dtype=torch.uint8).view(count + 1, -1)

    def gather(self, value: T) -> list[T]:
        return self._shared(self.gather_on_first(value))

    def gather_on_first(self, value: T) -> list[T]:
        return self._collected(value, "exchanges results")

    def sum_(self, tensor: Tensor) -> None:
        """Each adds up a part, in order of rank, so that all get the same bits."""
        *slots, total = self._slots.view(tensor.dtype)
        task = f"adds up {tensor.numel():,} numbers of {tensor.dtype}"
        for piece in torch.split(tensor.view(-1), len(total)):
            size = len(piece)
            slots[self._rank][:size] = piece
            self._collected(None, task)
            self._shared(None)
            own = slice(size * self._rank // self._count, size * (self._rank + 1) // self._count)
            part = torch.add(slots[0][own], slots[1][own], out=total[own])
            for slot in slots[2:]:
                part += slot[own]
            self._wait_for_all()
            piece.copy_(total[:size])

    def close(self) -> None:
        for channel in self._channels:
            channel.close()

    def _wait_for_all(self) -> None:
        for channel in self._channels:
            if self._rank:
                channel.send(None)
            else:
                _received(channel)
        self._shared(None)

    def _collected(self, value: T, task: str) -> list[T]:
        if self._rank:
            self._channels[0].send((task, value))
            return []
        values = [value]
        for rank, channel in enumerate(self._channels, 1):
            their_task, theirs = _received(channel)
            if their_task != task:
                raise WorkerError(
                    f"The learners are out of step: learner 0 {task} while learner {rank} "
                    f"{their_task}. Let all take the same gradient steps, whatever their own data."
                )
            values.append(theirs)
        return values

    def _shared(self, firsts: T) -> T:
        if self._rank:
            return _received(self._channels[0])  # type: ignore[no-any-return]
        for channel in self._channels:
            channel.send(firsts)
        return firsts


def _received(channel: Channel) -> Any:
    channel.spin_wait()
    return channel.receive()


def _accept(gather: Callable[[Any], list[Any]], size: int) -> tuple[list[socket.socket], int]:
    address = f"\0keelrl-{secrets.token_hex(16)}"  # which is in no file system
    ends: dict[int, socket.socket] = {}
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(address)
        listener.listen(socket.SOMAXCONN)
        gather(address)
        _, *others = gather(None)  # all have connected now, so accepting cannot hang
        while len(ends) < len(others):
            end, _ = listener.accept()
            peer = end.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
            if (process := _CREDENTIALS.unpack(peer)[0]) in others:
                ends[process] = end
            else:  # any program can connect
                end.close()
    descriptor = os.memfd_create("keelrl")
    os.ftruncate(descriptor, size)
    for end in ends.values():
        socket.send_fds(end, [b"."], [descriptor])
    return [ends[process] for process in others], descriptor


def _connect(gather: Callable[[Any], list[Any]]) -> tuple[list[socket.socket], int]:
    end = socket.socket(socket.AF_UNIX)
    end.connect(gather(None)[0])
    gather(os.getpid())
    if not (descriptors := socket.recv_fds(end, 1, 1)[1]):
        raise EOFError
    return [end], descriptors[0]
