"""Policies, critics, optimizers, and the other parts that algorithms are written with."""

from keelrl._capture import noise_like
from keelrl.nn._actions import PRACTICALLY_UNBOUNDED, GaussianHead, action_head
from keelrl.nn._actor_critic import DEFAULT_LOG_STD, ActorCritic
from keelrl.nn._agents import AgentPolicies
from keelrl.nn._attributes import (
    PLAIN,
    Encoder,
    decode,
    load_attributes,
    restore,
    save_attributes,
    users_attributes,
)
from keelrl.nn._central import split_spec
from keelrl.nn._critics import Critics
from keelrl.nn._dial import Dial
from keelrl.nn._distributions import Categorical, Distribution, MultiCategorical, Normal
from keelrl.nn._encoders import Network, is_image, named_network, suitable_threads
from keelrl.nn._fit import misfit, missing_mask, require_fit
from keelrl.nn._global_state import OwnGenerators, seeded, usual_defaults, usual_modes
from keelrl.nn._layers import layers_of, warn_of_other_layers
from keelrl.nn._learners import ALONE, Learners, active_learners
from keelrl.nn._mlp import ACTIVATIONS, MLP
from keelrl.nn._normalizer import Normalizer, ObsNormalizers
from keelrl.nn._optimizers import OPTIMIZERS, Adam, Optimizer, holding
from keelrl.nn._policy import Policy, has_own_explore
from keelrl.nn._policy_file import KINDS, Preprocessing, restored, write_policy_file
from keelrl.nn._precision import PRECISIONS, autocast_for, tf32_products, without_autocast
from keelrl.nn._q_policy import QPolicy
from keelrl.nn._recurrence import opening_stored
from keelrl.nn._renorm import BatchRenorm
from keelrl.nn._squashed import SquashedActor
from keelrl.nn._targets import polyak_update, target_network
from keelrl.nn._torch import (
    keep_heap,
    load_weights,
    require_numpy_bridge,
    resolve_device,
    to_array,
    to_tensor,
    using_threads,
    weights_of,
)
from keelrl.nn._traits import Traits, asked_traits, asking_for

__all__ = [
    "MLP",
    "ActorCritic",
    "Adam",
    "AgentPolicies",
    "BatchRenorm",
    "Categorical",
    "Critics",
    "Distribution",
    "MultiCategorical",
    "Normal",
    "Normalizer",
    "Policy",
    "QPolicy",
    "SquashedActor",
    "noise_like",
    "polyak_update",
    "target_network",
]
