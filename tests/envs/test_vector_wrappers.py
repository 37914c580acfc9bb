"""Each of Gymnasium's vector wrappers, held to what it does under Gymnasium alone."""

from functools import partial
from importlib import import_module

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorWrapper
from gymnasium.wrappers import vector
from toys import Counter, Walk

from keelrl import make_env, tree
from keelrl.envs import on_host
from keelrl.envs._tensors import to_numpy

NEXT_STEP, SAME_STEP, DISABLED = (AutoresetMode(v) for v in ("NextStep", "SameStep", "Disabled"))
STEPS = 12

pytestmark = pytest.mark.filterwarnings("error::keelrl.envs._base.EnvWarning", "ignore:.*WARN")


def floats(env):
    box = spaces.Box(0, 255, (2, 2, 3))
    return vector.VectorizeTransformObservation(
        env, gym.wrappers.TransformObservation, func=np.float32, observation_space=box
    )


def converted(module, env):
    pytest.importorskip("gymnasium", minversion="1.2")
    return vector.ArrayConversion(env, env_xp=np, target_xp=import_module(module))


WRAPPERS = {
    "ArrayConversion": partial(converted, "numpy"),
    "ClipAction": vector.ClipAction,
    "ClipReward": partial(vector.ClipReward, min_reward=0, max_reward=2),
    "DictInfoToList": vector.DictInfoToList,
    "DtypeObservation": partial(vector.DtypeObservation, dtype=np.float32),
    "FilterObservation": partial(vector.FilterObservation, filter_keys=["image"]),
    "FlattenObservation": vector.FlattenObservation,
    "GrayscaleObservation": vector.GrayscaleObservation,
    "HumanRendering": lambda env: vector.HumanRendering(env),  # noqa: PLW0108
    "JaxToNumpy": lambda env: vector.JaxToNumpy(converted("jax.numpy", env)),
    "JaxToTorch": lambda env: vector.JaxToTorch(converted("jax.numpy", env)),
    "NormalizeObservation": lambda env: vector.NormalizeObservation(floats(env)),
    "NormalizeReward": vector.NormalizeReward,
    "NumpyToTorch": lambda env: vector.NumpyToTorch(env),  # noqa: PLW0108
    "RecordEpisodeStatistics": vector.RecordEpisodeStatistics,
    "RecordVideo": lambda env: vector.RecordVideo(env, "videos", episode_trigger=lambda _: False),
    "RescaleAction": partial(vector.RescaleAction, min_action=-2.0, max_action=4.0),
    "RescaleObservation": lambda env: vector.RescaleObservation(floats(env), -1.0, 1.0),
    "ReshapeObservation": partial(vector.ReshapeObservation, shape=(4, 3)),
    "ResizeObservation": partial(vector.ResizeObservation, shape=(4, 4)),
    "TransformAction": partial(vector.TransformAction, func=lambda actions: -actions),
    "TransformObservation": partial(vector.TransformObservation, func=lambda obs: obs // 2),
    "TransformReward": partial(vector.TransformReward, func=lambda rewards: rewards + 1),
    "VectorizeTransformAction": partial(
        vector.VectorizeTransformAction, wrapper=gym.wrappers.ClipAction
    ),
    "VectorizeTransformObservation": floats,
    "VectorizeTransformReward": partial(
        vector.VectorizeTransformReward, wrapper=gym.wrappers.TransformReward, func=lambda r: -r
    ),
}
MIX_THE_ENVIRONMENTS = ("NormalizeObservation", "NormalizeReward")


@pytest.fixture(autouse=True)
def no_screen(monkeypatch, tmp_path):
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    monkeypatch.chdir(tmp_path)


def walks(lengths, mode=NEXT_STEP, kind=SyncVectorEnv, **options):
    return kind([partial(Walk, length, **options) for length in lengths], autoreset_mode=mode)


def action_at(count):
    return np.sin(np.asarray(count, np.float32) + 1).reshape(-1, 1)


def arrays(value):
    return tree.map_leaves(lambda leaf: np.array(to_numpy(leaf)), value)


def alone(env, mode, to_actions=np.asarray):
    """Each environment's transitions, from the loop that Gymnasium documents for the mode."""
    rows = [[] for _ in range(env.num_envs)]
    obs, is_resetting = arrays(env.reset()[0]), np.zeros(env.num_envs, bool)
    while min(map(len, rows)) < STEPS:
        *results, info = env.step(to_actions(action_at([len(each) for each in rows])))
        after, reward, terminated, truncated = map(arrays, results)
        ended = terminated | truncated
        for i in np.flatnonzero(~is_resetting):
            final = tree.take(after, i)
            if mode == SAME_STEP and ended[i]:
                final = info[i]["final_obs"] if isinstance(info, list) else info["final_obs"][i]
            outcome = np.float32(reward[i]), terminated[i], truncated[i]
            rows[i].append((tree.take(obs, i), arrays(final), *outcome))
        obs, is_resetting = after, ended & (mode == NEXT_STEP)
        if mode == DISABLED and ended.any():
            obs = arrays(env.reset(options={"reset_mask": ended})[0])
    return [each[:STEPS] for each in rows]


def through_keelrl(env, steps=STEPS):
    batch = on_host(make_env(env))
    obs, rows = batch.reset(), [[] for _ in range(env.num_envs)]
    for count in range(steps):
        step = batch.step(action_at([count] * env.num_envs))
        for i, each in enumerate(rows):
            outcome = step.reward[i], step.terminated[i], step.truncated[i]
            each.append((tree.take(obs, i), tree.take(step.final_obs, i), *outcome))
        obs = step.obs
    return rows


def test_no_wrapper_of_gymnasiums_is_left_out():
    assert set(vector.__all__) <= WRAPPERS.keys()


@pytest.mark.parametrize("mode", AutoresetMode, ids=lambda mode: mode.value)
@pytest.mark.parametrize("name", sorted(set(vector.__all__) & WRAPPERS.keys()))
def test_a_wrapper_gives_the_transitions_that_it_gives_under_gymnasium(name, mode):
    def wrapped(lengths, **options):
        return WRAPPERS[name](
            walks(lengths, mode, is_nested=name == "FilterObservation", **options)
        )

    to_actions = import_module("torch").as_tensor if "Torch" in name else np.asarray
    # Environments that end apart drift apart in next-step mode, which changes shared statistics.
    lengths = [3, 3, 3] if name in MIX_THE_ENVIRONMENTS and mode == NEXT_STEP else [1, 2, 5]
    try:
        expected = alone(theirs := wrapped(lengths), mode, to_actions)
    except (ImportError, gym.error.DependencyNotInstalled) as error:
        pytest.skip(f"{name} needs another package: {error}")
    except Exception as error:
        if mode == NEXT_STEP:
            raise
        pytest.skip(f"Gymnasium does not support {name} in this mode: {error!r}")
    ours = wrapped(lengths, reuses=True)
    np.testing.assert_equal(through_keelrl(ours), expected)
    for own, other in zip(ours.unwrapped.envs, theirs.unwrapped.envs, strict=True):
        shared = min(len(own.calls), len(other.calls))
        assert shared > STEPS
        assert own.calls[:shared] == other.calls[:shared]
    assert not {"step", "reset"} & vars(ours.unwrapped).keys()


def counters(mode=NEXT_STEP):
    return SyncVectorEnv([partial(Counter, 2), partial(Counter, 5)], autoreset_mode=mode)


def play(env, steps=5, **options):
    batch = make_env(env, **options)
    batch.reset(seed=0)
    return [batch.step([0, 0]) for _ in range(steps)]


@pytest.mark.parametrize("mode", [NEXT_STEP, DISABLED])
def test_one_episodes_end_leaves_the_statistics_of_the_others(mode):
    paid_more = vector.TransformReward(counters(mode), lambda rewards: rewards + 1)
    env = vector.RecordEpisodeStatistics(paid_more)
    steps = play(env, info_keys=["episode"])
    assert (list(env.length_queue), list(env.return_queue)) == ([2, 2, 5], [4, 4, 10])
    assert steps[4].info["episode"][1]["l"] == 5


def test_normalized_observations_are_each_counted_once():
    env = vector.NormalizeObservation(counters())
    steps = play(env)
    assert [i for i, step in enumerate(steps, 1) if step.truncated.any()] == [2, 4, 5]
    seen = [*range(3), *range(3), *range(2), *range(6), 0]
    measured = env.obs_rms.count, env.obs_rms.mean[0], env.obs_rms.var[0]
    assert measured == pytest.approx((len(seen), np.mean(seen), np.var(seen)), rel=1e-3)


def test_a_reset_does_not_discount_the_returns_of_the_others():
    env = vector.NormalizeReward(counters(), gamma=0.5)
    play(env, steps=4)
    assert env.accumulated_reward[1] == 1 + 0.5 + 0.25 + 0.125


@pytest.mark.parametrize("mode", AutoresetMode, ids=lambda mode: mode.value)
def test_a_video_has_the_frames_that_it_has_under_gymnasium(mode):
    pytest.importorskip("moviepy")
    if not hasattr(vector, "RecordVideo"):
        pytest.skip("an older Gymnasium")

    def frames(run):
        options = {"record_first_only": True, "step_trigger": lambda step: step == 0}
        env = vector.RecordVideo(walks([5, 2], mode), "videos", video_length=100, **options)
        run(env)
        recorded, env.recorded_frames = env.recorded_frames, []
        return [frame[0, 0, 0] for frame in recorded[:STEPS]]

    assert frames(through_keelrl) == frames(partial(alone, mode=mode))


def stacked(env):
    env = vector.RescaleAction(vector.FlattenObservation(floats(env)), -2.0, 4.0)
    return vector.RecordEpisodeStatistics(vector.ClipReward(env, 0, 2))


@pytest.mark.parametrize(
    ("mode", "shared_memory"),
    [
        (NEXT_STEP, False),
        (SAME_STEP, True),
        pytest.param(NEXT_STEP, True, marks=pytest.mark.slow),
        pytest.param(SAME_STEP, False, marks=pytest.mark.slow),
        pytest.param(DISABLED, True, marks=pytest.mark.slow),
        pytest.param(DISABLED, False, marks=pytest.mark.slow),
    ],
)
def test_a_stack_of_wrappers_over_processes(mode, shared_memory):
    wrap = vector.RecordEpisodeStatistics if mode == SAME_STEP else stacked
    pool = partial(AsyncVectorEnv, shared_memory=shared_memory, context="spawn")
    ours = wrap(walks([2, 5], mode, pool, reuses=True))
    try:
        np.testing.assert_equal(through_keelrl(ours), alone(wrap(walks([2, 5], mode)), mode))
    finally:
        ours.close()


def test_gymnasiums_numpy_cartpole_gives_only_real_transitions():
    env = vector.RecordEpisodeStatistics(gym.make_vec("CartPole-v1", 2, "vector_entry_point"))
    steps = play(env, steps=40)
    ends = [np.flatnonzero([step.terminated[i] for step in steps]) for i in range(2)]
    assert not np.array_equal(*ends)
    assert sorted(env.length_queue) == sorted(n for e in ends for n in np.diff(e, prepend=-1))
    for before, step in zip(steps, steps[1:], strict=False):  # noqa: RUF007
        assert step.reward.tolist() == [1, 1]
        position = before.obs[:, 0] + 0.02 * before.obs[:, 1]
        np.testing.assert_allclose(step.final_obs[:, 0], position, atol=1e-6)


class Sums(VectorWrapper):
    """A user's own wrapper for next-step mode, which shows the sum of an episode's observations."""

    def reset(self, *, seed=None, options=None):
        assert options is None
        obs, info = super().reset(seed=seed)
        self.total, self.has_ended = obs.copy(), np.zeros(self.num_envs, bool)
        return obs, info

    def step(self, actions):
        obs, reward, terminated, truncated, info = super().step(actions)
        self.total[self.has_ended] = 0
        self.total += obs
        self.has_ended = terminated | truncated
        return self.total, reward, terminated, truncated, info


def test_a_users_wrapper_keeps_its_state_for_each_environment():
    sums = np.array([step.final_obs[:, 0] for step in play(Sums(counters()))])
    assert sums.T.tolist() == [[1, 3, 1, 3, 1], [1, 3, 6, 10, 15]]


def test_a_users_wrapper_with_one_history_for_the_whole_batch_is_pointed_out():
    class Remembers(VectorWrapper):
        def step(self, actions):
            self.history.append(result := super().step(actions))
            return result

    env = Remembers(counters())
    env.history = [None] * 3
    with pytest.warns(RuntimeWarning, match=r"Remembers\.history.*wrap each single environment"):
        play(env)


def test_a_same_step_wrapper_that_forgets_the_final_observation_is_applied_to_it():
    class Doubles(VectorWrapper):
        def step(self, actions):
            obs, *rest = super().step(actions)
            return 2 * obs, *rest

    steps = play(Doubles(counters(SAME_STEP)), steps=2)
    assert (steps[1].final_obs.ravel().tolist(), steps[1].obs.ravel().tolist()) == ([4, 4], [0, 4])


def restarting(options):
    return (options or {}).get("reset_mask", True)


class PaysItsAge(gym.vector.VectorWrapper):
    age = np.zeros(2)

    def reset(self, *, seed=None, options=None):
        self.age = np.where(restarting(options), 0, self.age)
        return self.env.reset(seed=seed, options=options)

    def step(self, actions):
        obs, _, *others = self.env.step(actions)
        self.age = self.age + 1
        return obs, self.age, *others


def test_a_wrapper_that_reads_the_mask_through_a_helper_gets_it():
    env = make_env(PaysItsAge(SyncVectorEnv([lambda: Counter(2), lambda: Counter(5)])))
    env.reset(seed=0)
    assert [env.step([0, 0]).reward[0] for _ in range(6)] == [1, 2, 1, 2, 1, 2]
