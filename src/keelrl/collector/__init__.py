"""Runs a policy in a batch of environments and records what happens."""

from keelrl.collector._acting import CompiledSteps
from keelrl.collector._agents.collector import AgentCollector, MoveSource, Taken
from keelrl.collector._agents.lineup import Lineup, sides_of
from keelrl.collector._agents.packing import Packer, as_rollout, in_lockstep
from keelrl.collector._agents.stream import Moves, critic_view, joined
from keelrl.collector._collector import LIVES, Collector
from keelrl.collector._episodes import RECENT_EPISODES, Episodes
from keelrl.collector._guard import (
    LEAST_LIMIT,
    WHAT_TO_DO,
    can_glitch,
    least_obs_limits,
)
from keelrl.collector._masks import Masks
from keelrl.collector._screening import (
    BONUS_PATIENCE,
    FACTOR,
    HUGE_BONUS_PATIENCE,
    LARGEST_BONUS,
    LARGEST_PENALTY,
    RARE,
    RECURRING,
)
from keelrl.collector._source import RolloutSource
from keelrl.collector._tally import Tally

__all__ = ["Collector"]
