"""The policies of several agents, of which some may share one."""

import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch import nn

from keelrl._support import unknown_name
from keelrl.nn._policy import Policy
from keelrl.nn._policy_file import policy_state, write_policy_file


class AgentPolicies(nn.Module):
    """One policy for each group of agents. `policies["agent_0"]` is the one that plays that agent.

    A group's name finds its policy too. Iterating gives the agents' names.

    Args:
        groups: The names of each group's agents, by the group's name.
        policies: One for each group, in that order.

    Attributes:
        groups: As given.
    """

    def __init__(self, groups: Mapping[str, Sequence[str]], policies: Sequence[Policy]) -> None:
        super().__init__()
        self.groups = {name: tuple(agents) for name, agents in groups.items()}
        if len(policies) != len(groups):
            raise ValueError(f"There are {len(groups)} groups, but {len(policies)} policies.")
        self.policies: Any = nn.ModuleList(policies)
        self._places = {name: place for place, name in enumerate(groups)}
        self._places |= {a: place for place, agents in enumerate(groups.values()) for a in agents}

    def __getitem__(self, agent: object) -> Policy:
        if (place := self._places.get(str(agent))) is None:
            raise KeyError(unknown_name("agent", str(agent), self._places))
        policy: Policy = self.policies[place]
        return policy

    def __iter__(self) -> Iterator[str]:
        return (agent for agents in self.groups.values() for agent in agents)

    def __len__(self) -> int:
        return sum(map(len, self.groups.values()))

    @property
    def device(self) -> torch.device:
        """Where the policies' weights are."""
        return self[next(iter(self))].device

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write all the policies to one file that `keelrl.load_policy` opens."""
        write_policy_file(Path(path).expanduser(), self._file_state())

    def _file_state(self) -> dict[str, Any]:
        groups = [
            {"name": name, "agents": list(agents), "policy": policy_state(policy)}
            for (name, agents), policy in zip(self.groups.items(), self.policies, strict=True)
        ]
        return {"kind": "agents", "groups": groups}

    def extra_repr(self) -> str:
        return f"groups={self.groups}"

    def _choose_an_agent(self, *_: Any, **__: Any) -> NoReturn:
        first = next(iter(self))
        raise TypeError(f"These policies play several agents. Choose one: policy[{first!r}]")

    act = step = initial_state = forward = _choose_an_agent
