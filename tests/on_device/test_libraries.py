"""Training in the simulators' own classes, or for Isaac Lab in a stand-in."""

import json
from functools import partial

import gymnasium
import numpy as np
import pytest
import torch
from device_stand_in import device_stand_in
from simulators import IsaacCounter, IsaacLab, IsaacPair, IsaacReach, RslRlCounter, TensorCounters

import keelrl
from keelrl.algorithms import PPO
from keelrl.training._config_file import read_toml

QUICK = {"rollout_steps": 3, "hidden": [4], "epochs": 1, "capture": "never"}


@pytest.fixture(autouse=True)
def no_live_simulator():
    IsaacLab.live, IsaacLab.made = None, 0


def metrics_of(run):
    lines = (run.path / "metrics.jsonl").read_text(encoding="utf-8").splitlines()
    return list(map(json.loads, lines))


class Noting(PPO):
    """Its critic says V(s) = s + 10, and it keeps the targets."""

    def learn(self, rollout):
        def value(obs):
            return keelrl.tree.leaves(obs)[0][:, 0] + 10

        self.policy.value = value
        self.targets = self.estimate_advantages(rollout, 0.0).target
        return {}


def one_step_targets(env, folder, steps=3):
    plain = {"normalize_reward": False, "gamma": 0.5, "rollout_steps": steps, "steps": 1}
    with keelrl.Trainer(Noting, env, out=folder, capture="never", **plain) as trainer:
        list(trainer)
        del trainer.policy.value
    return trainer.algorithm.targets.view(steps, -1).tolist()


def test_a_time_limit_is_valued_by_its_final_observation_or_else_by_the_one_before(tmp_path):
    assert one_step_targets(partial(IsaacCounter, 1), tmp_path / "with") == [[6.5], [7], [7.5]]
    without = partial(IsaacCounter, 1, has_final_obs=False)
    with pytest.warns(RuntimeWarning, match="the observation before is valued") as caught:
        assert one_step_targets(without, tmp_path / "without", steps=6)[2::3] == [[7], [7]]
    assert len(caught) == 1


def test_only_a_time_out_is_bootstrapped(tmp_path):
    both = partial(IsaacCounter, 1, length=1, ending="both")
    assert one_step_targets(both, tmp_path / "both", steps=1) == [[1]]
    env = RslRlCounter(length=(1, 1, 2), is_time_out=(1, 0, 0))
    assert one_step_targets(env, tmp_path / "rsl", steps=1) == [[6.5, 1, 6.5]]


def test_isaac_lab_is_made_once_and_its_log_reaches_the_metrics(tmp_path, monkeypatch):
    spec = gymnasium.envs.registration.EnvSpec("Reach-v0", partial(IsaacReach, 2048))
    monkeypatch.setitem(gymnasium.registry, spec.id, spec)
    settings = QUICK | {"num_envs": 2048, "steps": 1, "eval_every": 1, "eval_episodes": 4}
    run = keelrl.train("ppo", spec.id, out=tmp_path, **settings)
    assert (IsaacLab.made, IsaacLab.live) == (1, None)
    (line,) = metrics_of(run)
    assert line["Metrics/distance"] == pytest.approx(0.78, abs=0.05)  # in a square of side 2
    assert -30 < line["eval_return"] < 0
    assert read_toml(tmp_path / "config.toml")["critic_keys"] == ["critic"]


@pytest.mark.parametrize(
    "env",
    [
        IsaacReach,
        *(
            pytest.param(e, marks=pytest.mark.slow)
            for e in (IsaacPair, RslRlCounter, TensorCounters)
        ),
    ],
)
def test_longer_rollouts_in_an_adapter_bring_no_more_waits(env, tmp_path):
    def waits(steps):
        with device_stand_in() as device:
            settings = QUICK | {"rollout_steps": steps, "steps": 1}
            keelrl.train("ppo", partial(env, device="mps"), out=tmp_path / str(steps), **settings)
        return device.waits

    assert waits(8) == waits(4)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "steps"), [("ppo", 150_000), ("sac", 60_000)])
def test_the_presets_learn_in_an_isaac_lab_task(name, steps, tmp_path):
    """Standing still returns about -15, and the best policy about -1.3."""
    sizes = {"batch_size": 256, "hidden": [64, 64]} if name == "sac" else {}
    run = keelrl.train(
        name, IsaacReach, out=tmp_path, num_envs=256, steps=steps, threads=1, **sizes
    )
    assert keelrl.evaluate(run, IsaacReach, episodes=64).mean_return > -2.5


@pytest.mark.slow
def test_mappo_learns_vmas_navigation_and_the_run_finds_it_again(tmp_path):
    pytest.importorskip("vmas")
    run = keelrl.train("mappo", "vmas:navigation", out=tmp_path, steps=122_880, threads=1)
    assert keelrl.evaluate(run, episodes=16).mean_return > 3  # random play scores about 0
    assert keelrl.resume(run, steps=122_881).steps == 133_120


@pytest.mark.slow
def test_torchrl_environments_train_with_transforms_and_with_groups_of_agents(tmp_path):
    pytest.importorskip("vmas")
    envs = pytest.importorskip("torchrl.envs")
    cartpoles = envs.SerialEnv(4, partial(envs.GymEnv, "CartPole-v1"))
    env = envs.TransformedEnv(cartpoles, envs.Compose(envs.StepCounter(50), envs.RewardSum()))
    settings = {"steps": 6144, "learning_rate": 2e-3, "eval_every": 6144, "eval_episodes": 4}
    run = keelrl.train("ppo", env, out=tmp_path / "cartpole", **settings)
    assert metrics_of(run)[-1]["eval_return"] == 50

    env = envs.VmasEnv("simple_adversary", num_envs=4, max_steps=5)
    run = keelrl.train("mappo", env, out=tmp_path / "groups", steps=24, recurrent="gru", **QUICK)
    assert (len(run.policy.groups), run.episodes) == (2, 4)


def test_a_policy_acts_on_the_tensors_of_any_device(tmp_path):
    with device_stand_in():
        env = keelrl.make_env("Pendulum-v1", num_envs=3, backend="torch", device="mps")
        run = keelrl.train("ppo", env, out=tmp_path, steps=1, **QUICK)
        obs = env.reset()
        with torch.no_grad():
            on_device = run.policy(obs)
        assert on_device.device == obs.device
        np.testing.assert_array_equal(run.policy.act(obs), on_device.cpu())


@pytest.mark.parametrize(("env", "backend"), [("CartPole-v1", "torch"), (IsaacReach, "auto")])
def test_a_simulator_is_refused_before_ray_starts(env, backend, tmp_path, monkeypatch):
    monkeypatch.delattr("keelrl.training._collecting.connected")
    with pytest.raises(ValueError, match="Leave workers and Ray out"):
        keelrl.train("ppo", env, backend=backend, ray="local", out=tmp_path)


def test_a_recording_of_stacked_frames_holds_single_ones_with_the_critics_entries(tmp_path):
    pytest.importorskip("h5py")
    env = partial(IsaacReach, 2)
    run = keelrl.train("ppo", env, out=tmp_path / "run", steps=1, frame_stack=2, **QUICK)
    keelrl.training.record(run.policy, tmp_path / "reach-v0", env, episodes=1)
    obs = keelrl.datasets.load_dataset(tmp_path / "reach-v0").sample(1).obs
    assert {key: part.shape for key, part in obs.items()} == {"critic": (1, 3), "policy": (1, 2)}
