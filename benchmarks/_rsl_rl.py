"""PPO on thousands of torch Pendulums, in keelrl and in rsl_rl, one rollout at a time.

Both step the same environment, with rsl_rl's default settings. rsl_rl has no discrete actions.
"""

import contextlib
import io
import tempfile
import time
from statistics import median

import torch

import keelrl

ROLLOUT_STEPS, EPOCHS, MINIBATCHES = 24, 5, 4


@contextlib.contextmanager
def keelrl_turn(num_envs, hidden, device, task="Pendulum-v1", **settings):
    """Yields a function that collects one rollout and learns from it."""
    rows = num_envs * ROLLOUT_STEPS
    with (
        tempfile.TemporaryDirectory() as folder,
        keelrl.Trainer(
            "ppo",
            task,
            out=folder,
            backend="torch",
            device=device,
            threads=torch.get_num_threads(),
            num_envs=num_envs,
            steps=10**12,
            checkpoint_every=10**12,
            rollout_steps=ROLLOUT_STEPS,
            epochs=EPOCHS,
            minibatch_size=rows // MINIBATCHES,
            hidden=hidden,
            activation="elu",
            entropy_coef=0.01,
            adaptive_kl=0.01,
            **settings,
        ) as trainer,
    ):
        yield iter(trainer).__next__


def rsl_rl_turn(num_envs, hidden, device):
    from rsl_rl.runners import OnPolicyRunner

    model = {"class_name": "MLPModel", "hidden_dims": hidden, "obs_normalization": True}
    config = {
        "num_steps_per_env": ROLLOUT_STEPS,
        "save_interval": 10**9,
        "obs_groups": {"actor": ["policy"], "critic": ["policy"]},
        "algorithm": {
            "class_name": "PPO",
            "num_learning_epochs": EPOCHS,
            "num_mini_batches": MINIBATCHES,
            "use_clipped_value_loss": False,  # which keelrl's loss does not have
        },
        "actor": model | {"distribution_cfg": {"class_name": "GaussianDistribution"}},
        "critic": dict(model),
    }
    with contextlib.redirect_stdout(io.StringIO()):
        runner = OnPolicyRunner(_Pendulums(num_envs, device), config, device=device)
    return lambda: runner.learn(1)


def steps_a_second(turns, num_envs, rounds):
    """Of each, as a median. They alternate, so that a change in the machine's speed meets all."""
    wait = torch.cuda.synchronize if torch.cuda.is_available() else int

    def seconds(turn):
        started = time.perf_counter()
        turn()
        wait()
        return time.perf_counter() - started

    timings = [[seconds(turn) for turn in turns] for _ in range(2 + rounds)][2:]
    return [num_envs * ROLLOUT_STEPS / median(each) for each in zip(*timings, strict=True)]


class _Pendulums:
    """rsl_rl's VecEnv."""

    num_actions, max_episode_length = 1, 200

    def __init__(self, num_envs, device):
        self.num_envs, self.device, self.cfg = num_envs, device, {}
        self._env = keelrl.make_env(
            "Pendulum-v1", num_envs=num_envs, backend="torch", device=device
        )
        self._obs = self._env.reset(seed=0)

    def get_observations(self):
        from tensordict import TensorDict

        return TensorDict({"policy": self._obs}, [self.num_envs])

    def step(self, actions):
        step = self._env.step(actions)
        self._obs, ended = step.obs, step.terminated | step.truncated
        return self.get_observations(), step.reward, ended, {"time_outs": step.truncated}
