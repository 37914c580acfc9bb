from functools import partial

import numpy as np
import pytest
from gymnasium import spaces
from toys import Counter, Tampered, batch_of

from keelrl import make_env
from keelrl.collector import Collector
from keelrl.nn import ActorCritic
from keelrl.specs import Discrete


def collector_of(env, rollout_steps, seed=0):
    policy = ActorCritic(env.obs_spec, env.action_spec, seed=0)
    return Collector(env, policy, rollout_steps=rollout_steps, seed=seed)


def test_rollouts_hold_real_transitions_and_carry_on():
    collector = collector_of(make_env(Counter), 4)
    first = collector.collect()
    assert first.obs.ravel().tolist() == [0, 1, 2, 0]
    assert first.next_obs.ravel().tolist() == [1, 2, 3, 1]
    assert first.truncated.ravel().tolist() == [0, 0, 1, 0]
    assert collector.collect().obs.ravel().tolist() == [1, 2, 0, 1]
    assert (collector.steps, collector.episodes, collector.mean_return) == (8, 2, 3)


def test_after_ctrl_c_in_a_step_the_next_rollout_starts_new_episodes():
    def interrupt(*_):
        raise KeyboardInterrupt

    collector = collector_of(
        make_env(batch_of(Counter(), Tampered(interrupt, at=2)), num_envs=2), 3
    )
    with pytest.raises(KeyboardInterrupt):
        collector.collect()
    rollout = collector.collect()
    assert rollout.obs[..., 0].T.tolist() == [[0, 1, 2]] * 2
    assert (collector.episodes, collector.mean_return) == (2, 3)


def test_the_mean_return_is_of_the_last_hundred_episodes():
    counter = Counter(length=2)
    collector = collector_of(make_env(counter), 1)
    collector.collect()
    assert collector.mean_return is None
    for _ in range(199):
        collector.collect()
    counter.length = 1
    for _ in range(75):
        collector.collect()
    assert collector.mean_return == 1.25


def test_the_environment_sees_actions_from_the_spaces_start():
    counter = Counter()
    counter.action_space = spaces.Discrete(3, start=-1)
    rollout = collector_of(make_env(counter), 50).collect()
    assert set(counter.actions) == {-1, 0, 1}
    assert (
        rollout.action.ravel().tolist()
        == counter.actions
        == (rollout.raw_action.ravel() - 1).tolist()
    )


def test_the_raw_action_is_kept_unclipped():
    rollout = collector_of(make_env("Pendulum-v1"), 100).collect()
    assert abs(rollout.raw_action).max() > 1
    assert (rollout.action == np.clip(2 * rollout.raw_action, -2, 2)).all()


def test_one_seed_twice_gives_the_same_first_actions():
    make = partial(make_env, Counter, num_envs=4)
    zero, again, one = (collector_of(make(), 16, seed).collect().action for seed in (0, 0, 1))
    assert (zero == again).all()
    assert (zero != one).any()


def test_episodes_that_cannot_be_saved_are_closed_and_not_scored():
    before = collector_of(make_env(batch_of(Counter(), Counter(9)), num_envs=2), 4)
    before.collect()
    after = collector_of(make_env(Counter, num_envs=2), 4)
    after.load_state_dict(before.state_dict())
    assert after.collect().obs[0].ravel().tolist() == [0, 0]
    assert (after.steps, after.episodes, after.mean_return) == (16, 3, 3)


def test_a_policy_for_another_environment_is_refused():
    env = make_env(Counter)
    with pytest.raises(ValueError, match="Use the environment that the policy was made for"):
        Collector(env, ActorCritic(env.obs_spec, Discrete(3)), rollout_steps=1)


@pytest.mark.parametrize("info_keys", [[], ["lives"]])
def test_episodic_life_is_refused_where_there_are_no_lives(info_keys):
    env = make_env(Counter, info_keys=info_keys)
    policy = ActorCritic(env.obs_spec, env.action_spec)
    with pytest.raises(ValueError, match="needs an environment that reports info"):
        Collector(env, policy, rollout_steps=2, episodic_life=True).collect()
