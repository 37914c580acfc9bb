"""Follows random generators through a recording, to put them back and to notice unseen use."""

import pickle
import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch


class Streams:
    """Recorded draws alone may move a generator, or a replay would repeat its numbers."""

    def __init__(self, generators: list[Any]) -> None:
        self._first: dict[int, tuple[Any, Any]] = {}
        self._expected: dict[int, bytes] = {}
        self._drawn: set[int] = set()
        self._has_strayed = False
        for generator in generators:
            if not isinstance(generator, random.SystemRandom):
                self.follow(generator)

    @property
    def were_drawn_from(self) -> bool:
        return bool(self._drawn)

    @property
    def may_hide_seeding(self) -> bool:
        """Seeding leaves no mark on a generator that has just been given the same seed."""
        return any(_is_newly_seeded(*self._first[key]) for key in self._drawn)

    def follows(self, generator: Any) -> bool:
        return _key(generator) in self._first

    def follow(self, generator: Any) -> None:
        if (key := _key(generator)) not in self._first:
            self._first[key] = generator, _state(generator)
            self._expected[key] = _digest(generator)

    @contextmanager
    def drawing_from(self, generator: Any) -> Iterator[None]:
        self.follow(generator)
        self._drawn.add(key := _key(generator))
        self._has_strayed |= self._expected[key] != _digest(generator)
        yield
        self._expected[key] = _digest(generator)

    def have_strayed(self) -> bool:
        return self._has_strayed or any(
            self._expected[key] != _digest(generator)
            for key, (generator, _) in self._first.items()
            # Other threads draw from torch's own too.
            if key in self._drawn
            or not isinstance(generator, torch.Generator)
            or _is_newly_seeded(generator, _state(generator))
        )

    def rewind(self) -> None:
        drawn = [self._first[key] for key in self._drawn]
        self._last = [(generator, _state(generator)) for generator, _ in drawn]
        _set_states(drawn)

    def fast_forward(self) -> None:
        """Take back the last `rewind`."""
        _set_states(self._last)


def _set_states(states: list[tuple[Any, Any]]) -> None:
    for generator, state in states:
        if isinstance(generator, torch.Generator):
            generator.set_state(state)
        else:
            generator.bit_generator.state = state


def _is_newly_seeded(generator: Any, state: Any) -> bool:
    if not isinstance(generator, torch.Generator):
        return False
    seeded = torch.Generator(generator.device).manual_seed(generator.initial_seed())
    return torch.equal(state, seeded.get_state())


def _key(generator: Any) -> int:
    """torch wraps one generator in a new Python object each time."""
    return getattr(generator, "_cdata", id(generator))


def _state(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.get_state() if hasattr(generator, "get_state") else generator.getstate()


def _digest(generator: Any) -> bytes:
    state = _state(generator)
    return bytes(state.cpu().numpy()) if isinstance(state, torch.Tensor) else pickle.dumps(state)
