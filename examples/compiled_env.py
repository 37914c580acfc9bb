"""Your own environment, written for one agent in plain Python and run as a compiled batch.

python examples/compiled_env.py
keelrl train ppo examples/compiled_env.py:docking
"""

import math
import tempfile

import numpy as np

import keelrl
from keelrl.envs import Dynamics
from keelrl.specs import Box

DT = 0.1


def reset(state, rng):
    """A craft at rest, somewhere near its dock. The state is x, y and their velocities."""
    state[0] = rng.uniform(-1, 1)
    state[1] = rng.uniform(-1, 1)


def step(state, thrust, rng):
    for axis in range(2):
        state[2 + axis] += DT * (thrust[axis] + rng.normal(0, 0.05))
        state[axis] += DT * state[2 + axis]
    distance = math.hypot(state[0], state[1])
    docked = distance < 0.1 and math.hypot(state[2], state[3]) < 0.2
    return 10.0 if docked else -DT * distance, docked


docking = Dynamics(
    reset=reset,
    step=step,
    obs_spec=Box(-np.inf, np.inf, (4,)),
    action_spec=Box(-1, 1, (2,)),
    max_steps=100,
)

if __name__ == "__main__":
    keelrl.check_env(docking)
    with tempfile.TemporaryDirectory() as folder:
        run = keelrl.train("ppo", docking, steps=100_000, learning_rate=1e-3, out=folder)
    print(f"Mean return: {keelrl.evaluate(run.policy, docking).mean_return:.1f}")
