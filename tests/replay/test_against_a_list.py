"""Every view and sampler, on both kernels at once, against plain lists of transitions."""

import os
from dataclasses import asdict, dataclass, fields
from itertools import product
from unittest import mock

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)
from replay.filling import remembered

from keelrl import Rollout, Step, tree
from keelrl.replay import Prioritized, ReplayBuffer, Uniform, WithoutReplacement
from keelrl.specs import Box, Composite, Discrete

GAMMA, ALPHA, BETA = 0.5, 0.7, 0.6
EVENTS = ["go on"] * 4 + ["terminated", "truncated", "both", "reset by hand"]


@dataclass
class Transition:
    serial: int
    episode: int
    row: int  # how many rows its environment had used before this step's own
    frames: list
    next_frames: list
    terminated: bool
    priority: float


def observation(frames):
    """Leaves of different dtypes and odd sizes, all made from the frames' numbers."""
    numbers = np.array(frames if len(frames) > 1 else frames[0])
    pixels = ((numbers[..., None] + np.arange(3)) % 256).astype(np.uint8)
    return {"pixels": pixels, "more": (numbers.astype(np.float64), numbers % 5)}


def stacked(trees):
    return tree.map_leaves(lambda *leaves: np.stack(leaves), *trees)


class Replay(RuleBasedStateMachine):
    def __init__(self, sampler, stack, n_step):
        super().__init__()
        self.sampler, self.stack, self.n_step = sampler, stack, n_step

    @initialize(num_envs=st.integers(1, 3), spare_rows=st.integers(0, 12))
    def make(self, num_envs, spare_rows):
        self.ring = self.stack + 1 + spare_rows
        self.history = [[] for _ in range(num_envs)]
        self.rows, self.frames = [0] * num_envs, [None] * num_envs
        self.episodes = [0] * num_envs
        self.count, self.largest, self.ids = 0, 1.0, {}
        self.buffers = self.new_buffers()

    def new_buffers(self):
        axis = (self.stack,) if self.stack > 1 else ()
        spec = Composite(
            pixels=Box(0, 255, (*axis, 3), np.uint8),
            more=Composite([Box(0, 1e9, axis, np.float64), Box(0, 4, axis, np.int16)]),
        )
        buffers = []
        for kernels in ("numba", "numpy"):
            with mock.patch.dict(os.environ, KEELRL_KERNELS=kernels):
                buffers.append(
                    ReplayBuffer(
                        self.ring * len(self.history),
                        spec,
                        Discrete(7, start=-3),
                        num_envs=len(self.history),
                        n_step=self.n_step,
                        gamma=GAMMA,
                        frame_stack=self.stack,
                        sampler=self.sampler,
                        extras={"serial": Box(0, 1e9, (), np.int64)},
                        seed=0,
                    )
                )
        return buffers

    def fresh(self):
        self.count += 1
        return self.count

    def play(self, env, event):
        if self.frames[env] is None or event == "reset by hand":
            self.frames[env] = [self.fresh() for _ in range(self.stack)]
            self.rows[env] += self.stack
            self.episodes[env] += 1
        transition = Transition(
            serial=self.fresh(),
            episode=self.episodes[env],
            row=self.rows[env] - 1,
            frames=self.frames[env],
            next_frames=[*self.frames[env][1:], self.fresh()],
            terminated=event in ("terminated", "both"),
            priority=self.largest,
        )
        self.history[env].append(transition)
        self.rows[env] += 1
        self.frames[env] = None if event in EVENTS[4:7] else transition.next_frames
        return {
            "obs": observation(transition.frames),
            "action": transition.serial % 7 - 3,
            "reward": transition.serial,
            "terminated": transition.terminated,
            "truncated": event in ("truncated", "both"),
            "next_obs": observation(transition.next_frames),
        }

    def play_all(self, events):
        return stacked([self.play(env, events[env]) for env in range(len(self.history))])

    one_step = st.lists(st.sampled_from(EVENTS), min_size=3, max_size=3)

    @rule(events=one_step)
    def add(self, events):
        step = self.play_all(events)
        obs, action, final_obs = (step.pop(key) for key in ("obs", "action", "next_obs"))
        for buffer in self.buffers:
            extras = {"serial": step["reward"]}
            buffer.add(obs, action, Step(obs=None, final_obs=final_obs, **step), extras=extras)

    @rule(steps=st.lists(one_step, min_size=1, max_size=9))
    def extend(self, steps):
        rollout = Rollout(raw_action=None, **stacked([self.play_all(events) for events in steps]))
        for buffer in self.buffers:
            buffer.extend(rollout, extras={"serial": rollout.reward})

    @rule(turns=st.lists(st.tuples(st.integers(0, 2), st.sampled_from(EVENTS)), min_size=1))
    def extend_some_rings(self, turns):
        rings = [ring % len(self.history) for ring, _ in turns]
        rows = [self.play(ring, event) for ring, (_, event) in zip(rings, turns, strict=True)]
        rollout = Rollout(raw_action=None, **stacked(rows))
        for buffer in self.buffers:
            buffer._extend_rings(np.array(rings), rollout, extras={"serial": rollout.reward})

    @precondition(lambda self: self.ids)
    @rule(data=st.data())
    def update_priorities(self, data):
        pair = st.tuples(st.sampled_from(sorted(self.ids)), st.floats(-4, 4))
        pairs = data.draw(st.lists(pair, min_size=1, max_size=20))
        alive = {run[0].serial: run[0] for run in self.runs()}
        for serial, error in pairs:
            if serial in alive:
                alive[serial].priority = abs(error) + 1e-6
                self.largest = max(self.largest, alive[serial].priority)
        for buffer in self.buffers:
            buffer.update_priorities([self.ids[s] for s, _ in pairs], [e for _, e in pairs])

    @rule()
    def hand_over_to_the_other_kernels(self):
        old, self.buffers = self.buffers, self.new_buffers()
        for source, target in zip(old, reversed(self.buffers), strict=True):
            target.load_state_dict(source.state_dict())

    def runs(self):
        """For each transition whose frames are all still stored: it and the rest of its episode."""
        return [
            [later for later in history[index:] if later.episode == first.episode]
            for history, rows in zip(self.history, self.rows, strict=True)
            for index, first in enumerate(history)
            if first.row - (self.stack - 1) >= rows - self.ring
        ]

    def expected(self, run):
        window = run[: self.n_step]
        return {
            "obs": observation(run[0].frames),
            "action": run[0].serial % 7 - 3,
            "reward": sum(GAMMA**ahead * step.serial for ahead, step in enumerate(window)),
            "discount": 0 if window[-1].terminated else GAMMA ** len(window),
            "next_obs": observation(window[-1].next_frames),
            "terminated": window[-1].terminated,
            "steps": len(window),
            "extras": {"serial": run[0].serial},
        }

    @invariant()
    def lengths_agree(self):
        assert [len(buffer) for buffer in self.buffers] == [len(self.runs())] * 2

    @rule(length=st.sampled_from([None, None, 1, 2, 4]))
    def sample(self, length):
        def draw(buffer):
            return buffer.sample(12) if length is None else buffer.sample_sequences(12, length)

        runs = {run[0].serial: run for run in self.runs() if len(run) >= (length or 1)}
        if not runs:
            for buffer in self.buffers:
                with pytest.raises(ValueError, match=r"is empty|No episode"):
                    draw(buffer)
            return
        batch, twin = (asdict(draw(buffer)) for buffer in self.buffers)
        np.testing.assert_equal(batch, twin)

        ids, weights = batch.pop("id"), batch.pop("weight")
        drawn = [runs[serial] for serial in batch["extras"]["serial"].reshape(12, -1)[:, 0]]
        if length is None:
            expected = [self.expected(run) for run in drawn]
        else:
            expected = [stacked([self.expected(run[t:]) for t in range(length)]) for run in drawn]
        np.testing.assert_equal(batch, stacked(expected))

        for run, issued in zip(drawn, ids.tolist(), strict=True):
            assert self.ids.setdefault(run[0].serial, issued) == issued
        assert len(set(self.ids.values())) == len(self.ids)
        priorities = np.array([run[0].priority ** ALPHA for run in drawn])
        exponent = BETA if isinstance(self.sampler, Prioritized) else 0
        assert weights == pytest.approx((priorities.min() / priorities) ** exponent, rel=1e-5)

    @precondition(lambda self: self.runs())
    @rule(length=st.sampled_from([1, 2, 5]), burn_in=st.sampled_from([0, 1, 4]))
    def sample_windows(self, length, burn_in):
        batch, twin = (
            {field.name: getattr(drawn, field.name) for field in fields(drawn)}
            for drawn in (buffer._sample_windows(11, length, burn_in) for buffer in self.buffers)
        )
        np.testing.assert_equal(batch, twin)
        contexts = batch["obs"], batch["next_obs"]
        batch["obs"], batch["next_obs"] = (context.obs for context in contexts)
        ids, weights = batch.pop("id"), batch.pop("weight").reshape(11 // length, length)
        runs = {run[0].serial: run for run in self.runs()}
        drawn = [runs[serial] for serial in batch["extras"]["serial"]]
        np.testing.assert_equal(batch, stacked([self.expected(run) for run in drawn]))

        for row, run in enumerate(drawn):
            assert self.ids.setdefault(run[0].serial, ids[row]) == ids[row]
            episode = next(whole for whole in runs.values() if whole[-1] is run[-1])
            frames = [step.frames for step in episode] + [episode[-1].next_frames]
            for context, ahead in zip(contexts, (0, batch["steps"][row]), strict=True):
                past = frames[: len(episode) - len(run) + ahead + 1]
                reach = burn_in + context.positions.flat[row] + 1
                expected = stacked([observation(each) for each in past[-reach:]])
                np.testing.assert_equal(remembered(context, row), expected)

        is_real = weights > 0
        serials = batch["extras"]["serial"].reshape(weights.shape)
        for sequence, real in zip(serials, is_real, strict=True):
            assert sorted(set(sequence)) == sequence[real].tolist()
        priorities = np.array([run[0].priority ** ALPHA for run in drawn]).reshape(weights.shape)
        sums = (priorities * is_real).sum(1, keepdims=True)
        exponent = BETA if isinstance(self.sampler, Prioritized) else 0
        assert weights == pytest.approx((sums.min() / sums) ** exponent * is_real / is_real.mean())


UNIFORM, PRIORITIZED, PASSES = Uniform(), Prioritized(alpha=ALPHA, beta=BETA), WithoutReplacement()
# These have every sampler with both stacks and both n-steps. The other combinations are slow tests.
QUICK = [
    (UNIFORM, 1, 1),
    (UNIFORM, 3, 3),
    (PRIORITIZED, 1, 3),
    (PRIORITIZED, 3, 1),
    (PASSES, 1, 1),
    (PASSES, 3, 3),
]


@pytest.mark.parametrize(
    ("sampler", "stack", "n_step"),
    [
        pytest.param(*case, marks=() if case in QUICK else pytest.mark.slow)
        for case in product([UNIFORM, PRIORITIZED, PASSES], [1, 3], [1, 3])
    ],
    ids=repr,
)
def test_samples_are_the_transitions_that_were_added(sampler, stack, n_step):
    quick = settings(max_examples=15, stateful_step_count=30)
    run_state_machine_as_test(lambda: Replay(sampler, stack, n_step), settings=quick)
