"""Policies, with their distributions and normalizers."""

from keelrl.nn._actor_critic import ActorCritic
from keelrl.nn._distributions import Categorical, Distribution, MultiCategorical, Normal
from keelrl.nn._normalizer import Normalizer
from keelrl.nn._optimizers import Adam
from keelrl.nn._policy import Policy

__all__ = [
    "ActorCritic",
    "Adam",
    "Categorical",
    "Distribution",
    "MultiCategorical",
    "Normal",
    "Normalizer",
    "Policy",
]
