"""Names that users' programs had before keelrl did keep their meaning."""

from dataclasses import asdict, dataclass

import pytest
import torch
from toys import Counter

import keelrl
from keelrl.algorithms import DQN, DQNConfig, setting
from keelrl.collector import Collector
from keelrl.nn import QPolicy

SMALL = {"steps": 16, "warmup_steps": 8, "hidden": [2], "buffer_size": 99, "capture": "never"}


class Counting(QPolicy):
    def __init__(self, *specs, **options):
        super().__init__(*specs, **options)
        self.register_buffer("step", torch.tensor(7))
        self.initial_state = torch.nn.Parameter(torch.ones(2))

    def legal_actions(self):
        return "all"


@dataclass(frozen=True, kw_only=True)
class MineConfig(DQNConfig):
    recurrent: bool = True
    hindsight: bool = True
    masked: bool = setting(True, "hide some of the features")
    central_critic: bool = True
    opponent_pool: str = "mine"


class Mine(DQN):
    Config = MineConfig

    def default_policy(self):
        return self.make_policy(Counting)


def test_fields_and_attributes_with_the_names_of_later_ones(tmp_path):
    run = keelrl.train(Mine, Counter, opponent_pool="theirs", out=tmp_path, **SMALL)
    with keelrl.Trainer.resume(run, env=Counter, steps=24) as trainer:
        assert asdict(trainer.algorithm.config)["opponent_pool"] == "theirs"
    policy = keelrl.load_policy(run)
    policy.step += 1
    assert (policy.step, policy.initial_state.tolist()) == (8, [1, 1])
    assert keelrl.evaluate(policy, Counter, episodes=1).mean_return == 3


def test_another_default_still_means_ours(tmp_path):
    @dataclass(frozen=True, kw_only=True)
    class RememberingConfig(DQNConfig):
        recurrent: str | None = "gru"

    class Remembering(DQN):
        Config = RememberingConfig

    with pytest.raises(TypeError, match="recurrent"):
        Remembering(Counter.observation_space, Counter.action_space).policy.act([[0]])


def test_a_plain_rollout_holds_only_arrays():
    env = keelrl.make_env(Counter)
    policy = QPolicy(env.obs_spec, env.action_spec, hidden=())
    rollout = Collector(env, policy, rollout_steps=2, capture="never").collect()
    assert {array.shape[:2] for array in asdict(rollout).values()} == {(2, 1)}
