"""A short run of each kind of algorithm, with each capability, in a toy simulator."""

from dataclasses import fields
from functools import partial

import pytest
from tensor_toys import Aim, Call, Forbidding, Recall, Team

from keelrl.algorithms import ALGORITHMS

SMALL = {"hidden": [8], "anneal": True, "batch_size": 4, "buffer_size": 64, "rollout_steps": 2}
SMALL |= {"minibatch_size": 2, "epochs": 1, "target_every": 2, "warmup_steps": 8, "n_step": 2}
SMALL |= {"updates_per_step": 0.25, "num_quantiles": 4, "normalize_obs": True, "num_envs": 2}
MEMORY = {"recurrent": "gru", "recurrent_size": 2, "sequence_length": 2, "burn_in": 1}
slow = partial(pytest.param, marks=pytest.mark.slow)
RUNS = [
    ("ppo", Aim, {"adaptive_kl": 0.01}),
    ("sac", Aim, {"prioritized": True}),
    slow("ppo", Recall, MEMORY),
    slow("ppo", Forbidding, {}),
    slow("a2c", Call, {}),
    slow("pg", Aim, {}),
    slow("pqn", Forbidding, {}),
    slow("dqn", Forbidding, MEMORY | {"prioritized": True}),
    slow("dqn", Call, {"frame_stack": 2}),
    slow("td3", Aim, {}),
    slow("sac", Aim, {"gsde": True, "gsde_steps": 3}),
    slow("tqc", Aim, {}),
    slow("crossq", Aim, {}),
    slow("mappo", Team, MEMORY),
    slow("dqn", Team, {}),
]


def small(name, **extras):
    known = {field.name for field in fields(ALGORITHMS[name].Config) if field.init} | {"num_envs"}
    return {key: value for key, value in (SMALL | extras).items() if key in known}
