"""Who plays: the policies that learn, and in self-play perhaps past ones."""

import copy
from collections.abc import Sequence

import numpy as np
from torch import nn

from keelrl.nn import AgentPolicies
from keelrl.records import Array


class Lineup(nn.Module):
    def __init__(self, current: AgentPolicies, *, with_past: bool) -> None:
        super().__init__()
        self.current = current
        self.past = copy.deepcopy(current).requires_grad_(False) if with_past else None


def sides_of(groups: Sequence[Sequence[str]], agents: Sequence[str]) -> Array:
    """Who plays together, as booleans `[side, agent]`: each group, or a sole group's agents."""
    sides = groups if len(groups) > 1 else [[agent] for agent in agents]
    return np.array([[agent in side for agent in agents] for side in sides])
