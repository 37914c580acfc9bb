"""What the training benchmarks share. Import it first: it sets one thread for every library."""

import os
import platform
from importlib.metadata import PackageNotFoundError, version

THREAD_VARIABLES = "OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"
for variable in THREAD_VARIABLES:
    os.environ[variable] = "1"

SEEDS = range(5)  # the presets were tuned on seeds from 100 up

# RL Zoo's settings for ppo on CartPole-v1, in keelrl's names.
ZOO_CARTPOLE = {
    "num_envs": 8,
    "rollout_steps": 32,
    "minibatch_size": 256,
    "epochs": 20,
    "learning_rate": 1e-3,
    "anneal": True,
    "gamma": 0.98,
    "gae_lambda": 0.8,
    "clip_range": 0.2,
    "entropy_coef": 0.0,
    "value_coef": 0.5,
    "max_grad_norm": 0.5,
    "hidden": (64, 64),
    "activation": "tanh",
    "normalize_obs": False,
    "normalize_reward": False,
}


def print_setup(*packages):
    versions = []
    for package in ("keelrl", "torch", "numba", "gymnasium", *packages):
        try:
            versions.append(f"{package} {version(package)}")
        except PackageNotFoundError:
            versions.append(f"no {package}")
    machine = f"{platform.system()} {platform.machine()}, {os.cpu_count()} cores"
    print(f"{machine}, Python {platform.python_version()}, {', '.join(versions)}\n", flush=True)


def verdict(name, value, target, *, at_most=False):
    """Print a figure beside its target, and return whether it is met."""
    met = value <= target if at_most else value >= target
    bound = "at most" if at_most else "at least"
    print(f"{name}: {value:,.2f} ({bound} {target}): {'met' if met else 'MISSED'}", flush=True)
    return met
