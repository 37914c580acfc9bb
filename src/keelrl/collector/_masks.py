"""Action masks on the host: actions that they rule out, and masks that allow none."""

import warnings
from collections.abc import Callable

import numpy as np

from keelrl import tree
from keelrl.envs import LegalActions
from keelrl.nn import Policy
from keelrl.records import Array
from keelrl.specs import (
    DiscreteLeaf,
    Spec,
    joined_mask,
)
from keelrl.tree import Tree


class Masks(LegalActions):
    """Also checks actions against the masks, and the masks themselves."""

    def __init__(self, obs_spec: Spec, action_spec: Spec) -> None:
        super().__init__(obs_spec, action_spec)
        self._has_warned = False

    @classmethod
    def of(cls, policy: Policy) -> "Masks | None":
        return cls(policy.obs_spec, policy.action_spec) if policy._traits.masked else None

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
            warn_of_empty_mask(who(*np.argwhere(~has_choice)[0, :-1]))


def warn_of_empty_mask(who: str) -> None:
    warnings.warn(
        f"{who} had to act, but its mask allows no action. Wherever that happens, every action "
        "counts as legal. End the episode there, or allow an action such as passing.",
        RuntimeWarning,
        stacklevel=5,
    )
