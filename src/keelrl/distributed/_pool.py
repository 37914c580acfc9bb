"""Asks Ray actors for their rollouts, and replaces an actor that is lost."""

import copy
import pickle
import sys
import warnings
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import nn

from keelrl._processes import Failure
from keelrl._random import derive_seed
from keelrl.distributed._actor import Actor, ActorSetup, RolloutRequest, RolloutResult, policies_in
from keelrl.envs import (
    calls_lost,
    dumps,
    pack_call,
    restored_stacks,
    shard_name,
    split_envs,
    state_of,
)
from keelrl.errors import WorkerError
from keelrl.nn import save_attributes, weights_of

_MOST_LOSSES_IN_A_ROW = 3
_SECONDS_TO_CLOSE = 5


@dataclass
class _Shard:
    """Some of the environments, and the actor that has them now."""

    index: int
    indices: range
    cpus: int
    actor: Any = None
    in_flight: deque[Any] = field(default_factory=deque)
    stacks: list[Any] = field(default_factory=list)  # its wrappers' statistics, as last known

    @property
    def name(self) -> str:
        return shard_name("Actor", self.index, self.indices)


class ActorPool:
    """The base of the collectors on a cluster, which count `steps` as they arrive.

    Args:
        source: The environments, from `EnvSource.pack`.
        actors: 0 takes as many as the cluster has free CPUs for.
        ahead: The rollouts that an actor may take while the learner is busy. They are played
            with weights up to this many versions old, so on-policy training needs 0.
    """

    steps: int
    _metrics: dict[str, float]

    def __init__(
        self,
        ray: Any,
        source: bytes,
        policy: nn.Module,
        *,
        num_envs: int,
        actors: int,
        ahead: int,
        seed: int,
        env_options: dict[str, Any],
        collector_options: dict[str, Any],
    ) -> None:
        self._ray, self._policy, self._ahead, self._seed = ray, policy, ahead, seed
        self._actor_class = ray.remote(Actor)
        self._version = 0
        self._called: set[str] = set()
        self._setup = ray.put(
            ActorSetup(
                import_path=[str(Path(folder).absolute()) for folder in sys.path],
                source=source,
                policy=dumps(copy.deepcopy(policy).cpu()),
                env_options=env_options,
                collector_options=collector_options,
            )
        )
        cpus = max(env_options["workers"], 1)
        room = self._room_for(cpus)
        parts = split_envs(num_envs, actors or max(min(room, num_envs // cpus), 1))
        # One that there is no room for shares a CPU: waiting for its own could last for ever.
        self._shards = [_Shard(i, part, cpus * (i < room)) for i, part in enumerate(parts)]
        for shard in self._shards:
            self._start_actor(shard)
        try:  # so that a fault shows before a run is written, and imports are not timed as training
            self._read_stacks()
        except BaseException:
            self.close()
            raise

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> list[Any]:
        """`Env.call`, over all actors. An actor first finishes the rollouts that it is ahead by."""
        packed = self._ray.put(pack_call(name, args, kwargs))

        def ask(shard: _Shard) -> Any:
            return shard.actor.call.remote(packed, self._seed_for(shard))

        pending = [(shard, ask(shard)) for shard in self._shards]
        answers = [self._get(shard, answer, ask_again=ask) for shard, answer in pending]
        self._called.add(name)
        return [result for answer in answers for result in pickle.loads(answer)]

    def read_statistics(self) -> dict[str, Any] | None:
        """`envs.read_statistics`, over all actors. One that is lost gives what it last gave."""
        if any(self._stacks()):
            self._read_stacks()
        return state_of(self._stacks())

    def restore_statistics(self, state: dict[str, Any] | None) -> None:
        """`envs.restore_statistics`, over all actors."""
        stacks = restored_stacks(self._stacks(), state)

        def ask(shard: _Shard) -> Any:
            return shard.actor.write_stacks.remote(shard.stacks)

        for shard in self._shards if any(stacks) else ():
            shard.stacks = stacks[shard.indices.start : shard.indices.stop]
            self._get(shard, ask(shard), ask_again=ask)

    def close(self) -> None:
        actors = [shard.actor for shard in self._shards]
        closing = [actor.close.remote() for actor in actors]
        self._ray.wait(closing, num_returns=len(closing), timeout=_SECONDS_TO_CLOSE)
        for actor in actors:
            self._ray.kill(actor)

    def _gather(self, uniform: bool, steps: int | None = None) -> list[RolloutResult]:
        """One result from each actor, for the policy as it is now."""
        self._version += 1
        request = self._ray.put(
            RolloutRequest(
                version=self._version,
                weights=weights_of(self._policy),
                attributes=save_attributes(self._policy),
                epsilons=[getattr(each, "epsilon", None) for each in policies_in(self._policy)],
                uniform=uniform,
                steps=steps,
            )
        )
        for shard in self._shards:
            self._request_rollouts(shard, request)
        results = [self._receive(shard, request) for shard in self._shards]

        lag = self._version - min(result.version for result in results)
        assert lag <= self._ahead
        self._metrics = {"policy_lag": lag}
        return results

    def _start_actor(self, shard: _Shard) -> None:
        options = {"num_cpus": shard.cpus, "scheduling_strategy": "SPREAD"}
        shard.actor = self._actor_class.options(**options).remote(self._setup, shard.indices)
        shard.in_flight.clear()
        if any(shard.stacks):
            shard.actor.write_stacks.remote(shard.stacks)

    def _stacks(self) -> list[Any]:
        parts = (shard.stacks or [[]] * len(shard.indices) for shard in self._shards)
        return [*(stack for part in parts for stack in part), []]

    def _read_stacks(self) -> None:
        answers = [shard.actor.read_stacks.remote() for shard in self._shards]
        for shard, answer in zip(self._shards, answers, strict=True):
            with suppress(self._ray.exceptions.RayError):  # `_receive` replaces one that is lost
                if isinstance(stacks := self._ray.get(answer), Failure):
                    raise stacks.error(shard.name)
                shard.stacks = stacks

    def _seed_for(self, shard: _Shard) -> int:
        return derive_seed(self._seed, f"actor {shard.index} from step {self.steps}")

    def _request_rollouts(self, shard: _Shard, request: Any) -> None:
        while len(shard.in_flight) <= self._ahead:
            shard.in_flight.append(shard.actor.collect.remote(request, self._seed_for(shard)))

    def _receive(self, shard: _Shard, request: Any) -> RolloutResult:
        def next_rollout(shard: _Shard) -> Any:
            self._request_rollouts(shard, request)
            return shard.in_flight.popleft()

        result: RolloutResult = self._get(shard, next_rollout(shard), ask_again=next_rollout)
        return result

    def _get(self, shard: _Shard, pending: Any, ask_again: Callable[[_Shard], Any]) -> Any:
        """An actor's answer. If the actor is lost, a new one is started and asked again."""
        for losses_left in reversed(range(_MOST_LOSSES_IN_A_ROW + 1)):
            try:
                answer = self._ray.get(pending)
                break
            except self._ray.exceptions.RayError as error:
                if not losses_left:
                    summary = f"{shard.name} was lost, as were those that took its place."
                    raise WorkerError(summary, str(error)) from None
                warnings.warn(
                    f"{shard.name} was lost after step {self.steps:,} ({type(error).__name__}). "
                    "Another takes its place, and its episodes close as truncated."
                    + calls_lost(self._called),
                    RuntimeWarning,
                    stacklevel=5,
                )
            self._ray.kill(shard.actor)
            shard.cpus = 0  # its CPU may have gone with its machine
            self._start_actor(shard)
            pending = ask_again(shard)
        if isinstance(answer, Failure):
            raise answer.error(shard.name)
        return answer

    def _room_for(self, cpus: int) -> int:
        """How many actors of this size fit the free CPUs, given that none can span machines."""
        nodes = [node["Resources"] for node in self._ray.nodes() if node["Alive"]]
        fitting = sum(node.get("CPU", 0) // cpus for node in nodes)
        return int(min(fitting, self._ray.available_resources().get("CPU", 0) // cpus))
