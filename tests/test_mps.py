"""Every algorithm on a stand-in for Apple's GPU, held to the CPU."""

from dataclasses import fields
from functools import partial

import numpy as np
import pytest
import torch
from device_stand_in import device_stand_in
from games import Nim
from gymnasium import spaces
from tasks import Gripper
from toys import Guess

import keelrl
from keelrl.algorithms import ALGORITHMS, OfflineAlgorithm
from keelrl.replay import Batch

VECTOR = spaces.Box(0, 2, (2,), np.float64)
FRAME = spaces.Box(0, 255, (8, 8, 3), np.uint8)
NESTED = spaces.Dict(frame=FRAME, vector=VECTOR, coin=spaces.Discrete(2))
BOX, DISCRETE = spaces.Box(-2, 2, (2,), np.float64), spaces.Discrete(3, start=-1)

SMALL = {"hidden": [8], "normalize_obs": True, "anneal": True, "batch_size": 4, "buffer_size": 64}
SMALL |= {"rollout_steps": 2, "minibatch_size": 2, "epochs": 1, "target_every": 2}
SMALL |= {"warmup_steps": 8, "updates_per_step": 0.25, "num_quantiles": 4}
EXTRAS = {"prioritized": True, "n_step": 2, "dueling": True, "normalize_reward": True}
FOR_ONE_AGENT = [name for name in ALGORITHMS if name != "mappo"]


def show(space, coin):
    frame = (np.arange(192).reshape(FRAME.shape) * (1 + coin)).astype(np.uint8)
    vector = np.array([coin, 0.5])
    return vector if space == VECTOR else {"frame": frame, "vector": vector, "coin": coin}


def pay(coin, action):
    return -np.sum((action - coin) ** 2)


def learns_what_the_cpu_does(name, obs_space, action_space, folder, **extras):
    env = partial(Guess, obs_space, partial(show, obs_space), action_space, pay)
    known = {field.name for field in fields(ALGORITHMS[name].Config) if field.init}
    settings = {key: value for key, value in (SMALL | extras).items() if key in known}
    steps, more_steps = 12, 16
    if issubclass(ALGORITHMS[name], OfflineAlgorithm):
        steps, more_steps = 1, 2
        settings["dataset"] = write_dataset(folder / "data.npz", obs_space, action_space)
    else:
        settings["num_envs"] = 2

    def outcome(device):
        out = folder / device
        keelrl.train(name, env, steps=steps, out=out, device=device, capture="never", **settings)
        run = keelrl.resume(out, env=env, steps=more_steps)
        assert (run.policy.device.type, run.updates > 1) == (device, True)
        score = keelrl.evaluate(out, env, episodes=2, device=device).mean_return
        return score, [weight.detach().cpu() for weight in run.policy.parameters()]

    with device_stand_in():
        on_mps = outcome("mps")
    torch.testing.assert_close(on_mps, outcome("cpu"), rtol=0, atol=2e-5)


def write_dataset(path, obs_space, action_space):
    action_space.seed(0)
    coins = np.arange(8) % 2
    obs = keelrl.tree.map_leaves(lambda *rows: np.stack(rows), *(show(obs_space, c) for c in coins))
    parts = {f"/{key}": part for key, part in obs.items()} if obs_space == NESTED else {"": obs}
    np.savez(
        path,
        **{f"observations{key}": part for key, part in parts.items()},
        actions=[action_space.sample() for _ in coins],
        rewards=coins / 2,
        terminals=coins == 1,
        timeouts=coins == 2,
    )
    return path


def takes(name, action_space):
    try:
        ALGORITHMS[name](VECTOR, action_space)
    except TypeError:
        return False
    return True


@pytest.mark.parametrize(
    "name",
    [
        n if n in ("ppo", "dqn", "sac") else pytest.param(n, marks=pytest.mark.slow)
        for n in FOR_ONE_AGENT
    ],
)
def test_an_algorithm_trains_resumes_and_acts(name, tmp_path):
    learns_what_the_cpu_does(name, VECTOR, BOX if takes(name, BOX) else DISCRETE, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("name", FOR_ONE_AGENT)
def test_images_with_every_kind_of_action_and_the_optional_parts(name, tmp_path):
    for number, space in enumerate([BOX, DISCRETE, spaces.MultiDiscrete([2, 3])]):
        if takes(name, space):
            (folder := tmp_path / str(number)).mkdir()
            learns_what_the_cpu_does(name, NESTED, space, folder, **EXTRAS)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "env", "settings"),
    [
        ("mappo", Nim, {"rollout_steps": 3, "epochs": 1, "opponent_pool": 1}),
        ("ppo", Gripper, {"rollout_steps": 3, "epochs": 1}),
        ("dqn", Nim, {"warmup_steps": 8, "batch_size": 4, "burn_in": 1, "buffer_size": 64}),
    ],
)
def test_memory_with_masks_nested_actions_and_several_agents(name, env, settings, tmp_path):
    memory = {"recurrent": "lstm", "recurrent_size": 2, "sequence_length": 2}

    def outcome(device):
        small = {"steps": 16, "num_envs": 2, "hidden": [4], "capture": "never", **memory}
        run = keelrl.train(name, env, out=tmp_path / device, device=device, **small, **settings)
        score = keelrl.evaluate(run, env, episodes=2, device=device).mean_return
        return score, [weight.detach().cpu() for weight in run.policy.parameters()]

    with device_stand_in():
        on_mps = outcome("mps")
    torch.testing.assert_close(on_mps, outcome("cpu"), rtol=0, atol=2e-5)


def test_frames_reach_the_convolutions_contiguous_whether_learning_or_acting():
    policy = keelrl.nn.ActorCritic(FRAME, DISCRETE, hidden=[4], seed=0)
    frames = np.stack([show(NESTED, coin)["frame"] for coin in (0, 1)])
    actions, values = policy.act(frames), policy.value(policy.to_tensors(frames))
    with device_stand_in():
        policy = keelrl.nn.ActorCritic(FRAME, DISCRETE, hidden=[4], seed=0).to("mps")
        np.testing.assert_array_equal(policy.act(frames), actions)
        on_mps = policy.value(policy.to_tensors(frames))
        on_mps.sum().backward()
        torch.testing.assert_close(on_mps.cpu(), values)


def convolve_channels_last(values):
    frames = values.expand(1, 2, 2, 2).contiguous(memory_format=torch.channels_last)
    torch.conv2d(frames, frames.contiguous())


@pytest.mark.parametrize(
    ("fault", "complaint"),
    [
        (lambda x: x.double(), "float64"),
        (lambda x: torch.from_numpy(np.ones(2)).to(x.device), "float64"),
        (lambda x: torch.zeros(2, dtype=torch.float64, device="mps"), "float64"),
        (lambda x: torch._foreach_sub_([x], [x]), "no _foreach_sub_"),
        (lambda x: x.mode(), "no mode"),
        (lambda x: x + torch.ones(2), "on MPS and on the CPU"),
        (lambda x: (x + 1).numpy(), "NumPy"),
        (lambda x: x.repeat(2, 1).T.mul_(2), "non-contiguous"),
        (convolve_channels_last, "non-contiguous"),
    ],
)
def test_the_stand_in_refuses(fault, complaint):
    with device_stand_in(), pytest.raises((TypeError, RuntimeError), match=complaint):
        fault(torch.ones(2, device="mps"))


def test_a_batch_of_float64_moves_as_float32():
    ones = np.ones(2)
    batch = Batch(**{field.name: ones for field in fields(Batch)} | {"extras": {}})
    with device_stand_in():
        assert batch.to("mps").obs.dtype == torch.float32
    assert batch.to("cpu").obs.dtype == torch.float64
