"""The collector of one agent in this process, on the host or on a simulator's device."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from keelrl import tree
from keelrl._arrays import like, namespace, saved, to_device
from keelrl._capture import load_rng_state, rng_state
from keelrl._random import derive_seed
from keelrl._support import score_text, whole_number
from keelrl.collector._acting import ActionSampler, CompiledSteps, action_rng, raw_action_like
from keelrl.collector._device import EndedEpisodes, ValueWatch
from keelrl.collector._episodes import Episodes, OpenEpisodes
from keelrl.collector._held_noise import HeldNoise, matrices_of
from keelrl.collector._masks import Masks
from keelrl.collector._source import RolloutSource
from keelrl.collector._uniform import UniformActions
from keelrl.envs import RESTARTED, CompiledEnv, Env
from keelrl.nn import Policy, require_fit
from keelrl.records import Array, Rollout, RolloutInContext, Step

LIVES = "lives"  # the info key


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
        info_keys: Entries of `info` whose last value in recent episodes the training loops report,
            as `info/KEY`. The batch must be made with them too.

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
        info_keys: Sequence[str] = (),
    ) -> None:
        if not isinstance(env, Env):
            raise TypeError(f"Expected a batched environment, but got {env!r}. Use make_env on it.")
        if env.agents is not None:
            raise TypeError("A Collector plays one agent. Train several with keelrl.Trainer.")
        if episodic_life and env.device is not None:
            raise ValueError("episodic_life needs environments on the host. Turn it off.")
        require_fit(policy, env.obs_spec, env.action_spec)
        super().__init__()
        self.env = env
        self.policy = policy
        self._clip_reward, self._episodic_life = clip_reward, episodic_life
        self._seed = whole_number("seed", seed, at_least=0)
        self._rng = action_rng(derive_seed(self._seed, "actions"), env, policy.device)
        self._action_sampler = ActionSampler(capture)
        self._noise = HeldNoise.of(policy, env.num_envs)
        self._compiled: CompiledSteps | None = None
        self._device = device = env.device
        placed = partial(tree.map_leaves, partial(to_device, device=device))
        self._open = OpenEpisodes((env.num_envs,), info_keys, device)
        self._lives = np.zeros(env.num_envs)  # 0 until a game's first step has told
        self._has_seen_lives = self._is_mid_step = False
        self._obs = env.reset(seed=self._seed)
        self._replaces_outliers, self._obs_spec = replace_outliers, env.obs_spec

        shape = whole_number("rollout_steps", rollout_steps, at_least=1), env.num_envs
        state = Policy.initial_state(policy, env.num_envs)
        self._state = placed(state)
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
        if state.size:
            contexts = ("context", "next_context")
            arrays |= {name: {"state": state[None].repeat(shape[0], 0)} for name in contexts}
        self._rollout = (RolloutInContext if state.size else Rollout)(**placed(arrays))
        if device is None:
            self._masks = Masks.of(policy)
        else:
            self._uniform = UniformActions(policy, device)
            self._ended = EndedEpisodes(self._open, capture)
            self._watch = ValueWatch(policy, device, capture, "Environment {}".format)
            env._settle()  # which tells it to put off its own warnings from now on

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
            **rng_state(self._rng),
            "env": env_state,
            "obs": None if env_state is None else list(map(saved, tree.leaves(self._obs))),
            "open_returns": saved(self._open.returns),
            **({} if env_state is None else self._open.state_dict()),
            **(self._noise.state_dict() if self._noise else {}),
            **({"lives": self._lives.copy()} if self._episodic_life else {}),
            **({"recurrent_state": saved(self._state)} if self._state.shape[1] else {}),
            **({} if self._device is None else {"watch": self._watch.state_dict()}),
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
            self._obs = tree.map_leaves(like, tree.from_leaves(self._obs, state["obs"]), self._obs)
            self._open.load_state_dict(state, state["open_returns"])
            self._lives[:] = state.get("lives", 0)
            self._state[:] = like(state.get("recurrent_state", 0), self._state)
            self._compiled, self._is_mid_step = None, False
            if self._noise:
                self._noise.load_state_dict(state)
        else:
            self._start_new_episodes()
        if self._device is not None:
            self._watch.load_state_dict(state.get("watch", {}))
        if "rng" in state:
            load_rng_state(self._rng, state)
        else:  # the state is a cluster's, or another learner's
            seed = derive_seed(self._seed, f"actions {self.steps}")
            self._rng = action_rng(seed, self.env, self.policy.device)

    def _settle(self) -> None:
        if self._device is not None:
            ended = self._ended.settle()
            # As on the host, new episodes follow an error, or a NaN would stay in their returns.
            was_mid_step, self._is_mid_step = self._is_mid_step, True
            self._watch.settle(self._steps_of_each(self.env.num_envs))
            self._is_mid_step = was_mid_step
            self._count_episodes(ended)
        self._metrics = self.env._settle() or self._metrics
        super()._settle()

    def _start_new_episodes(self) -> None:
        self._obs = self.env.reset(seed=derive_seed(self._seed, f"resume at {self.steps}"))
        if self._guard:
            self._guard.screen_obs(self._obs)
        self._open.clear()
        if self._noise:
            self._noise.drop()
        self._lives[:] = self._state[:] = 0
        self._compiled = None
        self._is_mid_step = False

    def _collect_screened(self, uniform: bool) -> tuple[Rollout, Episodes]:
        """Each step is screened as it is taken, so that the policy does not act on a glitch."""
        if self._device is not None:
            return self._collect_watched(uniform), Episodes()
        self._start_screening()
        return self._collect(uniform)

    def _collect_watched(self, uniform: bool) -> Rollout:
        """On a device, values are checked and episodes are counted for the whole rollout."""
        self._ended.start()
        try:
            rollout, _ = self._collect(uniform)
        except Exception:  # a simulator may refuse the NaN actions of a policy that has diverged
            self._watch.check(self._rollout, screens_reward=False)
            self._watch.settle(self._steps_of_each(self.env.num_envs) + len(self._rollout.reward))
            raise
        self._ended.note(rollout.reward, rollout.terminated | rollout.truncated)
        screens = self._replaces_outliers and not self._clip_reward
        reward: Any = self._watch.check(rollout, screens_reward=screens)
        rollout.reward = reward.sign() if self._clip_reward else reward
        return rollout

    def _start_screening(self) -> None:
        if self._guard is None:
            self._make_guard(self.env.num_envs, screens_reward=not self._clip_reward)
            if self._guard:
                self._guard.screen_obs(self._obs)

    def _collect(self, uniform: bool) -> tuple[Rollout, Episodes]:
        if self._is_mid_step:  # Ctrl-C or an error: where the environments stand is not known
            self._start_new_episodes()
        rollout = replace(self._rollout)  # whose fields the caller may rebind
        if not uniform and (compiled := self._compiled_steps()):
            return rollout, self._run_compiled(partial(self._collect_compiled, compiled))
        is_on_host = self._device is None
        if uniform:
            rollout.raw_action[:] = 0
        if uniform and is_on_host:
            drawn = self.env.action_spec.sample(rollout.reward.shape, rng=self._rng)
            tree.put(rollout.action, ..., drawn)
        episodes = Episodes()
        sampler, explore, t = self._action_sampler, None, 0
        noise, is_new_row = matrices_of(self._noise), True
        while t < len(rollout.reward):
            tree.put(rollout.obs, t, self._obs)
            state = self._state
            if not uniform:
                if self._noise and is_new_row:
                    self._noise.take(1, len(rollout.reward), self._rng)
                if explore is None and t < 2:  # the first step may have made the recording
                    explore = sampler.unchecked(self.policy, self._obs, state, noise, self._rng)
                action, rollout.raw_action[t], state = (
                    explore(self._obs, state)
                    if explore
                    else sampler.explore(self.policy, self._obs, state, noise, self._rng)
                )
                tree.put(rollout.action, t, action)
            elif not is_on_host:
                tree.put(rollout.action, t, self._uniform.draw(self._obs, self._rng))
            elif self._masks:
                tree.put(rollout.action, t, self._masks.random_actions(self._obs, self._rng))
            self._is_mid_step = True
            step = self.env.step(tree.take(rollout.action, t))
            if isinstance(rollout, RolloutInContext):
                rollout.context["state"][t], rollout.next_context["state"][t] = self._state, state
                ended = step.terminated | step.truncated
                self._state = namespace(state).where(ended[:, None], 0, state)
            if is_on_host:
                self._open.add(step.reward, step, episodes)
            else:
                self._ended.read_info(step)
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
            if is_new_row := RESTARTED not in step.info or not step.info[RESTARTED].any():
                t += 1
            elif t:  # part of this row never happened: take it again, and cut the one before
                rollout.truncated[t - 1] |= ~rollout.terminated[t - 1]
        if self._clip_reward and is_on_host:
            np.sign(rollout.reward, out=rollout.reward)
        return rollout, episodes

    def _compiled_steps(self) -> CompiledSteps | None:
        """The loop above as machine code, if the environment and acting both are by now."""
        if type(self.env) is not CompiledEnv or self._episodic_life or self._is_mid_step:
            return None
        if vars(self.env).keys() & {"step", "_step"}:  # replaced on the instance
            return None
        if self._guard and not self._guard.has_started:
            return None
        self.env._require_open()
        noise = matrices_of(self._noise)
        acting = self._action_sampler.recorded(self.policy, self._obs, noise, self._rng)
        if acting is None:
            return None
        compiled = self._compiled
        linked = acting, self.env, self._guard
        if compiled is None or (compiled.acting, compiled.env, compiled.guard) != linked:
            compiled = self._compiled = CompiledSteps(
                self.env, acting, noise, self._rollout, self._open, self._clip_reward, self._guard
            )
        return compiled if compiled.block else None

    def _collect_compiled(self, compiled: CompiledSteps) -> None:
        """Noise that is held is drawn here, between runs of compiled steps."""
        left = rows = len(self._rollout.reward)
        while left:
            steps = min(self._noise.steps_ahead(rows), left) if self._noise else left
            if self._noise:
                self._noise.take(steps, rows, self._rng)
            compiled.collect(steps)
            left -= steps

    def _run_compiled(self, run: Callable[[], None]) -> Episodes:
        """`run` takes whole rollouts of compiled steps. Gives the episodes that they ended."""
        assert self._compiled is not None
        self._compiled.obs[...] = self._obs
        self._is_mid_step = True
        run()
        episodes = self._compiled.finish()
        self._obs, self._is_mid_step = self._compiled.obs, False
        return episodes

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
