"""Isaac Lab, rsl_rl and vector environments of tensors, through stand-ins."""

import sys
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from device_stand_in import MPS, device_stand_in
from gymnasium.vector import SyncVectorEnv
from gymnasium.wrappers import vector as wrappers
from simulators import IsaacCounter, IsaacLab, IsaacPair, IsaacReach, RslRlCounter, TensorCounters
from toys import Counter, Thrifty

from keelrl import make_env, tree
from keelrl.envs import EnvSource, check_env
from keelrl.envs._base import EnvWarning, Simulator
from keelrl.errors import EnvError
from keelrl.specs import Box, Discrete

pytestmark = pytest.mark.filterwarnings("error::keelrl.envs._base.EnvWarning")


@pytest.fixture(autouse=True)
def no_live_simulator():
    IsaacLab.live, IsaacLab.made = None, 0
    yield
    IsaacLab.live = None


def zero_actions(env):
    return tree.map_leaves(
        lambda zeros: torch.as_tensor(zeros, device=env.device), env.action_spec.zeros(env.num_envs)
    )


def play(env, count):
    env.reset(seed=0)
    return [env.step(zero_actions(env)) for _ in range(count)]


def counts(obs):
    return (obs["policy"] if isinstance(obs, dict) else obs)[:, 0]


def targets(step):
    """One-step targets, with a discount of 0.5 and V(s) = s + 10."""
    return (step.reward + 0.5 * ~step.terminated * (counts(step.final_obs) + 10)).tolist()


COUNTERS = {
    "Isaac Lab": IsaacCounter,
    "wrapped Isaac Lab": lambda **options: gym.wrappers.OrderEnforcing(IsaacCounter(**options)),
    "rsl_rl": RslRlCounter,
    "same step": TensorCounters,
    "final_observation": partial(TensorCounters, key="final_observation"),
}
ON_THE_HOST = {
    "next step": partial(TensorCounters, mode="NextStep"),
    "disabled": partial(TensorCounters, mode="Disabled"),
    "undeclared": partial(TensorCounters, mode=None),
    "wrapped": lambda: gym.vector.VectorWrapper(TensorCounters()),
}
WITHOUT_FINAL_OBS = {
    "Isaac Lab": partial(IsaacCounter, has_final_obs=False),
    "rsl_rl": partial(RslRlCounter, has_final_obs=False),
    "same step": partial(TensorCounters, key=None),
    "overwritten": partial(TensorCounters, keep=lambda buffer: buffer),
}


def each(makers):
    return pytest.mark.parametrize("make", makers.values(), ids=makers)


@each(COUNTERS | ON_THE_HOST)
def test_a_counter_in_reused_tensors_gives_steps_that_the_caller_owns(make):
    env = make_env(make)
    first = env.reset(seed=0)
    steps = [env.step(zero_actions(env)) for _ in range(4)]
    assert (env.device, env.num_envs) == (torch.device("cpu"), 2)
    assert [counts(obs)[0] for obs in (first, *(step.obs for step in steps))] == [0, 1, 2, 0, 1]
    assert [counts(step.final_obs)[0] for step in steps] == [1, 2, 3, 1]
    assert [step.truncated[0] for step in steps] == [False, False, True, False]
    assert (steps[0].reward.dtype, steps[0].terminated.dtype) == (torch.float32, torch.bool)
    assert targets(steps[2]) == [7.5, 7.5]


@each(WITHOUT_FINAL_OBS | {"overwritten rows": partial(TensorCounters, keep=list)})
def test_without_a_final_observation_the_one_before_is_valued_with_one_warning(make):
    env = make_env(make)
    counts(play(env, 2)[-1].obs).fill_(-5)  # the caller's to change
    with pytest.warns(EnvWarning, match="observation before") as caught:
        steps = [env.step(zero_actions(env)) for _ in range(4)]
    assert targets(steps[0]) == targets(steps[3]) == [7, 7]
    assert len(caught) == 1
    env.close()


class WithSharedEntry(TensorCounters):
    """Both observations hold one tensor, which is a constant or else the counter itself."""

    number = TensorCounters.single_observation_space
    single_observation_space = gym.spaces.Dict(policy=number, shared=number)

    def __init__(self, is_constant):
        super().__init__(keep=lambda count: self.seen(count.clone()))
        self.shared = torch.full((2, 1), 9.0) if is_constant else self.count

    def seen(self, count):
        return {"policy": count, "shared": self.shared}

    def reset(self, **options):
        return self.seen(super().reset(**options)[0]), {}

    def step(self, actions):
        count, *rest = super().step(actions)
        return self.seen(count), *rest


def test_a_constant_need_not_be_copied_into_the_final_observation():
    final = play(make_env(WithSharedEntry(is_constant=True)), 3)[-1].final_obs
    assert (final["policy"][0], final["shared"][0]) == (3, 9)


def test_only_the_overwritten_entry_is_taken_from_the_observation_before():
    with pytest.warns(EnvWarning, match="overwrites the last observation"):
        final = play(make_env(WithSharedEntry(is_constant=False)), 3)[-1].final_obs
    assert (final["policy"][0], final["shared"][0]) == (3, 2)


def test_a_final_observation_beside_the_new_one_in_one_buffer_is_used():
    simulator, buffer = TensorCounters(), torch.zeros(2, 2)
    simulator.count, simulator.keep = buffer[:, :1], buffer[:, 1:].copy_
    assert targets(play(make_env(simulator), 3)[-1]) == [7.5, 7.5]


def test_the_live_state_as_the_final_observation_is_noticed_behind_a_copy():
    class Copying(TensorCounters):
        def step(self, actions):
            obs, *rest = super().step(actions)
            return obs.clone(), *rest

    with pytest.warns(EnvWarning, match="seems to overwrite"):
        play(make_env(Copying(keep=lambda buffer: buffer)), 3)
    assert targets(play(make_env(Copying(keep=torch.zeros(2, 1).copy_)), 3)[-1]) == [7.5, 7.5]


def test_the_check_lists_a_simulator_that_never_resets_itself():
    class Endless(IsaacCounter):
        def reset_rows(self, rows):
            pass

    with pytest.raises(EnvError, match="seems not to reset itself"):
        check_env(partial(Endless, has_final_obs=False), steps=5)


def test_a_task_with_resets_of_its_own_keeps_its_setting():
    class Direct(IsaacCounter):
        _reset_envs_from_buffer = None

    class ByMask(Direct):
        _reset_envs_from_buffer = None

    for task, is_switched_on in ((Direct, True), (ByMask, False)):
        with make_env(task):
            assert IsaacLab.live.cfg.compute_final_obs is is_switched_on


@pytest.mark.parametrize("finish", ["_settle", "reset", "close"])
def test_after_a_collector_has_taken_over_the_warning_waits(finish):
    env = make_env(IsaacCounter(has_final_obs=False))
    env._settle()
    play(env, 4)
    with pytest.warns(EnvWarning, match="compute_final_obs"):
        getattr(env, finish)()


def test_episodes_that_only_terminate_need_no_final_observation():
    with make_env(TensorCounters(key=None, ending="terminated")) as env:
        assert targets(play(env, 3)[-1]) == [1, 1]


@each(COUNTERS | {f"{name}, no final": make for name, make in WITHOUT_FINAL_OBS.items()})
def test_no_step_waits_for_the_device(make):
    with device_stand_in() as device:
        env = EnvSource.of(make(device="mps")).make(frame_stack=2)
        env.reset(seed=0)
        actions = zero_actions(env)
        with device.no_waiting():
            steps = [env.step(actions) for _ in range(4)]
        assert env.device == steps[0].reward.device == MPS
        assert counts(steps[2].final_obs).tolist() == [[2], [2]]  # the older frame
        assert counts(steps[2].obs).tolist() == [[0], [0]]


def test_dones_and_time_outs_give_the_targets_of_the_known_answer():
    simulator = RslRlCounter(length=(1, 1, 9), is_time_out=(1, 0, 0))
    env = make_env(simulator)
    env.reset()
    simulator.count -= 1  # so that every step leads to 0
    simulator.length -= 1
    step = env.step(zero_actions(env))
    assert (step.terminated.tolist(), step.truncated.tolist()) == ([0, 1, 0], [1, 0, 0])
    assert targets(step) == [6, 1, 6]


def test_a_vec_env_without_a_reset_says_that_its_episodes_go_on():
    env = make_env(RslRlCounter())
    play(env, 1)
    with pytest.warns(EnvWarning, match="no reset method"):
        assert counts(env.reset()).tolist() == [1, 1]


def test_an_older_vec_env_has_its_groups_in_the_extras():
    class Older(RslRlCounter):
        def get_observations(self):
            return self.count, {"observations": {"critic": self.count + 100}}

        def step(self, actions):
            (obs, groups), *rest, extras = super().step(actions)
            return obs, *rest, extras | groups

    env = make_env(Older(has_final_obs=False))
    assert play(env, 1)[0].obs["critic"].tolist() == [[101], [101]]
    assert env._simulator.critic_keys == ("critic",)


def test_terminated_and_truncated_at_once_is_not_bootstrapped():
    assert targets(play(make_env(IsaacCounter(ending="both")), 3)[-1]) == [1, 1]


def test_the_time_limit_of_a_finite_horizon_is_a_termination():
    simulator = IsaacCounter()
    simulator.cfg.is_finite_horizon = True
    assert targets(play(make_env(simulator), 3)[-1]) == [1, 1]


def test_groups_are_kept_and_the_critics_is_marked():
    env = make_env(partial(IsaacCounter, length=(2, 3), critic=True))
    assert env._simulator == Simulator(critic_keys=("critic",), is_only_instance=True)
    step = play(env, 2)[-1]
    assert step.obs["critic"].tolist() == [[100], [102]]
    assert step.final_obs["critic"].tolist() == [[102], [102]]


@pytest.mark.parametrize("batched", [True, False])
def test_spaces_may_be_the_batchs_or_one_environments(batched):
    simulator = IsaacReach(num_envs=2)
    if not batched:
        simulator.observation_space = simulator.single_observation_space
        simulator.action_space = simulator.single_action_space
    del simulator.single_observation_space, simulator.single_action_space
    env = make_env(simulator)
    assert (env.obs_spec["critic"].shape, env.action_spec) == ((3,), Box(-1, 1, (2,)))


def test_a_discrete_action_is_a_column_where_the_simulator_keeps_it_so():
    simulator = IsaacCounter()
    simulator.single_action_space, simulator.actions = gym.spaces.Discrete(3), simulator.zeros(1)
    env = make_env(simulator)
    env.reset()
    env.step([2, 1])
    assert (env.action_spec, simulator.last_action.tolist()) == (Discrete(3), [[2], [1]])


CHANGES = {
    "doubled": (lambda obs: {"policy": 2 * obs["policy"]}, 4),
    "picked": (lambda obs: obs["policy"], 2),
    "renamed": (lambda obs: {"state": obs["policy"]}, 2),
    "reshaped": (lambda obs: {"policy": obs["policy"][:, None]}, 2),
}


@pytest.mark.parametrize(("change", "before"), CHANGES.values(), ids=CHANGES)
def test_a_final_observation_that_a_wrapper_has_not_seen_is_not_used(change, before):
    env = make_env(gym.wrappers.TransformObservation(IsaacCounter(), change, None))
    with pytest.warns(EnvWarning, match="a wrapper changes"):
        (final,) = tree.leaves(play(env, 3)[-1].final_obs)
    assert final.flatten().tolist() == [before] * 2


@pytest.mark.parametrize("inner", [RslRlCounter, IsaacPair])
def test_nor_is_it_used_for_a_vec_env_or_for_several_agents(inner):
    class Doubling:
        unwrapped = inner()

        def __getattr__(self, name):
            return getattr(self.unwrapped, name)

        def step(self, actions):
            obs, *rest = self.unwrapped.step(actions)
            return tree.map_leaves(lambda leaf: 2 * leaf, obs), *rest

    with pytest.warns(EnvWarning, match="a wrapper changes"):
        final = play(make_env(Doubling()), 3)[-1].final_obs
    assert tree.leaves(final.get("observations", final))[0].tolist() == [[4], [4]]


def test_a_log_that_is_left_in_the_extras_counts_once():
    class Logging(IsaacCounter):
        def restart(self, rows):
            if rows.any():
                lengths = self.episode_length_buf[rows]
                self.extras["log"] = {"length": lengths, "ends": len(lengths), "name": "text"}

    env = make_env(Logging(length=(4, 7)))
    play(env, 7)
    assert env._settle() == {"length": 5.5, "ends": 1}
    assert env._settle() == {}


def test_logs_and_info_stay_on_the_device():
    class Logging(IsaacCounter):
        def restart(self, rows):
            self.extras.setdefault("log", {"level": 2.0, "gain": self.zeros() + 4})
            self.extras["log"]["count"] = self.episode_length_buf.clone()

    with device_stand_in() as device:
        env = make_env(Logging, num_envs=3, device="mps", info_keys=["count"])
        env.reset()
        actions = zero_actions(env)
        with device.no_waiting():
            steps = [env.step(actions) for _ in range(3)]
        assert steps[-1].info["count"].tolist() == [3, 3, 3]
        assert env._settle() == {"level": 2, "gain": 4, "count": 2}


@each({"same step": TensorCounters} | ON_THE_HOST)
def test_info_is_that_of_the_episode_that_ended(make):
    steps = play(make_env(make, info_keys=["count"]), 4)
    assert [step.info["count"][0] for step in steps] == [1, 2, 3, 1]


@pytest.mark.parametrize("mode", ["SameStep", "NextStep"])
def test_info_that_no_tensor_can_hold_comes_as_an_array(mode):
    class Reporting(TensorCounters):
        def step(self, actions):
            *results, info = super().step(actions)
            for each in filter(None, (info, info.get("final_info"))):
                each |= {"stats": {"count": each["count"]}, "name": np.array(["a", "b"])}
            return *results, info

    steps = play(make_env(Reporting(mode=mode), info_keys=["stats", "name", "count"]), 4)
    assert [step.info["stats"][0] for step in steps] == [{"count": n} for n in (1, 2, 3, 1)]
    assert [step.info["count"][0] for step in steps] == [1, 2, 3, 1]
    assert steps[2].info["name"].tolist() == ["a", "b"]


def test_a_misspelt_info_key_is_noticed():
    with pytest.warns(EnvWarning, match="Did you mean 'count'"):
        play(make_env(IsaacCounter, info_keys=["cuont"]), 1)


def test_only_one_instance_is_ever_made():
    check_env(partial(IsaacReach, num_envs=3), steps=25)
    assert (IsaacLab.made, IsaacLab.live) == (1, None)
    source = EnvSource.of(IsaacCounter)
    with source.open(default_num_envs=8, frame_stack=2, unless_stacked=True) as env:
        assert (env.num_envs, IsaacLab.made) == (2, 2)
    with pytest.raises(ValueError, match="draws no pictures"), source.film():
        pass
    assert (IsaacLab.made, IsaacLab.live) == (3, None)


def test_the_check_lists_a_missing_final_observation():
    with pytest.raises(EnvError, match="no last observation"):
        check_env(partial(IsaacCounter, has_final_obs=False), steps=5)


def test_a_scenarios_name_without_vmas_gives_the_command_that_installs_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "vmas", None)
    with pytest.raises(ImportError, match=r"vmas:navigation needs the vmas extra. Run: .* vmas"):
        make_env("vmas:navigation")


def test_a_simulator_may_come_from_a_file(tmp_path):
    (tmp_path / "task.py").write_text("from simulators import IsaacReach")
    with make_env(f"{tmp_path / 'task.py'}:IsaacReach", num_envs=5) as env:
        assert env.reset()["policy"].shape == (5, 2)


def test_a_seed_repeats_the_starts():
    env = make_env(IsaacReach, num_envs=4)
    first, other, again = (env.reset(seed=seed)["policy"].tolist() for seed in (1, 2, 1))
    assert first == again != other


def test_a_method_is_called_once_for_the_whole_batch():
    env, calls = make_env(COUNTERS["wrapped Isaac Lab"]), []
    IsaacLab.live.set_level = lambda level: calls.append(level) or level
    assert (env.call("set_level", 4), calls) == ([4, 4], [4])
    with pytest.raises(AttributeError, match="no method or attribute 'set_gravity'"):
        env.call("set_gravity")


def test_what_cannot_be_done_is_refused_with_a_remedy():
    with pytest.raises(ValueError, match="Leave workers and Ray out"):
        make_env(RslRlCounter(), workers=1)
    with pytest.raises(ValueError, match="Leave workers and Ray out"):
        EnvSource.of(IsaacCounter).make_shard(range(2), "auto", ())
    with pytest.raises(ValueError, match="factory that takes num_envs"):
        make_env(TensorCounters, num_envs=5)
    with pytest.raises(ValueError, match="put the mask in obs"):
        make_env(TensorCounters, masked=True)
    assert IsaacLab.live is None


@pytest.mark.parametrize("convert", [np.asarray, torch.as_tensor])
def test_a_single_environment_that_has_num_envs_stays_on_the_host(convert):
    class Single(Counter):
        num_envs = 1

        def observe(self):
            return convert(super().observe())

    env = make_env(Single, num_envs=2)
    assert (env.device, type(env.reset())) == (None, np.ndarray)


def test_a_vector_environment_of_arrays_may_have_the_names_of_a_vec_env():
    class Named(SyncVectorEnv):
        num_actions = get_observations = None

    assert type(make_env(Named([Counter] * 2)).reset()) is np.ndarray


def test_a_vector_environment_of_tensors_may_want_arrays():
    class WantsArrays(TensorCounters):
        def step(self, actions):
            return super().step(actions.astype(int))

    assert targets(play(make_env(WantsArrays), 3)[-1]) == [7.5, 7.5]


def test_final_observations_may_come_one_an_environment():
    def keep(count):
        return [row.clone() if row == 2 else None for row in count]

    step = play(make_env(TensorCounters(length=(2, 5), keep=keep)), 2)[-1]
    assert (counts(step.obs).tolist(), counts(step.final_obs).tolist()) == ([0, 2], [2, 2])


def converted(wrapper):
    pytest.importorskip("array_api_compat")
    inner = wrapper(SyncVectorEnv([partial(Counter, 2), partial(Counter, 5)]))
    return inner, make_env(wrappers.NumpyToTorch(inner))


def test_episode_statistics_under_a_conversion_to_tensors_are_whole():
    statistics, env = converted(wrappers.RecordEpisodeStatistics)
    assert isinstance(play(env, 5)[0].obs, torch.Tensor)
    assert list(statistics.length_queue) == [2, 2, 5]


def test_normalized_observations_under_a_conversion_to_tensors_end_in_time():
    steps = play(converted(wrappers.NormalizeObservation)[1], 5)
    assert [i for i, step in enumerate(steps, 1) if step.truncated.any()] == [2, 4, 5]


def test_a_reused_array_under_a_conversion_to_tensors_keeps_its_final_observation():
    class ToTensors(gym.vector.VectorWrapper):  # NumpyToTorch cannot convert final observations
        def reset(self, **options):
            return torch.tensor(self.env.reset(**options)[0]), {}

        def step(self, actions):
            *results, info = self.env.step(actions)
            return *map(torch.tensor, results), info

    simulator = ToTensors(SyncVectorEnv([Thrifty] * 2, autoreset_mode="SameStep"))
    assert counts(play(make_env(simulator), 3)[-1].final_obs).tolist() == [3, 3]


def test_several_agents_give_the_joint_observation_without_waiting():
    with device_stand_in() as device:
        env = make_env(IsaacPair(length=(2, 3), device="mps"))
        env.reset()
        actions = zero_actions(env)
        with device.no_waiting():
            step = [env.step(actions) for _ in range(2)][-1]
        obs, final = (tree.map_leaves(lambda x: x.tolist(), e) for e in (step.obs, step.final_obs))
        assert (env.agents, step.reward.tolist()) == (("b", "a"), [2, 2])
    assert final == {
        "observations": {"a": [[2], [2]], "b": [[12], [12]]},
        "acts": [[0, 0], [1, 1]],
        "reward": [[3, 1], [3, 1]],
        "terminated": [[0, 0], [0, 0]],
        "truncated": [[1, 1], [0, 0]],
    }
    assert obs == final | {
        "observations": {"a": [[0], [2]], "b": [[10], [12]]},
        "acts": [[1, 1], [1, 1]],
        "reward": [[0, 0], [3, 1]],
        "truncated": [[0, 0], [0, 0]],
    }


def test_the_state_of_several_agents_is_added_on_request():
    assert "state" not in make_env(IsaacPair(state_space=1)).reset()
    env = EnvSource.of(IsaacPair(state_space=1)).adapted(state=True).make()
    with pytest.warns(EnvWarning, match="no state from before"), env:
        step = play(env, 3)[-1]
    assert (step.obs["state"][0], step.final_obs["state"][0]) == (100, 102)


def test_an_agent_that_ends_alone_is_reported():
    class Uneven(IsaacPair):
        def terminations(self):
            return super().terminations() | {"a": self.count[:, 0] > 0}

    with pytest.warns(EnvWarning, match="ended before the others"), make_env(Uneven) as env:
        play(env, 1)
