"""A captured function: finds the recording that fits each call, or makes one, or runs eagerly."""

from __future__ import annotations

import functools
import sys
import threading
import time
import warnings
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from types import MethodType
from typing import Any, Generic, ParamSpec, TypeVar
from weakref import WeakSet

import torch
from torch import Tensor

from keelrl import kernels
from keelrl._capture._context import is_recording
from keelrl._capture._guard import Guard
from keelrl._capture._refusal import RefusalError, line_of
from keelrl._capture._replay import Replay
from keelrl._capture._structure import flatten

P = ParamSpec("P")
R = TypeVar("R")

_OLDEST_TORCH = "2.4"
_IS_TOO_OLD = torch.__version__ < _OLDEST_TORCH
_MOST_RECORDINGS = 16
_TRIES = 3  # at a cause that may be a first call's alone
# Recording costs as much as dozens of calls, so after the first few it must be earned by them.
_FREE_RECORDINGS, _CALLS_A_RECORDING = 32, 100
_preparation = threading.local()
_functions: WeakSet[Captured[Any, Any]] = WeakSet()
_saving_hooks = getattr(torch._C._autograd, "_top_saved_tensors_default_hooks", lambda _: None)


def capture(function: Callable[P, R]) -> Captured[P, R]:
    """Record `function`'s tensor operations at its first call, and replay them as machine code.

    It takes and returns tensors, or dicts, tuples and dataclasses of them. Tensors that it closes
    over are read at each call, and other Python values are constants of a recording. What cannot
    be replayed runs eagerly, and the attribute `fallback` then says why.
    """
    if not callable(function):
        raise TypeError(f"capture takes a function, but got {function!r}. Write @keelrl.capture.")
    return Captured(function)


@dataclass(eq=False)
class _Entry:
    key: Hashable
    guard: Guard | None
    outcome: Replay | str  # or why there is none


class Captured(Generic[P, R]):
    """
    Args:
        mode: "auto" captures only keelrl's modules and torch.nn's, without hooks.

    Attributes:
        fallback: Why the last call ran eagerly, or None if it was replayed.
        left_to_torch: The operators of the last replay that had no rule.
    """

    _hides_state_from_capture = True

    def __init__(self, function: Callable[P, R], mode: str = "always") -> None:
        functools.update_wrapper(self, function, updated=())
        self._function, self._mode = function, mode
        self.fallback: str | None = None
        self.left_to_torch: list[str] = []
        self._entries: list[_Entry] = []  # the latest to be used first
        self._credit = float(_FREE_RECORDINGS)
        self._failed_tries = 0
        self._lock = threading.RLock()
        _functions.add(self)

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        return self.repeat(1, *args, **kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __reduce__(self) -> str | tuple[Any, ...]:
        """A copy makes its own recordings. A module's function goes by its name, as others do."""
        name = getattr(self, "__qualname__", "")
        if getattr(sys.modules.get(self.__module__), name, None) is self:
            return name
        return Captured, (self._function, self._mode)

    def repeat(self, times: int, /, *args: P.args, **kwargs: P.kwargs) -> R:
        """Call it `times` over, and return the last result."""
        if times < 1:
            raise ValueError(f"times must be at least 1, but it is {times}.")
        result: R
        while times:
            try:
                done, result = self._replay(times, (args, kwargs))
            except RefusalError as refusal:
                self.fallback, self.left_to_torch = str(refusal), []
                break
            times -= done
        for _ in range(times):
            result = self._function(*args, **kwargs)
        return result

    def recorded(self, *args: P.args, **kwargs: P.kwargs) -> Replay | None:
        """What such a call would replay, if it has been recorded. Nothing is run."""
        inputs: list[Tensor] = []
        try:
            return self._find(self._key((args, kwargs), inputs), inputs)
        except RefusalError:
            return None

    def _replay(self, times: int, arguments: Any) -> tuple[int, R]:
        """Makes at least one of the calls. Returns how many, and the last one's result."""
        inputs: list[Tensor] = []
        key = self._key(arguments, inputs)
        with self._lock:
            self._credit = min(self._credit + 1 / _CALLS_A_RECORDING, _FREE_RECORDINGS)
            replay = self._find(key, inputs)
            if replay is None:
                replay, result = self._record(key, arguments, inputs)
                if replay is None:
                    return 1, result
            self.fallback, self.left_to_torch = None, replay.program.left_to_torch
            if replay.gradients:  # which the next call will find, and may add to
                times = 1
            return times, replay(arguments, inputs, times)

    def _key(self, arguments: Any, inputs: list[Tensor]) -> Hashable:
        if self._mode == "never":
            raise RefusalError('capture is "never"')
        if reason := _why_unavailable():
            raise RefusalError(reason)
        modes = (
            torch.is_grad_enabled(),
            torch.is_inference_mode_enabled(),
            torch.get_default_dtype(),
            torch._C._len_torch_function_stack() and _default_devices(),
        )
        return flatten(arguments, inputs, []), modes, torch.get_num_threads()

    def _find(self, key: Hashable, inputs: list[Tensor]) -> Replay | None:
        for place, entry in enumerate(self._entries):
            if entry.key == key and (entry.guard is None or entry.guard.holds()):
                if place:
                    self._entries.insert(0, self._entries.pop(place))
                if isinstance(entry.outcome, str):
                    raise RefusalError.again(entry.outcome)
                entry.outcome.require_fit(inputs)
                return entry.outcome
        return None

    def _record(
        self, key: Hashable, arguments: Any, inputs: list[Tensor]
    ) -> tuple[Replay | None, Any]:
        """A replay, with the call undone; or else the result of the call, which ran eagerly."""
        if self._credit < 1:
            raise RefusalError(
                "a shape, a Python argument or a tensor that it closes over is new at nearly every "
                "call. Pass what changes as a tensor of one shape",
                line_of(self._function),
            )
        self._credit -= 1
        with preparing(), ExitStack() as cleanup:
            try:
                with kernels.compiling("a captured function"):
                    import keelrl._capture._kernels
                    import keelrl._random.compiled  # noqa: F401
                from keelrl._capture._recording import Recording

                recording = Recording(self._function, arguments, is_known=self._mode == "auto")
            except Exception as error:
                self._give_up(key, error, None)
                return None, self._function(*arguments[0], **arguments[1])
            cleanup.callback(recording.close)
            if self._mode == "auto" and (unknown := recording.unknown_code()):
                refusal = RefusalError(
                    f'{unknown}. If it is safe to replay, set capture to "always"'
                )
                self._remember(_Entry(key, recording.guard_of_modules(), str(refusal)))
                raise refusal
            recording.separate_inputs()
            try:
                recording.run()
            except Exception as error:
                if self._mode != "auto" or not recording.can_undo():
                    raise
                # Known code has no effects in Python, so it can run again. If it then works, the
                # fault was the recorder's, which leans on parts of torch that may change.
                recording.undo()
                result = self._function(*arguments[0], **arguments[1])
                self._give_up(key, error, None)
                return None, result
            try:
                replay = recording.replay()
                replay.require_fit(inputs)
            except Exception as error:
                self._give_up(key, error, recording.guard_of_modules())
                return None, recording.result
            recording.undo()
            self._remember(_Entry(key, replay.guard, replay))
            self._failed_tries = 0
            return replay, None

    def _give_up(self, key: Hashable, error: Exception, guard: Guard | None) -> None:
        if isinstance(error, kernels.CompileError):
            kernels.fall_back(error)
            error = RefusalError(str(error))
        elif not isinstance(error, RefusalError):
            error = RefusalError(f"it could not be compiled ({type(error).__name__}: {error})")
            warnings.warn(
                f"A captured function runs eagerly. {error}", RuntimeWarning, stacklevel=6
            )
        self.fallback, self.left_to_torch = str(error), []
        self._failed_tries += error.may_pass
        if not error.may_pass or self._failed_tries >= _TRIES:
            self._remember(_Entry(key, guard, self.fallback))

    def _remember(self, entry: _Entry) -> None:
        self._entries = [entry, *self._entries[: _MOST_RECORDINGS - 1]]


def forget_recordings_of(operator: Any, argument: object) -> None:
    """Drop every recording that calls this custom operator with `argument`, and end its graph."""
    for function in list(_functions):
        for entry in list(function._entries):
            if isinstance(replay := entry.outcome, Replay) and any(
                call.operator is operator and argument in call.args for call in replay.custom_calls
            ):
                with function._lock:
                    function._entries.remove(entry)
                    replay.program.close()


def _why_unavailable() -> str | None:
    if _IS_TOO_OLD:
        return f"capturing needs torch {_OLDEST_TORCH} or later"
    if not kernels.may_use_llvm():
        return "capturing needs Numba, which is not in use"
    if (
        is_recording()
        or torch.compiler.is_compiling()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._is_tracing()
        or _saving_hooks(True) is not None
        or torch._C._is_any_autocast_enabled()
        or torch.is_anomaly_enabled()
        or torch._C._functorch.peek_interpreter_stack() is not None
        or torch.autograd.forward_ad._current_level >= 0
    ):
        return "it was called under another capture, a tracer, autocast or a transform of torch's"
    return None


def _default_devices() -> tuple[torch.device, ...]:
    """From `torch.set_default_device` and `with device`, which are function modes."""
    modes = torch.overrides._get_current_function_mode_stack()  # type: ignore[no-untyped-call]
    if any(type(mode).__module__ != "torch.utils._device" for mode in modes):
        raise RefusalError("it was called under a torch function mode")
    return tuple(mode.device for mode in modes)


@contextmanager
def preparing() -> Iterator[None]:
    """Counts towards `seconds_preparing`."""
    before, started = seconds_preparing(), time.perf_counter()
    try:
        yield
    finally:
        _preparation.seconds = before + time.perf_counter() - started


def seconds_preparing() -> float:
    """The time that this thread has spent recording and compiling."""
    return getattr(_preparation, "seconds", 0.0)
