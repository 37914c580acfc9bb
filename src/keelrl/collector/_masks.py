"""Action masks on the host: random legal actions, and masks that allow none."""

import warnings
from collections.abc import Callable

import numpy as np

from keelrl import tree
from keelrl.nn import Policy
from keelrl.records import Array
from keelrl.specs import (
    DiscreteLeaf,
    Leaf,
    Spec,
    discrete_sizes,
    joined_mask,
    leaf_specs,
    mask_frames,
)
from keelrl.tree import Tree


class Masks:
    """Reads the masks in observations that are known to hold them."""

    def __init__(self, obs_spec: Spec, action_spec: Spec) -> None:
        self._action_specs = leaf_specs(action_spec)
        self._is_stacked = bool(mask_frames(obs_spec, action_spec))
        self._starts = np.cumsum([0, *discrete_sizes(action_spec)[:-1]])
        self._has_warned = False

    @classmethod
    def of(cls, policy: Policy) -> "Masks | None":
        return cls(policy.obs_spec, policy.action_spec) if policy._traits.masked else None

    def random_actions(self, obs: Tree, rng: np.random.Generator) -> Tree:
        """Uniform among the legal ones, or among all where none is legal."""
        legal = joined_mask(obs, is_stacked=self._is_stacked)
        scores = iter(np.split(rng.random(legal.shape) + legal, self._starts[1:], -1))

        def draw(spec: Leaf) -> Tree:
            if not isinstance(spec, DiscreteLeaf):
                return spec.sample(len(legal), rng=rng)
            drawn = np.stack([next(scores).argmax(-1) for _ in range(spec.low.size)], -1)
            return (drawn.reshape(-1, *spec.shape) + spec.low).astype(spec.dtype)

        return tree.map_leaves(draw, self._action_specs)

    def allow(self, obs: Tree, action: Tree) -> Array:
        """Whether each of a batch of actions is legal."""
        legal = joined_mask(obs, is_stacked=self._is_stacked)
        pairs = zip(tree.leaves(self._action_specs), tree.leaves(action), strict=True)
        values = [
            (leaf.astype(np.int64) - spec.low.astype(np.int64)).reshape(len(legal), -1)
            for spec, leaf in pairs
            if isinstance(spec, DiscreteLeaf)
        ]
        chosen = np.take_along_axis(legal, np.concatenate(values, 1) + self._starts, 1)
        allowed: Array = (chosen | ~np.logical_or.reduceat(legal, self._starts, -1)).all(1)
        return allowed

    def warn_if_empty(self, obs: Tree, who: Callable[..., str]) -> None:
        """`who` names whoever had to act, from the index of their observation."""
        if self._has_warned:
            return
        legal = joined_mask(obs, is_stacked=self._is_stacked)
        has_choice: Array = np.logical_or.reduceat(legal, self._starts, -1)
        if not has_choice.all():
            self._has_warned = True
            warnings.warn(
                f"{who(*np.argwhere(~has_choice)[0, :-1])} had to act, but its mask allows no "
                "action. Wherever that happens, every action counts as legal. End the episode "
                "there, or allow an action such as passing.",
                RuntimeWarning,
                stacklevel=4,
            )
