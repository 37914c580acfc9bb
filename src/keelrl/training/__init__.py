"""Training, resuming and evaluating, and the loops underneath for those who want their own."""

from keelrl.training._algorithm_source import AlgorithmSource
from keelrl.training._config_file import StoredRun, read_toml, write_settings
from keelrl.training._directory import RunDirectory
from keelrl.training._env_settings import ENV_SETTINGS, updated, usable
from keelrl.training._evaluation import Evaluation, evaluate, wrappers_of
from keelrl.training._loops import Progress, off_policy_loop, offline_loop, on_policy_loop
from keelrl.training._plan import (
    OTHER_LIBRARIES,
    Plan,
    checked_settings,
    declared_settings,
    refuse_if_anothers,
    with_settings,
)
from keelrl.training._policy_file import load_policy, saved_specs
from keelrl.training._recording import record
from keelrl.training._run import Run
from keelrl.training._start import resolve_plan, sources_of
from keelrl.training._trainer import Trainer, resume, train

__all__ = [
    "Evaluation",
    "Progress",
    "Run",
    "Trainer",
    "evaluate",
    "load_policy",
    "off_policy_loop",
    "offline_loop",
    "on_policy_loop",
    "record",
    "resume",
    "train",
]
