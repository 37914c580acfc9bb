"""The slots of one group of agents on a device, where all of them act at every step."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from keelrl import tree
from keelrl._arrays import to_device
from keelrl.collector._acting import ActionSampler
from keelrl.collector._agents.stream import Moves, Slots, by_slot, critic_view
from keelrl.collector._device import ValueWatch
from keelrl.collector._held_noise import matrices_of
from keelrl.collector._uniform import UniformActions
from keelrl.envs import Env
from keelrl.nn import Policy
from keelrl.records import Rollout, Step
from keelrl.tree import Tree


class LockstepStream(Slots):
    """Each step closes one transition of each slot, so no shape depends on a value."""

    def __init__(
        self,
        agents: Sequence[str],
        columns: list[int],
        policies: Sequence[Policy],
        env: Env,
        *,
        clip_reward: bool,
        replace_outliers: bool,
        capture: str,
    ) -> None:
        (policy,), device = policies, env.device
        super().__init__(agents, to_device(np.array(columns), device), policy, env.num_envs)
        self._clip_reward, self._screens = clip_reward, replace_outliers and not clip_reward
        self._sampler, self._uniform = ActionSampler(capture), UniformActions(policy, device)
        self._state = to_device(Policy.initial_state(policy, self._slots), device)
        self._open: Moves = {}
        self.watch = ValueWatch(policy, device, capture, self.who)

    def start(self, joint: Tree) -> None:
        self._state = torch.zeros_like(self._state)

    def act(self, joint: Tree, _learns: Any, uniform: bool, rng: np.random.Generator) -> Tree:
        obs, context = self._obs_in(joint), self._context(joint)
        if uniform:  # only off-policy, where no one reads the raw actions
            action, raw_action = self._uniform.draw(obs, rng), self._state[:, :0]
        else:
            action, raw_action, self._state = self._sampler.explore(
                self._policy, obs, self._state, matrices_of(self.noise), rng
            )
        self._open = {"obs": obs, "action": action, "raw_action": raw_action, "context": context}
        return self._by_agent(action)

    def observe(self, step: Step, _is_lost: None) -> Moves:
        own: Any = self._own_step(step)
        fields = self._open | {
            "reward": own.reward,
            "terminated": own.terminated,
            "truncated": own.truncated,
            "next_obs": own.final_obs,
        }
        row = tree.take({name: fields[name] for name in Rollout.__dataclass_fields__}, None)
        reward = self.watch.check(Rollout(**row), screens_reward=self._screens)[0]
        moves = fields | {
            "reward": reward.sign() if self._clip_reward else reward,
            "next_context": self._context(step.final_obs),
        }
        self._state = torch.where((own.terminated | own.truncated)[:, None], 0, self._state)
        return moves

    def state_dict(self) -> dict[str, Any]:
        """No simulator of several agents saves its own state, so new games will start."""
        return {"watch": self.watch.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.watch.load_state_dict(state.get("watch", {}))

    def _context(self, joint: Tree) -> dict[str, Tree]:
        context = {"state": self._state} if self._state.shape[1] else {}
        if self._policy._traits.critic_obs_spec is not None:
            for_each_agent = [critic_view(joint)] * len(self._agents)
            context["critic_obs"] = tree.map_leaves(by_slot, *for_each_agent)
        return context
