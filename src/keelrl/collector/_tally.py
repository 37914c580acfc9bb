"""The count of steps and episodes that every kind of collector keeps."""

from typing import Any

from keelrl.collector._episodes import Episodes
from keelrl.nn import active_learners

_SAVED = "steps", "episodes", "recent_returns", "recent_lengths", "recent_infos"


class Tally:
    """With several learners it counts over all of them.

    Attributes:
        steps: Steps so far, over all environments.
        episodes: Episodes that had ended by the last `_settle`.
    """

    def __init__(self) -> None:
        self.steps = self.episodes = 0
        self._learners = active_learners.get()
        self._metrics: dict[str, float] = {}  # the latest of a simulator's or a cluster's own
        self._recent, self._new = Episodes(), Episodes()
        self._means: dict[str, float] = {}  # of the recent episodes

    def state_dict(self) -> dict[str, Any]:
        recent = self._recent
        known: dict[str, Any] = {"recent_lengths": recent.lengths, "recent_infos": recent.infos}
        return {
            "steps": self.steps,
            "episodes": self.episodes,
            "recent_returns": list(recent.returns),
            **{name: list(values) for name, values in known.items() if values},
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.steps, self.episodes = state["steps"], state["episodes"]
        self._recent = Episodes(self.episodes, *(list(state.get(name, ())) for name in _SAVED[2:]))
        self._means = self._recent.means()

    @staticmethod
    def _for_other_envs(state: dict[str, Any]) -> dict[str, Any]:
        """What is left of a `state_dict` when the environments are shared out anew."""
        return {name: state[name] for name in _SAVED if name in state}

    def _to_log(self, of_update: dict[str, float] | None = None) -> dict[str, float]:
        """An algorithm or a simulator keeps a `mean_length` of its own."""
        own = (of_update or {}) | self._metrics
        return own | self._means | own

    def _count_steps(self, steps: int) -> None:
        self.steps += steps * self._learners.count

    def _steps_of_each(self, num_envs: int) -> int:
        """The steps that each of this learner's environments has taken."""
        return self.steps // (num_envs * self._learners.count)

    def _count_episodes(self, ended: Episodes) -> None:
        self._new.extend(ended)

    def _settle(self) -> None:
        """Bring the totals up to date. It waits for any device, and for the other learners."""
        before = self.episodes
        for ended in self._learners.gather(self._new):
            self._recent.extend(ended)
            self.episodes += ended.count
        if self.episodes > before:
            self._new, self._means = Episodes(), self._recent.means()
