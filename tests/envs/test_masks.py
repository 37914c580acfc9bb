"""Masks from `info` and from `action_masks()`, moved into the observation."""

from functools import partial

import gymnasium
import numpy as np
import pytest
from games import Doors, Lifetimes, Nim, repacked
from gymnasium import spaces

from keelrl import make_env
from keelrl.envs import EnvSource, examine_env
from keelrl.errors import EnvError
from keelrl.specs import Box, Composite, Discrete, MultiBinary, mask_frames


def masked(env):
    return EnvSource.of(env).adapted(masked=True)


class Offering(gymnasium.Env):
    """Gives one mask at the reset and another at its only step, or none for None."""

    observation_space = spaces.Discrete(1)

    def __init__(self, action_space, first, last=None, ends=True):
        self.action_space, self.first, self.last, self.ends = action_space, first, last, ends

    def reset(self, *, seed=None, options=None):
        return 0, {"action_mask": self.first}

    def step(self, action):
        return 0, 0, self.ends, False, {} if self.last is None else {"action_mask": self.last}


@pytest.mark.parametrize("where", ["info", "method"])
def test_each_observation_has_its_own_mask_the_final_one_too(where):
    env = masked(lambda: gymnasium.wrappers.TimeLimit(Doors(where), 2)).make(2)
    assert env.obs_spec == Composite(observation=Discrete(5), action_mask=MultiBinary(3))
    assert env.reset()["action_mask"].tolist() == [[0, 1, 1]] * 2
    assert env.step([1, 1]).obs["action_mask"].tolist() == [[1, 0, 1]] * 2
    step = env.step([0, 0])
    assert step.final_obs["action_mask"].tolist() == [[1, 1, 0]] * 2
    assert step.obs["action_mask"].tolist() == [[0, 1, 1]] * 2
    assert env.call("time") == [0, 0]


PAIR = spaces.MultiDiscrete([2, 3])
TWO, THREE, SLIDER = spaces.Discrete(2), spaces.Discrete(3, start=4), spaces.Box(0, 1)


@pytest.mark.parametrize(
    ("space", "mask"),
    [
        (spaces.Discrete(5), np.array([1, 0, 0, 1, 1], bool)),
        (spaces.Discrete(5), np.array([1, 0, 0, 1, 1], np.int64)),
        (spaces.Discrete(5), np.array([[1.0, 0, 0, 1, 1]])),
        (PAIR, [True, False, False, True, True]),
        (PAIR, (np.array([1, 0], np.int8), np.array([0, 1, 1], np.int8))),
        (spaces.MultiDiscrete([[2], [3]]), (([1, 0],), ([0, 1, 1],))),
        (spaces.Dict(z=THREE, m=SLIDER, a=TWO), {"z": [0, 1, 1], "a": [1, 0]}),
        (spaces.Dict(z=THREE, m=SLIDER, a=TWO), [1, 0, 0, 1, 1]),
        (spaces.Dict(pair=PAIR, m=SLIDER), {"pair": ([1, 0], [0, 1, 1]), "m": None}),
        (spaces.Tuple([TWO, SLIDER, THREE]), ([1, 0], None, [0, 1, 1])),
        (spaces.Tuple([TWO, SLIDER, THREE]), [[1, 0], [0, 1, 1]]),
    ],
)
def test_every_usual_form_gives_the_same_flat_mask(space, mask):
    env = masked(Offering(space, mask)).make()
    assert env.reset()["action_mask"].tolist() == [[1, 0, 0, 1, 1]]
    assert mask_frames(env.obs_spec, env.action_spec) == 0
    assert env.step(env.action_spec.sample(1)).final_obs["action_mask"].tolist() == [[1] * 5]


@pytest.mark.parametrize(
    ("space", "mask", "message"),
    [
        (TWO, None, "there is no action mask"),
        (TWO, [1, 1, 1], "has 3 entries, but Discrete.2. needs 2"),
        (THREE, np.arange(3, dtype=np.int8), "holds 2"),
        (TWO, [0, -np.inf], "holds -inf"),
        (TWO, "ab", "where an array of booleans should be"),
        (TWO, [], "has 0 entries"),
        (PAIR, ([1, 1, 1], [1, 1]), r"parts of sizes \[3, 2\]"),
        (spaces.Dict(a=TWO, b=TWO), {"a": [1, 1]}, r"a dict with the keys \['a', 'b'\]"),
        (spaces.Dict(a=TWO, b=TWO), {"a": [1, 1], "b": [1]}, r'mask\["b"\] has 1 entries'),
    ],
)
def test_a_mask_that_is_missing_or_misshapen_is_an_error(space, mask, message):
    with pytest.raises(EnvError, match=f"Environment 0, at reset: .*{message}"):
        masked(Offering(space, mask)).make().reset()


def test_only_a_final_step_may_lack_its_mask():
    env = masked(Offering(TWO, [1, 0], ends=False)).make()
    env.reset()
    with pytest.raises(EnvError, match=r"at step 1: .*no action mask"):
        env.step([0])


@pytest.mark.parametrize(
    ("env", "message"),
    [
        ("Pendulum-v1", "for discrete actions"),
        ("CartPole-v1", "no action mask"),
        (lambda: gymnasium.vector.SyncVectorEnv([Doors]), "factory of single environments"),
        (Lifetimes, "no agent has an action mask"),
    ],
)
def test_what_cannot_be_masked_is_refused(env, message):
    with pytest.raises(ValueError, match=message):
        masked(env).make().reset()


def test_options_add_up_and_keep_what_the_source_is():
    plain = EnvSource.of("Taxi-v4")
    source = plain.adapted(masked=True).adapted(state=True)
    for name in ("name", "task", "label", "registration", "is_live"):
        assert getattr(source, name) == getattr(plain, name)
    assert masked(Doors()).is_live
    assert plain.make().obs_spec == Discrete(500)
    shard = repacked(source).make_shard(range(2), "auto", (), frame_stack=2)
    obs = shard.reset(seed=0)
    taxi = gymnasium.make("Taxi-v4").unwrapped
    assert (obs["action_mask"][1, -1] == taxi.action_mask(obs["observation"][1, -1])).all()
    assert mask_frames(shard.obs_spec, shard.action_spec) == 2


def test_the_camera_shows_masked_observations():
    with masked(Doors).film() as camera:
        assert camera.env.reset()["action_mask"].tolist() == [[0, 1, 1]]
        camera.env.step([1])
        assert camera.frame().max() == 1


@pytest.mark.parametrize("where", ["info", "method", "observation"])
def test_each_agent_gets_the_mask_of_its_turn(where):
    env = masked(partial(Nim, 3, where)).make()
    assert env.reset()["observations"]["first"]["action_mask"].tolist() == [[1, 1, 1]]
    second = env.step({"first": [0], "second": [2]}).obs["observations"]["second"]
    assert second["action_mask"].tolist() == [[1, 1, 0]]
    assert second["observation"].tolist() == [[0, 0, 1, 0]]


class OneIsMasked(Lifetimes):
    def __init__(self):
        super().__init__({"a": (0, 3), "b": (1, 3)})

    def step(self, actions):
        result = super().step(actions)
        result[4]["b"]["action_mask"] = [self.time == 1, self.time != 1]
        return result


class ByAgent(Lifetimes):
    def action_masks(self, agent):
        return [1, 0] if agent == "b" else None


class InOneDict(Lifetimes):
    def action_masks(self):
        return {"b": [1, 0]}


@pytest.mark.parametrize("game", [OneIsMasked, ByAgent, InOneDict])
def test_an_agent_without_a_mask_is_left_as_it_is(game):
    env = masked(game).make()
    assert env.obs_spec["observations"]["a"] == Box(-100, 100)
    env.reset()
    step = env.step(env.action_spec.zeros(1))
    assert step.obs["observations"]["b"]["action_mask"].tolist() == [[1, 0]]


@pytest.mark.parametrize(
    ("source", "offer"),
    [
        ("Taxi-v4", 'info["action_mask"]'),
        (lambda: gymnasium.Wrapper(Doors("method")), "action_masks()"),
        (lambda: gymnasium.vector.SyncVectorEnv([Doors]), 'info["action_mask"]'),
        (lambda: gymnasium.vector.SyncVectorEnv([partial(Doors, "method")]), "action_masks()"),
        (partial(Nim, mask="info"), 'info["action_mask"]'),
        (partial(Nim, mask="method"), "action_masks()"),
        (partial(Doors, None), None),
        (Nim, None),
        (masked(Doors), None),
        ("CartPole-v1", None),
    ],
)
def test_a_batch_knows_of_a_mask_that_its_observations_lack(source, offer):
    env = make_env(source)
    env.reset()
    assert env._offered_mask() == offer


def test_the_offer_comes_through_workers_and_frame_stacks():
    with EnvSource.of("Taxi-v4").open(workers=1, frame_stack=2) as env:
        env.reset()
        assert env._offered_mask() == 'info["action_mask"]'


def test_the_check_obeys_a_mask_and_reports_one_that_allows_nothing():
    found = examine_env(Doors, steps=30, info_keys=())
    assert (found.problems, list(found.notes)) == ({}, ["mask"])
    assert "empty mask" in examine_env(Offering(TWO, [0, 0]), steps=3, info_keys=()).problems
