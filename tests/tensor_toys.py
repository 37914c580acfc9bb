"""Small simulators of tensors with known answers, on any device."""

import numpy as np
import torch

from keelrl import Step, tree
from keelrl.envs._base import Simulator
from keelrl.envs._device.base import TensorEnv
from keelrl.specs import Box, Composite, Discrete, MultiBinary

NUMBER = Box(-np.inf, np.inf, (1,))


class Toy(TensorEnv):
    """Episodes of `length` steps, in each of which a coin is tossed once.

    A subclass says what is shown and what is paid. By default that is the step's index, and 1.
    """

    specs = NUMBER, Discrete(2)

    def __init__(self, num_envs=2, device="cpu", *, length=3, terminates=False):
        super().__init__(*self.specs, num_envs, device)
        self.length, self.terminates = length, terminates
        self.generator, self.resets, self.steps = torch.Generator(self.device), 0, 0

    def show(self):
        return self.age[:, None].float()

    def pay(self, actions):
        return torch.ones_like(self.coin)

    def _toss(self):
        shape = (self.num_envs,)
        return torch.rand(shape, generator=self.generator, device=self.device).round()

    def _reset(self, seeds):
        if seeds:
            self.generator.manual_seed(seeds[0])
        self.resets += 1
        self.coin = self._toss()
        self.age = torch.zeros_like(self.coin).long()
        return self._own(self.show())

    def _step(self, actions):
        reward, self.steps = self.pay(actions), self.steps + 1
        self.age = self.age + 1
        ended, final_obs = self.age >= self.length, self._own(self.show())
        self.age = torch.where(ended, 0, self.age)
        self.coin = torch.where(ended, self._toss(), self.coin)
        return Step(
            obs=self._own(self.show()),
            reward=reward,
            terminated=ended & self.terminates,
            truncated=ended & (not self.terminates),
            final_obs=final_obs,
        )


class Call(Toy):
    """Shows the coin, and pays for calling it."""

    def show(self):
        return self.coin[:, None]

    def pay(self, actions):
        return (actions == self.coin).float()


class Aim(Call):
    """The same with a continuous action."""

    specs = NUMBER, Box(-1, 2, (1,))

    def pay(self, actions):
        return -(actions[:, 0] - self.coin).square()


class Recall(Call):
    """Shows the coin only at first, and pays only at the last step."""

    def show(self):
        return torch.where(self.age == 0, 2 * self.coin - 1, 0)[:, None]

    def pay(self, actions):
        return super().pay(actions) * (self.age == self.length - 1)


class Forbidding(Toy):
    """Action 2 pays most and is never legal. The coin rules out one more."""

    specs = Composite(observation=NUMBER, action_mask=MultiBinary(4)), Discrete(4)

    def show(self):
        legal = [self.coin, 1 - self.coin, 0 * self.coin, 0 * self.coin + 1]
        return {"observation": self.coin[:, None], "action_mask": torch.stack(legal, 1).long()}

    def pay(self, actions):
        is_legal = self.show()["action_mask"].gather(1, actions[:, None])[:, 0]
        self.illegal = getattr(self, "illegal", 0) + (1 - is_legal).sum()
        return (actions == 2) * 10.0 + (actions < 2)


class Secret(Toy):
    """Pays the coin, whatever is done. Only the entry "critic" shows it."""

    specs = Composite(policy=NUMBER, critic=NUMBER), Box(-1, 1, (1,))
    _simulator = Simulator(critic_keys=("critic",), is_only_instance=True)

    def show(self):
        return {"policy": 0 * self.coin[:, None], "critic": 100 + self.coin[:, None]}

    def pay(self, actions):
        return self.coin.clone()


def _team_specs():
    flags, coins = Box(0, 1, (3,), np.bool_), Composite(a_0=NUMBER, a_1=NUMBER, b=NUMBER)
    reward = Box(-np.inf, np.inf, (3,))
    obs = Composite(
        observations=coins, acts=flags, reward=reward, terminated=flags, truncated=flags
    )
    return obs, Composite(a_0=Discrete(2), a_1=Discrete(2), b=Discrete(3))


class Team(Toy):
    """a_0 and a_1 are paid 1 for calling the coin, and b is paid 2 for action 2."""

    agents, specs = ("a_0", "a_1", "b"), _team_specs()

    def _reset(self, seeds):
        self.paid = torch.zeros(self.num_envs, 3, device=self.device)
        return super()._reset(seeds)

    def show(self):
        ended = (self.age >= self.length)[:, None].expand(-1, 3)
        return {
            "observations": dict.fromkeys(self.agents, self.coin[:, None]),
            "acts": ~ended,
            "reward": self.paid,
            "terminated": ended & self.terminates,
            "truncated": ended & (not self.terminates),
        }

    def pay(self, actions):
        calls = [(actions[name] == self.coin).float() for name in ("a_0", "a_1")]
        self.paid = torch.stack([*calls, 2.0 * (actions["b"] == 2)], 1)
        return self.paid.mean(1)


def on_host(values):
    return tree.map_leaves(lambda tensor: tensor.cpu().numpy(), values)
