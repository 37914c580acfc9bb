"""What the runs of one experiment have in common, and how one of them is brought to its end."""

import inspect
import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields, replace
from itertools import zip_longest
from pathlib import Path
from typing import Any

from keelrl._storage import NewerFormatError, write_atomically
from keelrl._support import decode_text
from keelrl.envs import EnvSource, write_wrapper
from keelrl.errors import CheckpointError
from keelrl.training import (
    ENV_SETTINGS,
    AlgorithmSource,
    Plan,
    Progress,
    Run,
    RunDirectory,
    Trainer,
    resolve_plan,
    resume,
    sources_of,
    updated,
    usable,
)

FORMAT = 1
_PATHS = "dataset", "eval_opponent"
_FILE_OR_MODULE = re.compile(r"^(.*?\.py|[\w.]+):")


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """The arguments of `train`, as far as text can hold them.

    Attributes:
        settings: The user's own, with those of their config file.
        objects: The arguments that no text stands for, which are not stored.
    """

    algorithm: str
    own_algorithm: str | bool
    env: str | None
    own_network: str | bool
    settings: dict[str, Any]
    objects: dict[str, Any] = field(default_factory=dict, compare=False)

    @classmethod
    def of(
        cls,
        algorithm: Any,
        env: Any,
        arguments: Mapping[str, Any],
        defaults: Mapping[str, Any] | None = None,
    ) -> tuple["Recipe", Plan]:
        """From the arguments of `train`, which are checked as it checks them."""
        settings = dict(arguments)
        network, config = settings.pop("network", None), settings.pop("config", None)
        source = EnvSource.of(env)
        plan, chosen = resolve_plan(algorithm, source, network, config, settings, defaults)
        sources_of(plan, source, settings)
        chosen |= {name: getattr(plan.run, name) for name in _PATHS if getattr(plan.run, name)}
        ours = settings.keys() - plan.algorithm.own_settings
        objects = {name: settings[name] for name in ENV_SETTINGS if name in ours}
        if "wrappers" in objects:
            objects["wrappers"] = list(map(_by_name_if_able, objects["wrappers"] or ()))
        if not (plan.algorithm.is_built_in or _is_found_elsewhere(plan.algorithm.source)):
            objects["algorithm"] = plan.algorithm
        objects |= {} if source.name else {"env": env}
        objects |= {"network": network} if plan.own_network is True else {}
        recipe = cls(
            algorithm=plan.algorithm.name,
            own_algorithm=not plan.algorithm.is_built_in and (plan.algorithm.source or True),
            env=source.name,
            own_network=plan.own_network,
            settings=json.loads(json.dumps(chosen)),  # as they will be read
            objects=objects,
        )
        return recipe, plan

    @classmethod
    def read(cls, path: Path) -> tuple["Recipe", dict[str, Any]]:
        """The recipe in an experiment's file, and the file's other entries."""
        try:
            stored = json.loads(decode_text(path.read_bytes()))
            if stored["format"] <= FORMAT:
                return cls(**stored.pop("train")), stored
        except (ValueError, TypeError, KeyError, RecursionError) as error:
            raise CheckpointError(
                f"{path} is damaged ({error}). Restore it, or resume each run in its own folder."
            ) from None
        raise NewerFormatError(path, stored["format"], FORMAT)

    def write(self, path: Path, **others: Any) -> None:
        own = {each.name: getattr(self, each.name) for each in fields(self) if each.compare}
        text = json.dumps({"format": FORMAT, **others, "train": own}, indent=2)
        write_atomically(path, text.encode("utf-8") + b"\n")

    def changed(self, **settings: Any) -> "Recipe":
        return replace(self, settings=self.settings | settings)

    def given_again(self, arguments: Mapping[str, Any]) -> "Recipe":
        """With the arguments of `resume`, which also reach the runs that have not begun."""
        given = {name: value for name, value in arguments.items() if value is not None}
        return replace(self, objects=self.objects | given)

    def require_same_task(self, arguments: Mapping[str, Any], holder: Path) -> None:
        """Refuse those of `resume` that would make some runs unlike the others."""
        if unknown := sorted(arguments.keys() - inspect.signature(resume).parameters.keys()):
            raise TypeError(f"resume cannot change {unknown[0]}. Start anew in another folder.")
        given = {name: value for name, value in arguments.items() if value is not None}
        for name, now in updated(self.settings, given).items():
            pairs = zip_longest(*map(_entries, (self.settings.get(name), now)), fillvalue="")
            if not all(_is_given_again(*pair) for pair in pairs):
                raise ValueError(
                    f"The runs in {holder} began with other {name}, and must stay alike. "
                    "Leave that out, or resume one run in its own folder."
                )

    def arguments(self, holder: Path) -> dict[str, Any]:
        """Those of `train`. `holder` is the folder, for errors."""
        arguments = {"env": self.env, "network": self.own_network or None} | self.settings
        arguments |= {"algorithm": self.algorithm} | self.objects
        for name in self.objects.keys() & {"env_kwargs", "eval_env_kwargs"}:  # which add up
            arguments[name] = usable(name, updated(self.settings, self.objects), self.objects)
        if self.own_algorithm:
            source = self.own_algorithm if isinstance(self.own_algorithm, str) else None
            given = self.objects.get("algorithm")
            arguments["algorithm"] = AlgorithmSource.stored(self.algorithm, source, given, holder)
        for name, placeholder in ("env", None), ("network", True):
            if arguments[name] is placeholder:
                raise ValueError(
                    f"{holder} was given its {name} as an object, which a file cannot hold. "
                    f"Give it again as {name}=, or with --{name} file.py:name."
                )
        return arguments

    def plan(self, holder: Path) -> Plan:
        arguments = self.arguments(holder)
        return Recipe.of(arguments.pop("algorithm"), arguments.pop("env"), arguments)[1]

    def finish(self, out: Path, goes_on: Callable[[Progress], bool] = lambda _: True) -> Run:
        """Start the run in `out`, or resume it. `goes_on` is asked after each evaluation."""
        if RunDirectory(out).has_saved():
            return Trainer.resume(out, **self.objects)._finish(goes_on)
        return Trainer(out=out, **self.arguments(out.parent))._finish(goes_on)


def _entries(setting: Any) -> list[str]:
    return [setting] if isinstance(setting, str) else list(setting or ())


def _is_given_again(stored: str, given: str) -> bool:
    """Also as an object, whose placeholder ends in ">", or from a file that has moved."""
    if stored and given and ">" in (stored[-1], given[-1]):
        return True
    return _FILE_OR_MODULE.sub("", stored) == _FILE_OR_MODULE.sub("", given)


def _by_name_if_able(wrapper: Any) -> Any:
    return name if _is_found_elsewhere(name := write_wrapper(wrapper)) else wrapper


def _is_found_elsewhere(name: str | None) -> bool:
    """A name is better than the class, whose copy in another process would not know its file."""
    return name is not None and not name.startswith("__main__:")
