"""How a collector acts: through a captured call, or within a rollout that is all machine code."""

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from keelrl import tree
from keelrl._arrays import to_device, to_numpy
from keelrl._capture import MODES, Captured, DeviceRng, Replay, link, preparing, sequence
from keelrl._support import unknown_name
from keelrl.collector._episodes import Episodes, OpenEpisodes
from keelrl.collector._guard import OutlierGuard
from keelrl.collector._held_noise import HeldNoise, matrices_of
from keelrl.envs import CompiledEnv, Env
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
        self, policy: Policy, obs: Tree, state: Any, noise: Tensor | None, rng: np.random.Generator
    ) -> tuple[Tree, Any, Any]:
        """The actions, the raw ones, and the next state, which is empty without a memory.

        If `state` is a tensor, all three are tensors beside it. `noise` is that of gSDE.
        """
        device = state.device if isinstance(state, Tensor) else None
        if has_own_explore(policy):  # which works on arrays
            with policy._with_gsde(noise):
                drawn = policy._explore_legally(tree.map_leaves(to_numpy, obs), rng)
            return *tree.map_leaves(lambda x: to_device(x, device), tuple(drawn)), state
        before = to_tensor(state, policy.device) if state.shape[1] else None
        with torch.no_grad():
            obs = policy._to_act_on(obs)
            action, raw_action, after = self._sample(policy, obs, before, noise, rng)
        if device is not None:
            results = action, raw_action, state if after is None else after
            return tree.map_leaves(lambda tensor: tensor.to(device), results)  # type: ignore[no-any-return]
        after = state if after is None else after.cpu().numpy()
        return *policy._to_arrays(action, raw_action), after

    def unchecked(
        self,
        policy: Policy,
        obs: Tree,
        state: Array,
        noise: Tensor | None,
        rng: np.random.Generator,
    ) -> Explore | None:
        """`explore` for the steps of one rollout, if that has been recorded.

        It does not look again whether the recording fits, which costs more than a small network.
        The next call overwrites the raw actions and the state that it returns. Each call reads
        `noise` again.
        """
        if has_own_explore(policy) or policy.device.type != "cpu" or isinstance(state, Tensor):
            return None
        before = to_tensor(state, policy.device) if state.size else None
        tensors = policy._to_act_on(obs), before, noise
        with torch.no_grad():
            replay = self._sample.recorded(policy, *tensors, rng)
        if replay is None or (call := replay.in_place(tensors)) is None:
            return None
        (obs_place, state_place, noise_place), (action, raw_action, after) = (
            call.arguments,
            call.result,
        )

        def explore(obs: Tree, state: Array) -> tuple[Tree, Array, Array]:
            tree.put(obs_place, ..., obs)
            if noise is not None:
                noise_place[...] = noise.numpy()
            if after is not None:
                state_place[...], state = state, after.numpy()
            call.run()
            return *policy._to_arrays(action, raw_action), state

        return explore

    def recorded(
        self, policy: Policy, obs: Tree, noise: Tensor | None, rng: np.random.Generator
    ) -> Replay | None:
        if has_own_explore(policy) or policy._state_size:
            return None
        with torch.no_grad():
            return self._sample.recorded(policy, policy.to_tensors(obs), None, noise, rng)


def action_rng(seed: int, env: Env, device: torch.device) -> np.random.Generator:
    """What a policy on `device` explores with."""
    rng = np.random.default_rng(seed)
    return rng if env.device is None else DeviceRng(rng, device)


def raw_action_like(policy: Policy, obs: Tree) -> Array:
    """A batch of raw actions, for their shape and dtype."""
    obs = tree.map_leaves(to_numpy, obs)
    state = Policy.initial_state(policy, count := len(tree.leaves(obs)[0]))
    noise, rng = HeldNoise.of(policy, count), np.random.default_rng(0)
    raw: Array = ActionSampler("never").explore(policy, obs, state, matrices_of(noise), rng)[1]
    return raw


def _sample(
    policy: Policy, obs: Tree, state: Tensor | None, noise: Tensor | None, rng: np.random.Generator
) -> Any:
    with policy._with_gsde(noise):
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
        noise: Tensor | None,
        rollout: Rollout,
        episodes: OpenEpisodes,
        clip_reward: bool,
        guard: OutlierGuard | None,
    ) -> None:
        self.env, self.acting, self.rollout, self.guard = env, acting, rollout, guard
        self._episodes = episodes
        self.most_rollouts = max(_MOST_TRANSITIONS // rollout.reward.size, 1)
        rows = rollout.obs, rollout.action, rollout.raw_action
        self.obs, action, raw_action = arrays = [np.zeros_like(array[0]) for array in rows]
        obs, *outputs = map(torch.from_numpy, arrays)
        self.block = link(acting, (obs, noise), outputs)
        if self.block:
            self._stepping = env.bind_rollout(
                rollout,
                self.obs,
                action,
                raw_action,
                episodes.returns,
                episodes.lengths,
                clip_reward=clip_reward,
                most_rollouts=self.most_rollouts,
                bind_changes=None if guard is None else guard.bind,
            )
            self.block = sequence([self.block, *self._stepping.step_calls])

    def collect(self, steps: int) -> None:
        assert self.block is not None
        self.block.repeat(steps)

    def finish(self) -> Episodes:
        """The episodes that have ended since the last call."""
        self.acting.note_writes()
        return self._episodes.ended(*self._stepping.finish())
