"""The base classes, and what they do for every algorithm.

_algorithm    what all share; _on_policy, _off_policy and _offline are the three families
_config       the settings of all; _policy_checks holds the policy to them
_own_settings tells a user's setting from one of ours that has the same name
_warmup       holds the actor still while the critics catch up
_updater      runs a gradient step: network modes and capture; _results checks what it returns
_schedules    moves settings over the run; _rates does so for each optimizer's own learning rate
_early_stop   undoes the steps that are past target_kl
_parts        finds an algorithm's modules and optimizers
_state        saves and restores its attributes
_constants    the Python values that a recording would freeze
_estimator    values a rollout; _samples cuts it into minibatches
"""

from keelrl.algorithms._core._algorithm import Algorithm
from keelrl.algorithms._core._config import AlgorithmConfig
from keelrl.algorithms._core._off_policy import (
    BatchAlgorithm,
    BatchConfig,
    OffPolicyAlgorithm,
    OffPolicyConfig,
    as_tensors,
)
from keelrl.algorithms._core._offline import OfflineAlgorithm, OfflineConfig
from keelrl.algorithms._core._on_policy import OnPolicyAlgorithm, OnPolicyConfig
from keelrl.algorithms._core._own_settings import inherited_setting
