"""Past policies to play against, so that self-play does not forget how to beat them."""

from collections import deque
from typing import Any

import numpy as np

from keelrl._random import derive_seed
from keelrl.collector import Lineup
from keelrl.nn import QPolicy, load_weights, weights_of

_STEPS_WITH_ONE_OPPONENT = 1024


class OpponentPool:
    """Keeps a copy from every `every` steps, and now and then puts a random one in the lineup."""

    def __init__(self, lineup: Lineup, *, size: int, every: int, seed: int) -> None:
        assert lineup.past is not None
        self._current, self._past, self._every = lineup.current, lineup.past, every
        self._copies = deque([weights_of(self._current)], maxlen=size)
        self._rng = np.random.default_rng(derive_seed(seed, "opponents"))
        self._steps = 0

    def advance(self, steps: int) -> None:
        """Before collecting on from this step."""
        before, self._steps = self._steps, steps
        if steps // self._every > before // self._every:
            self._copies.append(weights_of(self._current))
        if steps // _STEPS_WITH_ONE_OPPONENT > before // _STEPS_WITH_ONE_OPPONENT:
            load_weights(self._past, self._copies[self._rng.integers(len(self._copies))])
        for past, current in zip(self._past.policies, self._current.policies, strict=True):
            if isinstance(current, QPolicy):
                past.epsilon = current.epsilon

    def state_dict(self) -> dict[str, Any]:
        return {
            "copies": list(self._copies),
            "playing": weights_of(self._past),
            "rng": self._rng.bit_generator.state,
            "steps": self._steps,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._copies.clear()
        self._copies.extend({k: np.array(w) for k, w in each.items()} for each in state["copies"])
        load_weights(self._past, state["playing"])
        self._rng.bit_generator.state, self._steps = state["rng"], state["steps"]
