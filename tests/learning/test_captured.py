"""The algorithms replayed, against the same algorithms in eager torch."""

import copy
import json
import random
from collections import Counter
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from learning.by_hand import LINEAR, OBS, batch_of, set_layer
from torch import nn
from training.runs import checkpoints, metrics

import keelrl
from keelrl import _storage
from keelrl.algorithms import ALGORITHMS, DQN, PPO, DQNConfig, PPOConfig
from keelrl.cli import main
from keelrl.collector import Collector
from keelrl.collector._acting import CompiledSteps
from keelrl.errors import DivergedError
from keelrl.replay import ReplayBuffer
from keelrl.specs import Discrete
from keelrl.training._compiled_loop import _Parts

pytestmark = pytest.mark.skipif(torch.__version__ < "2.4", reason="this torch is never captured")


@pytest.fixture(autouse=True)
def compiled_kernels(monkeypatch):
    monkeypatch.setenv("KEELRL_KERNELS", "numba")


def experience(env_id):
    """A rollout of an untrained policy, and a batch from it."""
    env = keelrl.make_env(env_id, num_envs=4)
    policy = keelrl.nn.ActorCritic(env.obs_spec, env.action_spec, seed=1)
    rollout = Collector(env, policy, rollout_steps=25, capture="never").collect()
    buffer = ReplayBuffer(200, env.obs_spec, env.action_spec, num_envs=4, seed=0)
    buffer.extend(rollout)
    return env, rollout, buffer.sample(32)


def fallbacks(algorithm):
    return {function.fallback for function in algorithm._updater.captured.values()}


@pytest.mark.parametrize(
    ("name", "env_id", "settings"),
    [
        ("pg", "CartPole-v1", {"entropy_coef": 0.1}),
        ("a2c", "Pendulum-v1", {}),
        ("ppo", "CartPole-v1", {"epochs": 2, "minibatch_size": 34, "entropy_coef": 0.1}),
        ("ppo", "Pendulum-v1", {"epochs": 3}),
        ("dqn", "CartPole-v1", {"dueling": True, "target_every": 2}),
        ("sac", "Pendulum-v1", {}),
        ("td3", "Pendulum-v1", {}),
        ("bc", "CartPole-v1", {}),
        ("iql", "Pendulum-v1", {}),
        ("pqn", "CartPole-v1", {"epochs": 2, "minibatch_size": 50}),
        ("tqc", "Pendulum-v1", {}),
        ("crossq", "Pendulum-v1", {"renorm_warmup": 1, "policy_delay": 2}),
        ("td3bc", "Pendulum-v1", {}),
        ("cql", "Pendulum-v1", {"target_gap": 1, "num_samples": 2}),
    ],
)
def test_an_update_is_the_same_captured_as_not(name, env_id, settings):
    env, rollout, batch = experience(env_id)
    kind, data = ALGORITHMS[name], rollout if name in ("pg", "a2c", "ppo", "pqn") else batch
    config = partial(kind.Config, hidden=[8], anneal=True, learning_rate=1e-3, **settings)
    captured, eager = (
        kind(env.obs_spec, env.action_spec, config(capture=mode)) for mode in ("auto", "never")
    )
    for progress in (0, 0.2, 0.4, 0.6):
        results = (algorithm.update(data, progress=progress) for algorithm in (captured, eager))
        torch.testing.assert_close(*results, rtol=1e-4, atol=1e-5)
    for part, network in captured._updater.parts.modules.items():
        theirs = eager._updater.parts.modules[part].state_dict()
        torch.testing.assert_close(network.state_dict(), theirs, rtol=1e-4, atol=1e-5)
    assert fallbacks(captured) == {None}
    assert not any(function.left_to_torch for function in captured._updater.captured.values())
    assert captured.rng.random() == eager.rng.random()


REPLAY = {"warmup_steps": 24, "batch_size": 16, "buffer_size": 200, "anneal": True}


@pytest.mark.parametrize(
    ("name", "env_id", "settings"),
    [
        ("ppo", "CartPole-v1", {"rollout_steps": 25, "epochs": 1}),
        ("sac", "Pendulum-v1", REPLAY | {"updates_per_step": 0.1, "clip_reward": True}),
        ("td3", "Pendulum-v1", REPLAY | {"updates_per_step": 0.75, "rollout_steps": 2}),
        pytest.param(
            "crossq",
            "Pendulum-v1",
            REPLAY | {"updates_per_step": 0.25, "renorm_warmup": 40},
            marks=pytest.mark.slow,
        ),
        pytest.param(
            "sac",
            "Pendulum-v1",
            REPLAY
            | {"updates_per_step": 0.1, "learning_rate_schedule": "cosine", "critic_warmup": 130},
            marks=pytest.mark.slow,
        ),
        pytest.param(
            "dqn",
            "CartPole-v1",
            REPLAY
            | {"learning_rate_schedule": lambda done: done * 0.01**done * 9, "anneal": False},
            marks=pytest.mark.slow,
        ),
        ("dqn", "CartPole-v1", REPLAY | {"prioritized": True, "n_step": 3, "target_every": 7}),
        ("dqn", "CartPole-v1", REPLAY | {"stop_at_return": 5, "steps": 4000, "n_step": 3}),
    ],
)
def test_the_compiled_loop_and_pythons_end_with_the_same_bits(
    name, env_id, settings, tmp_path, monkeypatch
):
    settings = {"steps": 900, "num_envs": 4, "hidden": [8], "log_every": 100} | settings
    calls = Counter()

    def count_calls(kind, method):
        original = getattr(kind, method)
        monkeypatch.setattr(kind, method, lambda *args: [calls.update([kind]), original(*args)])

    count_calls(CompiledSteps, "collect")
    count_calls(_Parts, "run")

    def outcome(folder):
        path = keelrl.train(name, env_id, out=tmp_path / folder, **settings).path
        state = _storage.load(checkpoints(path)[-1])
        del state["train_seconds"]
        return state, metrics(path)

    compiled = outcome("compiled")
    assert calls[CompiledSteps if name == "ppo" else _Parts] >= 8
    monkeypatch.setattr(Collector, "_compiled_steps", lambda _: None)
    np.testing.assert_equal(compiled, outcome("python"))


def test_the_compiled_loop_pauses_though_nothing_is_due(tmp_path, monkeypatch):
    """Which is when Ctrl-C is answered."""
    sizes, run = [], _Parts.run
    monkeypatch.setattr("keelrl.training._compiled_loop._SECONDS_A_CALL", 0)
    monkeypatch.setattr(
        _Parts, "run", lambda self, order: [sizes.append(len(order)), run(self, order)]
    )
    settings = REPLAY | {"num_envs": 4, "hidden": [8], "updates_per_step": 0.25, "rollout_steps": 1}
    keelrl.train("dqn", "CartPole-v1", steps=100, log_every=10**9, out=tmp_path, **settings)
    assert sizes == [2] * 18  # a rollout and an update each, after the warm-up and one in Python


@pytest.mark.parametrize("name", ["dqn", "sac"])
def test_divergence_in_the_compiled_loop_is_reported_as_such(name, tmp_path):
    env_id = {"dqn": "CartPole-v1", "sac": "Pendulum-v1"}[name]
    settings = REPLAY | {"num_envs": 4, "hidden": [8], "updates_per_step": 0.25}
    with pytest.raises(DivergedError, match="Lower learning_rate"):
        keelrl.train(name, env_id, learning_rate=1e30, out=tmp_path, **settings)


def linear_dqn(**settings):
    """Its values are 2 and 1, and no update moves them."""
    dqn = DQN(OBS, Discrete(2), DQNConfig(**LINEAR | settings))
    set_layer(dqn.policy.action_values, [0, 0], [2, 1])
    return dqn


def errors(dqn):
    return dqn.update(batch_of([0, 1], discount=[0, 0]))["td_error"].tolist()


@pytest.mark.parametrize("mode", ["auto", "always", "never"])
def test_a_hook_on_a_layer_counts_from_the_next_update(mode):
    dqn = linear_dqn(capture=mode)
    assert errors(dqn) == pytest.approx([1, 0], abs=1e-6)
    hook = dqn.policy.action_values[0].register_forward_hook(lambda _, __, values: 10 * values)
    assert errors(dqn) == pytest.approx([19, 9])
    assert (fallbacks(dqn) == {None}) == (mode == "always")
    hook.remove()
    assert errors(dqn) == pytest.approx([1, 0], abs=1e-6)
    assert (fallbacks(dqn) == {None}) == (mode != "never")


@pytest.mark.parametrize("stage", ["_recording.Reach", "_recorder.note_backward", "_program.lower"])
def test_a_fault_in_the_engine_costs_one_warning_and_no_update(stage, monkeypatch):
    monkeypatch.setattr(f"keelrl._capture.{stage}", lambda *_: 1 / 0)
    dqn = linear_dqn(learning_rate=0.25)
    with pytest.warns(RuntimeWarning, match="runs eagerly.*ZeroDivisionError") as caught:
        values = [errors(dqn)[0] for _ in range(2)]
    assert values == pytest.approx([1, 0.75], abs=1e-4)
    assert len(caught) == 1


def test_dropout_among_the_layers_is_on_for_updates_alone():
    dqn = linear_dqn()
    dqn.policy.action_values.append(nn.Dropout(0.5).eval())
    assert {round(errors(dqn)[0]) for _ in range(12)} == {0 - 1, 2 * 2 - 1}
    assert dqn.policy.q_values(torch.zeros(50, 1))[:, 0].tolist() == pytest.approx([2] * 50)
    assert fallbacks(dqn) == {None}


@pytest.mark.parametrize("mode", ["auto", "always"])
@pytest.mark.parametrize("norm", [nn.utils.spectral_norm, nn.utils.parametrizations.spectral_norm])
def test_a_layer_with_a_spectral_norm_learns(norm, mode):
    dqn = linear_dqn(learning_rate=0.1, capture=mode)
    set_layer(dqn.policy.action_values, [3, 4], [0, 0])
    norm(dqn.policy.action_values[0])  # so that the weights count as 0.6 and 0.8
    batch = batch_of([0, 1], obs=[[1], [1]], discount=[0, 0])
    first, *_, last = (dqn.update(batch) for _ in range(4))
    assert first["td_error"].tolist() == pytest.approx([-0.4, -0.2])
    assert last["value_loss"] < first["value_loss"] / 2


def test_second_derivatives_work_inside_an_update():
    class Curved(PPO):
        def loss(self, batch):
            obs = batch.obs.clone().requires_grad_()
            (slope,) = torch.autograd.grad(self.policy.value(obs).sum(), obs, create_graph=True)
            return {"loss": slope.square().mean(), "penalty": slope.square().mean()}

    env, rollout, _ = experience("CartPole-v1")
    penalties = {}
    for mode in ("auto", "always"):
        config = PPOConfig(hidden=[8], epochs=5, learning_rate=0.02, capture=mode)
        ppo = Curved(env.obs_spec, env.action_spec, replace(config, normalize_obs=False))
        penalties[mode] = [ppo.update(rollout)["penalty"] for _ in range(3)]
        assert (fallbacks(ppo) == {None}) == (mode == "always")  # auto leaves a subclass alone
    assert penalties["always"] == pytest.approx(penalties["auto"], rel=1e-3)
    assert penalties["auto"][-1] < penalties["auto"][0] / 2


def test_a_new_config_and_a_copy_take_effect():
    dqn, batch = linear_dqn(huber_delta=10), batch_of([0, 1], discount=[0, 0], weight=[2, 2])
    assert dqn.update(batch)["value_loss"].item() == pytest.approx(0.5)
    other = copy.deepcopy(dqn)
    set_layer(other.policy.action_values, [0, 0], [4, 1])
    dqn.config = replace(dqn.config, huber_delta=0.5)
    assert dqn.update(batch)["value_loss"].item() == pytest.approx(0.5 * (1 - 0.25))
    assert other.update(batch)["value_loss"].item() == pytest.approx(4.5)


def test_a_collector_follows_epsilon_and_an_explore_of_ones_own():
    env = keelrl.make_env("CartPole-v1", num_envs=4)
    policy = DQN(env.obs_spec, env.action_spec, DQNConfig(hidden=(), final_epsilon=0)).policy
    set_layer(policy.action_values, [0] * 8, [1, 0])
    collector = Collector(env, policy, rollout_steps=50)
    assert [collector.collect().action.mean() for _ in range(2)] == [0, 0]
    policy.epsilon = 1
    assert collector.collect().action.mean() == pytest.approx(0.5, abs=0.12)
    policy.explore = lambda obs, rng: (np.ones(4, np.int64),) * 2
    assert collector.collect().action.mean() == 1


def compiled_collector():
    env = keelrl.make_env("CartPole-v1", num_envs=4)
    policy = keelrl.nn.ActorCritic(env.obs_spec, env.action_spec, hidden=[8], seed=0)
    collector = Collector(env, policy, rollout_steps=25)
    collector.collect()
    collector.collect()
    assert collector._compiled.block
    return collector


def test_a_rollouts_field_may_be_rebound():
    collector = compiled_collector()
    for _ in range(2):
        rollout = collector.collect()
        rollout.reward = rollout.reward / 4
        assert rollout.reward.mean() == 0.25


def test_a_copy_of_a_collector_goes_on_alone():
    collector = compiled_collector()
    other = copy.deepcopy(collector)
    ahead = [collector.collect().obs.copy() for _ in range(2)]
    np.testing.assert_equal([other.collect().obs.copy() for _ in range(2)], ahead)


def test_a_step_that_is_put_on_the_environment_is_called():
    collector = compiled_collector()
    step = collector.env.step
    collector.env.step = lambda actions: replace(step(actions), reward=np.full(4, 7))
    assert collector.collect().reward.mean() == 7


def test_an_interrupt_between_slices_of_many_steps_leaves_the_count_right(monkeypatch):
    env, rollout, _ = experience("Pendulum-v1")
    ppo = PPO(env.obs_spec, env.action_spec, PPOConfig(hidden=[8], epochs=50))
    readings = iter(range(6))  # three slices, each of which seems to take a second

    def clock():
        if (now := next(readings, None)) is None:
            raise KeyboardInterrupt
        return now

    monkeypatch.setattr("keelrl._capture._blocks.perf_counter", clock)
    with pytest.raises(KeyboardInterrupt):
        ppo.update(rollout)
    assert ppo.updates == ppo.optimizer.steps == 3


def test_draws_from_the_random_module_elsewhere_do_not_stop_capturing(monkeypatch):
    from keelrl._capture._recorder import Recorder  # which an old torch cannot import

    take = Recorder.take_inputs  # stands in for another thread, in the middle of the recording
    monkeypatch.setattr(Recorder, "take_inputs", lambda *args: [random.random(), take(*args)])
    dqn = linear_dqn()
    errors(dqn)
    assert fallbacks(dqn) == {None}


def test_a_policy_that_was_made_in_inference_mode_takes_an_epsilon():
    with torch.inference_mode():
        policy = DQN(OBS, Discrete(2), DQNConfig(hidden=())).policy
    policy.epsilon = 0.25
    assert policy.epsilon == 0.25


class Doubling(nn.Module):
    def forward(self, obs):
        return 2 * obs


@pytest.mark.parametrize(
    ("network", "mode", "reason"),
    [
        (nn.Tanh(), "auto", None),
        (Doubling(), "auto", "Doubling is a module of your own"),
        (Doubling(), "always", None),
    ],
)
def test_auto_captures_only_code_that_is_known(network, mode, reason, tmp_path):
    settings = {"steps": 64, "num_envs": 4, "hidden": [8], "network": network, "capture": mode}
    run = keelrl.train("a2c", "CartPole-v1", out=tmp_path, **settings)
    assert run.captured == (reason is None)
    assert run.fallback is None if reason is None else reason in run.fallback


@pytest.mark.parametrize(("flags", "captured"), [([], True), (["--capture", "never"], False)])
def test_the_command_says_whether_it_captured(flags, captured, tmp_path, capfd):
    small = "--steps=64", "--num-envs=4", "--hidden=8"
    assert not main(["train", "a2c", "CartPole-v1", *small, f"--out={tmp_path}", "--json", *flags])
    assert json.loads(capfd.readouterr().out)["captured"] is captured
