"""The real VMAS, on the CPU: on its own, and through TorchRL."""

import pytest
import torch

from keelrl import make_env, tree
from keelrl.envs import EnvSource, check_env
from keelrl.envs._device.vmas_resets import KNOWN_SCENARIOS, reset_ended
from keelrl.specs import Box, Discrete, MultiDiscrete

vmas = pytest.importorskip("vmas")
core = pytest.importorskip("vmas.simulator.core")

pytestmark = pytest.mark.filterwarnings("error::keelrl.envs._base.EnvWarning")


class Counting(vmas.simulator.scenario.BaseScenario):
    """Agent i sees the step index + 10 i, and is paid i + 1. It is done after `lengths` steps."""

    def make_world(self, batch_dim, device, lengths=(2, 9, 3)):
        world = core.World(batch_dim, device)
        for name in ("b_0", "b_1"):
            world.add_agent(core.Agent(name, collide=False))
        self.count, self.lengths = torch.zeros(batch_dim), torch.tensor(lengths)
        return world

    def reset_world_at(self, env_index=None):
        self.count[... if env_index is None else env_index] = 0

    def post_step(self):
        self.count += 1

    def observation(self, agent):
        return self.count[:, None] + 10 * self.world.agents.index(agent)

    def reward(self, agent):
        return torch.ones_like(self.count) + self.world.agents.index(agent)

    def done(self):
        return self.count >= self.lengths

    def info(self, agent):
        return {"count": self.count}


def counting(**options):
    return vmas.make_env(Counting(), 3, max_steps=3, **options)


def through_torchrl(simulator):
    return pytest.importorskip("torchrl.envs").VmasWrapper(simulator)


def play(env, count):
    env.reset(seed=0)
    return [env.step(env.action_spec.zeros(env.num_envs)) for _ in range(count)]


FORMS = {
    "lists": counting,
    "dicts": lambda: counting(dict_spaces=True),
    "both flags": lambda: counting(terminated_truncated=True),
    "discrete": lambda: counting(continuous_actions=False),
    "TorchRL": lambda: through_torchrl(counting()),
    "TorchRL, discrete": lambda: through_torchrl(counting(continuous_actions=False)),
}


@pytest.mark.parametrize("make", FORMS.values(), ids=FORMS)
def test_a_time_limit_is_told_from_a_termination_and_ended_environments_restart(make):
    env = make_env(make, info_keys=["count"])
    _, second, third = play(env, 3)
    assert (env.agents, env.device) == (("b_0", "b_1"), torch.device("cpu"))
    assert (second.terminated.tolist(), second.truncated.tolist()) == ([1, 0, 0], [0, 0, 0])
    assert (third.terminated.tolist(), third.truncated.tolist()) == ([0, 0, 1], [0, 1, 1])
    assert third.final_obs["observations"]["b_1"].tolist() == [[11], [13], [13]]
    assert third.obs["observations"]["b_1"].tolist() == [[11], [10], [10]]
    assert third.final_obs["truncated"].tolist() == [[0, 0], [1, 1], [1, 1]]
    assert (third.final_obs["reward"].tolist(), third.reward[0]) == ([[1, 2]] * 3, 1.5)
    assert third.info["count"].tolist() == [[1, 1], [3, 3], [3, 3]]
    assert third.obs["acts"].all()


def test_the_old_gym_spaces_become_specs():
    assert make_env(counting()).action_spec["b_0"] == Box(-1, 1, (2,))
    assert make_env(counting(continuous_actions=False)).action_spec["b_0"] == Discrete(9)
    env = make_env(counting(continuous_actions=False, multidiscrete_actions=True))
    assert env.action_spec["b_0"] == MultiDiscrete([3, 3])
    play(env, 1)


@pytest.mark.parametrize("wrap", [lambda simulator: simulator, through_torchrl])
def test_actions_are_clipped_to_the_range_that_vmas_asserts(wrap):
    simulator = counting()
    env = make_env(wrap(simulator))
    env.reset()
    env.step({"b_0": torch.full((3, 2), 7.0), "b_1": torch.full((3, 2), -0.5)})
    assert [agent.action.u[0].tolist() for agent in simulator.agents] == [[1, 1], [-0.5, -0.5]]


def test_a_scenario_has_a_name_that_a_run_can_store():
    source = EnvSource.of("vmas:navigation")
    assert source.name == source.task == "vmas:navigation"
    env = make_env(source.name, num_envs=3, device="cpu")
    assert (env.num_envs, len(env.agents), env.call("max_steps")[0]) == (3, 4, 100)
    assert env.call("agent_radius") == [0.1] * 3
    with pytest.raises(ValueError, match="Did you mean 'navigation'"):
        make_env("vmas:navigaton")
    with pytest.raises(ValueError, match="Leave workers and Ray out"):
        make_env(source.name, num_envs=2, workers=2)


def test_seeding_one_batch_leaves_another_as_it_was():
    env, other = (make_env("vmas:navigation", num_envs=2) for _ in "ab")
    env.reset(seed=1)
    alone = env.reset()
    env.reset(seed=1)
    other.reset(seed=2)
    assert all(map(torch.equal, tree.leaves(alone), tree.leaves(env.reset())))


@pytest.mark.parametrize(
    "name",
    [n if n == "transport" else pytest.param(n, marks=pytest.mark.slow) for n in KNOWN_SCENARIOS],
)
def test_resetting_many_at_once_does_what_resetting_each_does(name):
    ours, theirs = (vmas.make_env(name, 6, seed=0) for _ in "ab")
    actions = ours.get_random_actions()
    ended = torch.tensor([True, False, True, True, False, False])
    for simulator in (ours, theirs):
        simulator.step(actions)
    before = ours.agents[0].state.pos.clone()
    ours.reset_at = None  # so that it cannot be used
    reset_ended(ours, ended)
    assert ours.steps.tolist() == [0, 1, 0, 0, 1, 1]
    assert (ours.agents[0].state.pos != before).any(1).tolist() == ended.tolist()

    def placing(twin):  # their reset then draws the starts that ours drew
        return lambda _, batch_index: type(twin).set_pos(
            twin, starts[twin.name][batch_index], batch_index
        )

    starts = {entity.name: entity.state.pos.clone() for entity in ours.world.entities}
    for entity in theirs.world.entities:
        entity.set_pos = placing(entity)
    for index in (0, 2, 3):
        theirs.reset_at(index)
    for _ in range(3):
        torch.testing.assert_close(ours.step(actions), theirs.step(actions))


def test_a_users_own_scenario_is_reset_one_environment_at_a_time():
    class Own(type(vmas.make_env("navigation", 1).scenario)):
        pass

    simulator = vmas.make_env(Own(), 4)
    simulator.reset = None  # so that it cannot be used
    assert reset_ended(simulator, torch.tensor([True, True, True, False]))


def test_agents_of_different_shapes_work_through_torchrl():
    class Uneven(Counting):
        def observation(self, agent):
            return super().observation(agent).repeat(1, 1 + self.world.agents.index(agent))

        def make_world(self, batch_dim, device):
            world = super().make_world(batch_dim, device)
            world.agents[1].action._u_range = 2.0
            return world

    simulator = vmas.make_env(Uneven(), 3)
    env = make_env(through_torchrl(simulator))
    step = play(env, 2)[-1]
    assert env.action_spec["b_1"] == Box(-2, 2, (2,))
    env.step({"b_0": torch.full((3, 2), 0.5), "b_1": torch.full((3, 2), 1.5)})
    assert [agent.action.u[0].tolist() for agent in simulator.agents] == [[0.5, 0.5], [1.5, 1.5]]
    assert step.final_obs["observations"]["b_1"].tolist() == [[12, 12]] * 3
    assert step.obs["observations"]["b_0"].tolist() == [[0], [2], [2]]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["navigation", "balance", "simple_speaker_listener", "simple_tag"])
@pytest.mark.parametrize("wrap", [lambda simulator: simulator, through_torchrl])
def test_scenarios_pass_the_check(name, wrap):
    check_env(wrap(vmas.make_env(name, 3, max_steps=5)), steps=12)
