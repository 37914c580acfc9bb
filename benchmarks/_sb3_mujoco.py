"""Stable-Baselines3's side of mujoco_scores.py: one run, in a folder that `keelrl compare` reads.

usage: _sb3_mujoco.py ALGORITHM ENV SEED STEPS EVAL_EVERY EVAL_EPISODES OUT
"""

import _common  # noqa: F401  # isort: skip

import json
import sys
from pathlib import Path

import numpy as np
import tomli_w
from sb3_contrib import TQC, CrossQ
from stable_baselines3 import PPO, SAC, TD3
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.noise import NormalActionNoise
from stable_baselines3.common.vec_env import VecNormalize

import keelrl


def model_for(algorithm, env, seed):
    """RL Zoo's settings, but PPO has SB3's defaults, and CrossQ the narrow critics of ours."""
    common = {"policy": "MlpPolicy", "seed": seed, "device": "cpu"}
    if algorithm == "ppo":
        return PPO(env=VecNormalize(env), **common)
    if algorithm == "crossq":
        narrow = {"net_arch": {"pi": [256, 256], "qf": [256, 256]}}
        return CrossQ(env=env, learning_starts=5000, policy_kwargs=narrow, **common)
    if algorithm == "td3":
        shape = env.action_space.shape
        common["action_noise"] = NormalActionNoise(np.zeros(shape), np.full(shape, 0.1))
    kind = {"sac": SAC, "td3": TD3, "tqc": TQC}[algorithm]
    return kind(env=env, learning_starts=10_000, **common)


class Evaluations(BaseCallback):
    """Plays the very episodes that a keelrl run of the same seed is evaluated on."""

    def __init__(self, env_id, every, episodes):
        super().__init__()
        self.env_id, self.every, self.episodes, self.lines = env_id, every, episodes, []

    def _on_step(self):
        if self.num_timesteps % self.every == 0:
            options = {"episodes": self.episodes, "seed": self.model.seed}
            score = keelrl.evaluate(self.act, self.env_id, **options).mean_return
            self.lines.append({"steps": self.num_timesteps, "eval_return": score})
        return True

    def act(self, obs):
        if normalizer := self.model.get_vec_normalize_env():
            obs = normalizer.normalize_obs(obs)
        return self.model.predict(obs, deterministic=True)[0]


def main(algorithm, env_id, seed, steps, every, episodes, out):
    evaluations = Evaluations(env_id, every, episodes)
    model_for(algorithm, make_vec_env(env_id, seed=seed), seed).learn(steps, evaluations)
    out.mkdir(parents=True, exist_ok=True)
    lines = "".join(json.dumps(line) + "\n" for line in evaluations.lines)
    (out / "metrics.jsonl").write_text(lines, encoding="utf-8")
    about = {"format": 1, "algorithm": f"sb3-{algorithm}", "own_algorithm": True, "env": env_id}
    config = tomli_w.dumps(about | {"seed": seed, "steps": steps})
    (out / "config.toml").write_text(config, encoding="utf-8")  # last, to mark a whole run


if __name__ == "__main__":
    algorithm, env_id, *numbers, out = sys.argv[1:]
    main(algorithm, env_id, *map(int, numbers), Path(out))
