"""Frozen settings, checked in one place whether they come from Python, a file or a flag."""

import inspect
import math
from collections.abc import Hashable, Sequence
from dataclasses import MISSING, dataclass, field, fields, replace
from functools import cache
from numbers import Real
from types import NoneType, UnionType
from typing import Any, Literal, TypeVar, Union, cast, get_args, get_origin, get_type_hints

from keelrl._support._checks import whole_number
from keelrl._support._names import unknown_name
from keelrl._support._origins import is_ours, located
from keelrl._support._schedules import Schedule, checked_schedule, how_to_schedule

T = TypeVar("T")

_LARGEST_INTEGER = 2**63 - 1  # TOML's
# A user's config may have had one of these first, with -1 for off, which keelrl's does not allow.
_LATER = {"target_kl", "clip_range_vf", "gsde_steps", "critic_warmup", "max_actor_learning_rate"}


def setting(
    default: T,
    about: str,
    *,
    at_least: float | None = None,
    above: float | None = None,
    at_most: float | None = None,
    choices: Sequence[str] | None = None,
) -> T:
    """Declare a field of a config, with its help text and the values that it allows.

    A plain field is a setting too. One that only changes an inherited default keeps the inherited
    help text and limits.

    Args:
        default: The value when none is given.
        about: One line for `--help`.
        at_least: The smallest value allowed. For a tuple, the limits hold for each entry.
        above: A bound that the value must exceed.
        at_most: The largest value allowed.
        choices: For text, the values allowed.
    """
    limits = {"at_least": at_least, "above": above, "at_most": at_most, "choices": choices}
    return field(default=default, metadata={"about": about, **limits})


def fixed(value: T) -> T:
    """Withdraw an inherited setting that means nothing in this config, and hold it at `value`."""
    return field(default=value, init=False, repr=False)


@dataclass(frozen=True, kw_only=True)
class Settings:
    def __post_init__(self) -> None:
        for name, declared in settings_of(type(self)).items():
            object.__setattr__(self, name, declared.checked(getattr(self, name)))


@dataclass(frozen=True, kw_only=True)
class Setting:
    """What a field allows. `kind` is bool, int, float or str: of each entry, in a `container`.

    Attributes:
        is_schedule: It is a `Schedule`, which a flag gives as a tuple of words.
        has_schedule: The config has such a field for this one.
    """

    name: str
    kind: type
    container: type | None
    is_optional: bool
    default: Any
    about: str = ""
    at_least: float | None = None
    above: float | None = None
    at_most: float | None = None
    choices: Sequence[Any] | None = None
    is_schedule: bool = False
    has_schedule: bool = False

    def checked(self, value: Any) -> Any:
        """`value` as the field's own type, or an error that names the setting."""
        if value is None and self.is_optional:
            return None
        if self.is_schedule:
            return checked_schedule(self.name, value)
        if self.container is None:
            return self._checked_entry(self.name, value)
        if not isinstance(value, (list, tuple)):
            example = '["name"]' if self.kind is str else "[64, 64]"
            raise TypeError(f"{self.name} must be a list, such as {example}, but it is {value!r}.")
        return self.container(self._checked_entry(f"Each entry of {self.name}", v) for v in value)

    def _checked_entry(self, name: str, value: Any) -> Any:
        if self.kind in (int, float):
            value = self._checked_number(name, value)
        elif not isinstance(value, self.kind):
            expected = "true or false" if self.kind is bool else "text"
            raise TypeError(f"{name} must be {expected}, but it is {value!r}.")
        if self.choices and value not in self.choices:
            raise ValueError(unknown_name(self.name, str(value), map(str, self.choices)))
        return value

    def _checked_number(self, name: str, value: Any) -> float:
        at_least, at_most = self.at_least, self.at_most
        number: float
        if self.kind is int:
            least = -_LARGEST_INTEGER if at_least is None else math.ceil(at_least)
            number = whole_number(name, value, at_least=least)
            at_most = _LARGEST_INTEGER if at_most is None else at_most
        elif isinstance(value, bool) or not isinstance(value, Real):
            advice = f" {how_to_schedule(name)}" if self.has_schedule else ""
            raise TypeError(f"{name} must be a number, but it is {value!r}.{advice}")
        elif not math.isfinite(number := float(value)) and number != self.default:
            raise ValueError(f"{name} must be finite, but it is {value}.")
        if at_least is not None and number < at_least:
            raise ValueError(f"{name} must be at least {at_least}, but it is {value}.")
        if self.above is not None and number <= self.above:
            raise ValueError(f"{name} must be above {self.above}, but it is {value}.")
        if at_most is not None and number > at_most:
            raise ValueError(f"{name} must be at most {at_most}, but it is {value}.")
        return number


def settings_of(config: type[Any]) -> dict[str, Setting]:
    """The fields that a flag and a file can hold. `require_storable` refuses any other."""
    return _read_settings(cast(Hashable, config))


@cache
def _read_settings(config: Any) -> dict[str, Setting]:
    try:
        hints = get_type_hints(config)
    except NameError:  # postponed annotations that name something local
        hints = {each.name: _evaluated(each.type) for each in fields(config)}
    found = {}
    for each in fields(config):
        if each.init and (shape := _shape_of(hints[each.name])):
            ancestors = (vars(base).get("__dataclass_fields__", {}) for base in config.__mro__)
            inherited = (known[each.name].metadata for known in ancestors if each.name in known)
            about: Any = next((metadata for metadata in inherited if "about" in metadata), {})
            default = each.default if each.default_factory is MISSING else each.default_factory()
            suits = _suits(about.get("choices"), shape["kind"], default)
            suits &= not (each.name in _LATER and isinstance(default, (int, float)) and default < 0)
            if not each.metadata and not suits:
                about = {}  # a subclass has its own use for the name
            given = {key: value for key, value in about.items() if value is not None}
            found[each.name] = Setting(name=each.name, default=default, **(shape | given))
    for name in found:
        if (schedule := found.get(f"{name}_schedule")) and schedule.is_schedule:
            found[name] = replace(found[name], has_schedule=True)
    return found


def _suits(choices: Sequence[Any] | None, kind: type, default: Any) -> bool:
    if not choices:
        return True
    is_among = not isinstance(default, str) or default in choices
    return is_among and all(isinstance(choice, kind) for choice in choices)


def capability(config: Settings, name: str) -> Any:
    """A setting that switches a capability on, or False if this config has no such setting of ours.

    Users' configs had fields such as `recurrent` before keelrl's did. A field is taken for theirs
    if it has another type than ours, or a help text of its own.
    """
    bases = [base for base in type(config).__mro__ if issubclass(base, Settings) and is_ours(base)]
    ours = next((each[name] for each in map(settings_of, bases) if name in each), None)
    theirs = settings_of(type(config)).get(name, ours)
    if ours is None or theirs is None or (theirs.kind, theirs.about) != (ours.kind, ours.about):
        return False
    return getattr(config, name)


def require_storable(config: type[Settings]) -> None:
    """Refuse a class in which a setting would be ignored, or could not be saved with a run."""
    declared = config.__dataclass_fields__
    for base in config.__mro__[: config.__mro__.index(Settings)]:
        annotated = inspect.get_annotations(base)
        if annotated and issubclass(base, Settings) and "__dataclass_fields__" not in vars(base):
            problem = f"Put @dataclass(frozen=True, kw_only=True) above {base.__name__}."
            raise TypeError(located(base, f"Its fields are not settings yet. {problem}"))
        for name in vars(base).keys() & declared.keys() - annotated.keys():
            problem = f"{base.__name__}.{name} has no type, so its value would be ignored."
            raise TypeError(located(base, f"{problem} Write it as in: alpha: float = 2.5"))
    for each in fields(config):
        if each.init and each.name not in settings_of(config):
            raise TypeError(
                located(
                    config,
                    f"{config.__name__}.{each.name} is declared as {each.type}, which a flag or a "
                    "file cannot hold. Use bool, int, float, str, or a tuple or list of one of "
                    "them. For an object, take its name as a str, and look it up in build.",
                )
            )


def _evaluated(annotation: Any) -> Any:
    try:
        return get_type_hints(type("Holder", (), {"__annotations__": {"it": annotation}}))["it"]
    except NameError:
        return None


def _shape_of(hint: Any) -> dict[str, Any] | None:
    if hint == Schedule:
        return {"kind": str, "container": tuple, "is_optional": True, "is_schedule": True}
    options = get_args(hint) if get_origin(hint) in (Union, UnionType) else (hint,)
    kinds = {option for option in options if option is not NoneType}
    if len(kinds := {float} if kinds == {int, float} else kinds) != 1:
        return None
    (kind,), container, choices = kinds, None, None
    if get_origin(kind) in (tuple, list, Sequence):
        container = list if get_origin(kind) is list else tuple
        entries = set(get_args(kind)) - {...}
        kind = entries.pop() if len(entries) == 1 else None
    if get_origin(kind) is Literal:
        choices = get_args(kind)
        kind = type(choices[0])
    if kind not in (bool, int, float, str) or (container and kind is bool):
        return None
    is_optional = NoneType in options
    return {"kind": kind, "container": container, "is_optional": is_optional, "choices": choices}
