"""Experience replay: one storage, a sampler that picks rows, and views that read them."""

from keelrl.records import Batch
from keelrl.replay._bound import bind_extend, bind_sample, bind_update_priorities, can_bind
from keelrl.replay._buffer import ReplayBuffer
from keelrl.replay._bulk import (
    all_transitions,
    capacity_to_split,
    clip_rewards,
    fill,
    split_into_rings,
)
from keelrl.replay._hindsight import STRATEGIES, Hindsight, require_goals
from keelrl.replay._runs import Runs
from keelrl.replay._samplers import Prioritized, Sampler, Uniform, WithoutReplacement
from keelrl.replay._sum_tree import LARGEST_WEIGHT, SumTree

__all__ = ["Batch", "Hindsight", "Prioritized", "ReplayBuffer", "Uniform", "WithoutReplacement"]
