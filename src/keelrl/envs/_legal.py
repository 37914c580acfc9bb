"""Random actions that obey the mask in the observation."""

import numpy as np

from keelrl import tree
from keelrl.records import Array
from keelrl.specs import DiscreteLeaf, Spec, discrete_sizes, joined_mask, leaf_specs, mask_frames
from keelrl.tree import Tree


def legal_actions(
    obs_spec: Spec, action_spec: Spec, obs: Tree, count: int, rng: np.random.Generator
) -> Tree:
    """Uniform over the legal actions of `count` observations, or over all if none is legal."""
    actions = action_spec.sample(count, rng=rng)
    if not (masks := part_masks(obs_spec, action_spec, obs)):
        return actions
    choices = (np.argmax(mask + rng.random(mask.shape), -1) for mask in masks)
    for spec, leaf in zip(tree.leaves(leaf_specs(action_spec)), tree.leaves(actions), strict=True):
        if isinstance(spec, DiscreteLeaf):
            offsets = np.stack([next(choices) for _ in range(spec.low.size)], -1)
            leaf[...] = spec.low + offsets.reshape(leaf.shape)
    return actions


def part_masks(obs_spec: Spec, action_spec: Spec, obs: Tree) -> list[Array]:
    """The mask `[count, size]` of each discrete part of the action. Empty if there is none."""
    if (frames := mask_frames(obs_spec, action_spec)) is None:
        return []
    boundaries = np.cumsum(discrete_sizes(action_spec))[:-1]
    return np.split(joined_mask(obs, is_stacked=frames > 0), boundaries, -1)
