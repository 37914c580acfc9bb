"""Environments that give or take tensors. This uses torch only if they have imported it."""

import copy
import sys
from abc import abstractmethod
from typing import Any

import numpy as np

from keelrl import tree
from keelrl._arrays import is_tensor, to_numpy
from keelrl.envs._base import Env
from keelrl.envs._normalizers import layers
from keelrl.errors import EnvError
from keelrl.records import Step
from keelrl.tree import Tree

RESET_AGAIN = (
    "The environment refused its first action and was reset again, so the first step does not "
    "follow from the first observation."
)
_CONVERTERS = ("NumpyToTorch", "JaxToTorch")  # by name, since importing them imports torch


class PythonEnv(Env):
    """A batch of users' own environments, whose values become NumPy arrays.

    One that gives tensors may want its actions as tensors or as arrays, and nothing declares
    which. So if its first step raises, it is reset again, and gets the other form from then on.
    """

    def __init__(self, *arguments: Any, outermost: Any) -> None:
        super().__init__(*arguments)
        self._device: Any = None  # of its observations, once one has been a tensor
        self._takes_tensors: bool | None = None  # until a step has shown it
        self._start: tuple[list[int] | None, Tree] | None = None  # of the reset before that step
        self._has_converter = converter_in(outermost) is not None

    @abstractmethod
    def _reset_all(self, seeds: list[int] | None) -> Tree: ...

    @abstractmethod
    def _step_all(self, actions: Tree) -> Step: ...

    def _reset(self, seeds: list[int] | None) -> Tree:
        obs = self._reset_all(seeds)
        if self._device is not None and self._takes_tensors is None:
            self._start = seeds, tree.copy(obs)
        return obs

    def _step(self, actions: Tree) -> Step:
        if self._start is None:
            return self._step_as(self._takes_tensors, actions)
        (seeds, obs), self._start = self._start, None
        try:
            return self._step_as(self._has_converter, actions)
        except EnvError:
            raise
        except Exception as error:
            has_same_start = are_equal(self._reset_all(seeds), obs)
            try:
                step = self._step_as(not self._has_converter, actions)
            except Exception:
                raise error from None
        if not has_same_start:
            self._warn(
                "action form",
                f"{RESET_AGAIN} Let it take NumPy actions, by calling torch.as_tensor on them, or "
                "reset it with a seed.",
            )
        return step

    def _step_as(self, tensors: bool | None, actions: Tree) -> Step:
        actions = tree.copy(actions)  # an environment may clip its action in place
        if tensors:
            as_tensor = sys.modules["torch"].as_tensor
            actions = tree.map_leaves(lambda leaf: as_tensor(leaf, device=self._device), actions)
        step = self._step_all(actions)
        self._takes_tensors = tensors
        return step

    def _cast(self, obs: Tree, batch: tuple[int, ...], env: int | None) -> Tree:
        """A checked observation, which may share memory with the one that was given."""
        try:
            return self.obs_spec.cast(tree.map_leaves(self._array, obs), batch, name="obs")
        except (TypeError, ValueError) as error:
            raise self._env_error(env, error) from None

    def _array(self, leaf: Any) -> Any:
        if is_tensor(leaf):
            self._device = leaf.device
        return to_numpy(leaf)


def converter_in(env: Any) -> Any:
    """The wrapper of Gymnasium's that turns its values into tensors, or None."""
    pairs = ((layer, each) for layer in layers(env) for each in type(layer).__mro__)
    return next((layer for layer, each in pairs if each.__name__ in _CONVERTERS), None)


def copied(value: Any) -> Any:
    """A copy, of the same types, of whatever an environment may give."""
    if type(value) is np.ndarray and value.dtype != object:
        return value.copy()
    if type(value) is dict:
        return {key: copied(part) for key, part in value.items()}
    if isinstance(value, (int, float, np.number)):
        return value
    if is_tensor(value):
        return value.detach().clone()
    if type(value) in (tuple, list):
        return type(value)(map(copied, value))
    if type(value) is np.ndarray:
        return np.frompyfunc(copied, 1, 1)(value)
    return copy.deepcopy(value)


def are_equal(first: Tree, second: Tree, rows: Any = ...) -> bool:
    """Whether two observations hold the same values, in those rows of a batch."""
    left, right = (
        [np.asarray(to_numpy(leaf)) for leaf in tree.leaves(each)] for each in (first, second)
    )
    return len(left) == len(right) and all(
        a.shape == b.shape and np.array_equal(a[rows], b[rows], equal_nan=a.dtype.kind == "f")
        for a, b in zip(left, right, strict=True)
    )
