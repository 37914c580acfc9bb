"""Isaac Lab's environments, and any other `gymnasium.Env` that is a batch of tensors."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from keelrl import tree
from keelrl.envs._adapter import attribute_of, specs_of, unwrapped
from keelrl.envs._device.same_step import SameStepEnv
from keelrl.envs._device.spaces import fits, observed_spec, without_batch_axis
from keelrl.envs._simulators import plain
from keelrl.records import Step
from keelrl.specs import Discrete, Spec, as_spec
from keelrl.tree import Tree

ASK_FOR_FINAL_OBS = (
    "Put a copy of the observations from before the reset in extras['final_obs']. A release of "
    "Isaac Lab that has cfg.compute_final_obs does so if that is set when the task is made."
)


class IsaacLabEnv(SameStepEnv):
    """`ManagerBasedRLEnv` and `DirectRLEnv`."""

    _final_obs_remedy = ASK_FOR_FINAL_OBS

    def __init__(self, env: Any, obs: Tree, info_keys: Sequence[str]) -> None:
        first = tree.leaves(obs)[0]
        declared, action_spec = _single_specs(env, obs, len(first))
        obs_spec = observed_spec(obs, declared)
        super().__init__(env, obs_spec, action_spec, len(first), first.device, info_keys)
        self._wants_column = _wants_column(action_spec, getattr(unwrapped(env), "actions", None))
        self._truncations: list[Tensor] = []  # of the latest steps
        request_final_obs(env)

    def _start(self, seed: int | None) -> Tree:
        self._truncations = []
        return super()._start(seed)

    def _advance(self, actions: Tree) -> tuple[Any, ...]:
        actions = actions[:, None] if self._wants_column else actions
        obs, reward, terminated, truncated, info = super()._advance(actions)
        if self._last_final is None:
            self._notice_missing_resets(self._column("truncated", truncated, torch.bool))
        if _has_finite_horizon(self._env):
            terminated = torch.logical_or(terminated, truncated)
        return obs, reward, terminated, truncated, info

    def _notice_missing_resets(self, truncated: Tensor) -> None:
        """Nothing declares them, but without them the time stays up."""
        self._truncations = latest = [*self._truncations[-2:], truncated]
        if len(latest) == 3:
            self._warn_later(
                "no autoreset",
                f"{self._describe()} seems not to reset itself, since an environment was truncated "
                "twice in a row. Every later step then counts as an episode. Reset within step, as "
                "ManiSkillVectorEnv does for ManiSkill, or make it a gymnasium.vector.VectorEnv.",
                ~latest[0] & latest[1] & latest[2],
            )


class IsaacLabAgents(SameStepEnv):
    """`DirectMARLEnv`, which resets once all agents have terminated, or all are out of time."""

    agents: tuple[str, ...]
    _final_obs_remedy = ASK_FOR_FINAL_OBS.replace("extras[", "extras[agent][")

    def __init__(self, env: Any, obs: Tree, info_keys: Sequence[str], *, state: bool) -> None:
        self._base = base = unwrapped(env)
        names, first = list(base.possible_agents), tree.leaves(obs)[0]
        if not isinstance(obs, dict) or set(obs) != set(names):
            raise ValueError(
                f"reset must give a dict with an observation for each of possible_agents, {names}. "
                "On a device, all agents take part in every step."
            )
        obs_specs = {n: observed_spec(obs[n], as_spec(base.observation_space(n))) for n in names}
        actions = {name: as_spec(base.action_space(name)) for name in names}
        # A negative size stands for the agents' observations side by side, which adds nothing.
        size = getattr(getattr(base, "cfg", None), "state_space", None)
        is_wanted = state and hasattr(base, "state") and not (isinstance(size, int) and size < 0)
        example = base.state() if is_wanted else None
        self._has_state = example is not None
        state_spec = observed_spec(plain(example)) if self._has_state else None
        super().__init__(env, obs_specs, actions, len(first), first.device, info_keys, state_spec)
        held = getattr(base, "actions", None) or {}
        self._want_columns = {n for n in names if _wants_column(actions[n], held.get(n))}
        request_final_obs(env)

    def _start(self, seed: int | None) -> Tree:
        return self._seen(super()._start(seed))

    def _step(self, actions: Tree) -> Step:
        actions = {n: a[:, None] if n in self._want_columns else a for n, a in actions.items()}
        shown, rewards, terminations, time_outs, extras = self._advance(actions)
        obs = self._own(self._seen(shown))
        each_terminated = self._columns("terminated", terminations, torch.bool)
        each_truncated = self._columns("truncated", time_outs, torch.bool)
        terminated, truncated = each_terminated.all(1), each_truncated.all(1)
        if _has_finite_horizon(self._env):
            terminated = terminated | truncated
        ended = terminated | truncated
        self._warn_later(
            "agents end apart",
            f"Some agents of {self._describe()} ended before the others. The simulator plays them "
            "on, so keelrl ignores such endings. Give every agent the same flags in _get_dones.",
            (each_terminated.any(1) & ~terminated) | (each_truncated.any(1) & ~ended),
        )
        self._logs.add(self._log_in(extras), ended)
        infos = [extras.get(name, {}) for name in self.agents]
        final_obs = self._final_seen(obs, shown, self._final_in(extras), truncated & ~terminated)
        reward, info = self._columns("reward", rewards, torch.float32), self._info_by_agent(infos)
        return self._finish(obs, final_obs, reward, terminated, truncated, info)

    def _final_in(self, info: Any) -> Any:
        final_in = super()._final_in
        finals = {name: final_in(info.get(name)) for name in self.agents}
        return None if any(each is None for each in finals.values()) else finals

    def _final_seen(self, obs: Tree, shown: Tree, finals: Any, valued: Tensor) -> Tree:
        if not self._is_usable(finals, shown, valued):
            return self._before
        if self._has_state:
            self._warn_later(
                "final state",
                f"{self._describe()} gives no state from before a reset, so where an episode is "
                "truncated, a central critic values the state before. To have it read the agents' "
                "observations instead, set cfg.state_space to -1.",
                valued,
            )
        return self._final_obs(obs, shown, self._before | {"observations": finals}, None, valued)

    def _seen(self, observations: Any) -> Tree:
        state = {"state": self._base.state()} if self._has_state else {}
        return {"observations": observations} | state

    def _columns(self, name: str, values: Mapping[str, Any], dtype: torch.dtype) -> Tensor:
        if missing := [agent for agent in self.agents if agent not in values]:
            raise self._env_error(None, f"{name} lacks {missing[0]!r}. Give one for every agent.")
        return torch.stack([self._column(name, values[each], dtype) for each in self.agents], 1)


def request_final_obs(env: Any) -> None:
    """Isaac Lab reads this setting at each step, so it is not too late to change it.

    A task that resets in a way of its own may have chosen that way by the setting, and would raise.
    """
    base: Any = unwrapped(env)
    has_own_resets = sum("_reset_envs_from_buffer" in vars(each) for each in type(base).__mro__) > 1
    if hasattr(getattr(base, "cfg", None), "compute_final_obs") and not has_own_resets:
        base.cfg.compute_final_obs = True


def _has_finite_horizon(env: Any) -> bool:
    """Whether the time limit is part of the task, so that nothing follows it."""
    return bool(getattr(getattr(unwrapped(env), "cfg", None), "is_finite_horizon", False))


def _wants_column(action_spec: Spec, held: Any) -> bool:
    """Isaac Lab keeps a Discrete action as `[num_envs, 1]`, and its tasks count on that."""
    return isinstance(action_spec, Discrete) and isinstance(held, Tensor) and held.ndim == 2


def _single_specs(env: Any, obs: Tree, num_envs: int) -> tuple[Spec, Spec]:
    """Without `single_*_space`, the spaces may be those of the batch or of one environment."""
    with suppress(AttributeError):
        names = "single_observation_space", "single_action_space"
        obs_spec, action_spec = (as_spec(attribute_of(env, name)) for name in names)
        if getattr(env, "action_space", None) is not getattr(unwrapped(env), "action_space", None):
            wrapped = as_spec(env.action_space)  # a wrapper has changed the actions
            action_spec = without_batch_axis(wrapped, num_envs) or wrapped
        return obs_spec, action_spec
    obs_spec, action_spec = specs_of(env)
    row_spec = without_batch_axis(obs_spec, num_envs)
    if row_spec is None or not fits(row_spec, obs):
        return obs_spec, action_spec
    return row_spec, without_batch_axis(action_spec, num_envs) or action_spec
