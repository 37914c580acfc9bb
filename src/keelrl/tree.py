"""Observations are trees: an array, or a nested dict or tuple of arrays."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeAlias

__all__ = ["Tree", "leaves", "map_leaves"]

Tree: TypeAlias = Any


class Node(dict[str, Any]):
    """A dict that keeps its class when its leaves are mapped."""


def map_leaves(function: Callable[..., Any], tree: Tree, *others: Tree) -> Tree:
    """Apply `function` to each leaf of `tree` and the matching leaves of `others`."""
    if isinstance(tree, dict):
        mapped = {
            key: map_leaves(function, branch, *(other[key] for other in others))
            for key, branch in tree.items()
        }
        return type(tree)(mapped) if isinstance(tree, Node) else mapped
    if isinstance(tree, tuple):
        return tuple(
            map_leaves(function, *branches) for branches in zip(tree, *others, strict=True)
        )
    return function(tree, *others)


def leaves(tree: Tree) -> list[Any]:
    """The leaves of `tree`. Dict keys are taken in sorted order, however the dict was built."""
    return [leaf for _, leaf in named_leaves(tree, "")]


def from_leaves(structure: Tree, values: Iterable[Any]) -> Tree:
    """The inverse of `leaves`: a tree like `structure` that holds `values`."""
    remaining = iter(values)
    if isinstance(structure, dict):
        filled = {key: from_leaves(structure[key], remaining) for key in sorted(structure)}
        return type(structure)(filled) if isinstance(structure, Node) else filled
    if isinstance(structure, tuple):
        return tuple(from_leaves(branch, remaining) for branch in structure)
    return next(remaining)


def named_leaves(tree: Tree, name: str) -> Iterator[tuple[str, Any]]:
    """Each leaf with the expression that reaches it, such as `obs["arm"][0]`."""
    if isinstance(tree, dict):
        for key in sorted(tree):
            yield from named_leaves(tree[key], branch_name(name, key))
    elif isinstance(tree, tuple):
        for index, branch in enumerate(tree):
            yield from named_leaves(branch, branch_name(name, index))
    else:
        yield name, tree


def branch_name(name: str, key: str | int) -> str:
    return f'{name}["{key}"]' if isinstance(key, str) else f"{name}[{key}]"


def take(tree: Tree, index: Any) -> Tree:
    """`leaf[index]` for each leaf."""
    if isinstance(tree, (dict, tuple)):
        return map_leaves(lambda leaf: leaf[index], tree)
    return tree[index]


def put(tree: Tree, index: Any, values: Tree) -> None:
    """`leaf[index] = value` for each leaf."""
    if isinstance(tree, (dict, tuple)):
        map_leaves(lambda leaf, value: leaf.__setitem__(index, value), tree, values)
    else:
        tree[index] = values


def copy(tree: Tree) -> Tree:
    if isinstance(tree, (dict, tuple)):
        return map_leaves(copy, tree)
    return tree.copy() if hasattr(tree, "copy") else tree.clone()


def flatten_time(tree: Tree) -> Tree:
    """Merge the leading `[time, env]` axes of each leaf into one."""
    return map_leaves(
        lambda leaf: leaf.reshape(leaf.shape[0] * leaf.shape[1], *leaf.shape[2:]), tree
    )
