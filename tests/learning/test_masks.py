"""Action masks, from the distributions to whole runs."""

import math
import re
import warnings
from functools import partial

import numpy as np
import pytest
import torch
from games import Doors
from gymnasium import spaces
from learning.by_hand import LINEAR, set_layer
from tasks import Locks

import keelrl
from keelrl.algorithms import DQN, PPO, DQNConfig
from keelrl.collector import Collector
from keelrl.nn import ActorCritic, Categorical, MultiCategorical, QPolicy
from keelrl.replay import Batch
from keelrl.specs import Box, Composite, Discrete, MultiBinary, MultiDiscrete, mask_frames

MASKED = Composite(action_mask=MultiBinary(3))
SMALL = {"hidden": [8], "num_envs": 2, "steps": 96}
OFF = {"warmup_steps": 32, "batch_size": 8}


def masks(*rows):
    return {"action_mask": np.int8(rows)}


def test_an_illegal_action_has_no_probability_and_no_gradient():
    logits = torch.tensor([[0, math.log(3), 9]], requires_grad=True)
    distribution = Categorical(logits, torch.tensor([[1, 1, 0]]))
    probabilities = [distribution.log_prob(torch.tensor([a])).exp().item() for a in range(3)]
    assert probabilities == pytest.approx([0.25, 0.75, 0])
    (entropy := distribution.entropy()).backward()
    assert entropy.item() == pytest.approx(0.5623, abs=1e-4)
    assert logits.grad[0].tolist() == pytest.approx([0.2060, -0.2060, 0], abs=1e-4)


@pytest.mark.parametrize(("legal", "entropy"), [(1, 0), (700, 6.5511), (0, math.log(1400))])
def test_entropy_is_that_of_the_legal_actions(legal, entropy):
    distribution = Categorical(torch.zeros(1, 1400), torch.arange(1400)[None] < legal)
    assert distribution.entropy().item() == pytest.approx(entropy, abs=1e-4)


def test_each_part_has_its_own_share_of_the_mask():
    distribution = MultiCategorical(torch.zeros(1, 5), [2, 3], torch.tensor([[1, 0, 0, 1, 1]]))
    assert distribution.entropy().item() == pytest.approx(0.6931, abs=1e-4)
    assert distribution.mode().tolist() == [[0, 1]]


def test_a_very_unlikely_legal_action_beats_an_illegal_one():
    distribution = Categorical(torch.tensor([[-2e8, 0]] * 99), torch.tensor([[1, 0]] * 99))
    assert not distribution.sample(np.random.default_rng(0)).any()
    assert not distribution.mode().any()


def dqn_with(online, target):
    algorithm = DQN(MASKED, Discrete(3), DQNConfig(**LINEAR))
    set_layer(algorithm.policy.action_values, [[0] * 3] * 3, online)
    set_layer(algorithm.target.action_values, [[0] * 3] * 3, target)
    return algorithm


def test_the_target_is_of_the_best_legal_action_and_an_empty_mask_does_no_harm():
    """Q(obs, 0) is 9. The targets are 1 + 4 / 2 and, after a termination, 1."""
    algorithm = dqn_with([9, 2, 1], [8, 4, 6])
    numbers = {"reward": [1, 1], "discount": [0.5, 0], "weight": [1, 1]}
    batch = Batch(
        **{"obs": masks([1, 1, 1], [1, 0, 0]), "next_obs": masks([0, 1, 1], [0, 0, 0])},
        **{name: np.float32(values) for name, values in numbers.items()},
        **{"action": np.array([0, 0]), "terminated": None, "steps": None, "id": None},
    )
    results = algorithm.update(batch)
    assert results["td_error"].tolist() == [9 - 3, 9 - 1]
    assert results["grad_norm"].isfinite()


def test_exploring_and_the_warm_up_draw_among_the_legal_actions():
    policy, obs = dqn_with([9, 2, 1], [0] * 3).policy, masks(*[[0, 1, 1]] * 8000)
    policy.epsilon, rng = 0.5, np.random.default_rng(0)
    explored = np.bincount(policy.act(obs, deterministic=False, rng=rng)) / 8000
    at_random = np.bincount(keelrl.collector.Masks.of(policy).random_actions(obs, rng)) / 8000
    assert explored[0] == at_random[0] == 0
    assert explored[1] == pytest.approx(0.75, abs=0.02)
    assert at_random[1] == pytest.approx(0.5, abs=0.02)


def test_an_empty_mask_warns_once_and_names_its_environment():
    class Stuck(Locks):
        def observe(self):
            obs = super().observe()
            self.masks = [[True] * 4]
            return obs | {"action_mask": np.zeros(4, np.int8)}

    env = keelrl.make_env(iter([Locks(), Stuck()]).__next__, num_envs=2)
    policy = ActorCritic(env.obs_spec, env.action_spec, masked=True)
    collector = Collector(env, policy, rollout_steps=50, capture="never")
    with pytest.warns(RuntimeWarning, match="Environment 1 had to act") as caught:
        collector.collect(), collector.collect()
    assert len(caught) == 1
    assert set(collector.collect().action[:, 1]) == {-1, 0, 1, 2}


@pytest.mark.parametrize(
    ("mask", "action", "frames"),
    [
        (MultiBinary(5), MultiDiscrete([2, 3]), 0),
        ((MultiBinary(2), Box(0, 1, (3,))), MultiDiscrete([2, 3]), 0),
        ((MultiBinary(3), MultiBinary(2)), MultiDiscrete([2, 3]), None),
        (Box(0, 1, (4, 3)), Discrete(3), 4),
        (MultiBinary(2), Discrete(3), None),
        (MultiBinary(3), Box(0, 1, (3,)), None),
        (Discrete(3), Discrete(3), None),
    ],
)
def test_which_masks_fit(mask, action, frames):
    assert mask_frames(Composite(action_mask=mask), action) == frames


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("ppo", {"rollout_steps": 16}),
        ("a2c", {"frame_stack": 2}),
        ("pqn", {"rollout_steps": 16, "recurrent": "gru"}),
        ("dqn", OFF | {"dueling": True, "frame_stack": 3}),
        (
            "pg",
            {
                "rollout_steps": 16,
                "env": partial(Locks, spaces.MultiDiscrete([2, 5], start=[3, 0])),
            },
        ),
    ],
)
def test_no_illegal_action_reaches_the_environment(name, settings, tmp_path):
    """`Locks` raises on one."""
    env = (settings := dict(settings)).pop("env", Locks)
    run = keelrl.train(name, env, out=tmp_path, capture="never", **SMALL, **settings)
    for sample in (False, True):
        assert keelrl.evaluate(run, env, episodes=8, sample=sample).episodes == 8


class Stubborn(ActorCritic):
    def forward(self, obs):
        return torch.full((len(obs["time"]),), 2)

    def sample_actions(self, obs, rng):
        return self(obs), self(obs) + 1


class Descending(QPolicy):
    def q_values(self, obs):
        return -torch.arange(3.0).expand(len(obs["action_mask"]), 3)


def test_a_users_own_policy_is_kept_to_the_legal_actions(tmp_path):
    class Mine(PPO):
        def default_policy(self):
            return Stubborn(self.obs_spec, self.action_spec)

        def learn(self, rollout):
            return {}

    run = keelrl.train(Mine, Locks, out=tmp_path, rollout_steps=16, **SMALL)
    obs = masks([1, 0, 0, 1], [0, 1, 1, 0]) | {"time": np.zeros((2, 1))}
    assert run.policy.act(obs).tolist() == [2, 0]

    policy = Descending(MASKED, Discrete(3), masked=True)
    assert policy.value(policy.to_tensors(masks([0, 0, 1], [1, 1, 1]))).tolist() == [-2, 0]


@pytest.mark.parametrize(
    ("mask", "named"), [("info", r'info\["action_mask"\]'), ("method", r"action_masks\(\)")]
)
def test_a_mask_that_is_not_used_gets_one_warning(mask, named, tmp_path):
    def opened(**settings):
        with keelrl.Trainer("ppo", partial(Doors, mask), **SMALL, **settings) as trainer:
            return trainer.policy

    with pytest.warns(RuntimeWarning, match=f"{named}.*masked=True") as caught:
        assert opened(out=tmp_path / "a").obs_spec == Discrete(5)
    assert len(caught) == 1
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        opened(out=tmp_path / "b", masked=False)
        policy = opened(out=tmp_path / "c", masked=True)
    assert policy.obs_spec == Composite(observation=Discrete(5), action_mask=MultiBinary(3))
    assert keelrl.evaluate(policy, partial(Doors, mask), episodes=2, sample=True).episodes == 2


def test_a_mask_that_does_not_fit_is_explained(tmp_path):
    class Short(Locks):
        def __init__(self):
            super().__init__()
            self.action_space = spaces.Discrete(5)

    with (
        pytest.warns(RuntimeWarning, match=r"not used.*shape \(5,\)"),
        keelrl.Trainer("ppo", Short, out=tmp_path / "a", **SMALL),
    ):
        pass
    with pytest.raises(ValueError, match="discrete actions"):
        keelrl.train("sac", "Pendulum-v1", masked=True, out=tmp_path / "b")
    with pytest.raises(ValueError, match="no action mask"):
        keelrl.train("ppo", "CartPole-v1", masked=True, out=tmp_path / "b")
    assert not (tmp_path / "b").exists()


class Forgiving(Locks):
    def step(self, action):
        self.masks = [[True] * 4]
        return super().step(action)


def test_a_run_from_before_masks_goes_on_ignoring_them(tmp_path):
    settings = {"out": tmp_path, "rollout_steps": 16, "capture": "never", **SMALL}
    keelrl.train("ppo", Forgiving, masked=False, **settings)
    config = tmp_path / "config.toml"
    newer = r"(masked|recurrent_size|sequence_length|exact_resume) = .*"
    config.write_text(re.sub(newer, "", config.read_text("utf-8")), "utf-8")
    policy = keelrl.resume(tmp_path, env=Forgiving, steps=128).policy
    obs = masks(*[[1, 0, 0, 0]] * 50) | {"time": np.zeros((50, 1))}
    assert len(set(policy.act(obs, deterministic=False))) > 1


def test_a_dataset_with_illegal_actions_is_not_masked_in_silence(tmp_path):
    pytest.importorskip("h5py")
    data = tmp_path / "locks-v0"
    keelrl.training.record(lambda obs: [2] * len(obs["time"]), data, Forgiving, episodes=4)
    settings = {"dataset": data, "steps": 2, "hidden": [4], "capture": "never"}
    with pytest.raises(keelrl.datasets.DatasetError, match="illegal by their own masks"):
        keelrl.train("bc", Forgiving, masked=True, out=tmp_path / "a", **settings)
    with pytest.warns(RuntimeWarning, match="masks are not used"):
        run = keelrl.train("bc", Forgiving, out=tmp_path / "a", **settings)
    assert run.policy.legal_actions(masks([1, 0, 0, 0])) is None


@pytest.mark.slow
@pytest.mark.parametrize("name", ["ppo", "dqn"])
def test_it_learns_the_best_legal_door(name, tmp_path):
    settings = {"steps": 4096, "hidden": [32], "learning_rate": 3e-3, "masked": True}
    run = keelrl.train(name, Doors, out=tmp_path, workers=2, **settings)
    assert run.captured
    assert keelrl.evaluate(run, Doors, episodes=1).mean_return == 2 + 2 + 1 + 2


class Centring:
    def q_values(self, obs):
        values = super().q_values(obs)
        return values - values.mean(-1, keepdim=True)


def test_an_override_from_a_mixin_computes_with_unmasked_values():
    class Centred(Centring, QPolicy):
        pass

    policy = Centred(MASKED, Discrete(3), hidden=(), masked=True)
    set_layer(policy.action_values, [[0] * 3] * 3, [9, 2, 1])
    values = policy.q_values(policy.to_tensors(masks([0, 1, 1])))[0].tolist()
    assert values == [torch.finfo().min, 2 - 4, 1 - 4]


def test_torchs_categorical_is_masked_and_another_distribution_is_named():
    class Mine(ActorCritic):
        def distribution(self, obs):
            return self.kind(logits=torch.zeros(1, 3))

    policy = Mine(MASKED, Discrete(3), masked=True)
    obs, policy.kind = policy.to_tensors(masks([1, 0, 1])), torch.distributions.Categorical
    assert policy.distribution(obs).probs.tolist() == [[0.5, 0, 0.5]]
    policy.kind = torch.distributions.OneHotCategorical
    with pytest.warns(RuntimeWarning, match="cannot apply the action mask to the OneHot"):
        policy.distribution(obs)


def test_a_replaced_action_is_the_one_in_the_rollout():
    env = keelrl.make_env(Locks, num_envs=4)
    policy = Stubborn(env.obs_spec, env.action_spec, masked=True)
    rollout = Collector(env, policy, rollout_steps=3).collect()
    assert len(np.unique(rollout.action)) > 1
    assert (rollout.raw_action == rollout.action + 1).all()


def test_make_env_fetches_the_mask_for_a_loop_of_ones_own():
    assert keelrl.make_env(Doors, masked=True).reset()["action_mask"].tolist() == [[0, 1, 1]]


def test_a_run_that_ignores_its_mask_does_not_replay_its_actions(tmp_path):
    with keelrl.Trainer("ppo", Forgiving, masked=False, out=tmp_path, **SMALL) as trainer:
        assert trainer.env.state_dict() is None
