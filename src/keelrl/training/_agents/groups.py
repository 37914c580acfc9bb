"""Which agents share a policy."""

import re
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any, TypeAlias

from keelrl._support import unknown_name
from keelrl.specs import Spec, first_difference

Groups: TypeAlias = dict[str, tuple[str, ...]]


def as_entries(given: Any) -> Any:
    """`agent_groups` as a file or a flag holds it, if it was given as a dict or as lists."""

    def text(agents: Any) -> Any:
        return ",".join(map(str, agents)) if isinstance(agents, (list, tuple)) else agents

    if isinstance(given, Mapping):
        return [f"{name}={text(agents)}" for name, agents in given.items()]
    return list(map(text, given)) if isinstance(given, (list, tuple)) else given


def groups_of(
    specs: Mapping[str, tuple[Spec, Spec]], entries: Sequence[str], *, share: bool
) -> Groups:
    """
    Args:
        specs: Each agent's observation and action spec, in the game's order.
        entries: The user's groups, as in "agent_0,agent_1" or "chasers=adversary_*".
        share: Whether the other agents share a policy where their specs are equal.
    """
    found: list[tuple[str, list[str]]] = []
    left = list(specs)
    for entry in entries:
        name, _, listed = entry.rpartition("=")
        agents = _matching([part.strip() for part in listed.split(",")], list(specs))
        if again := [agent for agent in agents if agent not in left]:
            raise ValueError(f"agent_groups puts {again[0]} in two groups. Keep it in one.")
        _require_equal_specs(agents, specs)
        found.append((name.strip(), agents))
        left = [agent for agent in left if agent not in agents]
    while left:
        agents = [agent for agent in left if specs[agent] == specs[left[0]]] if share else left[:1]
        found.append(("", agents))
        left = [agent for agent in left if agent not in agents]
    return _named(found, list(specs))


def folder_name(group: str) -> str:
    return re.sub(r"[^\w-]+", "_", group)


def _matching(patterns: list[str], agents: list[str]) -> list[str]:
    def matches(agent: str, pattern: str) -> bool:
        return agent == pattern if pattern in agents else fnmatchcase(agent, pattern)

    for pattern in patterns:
        if not any(matches(agent, pattern) for agent in agents):
            raise ValueError(f"agent_groups: {unknown_name('agent', pattern, agents)}")
    return [agent for agent in agents if any(matches(agent, pattern) for pattern in patterns)]


def _require_equal_specs(agents: list[str], specs: Mapping[str, tuple[Spec, Spec]]) -> None:
    for agent in agents[1:]:
        for name, ours, theirs in zip(
            ("obs", "action"), specs[agents[0]], specs[agent], strict=True
        ):
            if found := first_difference(ours, theirs, name):
                raise ValueError(
                    f"{agents[0]} and {agent} cannot share a policy: {found[0]} is {found[1]} for "
                    f"one and {found[2]} for the other. Put them in separate agent_groups."
                )


def _named(found: list[tuple[str, list[str]]], everyone: list[str]) -> Groups:
    """A group without a name gets its agents' without their numbers, or else its first agent's."""
    given = [name for name, _ in found if name]
    stems = [_stem(agents) for _, agents in found]
    groups: Groups = {}
    for (name, agents), stem in zip(found, stems, strict=True):
        is_clear = stem and stems.count(stem) == 1 and stem not in (*given, *everyone)
        chosen = name or (stem if is_clear else agents[0])
        taken = [*map(folder_name, groups), *(a for a in everyone if a not in agents)]
        if name and (folder_name(name) in taken or name in taken):
            raise ValueError(f"agent_groups names a group {name!r}, which is taken. Rename it.")
        groups[chosen] = tuple(agents)
    return groups


def _stem(agents: list[str]) -> str:
    stem, *others = {re.sub(r"[_ -]?\d+$", "", agent) for agent in agents}
    return "agents" if others else stem
