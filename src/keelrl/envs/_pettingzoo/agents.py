"""A game's agents: their names, their specs, and where their action masks come from."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from keelrl.envs._adapter import AdapterError
from keelrl.envs._masking import MaskReader, lacks_mask, mask_method
from keelrl.specs import Discrete, Spec, as_spec


@dataclass(eq=False, slots=True)
class Agent:
    id: Any  # the game's own, which need not be a string
    name: str
    index: int
    obs_spec: Spec
    action_spec: Spec
    is_discrete: bool  # its action is one integer
    lacks_mask: bool  # it has discrete actions, and the game's observation has no mask for them
    mask_reader: MaskReader | None = None  # if one is added to its observation
    needs_mask: bool = False


def agents_of(game: Any) -> dict[Any, Agent]:
    """By id, in the order of `possible_agents`."""
    ids = getattr(game, "possible_agents", None)
    if ids is None or not len(ids):
        raise TypeError(
            f"{type(game).__name__} has no possible_agents. In __init__, set it to the list of "
            "every agent that can ever take part."
        )
    agents: dict[Any, Agent] = {}
    names = [str(each) for each in ids]
    for index, (key, name) in enumerate(zip(ids, names, strict=True)):
        if name in names[:index] or key in agents:
            raise ValueError(f"Two of possible_agents are named {name!r}. Give each its own name.")
        obs, action = (_spec(game, key, kind) for kind in ("observation_space", "action_space"))
        agents[key] = Agent(
            key, name, index, obs, action, isinstance(action, Discrete), lacks_mask(obs, action)
        )
    return agents


def mask_source(game: Any, ids: Any, *, is_turn_based: bool) -> Callable[[Any], Any] | None:
    """The mask that the game's `action_masks` has for an agent, if it has such a method."""
    method: Any = mask_method(game)
    if method is None or _takes_an_argument(method):
        source: Callable[[Any], Any] | None = method
        return source

    def mask_of(agent: Any) -> Any:
        masks = method()
        if masks is None:
            return None
        if isinstance(masks, Mapping) and all(key in ids for key in masks):
            return masks.get(agent)
        if is_turn_based:
            return masks if agent == game.agent_selection else None
        raise AdapterError(
            f"action_masks() gave a {type(masks).__name__}, which does not say whose mask is "
            "which. Return a dict by agent, or take the agent as an argument."
        )

    return mask_of


def _takes_an_argument(method: Any) -> bool:
    try:
        inspect.signature(method).bind()
    except TypeError:
        return True
    except ValueError:  # native code need not have a signature
        pass
    return False


def _spec(game: Any, agent: Any, kind: str) -> Spec:
    try:
        method = getattr(game, kind)
        space = method(agent) if callable(method) else method[agent]
    except (AttributeError, KeyError, TypeError) as error:
        raise TypeError(
            f"Agent {agent!r} has no {kind} ({error!r}). Define the method {kind}(self, agent) "
            "for each of possible_agents."
        ) from error
    try:
        return as_spec(space)
    except TypeError as error:
        raise TypeError(f"The {kind} of agent {agent!r}: {error}") from None
