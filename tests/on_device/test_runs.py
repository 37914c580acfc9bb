"""Whole runs on simulators of tensors: nothing waits for the device, and they learn and resume."""

import gc
import json
from collections import Counter
from functools import partial

import numpy as np
import pytest
import torch
from device_stand_in import device_stand_in
from on_device.runs import RUNS, slow, small
from tensor_toys import Aim, Call, Forbidding, Recall, Team

import keelrl
from keelrl._capture import Captured
from keelrl.algorithms import SAC, SACConfig
from keelrl.collector import Collector
from keelrl.training._config_file import read_toml


def waits_of(name, env, folder, **settings):
    """How often each line waited for the stand-in device, over a whole run."""
    with device_stand_in() as device:
        factory = partial(env, device="mps")
        run = keelrl.train(name, factory, out=folder, capture="never", log_every=10**6, **settings)
        assert (run.policy.device.type, run.updates > 0) == ("mps", True)
    return Counter(device.waits)


@pytest.mark.parametrize(("name", "env", "extras"), RUNS)
def test_more_steps_and_updates_bring_no_more_waits_for_the_device(name, env, extras, tmp_path):
    settings = small(name, **extras)
    short = waits_of(name, env, tmp_path / "short", steps=12, **settings)
    if "warmup_steps" in settings:
        longer = waits_of(name, env, tmp_path / "long", steps=24, **settings)
    else:  # which reads its results once for each rollout
        settings["rollout_steps"] *= 2
        longer = waits_of(name, env, tmp_path / "long", steps=24, **settings)
    assert longer == short


@pytest.mark.parametrize(("name", "env", "extras"), RUNS)
@pytest.mark.slow
def test_acting_collecting_replay_and_updates_are_all_captured(name, env, extras, tmp_path):
    """A recording is refused if it reads a value, so each of these could be a CUDA graph."""
    gc.collect()
    earlier = [each for each in gc.get_objects() if type(each) is Captured]
    with keelrl.Trainer(name, env, out=tmp_path, steps=24, **small(name, **extras)) as trainer:
        list(trainer)
        made = [x for x in gc.get_objects() if type(x) is Captured and x not in earlier]
    assert len(made) >= 5
    assert {each.__name__: each.fallback for each in made if each.fallback} == {}


@pytest.mark.parametrize(("name", "extras"), [("ppo", {"adaptive_kl": 0.01}), ("sac", {})])
@pytest.mark.parametrize("capture", ["never", slow("auto")])
def test_a_resumed_run_equals_one_that_never_stopped(name, extras, capture, tmp_path):
    settings = small(
        name, **extras, anneal=False, prioritized=True, priority_beta=1, capture=capture
    )
    train = partial(keelrl.train, name, "Pendulum-v1", backend="torch", **settings)
    whole = train(out=tmp_path / "whole", steps=32)
    resumed = keelrl.resume(train(out=tmp_path / "halves", steps=16), steps=32)
    torch.testing.assert_close(
        resumed.policy.state_dict(), whole.policy.state_dict(), rtol=0, atol=0
    )
    other = train(out=tmp_path / "other", steps=32, seed=1)
    assert not torch.equal(other.policy.actor[0].weight, whole.policy.actor[0].weight)


@pytest.mark.parametrize(("name", "env"), [("sac", Aim), ("mappo", Team)])
def test_a_run_goes_on_when_its_simulator_is_on_another_device(name, env, tmp_path):
    settings = small(name, capture="never")
    with device_stand_in():
        keelrl.train(name, partial(env, device="mps"), out=tmp_path, steps=12, **settings)
    assert read_toml(tmp_path / "config.toml")["device"] == "mps:0"
    run = keelrl.resume(tmp_path, env=env, device="cpu", steps=24)
    assert (run.steps, run.episodes) == (24, 8)


def test_a_state_from_a_simulator_learns_from_arrays_with_nothing_left_eager():
    first, second = (SAC(*Aim.specs, SACConfig(hidden=(4,), buffer_size=8)) for _ in range(2))
    first.make_buffer(2, device="cpu")
    second.load_state_dict(first.state_dict())
    for _ in range(2):
        second._updater.update_normalizers(np.ones((2, 1), np.float32))
    assert (int(second.policy.obs_normalizers["0"].count), second._updater.fallback()) == (4, None)


def test_a_run_of_agents_goes_on_without_the_pool_that_kept_it_on_the_host(tmp_path):
    settings = small("ppo", capture="never")
    keelrl.train("ppo", Team, out=tmp_path, steps=12, opponent_pool=2, **settings)
    text = (config := tmp_path / "config.toml").read_text(encoding="utf-8")
    config.write_text(text.replace("opponent_pool = 2", "opponent_pool = 0"), encoding="utf-8")
    assert keelrl.resume(tmp_path, env=Team, steps=24).steps >= 24


def test_capture_never_holds_for_replay_too():
    env, config = Aim(), SACConfig(hidden=(4,), buffer_size=8, capture="never")
    sac = SAC(*Aim.specs, config)
    buffer = sac.make_buffer(2, device=env.device)
    buffer.extend(Collector(env, sac.policy, rollout_steps=1, capture="never").collect())
    assert "never" in buffer._calls.captured["append"].fallback


def test_a_generator_that_build_has_put_in_rng_stays_there():
    class Own(SAC):
        def build(self):
            self.rng = torch.Generator()

    own = Own(*Aim.specs, SACConfig(hidden=(4,), buffer_size=8))
    own.make_buffer(2, device="cpu")
    assert isinstance(own.rng, torch.Generator)


def test_the_networks_may_run_on_another_device_than_the_simulator(tmp_path):
    with device_stand_in():
        settings = small("sac", capture="never")
        run = keelrl.train("sac", Aim(), out=tmp_path, steps=12, device="mps", **settings)
        assert (run.policy.device.type, run.updates) == ("mps", 1)


def test_a_live_simulator_is_evaluated_in_itself_and_then_starts_new_episodes(tmp_path):
    env, settings = Call(), small("ppo", capture="never")
    run = keelrl.train(
        "ppo", env, out=tmp_path, steps=16, eval_every=4, eval_episodes=2, **settings
    )
    lines = (tmp_path / "metrics.jsonl").read_text(encoding="utf-8").splitlines()
    assert [0 <= json.loads(line)["eval_return"] <= 3 for line in lines] == [True] * 4
    # No training episode lasts its three steps, and none is pieced together from two.
    assert (env.resets, run.episodes) == (1 + 2 * 4, 0)


def test_what_needs_the_host_gets_each_step_copied_there(tmp_path):
    settings = small("sac", capture="never", mmap_dir=str(tmp_path))
    with device_stand_in():
        run = keelrl.train("sac", Aim(device="mps"), out=tmp_path / "run", steps=12, **settings)
    assert (run.episodes, run.updates) == (4, 1)


def test_many_environments_get_settings_for_their_number_unless_others_are_given(tmp_path):
    options = {"backend": "torch", "num_envs": 512, "epochs": 3, "out": tmp_path}
    with keelrl.Trainer("ppo", "CartPole-v1", **options) as trainer:
        config = trainer.algorithm.config
    assert (config.minibatch_size, config.epochs, config.adaptive_kl) == (512 * 24 // 4, 3, 0.01)
    assert (config.anneal, config.hidden) == (False, (64, 64))  # and not CartPole's own
    assert read_toml(tmp_path / "config.toml")["steps"] == 512 * 24 * 150


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "env", "settings", "least"),
    [
        ("ppo", Recall, {"recurrent": "gru", "steps": 20_000}, 0.95),
        ("dqn", Recall, {"recurrent": "gru", "steps": 8000, "hidden": [32]}, 0.95),
        ("ppo", Forbidding, {"steps": 10_000}, 2.95),
        ("sac", Aim, {"steps": 4000, "hidden": [32], "n_step": 2, "prioritized": True}, -0.1),
        ("mappo", Team, {"steps": 10_000}, 3.95),
        ("dqn", Team, {"steps": 3000, "hidden": [32]}, 3.95),
    ],
)
def test_it_learns(name, env, settings, least, tmp_path):
    simulator = env(16, terminates=True)
    run = keelrl.train(name, simulator, out=tmp_path, learning_rate=2e-3, **settings)
    assert keelrl.evaluate(run.policy, simulator).mean_return >= least
    assert not getattr(simulator, "illegal", 0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "env", "least"), [("ppo", "CartPole-v1", 475), ("sac", "Pendulum-v1", -200)]
)
def test_the_presets_for_many_environments_solve_gymnasiums_own_task(name, env, least, tmp_path):
    options = {"hidden": [64, 64], "batch_size": 256} if name == "sac" else {}
    run = keelrl.train(name, env, backend="torch", num_envs=256, out=tmp_path, threads=1, **options)
    assert keelrl.evaluate(run, episodes=32).mean_return >= least
