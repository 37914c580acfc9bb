"""What the adapters of all simulators share."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from keelrl import tree
from keelrl._arrays import is_tensor, rows_of, to_device
from keelrl.envs._adapter import attribute_of, close_if_able, unwrapped
from keelrl.envs._base import Simulator
from keelrl.envs._device.agents import Team
from keelrl.envs._device.base import TensorEnv
from keelrl.envs._infos import Info, flags_of
from keelrl.envs._pettingzoo.joint import joint_spec
from keelrl.records import Step
from keelrl.specs import Composite, Spec, leaf_specs
from keelrl.tree import Tree

CRITIC = "critic"


class SimulatorEnv(TensorEnv):
    """A subclass defines `_start`, and a `_step` that ends in `_finish`.

    For several agents it gives specs by name, and observations as `{"observations": by name}`, with
    "state" if there is one. The rest of the joint observation is added here.
    """

    _may_lose_final_obs = True

    def __init__(
        self,
        env: Any,
        obs_spec: Spec | dict[str, Spec],
        action_spec: Spec | dict[str, Spec],
        num_envs: int,
        device: Any,
        info_keys: Sequence[str],
        state_spec: Spec | None = None,
    ) -> None:
        if isinstance(obs_spec, dict):
            self.agents, obs_spec = tuple(obs_spec), joint_spec(obs_spec, state_spec)
        action_spec = Composite(action_spec) if isinstance(action_spec, dict) else action_spec
        super().__init__(obs_spec, action_spec, num_envs, device)
        self._env, self._info_keys = env, info_keys
        self._team = Team(num_envs, len(self.agents), self.device) if self.agents else None
        if self._team:
            seen = ("observations", "state")
            self._obs_forms = {key: form for key, form in self._obs_forms.items() if key in seen}
        groups = leaf_specs(obs_spec)
        has_critic = isinstance(groups, dict) and CRITIC in groups and len(groups) > 1
        self._simulator = Simulator(
            critic_keys=(CRITIC,) if has_critic else (), is_only_instance=True
        )
        self._before: Tree = None  # the observation that the next step starts from
        self._pending: dict[str, tuple[str, Tensor]] = {}  # by kind: a warning, and if it is due
        self._warns_at_once = self.device.type == "cpu"

    @abstractmethod
    def _start(self, seed: int | None) -> Tree:
        """Reset the simulator, and return its observations."""

    def _reset(self, seeds: list[int] | None) -> Tree:
        self._give_warnings()
        # One seed is all that a simulator takes. Leave room for it to add an index.
        obs = self._own(self._start(seeds[0] >> 1 if seeds else None))
        self._remember(obs)
        return self._team.first(obs) if self._team else obs

    def _finish(
        self,
        obs: Tree,
        final_obs: Tree,
        reward: Tensor,
        terminated: Tensor,
        truncated: Tensor,
        info: dict[str, Any],
        own_endings: tuple[Tensor, Tensor] | None = None,
    ) -> Step:
        """All arguments are our own copies. Only the ended rows of `final_obs` are read.

        For several agents, `reward` and `own_endings` have a column for each.
        """
        final_obs = where(terminated | truncated, final_obs, obs)
        self._remember(obs)
        if self._team:
            endings = terminated, truncated, own_endings
            obs, final_obs = self._team.advance(obs, final_obs, reward, *endings)
            reward = final_obs["reward"].mean(1)
        outcome: Any = {"reward": reward, "terminated": terminated, "truncated": truncated}
        return Step(obs=obs, final_obs=final_obs, info=info, **outcome)

    def _remember(self, obs: Tree) -> None:
        if self._may_lose_final_obs:
            self._before = tree.copy(obs)

    def _note_lost_final_obs(self, valued: Tensor, problem: str, remedy: str) -> None:
        """`valued` marks the episodes that were truncated without one, and did not terminate."""
        message = (
            f"{self._describe()} resets within the step, and {problem}. Where an episode is "
            f"truncated, the observation before is valued instead. {remedy}"
        )
        self._warn_later("final obs", message, valued)

    def _warn_later(self, kind: str, message: str, where_due: Tensor) -> None:
        """Warn if any of `where_due` is true, once that can be read without holding up a step."""
        if kind in self._warned:
            return
        is_due = where_due.any()
        if kind in self._pending:
            is_due = is_due | self._pending[kind][1]
        self._pending[kind] = message, is_due
        if self._warns_at_once:
            self._give_warnings()

    def _give_warnings(self) -> None:
        while self._pending:
            kind, (message, is_due) = self._pending.popitem()
            if is_due:
                self._warn(kind, message)

    def _settle(self) -> dict[str, float]:
        self._warns_at_once = False
        self._give_warnings()
        return {}

    def _info_of(self, info: Mapping[str, Any]) -> Info:
        """The entries that were asked for, with zeros for those that are absent."""
        if self._key_watch:
            self._key_watch.note(info)
        values = {key: self._info_column(key, info.get(key, 0.0)) for key in self._info_keys}
        return Info(values, {key: self._info_flags(info, key) for key in values})

    def _info_flags(self, info: Any, key: str) -> Tensor:
        return self._info_column(key, flags_of(info, key)).bool()

    def _info_by_agent(self, infos: Sequence[Mapping[str, Any]]) -> Info:
        """With a column for each agent."""
        each = [self._info_of(info) for info in infos] if self._info_keys else []
        columns = {}
        for key in self._info_keys:
            shaped = next((e[key] for e, i in zip(each, infos, strict=True) if key in i), None)
            absent = each[0][key] if shaped is None else torch.zeros_like(shaped)
            parts = [e[key] if key in i else absent for e, i in zip(each, infos, strict=True)]
            columns[key] = torch.stack(parts, 1)
        flags = {key: torch.stack([e.reported[key] for e in each], 1) for key in columns}
        return Info(columns, flags)

    def _info_column(self, key: str, value: Any) -> Tensor:
        if isinstance(value, (bool, int, float)):
            return torch.full((self.num_envs,), value, device=self.device)
        if not is_tensor(value):
            if not is_numeric(value):
                raise self._env_error(
                    None,
                    f"info[{key!r}] is a {type(value).__name__}, but on a device info_keys takes "
                    "only numbers and tensors. Report the part that you need under its own key.",
                )
            value = to_device(np.asarray(value), self.device)
        column: Tensor = value.detach().to(self.device)
        if column.shape[:1] != (self.num_envs,):  # one value for the whole batch
            column = column.expand(self.num_envs, *column.shape)
        return (column[:, 0] if column.shape[1:] == (1,) else column).clone()

    def _call(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        """One object holds all the environments, so it is called once."""
        try:
            found = self._attribute(name)
        except AttributeError:
            raise self._no_attribute(0, name, dir(self._env)) from None
        return [found(*args, **kwargs) if callable(found) else found] * self.num_envs

    def _one_each(self, result: Any) -> list[Any]:
        """From a batch that may have asked each of its environments."""
        is_one_each = isinstance(result, (tuple, list)) and len(result) == self.num_envs
        return list(result) if is_one_each else [result] * self.num_envs

    def _attribute(self, name: str) -> Any:
        return attribute_of(self._env, name)

    def _close(self) -> None:
        self._close_simulator()
        self._give_warnings()

    def _close_simulator(self) -> None:
        close_if_able(self._env)

    def _describe(self) -> str:
        return f"{self._kind()} on {self.device}"

    def _kind(self) -> str:
        return type(unwrapped(self._env)).__name__


def is_numeric(value: Any) -> bool:
    if is_tensor(value):
        return True
    return not isinstance(value, Mapping) and np.asarray(value).dtype.kind in "biuf"


def where(rows: Tensor, chosen: Tree, other: Tree) -> Tree:
    """New tensors, with `chosen` in those rows and `other` in the rest."""
    return tree.map_leaves(lambda a, b: torch.where(rows_of(rows, a), a, b), chosen, other)
