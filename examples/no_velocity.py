"""CartPole and Pendulum with their velocities hidden, so that a policy needs a memory.

python examples/no_velocity.py
keelrl train ppo examples.no_velocity:CartPoleNoVel-v1 --recurrent lstm
keelrl train ppo examples.no_velocity:PendulumNoVel-v1 --recurrent lstm

Run those from the repository's root. Named by this module, the ids get their presets.
"""

import tempfile

import gymnasium
import numpy as np

import keelrl


class NoVelocity(gymnasium.ObservationWrapper):
    """Multiplies the velocities by zero, as in RL Zoo's tasks of the same names."""

    def __init__(self, env, visible):
        super().__init__(env)
        self.visible = np.array(visible, np.float32)

    def observation(self, observation):
        return observation * self.visible


def make(task, visible, **arguments):
    return NoVelocity(gymnasium.make(task, disable_env_checker=True, **arguments), visible)


for name, visible in {"CartPole": (1, 0, 1, 0), "Pendulum": (1, 1, 0)}.items():
    if (env_id := f"{name}NoVel-v1") not in gymnasium.registry:
        gymnasium.register(env_id, make, kwargs={"task": f"{name}-v1", "visible": visible})


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        run = keelrl.train("ppo", "CartPoleNoVel-v1", recurrent="lstm", out=folder)
    print(f"Mean return: {keelrl.evaluate(run.policy, 'CartPoleNoVel-v1').mean_return:.1f}")
