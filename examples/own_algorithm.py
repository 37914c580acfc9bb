"""Your own algorithm in plain torch, made fast by one decorator.

It is Munchausen DQN (Vieillard et al. 2020, arXiv:2007.14430): a soft Q-learning whose reward
also holds the log-probability of the action taken. Run it with: python examples/own_algorithm.py
"""

import copy

import torch
from torch import nn

import keelrl
from keelrl.replay import ReplayBuffer

TEMPERATURE, BONUS, STEPS = 0.03, 0.9, 1500
torch.set_num_threads(1)
torch.manual_seed(0)

env = keelrl.make_env("CartPole-v1", num_envs=16)
buffer = ReplayBuffer(50_000, env.obs_spec, env.action_spec, num_envs=16, n_step=5, seed=0)
q = nn.Sequential(nn.Linear(4, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 2))
target_q = copy.deepcopy(q).requires_grad_(False)
optimizer = keelrl.nn.Adam(q.parameters(), learning_rate=2e-3, max_grad_norm=10)


@keelrl.capture
def learn(batch):
    action = batch.action[:, None]
    with torch.no_grad():
        log_policy = (target_q(batch.obs) / TEMPERATURE).log_softmax(1).gather(1, action)[:, 0]
        bonus = BONUS * (TEMPERATURE * log_policy).clamp(min=-1)
        next_value = TEMPERATURE * (target_q(batch.next_obs) / TEMPERATURE).logsumexp(1)
        target = batch.reward + bonus + batch.discount * next_value
    optimizer.minimize(nn.functional.mse_loss(q(batch.obs).gather(1, action)[:, 0], target))
    with torch.no_grad():
        for slow, fast in zip(target_q.parameters(), q.parameters(), strict=True):
            slow.lerp_(fast, 0.02)


def train(steps):
    obs, playing, returns = env.reset(seed=0), torch.zeros(16), []
    for step in range(steps):
        with torch.no_grad():
            explores = torch.rand(16) < 1 - 3 * step / steps
            best = q(torch.from_numpy(obs)).argmax(1)
            actions = torch.where(explores, torch.randint(2, (16,)), best).numpy()
        outcome = env.step(actions)
        buffer.add(obs, actions, outcome)
        obs, ended = outcome.obs, torch.from_numpy(outcome.terminated | outcome.truncated)
        playing += torch.from_numpy(outcome.reward)
        returns += playing[ended].tolist()
        playing[ended] = 0
        optimizer.learning_rate = 2e-3 * (1 - step / steps)
        for _ in range(4):
            learn(buffer.sample(64).to("cpu"))
    return returns


if __name__ == "__main__":
    print(f"Mean return: {sum(train(STEPS)[-20:]) / 20:.1f}")
