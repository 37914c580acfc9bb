"""The five works of training_speed.py, in keelrl's names. Each peer translates them.

What a work does not state follows rejax's defaults. Its steps are one turn's: a second or two.
"""

from typing import NamedTuple


class Work(NamedTuple):
    algorithm: str
    env: str
    steps: int
    settings: dict

    def updates(self, steps):
        """The gradient steps that go with so many environment steps."""
        if self.algorithm == "ppo":
            return steps // self.settings["minibatch_size"] * self.settings["epochs"]
        return steps


ALL = {"learning_rate": 3e-4, "anneal": False, "gamma": 0.99, "normalize_obs": False}
PPO = ALL | {
    "rollout_steps": 32,
    "hidden": (64, 64),
    "activation": "tanh",
    "gae_lambda": 0.95,
    "clip_range": 0.2,
    "entropy_coef": 0.01,
    "value_coef": 0.5,
    "max_grad_norm": 0.5,
    "normalize_advantage": True,
    "normalize_reward": False,
    "log_std": 0.0,
}
# Every step acts with the network and is followed by one update, from the first step on.
OFF_POLICY = ALL | {
    "num_envs": 1,
    "rollout_steps": 1,
    "updates_per_step": 1,
    "warmup_steps": 0,
    "buffer_size": 100_000,
    "n_step": 1,
    "prioritized": False,
    "hidden": (64, 64),
    "activation": "relu",
    "max_grad_norm": 0,
}
SAC = OFF_POLICY | {"tau": 0.01, "temperature": 1.0, "target_entropy": -1.0}
DQN = OFF_POLICY | {
    "double": True,
    "dueling": False,
    "huber_delta": 1e9,  # so the loss is the squared error
    "target_every": 1,  # keelrl copies the weights as often as the peers blend them in
    "exploration_fraction": 0.1,
    "final_epsilon": 0.05,
}

FEW_ENVS = {"num_envs": 8, "minibatch_size": 256, "epochs": 20}
MANY_ENVS = {"num_envs": 256, "minibatch_size": 1024, "epochs": 2}
WORKS = {
    "W1": Work("ppo", "CartPole-v1", 30_720, PPO | FEW_ENVS),
    "W2": Work("ppo", "CartPole-v1", 245_760, PPO | MANY_ENVS),
    "W3": Work("sac", "Pendulum-v1", 3_000, SAC | {"batch_size": 100}),
    "W4": Work("dqn", "CartPole-v1", 8_000, DQN | {"batch_size": 64}),
    "W5": Work("sac", "Pendulum-v1", 150, SAC | {"batch_size": 256, "hidden": (256, 256)}),
}
