"""What the collector of this process shares with the one for a cluster."""

from abc import ABC, abstractmethod
from typing import Any

from keelrl.collector._episodes import Episodes
from keelrl.collector._guard import OutlierGuard, warn_of_glitch
from keelrl.collector._masks import Masks
from keelrl.collector._tally import Tally
from keelrl.records import Rollout
from keelrl.specs import Spec


class RolloutSource(Tally, ABC):
    """Where a training loop gets its rollouts, in this process or from a cluster.

    Attributes:
        steps: Transitions collected so far, over all environments.
        episodes: Episodes that have ended.
    """

    _device: Any = None  # of the rollouts' tensors

    def __init__(self) -> None:
        super().__init__()
        self._replaces_outliers = True
        self._obs_spec: Spec | None = None  # a cluster's is given by the training loop
        self._guard: OutlierGuard | None = None
        self._guard_state: dict[str, Any] = {}  # loaded before there is a guard
        self._has_warned = False
        self._masks: Masks | None = None

    @property
    def mean_return(self) -> float | None:
        """The mean undiscounted return of the last 100 episodes, or None before one has ended."""
        recent = self._recent.returns
        return sum(recent) / len(recent) if recent else None

    def collect(self, *, uniform: bool = False) -> Rollout:
        """Take `rollout_steps` steps in each environment.

        Args:
            uniform: Draw random actions from the action spec instead of asking the policy, as in
                an off-policy warm-up. `raw_action` is then zero. A masked policy's are legal.

        Returns:
            A `Rollout` whose arrays are `[rollout_steps, num_envs, ...]`. The next call
                overwrites them, so copy what you want to keep. If the environments have a
                `device`, they are tensors on it, and only the end of this call waits for it.

        Raises:
            DivergedError: The policy gave NaN actions.
            EnvError: An environment's result does not fit its spec, or is not finite.

        Warns:
            RuntimeWarning: Once, when an outlier has been replaced, or no action was legal.
        """
        rollout = self._collect_unsettled(uniform)
        self._settle()
        return rollout

    def state_dict(self) -> dict[str, Any]:
        guard_state = self._guard.state_dict() if self._guard else self._guard_state
        return super().state_dict() | ({"guard": guard_state} if guard_state else {})

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._guard, self._guard_state = None, state.get("guard", {})

    def _collect_unsettled(self, uniform: bool) -> Rollout:
        rollout, ended = self._collect_screened(uniform)
        if self._masks:
            self._masks.warn_if_empty(rollout.obs, lambda _, env: f"Environment {env}")
        self._count(len(rollout.reward), rollout.reward.shape[1], ended)
        return rollout

    def _collect_screened(self, uniform: bool) -> tuple[Rollout, Episodes]:
        """A cluster's rollouts are screened as they arrive, so the scales outlive an actor."""
        rollout, ended = self._collect(uniform)
        self._make_guard(rollout.reward.shape[1])
        if self._guard:
            self._guard.screen_rollout(rollout)
        return rollout, ended

    def _make_guard(self, num_envs: int, *, screens_reward: bool = True) -> None:
        if self._guard is None and self._replaces_outliers and self._obs_spec is not None:
            self._guard = OutlierGuard(self._obs_spec, num_envs, screens_reward=screens_reward)
            self._guard.load_state_dict(self._guard_state)

    def _keep_outliers(self) -> None:
        self._replaces_outliers, self._guard, self._guard_state = False, None, {}

    def _count(self, rows: int, num_envs: int, ended: Episodes) -> None:
        self._count_episodes(ended)
        self._count_steps(rows * num_envs)
        if self._guard and not self._has_warned and (outlier := self._guard.outlier()):
            self._has_warned = True
            step = self._steps_of_each(num_envs) - outlier.steps_since
            num_envs *= self._learners.count
            in_run = f" (step {step * num_envs:,} of the run)" if num_envs > 1 else ""
            warn_of_glitch(outlier, f"Environment {outlier.env}, at step {step:,}{in_run}")

    @abstractmethod
    def _collect(self, uniform: bool) -> tuple[Rollout, Episodes]:
        """A rollout, and the episodes that ended in it."""
