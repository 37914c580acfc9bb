"""Recurrent policies: the state's path through acting, rollouts, minibatches and replay."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from tasks import PLAIN, FromOne, Recall, summing
from toys import batch_of

import keelrl
from keelrl import tree
from keelrl.algorithms import ALGORITHMS, DQN, PPO, Context, DQNConfig, PPOConfig
from keelrl.collector import Collector
from keelrl.nn import ActorCritic, Policy, QPolicy
from keelrl.nn._cells import CELLS
from keelrl.specs import Box, Discrete

ONE = Box(-9, 9, (1,))


class Summing(PPO):
    def build(self):
        summing(self.policy)
        self.minibatches = []
        super().build()

    def learn(self, rollout):
        self.samples = self.estimate_advantages(rollout, 1.0, log_probs=True)
        return self.fit(self.samples, minibatch_size=self.config.minibatch_size)

    def learn_minibatch(self, batch):
        distribution, value = self.policy.distribution_and_value(batch.obs)
        ratio = (distribution.log_prob(batch.raw_action) - batch.old_log_prob).exp()
        self.minibatches.append((batch, value, ratio))
        return {}


def summer_in(*envs, rollout_steps, **settings):
    env = keelrl.make_env(batch_of(*envs), num_envs=len(envs))
    config = PPOConfig(**PLAIN, recurrent="gru", recurrent_size=1, **settings)
    algorithm = Summing(env.obs_spec, env.action_spec, config)
    return algorithm, Collector(env, algorithm.policy, rollout_steps=rollout_steps)


def test_step_clears_the_state_where_an_episode_starts():
    state = np.float32([[5, 5], [6, 6], [7, 7]])
    actions, after = summing().step(np.zeros((3, 1)), state, [0, 0, 1])
    assert after[:, 0].tolist() == [5, 6, 0]
    assert actions[:, 0] == pytest.approx([5, 6, 0])
    assert state[2, 0] == 7


def test_evaluation_begins_each_episode_with_no_memory():
    env = FromOne()
    keelrl.evaluate(summing(), env, episodes=2)
    assert np.ravel(env.actions) == pytest.approx([1, 3, 6, 1, 3, 6])


def test_a_time_limit_is_valued_from_the_state_before_the_reset():
    """V(final) is 1 + 2 + 3 + 4, so the last target is 1 + 10 / 2."""
    algorithm, collector = summer_in(FromOne(), rollout_steps=4)
    algorithm.update(collector.collect())
    assert algorithm.samples.target[:3].tolist() == [3, 4, 6]


def test_the_state_goes_on_from_one_rollout_to_the_next():
    algorithm, collector = summer_in(FromOne(), rollout_steps=2)
    algorithm.update(collector.collect())
    assert algorithm.samples.target[1] == 1 + 6 / 2
    algorithm.update(collector.collect())
    samples = algorithm.samples
    assert (samples.target - samples.advantage).tolist() == [6, 1]


def test_sequences_begin_with_the_state_that_they_were_played_with():
    settings = {"sequence_length": 2, "minibatch_size": 2}
    algorithm, collector = summer_in(FromOne(), FromOne(10), rollout_steps=4, **settings)
    algorithm.update(collector.collect())
    seen = {
        tuple(batch.obs.obs[:, 0].tolist()): (batch.obs.state[0, 0].item(), value.tolist())
        for batch, value, _ in algorithm.minibatches
    }
    assert seen == {
        (1, 2): (0, [1, 3]),
        (3, 1): (3, [6, 1]),
        (10, 20): (0, [10, 30]),
        (30, 10): (30, [60, 10]),
    }
    assert [ratio.tolist() for *_, ratio in algorithm.minibatches] == [[1, 1]] * 4


def test_a_rollout_that_sequences_do_not_divide_is_all_used():
    settings = {"sequence_length": 3, "minibatch_size": 3}
    algorithm, collector = summer_in(FromOne(), FromOne(10), rollout_steps=4, **settings)
    algorithm.update(collector.collect())
    values = torch.cat([value for _, value, _ in algorithm.minibatches])
    assert set(values.tolist()) == {1, 3, 6, 10, 30, 60}
    assert len(values) == 9


def test_gradients_flow_back_through_an_episode_and_no_further():
    """The values are x1, x1 + x2, x1 + x2 + x3 and then x4."""
    obs = torch.ones(4, 1, 1, requires_grad=True)
    ids = torch.tensor([[0], [1], [2], [4]])
    summing().value(Context(obs=obs, state=torch.zeros(4, 1, 2), step_id=ids)).sum().backward()
    assert obs.grad.flatten().tolist() == [3, 2, 1, 1]


def test_rows_in_any_order_get_the_values_that_they_were_played_with():
    algorithm, collector = summer_in(FromOne(), FromOne(10), rollout_steps=4)
    algorithm.update(collector.collect())
    order = torch.tensor([5, 0, 2, 7, 4])
    values = algorithm.policy.value(tree.take(algorithm.samples.obs, order))
    assert values.tolist() == [60, 1, 3, 10, 6]


@pytest.mark.parametrize(
    ("kind", "theirs"), [("gru", torch.nn.GRUCell), ("lstm", torch.nn.LSTMCell)]
)
def test_the_cells_are_torchs(kind, theirs):
    cell, reference = CELLS[kind](3, 4), theirs(3, 4)
    for layer, name in ((cell.from_input, "ih"), (cell.from_state, "hh")):
        layer.weight, layer.bias = (getattr(reference, f"{x}_{name}") for x in ("weight", "bias"))
    inputs, state = torch.randn(5, 3), tuple(torch.randn(cell.parts, 5, 4))
    expected = reference(inputs, state if kind == "lstm" else state[0])
    found = cell(cell.from_input(inputs), *state)
    torch.testing.assert_close(found, expected if kind == "lstm" else (expected,))


@pytest.mark.parametrize("kind", CELLS)
def test_replay_with_enough_burn_in_gives_the_values_of_acting(kind):
    """Every window reaches back to its episode's start, so the replayed state is exact."""
    env = keelrl.make_env(partial(Recall, 3), num_envs=2)
    settings = {"sequence_length": 3, "burn_in": 4, "n_step": 2, "batch_size": 60}
    config = DQNConfig(recurrent=kind, hidden=(8,), buffer_size=200, **settings)
    algorithm = DQN(env.obs_spec, env.action_spec, config)
    policy, buffer = algorithm.policy, algorithm.make_buffer(2)
    rollout = Collector(env, policy, rollout_steps=20).collect()
    buffer.extend(rollout)

    def rows_of(context):
        return policy.q_values(policy.to_tensors(context)).detach().flatten(0, -2)

    batch = algorithm.draw_batch(buffer)
    acted = rows_of(Context(rollout.context, obs=rollout.obs))
    following = rows_of(Context(rollout.next_context, obs=rollout.next_obs))
    assert len(acted.round(decimals=5).unique(dim=0)) == 8  # each coin at each step
    for replayed, expected in ((batch.obs, acted), (batch.next_obs, following)):
        assert (rows_of(replayed)[:, None] - expected).abs().amax(2).amin(1).max() < 1e-6


def test_act_names_step_and_every_policy_has_step():
    recurrent, plain = QPolicy(ONE, Discrete(3), recurrent="lstm"), QPolicy(ONE, Discrete(3))
    for deterministic in (True, False):
        with pytest.raises(TypeError, match=r"policy\.step"):
            recurrent.act([[1]], deterministic)
    assert recurrent.initial_state(2).shape == (2, 128)
    actions, state = plain.step([[1], [-3]], plain.initial_state(2), [True, False])
    assert (actions.tolist(), state.shape) == (plain.act([[1], [-3]]).tolist(), (2, 0))


@pytest.mark.parametrize(
    ("state", "starts", "message"),
    [
        (np.zeros((1, 2)), None, r"shape \(2, 2\).*initial_state\(2\)"),
        (None, None, "initial_state"),
        (np.full((2, 2), np.nan), None, "finite"),
        (np.zeros((2, 2)), [True], "each of 2"),
        (np.zeros((2, 2)), [0, 2], "True or False"),
    ],
)
def test_a_state_that_does_not_fit_is_refused(state, starts, message):
    with pytest.raises(ValueError, match=message):
        summing().step([[1], [2]], state, starts)


def test_raw_observations_in_a_loss_are_explained():
    with pytest.raises(TypeError, match=r"pass on batch\.obs"):
        summing().value(torch.ones(1, 1))
    with pytest.raises(AttributeError, match=r"batch\.obs\.obs"):
        Context(obs=torch.ones(1)).flatten()


def test_a_policy_without_the_encoder_cannot_be_recurrent():
    class Blind(Policy):
        def forward(self, obs):
            return obs[:, 0].long()

    class Mine(PPO):
        def build(self):
            self.policy = Blind(self.obs_spec, self.action_spec, (), "tanh", False)

    with pytest.raises(ValueError, match="Blind cannot have a memory"):
        Mine(ONE, Discrete(2), PPOConfig(recurrent="gru"))


class Narrow(ActorCritic):
    def __init__(self, obs_spec, action_spec):
        super().__init__(obs_spec, action_spec, hidden=(3,))


def test_a_subclass_gets_the_memory_though_it_does_not_pass_it_on(tmp_path):
    class Mine(PPO):
        def default_policy(self):
            return Narrow(self.obs_spec, self.action_spec)

    policy = Mine(ONE, Discrete(2), PPOConfig(recurrent="lstm", recurrent_size=5)).policy
    policy.save(tmp_path / "a.safetensors")
    loaded = keelrl.load_policy(tmp_path / "a.safetensors")
    assert type(loaded).__name__ == "Narrow"
    state = np.ones((1, 20), np.float32)
    np.testing.assert_equal(loaded.step([[1]], state), policy.step([[1]], state))
    assert Narrow(ONE, Discrete(2)).initial_state(1).size == 0


@pytest.mark.parametrize(
    "name", ["ppo", "dqn", *(pytest.param(n, marks=pytest.mark.slow) for n in ("sac", "crossq"))]
)
def test_a_captured_update_is_the_eager_one(name):
    env = keelrl.make_env(partial(Recall, continuous=name in ("sac", "crossq")), num_envs=2)
    kind, weights = ALGORITHMS[name], []
    config = kind.Config(recurrent="lstm", recurrent_size=4, hidden=(4,), sequence_length=2)
    if name != "ppo":
        config = replace(config, burn_in=1, batch_size=8, buffer_size=99, learning_rate=1e-2)
    for capture in ("auto", "never"):
        algorithm = kind(env.obs_spec, env.action_spec, replace(config, capture=capture))
        rollout = Collector(env, algorithm.policy, rollout_steps=8, capture="never").collect()
        if name == "ppo":
            algorithm.update(rollout)
        else:
            (buffer := algorithm.make_buffer(2)).extend(rollout)
            for _ in range(3):
                algorithm.update(algorithm.draw_batch(buffer))
        weights.append(algorithm.policy.state_dict())
    torch.testing.assert_close(*weights, atol=2e-4, rtol=0)


ON_POLICY = {"steps": 12_000, "rollout_steps": 12, "learning_rate": 3e-3}
OFF_POLICY = {"steps": 3000, "learning_rate": 3e-3, "burn_in": 2, "batch_size": 64}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "recurrent", "settings"),
    [
        ("ppo", "lstm", ON_POLICY),
        ("a2c", "gru", ON_POLICY),
        ("pqn", "gru", ON_POLICY),
        ("dqn", "lstm", OFF_POLICY | {"target_every": 20}),
        ("sac", "gru", OFF_POLICY),
        ("ppo", None, ON_POLICY),
    ],
)
def test_only_a_memory_can_recall_a_coin(name, recurrent, settings, tmp_path):
    env = partial(Recall, continuous=name == "sac")
    sizes = {"hidden": [16], "recurrent_size": 8}
    run = keelrl.train(name, env, recurrent=recurrent, out=tmp_path, **sizes, **settings)
    score = keelrl.evaluate(run, env).mean_return
    assert score == 1 if recurrent else score < 0.7


@pytest.mark.slow
def test_a_clone_recalls_what_its_teacher_did(tmp_path):
    pytest.importorskip("h5py")
    sizes = {"recurrent": "gru", "hidden": [16], "recurrent_size": 8}
    teacher = keelrl.train("ppo", Recall, out=tmp_path / "a", **sizes, **ON_POLICY)
    keelrl.training.record(teacher, tmp_path / "coins-v0", Recall, episodes=40)
    settings = {"dataset": tmp_path / "coins-v0", "steps": 200, "learning_rate": 1e-2, "burn_in": 2}
    assert keelrl.train("bc", Recall, out=tmp_path / "b", **sizes, **settings).mean_return == 1
