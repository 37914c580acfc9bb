"""Saves a Python environment as its episode's start and the actions since, and replays them."""

import struct
import sys
import zlib
from dataclasses import asdict
from typing import Any

import numpy as np

from keelrl import tree
from keelrl._arrays import to_numpy
from keelrl.envs import _normalizers
from keelrl.envs._adapter import Adapter, specs_of, unwrapped
from keelrl.envs._normalizers import Moments
from keelrl.envs._pettingzoo import JointEnv
from keelrl.envs._rows import rows_of
from keelrl.envs._tensors import copied
from keelrl.specs import leaf_specs
from keelrl.tree import Tree

MOST_STEPS = 100_000  # of one episode; this bounds the memory, and the time that a load takes
_STEPS_A_CHECKED_OBS = 16


class EpisodeLog(Adapter):
    """Notes what decided the current episode, and a checksum of its rewards and some observations.

    The last observation alone would be too weak a check, since it may be one of a few integers, and
    a checksum of them all would cost as much as a simple step.
    """

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        self.observation_space, self.action_space = env.observation_space, env.action_space
        self._action_spec = specs_of(env)[1]
        self._rng_owner = env if isinstance(env, JointEnv) else unwrapped(env)
        self._has_statistics = bool(_normalizers.read(env))
        self._start: dict[str, Any] = {}
        self._actions: list[Tree] = []
        self._steps = self._checksum = 0
        self._latest: Any = None  # the last step's results

    def reset(self, **arguments: Any) -> Any:
        seed = arguments.get("seed")
        self._start = {
            "seed": seed,
            "rng": self._rng_state() if seed is None else None,
            # Replayed from these, the wrappers show the same observations, and end as they were.
            "statistics": _normalizers.read(self.env) if self._has_statistics else [],
        }
        self._actions, self._steps, self._latest = [], 0, None
        result = self.env.reset(**arguments)
        if isinstance(result, tuple) and result:  # the batch refuses anything else
            self._checksum = _checksum(result[0], 0)
        return result

    def step(self, action: Any) -> Any:
        self._steps += 1
        if self._steps <= MOST_STEPS:
            self._actions.append(copied(action))  # the environment may clip it in place
        elif self._actions:
            self._actions = []
        result = self.env.step(action)
        if isinstance(result, tuple):
            self._latest = result[:4]
            checked = result[1] if self._steps % _STEPS_A_CHECKED_OBS and result[1:] else result[:4]
            self._checksum = _checksum(checked, self._checksum)
        return result

    def saved(self) -> dict[str, Any]:
        """Arrays and plain values."""
        steps = [tree.leaves(action) for action in self._actions]
        columns = zip(*steps, strict=True)
        return {
            **self._start,
            "statistics": [asdict(moments) for moments in self._start["statistics"]],
            "steps": self._steps,
            "actions": [np.array([to_numpy(leaf) for leaf in column]) for column in columns],
            "checksum": self._whole_checksum(),
        }

    def replay(self, saved: dict[str, Any], tensor_device: Any) -> str | None:
        """Play a saved episode again. Returns why it did not arrive where it was, if it did not.

        The environment gets its actions as tensors on `tensor_device`, unless that is None.
        """
        if saved["steps"] > MOST_STEPS:
            return f"its episode is longer than the {MOST_STEPS:,} steps that are kept"
        before = _normalizers.read(self.env)
        try:
            self._play(saved, tensor_device)
            if self._whole_checksum() == saved["checksum"]:
                return None
            problem = "the same start and actions gave other results"
        except Exception as error:  # the environment's own, as for a move that is now illegal
            problem = f"replaying its episode raised {error!r}"
        _normalizers.write(self.env, before)
        return f"{problem}, so it has changed, or depends on more than its np_random"

    def _play(self, saved: dict[str, Any], tensor_device: Any) -> None:
        _normalizers.write(self.env, [Moments(**each) for each in saved["statistics"]])
        if (state := saved["rng"]) is not None:
            rng = self._rng_owner.np_random
            if isinstance(rng, np.random.RandomState):
                rng.set_state(state)
            else:
                rng.bit_generator.state = state
        self.reset(**({} if saved["seed"] is None else {"seed": saved["seed"]}))
        if not saved["steps"]:
            return
        columns = [column.copy() for column in saved["actions"]]
        if tensor_device is not None:
            columns = [sys.modules["torch"].as_tensor(c, device=tensor_device) for c in columns]
        actions = tree.from_leaves(leaf_specs(self._action_spec), columns)
        for action in rows_of(actions, saved["steps"]):
            self.step(action)

    def _rng_state(self) -> Any:
        rng = getattr(self._rng_owner, "np_random", None)
        if isinstance(rng, np.random.RandomState):
            return rng.get_state(legacy=False)
        return rng.bit_generator.state if isinstance(rng, np.random.Generator) else None

    def _whole_checksum(self) -> int:
        """With the generator's state, which decides what is still to come."""
        return _checksum((self._latest, self._rng_state()), self._checksum)


def _checksum(value: Any, start: int) -> int:
    kind = type(value)
    if kind is np.ndarray and not value.dtype.hasobject:
        return zlib.crc32(value.tobytes(), start)
    if isinstance(value, (float, bool)):
        return zlib.crc32(struct.pack("<d", value), start)
    if isinstance(value, (int, np.integer, str)) or value is None:
        return zlib.crc32(str(value).encode(), start)
    if isinstance(value, dict):
        value = [value[key] for key in sorted(value, key=str)]
    elif not isinstance(value, (tuple, list)):
        array = np.asarray(to_numpy(value))
        return start if array.dtype.hasobject else zlib.crc32(array.tobytes(), start)
    for part in value:
        start = _checksum(part, start)
    return start
