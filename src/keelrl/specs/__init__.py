"""Specs describe observations and actions. They allocate, check, sample and serialize."""

from keelrl.specs._base import Spec
from keelrl.specs._composite import (
    Composite,
    as_spec,
    first_difference,
    leaf_specs,
    nbytes_of,
    nearest_to_zero,
)
from keelrl.specs._json import from_json
from keelrl.specs._leaves import Box, Discrete, DiscreteLeaf, Leaf, MultiBinary, MultiDiscrete
from keelrl.specs._masks import MASK, discrete_sizes, joined_mask, mask_frames
from keelrl.specs._stacks import frame_spec, is_shaped_as_stacks, stacked_spec

__all__ = [
    "Box",
    "Composite",
    "Discrete",
    "MultiBinary",
    "MultiDiscrete",
    "Spec",
    "as_spec",
    "from_json",
]
