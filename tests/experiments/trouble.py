"""An environment and an algorithm that misbehave on cue, for the processes of an experiment."""

import os
import time
from dataclasses import dataclass
from pathlib import Path

import gymnasium as gym
import numpy as np

from keelrl.algorithms import PPO, PPOConfig


@dataclass(frozen=True, kw_only=True)
class TroubleConfig(PPOConfig):
    """`aim` decides the score, and nothing is learned."""

    aim: float = 0.0
    fault: str = "none"
    capture: str = "never"
    epochs: int = 1


class Trouble(PPO):
    """A file named `raise-SEED`, `exit-SEED` or `slow-SEED` in the current folder is its cue."""

    Config = TroubleConfig

    def learn(self, rollout):
        cues = {cue for cue in ("raise", "exit", "slow") if Path(f"{cue}-{self.seed}").exists()}
        if "raise" in cues or self.config.fault == "raise":
            raise KeyError("on cue")
        if "exit" in cues:
            os._exit(3)
        if "slow" in cues:
            Path(f"learning-{self.seed}").touch()
            time.sleep(0.2)
        return super().learn(rollout)

    def loss(self, batch):
        terms = super().loss(batch)
        return terms | {"loss": terms["loss"] * (np.nan if self.config.fault == "nan" else 1)}

    @property
    def seed(self):
        return self._updater.seed


class Aims(Trouble):
    """Always takes the action `aim`."""

    def learn(self, rollout):
        results = super().learn(rollout)
        last = [layer for layer in self.policy.actor.modules() if hasattr(layer, "bias")][-1]
        last.weight.data.zero_()
        last.bias.data.fill_(self.config.aim)
        return results


class Target(gym.Env):
    """One step, which pays minus the action's distance from 0.5."""

    observation_space = action_space = gym.spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.np_random.uniform(-1, 1, 1).astype(np.float32), {}

    def step(self, action):
        return np.zeros(1, np.float32), -abs(float(action[0]) - 0.5), True, False, {}
