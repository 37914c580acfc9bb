"""TorchRL's own classes, on the CPU."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from device_stand_in import MPS, device_stand_in

from keelrl import make_env, tree
from keelrl.envs import EnvSource, check_env
from keelrl.envs._base import EnvWarning
from keelrl.specs import Box, Composite, Discrete, MultiBinary, MultiDiscrete

envs = pytest.importorskip("torchrl.envs")
data = pytest.importorskip("torchrl.data")
TensorDict = pytest.importorskip("tensordict").TensorDict

pytestmark = pytest.mark.filterwarnings("error::keelrl.envs._base.EnvWarning")


class Counter(envs.EnvBase):
    """Observes its step index in one reused tensor, pays 1, and raises `flag` after `length`."""

    def __init__(self, batch=(2,), length=3, flag="truncated", action=None, **extra_obs):
        super().__init__(batch_size=batch)
        self.length, self.flag, self.extra_obs = torch.tensor(length), flag, extra_obs
        self.count, self.over = torch.zeros(*batch, 1), torch.zeros(*batch, 1, dtype=torch.bool)
        observed = data.Composite(observation=data.Unbounded(1), **extra_obs)
        self.observation_spec = observed.expand(batch)
        action = action or data.Bounded(-1, 1, (1,))
        self.action_spec = action.expand((*batch, *action.shape))
        self.reward_spec = data.Unbounded((*batch, 1))
        flags = {name: data.Binary(1, dtype=torch.bool) for name in {"done", flag}}
        self.done_spec = data.Composite(flags).expand(batch)

    def observe(self):
        return self.observation_spec.zero().set("observation", self.count)

    def _reset(self, tensordict):
        self.count *= ~tensordict.get("_reset", torch.tensor(True)) if tensordict is not None else 0
        self.over.zero_()
        return self.observe()

    def _step(self, tensordict):
        self.given = tensordict.select(*self.action_keys).clone()
        self.count += 1
        self.over.copy_(self.count >= self.length)
        outcome = {"reward": torch.ones_like(self.count), "done": self.over, self.flag: self.over}
        if self.flag == "truncated":
            outcome["terminated"] = torch.zeros_like(self.over)
        return self.observe().update(outcome)

    def _set_seed(self, seed):
        self.seeded_with = seed


class Team(envs.EnvBase):
    """Agent i of 2 sees the step index + 10 i, and is paid its action. Episodes have 3 steps."""

    def __init__(self, group_has_axis=True, first_ends_at=None):
        super().__init__(batch_size=(3,))
        self.first_ends_at, self.count = first_ends_at, torch.zeros(3, 1)
        shape = (3, 2) if group_has_axis else (3,)

        def group(**specs):
            return data.Composite(team=data.Composite(specs, shape=shape), shape=(3,))

        observed = group(observation=data.Unbounded((3, 2, 1)))
        observed["state"] = data.Unbounded((3, 1))
        self.observation_spec = observed
        self.action_spec = group(action=data.Categorical(5, (3, 2)))
        self.reward_spec = group(reward=data.Unbounded((3, 2, 1)))
        flags = group(done=data.Binary(1, (3, 2, 1), dtype=torch.bool))
        flags = flags if first_ends_at else data.Composite(shape=(3,))
        flags["done"] = data.Binary(1, (3, 1), dtype=torch.bool)
        self.done_spec = flags

    def observe(self):
        seen = self.observation_spec.zero().set("state", self.count + 100)
        return seen.set(("team", "observation"), torch.stack([self.count, self.count + 10], 1))

    def _reset(self, tensordict):
        self.count = torch.zeros(3, 1)
        return self.observe()

    def _step(self, tensordict):
        self.count = self.count + 1
        result = self.observe().set("done", self.count >= 3)
        if self.first_ends_at:
            ends = torch.stack([self.count >= self.first_ends_at, self.count >= 3], 1)
            result["team", "done"] = ends
        return result.set(("team", "reward"), tensordict["team", "action"][..., None].float())

    def _set_seed(self, seed):
        pass


def play(env, count, actions=None):
    env.reset(seed=0)
    return [env.step(actions or env.action_spec.zeros(env.num_envs)) for _ in range(count)]


@pytest.mark.parametrize(("batch", "num_envs"), [((), 1), ((1,), 1), ((2,), 2), ((2, 3), 6)])
def test_a_counter_in_reused_tensors_keeps_its_last_observation(batch, num_envs):
    env = make_env(lambda: Counter(batch))
    steps = play(env, 4)
    assert (env.num_envs, env.device, env.obs_spec.shape) == (num_envs, torch.device("cpu"), (1,))
    assert [step.obs[-1, 0] for step in steps] == [1, 2, 0, 1]
    assert [step.final_obs[-1, 0] for step in steps] == [1, 2, 3, 1]
    assert [step.truncated[-1] for step in steps] == [False, False, True, False]
    assert steps[2].reward.shape == steps[2].terminated.shape == (num_envs,)
    assert not steps[2].terminated.any()
    assert env._simulator.is_only_instance


def test_a_factory_of_unbatched_environments_makes_a_batch():
    def make():
        return envs.TransformedEnv(Counter(batch=()), envs.StepCounter(step_count_key="age"))

    with make_env(make, num_envs=3) as env:
        step = play(env, 3)[-1]
        assert (step.obs.tolist(), step.final_obs.tolist()) == ([[0]] * 3, [[3]] * 3)
        assert len(set(env.call("seeded_with"))) == 3


def test_only_the_environment_that_ended_is_reset():
    step = play(make_env(Counter(length=[[2], [5]])), 2)[-1]
    assert (step.obs.tolist(), step.final_obs.tolist()) == ([[0], [2]], [[2], [2]])


def test_done_alone_is_a_termination():
    step = play(make_env(Counter(flag="done")), 3)[-1]
    assert (step.terminated.tolist(), step.truncated.tolist()) == ([1, 1], [0, 0])


def test_done_that_is_not_terminated_is_a_truncation():
    limit = envs.StepCounter(2, truncated_key="time_out")
    step = play(make_env(envs.TransformedEnv(Counter(length=9, flag="done"), limit)), 2)[-1]
    assert (step.terminated.tolist(), step.truncated.tolist()) == ([0, 0], [1, 1])


def test_a_flag_at_which_torchrl_does_not_reset_ends_no_episode():
    limit = envs.StepCounter(2, update_done=False)
    steps = play(make_env(envs.TransformedEnv(Counter(flag="done"), limit)), 3)
    assert [step.obs[0] for step in steps] == [1, 2, 0]
    assert [step.terminated[0] | step.truncated[0] for step in steps] == [False, False, True]


def test_a_class_that_takes_num_envs_is_told_it():
    class Sized(Counter):
        def __init__(self, length, num_envs=2):
            super().__init__((num_envs,), length)

    assert make_env(partial(Sized, 3), num_envs=5).num_envs == 5


def test_what_a_gym_env_reads_from_info_is_no_observation():
    class Reporting(gym.Wrapper):
        def step(self, action):
            return *self.env.step(action)[:4], {"cost": np.float32(2)}

    simulator = envs.GymWrapper(Reporting(gym.make("CartPole-v1")))
    simulator.set_info_dict_reader(envs.default_info_dict_reader(["cost"]))
    env = make_env(simulator, info_keys=["cost"])
    assert (env.obs_spec.shape, play(env, 1)[0].info["cost"].tolist()) == ((4,), [2])


def test_what_transforms_keep_track_of_is_info_and_no_observation():
    counted = envs.StepCounter(2, step_count_key="age")
    primer = envs.TensorDictPrimer(memory=data.Unbounded(4), expand_specs=True)
    unseen = envs.TrajCounter("run"), envs.Timer(), primer
    transforms = envs.Compose(counted, envs.RewardSum(), envs.InitTracker(), *unseen)
    simulator = envs.TransformedEnv(Counter(length=9, flag="done"), transforms)
    env = make_env(simulator, info_keys=["episode_reward", "age"])
    steps = play(env, 3)
    assert isinstance(env.obs_spec, Box)
    assert [step.truncated[0] for step in steps] == [False, True, False]
    assert not steps[1].terminated.any()
    assert [step.info["episode_reward"][0] for step in steps] == [1, 2, 1]
    assert steps[1].info["age"].tolist() == [2, 2]


def test_a_transform_changes_the_last_observation_too():
    scaled = envs.ObservationNorm(loc=1.0, scale=2.0, in_keys=["observation"])
    step = play(make_env(envs.TransformedEnv(Counter(), scaled)), 3)[-1]
    assert (step.obs[0], step.final_obs[0]) == (1, 7)


def test_nested_observations_keep_their_keys_and_bounds():
    arm = data.Composite(angle=data.Bounded(-2, 2, (3,)), gear=data.Categorical(4))
    extras = {"arm": arm, "info": data.Composite(cost=data.Unbounded(1))}
    env = make_env(
        Counter(action=data.OneHot(3), action_mask=data.Binary(3), **extras), masked=True
    )
    assert env.obs_spec == Composite(
        observation=Box(-float("inf"), float("inf"), (1,)),
        arm=Composite(angle=Box(-2, 2, (3,)), gear=Discrete(4)),
        action_mask=MultiBinary(3),
    )
    assert play(env, 1)[0].obs["arm"]["angle"].shape == (2, 3)


ACTIONS = {
    "one-hot": (lambda: data.OneHot(3), Discrete(3), 2, [0, 0, 1]),
    "categorical": (lambda: data.Categorical(3), Discrete(3), 2, 2),
    "categorical column": (lambda: data.Categorical(3, (1,)), Discrete(3), 2, [2]),
    "multi": (lambda: data.MultiCategorical([2, 3]), MultiDiscrete([2, 3]), [1, 2], [1, 2]),
    "multi one-hot": (
        lambda: data.MultiOneHot([2, 3]),
        MultiDiscrete([2, 3]),
        [1, 0],
        [0, 1, 1, 0, 0],
    ),
    "binary": (lambda: data.Binary(2), MultiBinary(2), [1, 0], [1, 0]),
    "integers": (lambda: data.Bounded(1, 3, (1,), dtype=torch.long), Discrete(3, start=1), 3, [3]),
}


@pytest.mark.parametrize(("theirs", "ours", "action", "given"), ACTIONS.values(), ids=ACTIONS)
def test_actions_arrive_in_the_form_of_their_spec(theirs, ours, action, given):
    simulator = Counter(action=theirs())
    env = make_env(simulator)
    play(env, 1, [action] * 2)
    assert (env.action_spec, simulator.given["action"].tolist()) == (ours, [given] * 2)
    assert simulator.full_action_spec.is_in(simulator.given)


def test_several_actions_are_a_dict():
    simulator = Counter(action=data.Composite(gear=data.OneHot(2), push=data.Bounded(-1, 1, (1,))))
    play(make_env(simulator), 1, {"gear": [1, 0], "push": [[0.5], [1]]})
    assert simulator.given["gear"].tolist() == [[0, 1], [1, 0]]
    assert simulator.given["push"].tolist() == [[0.5], [1]]


def test_a_mask_that_does_not_fit_is_refused():
    with pytest.raises(ValueError, match="does not fit the actions"):
        make_env(Counter(action=data.OneHot(3), action_mask=data.Binary(4)))


def test_a_simulator_that_resets_itself_has_no_last_observation():
    class Resetting(Counter):
        def _step(self, tensordict):
            result = super()._step(tensordict).clone()
            self.count *= ~self.over
            return result.set("observation", self.count.clone())

    with pytest.warns(EnvWarning, match="observation before"):
        step = play(make_env(Resetting(auto_reset=True)), 3)[-1]
    assert (step.obs[0], step.final_obs[0]) == (0, 2)


@pytest.mark.parametrize("group_has_axis", [True, False])
def test_a_group_becomes_agents(group_has_axis):
    env = EnvSource.of(Team(group_has_axis)).adapted(state=True).make()
    step = play(env, 3, {"team_0": [1] * 3, "team_1": [4] * 3})[-1]
    assert (env.agents, env.action_spec["team_1"]) == (("team_0", "team_1"), Discrete(5))
    assert (env._simulator.is_in_lockstep, step.reward[0]) == (True, 2.5)
    assert tree.map_leaves(lambda leaf: leaf[0].tolist(), step.final_obs) == {
        "observations": {"team_0": [3], "team_1": [13]},
        "state": [103],
        "acts": [0, 0],
        "reward": [1, 4],
        "terminated": [1, 1],
        "truncated": [0, 0],
    }
    assert step.obs["acts"].all()


def test_an_agent_that_ends_early_waits_for_the_reset():
    env = make_env(Team(first_ends_at=1))
    steps = play(env, 4, {"team_0": [1] * 3, "team_1": [1] * 3})
    final = {k: [s.final_obs[k][0].tolist() for s in steps] for k in ("terminated", "reward")}
    assert not env._simulator.is_in_lockstep
    assert final["terminated"] == [[1, 0], [0, 0], [0, 1], [1, 0]]
    assert final["reward"] == [[1, 1], [0, 1], [0, 1], [1, 1]]
    assert [step.obs["acts"][0].tolist() for step in steps] == [[0, 1], [0, 1], [1, 1], [0, 1]]


def test_only_torchrl_itself_waits_for_the_device(monkeypatch):
    monkeypatch.setattr("device_stand_in._LACKING", ())  # tensordict clones with _foreach_add
    with device_stand_in() as device:
        simulator = Counter(action=data.OneHot(3))
        for name in ("count", "over", "length"):
            setattr(simulator, name, getattr(simulator, name).to(MPS))
        env = make_env(simulator.to(MPS), info_keys=["observation"])
        env.reset()
        actions = torch.zeros(2, dtype=torch.long, device=MPS)
        device.waits.clear()
        steps = [env.step(actions) for _ in range(4)]
        assert [wait for wait in device.waits if "keelrl" in wait] == []
        assert (steps[2].final_obs.device, steps[2].final_obs.tolist()) == (MPS, [[3], [3]])


def test_seeding_calling_and_checking():
    env = make_env(Counter)
    env.reset(seed=1)
    first = env.call("seeded_with")
    env.reset(seed=2)
    assert first != env.call("seeded_with")
    check_env(Counter, steps=7)
    with pytest.raises(ValueError, match="Leave workers and Ray out"):
        make_env(Counter(), workers=1)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["SerialEnv", "ParallelEnv"])
def test_gymnasium_in_torchrls_batches_passes_the_check(kind):
    def make():
        return envs.TransformedEnv(envs.GymEnv("CartPole-v1"), envs.StepCounter(20))

    with make_env(getattr(envs, kind)(2, make)) as env:
        assert (env.obs_spec.shape, env.action_spec) == ((4,), Discrete(2))
        check_env(env, steps=50)
