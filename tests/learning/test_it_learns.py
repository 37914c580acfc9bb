"""Each algorithm solves a one-step task for each kind of observation and action."""

from functools import partial

import numpy as np
import pytest
import torch
from gymnasium import spaces
from toys import Guess

import keelrl

BIT = spaces.Discrete(2)
FRAME = spaces.Box(0, 255, (10, 10, 3), np.uint8)


def frame(coin):
    image = np.zeros(FRAME.shape, np.uint8)
    image[5 * coin : 5 * coin + 5] = 255
    return image


TASKS = {
    "badly scaled vector": (spaces.Box(0, 2000, (2,)), lambda coin: np.array([1000 + coin, 7])),
    "image": (FRAME, frame),
    "nested": (
        spaces.Dict(z=FRAME, a=spaces.Tuple([spaces.MultiBinary(2), spaces.Discrete(2, start=5)])),
        lambda coin: {"z": frame(0), "a": ([0, 1], 5 + coin)},
    ),
    "multi-discrete actions": (
        BIT,
        int,
        spaces.MultiDiscrete([3, 2], start=[-1, 0]),
        lambda coin, action: np.mean(action == [-coin, coin]),
    ),
    "continuous actions": (
        BIT,
        int,
        spaces.Box(10, 30, (2,)),
        lambda coin, action: 1 - np.mean((action - [15 + 10 * coin, 25]) ** 2) / 25,
    ),
}
# A narrow Gaussian, because a wide one that is clipped does best with its mean off the mark.
QUICK = {"steps": 3200, "rollout_steps": 8, "learning_rate": 3e-3, "log_std": -1.5, "threads": 1}
SETTINGS = {"pg": QUICK, "a2c": QUICK | {"learning_rate": 1e-3}, "ppo": QUICK | {"epochs": 2}}


@pytest.mark.parametrize("algorithm", SETTINGS)
@pytest.mark.parametrize("task", TASKS)
def test_a_one_step_task_is_solved(algorithm, task, tmp_path):
    env = partial(Guess, *TASKS[task])
    keelrl.train(algorithm, env, out=tmp_path, anneal=True, **SETTINGS[algorithm])
    assert keelrl.evaluate(tmp_path, env, episodes=32).mean_return > 0.9


OFF_POLICY = {
    "steps": 1200,
    "warmup_steps": 200,
    "updates_per_step": 0.25,
    "batch_size": 32,
    "buffer_size": 2000,
    "hidden": [32],
    "learning_rate": 5e-3,
    "threads": 1,
}


@pytest.mark.parametrize(
    ("algorithm", "task", "settings"),
    [
        ("dqn", TASKS["badly scaled vector"], {}),
        ("dqn", TASKS["nested"], {"dueling": True, "prioritized": True, "n_step": 3}),
        ("sac", TASKS["continuous actions"], {"updates_per_step": 0.8, "temperature": 0.1}),
        (
            "td3",
            TASKS["continuous actions"],
            {"updates_per_step": 0.8, "hidden": [64, 64], "policy_delay": 8},
        ),
    ],
)
def test_a_one_step_task_is_solved_from_replay(algorithm, task, settings, tmp_path):
    env = partial(Guess, *task)
    keelrl.train(algorithm, env, out=tmp_path, anneal=True, **OFF_POLICY | settings)
    assert keelrl.evaluate(tmp_path, env, episodes=32).mean_return > 0.9


def test_ppo_solves_cartpole_with_its_preset(tmp_path):
    keelrl.train("ppo", "CartPole-v1", steps=50_000, out=tmp_path)
    assert keelrl.evaluate(tmp_path, episodes=20).mean_return >= 475


@pytest.mark.parametrize("device", ["cuda", "mps"])
@pytest.mark.parametrize("task", TASKS)
def test_an_accelerator_trains_resumes_and_hands_over_to_the_cpu(device, task, tmp_path):
    try:  # a virtual Mac can say that it has MPS, and then refuse every allocation
        torch.ones(1, device=device).cpu()
    except (AssertionError, RuntimeError):
        pytest.skip(f"this machine has no {device} device that works")
    env = partial(Guess, *TASKS[task])
    keelrl.train("ppo", env, out=tmp_path, device=device, anneal=True, **SETTINGS["ppo"])
    assert keelrl.resume(tmp_path, env=env, steps=4000).policy.device.type == device
    assert keelrl.evaluate(tmp_path, env, episodes=32).mean_return > 0.9
