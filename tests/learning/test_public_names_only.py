"""The built-in algorithms use nothing that a user's algorithm cannot."""

import ast
import inspect
from importlib import import_module

import pytest

from keelrl.algorithms import ALGORITHMS


def private_uses(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):  # whose attributes could not be followed
            yield from (alias.name for alias in node.names if alias.name.startswith("keelrl"))
        elif isinstance(node, ast.ImportFrom) and (node.level or node.module.startswith("keelrl")):
            is_public = not node.level and "._" not in node.module
            offered = getattr(import_module(node.module), "__all__", ()) if is_public else ()
            yield from (alias.name for alias in node.names if alias.name not in offered)
        elif isinstance(node, (ast.Attribute, ast.FunctionDef)):
            name = getattr(node, "attr", None) or node.name
            if name.startswith("_") and not name.endswith("__"):
                yield name


@pytest.mark.parametrize("kind", ALGORITHMS.values())
def test_an_algorithm_is_one_file_of_public_names(kind):
    assert not list(private_uses(inspect.getsource(inspect.getmodule(kind))))
    assert kind.__base__ not in ALGORITHMS.values() or kind is ALGORITHMS["mappo"]


def test_the_rule_sees_each_way_in():
    source = "from keelrl.nn import MLP, Dial; from ._a import b; import keelrl.nn; self._updater"
    assert set(private_uses(source)) == {"Dial", "b", "keelrl.nn", "_updater"}
