"""The count of steps and episodes that every kind of collector keeps."""

from collections import deque
from collections.abc import Sequence
from typing import Any

from keelrl.nn import active_learners

RECENT_EPISODES = 100


class Tally:
    """With several learners it counts over all of them.

    Attributes:
        steps: Steps so far, over all environments.
        episodes: Episodes that had ended by the last `_settle`.
    """

    def __init__(self) -> None:
        self.steps = self.episodes = 0
        self._learners = active_learners.get()
        self._metrics: dict[str, float] = {}  # the latest, to be logged
        self._recent_returns: deque[Any] = deque(maxlen=RECENT_EPISODES)
        self._new_returns: deque[Any] = deque(maxlen=RECENT_EPISODES)
        self._new_episodes = 0

    def state_dict(self) -> dict[str, Any]:
        recent = list(self._recent_returns)
        return {"steps": self.steps, "episodes": self.episodes, "recent_returns": recent}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.steps, self.episodes = state["steps"], state["episodes"]
        self._recent_returns = deque(state["recent_returns"], maxlen=RECENT_EPISODES)

    @staticmethod
    def _for_other_envs(state: dict[str, Any]) -> dict[str, Any]:
        """What is left of a `state_dict` when the environments are shared out anew."""
        return {name: state[name] for name in ("steps", "episodes", "recent_returns")}

    def _count_steps(self, steps: int) -> None:
        self.steps += steps * self._learners.count

    def _steps_of_each(self, num_envs: int) -> int:
        """The steps that each of this learner's environments has taken."""
        return self.steps // (num_envs * self._learners.count)

    def _count_episodes(self, returns: Sequence[Any], count: int | None = None) -> None:
        """`returns` may be only the latest of `count`."""
        self._new_returns.extend(returns[-RECENT_EPISODES:])
        self._new_episodes += len(returns) if count is None else count

    def _settle(self) -> None:
        """Bring the totals up to date. It waits for any device, and for the other learners."""
        for returns, count in self._learners.gather((self._new_returns, self._new_episodes)):
            self._recent_returns.extend(returns)
            self.episodes += count
        self._new_returns.clear()
        self._new_episodes = 0
