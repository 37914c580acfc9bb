"""Batched environments: Gymnasium's, PettingZoo's, the compiled classics, and your own."""

from keelrl.envs._adapting import Replays, replays_by_default
from keelrl.envs._arguments import read_arguments, write_value
from keelrl.envs._base import RESTARTED, Env, calls_lost, shard_name, split_envs
from keelrl.envs._batch import gymnasium_id_of
from keelrl.envs._camera import Camera
from keelrl.envs._check import check_env, examine_env
from keelrl.envs._compiled import CompiledEnv
from keelrl.envs._customizing import read_wrappers, write_wrapper
from keelrl.envs._dynamics import Dynamics, Random
from keelrl.envs._legal import LegalActions
from keelrl.envs._make import make_env
from keelrl.envs._on_host import on_host
from keelrl.envs._pickling import answer_call, dumps, pack, pack_call, unpack
from keelrl.envs._simulators import NOT_IN_WORKERS
from keelrl.envs._source import BACKENDS, EnvSource
from keelrl.envs._statistics import (
    frozen_statistics,
    pooled_statistics,
    read_stacks,
    read_statistics,
    restore_statistics,
    restored_stacks,
    state_of,
    write_stacks,
)

__all__ = ["Dynamics", "Env", "Random", "check_env", "make_env"]
