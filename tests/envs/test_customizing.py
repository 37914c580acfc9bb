"""Arguments, wrappers and action repeat."""

import enum
import math
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from toys import Counter

import keelrl
from keelrl.envs import CompiledEnv, read_arguments, write_value, write_wrapper


class Scaled(gym.RewardWrapper):
    def __init__(self, env, by=2):
        super().__init__(env)
        self.by = by

    def reward(self, reward):
        return reward * self.by


def shifted(env):
    return gym.wrappers.TransformReward(env, lambda reward: reward + 1)


def play(env, steps=1, action=0):
    with env:
        env.reset(seed=0)
        return [env.step(np.full(env.num_envs, action)) for _ in range(steps)]


@pytest.mark.parametrize(
    ("entries", "expected"),
    [
        (["g=3.0", "n=2"], {"g": 3.0, "n": 2}),
        (["g:3.0", "name:'a b'"], {"g": 3.0, "name": "a b"}),
        (['{"hard": true, "map": null}'], {"hard": True, "map": None}),
        (["hard=False", "soft=false"], {"hard": False, "soft": False}),
        (["map=8x8", r"file=C:\maps\a.txt"], {"map": "8x8", "file": r"C:\maps\a.txt"}),
        (["size=(3,4)", "low=-inf", "rate=1e-3"], {"size": (3, 4), "low": -math.inf, "rate": 1e-3}),
        (["code=__import__('os').getpid()"], {"code": "__import__('os').getpid()"}),
    ],
)
def test_arguments_are_read_as_people_type_them(entries, expected):
    assert repr(read_arguments(entries, "env_kwargs")) == repr(expected)


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        (["3.0"], "key=value"),
        (["size=[8,", "8]"], "cannot be read"),
        (["g=3,n=2"], "spaces between"),
        (["g=3", "g=4"], "g twice"),
        (["{g: 3}"], "cannot be read"),
    ],
)
def test_arguments_that_could_be_misread_are_refused(entries, message):
    with pytest.raises(ValueError, match=message):
        read_arguments(entries, "env_kwargs")


@given(
    st.recursive(
        st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=8),
        lambda inner: (
            st.lists(inner, max_size=3)
            | st.lists(inner, max_size=3).map(tuple)
            | st.dictionaries(st.text(max_size=3) | st.integers(), inner, max_size=3)
        ),
        max_leaves=4,
    )
)
def test_a_written_value_comes_back_with_its_types(value):
    assert repr(read_arguments([f"x={write_value(value)}"], "")["x"]) == repr(value)


def test_arrays_and_paths_come_back_and_other_objects_are_not_written(tmp_path):
    grid = np.eye(2, dtype=np.float32) / 3
    back = read_arguments([f"a={write_value(grid)}", f"p={write_value(tmp_path)}"], "")
    assert (back["a"].dtype, back["a"].tobytes()) == (grid.dtype, grid.tobytes())
    assert back["p"] == tmp_path
    level = enum.IntEnum("Level", "easy").easy
    assert [write_value(each) for each in (level, len, [object()])] == [None] * 3


def test_wrappers_go_on_inmost_first():
    rewards = [
        play(keelrl.make_env(Counter, wrappers=order))[0].reward[0]
        for order in ([Scaled, shifted], [shifted, Scaled])
    ]
    assert rewards == [1 * 2 + 1, (1 + 1) * 2]


def test_a_wrapper_is_found_again_by_its_text():
    text = write_wrapper(partial(Scaled, by=5))
    assert text == f"{Path(__file__).resolve()}:Scaled(by=5)"
    assert play(keelrl.make_env(Counter, wrappers=[text]))[0].reward[0] == 5
    assert write_wrapper(gym.wrappers.ClipAction) == "ClipAction"
    assert write_wrapper(lambda env: env) is None


@pytest.mark.parametrize("name", ["TimeLimit", "gymnasium.wrappers.TimeLimit"])
def test_gymnasiums_wrappers_need_only_their_name(name):
    steps = play(keelrl.make_env(Counter, env_kwargs={"length": 9}, wrappers=[f"{name}(2)"]), 2)
    assert [step.truncated[0] for step in steps] == [False, True]


@pytest.mark.parametrize(
    "options", [{"env_kwargs": {"g": 3.0}}, {"wrappers": [Scaled]}, {"action_repeat": 2}]
)
def test_the_compiled_version_stands_in_only_for_the_plain_task(options):
    with keelrl.make_env("Pendulum-v1", **options) as env:
        assert not isinstance(env, CompiledEnv)
        assert env.call("g") == [options.get("env_kwargs", {}).get("g", 10.0)]
    for backend in "compiled", "torch":
        with pytest.raises(ValueError, match="plain task"):
            keelrl.make_env("Pendulum-v1", backend=backend, **options)


def test_a_repeated_action_sums_its_rewards_and_stops_at_the_ending():
    env = keelrl.make_env(Counter, env_kwargs={"length": 5}, action_repeat=3)
    env.reset(seed=0)
    first, second = (env.step(np.array([action])) for action in (1, 0))
    assert (first.reward[0], first.obs[0, 0], first.truncated[0]) == (3, 3, False)
    assert (second.reward[0], second.final_obs[0, 0], second.truncated[0]) == (2, 5, True)
    assert env.call("actions") == [[1, 1, 1, 0, 0]]


def test_workers_make_the_same_environment():
    options = {"env_kwargs": {"length": 4}, "wrappers": [Scaled], "action_repeat": 2}
    steps = play(keelrl.make_env(Counter, num_envs=1, workers=1, **options), 2)
    assert [(step.reward[0], step.truncated[0]) for step in steps] == [(4, False), (4, True)]


def test_a_factory_of_batches_still_gets_its_size():
    def batch(length, num_envs):
        return gym.vector.SyncVectorEnv([partial(Counter, length)] * num_envs)

    (step,) = play(keelrl.make_env(batch, num_envs=3, env_kwargs={"length": 1}))
    assert step.truncated.tolist() == [True] * 3
    with pytest.raises(ValueError, match="action_repeat is for single"):
        keelrl.make_env(batch, env_kwargs={"length": 1}, action_repeat=2)


def test_an_atari_id_takes_its_own_settings_and_no_wrapper():
    pytest.importorskip("ale_py")
    options = {"env_kwargs": {"full_action_space": True}}
    with keelrl.make_env("ALE/Pong-v5", **options) as env:
        assert (env.action_spec.n, env.obs_spec.shape) == (18, (4, 84, 84))
    with pytest.raises(ValueError, match="no wrapper can go"):
        keelrl.make_env("ALE/Pong-v5", wrappers=[Scaled])


@pytest.mark.parametrize(
    ("env", "options", "error", "message"),
    [
        (Counter, {"env_kwargs": {"lenght": 2}}, ValueError, "Did you mean 'length'"),
        ("Pendulum-v1", {"env_kwargs": {"gravity": 2}}, ValueError, "Choose from: g,"),
        (Counter(), {"env_kwargs": {"length": 2}}, ValueError, "already made"),
        (Counter, {"env_kwargs": 3}, TypeError, "must be a dict"),
        (Counter, {"wrappers": Scaled}, TypeError, "must be a list"),
        (Counter, {"wrappers": [Scaled(Counter())]}, TypeError, "a wrapper's class"),
        (Counter, {"wrappers": ["TimeLimt(2)"]}, ValueError, "Did you mean 'TimeLimit'"),
        (Counter, {"wrappers": ["TimeLimit"]}, TypeError, "max_episode_steps"),
        (Counter, {"wrappers": ["TimeLimit(steps)"]}, ValueError, "cannot be read"),
        (Counter, {"wrappers": [lambda env: None]}, TypeError, "Return the wrapped"),
        (Counter, {"action_repeat": 0}, ValueError, "at least 1"),
    ],
)
def test_a_mistake_is_named(env, options, error, message):
    with pytest.raises(error, match=message):
        keelrl.make_env(env, **options)


def test_json_is_read_as_json_and_a_hash_sign_begins_no_comment():
    entries = [r'{"path": "a\/b", "limit": Infinity}', "color=123#abc"]
    assert read_arguments(entries, "x") == {"path": "a/b", "limit": math.inf, "color": "123#abc"}


@pytest.mark.parametrize("key", ["map-name", "a:b", "a=b"])
def test_a_key_that_would_be_stored_as_another_is_refused(key):
    with pytest.raises(ValueError, match="no argument's name"):
        read_arguments({key: 1}, "x")


def test_an_environment_that_changes_its_argument_changes_no_others():
    class Walker(Counter):
        def __init__(self, start):
            super().__init__()
            self.place = start

        def step(self, action):
            self.place += 1
            obs, _, *rest = super().step(action)
            return obs, self.place[0], *rest

    (step,) = play(keelrl.make_env(Walker, num_envs=3, env_kwargs={"start": np.zeros(1)}))
    assert step.reward.tolist() == [1, 1, 1]


@pytest.mark.parametrize(("reward", "info"), [(1.0, None), ([1.0], {}), (np.ones(1), ())])
def test_whatever_a_batch_accepts_from_a_step_is_repeated(reward, info):
    class Loose(Counter):
        def step(self, action):
            obs, _, terminated, truncated, _ = super().step(action)
            return obs, reward, terminated, truncated, info

    assert play(keelrl.make_env(Loose))[0].reward.tolist() == [1]
    assert play(keelrl.make_env(Loose, action_repeat=2))[0].reward.tolist() == [2]
