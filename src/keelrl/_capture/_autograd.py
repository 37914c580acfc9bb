"""What a recording must know of autograd: which graphs are used up, and what runs in a backward."""

from collections.abc import Callable, Iterator
from types import FunctionType
from typing import Any

import torch
from torch import Tensor

from keelrl._capture._trace import find

_SPENT = "keelrl.spent"


def _without_overrides(function: Any) -> Callable[..., Any]:
    """A copy that does not hand itself to a torch function mode, which may then stay in force."""
    checks = dict.fromkeys(("has_torch_function", "has_torch_function_unary"), lambda _: False)
    namespace = function.__globals__ | checks
    copy = FunctionType(
        function.__code__, namespace, None, function.__defaults__, function.__closure__
    )
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


# A mode is suspended inside a function that it handles, and these call hooks and users' formulas.
BACKWARD_PASSES = {
    function: _without_overrides(function)
    for function in (Tensor.backward, torch.autograd.backward, torch.autograd.grad)
}


def note_backward(roots: Any, options: dict[str, Any]) -> None:
    if not (options.get("retain_graph") or options.get("create_graph")):
        for root in find(Tensor, roots):
            if root.grad_fn is not None:
                root.grad_fn.metadata[_SPENT] = True


def is_spent(tensor: Tensor) -> bool:
    """Whether a backward pass or a step has used up a part of its graph."""
    return any(_SPENT in node.metadata or _lacks_its_tensors(node) for node in _nodes(tensor))


def _nodes(tensor: Tensor) -> Iterator[Any]:
    waiting: list[Any] = [tensor.grad_fn]
    seen = {None}
    while waiting:
        if (node := waiting.pop()) not in seen:
            seen.add(node)
            yield node
            waiting += [following for following, _ in node.next_functions]


def _lacks_its_tensors(node: Any) -> bool:
    try:
        for name in dir(node):
            if name.startswith(("_saved_", "saved_tensors")):
                getattr(node, name)
    except RuntimeError:  # freed, or changed since
        return True
    return False
