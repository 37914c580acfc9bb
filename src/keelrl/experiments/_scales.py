"""Puts the scores of several environments on one scale."""

import math
import os
from collections.abc import Mapping, Sequence
from numbers import Real
from pathlib import Path
from typing import Any

from keelrl.training import read_toml

Normalize = str | os.PathLike[str] | Mapping[str, Sequence[float]]

MIN_MAX = "minmax"


def scales_of(
    scores: Mapping[str, Sequence[float]], normalize: Normalize
) -> dict[str, tuple[float, float]]:
    """For each environment, the scores that become 0 and 1."""
    if normalize == MIN_MAX:
        # Where all are equal any scale will do, and this one makes them 0.
        ends = {env: (min(each), max(each)) for env, each in scores.items()}
        return {env: (low, high if high > low else math.inf) for env, (low, high) in ends.items()}
    if isinstance(normalize, Mapping):
        source, table = "normalize", normalize
    elif isinstance(normalize, str | os.PathLike) and Path(normalize).expanduser().is_file():
        source, table = str(normalize), read_toml(Path(normalize).expanduser())
    else:
        raise ValueError(
            f"normalize is {normalize!r}. Give {MIN_MAX}, or a TOML file of reference scores."
        )
    for env in scores:
        if not _is_scale(given := table.get(env)):
            problem = "no scores" if given is None else f"{given!r}"
            raise ValueError(
                f"{source} has {problem} for {env}. Give the score that counts as 0 and a higher "
                f'one that counts as 1, as in: "{env}" = [20, 500]'
            )
    return {env: (float(table[env][0]), float(table[env][1])) for env in scores}


def _is_scale(given: Any) -> bool:
    if not isinstance(given, list | tuple) or len(given) != 2:
        return False
    are_numbers = all(isinstance(each, Real) and not isinstance(each, bool) for each in given)
    return are_numbers and -1e300 < given[0] < given[1] < 1e300
