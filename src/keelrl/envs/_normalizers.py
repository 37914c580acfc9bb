"""Finds, sets and freezes the running statistics in one stack of wrappers, in its own process."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from gymnasium import RewardWrapper
from gymnasium.vector import VectorRewardWrapper

from keelrl.records import Array

OBSERVATION, REWARD = "observation", "reward"
KINDS = {"obs_rms": OBSERVATION, "return_rms": REWARD}  # by the attribute that holds them
_USUAL_EPSILON = 1e-8
# Where the single, the vector and the older NormalizeReward keep the return so far.
_RUNNING = ("discounted_reward", "accumulated_reward", "_prev_dones", "returns")


@dataclass(frozen=True, slots=True, kw_only=True)
class Moments:
    """A copy of what one wrapper of one environment has measured."""

    wrapper: str
    kind: str
    mean: Array
    var: Array
    count: float
    epsilon: float
    running: dict[str, Array] = field(default_factory=dict)


def layers(env: Any) -> list[Any]:
    """An environment and its wrappers, innermost first."""
    found = [env]
    while hasattr(inner := _inside(found[0]), "step"):
        if any(inner is each for each in found):
            break
        found.insert(0, inner)
    return found


def read(env: Any, _: None = None) -> list[Moments]:
    return [normalizer.moments() for normalizer in _normalizers(env)]


def write(env: Any, values: Sequence[Moments | None]) -> None:
    for normalizer, moments in zip(_normalizers(env), values, strict=False):
        if moments is not None:
            _assign(normalizer.rms, moments)
            normalizer.set_running(moments.running)


def freeze(env: Any, values: Sequence[Moments | None]) -> None:
    for normalizer, moments in zip(_normalizers(env), values, strict=False):
        if moments is not None:
            normalizer.rms = _Frozen(normalizer.rms, moments, normalizer.running())
    for wrapper, method in _after_reward_scaling(env):
        setattr(wrapper, method, _unchanged)


def thaw(env: Any, _: None = None) -> None:
    for normalizer in _normalizers(env):
        if isinstance(frozen := normalizer.rms, _Frozen):
            normalizer.rms = frozen.own
            normalizer.set_running(frozen.running)
    for wrapper, method in _after_reward_scaling(env):
        if vars(wrapper).get(method) is _unchanged:
            delattr(wrapper, method)


def _after_reward_scaling(env: Any) -> Iterator[tuple[Any, str]]:
    """Wrappers that expect scaled rewards, as a clip to 10 does, and the method that each uses."""
    scalers = [each.wrapper for each in _normalizers(env) if each.kind == REWARD]
    is_scaled = False
    for layer in layers(env):
        if is_scaled and isinstance(layer, (RewardWrapper, VectorRewardWrapper)):
            yield layer, "reward" if isinstance(layer, RewardWrapper) else "rewards"
        is_scaled |= any(layer is scaler for scaler in scalers)


def _unchanged(reward: Any) -> Any:
    return reward


@contextmanager
def counting_only(env: Any, rows: Array) -> Iterator[None]:
    """Let vector wrappers measure only these rows of a batch, since they have seen the others."""
    normalizers = [(each, each.rms) for each in _normalizers(env)]
    try:
        for normalizer, rms in normalizers:
            normalizer.rms = _SomeRows(rms, rows)
        yield
    finally:
        for normalizer, rms in normalizers:
            normalizer.rms = rms


@dataclass
class _Normalizer:
    """One running mean and variance of a wrapper, which is found at `holder[key]`."""

    wrapper: Any
    name: str
    kind: str
    holder: dict[str, Any]
    key: str

    @property
    def rms(self) -> Any:
        return self.holder[self.key]

    @rms.setter
    def rms(self, value: Any) -> None:
        self.holder[self.key] = value

    def moments(self) -> Moments:
        return Moments(
            wrapper=self.name,
            kind=self.kind,
            mean=np.array(self.rms.mean),
            var=np.array(self.rms.var),
            count=float(np.mean(self.rms.count)),
            epsilon=float(getattr(self.wrapper, "epsilon", _USUAL_EPSILON)),
            running=self.running(),
        )

    def running(self) -> dict[str, Array]:
        own = vars(self.wrapper) if self.kind == REWARD else {}
        return {name: own[name].copy() for name in _RUNNING if type(own.get(name)) is np.ndarray}

    def set_running(self, values: dict[str, Array]) -> None:
        for name, own in self.running().items():
            if name in values and values[name].shape == own.shape:
                setattr(self.wrapper, name, values[name].copy())


class _Frozen:
    """Stands in for a RunningMeanStd and forgets every update, so it needs no wrapper's switch."""

    own: Any
    running: dict[str, Array]

    def __init__(self, own: Any, moments: Moments, running: dict[str, Array]) -> None:
        fixed = copy.copy(own.fixed if isinstance(own, _Frozen) else own)
        _assign(fixed, moments)
        vars(self).update(own=own, fixed=fixed, running=running)

    def update(self, *_: Any, **__: Any) -> None:
        pass

    def __getattr__(self, name: str) -> Any:
        if "fixed" not in vars(self):  # while it is being copied
            raise AttributeError(name)
        return copy.deepcopy(getattr(self.fixed, name))  # a method comes with a copy of its object

    def __setattr__(self, name: str, value: Any) -> None:
        pass


class _SomeRows:
    """Stands in for a RunningMeanStd, and passes on only some rows of a batch."""

    def __init__(self, rms: Any, rows: Array) -> None:
        vars(self).update(rms=rms, rows=rows)

    def update(self, batch: Any) -> None:
        if len(batch) == len(self.rows) and self.rows.any():  # a shorter one holds only the others
            self.rms.update(batch[self.rows])

    def __getattr__(self, name: str) -> Any:
        return getattr(self.rms, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.rms, name, value)


def _normalizers(env: Any) -> Iterator[_Normalizer]:
    for layer in layers(env):
        if all(_own_attribute(layer, attribute) is None for attribute in KINDS):
            continue
        own, name = getattr(layer, "__dict__", {}), type(layer).__name__
        for attribute, kind in KINDS.items():
            if isinstance(parts := own.get(attribute), dict):  # one for each key of a Dict
                places = [(f"{name}[{key!r}]", parts, key) for key in sorted(parts)]
            else:
                places = [(name, own, attribute)]
            for label, holder, key in places:
                if all(hasattr(holder.get(key), part) for part in ("mean", "var", "count")):
                    yield _Normalizer(layer, label, kind, holder, key)


def _inside(layer: Any) -> Any:
    """PettingZoo's conversion to its parallel interface has a name of its own for what it wraps."""
    inner = _own_attribute(layer, "env")
    return _own_attribute(layer, "aec_env") if inner is None else inner


def _own_attribute(layer: Any, name: str) -> Any:
    """Or None. An older wrapper answers for those of the layers under it as well.

    Not through `vars`, after which Python is slower to read any attribute of that object.
    """
    try:
        return object.__getattribute__(layer, name)
    except AttributeError:
        return None


def _assign(rms: Any, moments: Moments) -> None:
    for name in ("mean", "var"):
        own, value = getattr(rms, name), np.array(getattr(moments, name))
        setattr(rms, name, own.new_tensor(value) if hasattr(own, "new_tensor") else value[()])
    rms.count = moments.count
