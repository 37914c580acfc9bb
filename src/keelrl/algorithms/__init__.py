"""The built-in algorithms, and the base classes to write your own with.

Each algorithm is one file that uses only public names, so a copy of it is a start for your own.
"""

from keelrl._support import Schedule, fixed, setting
from keelrl.algorithms._core import (
    Algorithm,
    AlgorithmConfig,
    BatchAlgorithm,
    BatchConfig,
    OfflineAlgorithm,
    OfflineConfig,
    OffPolicyAlgorithm,
    OffPolicyConfig,
    OnPolicyAlgorithm,
    OnPolicyConfig,
    as_tensors,
    inherited_setting,
)
from keelrl.records import Context, Samples

# isort: split
# These import the names above from this package, as a user's file would.
from keelrl.algorithms._a2c import A2C, A2CConfig
from keelrl.algorithms._bc import BC, BCConfig
from keelrl.algorithms._cql import CQL, CQLConfig
from keelrl.algorithms._crossq import CrossQ, CrossQConfig
from keelrl.algorithms._dqn import DQN, DQNConfig
from keelrl.algorithms._iql import IQL, IQLConfig
from keelrl.algorithms._pg import PG, PGConfig
from keelrl.algorithms._ppo import PPO, PPOConfig
from keelrl.algorithms._pqn import PQN, PQNConfig
from keelrl.algorithms._sac import SAC, SACConfig
from keelrl.algorithms._td3 import TD3, TD3Config
from keelrl.algorithms._td3bc import TD3BC, TD3BCConfig
from keelrl.algorithms._tqc import TQC, TQCConfig

# isort: split
from keelrl.algorithms._mappo import MAPPO, MAPPOConfig

ALGORITHMS: dict[str, type[Algorithm]] = {
    "pg": PG,
    "a2c": A2C,
    "ppo": PPO,
    "mappo": MAPPO,
    "dqn": DQN,
    "pqn": PQN,
    "sac": SAC,
    "td3": TD3,
    "tqc": TQC,
    "crossq": CrossQ,
    "bc": BC,
    "iql": IQL,
    "td3bc": TD3BC,
    "cql": CQL,
}

__all__ = [
    "A2C",
    "BC",
    "CQL",
    "DQN",
    "IQL",
    "MAPPO",
    "PG",
    "PPO",
    "PQN",
    "SAC",
    "TD3",
    "TD3BC",
    "TQC",
    "A2CConfig",
    "Algorithm",
    "BCConfig",
    "CQLConfig",
    "Context",
    "CrossQ",
    "CrossQConfig",
    "DQNConfig",
    "IQLConfig",
    "MAPPOConfig",
    "OffPolicyAlgorithm",
    "OffPolicyConfig",
    "OfflineAlgorithm",
    "OfflineConfig",
    "OnPolicyAlgorithm",
    "OnPolicyConfig",
    "PGConfig",
    "PPOConfig",
    "PQNConfig",
    "SACConfig",
    "Samples",
    "Schedule",
    "TD3BCConfig",
    "TD3Config",
    "TQCConfig",
    "fixed",
    "inherited_setting",
    "setting",
]
