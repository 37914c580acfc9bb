"""Watches a function run for real, noting each of torch's operators and how to undo it.

When something cannot be replayed, the recorder notes why and lets the function run on.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from keelrl._capture._autograd import BACKWARD_PASSES, note_backward
from keelrl._capture._buffers import Buffers, restore
from keelrl._capture._context import recording_with
from keelrl._capture._noise import eager_noise
from keelrl._capture._operators import (
    default_generator,
    has_known_shape,
    lists_tensors,
    mutated_by,
    one_hot_by_scatter,
)
from keelrl._capture._refusal import RefusalError, users_line
from keelrl._capture._streams import Streams
from keelrl._capture._trace import Call, Draw, Trace, View, find, substitute

aten = torch.ops.aten

_TO_PYTHON = {
    *("item", "tolist", "numpy", "__array__", "__dlpack__", "data_ptr", "apply_", "map_"),
    *("__bool__", "__int__", "__float__", "__index__", "__repr__", "__format__"),
    *("__reduce_ex__", "__deepcopy__", "untyped_storage", "storage"),
}
_READS_SIZES_FROM_TENSORS = {"tensor_split", "_pack_padded_sequence", "_pad_packed_sequence"}
_ABOUT_SHAPES = {"aten::is_same_size", "aten::_has_compatible_shallow_copy_type", "aten::is_pinned"}
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
# Or each look at a tensor's shape or storage would pass through `_Functions`.
_without_function_modes = torch._C.DisableTorchFunction


class Recorder:
    """
    Attributes:
        refusal: The first reason why the trace must not be replayed.
    """

    def __init__(self, streams: Streams) -> None:
        self.trace, self.buffers = Trace(), Buffers()
        self.refusal: RefusalError | None = None
        self.optimizer_line: str | None = None
        self.ran_backward = self.accumulated = self.touched_grad = False
        self._streams = streams
        self._is_paused = self._lists_tensors = False
        self._functions, self._operators = _Functions(self), _Operators(self)
        self._arguments: Sequence[Tensor] = ()

    def take_inputs(self, inputs: Sequence[Tensor]) -> None:
        self._arguments = inputs
        self.buffers.add_inputs(inputs)
        with self._paused():
            self.trace.inputs = [self.buffers.view(tensor) for tensor in inputs]

    def run_recorded(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        with recording_with(self), self._functions, self._operators:
            return function(*args, **kwargs)

    def refuse(self, reason: str) -> None:
        self.refusal = self.refusal or RefusalError(reason, users_line())

    def undo(self) -> None:
        """Put back every tensor and generator that the function changed."""
        restore(self.buffers.originals())
        self._streams.rewind()

    @contextmanager
    def from_the_start(self) -> Iterator[None]:
        """Undo the call for a while, so that its operators can run again on what they ran on."""
        after = [(tensor, tensor.clone()) for tensor, _ in self.buffers.originals()]
        self.undo()
        try:
            yield
        finally:
            restore(after)
            self._streams.fast_forward()

    @contextmanager
    def _paused(self) -> Iterator[None]:
        """For the recorder's own use of torch."""
        self._is_paused = True
        try:
            yield
        except RefusalError as refusal:
            self.refusal = self.refusal or refusal.with_traceback(None)
        finally:
            self._is_paused = False

    def draw(self, rng: Any, method: str, like: Tensor) -> Tensor:
        if not isinstance(rng, np.random.Generator):
            self.refuse(f"it draws from a {type(rng).__name__}, and not from a NumPy Generator")
        self._require_followed(rng)
        if self.refusal:
            return eager_noise(rng, method, like)
        with self._paused(), self._streams.drawing_from(rng):
            noise = eager_noise(rng, method, like).clone()
            self.trace.calls.append(Draw(rng, method, self.buffers.adopt(noise)))
        return noise

    def on_function(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Sees what never becomes an operator. What `function` itself calls does not come here."""
        if self._is_paused or self.refusal:
            return function(*args, **kwargs)
        name = getattr(function, "__name__", "")
        if name in _TO_PYTHON:
            self._refuse_reading(name)
        elif name in _READS_SIZES_FROM_TENSORS and any(
            True for _ in find(Tensor, (args[1:], kwargs))
        ):
            self.refuse(f"the shapes from {name} depend on the values in a tensor")
        elif name in ("__get__", "__set__") and function.__self__ is Tensor.grad:
            self.touched_grad = True
            if any(args[0] is argument for argument in self._arguments):
                self.refuse("it uses an argument's .grad. Pass the gradient as an argument too")
        elif name == "as_strided" and args and (args[3:] or "storage_offset" in kwargs):
            with self._paused():
                if self.buffers.view(args[0]).buffer in self.buffers.inputs:
                    self.refuse("as_strided counts from the start of an argument's storage")
        elif function in BACKWARD_PASSES:
            return self._run_backward(function, args, kwargs)
        elif function is nn.functional.one_hot:
            function = one_hot_by_scatter
        self._lists_tensors = lists_tensors(name, args, kwargs)
        try:
            return function(*args, **kwargs)
        finally:
            self._lists_tensors = False

    def on_operator(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._is_paused or self.refusal:
            return operator(*args, **kwargs)
        if operator.namespace == "profiler":
            if str(args[0]).startswith("Optimizer.step"):
                self.optimizer_line = users_line() or ""
            return operator(*args, **kwargs)
        if "c10d" in operator.namespace:
            self.refuse("it exchanges tensors with other processes")
        if torch.is_inference_mode_enabled() and operator.has_kernel_for_dispatch_key(_COMPOSITE):
            with self._operators:  # without autograd, these arrive whole
                return operator._op_dk(_COMPOSITE, *args, **kwargs)
        if operator is aten.lift_fresh.default:
            with self._paused():
                self._constant(args[0])
            return operator(*args, **kwargs)

        mutated = mutated_by(operator, args, kwargs)
        with ExitStack() as drawing:
            with self._paused(), _without_function_modes():
                self._before(operator, args, kwargs, mutated)
                if torch.Tag.nondeterministic_seeded in operator.tags:
                    drawing.enter_context(self._streams.drawing_from(self._generator(args, kwargs)))
            try:
                result = operator(*args, **kwargs)
            except Exception:
                self.refuse("it catches an error, which other values might not cause")
                raise
            with self._paused(), _without_function_modes():
                drawing.close()
                if not self.refusal:
                    self._after(operator, args, kwargs, mutated, result)
        return result

    def _run_backward(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        self.ran_backward = True
        if function is not torch.autograd.grad:
            self.accumulated = self.touched_grad = True
        with self._paused():
            note_backward(args[0], kwargs)
        # A GPU's backward pass would run in another thread, out of reach of `noise_like`.
        with self._functions, torch.autograd.set_multithreading_enabled(False):
            return BACKWARD_PASSES[function](*args, **kwargs)

    def _generator(self, args: Any, kwargs: dict[str, Any]) -> torch.Generator:
        generator: torch.Generator | None = next(find(torch.Generator, (args, kwargs)), None)
        if generator is None:
            self._streams.follow(generator := default_generator(args, kwargs))
        self._require_followed(generator)
        return generator

    def _require_followed(self, generator: Any) -> None:
        if not self._streams.follows(generator):
            self.refuse(
                "it draws from a generator that it makes, or that is held out of sight. "
                "Close over the generator, or pass it"
            )

    def _before(self, operator: Any, args: Any, kwargs: Any, mutated: list[Tensor]) -> None:
        views = [self.buffers.view(tensor) for tensor in find(Tensor, (args, kwargs))]
        if torch.Tag.dynamic_output_shape in operator.tags and not has_known_shape(
            operator, views, kwargs
        ):
            self.refuse(
                f"the shape of {operator.overloadpacket.__name__}'s result depends on the data, "
                "as with a mask for an index. Use torch.where, or multiply by the mask"
            )
        for tensor in mutated:
            view = self.buffers.view(tensor)
            if "_foreach_" in operator.name() and not tensor.is_inference():
                torch.autograd.graph.increment_version(tensor)  # which torch omits under a mode
            if not view.buffer.is_external and view.buffer not in self.buffers.inputs:
                continue
            if torch.Tag.inplace_view in operator.tags:
                if operator is not aten.detach_.default:
                    self.refuse(
                        f"{operator.overloadpacket.__name__} reshapes a tensor from outside"
                    )
            elif view.buffer in self.buffers.borrowed:
                self.refuse("it writes to a NumPy array")
            else:
                self.buffers.save_before_writing(tensor)

    def _after(
        self, operator: Any, args: Any, kwargs: Any, mutated: list[Tensor], result: Any
    ) -> None:
        if isinstance(result, (bool, int, float, complex)):
            if operator._schema.name not in _ABOUT_SHAPES:
                self._refuse_reading(operator.overloadpacket.__name__)
            return
        results = list(find(Tensor, result))
        made = {
            n: self.buffers.adopt(tensor)
            for n, tensor in enumerate(results)
            if not self.buffers.knows(tensor)
        }
        if torch.Tag.inplace_view in operator.tags or (results and not made and not mutated):
            return  # a view, whose layout the next operator to use it will show
        args, kwargs, result, written = substitute(
            Tensor, self.buffers.view, (args, kwargs, result, mutated)
        )
        call = Call(operator, args, kwargs, result, written, made, torch.is_grad_enabled())
        self.trace.calls.append(call)

    def _constant(self, tensor: Tensor) -> None:
        """From `torch.tensor` or `torch.from_numpy`."""
        if self._lists_tensors:
            self.refuse(
                "making a tensor from a list of tensors reads their values. Use torch.stack"
            )
        elif tensor.untyped_storage().resizable():  # the function may go on to change its copy
            source, out = View.external(tensor.clone()), self.buffers.adopt(tensor)
            self.trace.calls.append(Call(aten.clone.default, (source,), {}, out, [], {0: out}))
        else:
            self.buffers.borrowed.add(self.buffers.view(tensor).buffer)

    def _refuse_reading(self, name: str) -> None:
        how = {
            "_local_scalar_dense": ".item()",
            "__bool__": "a test, as in `if`,",
            "__repr__": "printing",
        }
        remedy = "Return the tensor, or use torch.where"
        if self.optimizer_line == users_line():
            remedy = "This torch.optim optimizer does so itself: use keelrl.nn.Adam"
        elif name == "__bool__":
            remedy += "; torch.distributions needs validate_args=False"
        spelt = how.get(name, f"{name[2:-2]}()" if name.startswith("__") else f".{name}()")
        self.refuse(f"{spelt} takes a tensor's value into Python. {remedy}")


class _Functions(TorchFunctionMode):
    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._recorder.on_function(func, args, kwargs or {})


class _Operators(TorchDispatchMode):
    def __init__(self, recorder: Recorder) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._recorder = recorder

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Or else the first operator would import torch's whole compiler, which takes seconds."""
        return False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._recorder.on_operator(func, args, kwargs or {})
