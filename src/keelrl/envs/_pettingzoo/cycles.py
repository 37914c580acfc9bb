"""A quicker step for the parallel games that PettingZoo has converted from turn-based ones.

Most of its own games are such. Its conversion computes every observation twice, and reads each
attribute through all the wrappers, which together is a third of a simple game's step.
"""

import sys
from functools import partial
from typing import Any

# These only check actions, so the attributes of the game beneath them are their own.
_CHECKS = ("OrderEnforcingWrapper", "AssertOutOfBoundsWrapper", "ClipOutOfBoundsWrapper")


def step_of(game: Any) -> Any:
    """`game.step`, or a function with the same results."""
    conversions = sys.modules.get("pettingzoo.utils.conversions")
    if type(game) is not getattr(conversions, "aec_to_parallel_wrapper", None):
        return game.step
    checks = [getattr(sys.modules["pettingzoo.utils.wrappers"], name) for name in _CHECKS]
    core = game.aec_env
    while type(core) in checks:
        core = core.env
    return partial(_one_cycle, game, core) if core is game.unwrapped else game.step


def _one_cycle(game: Any, core: Any, actions: dict[Any, Any]) -> Any:
    rewards = dict.fromkeys(core.agents, 0)
    for agent in core.agents:
        if agent != core.agent_selection:
            raise RuntimeError(
                f"It is the turn of {core.agent_selection}, and not of {agent}. A game that is "
                "converted to the parallel interface must let all agents move in order, and end "
                "them only after that. Give the turn-based game instead."
            )
        game.aec_env.step(actions[agent])
        for paid in core.agents:
            rewards[paid] = rewards.get(paid, 0) + core.rewards[paid]
    terminations, truncations = dict(core.terminations), dict(core.truncations)
    infos, observations = dict(core.infos), {agent: core.observe(agent) for agent in core.agents}
    while core.agents and (terminations[core.agent_selection] or truncations[core.agent_selection]):
        game.aec_env.step(None)
    game.agents = core.agents
    return observations, rewards, terminations, truncations, infos
