"""Prioritized replay draws by priority, and DQN trains on it."""

import sys

import numpy as np

import keelrl
from keelrl.replay import Prioritized, ReplayBuffer

with keelrl.make_env("CartPole-v1", num_envs=2) as env:
    sampler = Prioritized(alpha=1.0)
    buffer = ReplayBuffer(64, env.obs_spec, env.action_spec, num_envs=2, sampler=sampler, seed=0)
    obs, actions = env.reset(seed=0), np.array([0, 1])
    buffer.add(obs, actions, env.step(actions))
rare, common = np.unique(buffer.sample(64).id)
buffer.update_priorities(np.array([rare, common]), np.array([1.0, 9.0]))
assert abs(np.mean(buffer.sample(4000).id == common) - 0.9) < 0.02

run = keelrl.train(
    "dqn", "CartPole-v1", steps=3000, prioritized=True, n_step=3, seed=0, out=sys.argv[1]
)
assert run.steps >= 3000
assert run.updates > 0
