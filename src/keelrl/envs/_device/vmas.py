"""VMAS, whose agents share one ending, and which leaves resets to its caller."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from keelrl.envs._base import Simulator
from keelrl.envs._device.adapter import SimulatorEnv, where
from keelrl.envs._device.spaces import clipping, observed_spec
from keelrl.envs._device.vmas_resets import reset_ended
from keelrl.envs._vector.wrappers import replaced
from keelrl.records import Step
from keelrl.specs import Box, Discrete, MultiDiscrete, Spec
from keelrl.tree import Tree


class VmasEnv(SimulatorEnv):
    agents: tuple[str, ...]
    _may_lose_final_obs = False

    def __init__(self, env: Any, info_keys: Sequence[str]) -> None:
        names = [str(agent.name) for agent in env.agents]
        if len(set(names)) < len(names):
            raise ValueError(f"The scenario's agents are {names}. Give each its own name.")
        self._env = env
        obs = dict(zip(names, map(observed_spec, self._observe()), strict=True))
        actions = {str(a.name): _action_spec(env.get_agent_action_space(a)) for a in env.agents}
        super().__init__(env, obs, actions, env.num_envs, env.device, info_keys)
        self._simulator = Simulator()
        self._clip = clipping(self.action_spec, self.device)
        self._random_state = list(getattr(env, "vmas_random_state", ()))

    def _start(self, seed: int | None) -> Tree:
        with self._own_randomness():
            self._env.reset(seed=seed, return_observations=False)
            return self._seen(self._observe())

    def _step(self, actions: Tree) -> Step:
        # VMAS asserts that actions are in range, where other environments clip them.
        clipped = self._clip(actions)
        with self._own_randomness():
            with replaced(self._env, "dict_spaces", False):
                result = step_with_both_flags(self._env, [clipped[name] for name in self.agents])
            shown, rewards, terminated, truncated, infos = result
            obs = final_obs = self._own(self._seen(shown))
            terminated = self._column("terminated", terminated, torch.bool)
            truncated = self._column("truncated", truncated, torch.bool)
            if reset_ended(self._env, ended := terminated | truncated):
                # The others keep what they saw, since a second look may draw new noise.
                obs = where(ended, self._own(self._seen(self._observe())), final_obs)
        reward = torch.stack([self._column("reward", each, torch.float32) for each in rewards], 1)
        info = self._info_by_agent(infos)
        return self._finish(obs, final_obs, reward, terminated, truncated, info)

    def _observe(self) -> Any:
        wanted = {"get_rewards": False, "get_infos": False, "get_dones": False}
        return self._env.get_from_scenario(True, **wanted, dict_agent_names=False)[0]

    def _seen(self, observations: Sequence[Any]) -> Tree:
        return {"observations": dict(zip(self.agents, observations, strict=True))}

    @contextmanager
    def _own_randomness(self) -> Iterator[None]:
        """All of VMAS's environments share one state, which an evaluation would seed anew."""
        shared = getattr(self._env, "vmas_random_state", [])
        others, shared[:] = list(shared), self._random_state
        try:
            yield
        finally:
            self._random_state, shared[:] = list(shared), others

    def _attribute(self, name: str) -> Any:
        """The user's own methods are the scenario's."""
        return getattr(self._env if hasattr(self._env, name) else self._env.scenario, name)

    def _kind(self) -> str:
        return "VMAS"


def step_with_both_flags(env: Any, actions: Any, step: Any = None) -> Any:
    """With `terminated` and `truncated` apart, however the environment was made."""
    with replaced(env, "terminated_truncated", True):
        return (step or env.step)(actions)


def _action_spec(space: Any) -> Spec:
    """From a space of the old `gym`."""
    if hasattr(space, "nvec"):
        return MultiDiscrete(space.nvec)
    return Discrete(int(space.n)) if hasattr(space, "n") else Box(space.low, space.high)
