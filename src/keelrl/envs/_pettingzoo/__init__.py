"""PettingZoo's games. Each becomes one environment of joint observations and actions.

Nothing here imports PettingZoo unless the user has named one of its environments.
"""

import sys
from collections.abc import Sequence
from typing import Any

from keelrl.envs._pettingzoo.joint import JointEnv
from keelrl.envs._pettingzoo.parallel import ParallelGame
from keelrl.envs._pettingzoo.turn_based import TurnBasedGame


def is_pettingzoo(env: object) -> bool:
    """Whether it has one of PettingZoo's interfaces, in which each agent has its own spaces."""
    return _is_a(env, "ParallelEnv", "AECEnv") or callable(getattr(env, "observation_space", None))


def joint_env(game: Any, info_keys: Sequence[str], *, masked: bool, state: bool) -> JointEnv:
    has_turns = not _is_a(game, "ParallelEnv") and callable(getattr(game, "last", None))
    kind = TurnBasedGame if has_turns else ParallelGame
    return kind(game, info_keys, masked=masked, state=state)


def _is_a(env: object, *classes: str) -> bool:
    module = sys.modules.get("pettingzoo")
    return any(isinstance(env, getattr(module, name, ())) for name in classes)
