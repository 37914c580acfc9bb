"""How a collector acts: through a captured call, or within a rollout that is all machine code."""

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from keelrl import tree
from keelrl._capture import MODES, Captured, Replay, link, preparing, sequence
from keelrl._support import unknown_name
from keelrl.collector._guard import OutlierGuard
from keelrl.envs import CompiledEnv
from keelrl.nn import Policy, has_own_explore, to_tensor
from keelrl.records import Array, Rollout
from keelrl.tree import Tree

Explore: TypeAlias = Callable[[Tree, Array], tuple[Tree, Array, Array]]

_MOST_TRANSITIONS = 2**16  # of several rollouts, which bounds the room for finished episodes


class ActionSampler:
    def __init__(self, capture: str) -> None:
        if capture not in MODES:
            raise ValueError(unknown_name("capture", str(capture), MODES))
        self._sample = Captured(_sample, capture)

    def explore(
        self, policy: Policy, obs: Tree, state: Array, rng: np.random.Generator
    ) -> tuple[Tree, Array, Array]:
        """The actions, the raw ones, and the next state, which is empty without a memory."""
        if has_own_explore(policy):
            return *policy._explore_legally(obs, rng), state
        before = to_tensor(state, policy.device) if state.size else None
        with torch.no_grad():
            action, raw_action, after = self._sample(policy, policy.to_tensors(obs), before, rng)
        after = state if after is None else after.cpu().numpy()
        return *policy._to_arrays(action, raw_action), after

    def unchecked(
        self, policy: Policy, obs: Tree, state: Array, rng: np.random.Generator
    ) -> Explore | None:
        """`explore` for the steps of one rollout, if that has been recorded.

        It does not look again whether the recording fits, which costs more than a small network.
        The next call overwrites the raw actions and the state that it returns.
        """
        if has_own_explore(policy) or policy.device.type != "cpu":
            return None
        tensors = policy.to_tensors(obs), to_tensor(state, policy.device) if state.size else None
        with torch.no_grad():
            replay = self._sample.recorded(policy, *tensors, rng)
        if replay is None or (call := replay.in_place(tensors)) is None:
            return None
        (obs_place, state_place), (action, raw_action, after) = call.arguments, call.result

        def explore(obs: Tree, state: Array) -> tuple[Tree, Array, Array]:
            tree.put(obs_place, ..., obs)
            if after is not None:
                state_place[...], state = state, after.numpy()
            call.run()
            return *policy._to_arrays(action, raw_action), state

        return explore

    def recorded(self, policy: Policy, obs: Tree, rng: np.random.Generator) -> Replay | None:
        if has_own_explore(policy) or policy._state_size:
            return None
        with torch.no_grad():
            return self._sample.recorded(policy, policy.to_tensors(obs), None, rng)


def raw_action_like(policy: Policy, obs: Tree) -> Array:
    """A batch of raw actions, for their shape and dtype."""
    state = Policy.initial_state(policy, len(tree.leaves(obs)[0]))
    return ActionSampler("never").explore(policy, obs, state, np.random.default_rng(0))[1]


def _sample(policy: Policy, obs: Tree, state: Tensor | None, rng: np.random.Generator) -> Any:
    return policy._decide(obs, state, rng)


class CompiledSteps:
    """Acting, stepping and storing in `rollout`, from the observations in `obs`.

    Attributes:
        block: One step, or None if torch has a part in acting.
        most_rollouts: How many may be taken before `finish` is called.
    """

    @preparing()
    def __init__(
        self,
        env: CompiledEnv,
        acting: Replay,
        rollout: Rollout,
        open_returns: Array,
        clip_reward: bool,
        guard: OutlierGuard | None,
    ) -> None:
        self.env, self.acting, self.rollout, self.guard = env, acting, rollout, guard
        self.most_rollouts = max(_MOST_TRANSITIONS // rollout.reward.size, 1)
        rows = rollout.obs, rollout.action, rollout.raw_action
        self.obs, action, raw_action = arrays = [np.zeros_like(array[0]) for array in rows]
        obs, *outputs = map(torch.from_numpy, arrays)
        self.block = link(acting, obs, outputs)
        if self.block:
            self._stepping = env.bind_rollout(
                rollout,
                self.obs,
                action,
                raw_action,
                open_returns,
                clip_reward=clip_reward,
                most_rollouts=self.most_rollouts,
                bind_changes=None if guard is None else guard.bind,
            )
            self.block = sequence([self.block, *self._stepping.step_calls])

    def collect(self) -> None:
        assert self.block is not None
        self.block.repeat(len(self.rollout.reward))

    def finish(self) -> list[float]:
        """The returns of the episodes that have ended since the last call."""
        self.acting.note_writes()
        return self._stepping.finish()
