"""Resets some of a VMAS batch's environments, by the cheapest way that is known to be right.

VMAS resets one environment or all, and all cost about as much as two. So for several it pays to
reset all, and to put the others' state back. That needs every part of the state to be found, which
is sure only for a scenario whose code we know.
"""

import sys
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from keelrl._arrays import rows_of

# These end early, start each environment independently, and keep their state in `_attributes`.
KNOWN_SCENARIOS = ("balance", "dispersion", "navigation", "reverse_transport", "transport")
_FEW = 2


def reset_ended(env: Any, ended: Tensor) -> bool:
    """Whether any had ended. VMAS takes indices on the host, so this waits for the device."""
    indices = ended.nonzero()[:, 0].tolist()
    if len(indices) == env.num_envs:
        env.reset(return_observations=False)
    elif len(indices) > _FEW and _is_known(env.scenario):
        _reset_all_but(env, ~ended)
    else:
        for index in indices:
            env.reset_at(index, return_observations=False)
    return bool(indices)


def _reset_all_but(env: Any, kept: Tensor) -> None:
    saved = [
        (attributes, name, value.clone())
        for attributes in _attributes(env)
        for name, value in attributes.items()
        if isinstance(value, Tensor) and value.shape[:1] == kept.shape
    ]
    env.reset(return_observations=False)
    for attributes, name, before in saved:
        attributes[name] = torch.where(rows_of(kept, before), before, attributes[name])


def _attributes(env: Any) -> list[dict[str, Any]]:
    entities = env.world.entities
    parts = [entity.state for entity in entities] + [agent.action for agent in env.world.agents]
    return [vars(each) for each in (env, env.scenario, *entities, *parts)]


def _is_known(scenario: Any) -> bool:
    """By its file, since VMAS loads a scenario with no module name. A subclass is not known."""
    method = vars(type(scenario)).get("reset_world_at")
    file = Path(method.__code__.co_filename if hasattr(method, "__code__") else "")
    folder = Path(str(sys.modules["vmas"].__file__)).with_name("scenarios")
    return file.stem in KNOWN_SCENARIOS and file.parent == folder
