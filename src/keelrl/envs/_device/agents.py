"""The joint observation of several agents, as `_pettingzoo.joint` describes it, in tensors."""

import torch
from torch import Tensor

from keelrl.tree import Tree


class Team:
    """Adds who acts, who was paid and who has ended to what the agents see."""

    def __init__(self, num_envs: int, num_agents: int, device: torch.device) -> None:
        self._everyone = torch.ones(num_envs, num_agents, dtype=torch.bool, device=device)
        self._playing = self._everyone

    def first(self, seen: Tree) -> Tree:
        self._playing = everyone = self._everyone
        reward = torch.zeros_like(everyone, dtype=torch.float32)
        return _joint(seen, everyone.clone(), reward, ~everyone, ~everyone)

    def advance(
        self,
        seen: Tree,
        final_seen: Tree,
        reward: Tensor,
        terminated: Tensor,
        truncated: Tensor,
        own_endings: tuple[Tensor, Tensor] | None,
    ) -> tuple[Tree, Tree]:
        """A step's `obs` and `final_obs`.

        `own_endings` are each agent's `terminated` and `truncated`, if agents can end apart. One
        that has ended takes no part until its environment does.
        """
        playing, terminated, truncated = self._playing, terminated[:, None], truncated[:, None]
        ended = terminated | truncated
        if own_endings is not None:
            has_own = own_endings[0] | own_endings[1]
            terminated = torch.where(has_own, own_endings[0], terminated)
            truncated = torch.where(has_own, own_endings[1], truncated)
            reward = torch.where(playing, reward, 0.0)
        terminated, truncated = playing & terminated, playing & truncated
        acts = playing & ~(terminated | truncated)
        self._playing = acts | ended
        goes_on = torch.where(ended, 0.0, reward), terminated & ~ended, truncated & ~ended
        return (
            _joint(seen, acts | ended, *goes_on),
            _joint(final_seen, acts, reward, terminated, truncated),
        )


def _joint(seen: Tree, *columns: Tensor) -> Tree:
    return seen | dict(zip(("acts", "reward", "terminated", "truncated"), columns, strict=True))
