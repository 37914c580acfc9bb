"""Rollouts, episodes and advantages as tensors, held to known answers and to the host's."""

import copy
import math
import warnings

import numpy as np
import pytest
import torch
from tensor_toys import NUMBER, Aim, Forbidding, Recall, Toy, on_host

from keelrl import Rollout, make_env
from keelrl.algorithms import PPO, PPOConfig
from keelrl.collector import Collector
from keelrl.errors import DivergedError, EnvError
from keelrl.nn import ActorCritic, Normalizer
from keelrl.specs import Box, Composite, MultiDiscrete


def collector_of(env, steps, capture="never", **options):
    policy = ActorCritic(env.obs_spec, env.action_spec, hidden=[4], seed=0, **options)
    return Collector(env, policy, rollout_steps=steps, capture=capture)


def test_a_rollout_holds_real_transitions_as_tensors():
    rollout = collector_of(Toy(), 4).collect()
    assert rollout.obs[:, 0, 0].tolist() == [0, 1, 2, 0]
    assert rollout.next_obs[:, 0, 0].tolist() == [1, 2, 3, 1]
    assert rollout.truncated[:, 1].tolist() == [False, False, True, False]
    assert all(isinstance(getattr(rollout, name), torch.Tensor) for name in Rollout.__slots__)


@pytest.mark.parametrize(("terminates", "targets"), [(False, [3, 4, 6]), (True, [1.75, 1.5, 1])])
def test_targets_bootstrap_from_a_time_limit_and_not_from_a_termination(terminates, targets):
    env = Toy(1, terminates=terminates)
    plain = {"normalize_reward": False, "normalize_obs": False, "hidden": ()}
    ppo = PPO(env.obs_spec, env.action_spec, PPOConfig(gamma=0.5, capture="never", **plain))
    with torch.no_grad():
        ppo.policy.critic[0].weight.zero_()
        ppo.policy.critic[0].bias.fill_(10)
    ppo._updater.stay_on_device()
    rollout = Collector(env, ppo.policy, rollout_steps=3, capture="never").collect()
    assert ppo.estimate_advantages(rollout, 1.0).target.tolist() == targets


@pytest.mark.parametrize("capture", ["never", "auto"])
def test_updates_from_tensors_equal_those_from_arrays(capture):
    env = make_env("CartPole-v1", num_envs=8, backend="torch")
    config = PPOConfig(hidden=(8,), epochs=2, minibatch_size=160, capture=capture)
    from_tensors = PPO(env.obs_spec, env.action_spec, config)
    from_arrays = copy.deepcopy(from_tensors)
    collector = Collector(env, from_tensors.policy, rollout_steps=20, capture=capture)
    for _ in range(3):
        rollout = collector.collect()
        rollout.truncated[5, :3] = True
        arrays = Rollout(**{name: on_host(getattr(rollout, name)) for name in Rollout.__slots__})
        assert from_tensors.update(rollout) == pytest.approx(from_arrays.update(arrays), abs=1e-4)
    states = (each.policy.state_dict() for each in (from_tensors, from_arrays))
    torch.testing.assert_close(*states, rtol=1e-4, atol=1e-5)


def test_a_normalizer_of_tensors_keeps_small_updates_and_resists_a_glitch():
    rng = np.random.default_rng(0)
    of_arrays, of_tensors = (Normalizer((2,), clip_outliers=True) for _ in range(2))
    of_tensors._stays_on_device = True
    for number in range(200):
        batch = (1000 + rng.standard_normal((32, 2))).astype(np.float32)
        batch[0, 0] += 1e9 * (number == 100)
        of_arrays.update(batch)
        of_tensors.update(torch.from_numpy(batch))
    torch.testing.assert_close(of_tensors.mean, of_arrays.mean, rtol=0, atol=2e-4)
    torch.testing.assert_close(of_tensors.std, of_arrays.std, rtol=1e-3, atol=0)
    assert (int(of_tensors.count), float(of_tensors.std[0]) < 1.1) == (6400, True)


def test_a_large_constant_in_tensors_is_normalized_to_zero():
    normalizer, batch = Normalizer((3,)), torch.tensor([9.81, 1000.1, 54321.9]).repeat(3000, 1)
    normalizer._stays_on_device = True
    normalizer.update(batch)
    assert normalizer(batch[0]).tolist() == [0, 0, 0]


class Numbered(Toy):
    """Pays each environment's number, and from its fourth step on a thousand more."""

    def pay(self, actions):
        return torch.arange(self.num_envs).float() + 1000 * (self.steps >= 3)


@pytest.mark.parametrize("capture", ["never", "auto"])
def test_the_last_hundred_returns_are_kept_across_rollouts(capture):
    collector = collector_of(Numbered(60), 2, capture)
    collector.collect()
    assert (collector.episodes, collector.mean_return) == (0, None)
    collector.collect()
    assert (collector.episodes, collector.mean_return) == (60, 3 * 29.5)
    collector.collect()  # environments 20 to 59 of the first episodes, and all of the second
    assert collector.episodes == 120
    assert collector.mean_return == pytest.approx(0.4 * 3 * 39.5 + 0.6 * 3 * 1029.5)

    at_once = collector_of(Numbered(60), 6, capture)
    at_once.collect()
    assert at_once.state_dict()["recent_returns"] == collector.state_dict()["recent_returns"]


def test_memory_is_cleared_where_an_episode_ends():
    rollout = collector_of(Recall(), 4, recurrent="gru", recurrent_size=2).collect()
    before, after = rollout.context["state"], rollout.next_context["state"]
    assert before.any(-1).all(-1).tolist() == [False, True, True, False]
    assert torch.equal(before[1:3], after[:2])


class Glitching(Toy):
    field, value = "reward", math.nan

    def show(self):
        return self._spoiled("obs", super().show())

    def pay(self, actions):
        return self._spoiled("reward", super().pay(actions))

    def _spoiled(self, field, values):
        if (field, self.steps) == (self.field, 4 + (field == "obs")):
            values[1] = self.value
        return values


@pytest.mark.parametrize(("field", "value"), [("reward", math.nan), ("obs", -math.inf)])
@pytest.mark.parametrize("capture", ["never", "auto"])
def test_a_value_that_is_not_finite_is_named_with_its_place(field, value, capture):
    env = Glitching(3)
    env.field, env.value = field, value
    collector = collector_of(env, 4, capture)
    collector.collect()
    with pytest.raises(EnvError, match=f"Environment 1, at step 5: {field} holds NaN"):
        collector.collect()
    collector.collect()
    assert (collector.episodes, collector.mean_return) == (6, 3)  # of new episodes since


class Strict(Aim):
    def pay(self, actions):
        assert not actions.isnan().any()
        return super().pay(actions)


@pytest.mark.parametrize("kind", [Aim, Strict])
def test_nan_actions_are_blamed_on_the_policy(kind):
    collector = collector_of(kind(), 2)
    collector.policy.head.log_std.data.fill_(math.nan)
    with pytest.raises(DivergedError, match="NaN actions"):
        collector.collect()


def test_a_lone_huge_reward_is_replaced_with_a_warning_but_counts_in_the_return():
    env = Glitching(20)
    env.value = -1e9
    collector = collector_of(env, 3)
    collector.collect()
    with pytest.warns(RuntimeWarning, match="Environment 1, at step 5: reward is far beyond"):
        assert collector.collect().reward[:, 1].tolist() == [1, -1, 1]
    assert collector.mean_return == pytest.approx(-1e9 / 40)


@pytest.mark.parametrize(
    ("num_envs", "given", "seen"),
    [(8, [-1e9], [-1]), (256, [-10, -100, -1e3, -1e4, -1e5], [-10, -100, -1e3, -8, -8])],
)
def test_a_blow_up_is_replaced_in_rollouts_of_one_step_too(num_envs, given, seen):
    env = Toy(num_envs)
    env.pay = lambda _: torch.tensor([[1.0, *given][env.steps]] + [1.0] * (num_envs - 1))
    collector = collector_of(env, 1)
    collector.collect()
    with pytest.warns(RuntimeWarning, match="reward is far beyond"):
        assert [float(collector.collect().reward[0, 0]) for _ in given] == seen


def test_rewards_that_are_huge_everywhere_are_real():
    env = Toy(20)
    env.pay = lambda _: torch.full((20,), -1e6)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert collector_of(env, 3).collect().reward.unique().tolist() == [-1e6]


def test_random_actions_are_legal_and_equally_likely():
    env = Forbidding(600)
    action = collector_of(env, 2, masked=True).collect(uniform=True).action
    assert int(env.illegal) == 0
    assert (action.flatten().bincount() / 1200).tolist() == pytest.approx(
        [0.25, 0.25, 0, 0.5], abs=0.05
    )


def test_random_actions_fill_a_nested_space():
    class Nested(Toy):
        specs = (
            NUMBER,
            Composite(
                {
                    "push": Box([-1, -np.inf], [3, np.inf]),
                    "pick": MultiDiscrete([2, 3], start=[5, 0]),
                }
            ),
        )

    action = collector_of(Nested(2000), 1).collect(uniform=True).action
    assert [column.unique().tolist() for column in action["pick"][0].T] == [[5, 6], [0, 1, 2]]
    bounded, free = action["push"][0].T
    assert [bounded.min(), bounded.mean(), bounded.max()] == pytest.approx([-1, 1, 3], abs=0.1)
    assert [free.mean(), free.std()] == pytest.approx([0, 1], abs=0.1)


def test_an_empty_mask_gives_one_warning_that_names_the_environment():
    class Stuck(Forbidding):
        def show(self):
            obs = super().show()
            obs["action_mask"][1] = 0
            return obs

    collector = collector_of(Stuck(), 2, masked=True)
    with pytest.warns(RuntimeWarning, match="Environment 1 had to act") as caught:
        collector.collect(), collector.collect()
    assert len(caught) == 1


def test_sampled_actions_follow_the_policys_probabilities():
    collector = collector_of(Toy(4000), 1)
    with torch.no_grad():
        collector.policy.actor[-1].bias.copy_(torch.tensor([0, math.log(3)]))
    assert float(collector.collect().action.float().mean()) == pytest.approx(0.75, abs=0.02)


def test_a_copy_of_a_collector_goes_on_with_the_same_noise():
    env = make_env("Pendulum-v1", num_envs=2, backend="torch")
    collector, twin = collector_of(env, 2), collector_of(copy.deepcopy(env), 2)
    collector.collect()
    twin.load_state_dict(collector.state_dict())
    assert torch.equal(twin.collect().raw_action, collector.collect().raw_action)
    noises = (rng.noise("random", 3) for rng in (copy.deepcopy(twin._rng), twin._rng))
    assert torch.equal(*noises)
