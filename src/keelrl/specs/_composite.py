"""The spec of nested values, and `as_spec`, which builds one and is called for its parts."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from keelrl.specs._base import Seed, Shape, Spec
from keelrl.specs._leaves import Box, Discrete, MultiBinary, MultiDiscrete
from keelrl.tree import Tree, branch_name, leaves, map_leaves

if TYPE_CHECKING:
    import gymnasium


class Composite(Spec):
    """A dict or a tuple of specs, like Gymnasium's Dict and Tuple.

    `Composite(position=Box(...))` and `Composite({"position": Box(...)})` describe a dict, whose
    keys are kept sorted. `Composite([Box(...), Discrete(2)])` describes a tuple. Index a
    Composite to get a part: `spec["position"]`.

    Args:
        spaces: A dict or a sequence of specs or Gymnasium spaces, which may be nested.
        seed: A seed or generator for `sample`.
        **named: More parts of a dict, by key.

    Raises:
        TypeError: A key is not a string, or a part is not a supported space.
    """

    def __init__(
        self,
        spaces: Mapping[str, Any] | Sequence[Any] | None = None,
        seed: Seed = None,
        **named: Any,
    ) -> None:
        super().__init__(seed)
        self.spaces: dict[str, Spec] | tuple[Spec, ...]
        if spaces is not None and not isinstance(spaces, Mapping):
            parts = list(spaces)
            if not named and not any(_is_named_part(part) for part in parts):
                self.spaces = tuple(as_spec(part) for part in parts)
                return
        by_key = {**dict(spaces or {}), **named}
        for key in by_key:
            if not isinstance(key, str):
                raise TypeError(f"A Composite's keys must be strings, but one is {key!r}.")
        self.spaces = {key: as_spec(by_key[key]) for key in sorted(by_key)}

    def __getitem__(self, key: Any) -> Spec:
        return self.spaces[key]

    def _each(self, function: Callable[[Any, Spec], Any]) -> Tree:
        if isinstance(self.spaces, dict):
            return {key: function(key, part) for key, part in self.spaces.items()}
        return tuple(function(index, part) for index, part in enumerate(self.spaces))

    def _zeros(self, batch: Shape) -> Tree:
        return self._each(lambda _, part: part._zeros(batch))

    def _sample(self, batch: Shape, rng: np.random.Generator) -> Tree:
        return self._each(lambda _, part: part._sample(batch, rng))

    def _cast(self, value: Tree, batch: Shape, name: str) -> Tree:
        self._check_structure(value, name)
        return self._each(lambda key, part: part._cast(value[key], batch, branch_name(name, key)))

    def _check_bounds(self, value: Tree, name: str) -> None:
        self._each(lambda key, part: part._check_bounds(value[key], branch_name(name, key)))

    def _check_structure(self, value: Tree, name: str) -> None:
        given = type(value).__name__
        if isinstance(self.spaces, tuple):
            size = len(self.spaces)
            if not isinstance(value, (tuple, list)):
                raise TypeError(f"{name} must be a tuple of {size} parts, but it is a {given}.")
            if len(value) != size:
                raise ValueError(f"{name} has {len(value)} parts, but its spec has {size}.")
        elif not isinstance(value, Mapping):
            raise TypeError(f"{name} must be a dict of {list(self.spaces)}, but it is a {given}.")
        elif missing := [key for key in self.spaces if key not in value]:
            raise ValueError(
                f"{branch_name(name, missing[0])} is missing. Supply it, or drop it from the spec."
            )
        elif extra := [key for key in value if key not in self.spaces]:
            raise ValueError(
                f"{branch_name(name, extra[0])} is not in the spec. Drop it, or declare it."
            )

    def to_gymnasium(self) -> gymnasium.Space[Any]:
        from gymnasium import spaces

        parts = self._each(lambda _, part: part.to_gymnasium())
        return spaces.Dict(parts) if isinstance(parts, dict) else spaces.Tuple(parts)

    def to_json(self) -> dict[str, Any]:
        parts = self._each(lambda _, part: part.to_json())
        return {"type": "Composite", "spaces": parts if isinstance(parts, dict) else list(parts)}

    def __repr__(self) -> str:
        return f"Composite({self.spaces})"


def as_spec(space: Any) -> Spec:
    """Convert a Gymnasium space to a spec.

    Args:
        space: A Box, Discrete, MultiDiscrete, MultiBinary, Dict or Tuple space, or a plain dict or
            tuple of those. A spec is returned as it is.

    Returns:
        The spec with the same structure, shapes, dtypes and bounds.

    Raises:
        TypeError: The space is of another kind, such as Text, Sequence or Graph.
    """
    if isinstance(space, Spec):
        return space
    if isinstance(space, (dict, tuple)):
        return Composite(space)

    from gymnasium import spaces

    if isinstance(space, spaces.Box):
        return Box(space.low, space.high, space.shape, space.dtype)
    if isinstance(space, spaces.Discrete):
        return Discrete(int(space.n), start=int(space.start), dtype=space.dtype)
    if isinstance(space, spaces.MultiDiscrete):
        return MultiDiscrete(space.nvec, space.dtype, start=space.start)
    if isinstance(space, spaces.MultiBinary):
        return MultiBinary(space.n)
    if isinstance(space, (spaces.Dict, spaces.Tuple)):
        return Composite(space.spaces)
    raise TypeError(
        f"{type(space).__name__} is not a supported space. keelrl takes Box, Discrete, "
        "MultiDiscrete, MultiBinary, and Dict or Tuple of those. Wrap the environment so that it "
        "gives arrays of a fixed size, for example with gymnasium.wrappers.TransformObservation."
    )


def leaf_specs(spec: Spec) -> Tree:
    """`spec` as a plain tree of single-array specs, shaped like the values it describes."""
    return map_leaves(leaf_specs, spec.spaces) if isinstance(spec, Composite) else spec


def first_difference(
    one: Spec, other: Spec, name: str, alike: Callable[[Any, Any], bool] = operator.eq
) -> tuple[str, Spec | str, Spec | str] | None:
    """The smallest part in which two specs differ: its name, and what each has there."""
    if not isinstance(one, Composite) and not isinstance(other, Composite):
        return None if alike(one, other) else (name, one, other)
    parts: list[Any] = [getattr(spec, "spaces", None) for spec in (one, other)]
    if type(parts[0]) is not type(parts[1]):
        return name, one, other
    left, right = (dict(enumerate(each)) if isinstance(each, tuple) else each for each in parts)
    for key in sorted({*left, *right}):
        part = branch_name(name, key)
        if key not in left or key not in right:
            return part, left.get(key, "absent"), right.get(key, "absent")
        if found := first_difference(left[key], right[key], part, alike):
            return found
    return None


def nbytes_of(spec: Spec) -> int:
    """The bytes of one value."""
    return sum(leaf.low.nbytes for leaf in leaves(leaf_specs(spec)))


def _is_named_part(part: object) -> bool:
    """Gymnasium's Dict also takes a list of (key, space) pairs."""
    return isinstance(part, (tuple, list)) and len(part) == 2 and isinstance(part[0], str)


def nearest_to_zero(spec: Spec, batch: int | Shape = ()) -> Tree:
    """Valid values, for where some are needed and none is known."""
    return map_leaves(
        lambda leaf: np.array(leaf.zeros(batch).clip(leaf.low, leaf.high)), leaf_specs(spec)
    )
