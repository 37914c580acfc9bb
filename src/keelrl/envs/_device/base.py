"""The base of batches whose values are tensors, and stay on their device."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from keelrl import tree
from keelrl._arrays import is_tensor, to_device, to_numpy, usable_device
from keelrl.envs._base import Env
from keelrl.records import Step
from keelrl.specs import DiscreteLeaf, Leaf, Spec, leaf_specs
from keelrl.tree import Tree


class TensorEnv(Env):
    """Checks shapes and dtypes, but no value, since reading one would wait for the device.

    A collector checks the values of whole rollouts. A subclass passes each observation through
    `_own`, and each reward or flag through `_column`.
    """

    device: torch.device

    def __init__(self, obs_spec: Spec, action_spec: Spec, num_envs: int, device: Any) -> None:
        super().__init__(obs_spec, action_spec, num_envs)
        self.device = usable_device(device)
        self._obs_forms = _forms(obs_spec, num_envs, self.device)
        self._action_forms = _forms(action_spec, num_envs, self.device)

    def _checked_actions(self, actions: Tree) -> Tree:
        """A copy, since a simulator may clip its actions in place, or keep them."""
        if not all(map(is_tensor, tree.leaves(actions))):
            arrays = super()._checked_actions(tree.map_leaves(to_numpy, actions))
            return tree.map_leaves(partial(to_device, device=self.device), arrays)
        return _conformed(self._action_forms, actions, "actions")

    def _checked(self, step: Step) -> Step:
        if watch := self._key_watch:
            self._watch_keys(watch, ended=False)  # the host does not know
        return step

    def _require_finite(self, values: Tree, name: str) -> None:
        pass

    def _own(self, obs: Tree, name: str = "obs") -> Tree:
        """A checked copy, since a simulator may reuse its buffers. Other keys are left out."""
        try:
            return _conformed(self._obs_forms, obs, name)
        except (TypeError, ValueError) as error:
            raise self._env_error(None, error) from None

    def _column(self, name: str, values: Any, dtype: torch.dtype) -> Tensor:
        """A copy `[num_envs]` of rewards or flags, which may have a trailing axis of one."""
        column = torch.as_tensor(values).detach()
        if column.shape not in ((self.num_envs,), (self.num_envs, 1)):
            problem = f"{name} has shape {tuple(column.shape)}, not ({self.num_envs},)."
            raise self._env_error(None, problem)
        return column.reshape(self.num_envs).to(self.device, dtype, copy=True)


class _Form:
    """What the tensors of one leaf of a spec are like."""

    def __init__(self, spec: Leaf, num_envs: int, device: torch.device) -> None:
        self.spec, self.shape, self.device = spec, (num_envs, *spec.shape), device
        self.dtype = to_device(spec.zeros(0), device).dtype


def _forms(spec: Spec, num_envs: int, device: torch.device) -> Tree:
    return tree.map_leaves(lambda leaf: _Form(leaf, num_envs, device), leaf_specs(spec))


def _conformed(forms: Tree, values: Any, name: str) -> Tree:
    if not isinstance(forms, _Form):
        keys = list(forms if isinstance(forms, dict) else range(len(forms)))
        parts = (
            _conformed(forms[k], _part(values, k, name), tree.branch_name(name, k)) for k in keys
        )
        return dict(zip(keys, parts, strict=True)) if isinstance(forms, dict) else tuple(parts)
    if not isinstance(values, Tensor):
        raise TypeError(f"{name} is a {type(values).__name__}, where a tensor was expected.")
    if values.shape != forms.shape:
        raise ValueError(
            f"{name} has shape {tuple(values.shape)}, but a batch of {forms.spec} has "
            f"{forms.shape}."
        )
    if values.is_floating_point() and not forms.dtype.is_floating_point:
        kind = "discrete" if isinstance(forms.spec, DiscreteLeaf) else str(forms.spec.dtype)
        raise TypeError(f"{name} holds floats, but {forms.spec} is {kind}. Give integers.")
    return values.detach().to(
        forms.device, forms.dtype, copy=True, memory_format=torch.contiguous_format
    )


def _part(values: Any, key: str | int, name: str) -> Any:
    if not isinstance(values, Tensor):
        try:
            return values[key]
        except (LookupError, TypeError):
            pass
    raise ValueError(f"{tree.branch_name(name, key)} is missing. Nest {name} as its space is.")
