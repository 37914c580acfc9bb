"""CartPole and Pendulum in plain torch, for `backend="torch"`. The physics is that of `_classic`.

A state is `[entry, env]`, so that each entry's values lie together.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from keelrl._arrays import like, to_numpy
from keelrl._capture import Captured
from keelrl.envs._classic import CLASSIC, cartpole, pendulum
from keelrl.envs._device.base import TensorEnv
from keelrl.envs._infos import Info
from keelrl.records import Step


@dataclass(frozen=True)
class _Task:
    """
    Attributes:
        start: Each entry of a first state is uniform from minus this to plus this.
        step: From states and actions to the next states, the rewards and the terminations.
    """

    start: tuple[float, ...]
    step: Callable[[Tensor, Tensor], tuple[Tensor, Tensor, Tensor]]
    observe: Callable[[Tensor], Tensor]


def _step_cartpole(state: Tensor, action: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    place, speed, angle, rate = state.unbind()
    sin, cos = angle.sin(), angle.cos()
    mass_ratio, length = cartpole.POLE_MASS / cartpole.TOTAL_MASS, cartpole.HALF_LENGTH
    push = (2 * action.to(state.dtype) - 1) * (cartpole.PUSH / cartpole.TOTAL_MASS)
    drive = push + mass_ratio * length * rate * rate * sin
    inertia = length * (4 / 3 - mass_ratio * cos * cos)
    angular_acc = (cartpole.GRAVITY * sin - drive * cos) / inertia
    acc = drive - mass_ratio * length * angular_acc * cos
    state = state + cartpole.DT * torch.stack([speed, acc, rate, angular_acc])
    has_fallen = (state[0].abs() > cartpole.TRACK_END) | (state[2].abs() > cartpole.FALLEN)
    return state, torch.ones_like(place), has_fallen


def _step_pendulum(state: Tensor, action: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    angle, rate = state.unbind()
    torque = action[:, 0].clamp(-pendulum.MAX_TORQUE, pendulum.MAX_TORQUE)
    cost = angle.square() + 0.1 * rate.square() + 0.001 * torque.square()
    rate = rate + pendulum.DT * (pendulum.GRAVITY / 2 * angle.sin() + torque) / pendulum.INERTIA
    rate = rate.clamp(-pendulum.MAX_RATE, pendulum.MAX_RATE)
    # Within half a turn of upright, as the cost needs it, and where float32 is finest.
    angle = (angle + pendulum.DT * rate + math.pi) % math.tau - math.pi
    return torch.stack([angle, rate]), -cost, torch.zeros_like(cost, dtype=torch.bool)


def _observe_cartpole(state: Tensor) -> Tensor:
    return torch.stack(state.unbind(), 1)


def _observe_pendulum(state: Tensor) -> Tensor:
    return torch.stack([state[0].cos(), state[0].sin(), state[1]], 1)


_CARTPOLE = _Task((0.05,) * 4, _step_cartpole, _observe_cartpole)
_PENDULUM = _Task((math.pi, 1.0), _step_pendulum, _observe_pendulum)
_TASKS = {"CartPole-v0": _CARTPOLE, "CartPole-v1": _CARTPOLE, "Pendulum-v1": _PENDULUM}


class TorchClassic(TensorEnv):
    def __init__(self, env_id: str, num_envs: int, device: Any, info_keys: Sequence[str]) -> None:
        dynamics = CLASSIC[env_id]
        super().__init__(dynamics.obs_spec, dynamics.action_spec, num_envs, device)
        self._info_keys = info_keys
        self._world = _World(_TASKS[env_id], int(dynamics.max_steps or 0), num_envs, self.device)
        self._advance = Captured(self._world.advance)

    def state_dict(self) -> dict[str, Any]:
        world = self._world
        tensors = world.state, world.elapsed, world.generator.get_state()
        return {"tensors": [to_numpy(t).copy() for t in tensors], "steps_taken": self._steps_taken}

    def load_state_dict(self, state: dict[str, Any] | None) -> bool:
        world = self._world
        ours = world.state, world.elapsed, world.generator.get_state()
        shapes = [np.shape(array) for array in (state or {}).get("tensors", ())]
        if state is None or shapes != [tuple(tensor.shape) for tensor in ours]:
            return False
        for tensor, saved in zip(ours, state["tensors"], strict=True):
            tensor.copy_(like(saved, tensor))
        world.generator.set_state(ours[-1])
        self._steps_taken = state["steps_taken"]
        return True

    def _reset(self, seeds: list[int] | None) -> Tensor:
        world = self._world
        if seeds is not None:
            world.generator.manual_seed(seeds[0])
        world.state.copy_(world.first_states())
        world.elapsed.zero_()
        return world.task.observe(world.state)

    def _step(self, actions: Tensor) -> Step:
        step = self._advance(actions)
        if self._info_keys:  # as for any environment that does not report them
            zeros = {key: torch.zeros_like(step.reward) for key in self._info_keys}  # type: ignore[arg-type]
            step.info = Info(zeros, zeros)
        return step

    def _call(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        raise TypeError(
            f'backend="torch" has no Python environments to call {name!r} on. '
            'Set backend="gymnasium".'
        )

    def _describe(self) -> str:
        return f"torch on {self.device}"


class _World:
    """Its tensors change only in place, so that a step can be captured."""

    def __init__(self, task: _Task, max_steps: int, num_envs: int, device: torch.device) -> None:
        self.task, self.max_steps = task, max_steps
        with torch.inference_mode(False):
            self.start = torch.tensor(task.start, dtype=torch.float32, device=device)[:, None]
            self.state = self.start.new_zeros(len(task.start), num_envs)
            self.elapsed = torch.zeros(num_envs, dtype=torch.int64, device=device)
        self.generator = torch.Generator(device)
        self.generator.seed()

    def first_states(self) -> Tensor:
        return torch.empty_like(self.state).uniform_(-1, 1, generator=self.generator) * self.start

    def advance(self, actions: Tensor) -> Step:
        state, reward, terminated = self.task.step(self.state, actions)
        truncated = self.elapsed + 1 >= self.max_steps
        ended = terminated | truncated
        self.state.copy_(torch.where(ended, self.first_states(), state))
        self.elapsed.copy_(torch.where(ended, 0, self.elapsed + 1))
        outcome: Any = {"reward": reward, "terminated": terminated, "truncated": truncated}
        return Step(
            obs=self.task.observe(self.state), final_obs=self.task.observe(state), **outcome
        )
