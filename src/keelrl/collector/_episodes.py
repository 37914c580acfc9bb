"""Each episode's return, length and last entries of `info`, while it runs and once it has ended."""

import math
import reprlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from numbers import Real
from typing import Any

import numpy as np

from keelrl._arrays import is_tensor, like, namespace, saved, to_device, to_numpy
from keelrl.envs import RESTARTED
from keelrl.errors import EnvError
from keelrl.records import Array, Step

RECENT_EPISODES = 100

_UNKNOWN = -1e15  # the length so far of an episode that an older checkpoint left under way


@dataclass(slots=True)
class Episodes:
    """A count of episodes that have ended, and what is known of the latest, oldest first.

    Attributes:
        returns: For several agents, a list of each agent's.
        infos: The last values of the keys that each reported. It is empty without `info_keys`.
    """

    count: int = 0
    returns: list[Any] = field(default_factory=list)
    lengths: list[float] = field(default_factory=list)
    infos: list[dict[str, float]] = field(default_factory=list)

    def extend(self, later: "Episodes") -> None:
        if later.count:
            self.count += later.count
            self.returns = (self.returns + later.returns)[-RECENT_EPISODES:]
            self.lengths = (self.lengths + later.lengths)[-RECENT_EPISODES:]
            self.infos = (self.infos + (later.infos or self._blanks(later)))[-RECENT_EPISODES:]

    def means(self) -> dict[str, float]:
        """As metrics. One that no episode has a value for is left out."""
        means = {"mean_length": _mean(self.lengths)} if self.lengths else {}
        for key in sorted({key for info in self.infos for key in info}):
            means[f"info/{key}"] = _mean([info[key] for info in self.infos if key in info])
        return means

    def _blanks(self, later: "Episodes") -> list[dict[str, float]]:
        """So that the entries of a run that was resumed without `info_keys` grow old."""
        return [{} for _ in later.returns] if self.infos else []


class OpenEpisodes:
    """The episodes that are under way. Its arrays change only in place.

    Args:
        shape: `[env]`, or `[env, agent]`.

    Attributes:
        last: The latest value of each of `info_keys`, `[*shape, key]`, or NaN before there is one.
    """

    def __init__(self, shape: tuple[int, ...], info_keys: Sequence[str], device: Any) -> None:
        if isinstance(info_keys, str):
            raise TypeError(f"info_keys must be a sequence of keys, such as [{info_keys!r}].")
        self.info_keys, self._device = tuple(info_keys), device
        self.returns = to_device(np.zeros(shape), device)
        self.lengths = to_device(np.zeros(shape[0]), device)
        self.last = to_device(np.full((*shape, len(info_keys)), np.nan), device)

    def clear(self, envs: Any = slice(None)) -> None:
        self.returns[envs] = self.lengths[envs] = 0
        if self.info_keys:
            self.last[envs] = math.nan

    def add(self, reward: Array, step: Step, ended: Episodes) -> None:
        """Take in a step on the host. `ended` gets what it ended, unless a worker's restart did."""
        self.returns += reward
        self.lengths += 1.0
        if self.info_keys:
            self.read_info(step)
        is_over = step.terminated | step.truncated
        if np.count_nonzero(is_over):
            whole = is_over & ~step.info[RESTARTED] if RESTARTED in step.info else is_over
            ended.extend(self.ended(self.returns[whole], self.lengths[whole], self.last[whole]))
            self.clear(is_over)

    def read_info(self, step: Step) -> None:
        """Bring `last` up to date, without waiting for a device."""
        xp = namespace(self.last)
        reported = getattr(step.info, "reported", {})  # or else no entry holds a stand-in
        for place, key in enumerate(self.info_keys):
            if key not in step.info:
                raise ValueError(
                    f"info_keys names {key!r}, but the batch of environments was made without it. "
                    f"Make it with make_env(..., info_keys={list(self.info_keys)})."
                )
            flags, last = reported.get(key), self.last[..., place]
            if flags is None:
                last[...] = self._numbers(key, step.info[key])
            elif is_tensor(flags) or flags.any():
                last[...] = xp.where(flags != 0, self._numbers(key, step.info[key]), last)

    def ended(self, returns: Array, lengths: Array, last: Array | None = None) -> Episodes:
        """From arrays on the host, with a row for each episode."""
        latest = slice(-RECENT_EPISODES, None)
        known = [length for length in lengths[latest].tolist() if length > 0]
        infos = [*map(self._entries, last[latest])] if self.info_keys and last is not None else []
        return Episodes(len(returns), returns[latest].tolist(), known, infos)

    def state_dict(self) -> dict[str, Any]:
        """Without the returns, which each kind of collector has always saved in its own place."""
        lengths, last = saved(self.lengths), np.moveaxis(saved(self.last), -1, 0)
        state = {"open_lengths": lengths} if (lengths >= 0).any() else {}
        return state | (
            {"open_infos": dict(zip(self.info_keys, last, strict=True))} if len(last) else {}
        )

    def load_state_dict(self, state: dict[str, Any], returns: Array) -> None:
        self.returns[:] = like(returns, self.returns)
        self.lengths[:] = like(state.get("open_lengths", _UNKNOWN), self.lengths)
        for place, key in enumerate(self.info_keys):
            self.last[..., place] = like(state.get("open_infos", {}).get(key, np.nan), self.last)

    def _entries(self, last: Array) -> dict[str, float]:
        """One episode's. With several agents, each is the mean over those that have a value."""
        columns = last.reshape(-1, len(self.info_keys)).T.tolist()
        known = ([value for value in column if not math.isnan(value)] for column in columns)
        return {key: _mean(each) for key, each in zip(self.info_keys, known, strict=True) if each}

    def _numbers(self, key: str, values: Any) -> Any:
        """An entry of `Step.info`, as floats that are shaped as the returns are."""
        shape = tuple(self.returns.shape)
        if math.prod(own := tuple(values.shape[len(shape) :])) != 1:
            raise _not_a_number(key, f"has shape {own}")
        if is_tensor(values):
            return values.reshape(shape).to(self.last.dtype)
        if values.dtype.kind not in "biuf":
            values = np.reshape([_number(key, each) for each in values.ravel()], values.shape)
        values = values.reshape(shape) if values.ndim else np.full(shape, values)
        return to_device(values.astype(np.float64), self._device)


def _number(key: str, value: Any) -> float:
    if value is None:
        return math.nan
    if isinstance(value := to_numpy(value), (np.ndarray, np.generic)) and value.size == 1:
        value = value.item()
    if not isinstance(value, Real):
        raise _not_a_number(key, f"is {reprlib.repr(value)}" if value != "" else "is text")
    return float(value)


def _not_a_number(key: str, problem: str) -> EnvError:
    return EnvError(
        f"info[{key!r}] {problem}, but info_keys can log only a single number or a bool. Report "
        "the number that you need under a key of its own, or leave this key out of info_keys."
    )


def _mean(values: list[float]) -> float:
    return sum(values) / len(values)
