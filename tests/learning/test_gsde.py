"""State-dependent exploration: its distribution on paper, and the noise that a collector holds."""

import math
from functools import partial

import numpy as np
import pytest
import torch
from device_stand_in import device_stand_in
from export.exported import SUFFIXES, assert_acts_alike, load, require
from games import Lifetimes
from gymnasium import spaces
from on_device.runs import slow, small
from simulators import IsaacPair
from tensor_toys import Aim
from toys import Guess
from training.runs import checkpoints, weights

import keelrl
from keelrl import _storage, make_env
from keelrl._arrays import to_numpy
from keelrl.algorithms import ALGORITHMS, PPO, OnPolicyAlgorithm
from keelrl.cli import main
from keelrl.collector import Collector
from keelrl.nn import ActorCritic, SquashedActor, Traits, asking_for
from keelrl.training._compiled_loop import _Parts

PLANE = spaces.Box(-5, 5, (2,))
OBS = torch.tensor([[2.0, 2.0], [0.0, 0.0]])
# The features are (2, 2, 1) / 3 and (0, 0, 1).
STD = torch.tensor([[1.0, 2.0, 4.0], [3.0, 3.0, 3.0]]) / 4
MEAN = torch.tensor([0.5, -0.25])
VARIANCE = torch.tensor([[(4 + 16 + 16) / 9, 9], [16, 9]]) / 16
captures = pytest.mark.skipif(torch.__version__ < "2.4", reason="this torch is never captured")


def policy_of(kind=ActorCritic, steps=0, specs=(PLANE, PLANE), **options):
    with asking_for(Traits(gsde=True, gsde_steps=steps)):
        return kind(*specs, seed=0, **{"hidden": []} | options)


def on_paper(kind):
    policy = policy_of(kind)
    with torch.no_grad():
        policy.actor[0].weight.zero_()
        policy.actor[0].bias.copy_(MEAN)
        policy.head.log_std.copy_(STD.log())
    return policy


def test_log_probability_and_entropy_are_those_of_the_noises_variance():
    distribution = on_paper(ActorCritic).distribution(OBS)
    # The deviations are (1/2, 3/4) and (1, 3/4), so these lie (1, 2) and (0, 0) of them away.
    action = MEAN + torch.tensor([[0.5, 1.5], [0, 0]])
    logs = torch.tensor([math.log(3 / 8), math.log(3 / 4)]) + math.log(math.tau)
    torch.testing.assert_close(distribution.log_prob(action), -logs - torch.tensor([2.5, 0]))
    torch.testing.assert_close(distribution.entropy(), logs + 1)
    torch.testing.assert_close(distribution.mode(), MEAN.expand(2, 2))


def test_held_matrices_give_the_noise_and_a_squashed_action_its_log_probability():
    policy, matrices = on_paper(SquashedActor), torch.tensor([[3.0, 0, -3], [1, 1, 0]])
    with policy._with_gsde(matrices.expand(2, 2, 3)):
        action, log_prob = policy.rsample(OBS, None)
    drawn = MEAN + torch.tensor([[0.5 - 1, 1], [-3, 0]])
    torch.testing.assert_close(action, drawn.tanh())
    normal = torch.distributions.Normal(MEAN, VARIANCE.sqrt())
    torch.testing.assert_close(log_prob, (normal.log_prob(drawn) + 2 * drawn.cosh().log()).sum(1))


def test_held_and_independent_samples_both_have_that_variance():
    policy, rng, obs = on_paper(ActorCritic), np.random.default_rng(0), OBS.repeat(20_000, 1)
    with policy._with_gsde(torch.randn(len(obs), 2, 3)):
        held = policy.distribution(obs).sample(rng)
    for drawn in (held, policy.distribution(obs).sample(rng)):
        torch.testing.assert_close(drawn.view(-1, 2, 2).var(0), VARIANCE, rtol=0.05, atol=0)


@pytest.mark.parametrize("log_std", [-20.0, -1.0, 20.0])
def test_log_std_is_at_first_that_of_every_state(log_std):
    distribution = policy_of(hidden=[32, 7], log_std=log_std).distribution(OBS)
    torch.testing.assert_close(distribution.log_std, torch.full((2, 2), log_std))


@pytest.mark.parametrize(("kind", "learns"), [(ActorCritic, False), (SquashedActor, True)])
def test_only_a_squashed_actors_variance_trains_its_features(kind, learns):
    policy = policy_of(kind, hidden=[4], activation="tanh")
    torch.nn.init.normal_(policy.head.log_std)
    policy.head.distribution(policy.actor(OBS)).entropy().sum().backward()
    assert policy.head.log_std.grad.all()
    assert (policy.actor[0].weight.grad is not None) == learns


def still():
    """Always shows the same, so only new noise can change an action."""
    return Guess(PLANE, lambda _: np.float32([1, 2]), PLANE, lambda *_: 0.0)


class Still(Aim):
    def show(self):
        return torch.ones_like(self.coin)[:, None]


def draws(env, kind, steps, rows, total, capture="never"):
    """The steps at which the actions change, which must be the same for all environments."""
    policy = policy_of(kind, steps, (env.obs_spec, env.action_spec), hidden=[4])
    collector = Collector(env, policy.to(env.device or "cpu"), rollout_steps=rows, capture=capture)
    rollouts = (to_numpy(collector.collect().raw_action).copy() for _ in range(total // rows))
    actions = np.concatenate(list(rollouts))[..., 0]
    assert all(len(set(row)) == env.num_envs for row in actions.tolist())
    changes = actions[1:] != actions[:-1]
    assert (changes == changes[:, :1]).all()
    return (1 + np.flatnonzero(changes[:, 0])).tolist()


@pytest.mark.parametrize("kind", [ActorCritic, SquashedActor])
@pytest.mark.parametrize(
    ("steps", "rows", "total", "expected"),
    [(3, 4, 12, [3, 6, 9]), (0, 4, 12, [4, 8]), (1, 2, 4, [1, 2, 3]), (0, 1, 66, [32, 64])],
)
def test_each_environment_holds_its_own_noise_between_draws(kind, steps, rows, total, expected):
    assert draws(make_env(still, num_envs=3), kind, steps, rows, total) == expected


@pytest.mark.slow
def test_so_it_does_when_captured_and_in_workers():
    with make_env(still, num_envs=3, workers=1) as env:
        assert draws(env, ActorCritic, 3, 4, 12, "auto") == [3, 6, 9]


def test_so_it_does_on_a_device_and_never_waits_in_a_step():
    def waits(rows):
        with device_stand_in() as device:
            assert draws(Still(3, "mps"), SquashedActor, 2, rows, rows) == [*range(2, rows, 2)]
        return len(device.waits)

    assert waits(4) == waits(8)


class Steering(Lifetimes):
    def action_space(self, agent):
        return PLANE

    def step(self, actions):
        obs, *rest = super().step(actions)
        return {agent: 0 * each for agent, each in obs.items()}, *rest


class Recording(OnPolicyAlgorithm):
    def learn(self, rollout):
        self.actions = rollout.raw_action[..., 0].clone()
        return {}


def test_each_agent_holds_its_own_noise_in_a_users_algorithm(tmp_path):
    game = partial(Steering, {"a": (0, 9), "b": (0, 9)})
    settings = {"num_envs": 2, "rollout_steps": 4, "gsde": True, "gsde_steps": 2, "hidden": []}
    with keelrl.Trainer(Recording, game, steps=8, out=tmp_path, **settings) as trainer:
        list(trainer)
        (algorithm,) = trainer.algorithm
    assert torch.equal(algorithm.actions[::2], algorithm.actions[1::2])
    assert len(algorithm.actions.unique()) == 2 * 4


RESUMED = [
    ("ppo", "Pendulum-v1", {}),
    ("sac", "Pendulum-v1", {"rollout_steps": 1}),
    slow("ppo", "Pendulum-v1", {"capture": "auto"}),
    slow("sac", "Pendulum-v1", {"backend": "torch"}),
    slow("a2c", "Pendulum-v1", {"recurrent": "gru", "recurrent_size": 2, "backend": "gymnasium"}),
    slow("pg", "Pendulum-v1", {"precision": "bfloat16"}),
    slow("tqc", "Pendulum-v1", {}),
    slow("crossq", "Pendulum-v1", {}),
    slow("mappo", Steering, {}),
]


@pytest.mark.parametrize(("name", "env", "extras"), RESUMED)
def test_a_run_resumes_bit_for_bit_in_the_middle_of_a_draw(name, env, extras, tmp_path):
    settings = small(name, anneal=False, gsde=True, gsde_steps=7, capture="never") | extras
    train = partial(keelrl.train, name, env, exact_resume=True, **settings)
    whole = train(out=tmp_path / "whole", steps=40)
    parts = keelrl.resume(train(out=tmp_path / "parts", steps=16), env=env, steps=40)
    assert weights(parts) == weights(whole)
    (log_std,) = (x for key, x in whole.policy.state_dict().items() if key.endswith("log_std"))
    assert len(log_std.unique()) > 1


@pytest.mark.slow
def test_agents_on_a_device_have_it_too(tmp_path):
    settings = small("ppo", gsde=True, capture="never")
    with device_stand_in():
        run = keelrl.train(
            "ppo", partial(IsaacPair, device="mps"), steps=8, out=tmp_path, **settings
        )
    assert keelrl.load_policy(run)["a"].head.log_std.shape == (1, 9)


@captures
@pytest.mark.slow
@pytest.mark.parametrize("name", ["ppo", "sac"])
def test_the_compiled_loops_end_with_the_bits_of_pythons(name, tmp_path, monkeypatch):
    monkeypatch.setenv("KEELRL_KERNELS", "numba")
    settings = small(name, gsde=True, gsde_steps=7) | {"steps": 200, "log_every": 50}
    runs, run_parts = [], _Parts.run
    monkeypatch.setattr(_Parts, "run", lambda *args: runs.append(run_parts(*args)))

    def outcome(folder):
        with keelrl.Trainer(name, "Pendulum-v1", out=tmp_path / folder, **settings) as trainer:
            collector = trainer._runner.learner._collector
            list(trainer._runner.turns(every_rollout=False, show_progress=False))
            assert trainer._runner.result().captured
        state = _storage.load(checkpoints(tmp_path / folder)[-1])
        return (state["algorithm"], state["collector"], state["buffer"]), collector

    compiled, collector = outcome("compiled")
    assert collector._compiled.block
    assert len(runs) >= 8 or name == "ppo"
    monkeypatch.setattr(Collector, "_compiled_steps", lambda _: None)
    np.testing.assert_equal(compiled, outcome("python")[0])


@captures
@pytest.mark.slow
@pytest.mark.parametrize("name", ["ppo", "sac"])
def test_acting_and_updating_are_the_same_captured_as_not(name, tmp_path):
    settings = small(name, gsde=True, gsde_steps=3, hidden=[8, 8]) | {"steps": 24}
    captured, eager = (
        keelrl.train(name, "Pendulum-v1", out=tmp_path / mode, capture=mode, **settings).policy
        for mode in ("auto", "never")
    )
    torch.testing.assert_close(captured.state_dict(), eager.state_dict(), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("kind", [ActorCritic, SquashedActor])
def test_a_saved_policy_keeps_its_noise_and_other_files_do_not_mention_it(kind, tmp_path):
    policy, file = on_paper(kind), tmp_path / "policy.safetensors"
    policy.save(file)
    samples = (
        each.act(OBS, deterministic=False, rng=np.random.default_rng(0))
        for each in (policy, keelrl.load_policy(file))
    )
    np.testing.assert_equal(*samples)
    kind(PLANE, PLANE, hidden=[]).save(file)
    assert b"gsde" not in file.read_bytes()


@pytest.mark.parametrize("suffix", [slow(suffix) for suffix in SUFFIXES])
def test_an_export_acts_as_the_policy_does(suffix, tmp_path):
    require(suffix)
    policy = policy_of(hidden=[4])
    source, file = tmp_path / "policy.safetensors", tmp_path / f"policy{suffix}"
    policy.save(source)
    assert main(["export", str(source), str(file)]) == 0
    assert_acts_alike(load(file), policy)


@pytest.mark.parametrize(
    ("name", "actions", "settings", "message"),
    [
        ("ppo", spaces.Discrete(2), {}, "continuous actions in one Box"),
        ("ppo", spaces.Tuple([PLANE, PLANE]), {}, "continuous actions in one Box"),
        ("dqn", spaces.Discrete(2), {}, "which a QPolicy does not have"),
        ("td3", PLANE, {}, "this one is deterministic"),
        ("sac", PLANE, {"gsde": False, "gsde_steps": 4}, "gsde_steps does nothing without gsde"),
    ],
)
def test_what_cannot_have_it_is_refused(name, actions, settings, message):
    kind = ALGORITHMS[name]
    with pytest.raises(ValueError, match=message):
        kind(PLANE, actions, kind.Config(**{"gsde": True, "hidden": []} | settings))


class OwnSampling(ActorCritic):
    def sample_actions(self, obs, rng):
        return self(obs), self(obs)


class OwnExploring(ActorCritic):
    def explore(self, obs, rng):
        return obs, obs


class OwnActor(ActorCritic):
    def __init__(self, *specs, **options):
        super().__init__(*specs, **options)
        self.actor = torch.nn.Linear(2, 2)


@pytest.mark.parametrize(
    ("kind", "message"),
    [(OwnSampling, "way of its own"), (OwnExploring, "way of its own"), (OwnActor, "replaced")],
)
def test_a_subclass_that_would_ignore_the_noise_is_refused(kind, message, tmp_path):
    class Own(PPO):
        def default_policy(self):
            return self.make_policy(kind)

    with pytest.raises(ValueError, match=f"gsde .* {message}"):
        keelrl.train(Own, still, gsde=True, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_ppo_learns_to_swing_the_pendulum_up(tmp_path):
    run = keelrl.train("ppo", "Pendulum-v1", gsde=True, gsde_steps=4, out=tmp_path)
    assert keelrl.evaluate(run, episodes=20).mean_return > -220


@pytest.mark.slow
def test_sac_gets_the_car_up_the_mountain(tmp_path):
    """With new noise at each step, it does not even reach the flag in so few steps."""
    settings = {"hidden": [64, 64], "num_envs": 1, "batch_size": 128, "updates_per_step": 0.25}
    settings |= {"learning_rate": 1e-3, "gamma": 0.9999, "tau": 0.02, "warmup_steps": 200}
    settings |= {"temperature": 0.1, "learn_temperature": False, "steps": 20_000}
    run = keelrl.train("sac", "MountainCarContinuous-v0", gsde=True, out=tmp_path, **settings)
    assert run.mean_return > 50
