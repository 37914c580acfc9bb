"""Hindsight in a run: where its functions come from, and what an algorithm then sees."""

import runpy
from functools import partial

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv
from gymnasium.wrappers import NormalizeReward, TimeLimit, TransformReward
from processes import ROOT
from toys import Line

import keelrl
from keelrl import tree
from keelrl.algorithms import DQN, DQNConfig, OffPolicyAlgorithm
from keelrl.cli import main
from keelrl.envs import EnvSource
from keelrl.replay import ReplayBuffer
from keelrl.specs import as_spec
from keelrl.training._goals import hindsight_for

EXAMPLE = ROOT / "examples" / "bit_flipping.py"
SHORT = {"steps": 12, "warmup_steps": 6, "hidden": (8,), "buffer_size": 100, "capture": "never"}


class Watcher(OffPolicyAlgorithm):
    """A user's algorithm, with a buffer of its own making."""

    def make_buffer(self, num_envs):
        return ReplayBuffer(100, self.obs_spec, self.action_spec, num_envs=num_envs, gamma=0.5)

    def build(self):
        pass

    def learn(self, batch):
        keys = batch.obs["observation"][:, 0].tolist(), batch.obs["desired_goal"][:, 0].tolist()
        targets = (batch.reward + batch.discount * -4).tolist()
        SEEN.update(zip(zip(*keys, strict=True), targets, strict=True))
        return {}


SEEN = {}


def targets_in(env, out, **settings):
    SEEN.clear()
    settings = SHORT | {"hindsight": "final", "hindsight_share": 1, "rollout_steps": 3} | settings
    keelrl.train(Watcher, env, out=out, **settings)
    return SEEN


def scaled():
    return TransformReward(TimeLimit(Line(), 9), lambda reward: 10 * reward + 2)


@pytest.mark.parametrize(
    ("make", "settings"),
    [
        pytest.param(lambda: Line, {"num_envs": 2}, id="factory"),
        pytest.param(lambda: TimeLimit(Line(), 9), {}, id="live"),
        pytest.param(lambda: SyncVectorEnv([Line] * 2), {}, id="vector"),
        pytest.param(
            lambda: AsyncVectorEnv([Line] * 2, context="spawn"),
            {},
            id="async",
            marks=pytest.mark.slow,
        ),
        pytest.param(
            lambda: Line, {"num_envs": 2, "workers": 2}, id="workers", marks=pytest.mark.slow
        ),
    ],
)
def test_an_algorithm_sees_the_new_goals(make, settings, tmp_path):
    env = make()
    assert targets_in(env, tmp_path, **settings) == {(0, 3): -3, (1, 3): -3, (2, 3): 0}
    if env is not Line:
        env.close()


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_reward_wrappers_and_clipping_apply_to_new_goals(tmp_path):
    assert targets_in(scaled, tmp_path / "a") == {(0, 3): -10, (1, 3): -10, (2, 3): 2}
    assert targets_in(scaled, tmp_path / "b", clip_reward=True) == {
        (0, 3): -3,
        (1, 3): -3,
        (2, 3): 1,
    }


def test_a_datasets_episodes_are_relabelled_too(tmp_path):
    places = np.float32([[5], [6], [7]])
    obs = {"observation": places, "achieved_goal": places, "desired_goal": 0 * places + 9}
    np.savez(
        tmp_path / "data.npz",
        **{f"observations/{key}": value for key, value in obs.items()},
        actions=np.zeros(3, np.int64),
        rewards=-np.ones(3),
        terminals=np.zeros(3, np.bool_),
        timeouts=np.array([False, False, True]),
    )
    targets = targets_in(Line, tmp_path / "run", dataset=tmp_path / "data.npz", num_envs=1)
    assert targets == {(0, 3): -3, (1, 3): -3, (2, 3): 0, (5, 7): -3, (6, 7): 0}


def test_a_pettingzoo_games_own_functions_are_found():
    pettingzoo = pytest.importorskip("pettingzoo")

    class Game(pettingzoo.ParallelEnv):
        possible_agents = agents = ("a",)
        compute_reward, compute_terminated = Line.compute_reward, Line.compute_terminated

        def observation_space(self, agent):
            return Line.observation_space

        def action_space(self, agent):
            return Line.action_space

        def reset(self, seed=None, options=None):
            return {"a": Line().reset()[0]}, {"a": {}}

    source = EnvSource.of(lambda: pettingzoo.utils.BaseParallelWrapper(Game()))
    spec, goals = as_spec(Line.observation_space), (np.array([[1], [2]]), np.array([[1], [3]]))
    with hindsight_for("final", 1, source, spec, local_env=None, clip_reward=False) as hindsight:
        assert hindsight.compute_reward(*goals, {}).tolist() == [0, -1]
        assert hindsight.compute_terminated(*goals, {}).tolist() == [True, False]


class Offering(Line):
    def action_masks(self):
        return np.array([True, False])


def test_it_combines_with_memory_and_masks(tmp_path):
    class Seeing(DQN):
        def learn(self, batch):
            window = batch.next_obs.window["obs"]["observation"]
            goals.update(
                window["desired_goal"][:, :, 0].gather(1, batch.next_obs.positions).tolist()[0]
            )
            return super().learn(batch)

    goals = set()
    settings = SHORT | {"hindsight": "final", "hindsight_share": 1, "rollout_steps": 3}
    settings |= {"recurrent": "gru", "masked": True, "burn_in": 2, "sequence_length": 2}
    keelrl.train(Seeing, Offering, out=tmp_path, **settings)
    assert goals == {3}


class Unrewarded(Line):
    compute_reward = None


class Informed(Line):
    def compute_reward(self, achieved_goal, desired_goal, info):
        return info["contact"]


@pytest.mark.parametrize(
    ("env", "message"),
    [
        ("CartPole-v1", "has no observation or achieved_goal or desired_goal"),
        (Unrewarded, "needs the environment's compute_reward"),
        (Informed, "looks up 'contact', but replay keeps no info"),
        (lambda: NormalizeReward(Line()), "NormalizeReward changes the rewards"),
    ],
)
def test_what_cannot_work_is_refused_before_anything_is_written(env, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        keelrl.train("dqn", env, hindsight="future", out=tmp_path / "run", **SHORT)
    assert not (tmp_path / "run").exists()


def test_a_loop_of_ones_own_is_told_to_give_the_functions():
    env = keelrl.make_env(Line)
    algorithm = DQN(env.obs_spec, env.action_spec, DQNConfig(hindsight="future", buffer_size=9))
    buffer = algorithm.make_buffer(1)
    buffer.add(env.reset(), [0], env.step([0]))
    with pytest.raises(ValueError, match=r"set buffer\.hindsight"):
        buffer.sample(1)


def test_a_resumed_run_ends_with_the_same_bits(tmp_path):
    settings = SHORT | {"hindsight": "future", "steps": 36, "n_step": 2, "prioritized": True}
    settings |= {"num_envs": 1, "rollout_steps": 3, "log_every": 3}
    whole = keelrl.train("dqn", Line, out=tmp_path / "whole", **settings)
    with keelrl.Trainer("dqn", Line, out=tmp_path / "parts", **settings) as trainer:
        next(progress for progress in trainer if progress.steps == 18)
    resumed = keelrl.resume(tmp_path / "parts", env=Line)
    weights = dict(whole.policy.state_dict()), dict(resumed.policy.state_dict())
    assert all(tree.leaves(tree.map_leaves(torch.equal, *weights)))


class Sliding(Line):
    action_space = gymnasium.spaces.Box(-1, 1, (1,))


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ["sac", "td3", "tqc", "crossq"])
def test_every_off_policy_algorithm_takes_it(algorithm, tmp_path):
    settings = SHORT | {"capture": "auto", "frame_stack": 2, "critic_hidden": (8,)}
    with keelrl.Trainer(
        algorithm, Sliding, hindsight="future", out=tmp_path, **settings
    ) as trainer:
        assert list(trainer)[-1].updates > 0


@pytest.mark.slow
def test_the_flag(tmp_path):
    flags = ["--hindsight", "final", "--steps", "1100", "--out", str(tmp_path)]
    assert not main(["train", "dqn", f"{EXAMPLE}:BitFlipping", *flags])
    assert 'hindsight = "final"' in (tmp_path / "config.toml").read_text()


@pytest.mark.slow
def test_it_learns_to_flip_bits(tmp_path):
    example = runpy.run_path(str(EXAMPLE))
    env = partial(example["BitFlipping"], bits=12)
    settings = example["SETTINGS"] | {"steps": 50_000}
    run = keelrl.train("dqn", env, hindsight="future", out=tmp_path, **settings)
    assert keelrl.evaluate(run.policy, env, episodes=100).mean_return > -7  # -5 is perfect


def test_the_normalizer_of_a_fixed_goal_also_takes_in_the_achieved_ones(tmp_path):
    """The goal is always 9, and the places are 0, 1 and 2."""
    run = keelrl.train("dqn", Line, hindsight="future", num_envs=1, out=tmp_path, **SHORT)
    assert run.policy.obs_normalizers["1"].mean.item() == pytest.approx((9 + 1) / 2)
