"""Finds the modules and optimizers among an algorithm's attributes."""

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from keelrl.nn import Learners, Normalizer, ObsNormalizers, Optimizer, Policy, to_array

_NOT_STATE = {"config", "obs_spec", "action_spec", "device", "_updater"}
_DEEPEST = 16  # containers within containers; one that holds itself would never end


def attributes_of(algorithm: object) -> dict[str, Any]:
    return {name: value for name, value in vars(algorithm).items() if name not in _NOT_STATE}


@dataclass(frozen=True)
class Parts:
    """Each under the first path that leads to it, such as "critics" or "ensemble.3".

    Attributes:
        trained: The modules with a weight that an optimizer holds, which leaves out targets.
    """

    modules: dict[str, nn.Module]
    optimizers: dict[str, Any]
    trained: list[nn.Module]

    @classmethod
    def of(cls, algorithm: object) -> "Parts":
        found: dict[int, tuple[str, Any]] = {}
        for name, value in sorted(attributes_of(algorithm).items(), key=lambda a: a[0] != "policy"):
            for path, part in leaves_within(value, name):
                if isinstance(part, (nn.Module, Optimizer, torch.optim.Optimizer)):
                    found.setdefault(id(part), (path, part))
        modules = {path: p for path, p in found.values() if isinstance(p, nn.Module)}
        optimizers = {path: p for path, p in found.values() if not isinstance(p, nn.Module)}
        learning = {id(weight) for each in optimizers.values() for weight in weights_in(each)}
        trained = [
            module
            for module in modules.values()
            if any(id(weight) in learning for weight in module.parameters())
        ]
        return cls(modules, optimizers, trained)

    def join(self, learners: Learners) -> None:
        """Take the first learner's weights, and have torch's optimizers see the mean gradient."""
        optimizers = self.optimizers.values()
        states = (module.state_dict().values() for module in self.modules.values())
        tensors = [*chain.from_iterable(states), *chain.from_iterable(map(weights_in, optimizers))]
        tensors = [t.detach() for t in tensors if isinstance(t, Tensor) and not is_lazy(t)]
        firsts = learners.gather(None if learners.rank else list(map(to_array, tensors)))
        for tensor, array in zip(tensors, firsts[0] or (), strict=True):
            tensor.copy_(torch.from_numpy(array))
        of_torch = (weights_in(each) for each in optimizers if not isinstance(each, Optimizer))
        learners.average_gradients_of(list(dict.fromkeys(chain.from_iterable(of_torch))))


def normalizers_in(parts: Parts) -> list[tuple[str, ObsNormalizers]]:
    return [
        (f"{path}.{name}", part)
        for path, module in parts.modules.items()
        for name, part in module.named_modules()
        if isinstance(part, ObsNormalizers)
    ]


def leader_of(path: str, policy: Policy) -> ObsNormalizers:
    """The policy's normalizers that those at `path` would be a copy of."""
    if path.endswith("_critic_view.normalizers"):
        return policy._critic_view.normalizers if policy._critic_view else ObsNormalizers()
    return policy.obs_normalizers


def all_normalizers(modules: Iterable[nn.Module]) -> list[Normalizer]:
    parts = (part for module in modules for part in module.modules())
    return [part for part in parts if isinstance(part, Normalizer)]


def buffers_in(modules: Iterable[nn.Module]) -> list[Tensor]:
    """Those of these very modules that a gradient step may change, as batch normalization does."""
    return [
        buffer
        for module in modules
        if not isinstance(module, Normalizer)
        for name, buffer in module.named_buffers(recurse=False)
        if name not in module._non_persistent_buffers_set
    ]


def leaves_within(value: Any, path: str, depth: int = 0) -> Iterator[tuple[str, Any]]:
    if isinstance(value, (dict, list, tuple, deque)) and depth < _DEEPEST:
        for key, part in value.items() if isinstance(value, dict) else enumerate(value):
            yield from leaves_within(part, f"{path}.{key}", depth + 1)
    else:
        yield path, value


def weights_in(optimizer: Optimizer | torch.optim.Optimizer) -> list[Tensor]:
    if isinstance(optimizer, Optimizer):
        return optimizer._parameters
    return [weight for group in optimizer.param_groups for weight in group["params"]]
