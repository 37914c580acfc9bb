"""The settings of hindsight replay, and where an observation keeps its goals."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np

from keelrl import tree
from keelrl._support import fraction, unknown_name
from keelrl.specs import Box, Leaf, Spec, leaf_specs
from keelrl.tree import Tree

STRATEGIES = ("future", "final")
OBSERVATION, ACHIEVED, DESIRED = _KEYS = "observation", "achieved_goal", "desired_goal"


@dataclass(frozen=True)
class Hindsight:
    """Hindsight experience replay (Andrychowicz et al. 2017, arXiv:1707.01495).

    A share of the sampled rows get a `desired_goal` that their episode went on to achieve, and the
    rewards and terminations that this goal would have brought. The stored rows never change.

    Both functions take `(achieved_goal, desired_goal, info)`, as those of a goal environment do.
    `info` is empty. They are called on whole batches if that gives each row its own result, and
    otherwise row by row.

    Attributes:
        compute_reward: The reward for a step that ends at `achieved_goal`.
        compute_terminated: Whether the episode ends there. Without it, that is inferred from the
            real episodes: once one has terminated on a higher reward than any step that went on,
            every such reward terminates.
        strategy: "future" takes what was achieved by the row's own step or a random later one of
            its episode. "final" takes what was achieved by the episode's last stored step.
        share: The probability that a row is relabelled.
    """

    compute_reward: Callable[[Any, Any, Any], Any]
    compute_terminated: Callable[[Any, Any, Any], Any] | None = None
    _: KW_ONLY
    strategy: str = "future"
    share: float = 0.8

    def __post_init__(self) -> None:
        for name in ("compute_reward", "compute_terminated"):
            function = getattr(self, name)
            if not callable(function) and (function is not None or name == "compute_reward"):
                raise TypeError(
                    f"{name} must be a function of (achieved_goal, desired_goal, info), such as "
                    f"env.unwrapped.{name}, but it is {function!r}."
                )
        if self.strategy not in STRATEGIES:
            raise ValueError(unknown_name("strategy", str(self.strategy), STRATEGIES))
        object.__setattr__(self, "share", fraction("share", self.share))


def goal_dict(obs: Tree) -> Tree:
    """The dict that holds the goals. Adding an action mask puts it under "observation"."""
    while isinstance(obs, dict) and DESIRED not in obs and isinstance(obs.get(OBSERVATION), dict):
        obs = obs[OBSERVATION]
    return obs


def require_goals(obs_spec: Spec) -> None:
    parts = goal_dict(leaf_specs(obs_spec))
    if missing := [key for key in _KEYS if not isinstance(parts, dict) or key not in parts]:
        raise ValueError(
            "hindsight needs observations that are dicts of observation, achieved_goal and "
            f"desired_goal, but {obs_spec} has no {' or '.join(missing)}. Use a goal environment "
            "without a wrapper that flattens it, or leave hindsight out."
        )
    achieved, desired = (dict(tree.named_leaves(parts[key], "")) for key in (ACHIEVED, DESIRED))
    if achieved.keys() != desired.keys() or not all(
        _fits(achieved[name], desired[name]) for name in achieved
    ):
        raise ValueError(
            f"hindsight puts an achieved_goal in the place of a desired_goal, but the first is "
            f"{parts[ACHIEVED]} and the second {parts[DESIRED]}. Give both the same space."
        )


def _fits(achieved: Leaf, desired: Leaf) -> bool:
    if achieved.shape != desired.shape:
        return False
    if isinstance(desired, Box) and desired.dtype.kind == "f":
        return True  # real goals often have narrower bounds, which no network relies on
    if isinstance(desired, Box) and np.can_cast(achieved.dtype, desired.dtype):
        return True
    is_within = (desired.low <= achieved.low) & (achieved.high <= desired.high)
    return achieved.dtype.kind != "f" and bool(is_within.all())
