"""Environments that are written in torch, on the CPU."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from toys import Counter, Counters

from keelrl import make_env

pytestmark = pytest.mark.filterwarnings("error::keelrl.envs._base.EnvWarning")


class Tensors(Counter):
    def __init__(self, take=int, **options):
        super().__init__()
        self.take, self.buffer = take, torch.zeros(1, **options)

    def observe(self):
        self.buffer.data[0] = self.count
        return self.buffer

    def step(self, action):
        self.take(action)
        obs, *numbers, info = super().step(action)
        return obs, *map(torch.tensor, numbers), {"count": torch.tensor(info["count"])}


class TensorBatch(Counters):
    def reset(self, **options):
        return torch.from_numpy(super().reset(**options)[0]), {}

    def step(self, actions):
        *results, info = super().step(actions.numpy())
        return *map(torch.as_tensor, results), {k: torch.as_tensor(v) for k, v in info.items()}


BATCHES = {
    "one": lambda: make_env(Tensors),
    "several": lambda: make_env(Tensors, num_envs=2),
    "with gradients": lambda: make_env(partial(Tensors, requires_grad=True)),
    "bfloat16": lambda: make_env(partial(Tensors, dtype=torch.bfloat16)),
    "wants tensors": lambda: make_env(partial(Tensors, take=torch.clone), num_envs=2),
    "wants arrays": lambda: make_env(partial(Tensors, take=lambda action: action.astype(int))),
    "in Gymnasium's batch": lambda: make_env(
        SyncVectorEnv([Tensors] * 2, autoreset_mode=AutoresetMode.SAME_STEP)
    ),
    "a batch of its own": lambda: make_env(TensorBatch()),
}


@pytest.mark.parametrize("make", BATCHES.values(), ids=BATCHES)
def test_tensors_become_arrays_unless_the_batch_itself_gives_them(make):
    env = make()
    kind = torch.Tensor if make is BATCHES["a batch of its own"] else np.ndarray
    assert type(env.reset(seed=0)) is kind
    steps = [env.step([0] * env.num_envs) for _ in range(4)]
    rows = [(each.obs[0, 0], each.final_obs[0, 0], each.truncated[0]) for each in steps]
    assert rows == [(1, 1, False), (2, 2, False), (0, 3, True), (1, 1, False)]
    assert {float(each.reward[0]) for each in steps} == {1}


def test_nested_tensors_and_those_in_info_become_arrays():
    class Nested(Tensors):
        observation_space = gym.spaces.Dict(place=Counter.observation_space)

        def observe(self):
            return {"place": super().observe()}

    env = make_env(Nested, info_keys=["count"])
    env.reset()
    step = env.step([0])
    assert (step.obs["place"].tolist(), step.info["count"].tolist()) == ([[1]], [1])


def test_an_error_that_either_form_of_action_gives_is_the_environments_own():
    env = make_env(partial(Tensors, take=lambda _: 1 / 0))
    env.reset(seed=0)
    with pytest.raises(ZeroDivisionError):
        env.step([0])
