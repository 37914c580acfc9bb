"""From games to the rollouts and the replay that each group's algorithm sees."""

from functools import partial

import numpy as np
import pytest
import torch
from games import Lifetimes, Nim, Shapes, Turns, late_joiner
from hypothesis import given, settings
from hypothesis import strategies as st
from tasks import PLAIN, Noting, summing

import keelrl
from keelrl.collector import AgentCollector, Lineup, Packer, joined
from keelrl.nn import ActorCritic, AgentPolicies
from keelrl.specs import Box, Discrete


def noted(game, tmp_path, *, value=0, rollouts=1, prepare=None, **options):
    """The rollouts and samples that the algorithms get, with `V(obs) = value * obs`."""

    class Mine(Noting):
        notes = []  # noqa: RUF012

        def build(self):
            self.policy.critic[0].weight.data.zero_()[0, 0] = value
            if prepare:
                prepare(self.policy)

    options = {"num_envs": 1, "out": tmp_path, "capture": "never", **PLAIN, **options}
    with keelrl.Trainer(Mine, game, **options) as trainer:
        for _ in trainer:
            if len(Mine.notes) >= rollouts:
                break
    return Mine.notes


def by_column(tensor, rollout):
    return tensor.view(*rollout.reward.shape, -1).transpose(0, 1).flatten().tolist()


def test_an_agent_that_ends_early_adds_no_rows(tmp_path):
    game = Lifetimes()
    ((rollout, samples),) = noted(game, tmp_path, rollout_steps=2)
    assert rollout.reward.numel() == 4
    # b's second move lies in another column than its first, which is so valued, here as 0.
    assert by_column(rollout.obs, rollout) == [0, 0, 1, 2]
    assert by_column(samples.target, rollout) == [1, 1, 1.5, 1]
    assert game.resets == 2  # at the start, and once after the game


def test_each_agent_has_its_own_returns(tmp_path):
    notes = noted(Lifetimes, tmp_path, rollout_steps=3, share_policies=False, rollouts=3)
    assert {tuple(samples.target.tolist()) for _, samples in notes} == {(1, 1, 1), (1.75, 1.5, 1)}


def test_a_move_is_paid_until_the_agents_next_turn(tmp_path):
    (first, _), *_, (second, _) = sorted(
        noted(Turns, tmp_path, rollout_steps=2, share_policies=False, rollouts=3),
        key=lambda note: note[0].obs[0].item(),
    )
    assert (first.obs.flatten().tolist(), first.reward.flatten().tolist()) == ([10, 11], [2, 1])
    assert (second.obs.flatten().tolist(), second.reward.flatten().tolist()) == ([20, 20], [-1, -1])
    assert first.terminated.flatten().tolist() == [False, True]


def test_a_move_is_valued_by_the_agents_own_next_observation(tmp_path):
    game = partial(Turns, [("A", (0, 0)), ("B", (0, 0))] * 3)
    ((rollout, samples),) = noted(game, tmp_path, value=1, rollout_steps=1)
    assert (rollout.obs.flatten().tolist(), samples.target.tolist()) == ([10, 20], [5.5, 10.5])


def test_a_late_joiner_is_valued_at_its_time_limit(tmp_path):
    """b sees 1, 2, 3 and ends on 4."""
    notes = noted(late_joiner, tmp_path, value=1, rollout_steps=3, share_policies=False)
    ((rollout, samples),) = notes
    assert (rollout.obs.flatten().tolist(), samples.target.tolist()) == ([1, 2, 3], [2.25, 2.5, 3])


@pytest.mark.parametrize("has_state", [True, False])
def test_a_central_critic_sees_the_state_or_all_observations(has_state, tmp_path):
    game = partial(Lifetimes, {"a": (0, 2), "b": (0, 2)}, "ab") if has_state else Shapes
    rollout, _ = noted(game, tmp_path, rollout_steps=2, central_critic=True)[0]
    if has_state:
        assert by_column(rollout.obs.critic_obs, rollout) == [0, 10, 0, 10]
        assert by_column(rollout.next_obs.critic_obs, rollout) == [10, 20, 10, 20]
    else:
        assert rollout.obs.critic_obs.keys() == {"small", "large"}
        assert torch.equal(rollout.obs.critic_obs["small"], rollout.obs.obs)


def test_a_memory_holds_only_the_agents_own_turns(tmp_path):
    """A sees 10, 11 and 12, and B sees 20, 21 and 22."""
    game = partial(Turns, [("A", (0, 0)), ("B", (0, 0))] * 3)

    def prepare(policy):
        policy.actor[0].weight.data = torch.zeros(1, 2)
        summing(policy)
        policy.actor[0].weight.data = torch.zeros(2, 2)

    options = {"recurrent": "gru", "recurrent_size": 1, "prepare": prepare, "rollouts": 2}
    for rollout, samples in noted(game, tmp_path, rollout_steps=3, **options):
        values = by_column(samples.target - samples.advantage, rollout)
        assert values == [10, 21, 33, 20, 41, 63]


def test_replay_sums_each_agents_own_rewards(tmp_path):
    options = {"num_envs": 1, "steps": 3, "n_step": 3, "gamma": 0.5, "out": tmp_path}
    trainer = keelrl.Trainer("dqn", Lifetimes, hidden=[2], buffer_size=99, **options)
    with pytest.warns(RuntimeWarning, match="Nothing will be learned"):
        list(trainer)
    batch = (buffer := trainer._runner.learner.buffer).sample(99)
    assert len(buffer) == 4
    rows = set(zip(batch.obs[:, 0].tolist(), batch.reward.tolist(), strict=True))
    assert rows == {(0, 1), (0, 1.75), (1, 1.5), (2, 1)}


def collector_of(game, with_past=False, num_envs=1, **options):
    env = keelrl.make_env(game, num_envs=num_envs)
    first = env.agents[0]
    specs = env.obs_spec["observations"][first], env.action_spec[first]
    policies = AgentPolicies({"all": env.agents}, [ActorCritic(*specs, hidden=(), **options)])
    plain = {"clip_reward": False, "replace_outliers": True, "capture": "never"}
    return AgentCollector(env, Lineup(policies, with_past=with_past), seed=0, **plain)


def test_past_policies_play_half_of_the_games_and_are_not_learned_from():
    """The current policy always takes one stone, and the past one as many as it can."""
    collector = collector_of(partial(Nim, 4), with_past=True, num_envs=8, masked=True)
    for team, bias in (
        (collector.policy.current, [90, 0, 0]),
        (collector.policy.past, [0, 40, 90]),
    ):
        team["first"].actor[0].bias.data = torch.tensor(bias).float()
    moves = collector.take(150)["all"]
    assert set(moves["action"].tolist()) == {0}
    # Against itself it leaves 3, 2, 1 and 0. Against the past, it has one of two moves.
    stones = np.bincount(moves["obs"]["observation"].argmax(1)) / collector.episodes
    assert stones[1:] == pytest.approx([0.75, 0.5, 0.5, 0.75], abs=0.07)


def test_a_glitch_names_its_agent():
    class Glitching(Lifetimes):
        def step(self, actions):
            obs, *rest = super().step(actions)
            return obs | {"b": np.float32([1e9])} if self.time == 30 else obs, *rest

    collector = collector_of(partial(Glitching, {"a": (0, 50), "b": (0, 50)}))
    with pytest.warns(RuntimeWarning, match="b in environment 0, at step 30: obs"):
        moves = collector.take(40)["all"]
    assert moves["obs"].max() == 39


def test_a_reward_after_an_agents_end_is_not_dropped_in_silence():
    class Prize(Lifetimes):
        def step(self, actions):
            obs, rewards, *rest = super().step(actions)
            return obs, rewards | {"a": 10} if self.time == 3 else rewards, *rest

    with pytest.warns(RuntimeWarning, match="a was paid after its episode had ended") as caught:
        collector_of(Prize).take(6)
    assert len(caught) == 1


@settings(max_examples=30)
@given(st.lists(st.lists(st.booleans(), min_size=3, max_size=3), min_size=8), st.integers(1, 4))
def test_packing_keeps_every_move_and_cuts_where_a_slot_changes(movers, rows):
    packer, counts, taken = Packer(rows, 3), np.zeros(3, int), []
    for moved in movers:
        slot = np.flatnonzero(moved)
        counts[slot] += 1
        label, no = 1000 * slot + counts[slot], np.zeros(len(slot), bool)
        fields = dict.fromkeys(("obs", "action", "raw_action", "reward", "next_obs"), label)
        fields |= {"context": {}, "next_context": {}}
        packer.add(
            fields | {"slot": slot, "serial": counts[slot], "terminated": no, "truncated": no}
        )
        restored = Packer(rows, 3)
        restored.load_state_dict(packer.state_dict())
        assert restored.steps_needed == packer.steps_needed
        if (rollout := packer.rollout()) is not None:
            assert rollout.obs.shape == (rows, 3)
            assert (rollout.truncated[:-1] == (np.diff(rollout.obs, axis=0) != 1)).all()
            taken += rollout.obs.ravel().tolist()
    left = joined(packer._waiting)["obs"].tolist()
    assert len(left) < 3 * rows
    assert sorted(taken + left) == [1000 * s + n + 1 for s in range(3) for n in range(counts[s])]


def test_a_collector_of_one_agent_points_to_the_trainer():
    with pytest.raises(TypeError, match="Trainer"):
        keelrl.collector.Collector(
            keelrl.make_env(Shapes), ActorCritic(Box(0, 1, (1,)), Discrete(2)), rollout_steps=1
        )
