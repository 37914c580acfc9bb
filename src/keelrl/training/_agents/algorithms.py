"""The algorithms of all groups, which the runner saves and restores as it does one."""

import warnings
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from keelrl.errors import CheckpointError
from keelrl.nn import AgentPolicies
from keelrl.training._agents.groups import Groups


class AgentAlgorithms:
    """`algorithms["agent_0"]` is the one that trains that agent. Iterating gives each group's."""

    def __init__(self, groups: Groups, algorithms: list[Any], config: Any) -> None:
        self._algorithms, self._config = algorithms, config
        self._policy = AgentPolicies(groups, [algorithm.policy for algorithm in algorithms])
        self._given = [algorithm.config for algorithm in algorithms]
        self.learn = algorithms[0].learn

    def __getitem__(self, agent: object) -> Any:
        return self._algorithms[list(self._policy.policies).index(self._policy[agent])]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._algorithms)

    def __repr__(self) -> str:
        return f"AgentAlgorithms({dict(zip(self._policy.groups, self, strict=True))})"

    @property
    def policy(self) -> AgentPolicies:
        """It is another object once an algorithm has replaced its own, as the runner checks."""
        policies = [algorithm.policy for algorithm in self]
        if policies == list(self._policy.policies):
            return self._policy
        return AgentPolicies(self._policy.groups, policies)

    @property
    def config(self) -> Any:
        """Takes up an edit that all the algorithms have had, and undoes one that only some have."""
        if any(each.config is not given for each, given in zip(self, self._given, strict=True)):
            first, *others = (replace(each.config, masked=self._config.masked) for each in self)
            if is_partial := any(other != first for other in others):
                warnings.warn(
                    "All groups have the same settings, so the change to one's config is undone. "
                    "Set trainer.algorithm.config instead.",
                    RuntimeWarning,
                    stacklevel=2,
                )
            self.config = self._config if is_partial else first
        return self._config

    @config.setter
    def config(self, config: Any) -> None:
        self._config = config
        for algorithm in self:  # of which only some may have masks
            algorithm.config = replace(config, masked=algorithm.config.masked)
        self._given = [algorithm.config for algorithm in self]

    @property
    def updates(self) -> int:
        return sum(algorithm.updates for algorithm in self)

    def state_dict(self) -> dict[str, Any]:
        return {"groups": self._members(), "algorithms": [each.state_dict() for each in self]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if (saved := state.get("groups", "one agent")) != self._members():
            raise CheckpointError(
                f"The run was trained with {saved}, but now has the groups {self._members()}. "
                "Use the environment, agent_groups and share_policies that it began with."
            )
        for algorithm, each in zip(self, state["algorithms"], strict=True):
            algorithm.load_state_dict(each)

    def _members(self) -> list[list[str]]:
        return [list(agents) for agents in self._policy.groups.values()]
