"""Stable-Baselines3: RL Zoo's PPO on CartPole-v1, and its side of training_speed.py.

As a script, it trains that PPO for the given seed and steps and saves it, as a user's would.
"""

import sys
import time

from _common import ZOO_CARTPOLE as ZOO
from stable_baselines3 import DQN, PPO, SAC
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from torch import nn

ZOO_STEPS = 100_000


def zoo_ppo(seed):
    return PPO(
        "MlpPolicy",  # two separate 64x64 tanh networks
        make_vec_env("CartPole-v1", ZOO["num_envs"], seed=seed),
        n_steps=ZOO["rollout_steps"],
        batch_size=ZOO["minibatch_size"],
        n_epochs=ZOO["epochs"],
        gamma=ZOO["gamma"],
        gae_lambda=ZOO["gae_lambda"],
        learning_rate=lambda remaining: remaining * ZOO["learning_rate"],
        clip_range=lambda remaining: remaining * ZOO["clip_range"],
        device="cpu",
        seed=seed,
    )


class AfterEachUpdate(BaseCallback):
    """Calls `keep_going(steps)` between updates, and stops training when it says no."""

    def __init__(self, keep_going):
        super().__init__()
        self.keep_going, self.going = keep_going, True

    def _on_rollout_start(self):
        self.going = self.keep_going(self.model.num_timesteps)

    def _on_step(self):
        return self.going


def ppo(ours):
    return PPO, {
        "n_steps": ours["rollout_steps"],
        "batch_size": ours["minibatch_size"],
        "n_epochs": ours["epochs"],
        "gae_lambda": ours["gae_lambda"],
        "clip_range": ours["clip_range"],
        "ent_coef": ours["entropy_coef"],
        "vf_coef": ours["value_coef"],
        "max_grad_norm": ours["max_grad_norm"],
    }


def off_policy(ours):
    same = {name: ours[name] for name in ("batch_size", "buffer_size")}
    return same | {"learning_starts": 0, "train_freq": 1, "gradient_steps": 1}


def sac(ours):
    return SAC, off_policy(ours) | {"tau": ours["tau"]}


def dqn(ours):
    """It has no double form, so it makes one forward pass fewer. It always clips the gradient."""
    return DQN, off_policy(ours) | {
        "target_update_interval": ours["target_every"],
        "exploration_fraction": ours["exploration_fraction"],
        "exploration_final_eps": ours["final_epsilon"],
    }


def prepare(work):
    ours = work.settings
    kind, theirs = {"ppo": ppo, "sac": sac, "dqn": dqn}[work.algorithm](ours)
    theirs |= {"learning_rate": ours["learning_rate"], "gamma": ours["gamma"], "device": "cpu"}
    activation = {"tanh": nn.Tanh, "relu": nn.ReLU}[ours["activation"]]

    def turn(seed):
        env = make_vec_env(work.env, ours["num_envs"], seed=seed)
        network = {"net_arch": list(ours["hidden"]), "activation_fn": activation}
        model = kind("MlpPolicy", env, policy_kwargs=network, seed=seed, **theirs)
        started = time.perf_counter()
        model.learn(work.steps)
        seconds = time.perf_counter() - started
        optimizer = (model.critic if kind is SAC else model.policy).optimizer
        return model.num_timesteps, int(next(iter(optimizer.state.values()))["step"]), seconds

    return turn


if __name__ == "__main__":
    seed, steps, path = sys.argv[1:]
    stop = AfterEachUpdate(lambda done: done < int(steps))
    zoo_ppo(int(seed)).learn(ZOO_STEPS, callback=stop).save(path)
