"""Holds each action for several of an environment's steps."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from keelrl.envs._adapter import Adapter
from keelrl.envs._tensors import copied


class ActionRepeat(Adapter):
    """A step sums its rewards, and has the last value of each `info`. An ending cuts it short."""

    def __init__(self, env: Any, times: int) -> None:
        super().__init__(env)
        self.observation_space, self.action_space = env.observation_space, env.action_space
        self._times = times

    def reset(self, **arguments: Any) -> Any:
        return self.env.reset(**arguments)

    def step(self, action: Any) -> Any:
        total: Any = 0.0
        infos: dict[str, Any] = {}
        for _ in range(self._times):
            result = self.env.step(copied(action))  # the environment may scale it in place
            try:
                obs, reward, terminated, truncated, info = result
                total = total + np.asarray(reward, np.float64)
            except (TypeError, ValueError):
                return result  # for the batch to refuse, in its own words
            if isinstance(info, Mapping):  # a batch also takes None
                infos.update(info)
            if terminated or truncated:
                break
        return obs, total, terminated, truncated, infos
