"""Workers give what one process would."""

import enum
import os
import threading

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from toys import Counter
from training.runs import SMALL, weights

import keelrl
from keelrl import tree


class Nested(gym.Env):
    """Random episodes, with info that only some steps report."""

    observation_space = spaces.Dict(
        frame=spaces.Box(0, 255, (3, 3), np.uint8),
        parts=spaces.Tuple([spaces.Discrete(3, start=-1), spaces.Box(-9, 9, (), np.float64)]),
    )
    action_space = spaces.Box(-1, 1, (2,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.observe(0), {}

    def step(self, action):
        luck = self.np_random.random()
        info = {"position": np.array([1, 2])} if luck < 0.2 else {}
        return self.observe(action[0]), action[1], luck < 0.1, luck > 0.9, info

    def observe(self, value):
        frame = self.np_random.integers(256, size=(3, 3), dtype=np.uint8)
        return {"frame": frame, "parts": (self.np_random.integers(-1, 2), value)}


def play(source, **options):
    rng = np.random.default_rng(0)
    with keelrl.make_env(source, num_envs=5, **options) as env:
        seen = [env.reset(seed=7)]
        for _ in range(60):
            step = env.step(env.action_spec.sample(5, rng=rng))
            seen += step.obs, step.final_obs, step.reward, step.terminated, step.truncated
            seen.append(step.info)
        seen.append(env.reset())
    return [(leaf.dtype, leaf.shape, leaf.tobytes()) for leaf in tree.leaves(tuple(seen))]


def test_a_seed_gives_the_same_steps_for_any_number_of_workers():
    alone = play(Nested, info_keys=["position"])
    assert play(Nested, info_keys=["position"], workers=1) == alone
    assert play(Nested, info_keys=["position"], workers=3) == alone


@pytest.mark.slow
def test_a_compiled_run_moves_between_worker_counts_bit_for_bit(tmp_path):
    keelrl.train("ppo", "CartPole-v1", steps=600, out=tmp_path / "alone", **SMALL)
    keelrl.train("ppo", "CartPole-v1", steps=200, out=tmp_path / "moved", workers=2, **SMALL)
    keelrl.resume(tmp_path / "moved", steps=400, workers=0)
    keelrl.resume(tmp_path / "moved", steps=600, workers=1)
    assert weights(tmp_path / "moved") == weights(tmp_path / "alone")


def test_environments_are_built_and_closed_in_their_workers(tmp_path):
    class Noted(Counter):
        def close(self):
            with (tmp_path / str(os.getpid())).open("a") as file:
                file.write("closed ")

    keelrl.make_env(Noted, num_envs=5, workers=2).close()
    assert sorted(file.read_text().count("closed") for file in tmp_path.iterdir()) == [2, 3]
    assert not (tmp_path / str(os.getpid())).exists()


def test_a_factory_in_a_file_can_import_its_neighbours(tmp_path):
    (tmp_path / "neighbour_of_a_worker.py").write_text("ID = 'FrozenLake-v1'")
    (tmp_path / "my env.py").write_text(
        "import gymnasium, neighbour_of_a_worker as n\ndef make(): return gymnasium.make(n.ID)"
    )
    assert play(f"{tmp_path / 'my env.py'}:make", workers=1) == play("FrozenLake-v1")


def test_info_may_hold_a_type_that_the_worker_cannot_import():
    mood = enum.Enum("Mood", "CALM")

    class Moody(Counter):
        def step(self, action):
            return *super().step(action)[:4], {"mood": mood.CALM}

    with keelrl.make_env(Moody, workers=1, info_keys=["mood"]) as env:
        env.reset()
        assert env.step([0]).info["mood"][0] is mood.CALM


def test_an_id_that_cannot_be_sent_is_refused_and_not_swapped_for_its_namesake(monkeypatch):
    ours = gym.envs.registration.EnvSpec("CartPole-v1", holding_a_lock())
    monkeypatch.setitem(gym.registry, "CartPole-v1", ours)
    with pytest.raises(ValueError, match=r"registered as CartPole-v1 cannot be sent.*lock"):
        keelrl.make_env("CartPole-v1", workers=1)


def holding_a_lock():
    lock = threading.Lock()
    return lambda: lock and Counter()


class Wordy(Counter):
    observation_space = spaces.Text(5)


@pytest.mark.parametrize(
    ("source", "options", "error", "message"),
    [
        (Counter, {"workers": 3}, ValueError, "3 workers need an environment each"),
        (Counter(), {}, ValueError, "live environment.*Give an id or a factory"),
        (holding_a_lock(), {}, TypeError, "cannot be sent.*lock.*inside the factory"),
        (lambda: gym.make_vec("CartPole-v1", 2), {}, ValueError, "returned a batch"),
        (Wordy, {}, TypeError, "Worker 0.*Text is not a supported space"),
        ("CartPol-v1", {}, ValueError, "Did you mean 'CartPole-v1'"),
        (Counter, {"worker_timeout": 0}, ValueError, "worker_timeout must be above 0"),
        (Counter, {"worker_timeout": "1"}, TypeError, "number of seconds"),
    ],
)
def test_what_workers_cannot_run_is_refused(source, options, error, message):
    with pytest.raises(error, match=message):
        keelrl.make_env(source, num_envs=2, **{"workers": 1, **options})
