"""Windows of consecutive rows, in which a recurrent network meets each transition of a batch."""

import numpy as np

from keelrl import tree
from keelrl._arrays import namespace
from keelrl.records import Array, Batch, Context
from keelrl.replay._relabelling import REAL, Relabeller
from keelrl.replay._rings import Rings
from keelrl.replay._samplers import Picker
from keelrl.tree import Tree


class Windows:
    """A draw of `count` windows, which may run across the ends of episodes and of their rings.

    Each has `burn_in` steps, then `length` places for transitions, and then `n_step` more steps
    for the last of those to bootstrap from. All but `relabel` serves arrays and tensors alike.

    Attributes:
        slots: Of each step's observation, `[window, step]`. Where a step has none, a real one
            stands in, so that a network never meets a value outside its spec.
        starts: Where the state must be cleared, `[window, step]`. That is also at the oldest
            stored step of an episode whose beginning is gone.
        is_real: Which places hold a transition, `[window, place]`.
        positions: For each place: itself, or else its window's first real one.
        row_slots: The transitions at those positions, along one axis.
    """

    def __init__(
        self, storage: Rings, picker: Picker, count: int, length: int, burn_in: int, n_step: int
    ) -> None:
        self._storage, self._burn_in = storage, burn_in
        rings, firsts = picker.pick_windows(count, length)
        # With one row more in front, which tells whether the first step is a start.
        slots, is_transition = storage.span(
            rings, firsts - burn_in - 1, 1 + burn_in + length + n_step
        )
        follows, is_transition, slots = is_transition[:, :-1], is_transition[:, 1:], slots[:, 1:]
        places = slice(burn_in, burn_in + length)
        self.starts, self.is_real = ~follows, is_transition[:, places]
        where = namespace(slots).where
        first_real = (1 * self.is_real).argmax(1)  # torch has no argmax of booleans
        stand_ins = slots[storage.arange(count), burn_in + first_real][:, None]
        self.slots = where(follows | is_transition, slots, stand_ins)
        self.positions = where(self.is_real, storage.arange(length), first_real[:, None])
        self.row_slots = where(self.is_real, slots[:, places], stand_ins).ravel()
        self._weights = picker.window_weights(slots[:, places], self.is_real)
        self._goals: tuple[Relabeller, Array] | None = None

    def relabel(self, batch: Batch, relabeller: Relabeller, gamma: float) -> None:
        """Give all of an episode's steps in a window one goal, from after its last row there."""
        count, steps = self.slots.shape
        episodes = self.starts.cumsum(1) + (steps + 1) * np.arange(count)[:, None]
        of_rows = np.take_along_axis(episodes, self._burn_in + self.positions, 1).ravel()
        is_last = self.is_real.copy()
        is_last[:, :-1] &= ~self.is_real[:, 1:]
        lasts = is_last.ravel().nonzero()[0]
        goal_slots = np.full(count * (steps + 1), REAL)
        goal_slots[of_rows[lasts]] = relabeller.choose_goals(self.row_slots[lasts])
        relabeller.relabel(batch, self.row_slots, goal_slots[of_rows], gamma)
        self._goals = relabeller, goal_slots[episodes]

    def around(self, batch: Batch) -> Batch:
        """Put the observations of `batch`, which was read at `row_slots`, in their windows."""
        # Padding counts for nothing, and a mean over all rows is the mean over the real ones.
        scale = len(self.row_slots) / namespace(self.is_real).count_nonzero(self.is_real)
        batch.weight[:] = (self.is_real * (scale * self._weights[:, None])).ravel()
        # One window for both, so that an algorithm can join them, as CrossQ does.
        steps = {"window": self._steps(slice(self._burn_in, None))}
        if self._burn_in:
            steps["burn_in"] = self._steps(slice(self._burn_in))
        later = self.positions + batch.steps.reshape(self.positions.shape)
        batch.obs = Context(steps, obs=batch.obs, positions=self.positions)
        batch.next_obs = Context(steps, obs=batch.next_obs, positions=later)
        return batch

    def _steps(self, part: slice) -> dict[str, Tree]:
        obs = self._storage.gather(self._storage.layout.obs_columns, self.slots[:, part])
        if self._goals:
            relabeller, goal_slots = self._goals
            relabeller.put_goals(obs, goal_slots[:, part])
        return {"obs": obs, "starts": tree.copy(self.starts[:, part])}
