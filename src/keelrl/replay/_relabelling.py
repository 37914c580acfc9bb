"""Hindsight as a view: it chooses new goals, and rewrites a batch that was read as usual."""

from dataclasses import asdict
from typing import Any

import numpy as np

from keelrl import tree
from keelrl.records import Array, Batch
from keelrl.replay._episode_ends import EpisodeEnds
from keelrl.replay._hindsight import (
    ACHIEVED,
    DESIRED,
    OBSERVATION,
    Hindsight,
    goal_dict,
    require_goals,
)
from keelrl.replay._outcomes import Evidence, Outcomes
from keelrl.replay._storage import Storage
from keelrl.specs import Composite, Spec, frame_spec
from keelrl.tree import Tree

REAL = -1  # in the place of a goal's slot: the row keeps its own goal


class Relabeller:
    """A new goal is named by the slot of the observation that achieved it."""

    def __init__(
        self, hindsight: Hindsight, storage: Storage, obs_spec: Spec, rng: np.random.Generator
    ) -> None:
        require_goals(obs_spec)
        self.hindsight, self._storage, self._rng = hindsight, storage, rng
        spec = obs_spec if storage.layout.stack == 1 else frame_spec(obs_spec)
        while isinstance(spec, Composite) and DESIRED not in spec.spaces:
            spec = spec[OBSERVATION]
        assert isinstance(spec, Composite)
        self._outcomes = Outcomes(hindsight, storage, spec[ACHIEVED])
        self._ends = EpisodeEnds(storage)

    def choose_goals(self, slots: Array) -> Array:
        """For each transition, a goal that it or a later step of its episode achieved, or REAL."""
        self._ends.catch_up(self._outcomes.examine)
        share, draws = self.hindsight.share, self._rng.random(len(slots))
        # Those from 1 - share up are relabelled, and are still uniform, so they also pick the goal.
        draws -= 1 - share
        if self.hindsight.strategy == "future" and share:
            return self._ends.later_slots(slots, draws / share)
        return self._ends.later_slots(slots, np.copysign(1, draws))

    def relabel(self, batch: Batch, slots: Array, goal_slots: Array, gamma: float) -> None:
        """Rewrite a flat batch that was read at `slots`."""
        if not len(rows := (goal_slots != REAL).nonzero()[0]):
            return
        goals = self._outcomes.achieved_at(goal_slots[rows])
        if batch.steps[batch.steps.argmax()] == 1:
            batch.reward[rows], terminated = self._outcomes.under(
                goals, slots[rows], batch.terminated[rows]
            )
            batch.terminated[rows], batch.discount[rows] = (
                terminated,
                np.where(terminated, 0, gamma),
            )
        else:
            self._sum_returns(batch, rows, slots[rows], goals, gamma)
        self._put(batch.obs, rows, goals)
        self._put(batch.next_obs, rows, goals)

    def put_goals(self, obs: Tree, goal_slots: Array) -> None:
        """Rewrite observations whose leading axes are those of `goal_slots`."""
        is_new = goal_slots != REAL
        self._put(obs, is_new, self._outcomes.achieved_at(goal_slots[is_new]))

    def with_both_goals(self, obs: Tree) -> Tree:
        """`obs` twice along a new first axis, the second time with the goals that it achieved."""
        both = tree.map_leaves(lambda leaf: np.array([leaf, leaf]), obs)
        tree.put(goal_dict(both)[DESIRED], 1, goal_dict(obs)[ACHIEVED])
        return both

    def state_dict(self) -> dict[str, Any]:
        return asdict(self._outcomes.evidence)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Called once the storage has been loaded. An empty state is that of a plain buffer."""
        self._outcomes.evidence = Evidence(**state)
        self._ends = EpisodeEnds(self._storage)

    def _sum_returns(
        self, batch: Batch, rows: Array, slots: Array, goals: Tree, gamma: float
    ) -> None:
        """The real steps are all that are stored, but a new goal may end the sum sooner."""
        storage, steps = self._storage, batch.steps[rows]
        ahead = np.arange(steps.max())
        is_stored = ahead < steps[:, None]
        row, step = is_stored.nonzero()
        reward, ends = np.zeros(is_stored.shape), np.zeros_like(is_stored)
        reward[is_stored], ends[is_stored] = self._outcomes.under(
            tree.take(goals, row),
            storage.ahead(slots[row], step),
            batch.terminated[rows[row]] & (step == steps[row] - 1),
        )
        terminated = ends.any(1)
        taken = np.where(terminated, ends.argmax(1) + 1, steps)
        batch.reward[rows] = (reward * gamma**ahead * (ahead < taken[:, None])).sum(1)
        batch.discount[rows] = gamma**taken * ~terminated
        batch.terminated[rows], batch.steps[rows] = terminated, taken
        if len(cut := (taken < steps).nonzero()[0]):
            lasts = storage.ahead(slots[cut], taken[cut])
            tree.put(batch.next_obs, rows[cut], storage.gather(storage.layout.obs_columns, lasts))

    def _put(self, obs: Tree, index: Array, goals: Tree) -> None:
        if self._storage.layout.stack > 1:  # every frame of a stack shows the same goal
            goals = tree.take(goals, (slice(None), None))
        tree.put(goal_dict(obs)[DESIRED], index, goals)
