"""Simulators on a real GPU: CUDA graphs, no waits, and the results of eager torch."""

import json
from contextlib import contextmanager
from functools import partial

import pytest
import torch
from learners.launching import torchrun
from on_device.runs import RUNS, small
from simulators import IsaacLab, IsaacReach
from tensor_toys import Aim

import keelrl
from keelrl.algorithms import SAC, SACConfig
from keelrl.collector import Collector

GPU = "cuda"
pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@contextmanager
def no_waiting():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize(("name", "env", "extras"), RUNS)
def test_graphs_learn_what_eager_torch_does(name, env, extras, tmp_path):
    train = partial(keelrl.train, name, partial(env, device=GPU), steps=24, **small(name, **extras))
    run, eager = train(out=tmp_path / "captured"), train(out=tmp_path / "eager", capture="never")
    assert (run.policy.device.type, run.fallback, run.updates) == (GPU, None, eager.updates)
    weights = (each.policy.state_dict() for each in (run, eager))
    torch.testing.assert_close(*weights, rtol=0, atol=1e-4)


def test_steps_replay_and_updates_never_wait():
    env = Aim(64, GPU)
    config = SACConfig(buffer_size=4096, prioritized=True, n_step=3)
    sac = SAC(env.obs_spec, env.action_spec, config, device=GPU)
    buffer = sac.make_buffer(64, device=env.device)
    collector = Collector(env, sac.policy, rollout_steps=2)

    def turn():
        buffer.extend(rollout := collector._collect_unsettled(uniform=False))
        sac._updater.update_normalizers(rollout.obs)
        batch = sac.draw_batch(buffer)
        buffer.update_priorities(batch.id, sac.update(batch)["td_error"])

    turn(), turn()  # which make the recordings
    with no_waiting():
        turn(), turn()
    assert sac.updates == 4


@pytest.mark.parametrize("name", ["ppo", "sac"])
def test_a_run_resumes_to_the_same_bits_and_goes_on_without_the_gpu(name, tmp_path):
    settings = small(name, anneal=False) | {"backend": "torch", "device": GPU}
    train = partial(keelrl.train, name, "Pendulum-v1", **settings)
    whole, half = train(out=tmp_path / "whole", steps=32), train(out=tmp_path / "half", steps=16)
    weights = (run.policy.state_dict() for run in (keelrl.resume(half, steps=32), whole))
    torch.testing.assert_close(*weights, rtol=0, atol=0)
    assert keelrl.resume(half, steps=40, device="cpu").steps == 40


@pytest.mark.parametrize("precision", ["float32", "tf32", "bfloat16"])
def test_ppo_learns_in_each_precision(precision, tmp_path):
    IsaacLab.live = None
    env = partial(IsaacReach, 256, GPU)
    run = keelrl.train("ppo", env, out=tmp_path, steps=150_000, precision=precision)
    assert run.captured
    assert keelrl.evaluate(run, env, episodes=64).mean_return > -2.5


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_two_learners_learn_over_nccl(tmp_path):
    command = "-m keelrl train ppo CartPole-v1 --backend torch --num-envs 512 --json --device"
    done = torchrun(2, *command.split(), GPU, "--out", tmp_path)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["captured"]
    assert keelrl.evaluate(tmp_path, episodes=16).mean_return > 475
