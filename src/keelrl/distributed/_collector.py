"""Joins what the actors have collected, as if one collector had."""

from dataclasses import fields
from typing import Any

import numpy as np

from keelrl import tree
from keelrl.collector import Episodes, Lineup, Masks, MoveSource, RolloutSource, Taken, joined
from keelrl.distributed._actor import RolloutResult
from keelrl.distributed._pool import ActorPool
from keelrl.nn import Policy
from keelrl.records import Rollout


class RayCollector(ActorPool, RolloutSource):
    """A rollout is one part from each actor, side by side."""

    def __init__(self, ray: Any, source: bytes, policy: Policy, **options: Any) -> None:
        RolloutSource.__init__(self)
        self._masks = Masks.of(policy)
        super().__init__(ray, source, policy, **options)

    def _collect(self, uniform: bool) -> tuple[Rollout, Episodes]:
        results = self._gather(uniform)
        parts = {
            name: tree.map_leaves(_side_by_side, *(getattr(r.rollout, name) for r in results))
            for name in (declared.name for declared in fields(results[0].rollout))
        }
        return type(results[0].rollout)(**parts), _episodes_of(results)


class RayAgentCollector(ActorPool, MoveSource):
    """For several agents. Each actor numbers its slots from 0, so they are moved up here."""

    def __init__(self, ray: Any, source: bytes, policy: Lineup, **options: Any) -> None:
        MoveSource.__init__(self, options["num_envs"])
        self._groups = policy.current.groups
        super().__init__(ray, source, policy, **options)

    def _take(self, steps: int, uniform: bool) -> Taken:
        results, moves = self._gather(uniform, steps), {}
        for name, agents in self._groups.items():
            parts = [result.rollout[name] for result in results]
            firsts = (shard.indices.start * len(agents) for shard in self._shards)
            moved = zip(parts, firsts, strict=True)
            together = joined([part | {"slot": part["slot"] + first} for part, first in moved])
            # So that a surplus, which waits for the next rollout, is not all the last actor's.
            ages = np.concatenate([np.arange(len(x["slot"])) - len(x["slot"]) for x in parts])
            moves[name] = tree.take(together, np.argsort(ages, kind="stable"))
        return moves, _episodes_of(results)


def _episodes_of(results: list[RolloutResult]) -> Episodes:
    episodes = Episodes()
    for result in results:
        episodes.extend(result.episodes)
    return episodes


def _side_by_side(*parts: Any) -> Any:
    return np.concatenate(parts, axis=1)
