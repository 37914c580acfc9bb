"""Stand-ins for simulators that give tensors, written from their documented behaviour.

None of them waits for its device in a step, unless its docstring says so.
"""

from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode
from gymnasium.vector.utils import batch_space


def unbounded(*shape):
    return spaces.Box(-np.inf, np.inf, shape)


class IsaacLab(gym.Env):
    """Resets within the step, reuses every buffer and its extras, and allows one live instance.

    `cfg.compute_final_obs` exists only with `has_final_obs`, and is off until it is asked for.
    A subclass defines `restart`, `advance` and `observe`.
    """

    live = None  # tests that leave one open must clear this
    made = 0

    def __init__(self, num_envs, device, groups, action_space, has_final_obs=True):
        if IsaacLab.live is not None:
            raise RuntimeError("Simulation context already exists. Cannot create a new one.")
        IsaacLab.live, IsaacLab.made = self, IsaacLab.made + 1
        self.num_envs, self.device = num_envs, str(device)
        self.cfg = SimpleNamespace(is_finite_horizon=False)
        if has_final_obs:
            self.cfg.compute_final_obs = False
        self.single_observation_space = spaces.Dict({k: unbounded(n) for k, n in groups.items()})
        self.single_action_space = action_space
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(action_space, num_envs)
        self.obs_buf = {name: self.zeros(size) for name, size in groups.items()}
        self.reward_buf, self.episode_length_buf = self.zeros(), self.zeros(dtype=torch.long)
        self.reset_terminated, self.reset_time_outs = (self.zeros(dtype=torch.bool) for _ in "ab")
        self.generator = torch.Generator(device)
        self.extras = {}

    def zeros(self, *shape, dtype=torch.float32):
        return torch.zeros(self.num_envs, *shape, dtype=dtype, device=self.device)

    def reset(self, seed=None, options=None):
        if seed is not None:
            self.generator.manual_seed(seed)
        self.reset_rows(~self.zeros(dtype=torch.bool))
        return self.obs_buf, self.extras

    def step(self, action):
        self.episode_length_buf += 1
        buffers = self.reward_buf, self.reset_terminated, self.reset_time_outs
        for buffer, values in zip(buffers, self.advance(action), strict=True):
            buffer.copy_(values)
        if getattr(self.cfg, "compute_final_obs", False):
            self.extras["final_obs"] = {k: v.clone() for k, v in self.observe().items()}
        self.reset_rows(self.reset_terminated | self.reset_time_outs)
        return self.obs_buf, *buffers, self.extras

    def reset_rows(self, rows):
        self.restart(rows)
        self.episode_length_buf *= ~rows
        for name, values in self.observe().items():
            self.obs_buf[name].copy_(values)

    def restart(self, rows):
        pass

    def close(self):
        if IsaacLab.live is self:
            IsaacLab.live = None


class IsaacCounter(IsaacLab):
    """Observes its step index, pays 1 a step, and ends after `length` steps, or after one of them.

    `ending` is "truncated", "terminated" or "both". With `critic`, that group is the index + 100.
    """

    def __init__(
        self, num_envs=2, device="cpu", length=3, ending="truncated", critic=False, **options
    ):
        groups = {"policy": 1} | ({"critic": 1} if critic else {})
        super().__init__(num_envs, device, groups, spaces.Box(-1, 1, (1,)), **options)
        self.length, self.ending = torch.tensor(length, device=device), ending

    def advance(self, action):
        self.last_action = action
        over = self.episode_length_buf >= self.length
        self.extras["count"] = self.episode_length_buf.clone()
        flags = (over & (self.ending in (kind, "both")) for kind in ("terminated", "truncated"))
        return self.zeros() + 1, *flags

    def observe(self):
        count = self.episode_length_buf[:, None].float()
        return {name: count + 100 * (name == "critic") for name in self.obs_buf}


class IsaacReach(IsaacLab):
    """A point in the plane moves by up to 0.2 an axis, and pays its distance from the origin.

    It starts within 1 on each axis, and has 20 steps. Standing still returns about -15, and the
    best policy about -1.3. The critic's group adds the share of the time that has passed.
    """

    def __init__(self, num_envs=64, device="cpu", **options):
        groups = {"policy": 2, "critic": 3}
        super().__init__(num_envs, device, groups, spaces.Box(-1, 1, (2,)), **options)
        self.place = self.zeros(2)

    def restart(self, rows):
        start = torch.empty_like(self.place).uniform_(-1, 1, generator=self.generator)
        self.place.copy_(torch.where(rows[:, None], start, self.place))

    def advance(self, action):
        self.place += 0.2 * action.clamp(-1, 1)
        distance = self.place.square().sum(1).sqrt()
        self.extras["log"] = {"Metrics/distance": distance.mean()}
        return -distance, self.zeros(dtype=torch.bool), self.episode_length_buf >= 20

    def observe(self):
        time = self.episode_length_buf[:, None] / 20
        return {"policy": self.place, "critic": torch.cat([self.place, time], 1)}


class IsaacPair(gym.Env):
    """A `DirectMARLEnv` of two counters. "b" sees 10 more than "a", and is paid 3 to its 1."""

    possible_agents = ("b", "a")

    def __init__(self, num_envs=2, device="cpu", length=3, state_space=0):
        self.num_envs, self.device = num_envs, device
        self.cfg = SimpleNamespace(compute_final_obs=False, state_space=state_space)
        self.count = torch.zeros(num_envs, 1, device=device)
        self.length = torch.tensor(length, device=device)
        self.extras = {"a": {}, "b": {}}

    def observation_space(self, agent):
        return unbounded(1)

    def action_space(self, agent):
        return spaces.Box(-1, 1, (1,))

    def state(self):
        return self.count + 100 if self.cfg.state_space else None

    def observe(self):
        return {"a": self.count + 0, "b": self.count + 10}

    def reset(self, seed=None, options=None):
        self.count.zero_()
        return self.observe(), self.extras

    def terminations(self):
        return dict.fromkeys("ab", self.count[:, 0] < 0)

    def step(self, actions):
        self.count += 1
        terminated, over = self.terminations(), self.count[:, 0] >= self.length
        for agent, obs in self.observe().items() if self.cfg.compute_final_obs else ():
            self.extras[agent]["final_obs"] = obs
        self.count *= ~over[:, None]
        ones = torch.ones_like(self.count[:, 0])
        rewards = {"a": ones, "b": 3 * ones}
        return self.observe(), rewards, terminated, dict.fromkeys("ab", over), self.extras


class RslRlCounter:
    """A `VecEnv` of counters, which end after `length` steps, by a time-out where `is_time_out`.

    As in legged_gym, `time_outs` may be true where nothing has ended. It has no reset.
    """

    num_actions = 1

    def __init__(self, length=(3, 3), is_time_out=(1, 1), device="cpu", has_final_obs=True):
        self.num_envs, self.device, self.has_final_obs = len(length), device, has_final_obs
        self.length = torch.tensor(length, device=device)
        self.count = torch.zeros(self.num_envs, 1, device=device)
        self.extras = {"time_outs": torch.tensor(is_time_out, device=device)}

    def get_observations(self):
        return {"policy": self.count}

    def step(self, actions):
        self.count += 1
        dones = self.count[:, 0] >= self.length
        if self.has_final_obs:
            self.extras["final_obs"] = {"policy": self.count.clone()}
        self.count *= ~dones[:, None]
        return self.get_observations(), torch.ones_like(self.count), dones.long(), self.extras


class TensorCounters(gym.vector.VectorEnv):
    """Counters in one reused tensor, end flags too. In same-step mode, as ManiSkill's is."""

    single_observation_space, single_action_space = spaces.Box(0, 1000, (1,)), spaces.Discrete(2)

    def __init__(
        self,
        length=(3, 3),
        device="cpu",
        mode="SameStep",
        key="final_obs",
        ending="truncated",
        keep=torch.clone,
    ):
        self.num_envs, self.key, self.ending, self.keep = len(length), key, ending, keep
        self.metadata = {"autoreset_mode": AutoresetMode(mode)} if mode else {}
        self.resets_itself = mode in ("SameStep", None)
        self.length = torch.tensor(length, device=device)
        self.count = torch.zeros(self.num_envs, 1, device=device)
        self.over, self.never = (self.length < 0 for _ in "ab")

    def reset(self, *, seed=None, options=None):
        self.count[(options or {}).get("reset_mask", ...)] = 0
        return self.count, {}

    def step(self, actions):
        self.count += 1
        self.over.copy_(self.count[:, 0] >= self.length)
        info = {"count": self.count[:, 0].clone()}
        if self.resets_itself:
            if self.key:
                info = {self.key: self.keep(self.count), f"_{self.key}": self.over}
                info["final_info"] = {"count": self.count[:, 0].clone()}
            self.count *= ~self.over[:, None]
            info["count"] = self.count[:, 0]
        flags = (self.over if self.ending == k else self.never for k in ("terminated", "truncated"))
        return self.count, torch.ones_like(self.count[:, 0]), *flags, info
