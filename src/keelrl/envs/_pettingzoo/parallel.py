"""PettingZoo's parallel interface, in which all the agents that are playing act at once."""

from collections.abc import Mapping
from typing import Any

from keelrl.envs._adapter import AdapterError
from keelrl.envs._pettingzoo.agents import Agent
from keelrl.envs._pettingzoo.cycles import step_of
from keelrl.envs._pettingzoo.joint import JointEnv


class ParallelGame(JointEnv):
    is_turn_based = False

    def _reset_game(self, seed: int) -> None:
        result, self._step = self.env.reset(seed=seed), step_of(self.env)
        if not _are_dicts(result, 2):
            raise AdapterError("reset must return (observations, infos), each a dict by agent.")
        observations, infos = result
        self._lingering: set[Any] = set()  # ended, but still listed in the game's `agents`
        for key in self._present():
            agent = self._agent(key)
            if (obs := observations.get(key)) is not None:
                self._act(agent, obs, infos.get(key))
        self._read_state()

    def _step_game(self, actions: dict[Any, Any]) -> bool:
        acted = set(actions)  # first, since the game may change the dict
        result = self._step(actions)
        if not _are_dicts(result, 5):
            raise AdapterError(
                "step must return (observations, rewards, terminations, truncations, infos), "
                "each a dict by agent."
            )
        observations, rewards, terminations, truncations, infos = result
        present = {self._agent(key) for key in self._present()}
        for key, reward in rewards.items():
            self._pay(self._agent(key), reward)
        for agent in self._agents:
            key = agent.id
            obs, info = observations.get(key), infos.get(key)
            terminated, truncated = terminations.get(key), truncations.get(key)
            if terminated or truncated or agent not in present:
                if key in acted:
                    self._end(agent, obs, info, terminated, truncated)
                (self._lingering.add if agent in present else self._lingering.discard)(key)
            elif key in acted:
                self._act(agent, obs, info)
            elif obs is not None and not (key in self._lingering and terminated is None):
                self._lingering.discard(key)  # it joins, or comes back
                self._act(agent, obs, info)
        self._read_state()
        return not self._acting

    def _latest_info(self, agent: Agent) -> Any:
        return self._infos.get(agent)


def _are_dicts(result: Any, count: int) -> bool:
    if not isinstance(result, tuple) or len(result) != count:
        return False
    return all(type(part) is dict or isinstance(part, Mapping) for part in result)
