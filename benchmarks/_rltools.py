"""RLtools' side of training_speed.py: C++ with its own Pendulum, compiled once for each work.

The package builds with -O3 -march=native -ffast-math, on MKL if that is installed and else on the
system's BLAS. It reports no count of updates. Where its work differs from keelrl's:
- PPO has FAST_TANH, a ratio of polynomials within 0.024 of tanh. With the exact one it is about
  two fifths slower. It never clips the gradient, and standardizes advantages in each minibatch.
- SAC works out the target once for each critic, where keelrl shares it. It must begin with a
  batch of random steps, which are neither timed nor counted.
"""

import contextlib
import io
import math
import sys
import time
import zlib
from pathlib import Path

import rltools

PENDULUM = {
    "path": str(Path(__file__).with_name("_rltools_pendulum")),
    "observation_dim": 3,
    "action_dim": 1,
}


def networks(ours):
    (width,) = set(ours["hidden"])
    activation = {"relu": "RELU", "tanh": "FAST_TANH"}[ours["activation"]]
    shape = {
        "HIDDEN_DIM": width,
        "NUM_LAYERS": len(ours["hidden"]) + 1,
        "ACTIVATION_FUNCTION": activation,
    }
    return {f"{role}_{name}": shape[name] for role in ("ACTOR", "CRITIC") for name in shape}


def ppo(ours, steps):
    return {
        "TOTAL_STEP_LIMIT": steps,
        "ON_POLICY_RUNNER_STEPS_PER_ENV": ours["rollout_steps"],
        "BATCH_SIZE": ours["minibatch_size"],
        "N_EPOCHS": ours["epochs"],
        "LAMBDA": ours["gae_lambda"],
        "EPSILON_CLIP": ours["clip_range"],
        "ACTION_ENTROPY_COEFFICIENT": ours["entropy_coef"],
        "INITIAL_ACTION_STD": math.exp(ours["log_std"]),
    }


def sac(ours, steps):
    return {
        "STEP_LIMIT": ours["batch_size"] + steps,
        "N_WARMUP_STEPS": ours["batch_size"],
        "ACTOR_BATCH_SIZE": ours["batch_size"],
        "CRITIC_BATCH_SIZE": ours["batch_size"],
        "REPLAY_BUFFER_CAP": ours["buffer_size"],
        "CRITIC_POLYAK": 1 - ours["tau"],
        "ALPHA": ours["temperature"],
        "TARGET_ENTROPY": ours["target_entropy"],
    }


def prepare(work):
    assert work.env == "Pendulum-v1"
    ours = work.settings
    kind, translate = {"ppo": (rltools.PPO, ppo), "sac": (rltools.SAC, sac)}[work.algorithm]
    theirs = translate(ours, work.steps) | networks(ours)
    theirs |= {
        "N_ENVIRONMENTS": ours["num_envs"],
        "GAMMA": ours["gamma"],
        "OPTIMIZER_ALPHA": ours["learning_rate"],
    }
    name = f"race_{zlib.crc32(repr((sys.prefix, theirs)).encode()):x}"  # each keeps its own build
    with contextlib.redirect_stdout(io.StringIO()) as log:
        try:
            module = kind(
                PENDULUM, interface_name=name, enable_evaluation=False, force_blas=True, **theirs
            )
        except Exception as error:
            raise SystemExit(f"{log.getvalue()}{error} It needs a BLAS.") from error
    calls = work.steps // (ours["num_envs"] * ours["rollout_steps"])

    def turn(seed):
        state = module.State(seed)
        for _ in range(theirs.get("N_WARMUP_STEPS", 0)):
            state.step()
        started = time.perf_counter()
        for _ in range(calls):
            ended = state.step()
        seconds = time.perf_counter() - started
        assert not ended, "its last step was past its limit"
        assert state.step(), "it had steps left"
        return work.steps, None, seconds

    return turn
