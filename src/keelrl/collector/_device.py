"""What a collector does on a device in place of looking at values, which would wait for it.

Each class keeps its findings in tensors, and reads them only in `settle`.
"""

import math
import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from keelrl import tree
from keelrl._arrays import like, rows_of, saved, to_numpy
from keelrl._capture import Captured
from keelrl.collector import _screening as rule
from keelrl.collector._episodes import RECENT_EPISODES, Episodes, OpenEpisodes
from keelrl.collector._guard import WHAT_TO_DO
from keelrl.collector._masks import warn_of_empty_mask
from keelrl.errors import NAN_ACTIONS, DivergedError, EnvError
from keelrl.nn import Policy
from keelrl.records import Rollout, Step
from keelrl.returns import running_sums
from keelrl.specs import discrete_sizes
from keelrl.tree import Tree

_NEVER = 2**62
_COMMON = 1 / 16  # large rewards in a greater share of a rollout than this are real at once


class EndedEpisodes:
    """Counts the episodes that end, and keeps the latest. It updates `open_episodes`."""

    def __init__(self, open_episodes: OpenEpisodes, capture: str) -> None:
        self._open = open_episodes
        self._sums = open_episodes.returns, open_episodes.lengths
        parts = (*self._sums, open_episodes.last) if open_episodes.info_keys else self._sums
        # Rings, and after each one row for whatever is not kept.
        self._latest = [part.new_zeros(RECENT_EPISODES + 1, *part.shape[1:]) for part in parts]
        self._count = self._sums[0].new_zeros((), dtype=torch.int64)
        self._infos: list[Tensor] = []  # for each step since the last `note`
        self._keep = Captured(partial(_keep_ended, self._sums, self._latest, self._count), capture)

    def start(self) -> None:
        """Forget the steps of a rollout that was cut short."""
        self._infos.clear()

    def read_info(self, step: Step) -> None:
        """Call it for each of the steps that `note` is then given."""
        if self._open.info_keys:
            self._open.read_info(step)
            self._infos.append((last := self._open.last).clone())
            last.masked_fill_(rows_of(step.terminated | step.truncated, last), math.nan)

    def note(self, reward: Any, ended: Any) -> None:
        """Both are `[time, env]`, and `reward` may have an axis of agents."""
        infos, self._infos = self._infos, []
        self._keep(reward, ended, (torch.stack(infos),) if infos else ())

    def settle(self) -> Episodes:
        """Those that have ended since the last call."""
        count = int(self._count)
        self._count.zero_()
        rows = np.arange(max(count - RECENT_EPISODES, 0), count) % RECENT_EPISODES
        latest = self._open.ended(*(to_numpy(ring)[rows] for ring in self._latest))
        return replace(latest, count=count)


def _keep_ended(
    sums: Tree, rings: list[Tensor], count: Tensor, reward: Tensor, ended: Tensor, infos: Tree
) -> None:
    returns = running_sums(reward, rows_of(ended, reward), sums[0])
    lengths = running_sums(torch.ones_like(ended, dtype=reward.dtype), ended, sums[1])
    ends = ended.flatten()
    numbers = count + ends.long().cumsum(0) - 1
    count += ends.sum()
    is_kept = ends & (numbers >= count - RECENT_EPISODES)
    rows = torch.where(is_kept, numbers % RECENT_EPISODES, RECENT_EPISODES)
    for ring, values in zip(rings, (returns, lengths, *infos), strict=True):
        ring[rows] = values.flatten(0, 1)


class ValueWatch:
    """Looks for values that are not finite, masks that allow nothing, and glitches in rewards.

    Args:
        who: Names the environment, or the agent, in a column of the rollouts.
    """

    def __init__(
        self, policy: Policy, device: torch.device, capture: str, who: Callable[[int], str]
    ) -> None:
        self._policy, self._who = policy, who
        self._not_finite, self._empty_mask, self._glitch = (_First(device) for _ in range(3))
        self._names: list[str] = []
        self._reward_scale, self._strikes = (
            torch.zeros((), dtype=torch.float32, device=device) for _ in range(2)
        )
        self._check = Captured(self._note, capture)

    def check(self, rollout: Rollout, *, screens_reward: bool) -> Tensor:
        """Returns the rewards, with any glitches replaced."""
        parts = (
            ("obs", rollout.obs),
            ("actions", rollout.action),
            ("reward", rollout.reward),
            ("obs", rollout.next_obs),
        )
        named = [pair for name, part in parts for pair in tree.named_leaves(part, name)]
        floats = [(name, leaf) for name, leaf in named if leaf.is_floating_point()]
        self._names = [name for name, _ in floats]
        leaves, legal = tuple(leaf for _, leaf in floats), self._policy._legal(rollout.obs)
        reward: Tensor = self._check(leaves, legal, rollout.reward, screens_reward)
        return reward

    def settle(self, steps: int) -> None:
        """Raise or warn of the first of each finding. Each column has taken `steps` by now."""
        if found := self._not_finite.read():
            since, field, column = found
            if self._names[field].startswith("actions"):
                raise DivergedError(NAN_ACTIONS)
            raise EnvError(
                f"{self._who(column)}, at step {steps - since:,}: {self._names[field]} holds NaN "
                "or an infinity. Nothing can be learned from that: fix the environment, or clip "
                "its values with a wrapper."
            )
        if found := self._empty_mask.read_once():
            warn_of_empty_mask(self._who(found[1]))
        if found := self._glitch.read_once():
            warnings.warn(
                f"{self._who(found[1])}, at step {steps - found[0]:,}: reward is far beyond its "
                "other values. It is taken for a glitch, and training sees an ordinary value in "
                f"its place, as for any others. {WHAT_TO_DO}",
                RuntimeWarning,
                stacklevel=4,
            )

    def state_dict(self) -> dict[str, Any]:
        return {name: saved(tensor) for name, tensor in self._state().items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, tensor in self._state().items():
            tensor.copy_(like(state.get(name, 0), tensor))

    def _state(self) -> dict[str, Tensor]:
        return {"reward_scale": self._reward_scale, "strikes": self._strikes}

    def _note(self, leaves: Tree, legal: Tensor | None, reward: Any, screens: bool) -> Any:
        rows = (leaf.reshape(*reward.shape, -1) for leaf in leaves)
        self._not_finite.note(torch.stack([(x * 0).sum(-1) != 0 for x in rows], 1))
        if legal is not None:
            parts = legal.split(discrete_sizes(self._policy.action_spec), -1)  # type: ignore[no-untyped-call]
            self._empty_mask.note(~torch.stack([part.any(-1) for part in parts]).all(0))
        return self._screened(reward) if screens else reward

    def _screened(self, reward: Tensor) -> Tensor:
        """A reward far beyond all before it, and beyond any usual bonus, is real if it recurs."""
        scale = self._reward_scale
        is_unusual = (reward > rule.LARGEST_BONUS) | (reward < -rule.LARGEST_PENALTY)
        is_far = is_unusual & (reward.abs() > rule.FACTOR * scale)
        bursts = is_far.any(0).sum()  # one blow-up may last many steps
        self._strikes.add_(bursts - rule.RECURRING * reward.numel()).clamp_(min=0)
        is_common = is_far.sum() > max(_COMMON * reward.numel(), 1)
        is_real = is_common | (self._strikes > rule.HUGE_BONUS_PATIENCE)
        self._glitch.note(is_glitch := is_far & ~is_real)
        kept = torch.where(is_glitch, reward.sign() * scale.clamp(min=1), reward)
        # Beyond the typical size it at most doubles, so that a blow-up cannot drag it along.
        most = torch.maximum(2 * scale, kept.abs().mean().clamp(1, rule.LARGEST_PENALTY))
        peak = kept.abs().max()
        peak = torch.where(is_real & (bursts > 0), peak, torch.minimum(peak, most))
        scale.copy_(torch.where(peak > scale, peak, scale))  # which a NaN leaves as it is
        return kept


class _First:
    """The place of the first true flag, over all calls of `note`."""

    def __init__(self, device: torch.device) -> None:
        self._seen = torch.zeros((), dtype=torch.int64, device=device)
        self._first = torch.full_like(self._seen, _NEVER)
        self._shape: list[int] = []
        self._is_told = False

    def note(self, flags: Tensor) -> None:
        """`flags` is `[time, ...]`, and the same in each call but for its time."""
        self._shape[:] = flags.shape[1:]
        here = self._seen + flags.flatten().float().argmax()
        self._first.copy_(torch.where(flags.any(), torch.minimum(self._first, here), self._first))
        self._seen += flags.numel()

    def read(self) -> list[int] | None:
        """The steps that have passed since, and then its index along the other axes."""
        if not self._shape or (place := int(self._first)) == _NEVER:
            return None
        steps = int(self._seen)
        index: list[int] = []
        for size in reversed(self._shape):
            (place, rest), steps = divmod(place, size), steps // size
            index.insert(0, rest)
        self._first.fill_(_NEVER)
        return [steps - 1 - place, *index]

    def read_once(self) -> list[int] | None:
        found = None if self._is_told else self.read()
        self._is_told |= found is not None
        return found
