"""An agent walks along a line. Reaching the goal pays 0 and terminates, and other steps pay -1."""

import warnings
from dataclasses import fields
from itertools import pairwise

import numpy as np
import pytest
from replay.filling import counting, remembered, step_to

from keelrl import Rollout, tree
from keelrl.replay import Hindsight, Prioritized, ReplayBuffer, can_bind
from keelrl.specs import Box, Composite, Discrete, stacked_spec

PLACE = Box(-np.inf, np.inf, (1,))
SPEC = Composite(observation=PLACE, achieved_goal=PLACE, desired_goal=PLACE)


def reached(achieved, desired, info):
    return (achieved == desired).all(-1)


def sparse(achieved, desired, info):
    return reached(achieved, desired, info) - 1.0


def at(place, goal):
    return {"observation": [[place]], "achieved_goal": [[place]], "desired_goal": [[goal]]}


def empty(reward=sparse, terminated=reached, *, strategy="future", share=1, capacity=64, **options):
    hindsight = Hindsight(reward, terminated, strategy=strategy, share=share)
    return ReplayBuffer(
        capacity, SPEC, Discrete(2), gamma=0.5, seed=0, hindsight=hindsight, **options
    )


def walk(buffer, places, goal=9, *, crashes=False, cost=0, ends_at_goal=True):
    for now, then in pairwise(places):
        ends = (then == goal and ends_at_goal) or (crashes and then == places[-1])
        step = step_to(at(then, goal), (then == goal) - 1 - cost * then, terminated=ends)
        buffer.add(at(now, goal), [0], step)
    return buffer


def targets(batch):
    """By place and goal, where Q is -4."""
    assert (batch.obs["desired_goal"] == batch.next_obs["desired_goal"]).all()
    keys = zip(batch.obs["observation"].flat, batch.obs["desired_goal"].flat, strict=True)
    return dict(zip(keys, batch.reward + batch.discount * -4, strict=True))


def test_future_goals_are_achieved_by_the_step_or_later_and_end_the_episode():
    batch = walk(empty(), range(4)).sample(3000)
    assert targets(batch) == {(0, 1): 0, (0, 2): -3, (0, 3): -3, (1, 2): 0, (1, 3): -3, (2, 3): 0}
    goals = batch.obs["desired_goal"][batch.obs["observation"] == 0].astype(int)
    assert np.bincount(goals)[1:] / len(goals) == pytest.approx(1 / 3, abs=0.05)


def test_the_final_goal_is_the_last_achieved():
    batch = walk(empty(strategy="final"), range(4)).sample(100)
    assert targets(batch) == {(0, 3): -3, (1, 3): -3, (2, 3): 0}
    assert (batch.reward == np.array([-1, -1, 0])[batch.obs["observation"][:, 0].astype(int)]).all()


@pytest.mark.parametrize("terminated", [reached, None])
def test_a_termination_at_the_real_goal_is_undone_by_another_goal(terminated):
    buffer = walk(empty(terminated=terminated), range(4), goal=3)
    buffer.sample(1)
    slots = np.array([2])  # no strategy looks back, so the goal is given by hand
    batch = buffer._storage.read(slots, 1, 0.5)
    buffer._relabeller.relabel(batch, slots, np.array([1]), 0.5)
    assert targets(batch) == {(2, 1): -3}


def test_an_n_step_return_stops_at_the_new_goal():
    batch = walk(empty(n_step=3), range(5)).sample(500)
    assert [targets(batch)[0, goal] for goal in (1, 2, 3, 4)] == [0, -1, -1.5, -2.25]
    assert (batch.next_obs["observation"] == batch.obs["observation"] + batch.steps[:, None]).all()


def test_only_a_share_of_the_rows_is_relabelled_and_nothing_stored_changes():
    buffer = walk(empty(share=0.8), range(4))
    assert (buffer.sample(5000).obs["desired_goal"] == 9).mean() == pytest.approx(0.2, abs=0.02)
    assert not can_bind(buffer)
    buffer.hindsight = None
    assert targets(buffer.sample(100)) == {(0, 9): -3, (1, 9): -3, (2, 9): -3}


def test_no_goal_comes_from_another_episode_after_wrapping_or_loading(tmp_path):
    buffer = walk(empty(capacity=6, strategy="final"), range(4))
    buffer.sample(1)
    walk(buffer, [20, 21, 22]).save(tmp_path / "buffer")
    loaded = ReplayBuffer.load(tmp_path / "buffer", hindsight=buffer.hindsight)
    for each in (buffer, loaded):
        assert set(targets(each.sample(100))) == {(1, 3), (2, 3), (20, 22), (21, 22)}
        walk(each, [22, 23])
        assert set(targets(each.sample(100))) == {(2, 3), (20, 23), (21, 23), (22, 23)}
    with pytest.warns(RuntimeWarning, match="saved with hindsight"):
        assert ReplayBuffer.load(tmp_path / "buffer").hindsight is None


def test_a_buffer_that_was_saved_without_hindsight_can_be_loaded_with_it():
    plain = empty()
    plain.hindsight = None
    buffer = walk(empty(strategy="final"), [5, 6])
    buffer.sample(1)
    buffer.load_state_dict(walk(plain, range(3)).state_dict())
    assert targets(buffer.sample(50)) == {(0, 2): -3, (1, 2): 0}


def in_place(achieved, desired, info):
    achieved -= desired
    return -1.0 * achieved.any(-1)


@pytest.mark.parametrize(
    "reward",
    [
        lambda achieved, desired, info: -float(np.linalg.norm(achieved - desired) > 0),
        lambda achieved, desired, info: 0 if achieved == desired else -1,
        lambda achieved, desired, info: np.full(len(achieved), -1.0 * (achieved != desired).any()),
        lambda achieved, desired, info: -1.0 * (achieved != desired).any(axis=1),
        lambda achieved, desired, infos: [
            -1.0 * (achieved != desired)[i, 0] for i, _ in enumerate(infos)
        ],
        in_place,
    ],
    ids=["one number", "one row only", "mixes rows", "batches only", "a list of infos", "in place"],
)
def test_a_reward_function_is_called_in_the_way_that_works(reward):
    batch = walk(empty(reward), range(3)).sample(100)
    assert targets(batch) == {(0, 1): 0, (0, 2): -3, (1, 2): 0}


def test_without_compute_terminated_goals_end_episodes_once_a_real_one_has():
    buffer = walk(empty(terminated=None, capacity=3), range(3))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert targets(buffer.sample(50))[0, 1] == -2
        walk(buffer, [8, 9]).sample(1)
        state = walk(buffer, range(3)).state_dict()  # in which the success is overwritten
        buffer = empty(terminated=None, capacity=3)
        buffer.load_state_dict(state)
        assert targets(buffer.sample(50)) == {(0, 1): 0, (0, 2): -3, (1, 2): 0}


def test_without_compute_terminated_a_task_that_goes_on_at_its_goal_still_does():
    buffer = walk(empty(terminated=None), range(3), goal=1, ends_at_goal=False)
    assert targets(buffer.sample(50)) == {(0, 1): -2, (0, 2): -3, (1, 2): -2}


def test_a_crash_ends_the_episode_under_any_goal():
    never = lambda achieved, desired, info: False  # noqa: E731
    expected = {(0, 1): -2, (0, 2): -3, (1, 2): 0}
    assert targets(walk(empty(terminated=never), range(3), crashes=True).sample(50)) == expected
    with pytest.warns(RuntimeWarning, match="define compute_terminated"):
        assert targets(walk(empty(terminated=None), range(3), crashes=True).sample(50)) == expected


def test_a_cost_that_compute_reward_lacks_is_kept_with_one_warning():
    buffer = walk(empty(), range(3), cost=10)
    with pytest.warns(RuntimeWarning, match="was -11, but compute_reward gives -1") as caught:
        batches = [buffer.sample(50), walk(buffer, [2, 3], cost=10).sample(1)]
    assert len(caught) == 1
    assert targets(batches[0]) == {(0, 1): -10, (0, 2): -13, (1, 2): -20}


def test_a_goal_that_moves_on_when_it_is_reached_is_no_other_reward():
    buffer = empty(terminated=None)
    buffer.add(at(0, 1), [0], step_to(at(1, 9), 0))
    assert targets(walk(buffer, [1, 2]).sample(50)) == {(0, 1): -2, (0, 2): -3, (1, 2): -2}


def test_a_compute_terminated_that_contradicts_the_steps_is_warned_of():
    with pytest.warns(RuntimeWarning, match="did not terminate"):
        walk(empty(), range(3), goal=1, ends_at_goal=False).sample(1)


def test_normalizers_take_in_achieved_goals_as_desired_ones():
    both = empty()._for_normalizers(tree.map_leaves(np.array, at(1, 9)))
    assert both["desired_goal"].ravel().tolist() == [9, 1]
    assert both["observation"].ravel().tolist() == [1, 1]


def with_spec(**parts):
    spec = Composite(SPEC.spaces | parts)
    return ReplayBuffer(8, spec, Discrete(2), hindsight=Hindsight(sparse))


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: Hindsight(None), TypeError, "compute_reward must be a function"),
        (lambda: Hindsight(sparse, "final"), TypeError, "compute_terminated must be a function"),
        (lambda: Hindsight(sparse, strategy="futur"), ValueError, "future"),
        (lambda: Hindsight(sparse, share=4), ValueError, "share"),
        (lambda: counting([], hindsight="future"), TypeError, "must be a keelrl.replay.Hindsight"),
        (lambda: counting([], hindsight=Hindsight(sparse)), ValueError, "has no observation or"),
        (lambda: with_spec(desired_goal=Box(0, 1, (2,))), ValueError, "the same space"),
        (
            lambda: with_spec(achieved_goal=Discrete(5), desired_goal=Discrete(3)),
            ValueError,
            "same",
        ),
        (lambda: empty(lambda a, d, info: info["speed"]), ValueError, "'speed', but replay keeps"),
        (lambda: empty(lambda a, d: 0), ValueError, "cannot use compute_reward.*TypeError"),
        (lambda: empty(sparse, lambda a, d, i: None), ValueError, "cannot use compute_terminated"),
        (lambda: walk(empty(lambda a, d, i: np.inf), [0, 1]).sample(1), ValueError, "gave inf"),
    ],
)
def test_what_cannot_work_is_refused(make, error, message):
    with pytest.raises(error, match=message):
        make()


class Walks:
    """Random episodes in three rings, as plain lists. A step's action is its serial number.

    A place is 100 times its episode's number and then a digit. A goal is reached where the digits
    agree. Even ones then end the episode, so that both kinds of termination can be told apart.
    """

    def __init__(self, seed, stack, n_step, strategy):
        self.rng, self.stack, self.n_step = np.random.default_rng(seed), stack, n_step
        self.steps, self.open, self.strategy = [], {}, strategy
        spec = Composite(observation=SPEC, action_mask=PLACE)
        self.buffer = ReplayBuffer(
            3 * 14,
            spec if stack == 1 else stacked_spec(spec, stack),
            Discrete(10_000),
            num_envs=3,
            n_step=n_step,
            gamma=0.5,
            frame_stack=stack,
            sampler=Prioritized() if seed % 2 else None,
            seed=seed,
            hindsight=Hindsight(self.reward, self.terminated, strategy=strategy),
        )

    @staticmethod
    def reward(achieved, desired, info):
        return -np.abs(achieved - desired)[..., 0]

    @staticmethod
    def terminated(achieved, desired, info):
        return ((achieved == desired) & (desired % 2 == 0))[..., 0]

    def obs(self, places, time, goal):
        frames = [places[max(time - age, 0)] for age in reversed(range(self.stack))]
        frames = np.array(frames, np.float32)[:, None] if self.stack > 1 else np.float32(frames)
        goals = {"observation": -frames, "achieved_goal": frames, "desired_goal": 0 * frames + goal}
        return {"observation": goals, "action_mask": frames + 1}

    def play(self, ring):
        if ring not in self.open:
            base = 100 * len(self.steps)
            self.open[ring] = {"places": [base + 5], "goal": base + self.rng.integers(5)}
        episode = self.open[ring]
        places, goal = episode["places"], episode["goal"]
        places.append(places[0] - self.rng.integers(6))
        succeeds = places[-1] == goal and goal % 2 == 0
        crashes, truncated = self.rng.random(2) < 0.08
        episode["crashed"] = crashes and not succeeds
        if succeeds or crashes or truncated:
            del self.open[ring]
        self.steps.append((episode, len(places) - 2))
        return {
            "obs": self.obs(places, len(places) - 2, goal),
            "action": len(self.steps) - 1,
            "reward": -abs(places[-1] - goal),
            "terminated": succeeds or crashes,
            "truncated": truncated,
            "next_obs": self.obs(places, len(places) - 1, goal),
        }

    def extend(self):
        rings = self.rng.integers(3, size=self.rng.choice([1, 5, 60], p=[0.4, 0.5, 0.1]))
        rows = tree.map_leaves(lambda *leaves: np.stack(leaves), *map(self.play, rings))
        self.buffer._extend_rings(rings, Rollout(raw_action=None, **rows))

    def check(self, row):
        episode, time = self.steps[row["action"]]
        places, goal = episode["places"], row["obs"]["observation"]["desired_goal"].flat[0]
        later = places[time + 1 :]
        assert goal in [episode["goal"], *(later if self.strategy == "future" else later[-1:])]
        total, steps, terminated = 0, 0, False
        while steps < min(self.n_step, len(later)) and not terminated:
            total += 0.5**steps * -abs(later[steps] - goal)
            terminated = later[steps] == goal and goal % 2 == 0
            steps += 1
            terminated |= episode["crashed"] and steps == len(later)
        assert (row["reward"], row["steps"], row["terminated"]) == (total, steps, terminated)
        assert row["discount"] == (0 if terminated else 0.5**steps)
        assert_same(row["obs"], self.obs(places, time, goal))
        assert_same(row["next_obs"], self.obs(places, time + steps, goal))
        return places, time, goal


def assert_same(one, other):
    assert [leaf.tolist() for leaf in tree.leaves(one)] == [x.tolist() for x in tree.leaves(other)]


def arrays(batch):
    return {f.name: getattr(batch, f.name) for f in fields(batch) if f.name not in ("id", "weight")}


@pytest.mark.usefixtures("either_kernels")
@pytest.mark.parametrize(
    ("seed", "stack", "n_step", "strategy"),
    [(0, 1, 1, "future"), (1, 3, 3, "future"), (2, 1, 4, "final"), (3, 2, 1, "final")],
)
def test_every_kind_of_sample_agrees_with_plain_lists(seed, stack, n_step, strategy):
    walks = Walks(seed, stack, n_step, strategy)
    for _ in range(15):
        walks.extend()
        batch = arrays(walks.buffer.sample(12))
        for row in range(12):
            walks.check(tree.take(batch, row))

        if len(walks.buffer._storage.usable(np.arange(42), 2)):
            batch = arrays(walks.buffer.sample_sequences(3, 2))
            for row in range(3):
                assert len({walks.check(tree.take(batch, (row, t)))[2] for t in range(2)}) == 1

        windows = walks.buffer._sample_windows(12, 4, 2)
        batch = arrays(windows) | {"obs": windows.obs.obs, "next_obs": windows.next_obs.obs}
        for row in range(12):
            places, time, goal = walks.check(tree.take(batch, row))
            for context, last in (
                (windows.obs, time),
                (windows.next_obs, time + batch["steps"][row]),
            ):
                seen = remembered(context, row)
                for age in range(len(seen["action_mask"])):
                    assert_same(tree.take(seen, -1 - age), walks.obs(places, last - age, goal))
