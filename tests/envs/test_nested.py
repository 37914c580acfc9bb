"""Dict and Tuple observations and actions, in every kind of batch."""

from collections import OrderedDict
from functools import partial

import numpy as np
import pytest
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from toys import NESTED, Echo

from keelrl import check_env, make_env, tree
from keelrl.envs import EnvSource
from keelrl.envs._rows import row_writer, rows_of
from keelrl.specs import Box, Composite, Discrete, MultiBinary, MultiDiscrete


def assert_echoes(env):
    first, rng = env.reset(seed=0), np.random.default_rng(0)
    for time in range(1, 5):
        actions = env.action_spec.sample(env.num_envs, rng=rng)
        step = env.step(actions)
        np.testing.assert_equal(step.final_obs, actions)
        np.testing.assert_equal(step.obs, actions if time % 2 else first)


@pytest.mark.parametrize("options", [{}, {"num_envs": 3}, {"num_envs": 3, "workers": 1}])
def test_nested_actions_reach_single_environments(options):
    with make_env(Echo, **options) as env:
        assert_echoes(env)


@pytest.mark.parametrize("mode", list(AutoresetMode))
@pytest.mark.parametrize(
    "kind",
    [SyncVectorEnv, pytest.param(partial(AsyncVectorEnv, context="spawn"), marks=pytest.mark.slow)],
)
def test_nested_actions_reach_vector_environments(kind, mode):
    with make_env(kind([Echo] * 3, autoreset_mode=mode)) as env:
        assert_echoes(env)


def test_nested_actions_can_be_filmed_and_checked():
    with EnvSource.of(Echo).film() as camera:
        assert_echoes(camera.env)
    check_env(Echo, steps=6)
    check_env(SyncVectorEnv([Echo] * 2), steps=6)


LEAVES = [
    *(Box(0, 1, (2,), dtype) for dtype in ("float32", "float64", "uint8", "bool")),
    Box(0, 1, ()),
    Discrete(3, start=-1),
    Discrete(2, dtype="int8"),
    MultiBinary(2),
    MultiDiscrete([2, 3]),
]
VALUES = [
    *(-2, -1, 1, 2, 300, 2**70, 0.5, True, None, "1", [0, 1], (0, 1), np.int64(1), np.int32(-1)),
    *(np.array(values) for values in (1, 0.1, [0.1, 1], [[0, 1]], [1], [1, 2], [2, 0], [0, 256])),
    *(np.array([0, 1], dtype) for dtype in ("int8", "uint8", "bool", "int64", "float32")),
    *(np.array(values, np.int8) for values in ([0, 2], [2, 1], [-1, 0])),
]


@pytest.mark.parametrize("leaf", LEAVES, ids=repr)
def test_the_fast_path_writes_only_what_a_cast_would(leaf):
    spec = Composite(a=(leaf,), b=Discrete(1))
    good = {"a": (leaf.sample(),), "b": 0}
    values = [{"a": (value,), "b": 0} for value in VALUES]
    values += [good, OrderedDict(good), good | {"c": 0}, {"a": good["a"], "c": 0}, ()]
    values += [good | {"a": good["a"] * 2}, good | {"a": {0: good["a"][0]}}]
    written = 0
    for value in values:
        fast, plain = spec.zeros(2), spec.zeros(2)
        if row_writer(spec)(fast, 1, value):
            written += 1
            tree.put(plain, 1, spec.cast(value))
            np.testing.assert_equal(fast, plain)
    assert written


def test_rows_are_what_indexing_gives():
    batch = Composite(a=NESTED, none=Composite({})).sample(3)
    for index, row in zip(range(3), rows_of(batch, 3), strict=True):
        taken = tree.take(batch, index)
        np.testing.assert_equal(row, taken)
        assert tree.map_leaves(type, row) == tree.map_leaves(type, taken)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["popgym:popgym-AutoencodeEasy-v0", "gymnasium_robotics:FetchReach-v4"]
)
def test_another_packages_id_loads_and_its_task_leaves_the_module_out(name):
    package, _, env_id = name.partition(":")
    pytest.importorskip(package)
    assert EnvSource.of(name).task == env_id
    with make_env(name, num_envs=2) as env:
        env.reset(seed=0)
        env.step(env.action_spec.sample(2))
