"""The collector of this process, and what it shares with the one for a cluster."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from keelrl import tree
from keelrl._random import derive_seed
from keelrl._support import score_text, whole_number
from keelrl.collector._acting import ActionSampler, CompiledSteps, raw_action_like
from keelrl.collector._guard import OutlierGuard, warn_of_glitch
from keelrl.collector._masks import Masks
from keelrl.envs import RESTARTED, CompiledEnv, Env
from keelrl.nn import Policy, require_fit
from keelrl.records import Array, Rollout, RolloutInContext, Step
from keelrl.specs import Spec

RECENT_EPISODES = 100
LIVES = "lives"  # the info key


class RolloutSource(ABC):
    """Where a training loop gets its rollouts, in this process or from a cluster.

    Attributes:
        steps: Transitions collected so far, over all environments.
        episodes: Episodes that have ended.
    """

    def __init__(self) -> None:
        self.steps = 0
        self.episodes = 0
        self._metrics: dict[str, float] = {}  # of the last rollout, to be logged
        self._recent_returns: deque[float] = deque(maxlen=RECENT_EPISODES)
        self._replaces_outliers = True
        self._obs_spec: Spec | None = None  # a cluster's is given by the training loop
        self._guard: OutlierGuard | None = None
        self._guard_state: dict[str, Any] = {}  # loaded before there is a guard
        self._has_warned = False
        self._masks: Masks | None = None

    @property
    def mean_return(self) -> float | None:
        """The mean undiscounted return of the last 100 episodes, or None before one has ended."""
        recent = self._recent_returns
        return sum(recent) / len(recent) if recent else None

    def collect(self, *, uniform: bool = False) -> Rollout:
        """Take `rollout_steps` steps in each environment.

        Args:
            uniform: Draw random actions from the action spec instead of asking the policy, as in
                an off-policy warm-up. `raw_action` is then zero. A masked policy's are legal.

        Returns:
            A `Rollout` whose arrays are `[rollout_steps, num_envs, ...]`. The next call
                overwrites them, so copy what you want to keep.

        Raises:
            DivergedError: The policy gave NaN actions.
            EnvError: An environment's result does not fit its spec, or is not finite.

        Warns:
            RuntimeWarning: Once, when an outlier has been replaced, or no action was legal.
        """
        rollout, returns = self._collect_screened(uniform)
        if self._masks:
            self._masks.warn_if_empty(rollout.obs, lambda _, env: f"Environment {env}")
        self._count(len(rollout.reward), rollout.reward.shape[1], returns)
        return rollout

    def state_dict(self) -> dict[str, Any]:
        guard_state = self._guard.state_dict() if self._guard else self._guard_state
        return {
            "steps": self.steps,
            "episodes": self.episodes,
            "recent_returns": list(self._recent_returns),
            **({"guard": guard_state} if guard_state else {}),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.steps, self.episodes = state["steps"], state["episodes"]
        self._recent_returns = deque(state["recent_returns"], maxlen=RECENT_EPISODES)
        self._guard, self._guard_state = None, state.get("guard", {})

    def _collect_screened(self, uniform: bool) -> tuple[Rollout, Sequence[float]]:
        """A cluster's rollouts are screened as they arrive, so the scales outlive an actor."""
        rollout, returns = self._collect(uniform)
        self._make_guard(rollout.reward.shape[1])
        if self._guard:
            self._guard.screen_rollout(rollout)
        return rollout, returns

    def _make_guard(self, num_envs: int, *, screens_reward: bool = True) -> None:
        if self._guard is None and self._replaces_outliers and self._obs_spec is not None:
            self._guard = OutlierGuard(self._obs_spec, num_envs, screens_reward=screens_reward)
            self._guard.load_state_dict(self._guard_state)

    def _keep_outliers(self) -> None:
        self._replaces_outliers, self._guard, self._guard_state = False, None, {}

    def _count(self, rows: int, num_envs: int, returns: Sequence[float]) -> None:
        self._recent_returns.extend(returns[-RECENT_EPISODES:])
        self.episodes += len(returns)
        self.steps += rows * num_envs
        if self._guard and not self._has_warned and (outlier := self._guard.outlier()):
            self._has_warned = True
            step = self.steps // num_envs - outlier.steps_since
            in_run = f" (step {step * num_envs:,} of the run)" if num_envs > 1 else ""
            warn_of_glitch(outlier, f"Environment {outlier.env}, at step {step:,}{in_run}")

    @abstractmethod
    def _collect(self, uniform: bool) -> tuple[Rollout, Sequence[float]]:
        """A rollout, and the returns of the episodes that ended in it."""


class Collector(RolloutSource):
    """Runs a policy in a batch of environments, and records rollouts of a fixed length.

    It resets the environments when it is made. After that, episodes continue from one rollout to
    the next. `clip_reward`, `episodic_life` and `replace_outliers` change only the rollout:
    `mean_return` is always that of whole episodes with their true rewards.

    Args:
        env: A batch from `make_env`. The collector does not close it.
        policy: The policy that chooses the actions. Each rollout uses its current weights.
        rollout_steps: The steps that each environment takes in one rollout.
        seed: Seeds the environments and the sampling of actions.
        clip_reward: Record the sign of each reward.
        episodic_life: Record a termination when `info["lives"]` falls, though the game goes on.
            The batch must be made with `info_keys=["lives"]`.
        replace_outliers: Replace a rare observation or reward that is far beyond all before it, as
            when a simulator blows up, by an ordinary value. Such values are kept if they persist.
        capture: Whether the policy's actions are computed by captured machine code: "auto",
            "always" or "never".

    Attributes:
        steps: The transitions collected so far, over all environments.
        episodes: The episodes that have ended.

    Raises:
        TypeError: `env` is not a batch from `make_env`.
        ValueError: The policy was made for other specs.
    """

    def __init__(
        self,
        env: Env,
        policy: Policy,
        *,
        rollout_steps: int,
        seed: int = 0,
        clip_reward: bool = False,
        episodic_life: bool = False,
        replace_outliers: bool = True,
        capture: str = "auto",
    ) -> None:
        if not isinstance(env, Env):
            raise TypeError(f"Expected a batched environment, but got {env!r}. Use make_env on it.")
        if env.agents is not None:
            raise TypeError("A Collector plays one agent. Train several with keelrl.Trainer.")
        require_fit(policy, env.obs_spec, env.action_spec)
        super().__init__()
        self.env = env
        self.policy = policy
        self._clip_reward, self._episodic_life = clip_reward, episodic_life
        self._seed = whole_number("seed", seed, at_least=0)
        self._rng = np.random.default_rng(derive_seed(self._seed, "actions"))
        self._action_sampler = ActionSampler(capture)
        self._compiled: CompiledSteps | None = None
        self._open_returns = np.zeros(env.num_envs)
        self._lives = np.zeros(env.num_envs)  # 0 until a game's first step has told
        self._has_seen_lives = self._is_mid_step = False
        self._obs = env.reset(seed=self._seed)
        self._replaces_outliers, self._obs_spec = replace_outliers, env.obs_spec

        shape = whole_number("rollout_steps", rollout_steps, at_least=1), env.num_envs
        self._masks, self._state = Masks.of(policy), Policy.initial_state(policy, env.num_envs)
        raw_action = raw_action_like(policy, self._obs)
        arrays: dict[str, Any] = {
            "obs": env.obs_spec.zeros(shape),
            "action": env.action_spec.zeros(shape),
            "raw_action": np.zeros(shape + raw_action.shape[1:], raw_action.dtype),
            "reward": np.zeros(shape, np.float32),
            "terminated": np.zeros(shape, np.bool_),
            "truncated": np.zeros(shape, np.bool_),
            "next_obs": env.obs_spec.zeros(shape),
        }
        self._rollout = Rollout(**arrays)
        if self._state.size:
            before, after = ({"state": self._state[None].repeat(shape[0], 0)} for _ in range(2))
            self._rollout = RolloutInContext(**arrays, context=before, next_context=after)

    def __repr__(self) -> str:
        mean = "None" if self.mean_return is None else score_text(self.mean_return)
        return (
            f"<Collector: policy={type(self.policy).__name__}, num_envs={self.env.num_envs}, "
            f"rollout_steps={len(self._rollout.reward)}, steps={self.steps:_}, "
            f"episodes={self.episodes:_}, mean_return={mean}>"
        )

    def __getstate__(self) -> dict[str, Any]:
        """Machine code points into this collector's own arrays, so a copy links its own."""
        return {**vars(self), "_compiled": None}

    def state_dict(self) -> dict[str, Any]:
        """Return the counters, the random state and, if it can be saved, the environments'."""
        env_state = self.env.state_dict()
        return {
            **super().state_dict(),
            "rng": self._rng.bit_generator.state,
            "env": env_state,
            "obs": None if env_state is None else tree.leaves(tree.copy(self._obs)),
            "open_returns": self._open_returns.copy(),
            **({"lives": self._lives.copy()} if self._episodic_life else {}),
            **({"recurrent_state": self._state.copy()} if self._state.size else {}),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Continue from a saved state.

        Collection continues exactly if the environments' own state was saved. Otherwise new
        episodes start. Those that were unfinished count as truncated at the end of the last
        rollout, and their returns are not reported.

        Args:
            state: What `state_dict` returned.
        """
        super().load_state_dict(state)
        if self.env.load_state_dict(state.get("env")):
            self._obs = tree.copy(tree.from_leaves(self._obs, state["obs"]))
            self._open_returns[:] = state["open_returns"]
            self._lives[:] = state.get("lives", 0)
            self._state[:] = state.get("recurrent_state", 0)
            self._compiled, self._is_mid_step = None, False
        else:
            self._start_new_episodes()
        if "rng" in state:
            self._rng.bit_generator.state = state["rng"]
        else:  # the state is a cluster's
            self._rng = np.random.default_rng(derive_seed(self._seed, f"actions {self.steps}"))

    def _start_new_episodes(self) -> None:
        self._obs = self.env.reset(seed=derive_seed(self._seed, f"resume at {self.steps}"))
        if self._guard:
            self._guard.screen_obs(self._obs)
        self._open_returns[:] = self._lives[:] = self._state[:] = 0
        self._compiled = None
        self._is_mid_step = False

    def _collect_screened(self, uniform: bool) -> tuple[Rollout, list[float]]:
        """Each step is screened as it is taken, so that the policy does not act on a glitch."""
        self._start_screening()
        return self._collect(uniform)

    def _start_screening(self) -> None:
        if self._guard is None:
            self._make_guard(self.env.num_envs, screens_reward=not self._clip_reward)
            if self._guard:
                self._guard.screen_obs(self._obs)

    def _collect(self, uniform: bool) -> tuple[Rollout, list[float]]:
        if self._is_mid_step:  # Ctrl-C or an error: where the environments stand is not known
            self._start_new_episodes()
        rollout = replace(self._rollout)  # whose fields the caller may rebind
        if not uniform and (compiled := self._compiled_steps()):
            return rollout, self._run_compiled(compiled.collect)
        if uniform:
            drawn = self.env.action_spec.sample(rollout.reward.shape, rng=self._rng)
            tree.put(rollout.action, ..., drawn)
            rollout.raw_action[:] = 0
        returns: list[float] = []
        sampler, explore, t = self._action_sampler, None, 0
        while t < len(rollout.reward):
            tree.put(rollout.obs, t, self._obs)
            state = self._state
            if not uniform:
                if explore is None and t < 2:  # the first step may have made the recording
                    explore = sampler.unchecked(self.policy, self._obs, state, self._rng)
                action, rollout.raw_action[t], state = (
                    explore(self._obs, state)
                    if explore
                    else sampler.explore(self.policy, self._obs, state, self._rng)
                )
                tree.put(rollout.action, t, action)
            elif self._masks:
                tree.put(rollout.action, t, self._masks.random_actions(self._obs, self._rng))
            self._is_mid_step = True
            step = self.env.step(tree.take(rollout.action, t))
            if isinstance(rollout, RolloutInContext):
                rollout.context["state"][t], rollout.next_context["state"][t] = self._state, state
                self._state = np.where((step.terminated | step.truncated)[:, None], 0, state)
            returns += self._finished_returns(step)
            if self._guard:
                if not self._guard.has_started:
                    self._guard.start(tree.take(rollout.obs, t), step.obs)
                self._guard.screen(step)
            self._obs, self._is_mid_step = step.obs, False
            rollout.reward[t] = step.reward
            rollout.terminated[t] = step.terminated
            rollout.truncated[t] = step.truncated
            tree.put(rollout.next_obs, t, step.final_obs)
            if self._episodic_life:
                rollout.terminated[t] |= self._lost_a_life(step)
            if RESTARTED not in step.info or not step.info[RESTARTED].any():
                t += 1
            elif t:  # part of this row never happened: take it again, and cut the one before
                rollout.truncated[t - 1] |= ~rollout.terminated[t - 1]
        if self._clip_reward:
            np.sign(rollout.reward, out=rollout.reward)
        return rollout, returns

    def _compiled_steps(self) -> CompiledSteps | None:
        """The loop above as machine code, if the environment and acting both are by now."""
        if type(self.env) is not CompiledEnv or self._episodic_life or self._is_mid_step:
            return None
        if vars(self.env).keys() & {"step", "_step"}:  # replaced on the instance
            return None
        if self._guard and not self._guard.has_started:
            return None
        self.env._require_open()
        acting = self._action_sampler.recorded(self.policy, self._obs, self._rng)
        if acting is None:
            return None
        compiled = self._compiled
        linked = acting, self.env, self._guard
        if compiled is None or (compiled.acting, compiled.env, compiled.guard) != linked:
            compiled = self._compiled = CompiledSteps(
                self.env, acting, self._rollout, self._open_returns, self._clip_reward, self._guard
            )
        return compiled if compiled.block else None

    def _run_compiled(self, run: Callable[[], None]) -> list[float]:
        """`run` takes whole rollouts of compiled steps. Gives the returns of ended episodes."""
        assert self._compiled is not None
        self._compiled.obs[...] = self._obs
        self._is_mid_step = True
        run()
        returns = self._compiled.finish()
        self._obs, self._is_mid_step = self._compiled.obs, False
        return returns

    def _finished_returns(self, step: Step) -> list[float]:
        """Those of the episodes that `step` ended, unless a worker's restart did."""
        self._open_returns += step.reward
        ended = step.terminated | step.truncated
        if not np.count_nonzero(ended):
            return []
        whole = ended & ~step.info[RESTARTED] if RESTARTED in step.info else ended
        returns: list[float] = self._open_returns[whole].tolist()
        self._open_returns[ended] = 0
        return returns

    def _lost_a_life(self, step: Step) -> Array:
        lives = step.info.get(LIVES)
        # An environment that does not report a key gives float zeros.
        if lives is None or not (self._has_seen_lives or lives.dtype.kind != "f" or lives.any()):
            raise ValueError(
                f"episodic_life needs an environment that reports info[{LIVES!r}], made with "
                f"info_keys=[{LIVES!r}]. Use one, or turn episodic_life off."
            )
        self._has_seen_lives = True
        lost: Array = lives < self._lives
        self._lives = np.where(step.terminated | step.truncated, 0, lives)
        return lost
