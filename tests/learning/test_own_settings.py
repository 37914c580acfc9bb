"""A subclass may have had a setting before keelrl had one by that name."""

import sys
from dataclasses import dataclass, make_dataclass
from functools import cached_property

import pytest
import torch
from gymnasium import spaces
from learning.by_hand import OBS, TORQUE, set_layer

import keelrl
from keelrl.algorithms import DQN, PPO, PQN, PPOConfig, Samples, inherited_setting, setting

helpers = sys.modules[__name__]


def algorithm_with(fields, members=(), base=PPO, actions=TORQUE):
    declared = [(name, float if name == "clip_range_vf" else type(x), x) for name, x in fields]
    config = make_dataclass("Config", declared, bases=(base.Config,), frozen=True, kw_only=True)
    kind = type("Mine", (base,), {"Config": config, "__module__": __name__, **dict(members)})
    return kind(OBS, actions, config(hidden=(), normalize_obs=False))


def value_loss_of(ppo):
    """The value is 2 and its target is 3. Clipped to within 0.5 of 1, it is 1.5."""
    set_layer(ppo.policy.critic, [1.0], [0.0])
    zero = torch.zeros(1)
    fields = {"raw_action": zero[:, None], "advantage": zero, "old_log_prob": zero}
    batch = Samples(obs=zero[:, None] + 2, target=zero + 3, old_value=zero + 1, **fields)
    return ppo.loss(batch)["value_loss"].item()


def limit_of(config):
    return config.clip_range_vf


class Clipper:
    def __call__(self, config):
        return limit_of(config)


def decorated(method):
    return lambda self: 2 * method(self)


READERS = {
    "a method": lambda self: self.config.clip_range_vf,
    "getattr": lambda self: getattr(self.config, "clip_range_vf", None),
    "a function": lambda self: limit_of(self.config),
    "a module": lambda self: helpers.limit_of(self.config),
    "another class": lambda self: Clipper()(self.config),
    "a static method": staticmethod(limit_of),
    "a cached property": cached_property(lambda self: self.config.clip_range_vf),
    "a decorator": decorated(lambda self: self.config.clip_range_vf),
    "capture": keelrl.capture(limit_of),
}


@pytest.mark.parametrize("way", READERS)
def test_values_are_not_clipped_for_a_subclass_that_reads_a_range_of_its_own(way):
    assert value_loss_of(algorithm_with([("clip_range_vf", 0.5)], {"read": READERS[way]})) == 1


def test_a_field_that_is_not_read_is_a_new_default_unless_it_has_its_own_help():
    assert value_loss_of(algorithm_with([("clip_range_vf", 0.5)])) == 1.5**2
    assert value_loss_of(algorithm_with([("clip_range_vf", setting(0.5, "mine"))])) == 1


def test_a_subclass_that_only_reads_keelrls_setting_gets_it():
    class Reading(PPO):
        read = READERS["a method"]

    ppo = Reading(OBS, TORQUE, PPOConfig(hidden=(), normalize_obs=False, clip_range_vf=0.5))
    assert value_loss_of(ppo) == 1.5**2


def test_a_copy_of_a_built_in_file_has_its_own_settings():
    @dataclass(frozen=True, kw_only=True)
    class CopiedConfig(keelrl.algorithms.OnPolicyConfig):
        clip_range_vf: float = setting(0.5, "as in PPO's file")

    class Copied(keelrl.algorithms.OnPolicyAlgorithm):
        Config = CopiedConfig

        def learn(self, rollout):
            return {"limit": inherited_setting(self, "clip_range_vf")}

    assert Copied(OBS, TORQUE).learn(None) == {"limit": 0.5}


def test_a_subclass_with_a_gsde_of_its_own_keeps_its_plain_policy():
    fields = [("gsde", True), ("gsde_steps", 4)]
    own = algorithm_with(fields, {"read": lambda self: self.config.gsde and self.config.gsde_steps})
    assert own.policy.head.log_std.shape == (1,)
    assert algorithm_with(fields).policy.head.log_std.shape == (1, 2)


def test_minus_one_still_switches_a_users_own_setting_off():
    own = algorithm_with([("clip_range_vf", -1.0), ("target_kl", -1.0), ("gsde_steps", -1)])
    assert (own.config.target_kl, value_loss_of(own)) == (-1, 1)
    with pytest.raises(ValueError, match="gamma must be at least 0"):
        algorithm_with([("gamma", -1.0)])


@pytest.mark.parametrize("base", [DQN, PQN])
def test_epsilon_starts_at_one_beneath_a_subclass_that_scales_it_itself(base):
    def scaled(self, progress):
        return self.config.initial_epsilon * base.exploration_rate(self, progress)

    for members in ({}, {"exploration_rate": scaled}):
        own = algorithm_with([("initial_epsilon", 0.5)], members, base, spaces.Discrete(2))
        assert own.exploration_rate(0.0) == 0.5
