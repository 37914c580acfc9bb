"""What runs in each Ray actor: its own environments, a copy of the policy, and a collector."""

import pickle
import sys
from dataclasses import dataclass
from typing import Any

import torch

from keelrl._processes import Failure
from keelrl.collector import AgentCollector, Collector, Episodes, Lineup
from keelrl.envs import Env, EnvSource, answer_call, read_stacks, write_stacks
from keelrl.nn import Policy, load_attributes, load_weights
from keelrl.records import Array


@dataclass(frozen=True, kw_only=True)
class ActorSetup:
    """All that an actor is built from, apart from the indices of its environments and its seed."""

    import_path: list[str]
    source: bytes
    policy: bytes
    env_options: dict[str, Any]
    collector_options: dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class RolloutRequest:
    version: int
    weights: dict[str, Array]
    attributes: dict[str, Any]  # of a user's modules, outside their weights
    epsilons: list[float | None]
    uniform: bool
    steps: int | None  # for several agents, whose rollouts have no fixed length


@dataclass(frozen=True, kw_only=True)
class RolloutResult:
    version: int  # of the weights that chose its actions
    rollout: Any  # a `Rollout`, or for several agents each group's moves
    episodes: Episodes


class Actor:
    def __init__(self, setup: ActorSetup, indices: range) -> None:
        torch.set_num_threads(1)
        sys.path += [folder for folder in setup.import_path if folder not in sys.path]
        self._setup, self._indices = setup, indices
        self._env: Env | None = None
        self._collector: Collector | AgentCollector | None = None

    def read_stacks(self) -> list[Any] | Failure:
        """The statistics of each environment's wrappers. The first call makes the environments."""
        try:
            return read_stacks(self._make_env())[:-1]  # an actor has no vector wrappers
        except Exception as error:
            return Failure.of(error)

    def write_stacks(self, stacks: list[Any]) -> Failure | None:
        try:
            write_stacks(self._make_env(), [*stacks, []])
        except Exception as error:
            return Failure.of(error)
        return None

    def collect(self, request: RolloutRequest, seed: int) -> RolloutResult | Failure:
        """`seed` counts only the first time."""
        try:
            collector = self._get_collector(seed)
            policy: Any = collector.policy
            load_weights(policy, request.weights)
            load_attributes(policy, request.attributes)
            for each, epsilon in zip(policies_in(policy), request.epsilons, strict=True):
                if epsilon is not None:
                    each.epsilon = epsilon
            collected: Any
            if isinstance(collector, Collector):
                collected = collector._collect(request.uniform)
            else:
                collected = collector._take(request.steps or 1, request.uniform)
            rollout, episodes = collected
        except Exception as error:
            return Failure.of(error)
        return RolloutResult(version=request.version, rollout=rollout, episodes=episodes)

    def call(self, packed: bytes, seed: int) -> bytes | Failure:
        """`Env.call`, on environments that have been reset, as those of a local run have."""
        try:
            return answer_call(self._get_collector(seed).env, packed)
        except Exception as error:
            return Failure.of(error)

    def close(self) -> None:
        if self._env is not None:
            self._env.close()

    def _get_collector(self, seed: int) -> Collector | AgentCollector:
        if self._collector is None:
            policy, options = pickle.loads(self._setup.policy), self._setup.collector_options
            kind: Any = AgentCollector if isinstance(policy, Lineup) else Collector
            self._collector = kind(self._make_env(), policy, seed=seed, **options)
        return self._collector

    def _make_env(self) -> Env:
        if self._env is None:
            source, options = EnvSource.unpack(self._setup.source), self._setup.env_options
            if options["workers"]:
                self._env = source.make(len(self._indices), **options)
            else:
                self._env = source.make_shard(
                    self._indices,
                    options["backend"],
                    options["info_keys"],
                    options.get("frame_stack", 1),
                )
        return self._env


def policies_in(module: torch.nn.Module) -> list[Any]:
    return [each for each in module.modules() if isinstance(each, Policy)]
