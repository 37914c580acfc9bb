"""Races keelrl's PPO against sb3-contrib's variants of it, for memory.py and masks.py."""

import tempfile
import time
from functools import partial
from statistics import median

from _common import verdict
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize
from torch import nn

import keelrl
from keelrl.envs import EnvSource
from keelrl.training._presets import preset

# sb3-contrib's defaults, in keelrl's names. A race states the rest.
DEFAULTS = {
    "num_envs": 1,
    "epochs": 10,
    "learning_rate": 3e-4,
    "anneal": False,
    "gamma": 0.99,
    "gae_lambda": 0.95,
    "clip_range": 0.2,
    "entropy_coef": 0.0,
    "value_coef": 0.5,
    "max_grad_norm": 0.5,
    "hidden": (64, 64),
    "activation": "tanh",
    "normalize_obs": False,
    "normalize_reward": False,
    "normalize_advantage": True,
}


def ours(env, settings, steps, seed):
    with tempfile.TemporaryDirectory() as folder:
        run = keelrl.train("ppo", env, steps=steps, seed=seed, threads=1, out=folder, **settings)
    return run.steps, run.updates, run.train_seconds


def theirs(peer, env, settings, steps, seed):
    """`peer` makes the model from an environment, its network's settings and PPO's."""
    envs = make_vec_env(env, settings["num_envs"], seed=seed)
    if settings["normalize_obs"] or settings["normalize_reward"]:
        envs = VecNormalize(
            envs, norm_obs=settings["normalize_obs"], norm_reward=settings["normalize_reward"]
        )
    activation = {"tanh": nn.Tanh, "relu": nn.ReLU}[settings["activation"]]
    rate = settings["learning_rate"]
    model = peer(
        envs,
        {"net_arch": list(settings["hidden"]), "activation_fn": activation},
        n_steps=settings["rollout_steps"],
        batch_size=settings["minibatch_size"],
        n_epochs=settings["epochs"],
        learning_rate=(lambda remaining: remaining * rate) if settings["anneal"] else rate,
        gamma=settings["gamma"],
        gae_lambda=settings["gae_lambda"],
        clip_range=settings["clip_range"],
        ent_coef=settings["entropy_coef"],
        vf_coef=settings["value_coef"],
        max_grad_norm=settings["max_grad_norm"],
        normalize_advantage=settings["normalize_advantage"],
        device="cpu",
        seed=seed,
    )
    started = time.perf_counter()
    model.learn(steps)
    seconds = time.perf_counter() - started
    updates = int(next(iter(model.policy.optimizer.state.values()))["step"])
    return model.num_timesteps, updates, seconds


def race(name, peer, env, settings, *, steps, turns, target, peers_env=None):
    """In turns, so that a slow spell of the machine falls on both. Each trains from the start.

    Both times leave out building and saving, and keelrl's its recording. One untimed rollout each
    loads what is loaded on first use.
    """
    inherited = preset("ppo", EnvSource.of(env).task).keys() - settings.keys() - {"steps"}
    assert not inherited, f"the preset would decide {sorted(inherited)}"
    sides = partial(ours, env, settings), partial(theirs, peer, peers_env or env, settings)
    for side in sides:
        side(settings["num_envs"] * settings["rollout_steps"], 0)
    work = steps, steps // settings["minibatch_size"] * settings["epochs"]
    rates = [], []
    for seed in range(turns):
        for side, found in zip(sides, rates, strict=True):
            *done, seconds = side(steps, seed)
            assert tuple(done) == work, f"{done} steps and updates, in place of {work}"
            found.append(steps / seconds)
    our_rate, their_rate = map(median, rates)
    print(f"{name}: keelrl {our_rate:,.0f}, sb3-contrib {their_rate:,.0f} steps/s")
    return verdict("  Times sb3-contrib's rate", our_rate / their_rate, target)
