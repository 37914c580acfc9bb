"""How a setting changes over a run: a factor on it, at each share of the run that is done."""

import math
import re
import reprlib
from collections.abc import Callable, Sequence
from numbers import Real
from typing import Any, TypeAlias

from keelrl._support._names import unknown_name
from keelrl._support._user_files import is_file_source, load_object

Schedule: TypeAlias = str | Sequence[float] | Callable[[float], float] | None
"""The type of a config's field `x_schedule`, which makes its float `x` change over the run."""

_SHAPES: dict[str, Callable[[float], float]] = {
    "constant": lambda done: 1.0,
    "linear": lambda done: 1 - done,
    "cosine": lambda done: (1 + math.cos(math.pi * done)) / 2,
}
_INTERVALS = 1000  # of a function's table
_MOST_FACTORS = 10_001
_LEAST_PEAK, _LARGEST_FACTOR = 0.01, 1e6
_FORMS = "constant, linear, cosine, a list of factors such as [1, 1, 0], or a function"


def checked_schedule(name: str, value: Any) -> str | tuple[float, ...]:
    """A shape's name, or evenly spaced factors. A run so needs no function of the user's again."""
    if isinstance(value, (list, tuple)) and value and all(isinstance(v, str) for v in value):
        value = " ".join(value)  # the words of a flag
    if isinstance(value, str):
        if value in _SHAPES:
            return value
        value = _parsed(name, value)
    if callable(value):
        return _with_a_peak(name, _tabulated(name, value))
    value = value.tolist() if hasattr(value, "tolist") else value
    if not isinstance(value, (list, tuple)):
        raise TypeError(f"{name} must be {_FORMS}, but it is {reprlib.repr(value)}.")
    if not 2 <= len(value) <= _MOST_FACTORS:
        raise ValueError(
            f"{name} needs from 2 to {_MOST_FACTORS:,} factors, which run from the start to the "
            f"end, but it has {len(value):,}. Give {_FORMS}."
        )
    return _with_a_peak(name, tuple(_factor(f"Each entry of {name}", each) for each in value))


def factor_at(schedule: str | tuple[float, ...], done: float) -> float:
    if isinstance(schedule, str):
        return _SHAPES[schedule](done)
    place = done * (len(schedule) - 1)
    below = min(int(place), len(schedule) - 2)
    return schedule[below] + (place - below) * (schedule[below + 1] - schedule[below])


def how_to_schedule(name: str) -> str:
    return (
        f'To change it over the run, give its first value and {name}_schedule="linear", "cosine", '
        "or a function from the share of the run that is done to a factor, such as "
        "lambda done: 1 - done."
    )


def _parsed(name: str, text: str) -> Any:
    if is_file_source(text) or ":" in text:
        return load_object(text, "schedule")
    try:
        return [float(word) for word in re.split(r"[,\s]+", text.strip("[] "))]
    except ValueError:
        problem = unknown_name(name, text, _SHAPES)
        raise ValueError(f"{problem} Or give factors, or a function as file.py:name.") from None


def _tabulated(name: str, function: Callable[[float], Any]) -> tuple[float, ...]:
    shares = [step / _INTERVALS for step in range(_INTERVALS + 1)]
    table = tuple(_factor(f"{name}({done})", _called(name, function, done)) for done in shares)

    def is_enough(fewer: tuple[float, ...]) -> bool:
        pairs = zip(shares, table, strict=True)
        return all(math.isclose(factor_at(fewer, done), factor) for done, factor in pairs)

    # Straight pieces need few factors, which keeps config.toml readable.
    strides = (stride for stride in range(_INTERVALS, 1, -1) if _INTERVALS % stride == 0)
    return next(filter(is_enough, (table[::stride] for stride in strides)), table)


def _called(name: str, function: Callable[[float], Any], done: float) -> Any:
    try:
        factor = function(done)
    except Exception as error:
        raise ValueError(
            f"{name}({done}) raised {type(error).__name__}: {error}. It must take the share of "
            "the run that is done, from 0 to 1, and return a factor."
        ) from error
    return factor.item() if getattr(factor, "ndim", None) == 0 else factor


def _factor(what: str, value: Any) -> float:
    if not isinstance(value, Real):
        raise TypeError(f"{what} must be a number, but it is {reprlib.repr(value)}.")
    if not 0 <= value <= _LARGEST_FACTOR:  # type: ignore[operator]
        raise ValueError(f"{what} must be from 0 to {_LARGEST_FACTOR:,.0f}, but it is {value}.")
    return float(value)


def _with_a_peak(name: str, factors: tuple[float, ...]) -> tuple[float, ...]:
    """Stable-Baselines3's schedules give the value itself, with which nothing would learn here."""
    if (peak := max(factors)) <= _LEAST_PEAK:
        scheduled = name.removesuffix("_schedule")
        raise ValueError(
            f"{name} gives factors on {scheduled}, not its values, but the largest is {peak:g}. "
            f"Set {scheduled} to the largest value, and let the schedule peak at 1."
        )
    return factors
