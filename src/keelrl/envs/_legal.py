"""Random actions that obey the mask in the observation."""

import numpy as np

from keelrl import tree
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


class LegalActions:
    """Reads the masks in observations that are known to hold them."""

    def __init__(self, obs_spec: Spec, action_spec: Spec) -> None:
        self._action_specs = leaf_specs(action_spec)
        self._is_stacked = bool(mask_frames(obs_spec, action_spec))
        self._starts = np.cumsum([0, *discrete_sizes(action_spec)[:-1]])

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


def legal_actions(
    obs_spec: Spec, action_spec: Spec, obs: Tree, count: int, rng: np.random.Generator
) -> Tree:
    """Uniform over the legal actions of `count` observations, or over all if none is legal."""
    if mask_frames(obs_spec, action_spec) is None:
        return action_spec.sample(count, rng=rng)
    return LegalActions(obs_spec, action_spec).random_actions(obs, rng)


def part_masks(obs_spec: Spec, action_spec: Spec, obs: Tree) -> list[Array]:
    """The mask `[count, size]` of each discrete part of the action. Empty if there is none."""
    if (frames := mask_frames(obs_spec, action_spec)) is None:
        return []
    boundaries = np.cumsum(discrete_sizes(action_spec))[:-1]
    return np.split(joined_mask(obs, is_stacked=frames > 0), boundaries, -1)
