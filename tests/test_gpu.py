"""Every algorithm on a GPU, held to eager torch there and to the CPU."""

import shutil
from dataclasses import fields
from functools import partial

import numpy as np
import pytest
import torch
from export.exported import SUFFIXES, assert_acts_alike, load, require
from gymnasium import spaces
from processes import ROOT
from torch import nn
from toys import Guess

import keelrl
from keelrl import algorithms
from keelrl.algorithms import ALGORITHMS, OfflineAlgorithm
from keelrl.collector import Collector
from keelrl.export import export_policy
from keelrl.training import record

GPU = "cuda"
pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

SHORT = {"hidden": [32, 32], "rollout_steps": 8, "warmup_steps": 64, "batch_size": 32}
SHORT |= {"buffer_size": 1000, "minibatch_size": 16, "epochs": 2, "target_every": 5}
FOR_ONE_AGENT = [name for name in ALGORITHMS if name != "mappo"]


def settings_of(name):
    return {field.name for field in fields(ALGORITHMS[name].Config) if field.init}


def is_offline(name):
    return issubclass(ALGORITHMS[name], OfflineAlgorithm)


def first_that_fits(name, *envs):
    for candidate in envs:
        with keelrl.make_env(candidate, num_envs=1) as env:
            try:
                ALGORITHMS[name](env.obs_spec, env.action_spec)
            except TypeError:
                continue
        return candidate
    raise AssertionError(f"{name} takes none of {envs}.")


@pytest.fixture
def train(tmp_path):
    """A run of a few dozen updates, so that rounding has not yet grown into other actions."""

    def train(name, folder, env=None, **settings):
        env = env or first_that_fits(name, "Pendulum-v1", "CartPole-v1")
        known = {key: value for key, value in SHORT.items() if key in settings_of(name)}
        if is_offline(name):
            pytest.importorskip("h5py")
            dataset = tmp_path / f"{folder}-v0"
            record(ROOT / "tests/fixtures/format-1/sac", dataset, episodes=1)
            known |= {"dataset": dataset, "steps": 20}
        else:
            known |= {"num_envs": 4, "steps": 128}
        return keelrl.train(name, env, out=tmp_path / folder, seed=0, **known | settings)

    return train


def weights(run):
    return torch.cat([weight.detach().cpu().flatten() for weight in run.policy.parameters()])


def assert_close(run, reference, tolerance):
    """The default learning rates move a weight by some thousandths in such a run."""
    assert run.updates == reference.updates > 0
    torch.testing.assert_close(weights(run), weights(reference), rtol=0, atol=tolerance)


@pytest.mark.parametrize("name", FOR_ONE_AGENT)
def test_a_captured_run_learns_what_an_eager_one_and_the_cpu_do(name, train):
    run = train(name, "captured", device=GPU)
    assert (run.policy.device.type, run.fallback, run.captured) == (GPU, None, True)
    assert_close(run, train(name, "eager", device=GPU, capture="never"), 1e-6)
    assert_close(run, train(name, "cpu", capture="never"), 1e-4)


@pytest.mark.parametrize("name", FOR_ONE_AGENT)
def test_a_run_resumes_on_either_device(name, train, tmp_path):
    run = train(name, "gpu", device=GPU)
    shutil.copytree(run, tmp_path / "cpu")
    on_gpu = keelrl.resume(run, steps=run.steps * 3 // 2)
    on_cpu = keelrl.resume(tmp_path / "cpu", steps=run.steps * 3 // 2, device="cpu")
    assert (on_gpu.policy.device.type, on_cpu.policy.device.type) == (GPU, "cpu")
    assert on_gpu.updates > run.updates
    assert_close(on_gpu, on_cpu, 1e-4)
    assert keelrl.resume(on_cpu, steps=run.steps * 2, device=GPU).captured


@pytest.mark.parametrize("name", FOR_ONE_AGENT)
def test_a_policy_is_evaluated_on_either_device(name, train):
    run = train(name, "run", device=GPU)
    on_gpu, on_cpu = (
        keelrl.evaluate(run, episodes=2, max_steps=500, device=d) for d in (GPU, "cpu")
    )
    assert on_gpu.mean_return == pytest.approx(on_cpu.mean_return, rel=0.05)


@pytest.mark.parametrize("name", ["mappo", "dqn"])
def test_a_game_with_memory_and_masks_is_captured(name, train):
    nim, memory = pytest.importorskip("games").Nim, {"recurrent": "gru", "sequence_length": 4}
    run = train(name, "gpu", nim, device=GPU, **memory)
    assert run.fallback is None
    assert_close(run, train(name, "cpu", nim, capture="never", **memory), 1e-4)


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_policy_is_exported_and_stays_on_the_gpu(suffix, train, tmp_path):
    require(suffix)
    run = train("sac", "run", device=GPU)
    export_policy(run.policy, file := tmp_path / f"policy{suffix}")
    assert_acts_alike(load(file), keelrl.load_policy(run))
    assert run.policy.device.type == GPU


def frames(action_space=None):
    def show(coin):
        return {"frame": np.full((4, 36, 36), 100 + 100 * coin, np.uint8), "coin": coin}

    space = spaces.Dict(frame=spaces.Box(0, 255, (4, 36, 36), np.uint8), coin=spaces.Discrete(2))
    return Guess(space, show, action_space, lambda coin, action: -np.sum((action - coin) ** 2))


@pytest.mark.parametrize("name", [name for name in FOR_ONE_AGENT if not is_offline(name)])
def test_an_image_network_is_captured(name, train, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    env = first_that_fits(name, frames, partial(frames, spaces.Box(-1, 1, (2,))))
    run = train(name, "captured", env, device=GPU)
    assert run.fallback is None
    assert_close(run, train(name, "eager", env, device=GPU, capture="never"), 1e-5)


@pytest.mark.parametrize("name", [n for n in ALGORITHMS if "prioritized" in settings_of(n)])
def test_priorities_follow_errors_that_are_on_the_gpu(name, train):
    settings = {"prioritized": True, "n_step": 3, "steps": 96}
    assert_close(train(name, "gpu", device=GPU, **settings), train(name, "cpu", **settings), 1e-4)


def test_a_batch_that_is_already_on_the_gpu_gives_the_same_update():
    with keelrl.make_env("Pendulum-v1", num_envs=2) as env:
        one, other = (algorithms.SAC(env.obs_spec, env.action_spec, device=GPU) for _ in range(2))
        buffer = one.make_buffer(2)
        buffer.extend(Collector(env, one.policy, rollout_steps=32).collect())
    for batch in (buffer.sample(16) for _ in range(3)):
        moved = batch.to(GPU)
        assert moved.obs.device.type == GPU
        torch.testing.assert_close(one.update(moved), other.update(batch), rtol=0, atol=0)


def with_dropout(spec):
    return nn.Sequential(nn.Linear(spec.shape[0], 16), nn.Dropout())


def test_a_run_with_dropout_resumes_to_the_same_bits(train):
    ppo = partial(train, "ppo", device=GPU, network=with_dropout, anneal=False)
    whole, half = ppo("whole"), ppo("half", steps=64)
    torch.rand(1, device=GPU)
    assert_close(keelrl.resume(half, steps=128, network=with_dropout), whole, 0)
