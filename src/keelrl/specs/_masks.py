"""Action masks: how an observation says which discrete actions are legal.

A mask has one entry for each value of each discrete part of the action, side by side, as the logits
lie. It is one array, or a dict or tuple whose leaves make up that array in order.
"""

from itertools import accumulate

import numpy as np

from keelrl import tree
from keelrl.records import Array
from keelrl.specs._base import Spec
from keelrl.specs._composite import leaf_specs
from keelrl.specs._leaves import DiscreteLeaf
from keelrl.tree import Tree

MASK = "action_mask"


def discrete_sizes(action_spec: Spec) -> list[int]:
    """The number of values of each discrete part of an action."""
    leaves = (x for x in tree.leaves(leaf_specs(action_spec)) if isinstance(x, DiscreteLeaf))
    ranges = (np.ravel(leaf.high.astype(np.int64) - leaf.low + 1) for leaf in leaves)
    return [int(size) for sizes in ranges for size in sizes]


def mask_frames(obs_spec: Spec, action_spec: Spec) -> int | None:
    """None if the observations hold no mask that fits the actions.

    It is 0 for a plain mask, and otherwise the number of frames in a stack of masks.
    """
    parts = leaf_specs(obs_spec)
    if not isinstance(parts, dict) or MASK not in parts:
        return None
    shapes = [leaf.shape for leaf in tree.leaves(parts[MASK])]
    if len({shape[:-1] for shape in shapes}) != 1 or any(len(s) not in (1, 2) for s in shapes):
        return None
    ends = list(accumulate(shape[-1] for shape in shapes))
    boundaries = list(accumulate(discrete_sizes(action_spec)))
    if ends[-1:] != boundaries[-1:] or not set(ends) <= set(boundaries):
        return None
    return int(shapes[0][0]) if len(shapes[0]) == 2 else 0


def joined_mask(obs: Tree, *, is_stacked: bool) -> Array:
    """The mask in arrays of observations, as booleans `[..., width]`. Of a stack, the newest."""
    joined: Array = np.concatenate(tree.leaves(obs[MASK]), -1) != 0
    return joined[..., -1, :] if is_stacked else joined
