"""A stand-in for a GPU. It refuses to mix devices, and notes whatever would wait for a real one.

Its tensors are the CPU's, but say that they are on "mps", and it refuses what torch's MPS back end
refuses. It has no GPU's kernels, so it shows which operations keelrl asks for, and nothing of how
a GPU computes them. Nothing is captured on it.
"""

import re
import traceback
from contextlib import contextmanager
from functools import cache
from importlib.resources import files
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten

MPS = torch.device("mps", 0)
CPU = torch.device("cpu")

# Some torch that keelrl allows has no MPS kernel for these. `_lacking_here` adds this torch's.
_LACKING = "_foreach_", "hardshrink", "lerp"
# These take tensors of two devices.
_MIXING = "copy_", "__getitem__", "__setitem__", "_has_compatible_shallow_copy_type", "__set__"
# CUDA reads a result back for these.
_READING = "_local_scalar_dense", "equal", "nonzero", "masked_select", "bincount", "multinomial"
_READING += "_unique2", "unique_consecutive", "unique_dim", "repeat_interleave"
_PLUMBING = re.compile(r"torch\b|device_stand_in|contextlib|keelrl\.(_arrays|tree)")


@contextmanager
def device_stand_in():
    memory = _Memory()
    with (
        patch("torch.backends.mps.is_available", lambda: True),
        patch("torch.Generator", _Generator),
        _Kernels(memory),
        _Device(memory),
    ):
        yield memory


class _AnyGenerator(type(torch.Generator)):
    def __instancecheck__(cls, value):
        return isinstance(value, torch._C.Generator)


class _Generator(torch.Generator, metaclass=_AnyGenerator):
    """The CPU's, for either device."""

    def __new__(cls, device="cpu"):
        return super().__new__(cls)


class _Memory:
    """The storages that count as the device's. A weak reference keeps an address from reuse.

    Attributes:
        waits: Each read by the host, and each copy to the device, with the line that made it.
    """

    def __init__(self):
        self._storages, self._may_wait, self.waits = {}, True, []

    @contextmanager
    def no_waiting(self):
        self._may_wait = False
        try:
            yield
        finally:
            self._may_wait = True

    def wait(self, cause):
        callers = (each for each, _ in traceback.walk_stack(None))
        caller = next(f for f in callers if not _PLUMBING.match(f.f_globals.get("__name__", "")))
        self.waits.append(f"{cause} at {caller.f_globals['__name__']}:{caller.f_lineno}")
        if not self._may_wait:
            raise AssertionError(f"This waits for the device: {self.waits[-1]}")

    def add(self, values):
        for tensor in _tensors_in(values):
            if tensor.dtype == torch.float64:
                raise TypeError("MPS has no float64.")
            reference = self._reference(tensor)
            self._storages[reference.cdata] = reference
        return values

    def __contains__(self, tensor):
        return self._reference(tensor).cdata in self._storages

    def _reference(self, tensor):
        with torch._C.DisableTorchFunction():
            return StorageWeakRef(tensor.untyped_storage())


class _Device(TorchFunctionMode):
    """What Python sees: where a tensor is, how it moves, and that devices do not mix."""

    def __init__(self, memory):
        super().__init__()
        self._memory = memory

    def __torch_function__(self, function, _types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, function.__name__
        if name == "to":
            return self._to(*args, **kwargs)
        if name == "cpu":
            return self._to(args[0], CPU)
        if name != "_parse_to" and (device := kwargs.get("device")) is not None:
            if name in ("tensor", "as_tensor"):
                given = args[0] if isinstance(args[0], Tensor) else function(*args)
                return self._to(given, device, kwargs.get("dtype"), copy=name == "tensor")
            return self._made_on(function(*args, **kwargs | {"device": CPU}), device)
        tensors = _tensors_in((args, kwargs))
        on_host = [tensor for tensor in tensors if tensor not in self._memory]
        if len(on_host) < len(tensors):
            if function == Tensor.device.__get__:
                return MPS
            if name == "numpy" and kwargs.get("force"):
                return self._to(args[0].detach(), CPU).numpy()
            if name in ("numpy", "__array__"):
                raise TypeError("NumPy cannot read a tensor on MPS.")
            if name == "tolist":
                self._memory.wait(name)
            if name in ("__getitem__", "__setitem__") and _holds_host_values(args[1], on_host):
                self._memory.wait("an index from the host")
            if name not in _MIXING and any(tensor.ndim for tensor in on_host):
                raise RuntimeError(f"{name} was given tensors on MPS and on the CPU.")
        return function(*args, **kwargs)

    def _made_on(self, tensor, device):
        if torch.device(device).type == "mps":
            return self._memory.add(tensor)
        return self._to(tensor, CPU)

    def _to(self, tensor, *args, copy=False, **kwargs):
        if args and isinstance(args[0], Tensor):
            args = MPS if args[0] in self._memory else CPU, args[0].dtype
        device, dtype, _, layout = torch._C._nn._parse_to(*args, **kwargs)
        is_there = tensor in self._memory
        if device is not None and (device.type == "mps") != is_there:
            if is_there:
                return torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor).to(dtype)
            self._memory.wait("a copy to the device")
            return self._memory.add(tensor.to(dtype, copy=True))
        return tensor.to(dtype, copy=copy, memory_format=layout or torch.preserve_format)


class _Kernels(TorchDispatchMode):
    """What the back end sees, which includes the backward pass."""

    def __init__(self, memory):
        super().__init__()
        self._memory = memory

    @classmethod
    def _should_skip_dynamo(cls):
        return False  # or torch imports it, which takes seconds

    def __torch_dispatch__(self, operator, _types, args=(), kwargs=None):
        with torch._C.DisableTorchFunction():  # or older torches show the call to `_Device` again
            return self._run(operator, args, kwargs or {})

    def _run(self, operator, args, kwargs):
        name, tensors = operator.overloadpacket.__name__, _tensors_in((args, kwargs))
        if name == "copy_" and (args[0] in self._memory) != (args[1] in self._memory):
            self._memory.wait("a copy between devices")
        if name == "copy_" or not any(tensor in self._memory for tensor in tensors):
            return operator(*args, **kwargs)
        has_mask = name.startswith("index") and isinstance(args[1], (list, tuple))
        if name in _READING or (has_mask and any(map(_is_mask, args[1]))):
            self._memory.wait(name)
        if name.startswith(_LACKING) or operator.name().removeprefix("aten::") in _lacking_here():
            raise NotImplementedError(f"MPS has no {name}.")
        # These run there, but some give wrong values: pytorch/pytorch#118115 and #180984.
        risky = tensors if name.startswith("conv") else tensors[:1] if name.endswith("_") else []
        if not all(tensor.is_contiguous() for tensor in risky):
            raise RuntimeError(f"MPS cannot be trusted with {name} of a non-contiguous tensor.")
        if any(tensor.dtype == torch.float64 for tensor in tensors):
            raise TypeError(f"MPS has no float64, which {name} was given.")
        return self._memory.add(operator(*args, **kwargs))


@cache
def _lacking_here():
    """The operators to which this torch's own table gives kernels, but none that MPS can use."""
    table = files("torchgen") / "packaged/ATen/native/native_functions.yaml"
    entries = table.read_text(encoding="utf-8").split("\n- func: ")[1:]
    by_name = {entry.partition("(")[0]: re.sub("#.*", "", entry) for entry in entries}

    def lacks(entry):
        if re.search(r"\b(MPS|Composite\w+)[,:]", entry):
            return False
        delegate = re.search(r"structured_delegate: (\S+)", entry)
        return lacks(by_name[delegate[1]]) if delegate else "dispatch:" in entry

    # torch 2.0 gives MPS these in C++, and not in the table.
    return {name for name, entry in by_name.items() if lacks(entry) and "bitwise" not in name}


def _tensors_in(values):
    return [leaf for leaf in tree_flatten(values)[0] if isinstance(leaf, Tensor)]


def _is_mask(index):
    return index is not None and index.dtype == torch.bool


def _holds_host_values(index, on_host):
    parts = index if isinstance(index, tuple) else (index,)
    return any(
        isinstance(part, (list, np.ndarray)) or any(part is tensor for tensor in on_host)
        for part in parts
    )
