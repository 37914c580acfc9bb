"""How each format is written, and how it is run again from the bytes that were written."""

import io
from collections.abc import Callable
from contextlib import nullcontext, redirect_stdout
from dataclasses import dataclass
from importlib import import_module
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from keelrl._support import require
from keelrl.export._errors import ExportError
from keelrl.export._graph import FlatPolicy, Port
from keelrl.export._privacy import strip_onnx, strip_program, stripped_torchscript
from keelrl.records import Array
from keelrl.tree import Tree, map_leaves

Runner = Callable[[list[Array]], Tree]  # an array, or a tuple of them

_MIN_TORCH_FOR_PT2 = (2, 3)
_MIN_TORCH_FOR_DYNAMO = (2, 9)  # where torch's ONNX exporter stopped being the TorchScript one
_TORCHSCRIPT_MODULES = {
    "script": "_script",
    "trace": "_trace",
    "save": "_serialization",
    "load": "_serialization",
}


@dataclass(frozen=True, slots=True)
class Format:
    name: str
    require: Callable[[], None]
    write: Callable[[FlatPolicy], bytes]
    load: Callable[[bytes], Runner]


def _torch_release() -> tuple[int, ...]:
    return tuple(map(int, torch.__version__.split(".")[:2]))


def _require_pt2() -> None:
    if _torch_release() < _MIN_TORCH_FOR_PT2:
        raise ExportError(
            f"Writing .pt2 needs torch {'.'.join(map(str, _MIN_TORCH_FOR_PT2))} or later, but "
            f"this is torch {torch.__version__}. Upgrade torch, or export to .pt or .onnx."
        )


def _write_pt2(flat: FlatPolicy) -> bytes:
    file, program = io.BytesIO(), _captured(flat)
    strip_program(program)
    torch.export.save(program, file)
    return file.getvalue()


def _captured(flat: FlatPolicy) -> Any:
    batch = torch.export.Dim("batch")
    shapes = (tuple({0: batch} for _ in flat.inputs),)
    with _CopiesCasts() if _torch_release() < _MIN_TORCH_FOR_DYNAMO else nullcontext():
        return torch.export.export(flat, flat.example(), dynamic_shapes=shapes, strict=False)


class _CopiesCasts(TorchFunctionMode):
    """Lets an older torch capture `x.float().mul_(2)`: it forbids changing a cast's result."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        return result.clone() if func in (torch.Tensor.to, torch.Tensor.float) else result


def _load_pt2(data: bytes) -> Runner:
    return _module_runner(torch.export.load(io.BytesIO(data)).module())


def _require_torchscript() -> None:
    try:
        for name in _TORCHSCRIPT_MODULES:
            _torchscript(name)
    except (ImportError, AttributeError):
        raise ExportError(
            f"torch {torch.__version__} cannot write TorchScript. Export to .pt2 or .onnx, or "
            "with a torch as old as the libtorch that is to load the file."
        ) from None


def _torchscript(name: str) -> Any:
    """torch 2.16 no longer offers these in `torch.jit`, though its C++ still loads their files."""
    return getattr(import_module(f"torch.jit.{_TORCHSCRIPT_MODULES[name]}"), name)


def _write_torchscript(flat: FlatPolicy) -> bytes:
    file = io.BytesIO()
    traced = _torchscript("trace")(_Guarded(flat), flat.example(), check_trace=False)
    _torchscript("save")(traced, file)
    return stripped_torchscript(file.getvalue())


class _Guarded(nn.Module):
    """A trace checks nothing: it would take [H, W, C] for [C, H, W], and round floats down."""

    def __init__(self, flat: FlatPolicy) -> None:
        super().__init__()
        self.flat = flat

    def forward(self, *obs: Tensor) -> Any:
        guard = _torchscript("script")(_check_input)  # a trace would keep no `if` of Python's
        leaves = (
            guard(leaf, port.name, list(port.spec.shape), port.dtype.kind != "f")
            for port, leaf in zip(self.flat.inputs, obs, strict=True)
        )
        return self.flat(*leaves)


def _check_input(leaf: Tensor, name: str, shape: list[int], is_whole: bool) -> Tensor:
    if leaf.dim() == 0 or list(leaf.shape[1:]) != shape:
        raise ValueError(f"{name} has shape {leaf.shape}, but must be a batch of shape {shape}.")
    if is_whole and leaf.is_floating_point():
        raise ValueError(f"{name} holds floats, but its space holds integers. Give raw values.")
    return leaf


def _load_torchscript(data: bytes) -> Runner:
    return _module_runner(_torchscript("load")(io.BytesIO(data)))


def _module_runner(module: Callable[..., Any]) -> Runner:
    return lambda arguments: map_leaves(Tensor.numpy, module(*map(torch.from_numpy, arguments)))


def _require_onnx() -> None:
    needed = ["onnx", "onnxruntime", *["onnxscript"] * (_torch_release() >= _MIN_TORCH_FOR_DYNAMO)]
    for name in needed:  # now, or one that does not load would pass for a fault of the policy
        require(name, extra="onnx", purpose="Writing .onnx")


def _write_onnx(flat: FlatPolicy) -> bytes:
    import onnx

    names: dict[str, Any] = {
        "input_names": [port.name for port in flat.inputs],
        "output_names": [port.name for port in flat.outputs],
    }
    if _torch_release() >= _MIN_TORCH_FOR_DYNAMO:
        program: Any = torch.onnx.export(_captured(flat), opset_version=18, verbose=False, **names)
        model = program.model_proto
    else:
        model = _traced_onnx(flat, names)

    def declared(port: Port) -> Any:
        dtype = onnx.helper.np_dtype_to_tensor_dtype(port.dtype)
        return onnx.helper.make_tensor_value_info(port.name, dtype, port.shape)

    # The exporters name the batch axis as they like, and one drops an input that goes unused.
    del model.graph.input[:], model.graph.output[:]
    model.graph.input.extend(map(declared, flat.inputs))
    model.graph.output.extend(map(declared, flat.outputs))
    strip_onnx(model)
    data: bytes = model.SerializeToString()
    return data


def _traced_onnx(flat: FlatPolicy, names: dict[str, Any]) -> Any:
    import onnx

    file: Any = io.BytesIO()
    axes = {port.name: {0: "batch"} for port in (*flat.inputs, *flat.outputs)}
    with redirect_stdout(io.StringIO()):  # torch 2.0 prints a banner
        torch.onnx.export(flat, flat.example(), file, opset_version=17, dynamic_axes=axes, **names)
    model = onnx.load_model_from_string(file.getvalue())
    # It passes on `movedim`'s negative axes, which ONNX does not allow.
    for node in model.graph.node:
        for order in (one.ints for one in node.attribute if one.name == "perm"):
            order[:] = [axis % len(order) for axis in order]
    return model


def _load_onnx(data: bytes) -> Runner:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # errors are raised as well as logged
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(data, options, providers=["CPUExecutionProvider"])
    names = [port.name for port in session.get_inputs()]
    return lambda arguments: tuple(session.run(None, dict(zip(names, arguments, strict=True))))


FORMATS = {
    ".pt2": Format("pt2", _require_pt2, _write_pt2, _load_pt2),
    ".onnx": Format("onnx", _require_onnx, _write_onnx, _load_onnx),
    ".pt": Format("torchscript", _require_torchscript, _write_torchscript, _load_torchscript),
}
