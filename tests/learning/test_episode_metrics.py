"""`mean_length` and `info/KEY`, from every source of rollouts."""

import math
from dataclasses import asdict
from functools import partial

import numpy as np
import pytest
import torch
from device_stand_in import device_stand_in
from games import Lifetimes
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from on_device.runs import slow, small
from simulators import IsaacCounter, IsaacPair, TensorCounters
from toys import Counter, batch_of
from training.runs import metrics

import keelrl
from keelrl import make_env
from keelrl.algorithms import DQN, PG
from keelrl.collector import Collector
from keelrl.errors import EnvError
from keelrl.nn import ActorCritic
from keelrl.training import off_policy_loop, on_policy_loop

pytestmark = pytest.mark.filterwarnings("ignore:info_keys names 'never'")
KEYS = ["count", "is_success", "early", "rare", "spoiled", "never"]


class Reporting(Counter):
    """Episodes of 2, 3 and 4 steps in turn. Each reset reports values that must not count."""

    def __init__(self):
        super().__init__(length=4)

    def reset(self, **arguments):
        self.length = (self.length - 1) % 3 + 2
        return super().reset(**arguments)[0], {"count": 50, "early": 50}

    def step(self, action):
        *outcome, info = super().step(action)
        info["spoiled"] = math.nan if self.count == 4 else 10.0 * self.count
        if self.count == 1:
            info["early"] = self.length
        if self.count == self.length:
            info["is_success"] = self.length == 2
        if self.count == 3 and self.length == 4:
            info["rare"] = np.float32(7)
        return *outcome, info


def collector_of(env, steps, keys=(), **options):
    policy = ActorCritic(env.obs_spec, env.action_spec, hidden=[], seed=0).to(env.device or "cpu")
    options = {"capture": "never", "info_keys": keys} | options
    return Collector(env, policy, rollout_steps=steps, **options)


def logged(collector):
    collector.collect()
    return collector._to_log()


BATCHES = {
    "serial": partial(make_env, Reporting, num_envs=2),
    **{
        mode.name: lambda mode=mode, **keys: make_env(
            SyncVectorEnv([Reporting] * 2, autoreset_mode=mode), **keys
        )
        for mode in AutoresetMode
    },
}


@pytest.mark.filterwarnings("ignore:info_keys names 'rare'")
@pytest.mark.parametrize("kind", [*BATCHES, slow("workers")])
def test_each_key_is_the_mean_of_its_last_value_in_the_episodes_that_have_one(kind):
    make = BATCHES.get(kind, partial(make_env, Reporting, num_envs=2, workers=2))
    with make(info_keys=KEYS) as env:
        collector = collector_of(env, 1, KEYS)
        assert logged(collector) == {}
        *_, last = (logged(collector) for _ in range(9))
    means = {"count": 3, "is_success": 1 / 3, "early": 3, "rare": 7, "spoiled": 25}
    assert last == {"mean_length": 3} | {f"info/{key}": mean for key, mean in means.items()}


class Says(Counter):
    """Its last step reports `value`, unless that is `...`."""

    def __init__(self, value, length=1):
        super().__init__(length)
        self.value = value

    def step(self, action):
        *outcome, _ = super().step(action)
        return *outcome, {"x": self.value} if outcome[3] and self.value is not ... else {}


def batch_saying(kind, *values):
    envs = [Says(value) for value in values]
    if kind == "serial":
        return make_env(batch_of(*envs), num_envs=len(envs), info_keys=["x"])
    vector = SyncVectorEnv([lambda env=env: env for env in envs], autoreset_mode=kind)
    return make_env(vector, info_keys=["x"])


@pytest.mark.parametrize("kind", ["serial", *AutoresetMode])
def test_a_zero_counts_and_an_environment_that_says_nothing_does_not(kind):
    assert logged(collector_of(batch_saying(kind, 0.0, ..., 3.0), 1, ["x"]))["info/x"] == 1.5


@pytest.mark.parametrize("value", [np.array([3]), torch.tensor(3.0), np.uint8(3)])
@pytest.mark.parametrize("other", [None, math.nan, ...])
def test_a_number_may_come_in_any_form_and_none_is_no_value(value, other):
    assert logged(collector_of(batch_saying("serial", other, value), 1, ["x"]))["info/x"] == 3


@pytest.mark.parametrize(
    ("value", "problem"),
    [("1.5", "is '1.5'"), ({"a": 1}, "is {'a': 1}"), ([1, 2], r"has shape \(2,\)"), (1j, "is 1j")],
)
def test_a_value_that_is_no_number_is_refused(value, problem):
    with pytest.raises(EnvError, match=rf"info\['x'\] {problem}, but .* a key of its own"):
        collector_of(batch_saying("serial", value, value), 1, ["x"]).collect()


def test_a_batch_that_was_made_without_the_key_is_refused():
    with pytest.raises(ValueError, match=r"make_env\(\.\.\., info_keys=\['count'\]\)"):
        collector_of(make_env(Counter), 1, ["count"]).collect()


def test_only_the_last_hundred_episodes_count():
    env = Says(9.0)
    collector = collector_of(make_env(env, info_keys=["x"]), 60, ["x"])
    collector.collect()
    env.value, env.length = 4.0, 2
    collector.collect()
    assert logged(collector) == {"mean_length": 0.4 * 1 + 0.6 * 2, "info/x": 0.4 * 9 + 0.6 * 4}
    env.value, env.length = ..., 1
    collector.collect()
    assert logged(collector) == {"mean_length": 1}


def test_a_lost_life_does_not_end_the_episode_that_is_logged():
    class TwoLives(Counter):
        def step(self, action):
            *outcome, info = super().step(action)
            return *outcome, info | {"lives": 2 - self.count // 2}

    env = make_env(TwoLives(4), info_keys=["lives", "count"])
    collector = collector_of(env, 8, ["count"], episodic_life=True)
    assert logged(collector) == {"mean_length": 4, "info/count": 4}


@pytest.mark.parametrize("capture", ["never", slow("auto")])
@pytest.mark.parametrize("backend", ["compiled", "torch"])
def test_cartpoles_length_is_its_return(backend, capture):
    with make_env("CartPole-v1", num_envs=16, backend=backend, info_keys=["never"]) as env:
        collector = collector_of(env, 50, ["never"], capture=capture)
        for _ in range(4):
            assert logged(collector) == {"mean_length": collector.mean_return}
    assert collector.episodes > 100


def test_a_checkpoint_without_lengths_leaves_out_the_episodes_that_it_had_begun():
    first, second = (collector_of(make_env("Pendulum-v1"), 150) for _ in range(2))
    first.collect()
    state = first.state_dict()
    second.load_state_dict(state)
    assert logged(second) == {"mean_length": 200}
    del state["open_lengths"]
    second.load_state_dict(state)
    assert (logged(second), second.episodes) == ({}, 1)
    assert (logged(second), second.episodes) == ({"mean_length": 200}, 2)


class Succeeding(IsaacCounter):
    """Reports `early` only in its very first step, and `is_success` where an episode is short."""

    def advance(self, action):
        self.extras.pop("early", None)
        if "count" not in self.extras:
            self.extras["early"] = self.length * 10
        self.extras["is_success"], self.extras["pair"] = self.length == 2, self.zeros(2)
        return super().advance(action)


@pytest.mark.parametrize("capture", ["never", slow("auto")])
def test_a_simulators_entries_are_those_of_each_episodes_end(capture):
    keys = ["count", "is_success", "early", "never"]
    with make_env(Succeeding(length=[2, 4]), info_keys=keys) as env:
        collector = collector_of(env, 3, keys, capture=capture)
        *_, last = (logged(collector) for _ in range(3))
    means = {"info/count": 16 / 6, "info/is_success": 4 / 6, "info/early": 30}
    assert last == {"mean_length": 16 / 6, **means}


@pytest.mark.parametrize("mode", ["SameStep", "NextStep"])
def test_a_vector_of_tensors_is_read_by_its_final_info_and_its_masks(mode):
    class Masking(TensorCounters):
        def step(self, actions):
            *results, info = super().step(actions)
            own = info.get("final_info", info)
            own |= {"won": torch.tensor([1.0, 0.0]), "_won": torch.tensor([True, False])}
            return *results, info

    keys = ["count", "won"]
    env = make_env(Masking((2, 4), mode=mode), info_keys=keys)
    assert logged(collector_of(env, 4, keys)) == {
        "mean_length": 8 / 3,
        "info/count": 8 / 3,
        "info/won": 1,
    }


def test_a_simulators_entry_that_is_no_number_is_refused():
    refusal = pytest.raises(EnvError, match=r"info\['pair'\] has shape \(2,\)")
    with make_env(Succeeding(), info_keys=["pair"]) as env, refusal:
        collector_of(env, 1, ["pair"]).collect()


def test_a_simulators_entries_bring_no_waits_in_a_step():
    def waits(steps):
        keys = ["count", "early", "never"]
        with device_stand_in() as device, make_env(Succeeding(2, "mps"), info_keys=keys) as env:
            assert logged(collector_of(env, steps, keys))["info/count"] == 3
        return len(device.waits)

    assert waits(9) == waits(3)


def test_a_game_is_as_long_as_its_last_agent_and_each_agents_last_value_counts(tmp_path):
    """a is last told the time 1, and b the time 3."""
    settings = small("a2c", rollout_steps=4, capture="never")
    keelrl.train("a2c", Lifetimes, steps=24, info_keys=["time"], out=tmp_path, **settings)
    line = metrics(tmp_path)[-1]
    assert (line["mean_length"], line["info/time"]) == (3, 2)


def test_on_a_device_an_agent_that_reports_nothing_does_not_count(tmp_path):
    class Pair(IsaacPair):
        def step(self, actions):
            self.extras["a"]["count"] = self.count[:, 0] + 1
            return super().step(actions)

    settings = small("a2c", rollout_steps=4, capture="never")
    keelrl.train("a2c", Pair, steps=8, info_keys=["count"], out=tmp_path, **settings)
    line = metrics(tmp_path)[-1]
    assert (line["mean_length"], line["info/count"]) == (3, 3)


@pytest.mark.parametrize("capture", ["never", slow("auto")])
def test_a_run_logs_the_length_of_the_episodes_whose_return_it_logs(capture, tmp_path):
    settings = small("dqn", capture=capture) | {"log_every": 100}
    keelrl.train("dqn", "CartPole-v1", steps=300, out=tmp_path, **settings)
    lines = metrics(tmp_path)
    assert [line["mean_length"] for line in lines] == [line["mean_return"] for line in lines]


class Random(Counter):
    """Reports a draw in each episode's first step, and is as long as another draw says."""

    def reset(self, **arguments):
        result = super().reset(**arguments)
        self.length = self.np_random.integers(3, 9)
        return result

    def step(self, action):
        *outcome, _ = super().step(action)
        return *outcome, {"draw": self.np_random.random()} if self.count == 1 else {}


def test_a_resumed_run_logs_the_same_lines(tmp_path):
    settings = small("a2c", anneal=False, capture="never")
    settings |= {"info_keys": ["draw"], "exact_resume": True, "log_every": 1}
    keelrl.train("a2c", Random, steps=48, out=tmp_path / "whole", **settings)
    keelrl.train("a2c", Random, steps=20, out=tmp_path / "parts", **settings)
    keelrl.resume(tmp_path / "parts", env=Random, steps=48)
    assert metrics(tmp_path / "parts") == metrics(tmp_path / "whole")
    assert {"mean_length", "info/draw"} < metrics(tmp_path / "whole")[-1].keys()


def test_a_step_with_entries_is_still_a_plain_dataclass():
    env = make_env(Says(3.0), info_keys=["x"])
    env.reset(seed=0)
    assert asdict(env.step(np.zeros(1, int)))["info"] == {"x": [3]}


def test_an_algorithm_keeps_a_mean_length_of_its_own():
    class Own(PG):
        def learn(self, rollout):
            return {"mean_length": 7}

    env = make_env(Says(3.0))
    own = Own(env.obs_spec, env.action_spec)
    collector = Collector(env, own.policy, rollout_steps=2, capture="never")
    assert next(on_policy_loop(own, collector, steps=2)).metrics["mean_length"] == 7


def test_a_turn_without_an_update_has_no_metrics():
    env = make_env(Says(3.0))
    settings = {"hidden": (), "warmup_steps": 2, "updates_per_step": 0.5, "capture": "never"}
    dqn = DQN(env.obs_spec, env.action_spec, DQN.Config(**settings))
    collector = Collector(env, dqn.policy, rollout_steps=1, capture="never")
    turns = list(off_policy_loop(dqn, collector, dqn.make_buffer(1), steps=5))
    assert [bool(turn.metrics) for turn in turns] == [False, False, False, True, False]
    assert turns[3].metrics["mean_length"] == 1
