"""Keyword arguments as text, such as `g=3.0`, which a flag or a run's file can hold exactly."""

import ast
import json
import math
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

_WORDS = {"true": True, "false": False, "null": None, "inf": math.inf, "nan": math.nan}
_CALLS: dict[str, Any] = {"array": np.array, "Path": Path}
_ENTRY = re.compile(r"\s*([^\W\d]\w*)\s*[=:](.*)", re.DOTALL)  # the colon is RL Zoo's
_LONGEST_VALUE = 100_000  # characters
_UNREADABLE = SyntaxError, ValueError, TypeError, KeyError, RecursionError, MemoryError


def read_arguments(given: Any, name: str) -> dict[str, Any]:
    """From a dict, or from entries that are each `key=value` or a JSON object.

    A value is a Python or JSON literal, and anything else is text. No code is run.
    """
    if isinstance(given, Mapping) and all(isinstance(key, str) for key in given):
        for key in given:
            if not key.isidentifier():
                raise ValueError(
                    f"{name} has {key!r}, which is no argument's name. Use letters, digits and _."
                )
        return dict(given)
    entries = [given] if isinstance(given, str) else given
    if not (isinstance(entries, Sequence) and all(isinstance(each, str) for each in entries)):
        raise TypeError(f'{name} must be a dict, such as {{"size": 8}}, but it is {given!r}.')
    arguments: dict[str, Any] = {}
    for entry in entries:
        for key, value in _read_entry(entry, name).items():
            if key in arguments:
                raise ValueError(f"{name} sets {key} twice. Remove one.")
            arguments[key] = value
    return arguments


def read_call(text: str, name: str) -> tuple[list[Any], dict[str, Any]]:
    """The arguments in text such as `(50, scale=2.0)`."""
    try:
        call = ast.parse(f"f{text}", mode="eval").body
        if isinstance(call, ast.Call) and isinstance(call.func, ast.Name):
            return _arguments_of(call)
    except _UNREADABLE:
        pass
    raise ValueError(
        f"The arguments of {name}, {text}, cannot be read. Write plain values, with text in "
        "quotes, as in (scale=2.0, mode='hard')."
    )


def write_value(value: Any) -> str | None:
    """Text that `read_arguments` turns back into `value`, or None if there is none."""
    try:
        text = _written(value)
    except (TypeError, RecursionError):
        return None
    return text if len(text) <= _LONGEST_VALUE else None


def _read_entry(entry: str, name: str) -> dict[str, Any]:
    if entry.lstrip().startswith("{"):
        table = _read_value(entry.strip(), name)
        if isinstance(table, dict):
            return read_arguments(table, name)
    if not (match := _ENTRY.fullmatch(entry)):
        raise ValueError(f"{name} has {entry!r}. Write each as key=value, such as: size=8 g=9.8")
    return {match[1]: _read_value(match[2].strip(), f"{name}: {match[1]}")}


def _read_value(text: str, name: str) -> Any:
    if len(text) > 2 * _LONGEST_VALUE:
        raise ValueError(f"{name} is too long. Put the data in a file, and pass its path.")
    with suppress(*_UNREADABLE):
        return json.loads(text)  # whose escapes are not all Python's
    if re.match(r"[\w.+-]*#", text):  # which Python would cut off as a comment
        return text
    try:
        return _evaluated(ast.parse(text, mode="eval").body)
    except _UNREADABLE:
        if text.startswith(("[", "(", "{", "'", '"')) or re.search(r"[,\s]\s*\w+=", text):
            raise ValueError(
                f"{name} is {text}, which cannot be read. Put spaces between arguments, and "
                "write a value as Python does, as in: sizes=[8,8] \"names=['a','b']\""
            ) from None
        return text


def _evaluated(node: ast.expr) -> Any:
    match node:
        case ast.Name(id=word):
            return _WORDS[word]
        case ast.UnaryOp(op=ast.USub(), operand=operand):
            return -_evaluated(operand)
        case ast.List(elts=parts):
            return list(map(_evaluated, parts))
        case ast.Tuple(elts=parts):
            return tuple(map(_evaluated, parts))
        case ast.Dict(keys=keys, values=values) if None not in keys:
            return {_evaluated(k): _evaluated(v) for k, v in zip(keys, values, strict=True) if k}
        case ast.Call(func=ast.Name(id=function)):
            args, kwargs = _arguments_of(node)
            return _CALLS[function](*args, **kwargs)
    return ast.literal_eval(node)


def _arguments_of(call: ast.Call) -> tuple[list[Any], dict[str, Any]]:
    if any(keyword.arg is None for keyword in call.keywords):
        raise ValueError("**arguments")
    kwargs = {str(keyword.arg): _evaluated(keyword.value) for keyword in call.keywords}
    return list(map(_evaluated, call.args)), kwargs


def _written(value: Any) -> str:
    """By exact types, since a subclass, such as an enum's, would come back as its base."""
    if isinstance(value, np.generic):
        value = value.item()
    kind = type(value)
    if value is None or kind in (bool, int, float, str):
        return repr(value)
    if kind is list:
        return f"[{', '.join(map(_written, value))}]"
    if kind is tuple:
        return f"({', '.join(map(_written, value))}{',' * (len(value) == 1)})"
    if kind is dict:
        return f"{{{', '.join(f'{_written(k)}: {_written(v)}' for k, v in value.items())}}}"
    if kind is np.ndarray and value.dtype.kind in "biuf" and 0 < value.size <= _LONGEST_VALUE:
        return f"array({_written(value.tolist())}, {value.dtype.name!r})"
    if isinstance(value, Path):
        return f"Path({str(value.absolute())!r})"
    raise TypeError(kind)
