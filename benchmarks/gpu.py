"""Runs every test and benchmark that needs a GPU. The machine needs only torch and Numba.

python benchmarks/gpu.py --fetch 3.12    # first, with a network: wheels for that Python, in .wheels
python benchmarks/gpu.py [--skip-tests] [--skip-timings]
"""

from _common import print_setup, verdict  # isort: skip
import _offline  # isort: skip

import argparse
import os
import subprocess
import sys
import tempfile
import time
from functools import partial
from importlib.util import find_spec
from statistics import median

import _rsl_rl
import numpy as np
import torch

import keelrl
from keelrl import algorithms
from keelrl.collector import Collector
from keelrl.replay import Batch
from keelrl.specs import Box, Discrete

TESTS = "tests/test_gpu.py", "tests/capture", "tests/learning/test_it_learns.py"
TESTS += "tests/on_device/test_gpu.py", "tests/replay"
SECONDS_FOR_TESTS = 330  # which leaves the timings the rest of ten minutes
ROUNDS, SECONDS_A_ROUND = 7, 0.05
VECTOR, TORQUES = Box(-1, 1, (17,)), Box(-1, 1, (6,))  # HalfCheetah's shapes
FRAMES, BUTTONS = Box(0, 255, (4, 84, 84), np.uint8), Discrete(6)


def run_tests():
    options = "-q", "--tb=short", "-m", "", "-k", "cuda or gpu", f"-n{min(os.cpu_count(), 12)}"
    command = sys.executable, "-m", "pytest", *options, *TESTS
    try:
        done = subprocess.run(command, cwd=_offline.ROOT, check=False, timeout=SECONDS_FOR_TESTS)
    except subprocess.TimeoutExpired:
        print(f"\nThe tests were stopped after {SECONDS_FOR_TESTS} s.")
        return False
    return done.returncode == 0


def make(name, obs_spec, action_spec, device, **settings):
    config = getattr(algorithms, f"{name}Config")(**settings)
    return getattr(algorithms, name)(obs_spec, action_spec, config, device=device)


def update(name, obs_spec, action_spec, size, device, capture, **settings):
    """From a batch of NumPy arrays, as replay gives it, so the copy to the GPU is counted."""
    rng, ones = np.random.default_rng(0), np.ones(size, np.float32)
    batch = Batch(
        obs=obs_spec.sample(size, rng=rng),
        action=action_spec.sample(size, rng=rng),
        reward=rng.standard_normal(size, np.float32),
        discount=0.99 * ones,
        next_obs=obs_spec.sample(size, rng=rng),
        terminated=ones < 0,
        steps=ones.astype(np.int64),
        weight=ones,
        id=np.arange(size),
    )
    algorithm = make(name, obs_spec, action_spec, device, capture=capture, **settings)
    return partial(algorithm.update, batch)


def update_from_replay(device, capture):
    """Of a simulator's buffer, so that all is on the device."""
    sac = make("SAC", VECTOR, TORQUES, device, capture=capture, buffer_size=2**14)
    buffer, obs = sac.make_buffer(4096, device=device), torch.randn(4096, 17, device=device)
    never = obs[:, 0] > 99
    step = keelrl.Step(obs=obs, final_obs=obs, reward=obs[:, 0], terminated=never, truncated=never)
    buffer.add(obs, obs[:, :6].tanh(), step)
    return partial(sac.update, buffer.sample(256))


def ppo_update(device, capture):
    env = keelrl.make_env("Pendulum-v1", num_envs=16)
    ppo = make(
        "PPO", env.obs_spec, env.action_spec, device, capture=capture, epochs=4, minibatch_size=256
    )
    return partial(ppo.update, Collector(env, ppo.policy, rollout_steps=128).collect())


def acting(device, capture):
    env = keelrl.make_env("Pendulum-v1", num_envs=8)
    policy = make("SAC", env.obs_spec, env.action_spec, device).policy
    return Collector(env, policy, rollout_steps=1, capture=capture).collect


CALLS = {
    "SAC update, batch 256": update_from_replay,
    "The same from the host": partial(update, "SAC", VECTOR, TORQUES, 256),
    "TD3 update, batch 256": partial(update, "TD3", VECTOR, TORQUES, 256),
    "DQN update, batch 64": partial(update, "DQN", VECTOR, BUTTONS, 64),
    "DQN update, 32 Atari frames": partial(update, "DQN", FRAMES, BUTTONS, 32, hidden=()),
    "PPO update, 32 steps of 256": ppo_update,
    "SAC acting, a step of 8 envs": acting,
}
RUNS = {
    "train sac Pendulum-v1": ("sac", "Pendulum-v1", {"steps": 800, "warmup_steps": 100}),
    "train dqn CartPole-v1": ("dqn", "CartPole-v1", {"steps": 3000}),
    "train ppo CartPole-v1": ("ppo", "CartPole-v1", {"steps": 4096}),
}


def seconds_a_call(call, count):
    """With the GPU's queue emptied at both ends."""
    wait = torch.cuda.synchronize if torch.cuda.is_available() else int
    wait()
    start = time.perf_counter()
    for _ in range(count):
        call()
    wait()
    return (time.perf_counter() - start) / count


def median_seconds(calls):
    """They take turns, so that a change in the machine's speed meets them all."""
    for call in calls:
        seconds_a_call(call, 4)
    counts = [max(round(SECONDS_A_ROUND / seconds_a_call(call, 2)), 2) for call in calls]
    rounds = [list(map(seconds_a_call, calls, counts)) for _ in range(ROUNDS)]
    return [median(column) for column in zip(*rounds, strict=True)]


def steps_a_second(algorithm, env, settings, device, capture):
    with tempfile.TemporaryDirectory() as folder:
        run = keelrl.train(algorithm, env, out=folder, device=device, capture=capture, **settings)
    if capture != "never" and not run.captured:
        raise SystemExit(f"{algorithm} ran eagerly: {run.fallback}")
    return run.steps / run.train_seconds


def run_timings(device):
    def row(name, eager, captured, cpu, gain):
        print(f"{name:38}{eager:10,.0f}{captured:10,.0f}{gain:7.1f}{cpu:14,.0f}", flush=True)
        return gain

    ways = (device, "never"), (device, "auto"), ("cpu", "auto")
    print(f"{'':38}{'eager':>10}{'captured':>10}{'gain':>7}{'one CPU core':>14}")
    gains = []
    for name, prepare in CALLS.items():
        eager, captured, cpu = median_seconds([prepare(*way) for way in ways])
        gains.append(row(f"{name}, us", 1e6 * eager, 1e6 * captured, 1e6 * cpu, eager / captured))
    for name, work in RUNS.items():
        rounds = [[steps_a_second(*work, *way) for way in ways] for _ in range(3)]
        eager, captured, cpu = map(median, zip(*rounds, strict=True))
        row(f"{name}, steps/s", eager, captured, cpu, captured / eager)
    return verdict("\nSAC's update, captured over eager", gains[0], 5)


def run_simulators(device):
    """PPO with rsl_rl's settings and 64x64 networks, where the environments are."""
    sizes, rounds = ((4096, 16_384, 65_536), 15) if device != "cpu" else ((4096,), 2)
    rates = []
    for num_envs in sizes:
        with _rsl_rl.keelrl_turn(num_envs, (64, 64), device, "CartPole-v1") as turn:
            rates += _rsl_rl.steps_a_second([turn], num_envs, rounds)
        print(f"PPO in {num_envs:,} torch CartPoles: {rates[-1]:,.0f} steps a second", flush=True)
    is_fast = verdict("Millions of steps a second", max(rates) / 1e6, 10)
    if not find_spec("rsl_rl"):
        print("rsl_rl is not here to race. Run this script with --fetch first.")
        return False
    with _rsl_rl.keelrl_turn(4096, (64, 64), device) as turn:
        turns = turn, _rsl_rl.rsl_rl_turn(4096, (64, 64), device)
        ours, theirs = _rsl_rl.steps_a_second(turns, 4096, rounds)
    return verdict("keelrl over rsl_rl, in 4,096 Pendulums", ours / theirs, 3) and is_fast


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--skip-tests", action="store_true")
    parser.add_argument("--skip-timings", action="store_true")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--fetch", metavar="PYTHON", help="only download wheels, for this version")
    arguments = parser.parse_args()
    if arguments.fetch:
        return _offline.fetch(arguments.fetch)
    if arguments.device != "cpu" and not torch.cuda.is_available():
        raise SystemExit("torch sees no GPU.")
    has_passed = arguments.skip_tests or run_tests()
    print_setup("rsl-rl-lib")
    if torch.cuda.is_available():
        print(torch.cuda.get_device_name(arguments.device), "\n")
    is_fast = arguments.skip_timings or run_timings(arguments.device) & run_simulators(
        arguments.device
    )
    if not arguments.skip_tests:
        print(f"GPU tests: {'passed' if has_passed else 'FAILED'}")
    raise SystemExit(not (has_passed and is_fast))


if __name__ == "__main__":
    main()
