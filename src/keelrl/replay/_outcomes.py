"""The reward and the termination that a stored step would have had under another goal."""

import warnings
from dataclasses import dataclass

import numpy as np

from keelrl import tree
from keelrl.records import Array
from keelrl.replay._goal_functions import GoalFunction
from keelrl.replay._hindsight import ACHIEVED, DESIRED, Hindsight, goal_dict
from keelrl.replay._layout import REWARD_COLUMN, STATUS_COLUMN, TERMINAL, Column
from keelrl.replay._storage import Storage
from keelrl.specs import Spec
from keelrl.tree import Tree

_TOLERANCE = 1e-4  # an environment may work in float64, and report its goals in float32
_LOWEST = float(np.finfo(np.float32).min)


@dataclass(slots=True)
class Evidence:
    """What the real steps have shown. It outlasts their rows, so it is saved with them.

    Attributes:
        best_continuing: The highest `compute_reward` of a step that did not terminate.
        best_terminal: The highest of a step that did.
        has_other_rewards: Some step's reward was not `compute_reward`'s.
        has_doubtful_ends: Some step's termination, or lack of one, has been warned of.
    """

    best_continuing: float = _LOWEST
    best_terminal: float = _LOWEST
    has_other_rewards: bool = False
    has_doubtful_ends: bool = False


class Outcomes:
    """What the real goal does not explain, such as a crash and its penalty, holds for any goal."""

    def __init__(self, hindsight: Hindsight, storage: Storage, goal_spec: Spec) -> None:
        self._storage = storage
        columns = goal_dict(storage.layout.obs_columns)
        self._achieved, self._desired = (
            tree.map_leaves(Column.newest_frame, columns[key]) for key in (ACHIEVED, DESIRED)
        )
        self._reward = GoalFunction(hindsight.compute_reward, "compute_reward", goal_spec)
        self._terminated = None
        if (terminated := hindsight.compute_terminated) is not None:
            self._terminated = GoalFunction(terminated, "compute_terminated", goal_spec)
        self.evidence = Evidence()

    def achieved_at(self, slots: Array) -> Tree:
        return self._storage.gather(self._achieved, slots)

    def under(self, goals: Tree, slots: Array, ended: Array) -> tuple[Array, Array]:
        """The reward of each of these transitions, and whether it terminates.

        `ended` says which of them really did.
        """
        storage = self._storage
        achieved = storage.gather(self._achieved, slots, is_next=True)
        reward = self._reward(achieved, goals, len(slots))
        terminated = self._ends_at(achieved, goals, reward)
        if len(in_doubt := (ended > terminated).nonzero()[0]):
            terminated[in_doubt] = ~self._ends_at(*self._real(slots[in_doubt]))
        if self.evidence.has_other_rewards:
            stored, (_, _, real) = storage.gather(REWARD_COLUMN, slots), self._real(slots)
            reward += np.where(_differ(stored, real), stored - real, 0)
        return reward, terminated

    def examine(self, slots: Array) -> None:
        """Hold the functions to these real transitions, and learn from their ends."""
        evidence, stored = self.evidence, self._storage.gather(REWARD_COLUMN, slots)
        achieved, desired, reward = self._real(slots)
        if not evidence.has_other_rewards and (differs := _differ(stored, reward)).any():
            evidence.has_other_rewards, row = True, differs.argmax()
            _warn(
                f"A step's reward was {stored[row]:g}, but compute_reward gives {reward[row]:g} "
                "for its goals. Hindsight adds each step's difference to its new reward, which is "
                "right for a term that does not depend on the goal, such as a cost of acting. If "
                "rewards are scaled or reshaped instead, or a wrapper changes the goals, define a "
                "compute_reward that gives what step does."
            )

        ended = self._storage.gather(STATUS_COLUMN, slots) == TERMINAL
        evidence.best_continuing = float(reward[~ended].max(initial=evidence.best_continuing))
        evidence.best_terminal = float(reward[ended].max(initial=evidence.best_terminal))
        if not evidence.has_doubtful_ends and (
            doubt := self._doubt(achieved, desired, reward, ended)
        ):
            evidence.has_doubtful_ends = True
            _warn(doubt)

    def _doubt(self, achieved: Tree, desired: Tree, reward: Array, ended: Array) -> str | None:
        if self._terminated is not None:
            if (self._ends_at(achieved, desired, reward) & ~ended).any():
                return (
                    "compute_terminated is true for a step that did not terminate, so relabelled "
                    "episodes end where real ones go on. Make it agree with step."
                )
        elif ended.any():
            goals, earned = tree.take(desired, ended), reward[ended]
            is_plain_success = ~_differ(earned, self._reward(goals, goals, len(earned)))
            if not (is_plain_success & (earned > self.evidence.best_continuing)).all():
                return (
                    "An episode terminated, and with no compute_terminated, hindsight cannot be "
                    "sure whether its goal was the reason. It takes a reward that is higher than "
                    "that of any step that went on for a success, and keeps other terminations "
                    "under every goal. To be exact, define "
                    "compute_terminated(achieved_goal, desired_goal, info)."
                )
        return None

    def _ends_at(self, achieved: Tree, desired: Tree, reward: Array) -> Array:
        """Whether these goals end an episode, given what `compute_reward` makes of them."""
        if self._terminated is not None:
            return self._terminated(achieved, desired, len(reward)).astype(np.bool_)
        if self.evidence.best_terminal <= self.evidence.best_continuing:
            return np.zeros(len(reward), np.bool_)
        return reward > self.evidence.best_continuing

    def _real(self, slots: Array) -> tuple[Tree, Tree, Array]:
        """What these transitions achieved, their real goals, and `compute_reward` of the two."""
        storage, count = self._storage, len(slots)
        achieved, desired = storage.gather((self._achieved, self._desired), slots, is_next=True)
        reward, stored = (
            self._reward(achieved, desired, count),
            storage.gather(REWARD_COLUMN, slots),
        )
        if (differs := _differ(stored, reward)).any():
            # A task that moves its goal may show the next one in the step that pays for the last.
            earlier = storage.gather(self._desired, slots)
            for_earlier = self._reward(achieved, earlier, count)
            moved = differs & ~_differ(stored, for_earlier)
            tree.put(desired, moved, tree.take(earlier, moved))
            reward[moved] = for_earlier[moved]
        return achieved, desired, reward


def _differ(one: Array, other: Array) -> Array:
    differs: Array = np.abs(one - other) > _TOLERANCE * (1 + np.abs(other))
    return differs


def _warn(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=2)
