"""Settings in TOML: the files that users write, and the `config.toml` of a run."""

import re
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tomli_w

from keelrl._storage import NewerFormatError, write_atomically
from keelrl._support import UnknownSourceError, decode_text
from keelrl.envs import EnvSource
from keelrl.errors import CheckpointError
from keelrl.training._algorithm_source import AlgorithmSource
from keelrl.training._env_settings import as_stored
from keelrl.training._plan import (
    ABOUT_THE_RUN,
    Plan,
    checked_settings,
    declared_settings,
    make_plan,
)

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

FORMAT = 1
_LARGEST_FILE = 2**20
_HOW_TO_WRITE = (
    "Write one setting a line, as in: "
    'steps = 1e6, gamma = 0.99, anneal = true, hidden = [64, 64], device = "cpu"'
)
_OWN = "own_algorithm", "own_network", "env_customized"


@dataclass(frozen=True, kw_only=True)
class StoredRun:
    """A run's `config.toml`, as far as it can be read without running any of the user's files."""

    path: Path
    algorithm: str
    own_algorithm: str | bool
    env: str | None
    own_network: str | bool
    settings: dict[str, Any]
    env_customized: bool = False

    @classmethod
    def read(cls, path: Path) -> "StoredRun":
        table = _read_table(path)
        algorithm, env = table.get("algorithm"), table.get("env")
        if (
            "format" not in table
            or not isinstance(algorithm, str)
            or not isinstance(env, str | None)
        ):
            raise CheckpointError(
                f"{path} is not the config of a run: its format, algorithm or env is missing or "
                "damaged. Restore the file, or give the folder that 'keelrl train' wrote."
            )
        own = {name: table.get(name, False) for name in _OWN}
        return cls(path=path, algorithm=algorithm, env=env, settings=_settings_in(table), **own)

    def plan(self, given_algorithm: Any = None) -> Plan:
        if self.own_algorithm or given_algorithm is not None:
            source = self.own_algorithm if isinstance(self.own_algorithm, str) else None
            algorithm = AlgorithmSource.stored(
                self.algorithm, source, given_algorithm, self.path.parent
            )
        else:
            algorithm = AlgorithmSource.of(self.algorithm)
        settings = _checked(_earlier_meanings(self.settings, algorithm), self.path, algorithm)
        return make_plan(algorithm, self.env, settings, own_network=self.own_network)

    def env_settings(self) -> dict[str, Any]:
        """`env_kwargs` and `wrappers`, unless those are names in a user's own config."""
        is_ours = self.env_customized or not self.own_algorithm
        return {name: self.settings.get(name) for name in ("env_kwargs", "wrappers") if is_ours}

    def env_source(self) -> EnvSource:
        """The environment that the run names, without its arguments and wrappers."""
        remedy = "Give it again as env=, or with --env file.py:name."
        if self.env is None:
            raise ValueError(
                f"{self.path.parent} was given its environment as an object, which a file cannot "
                f"hold. {remedy}"
            )
        try:
            return EnvSource.of(self.env)
        except (FileNotFoundError, UnknownSourceError) as error:
            kind = FileNotFoundError if isinstance(error, FileNotFoundError) else ValueError
            raise kind(f"The run's environment, {self.env}, is not found here. {remedy}") from error


def read_settings(path: Path, algorithm: AlgorithmSource) -> dict[str, Any]:
    """The settings in a user's file, which may be another run's `config.toml`."""
    table = _read_table(path)
    if table.get("algorithm", algorithm.name) != algorithm.name:
        raise ValueError(
            f"{path} is for {table['algorithm']}, but the algorithm is {algorithm.name}."
        )
    return _checked(_settings_in(table), path, algorithm)


def write_plan(path: Path, plan: Plan) -> None:
    algorithm, settings = plan.algorithm, plan.settings()
    written = {name: value for name, value in settings.items() if value is not None}
    # TOML has no None, so list those whose absence would mean something else.
    defaults = {name: each.default for name, each in declared_settings(algorithm).items()}
    if_absent = defaults | _earlier_meanings(written, algorithm)
    about = {
        "format": FORMAT,
        "algorithm": algorithm.name,
        "own_algorithm": not algorithm.is_built_in and (algorithm.source or True),
        "env": plan.env,
        "env_customized": not algorithm.is_built_in
        and bool(plan.run.env_kwargs or plan.run.wrappers),
        "own_network": plan.own_network,
        "unset": [name for name in settings if name not in written and if_absent[name] is not None],
    }
    table = {name: value for name, value in about.items() if value} | written
    data = tomli_w.dumps(table).encode("utf-8", "replace")
    if len(data) > _LARGEST_FILE:
        longest = max(table, key=lambda name: len(str(table[name])))
        raise ValueError(f"{longest} is too long for config.toml, which holds 1 MiB. Shorten it.")
    for name, value in table.items():
        if _is_garbled(value, is_free_text=not algorithm.is_built_in):
            raise ValueError(f"{name} is {value!r}, which config.toml cannot hold. Rename it.")
    write_atomically(path, data)


def write_settings(path: Path, algorithm: AlgorithmSource, settings: dict[str, Any]) -> None:
    """A file for `read_settings`."""
    unset = [name for name, value in settings.items() if value is None]
    table = {"algorithm": algorithm.name, **settings, "unset": unset or None}
    written = {name: value for name, value in table.items() if value is not None}
    write_atomically(path, tomli_w.dumps(written).encode("utf-8"))


def _is_garbled(value: Any, *, is_free_text: bool) -> bool:
    """A user's own setting may well hold a tab or a newline."""
    signs = r"[\ud800-\udfff]" if is_free_text else r"[\x00-\x1f\ufffd\ud800-\udfff]"
    return isinstance(value, str) and bool(re.search(signs, value))


def _earlier_meanings(settings: dict[str, Any], algorithm: AlgorithmSource) -> dict[str, Any]:
    """With what a run did before a setting was added, where that is not the setting's default."""
    added = {"replace_outliers"}
    if "recurrent_size" not in settings:  # which came with these, whose None is not written
        added |= {"masked", "exact_resume"} & declared_settings(algorithm).keys()
    settings = dict.fromkeys(added, False) | settings
    if algorithm.name in ("sac", "td3", "iql") and settings.get("hidden") in ([], ()):
        return {"critic_hidden": (), **settings}
    return settings


def _settings_in(table: dict[str, Any]) -> dict[str, Any]:
    unset = table["unset"] if isinstance(table.get("unset"), list) else []
    given = {key: value for key, value in table.items() if key not in ABOUT_THE_RUN}
    return dict.fromkeys(map(str, unset)) | given


def _checked(settings: dict[str, Any], path: Path, algorithm: AlgorithmSource) -> dict[str, Any]:
    try:
        return checked_settings(algorithm, settings)
    except (TypeError, ValueError) as error:
        raise type(error)(f"{path}: {error}") from None


def read_toml(path: Path, *, kind: str = "config", advice: str = _HOW_TO_WRITE) -> dict[str, Any]:
    if not path.exists() or path.is_dir():
        raise FileNotFoundError(f"There is no {kind} file at {path}.")
    with path.open("rb") as file:
        data = file.read(_LARGEST_FILE + 1)
    if len(data) > _LARGEST_FILE:
        raise ValueError(f"{path} is over 1 MiB, so it is no {kind} file. Check the path.")
    try:
        return tomllib.loads(decode_text(data))
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not valid TOML: {error}. {advice}") from None


def _read_table(path: Path) -> dict[str, Any]:
    table: dict[str, Any] = {}
    written = read_toml(path)
    for key, value in written.items():
        name = key.replace("-", "_")  # as the flags spell it
        if name in table:
            raise ValueError(f"{path} sets {name} twice. Remove one.")
        if isinstance(value, dict) and name in ("env_kwargs", "eval_env_kwargs"):
            value = as_stored(name, value)  # noqa: PLW2901
        if isinstance(value, dict):
            raise ValueError(
                f"{path} has a table [{key}]. Put all settings at the top level, "
                "and the environment's arguments in [env_kwargs]."
            )
        if _is_garbled(value, is_free_text="own_algorithm" in written):
            raise ValueError(
                f"{path} sets {name} to {value!r}. Save the file as UTF-8, "
                "and put a Windows path in single quotes."
            )
        if name in ("out", "config", "network"):
            raise ValueError(f"{path} sets {name}, which a file cannot. Give it as --{name}.")
        table[name] = value
    if isinstance(version := table.get("format"), int) and version > FORMAT:
        raise NewerFormatError(path, version, FORMAT)
    return table
