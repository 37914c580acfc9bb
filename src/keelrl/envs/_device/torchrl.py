"""TorchRL's `EnvBase`. Only its methods are used, so nothing here needs its C++ module."""

import inspect
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial, reduce
from math import prod
from typing import Any

import torch
from torch import Tensor

from keelrl import tree
from keelrl.envs._device.adapter import SimulatorEnv, where
from keelrl.envs._device.spaces import clipping
from keelrl.envs._device.torchrl_layout import Layout, Role, base_of, is_batched, transforms_of
from keelrl.envs._device.torchrl_specs import Entry, Key, is_a
from keelrl.envs._device.vmas import step_with_both_flags
from keelrl.envs._play import agent_specs
from keelrl.envs._vector.wrappers import replaced
from keelrl.records import Step
from keelrl.specs import MASK, Spec, as_spec, leaf_specs, mask_frames
from keelrl.tree import Tree


class TorchRLEnv(SimulatorEnv):
    """The axes of its `batch_size` become one.

    A `SerialEnv` hides the transforms of its environments, so `example` may be one like them.
    """

    def __init__(
        self, env: Any, info_keys: Sequence[str], *, state: bool, example: Any = None
    ) -> None:
        example = env if example is None else example
        self._layout = layout = Layout(env, example)
        self._roles, self._batch_size = list(layout.roles.values()), tuple(env.batch_size)
        obs = {name: role.obs for name, role in layout.roles.items()}
        actions = {name: role.action for name, role in layout.roles.items()}
        state_entries = layout.state if state else None
        self._action_entries = actions.get(None, actions)
        self._obs_entries = obs.get(None) or {"observations": obs}
        if state_entries:
            self._obs_entries["state"] = state_entries
        super().__init__(
            env,
            _specs(obs, Entry.obs_spec),
            _specs(actions, Entry.action_spec),
            prod(self._batch_size),
            env.device or tree.leaves(obs)[0].spec.device or "cpu",
            info_keys,
            state_entries and as_spec(tree.map_leaves(Entry.obs_spec, state_entries)),
        )
        self._can_end_apart = any(role.flags for role in self._roles)
        self._simulator = replace(self._simulator, is_in_lockstep=not self._can_end_apart)
        self._resets_by_done = getattr(env, "_simple_done", False)  # or else by any flag
        # These put a filler in place of an episode's last observation.
        self._hides_final_obs = vars(example).get("_torchrl_native_autoreset") or any(
            is_a(each, "AutoResetTransform") for each in transforms_of(example)
        )
        base = base_of(env)
        self._vmas = base._env if is_a(base, "VmasWrapper") else None
        self._vmas_flags: tuple[Tensor, Tensor]
        self._data: Any = None  # the TensorDict that the next step starts from
        self._clip = clipping(self.action_spec, self.device)
        self._require_fitting_masks()

    def _start(self, seed: int | None) -> Tree:
        if seed is not None:
            self._env.set_seed(seed)
        with torch.no_grad():
            self._data = self._env.reset()
        return self._read(self._obs_entries, self._data)

    def _step(self, actions: Tree) -> Step:
        self._write(self._clip(actions))
        with torch.no_grad(), self._keeping_results():
            taken, self._data = self._env.step_and_maybe_reset(self._data)
        after = taken.get("next")
        terminated, truncated = self._endings(self._layout.flags, after)
        if self._vmas:
            has_terminated, is_late = self._vmas_flags
            terminated, truncated = terminated & (has_terminated | ~is_late), truncated | is_late
        obs = self._own(self._read(self._obs_entries, self._data))
        final_obs = self._final_obs(after, truncated & ~terminated)
        rewards = [self._number(role.reward, after, torch.float32) for role in self._roles]
        infos = [self._entries_for_info(role, after) for role in self._roles]
        if self.agents is None:
            info = self._info_of(infos[0])
            return self._finish(obs, final_obs, rewards[0], terminated, truncated, info)
        own: Any = None
        if self._can_end_apart:
            pairs = (self._endings(role.flags, after) for role in self._roles)
            own = tuple(torch.stack(flags, 1) for flags in zip(*pairs, strict=True))
        reward, info = torch.stack(rewards, 1), self._info_by_agent(infos)
        return self._finish(obs, final_obs, reward, terminated, truncated, info, own)

    @contextmanager
    def _keeping_results(self) -> Iterator[None]:
        """TorchRL steps and resets in one call. This keeps what the reset would wipe."""
        own_step = self._env.step

        def copying_step(data: Any) -> Any:
            data = own_step(data)
            return data.set("next", data.get("next").clone())

        with replaced(self._env, "step", copying_step):
            if self._vmas is None:
                yield
                return
            with replaced(self._vmas, "step", partial(self._step_vmas, self._vmas.step)):
                yield

    def _step_vmas(self, step: Any, actions: Any) -> tuple[Any, ...]:
        """TorchRL reports VMAS's time limit as a termination, so take both flags from VMAS."""
        obs, rewards, terminated, truncated, infos = step_with_both_flags(self._vmas, actions, step)
        self._vmas_flags = terminated, truncated
        return obs, rewards, terminated | truncated, infos

    def _write(self, actions: Tree) -> None:
        entries, values = tree.leaves(self._action_entries), tree.leaves(actions)
        by_agent: dict[Key, dict[int, Tensor]] = {}
        lazy_groups: dict[str, Any] = {}
        for entry, action in zip(entries, values, strict=True):
            value, group = entry.encode(action, self._batch_size), entry.key[0]
            if entry.index is not None:
                by_agent.setdefault(entry.key, {})[entry.index] = value
            elif entry.member is not None:
                if group not in lazy_groups:
                    lazy_groups[group] = self._env.full_action_spec[group].zero()
                entry.member_of(lazy_groups[group]).set_(entry.key[1:], value)
            else:
                self._data.set(entry.key, value)
        for key, parts in by_agent.items():
            ordered = [parts[index] for index in range(len(parts))]
            self._data.set(key, torch.stack(ordered, len(self._batch_size)))
        self._data.update(lazy_groups)

    def _read(self, entries: Tree, data: Any) -> Tree:
        try:
            return tree.map_leaves(lambda entry: entry.read(data), entries)
        except (KeyError, RuntimeError, IndexError) as error:
            problem = f"an entry is missing or does not fit its spec ({error})."
            raise self._env_error(None, f"{problem} Run its check_env_specs().") from None

    def _number(self, entry: Entry, data: Any, dtype: torch.dtype) -> Tensor:
        return self._column(".".join(entry.key), self._read(entry, data).flatten(), dtype)

    def _endings(self, entries: dict[str, Entry], data: Any) -> tuple[Tensor, Tensor]:
        """As in TorchRL's own targets, an ending is final only where `terminated` says so."""
        flags = {name: self._number(entry, data, torch.bool) for name, entry in entries.items()}
        never = torch.zeros(self.num_envs, dtype=torch.bool, device=self.device)
        if self._resets_by_done and entries is self._layout.flags:
            ended = flags["done"]
        else:
            ended = reduce(torch.logical_or, flags.values(), never)
        truncated = flags.get("truncated", never)
        terminated = flags.get("terminated", ~truncated)
        return ended & terminated, ended & (truncated | ~terminated)

    def _final_obs(self, after: Any, valued: Tensor) -> Tree:
        """For a simulator that resets itself, TorchRL has NaN where it has no last observation."""
        final_obs = self._own(self._read(self._obs_entries, after))
        is_lost = torch.full_like(valued, bool(self._hides_final_obs))
        for leaf in tree.leaves(final_obs):
            if leaf.is_floating_point():
                is_lost = is_lost | leaf.isnan().reshape(self.num_envs, -1).any(1)
        remedy = "Leave the reset to TorchRL, or give keelrl the simulator itself."
        self._note_lost_final_obs(valued & is_lost, "gives no last observation", remedy)
        return where(is_lost, self._before, final_obs)

    def _entries_for_info(self, role: Role, data: Any) -> dict[str, Any]:
        """Other entries are only named, for the hint about a misspelling."""
        wanted = {key: role.info[key] for key in self._info_keys if key in role.info}
        return {**dict.fromkeys(role.info), **self._read(wanted, data)}

    def _require_fitting_masks(self) -> None:
        for obs_spec, action_spec in agent_specs(self).values():
            parts = leaf_specs(obs_spec)
            has_mask = isinstance(parts, dict) and MASK in parts
            if has_mask and mask_frames(obs_spec, action_spec) is None:
                raise ValueError(
                    f"The {MASK} is {parts[MASK]}, which does not fit the actions, {action_spec}. "
                    "Give one entry for each value of each discrete action, side by side."
                )

    def _call(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        results = super()._call(name, args, kwargs)
        return self._one_each(results[0]) if is_batched(self._env) else results

    def _attribute(self, name: str) -> Any:
        return getattr(self._env, name)

    def _close_simulator(self) -> None:
        """A `ParallelEnv` that has not started counts as closed, and would raise."""
        takes_flag = "raise_if_closed" in inspect.signature(self._env.close).parameters
        self._env.close(**({"raise_if_closed": False} if takes_flag else {}))

    def _kind(self) -> str:
        return f"TorchRL's {type(base_of(self._env)).__name__}"


def torchrl_batch(
    env: Any, info_keys: Sequence[str], factory: Any, count: int, *, state: bool
) -> TorchRLEnv:
    """With a `factory` of unbatched environments, such as `env`, there are `count` of them."""
    if factory is None or count == 1 or env.batch_size:
        return TorchRLEnv(env, info_keys, state=state)
    serial = sys.modules["torchrl.envs"].SerialEnv(count, factory)
    batch = TorchRLEnv(serial, info_keys, state=state, example=env)
    env.close()
    return batch


def _specs(entries: dict[Any, Tree], spec_of: Any) -> Spec | dict[str, Spec]:
    """By agent, or that of the only one."""
    specs = {name: as_spec(tree.map_leaves(spec_of, each)) for name, each in entries.items()}
    return specs.get(None, specs)
