"""Converts rollouts and batches to and from TorchRL's key layout."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict

from keelrl._support import unknown_name
from keelrl.records import Array, Batch, Context, Rollout
from keelrl.specs import Discrete, MultiDiscrete, Spec, as_spec, leaf_specs
from keelrl.tree import Tree


def to_tensordict(record: Rollout | Batch) -> Any:
    """Copies a rollout or a batch into a TensorDict with TorchRL's keys.

    An observation that is one array is `"observation"`, a dict's entries are keys of their own,
    and a tuple's parts are `"0"`, `"1"` and so on. Rewards and flags are under `"next"`, with a
    last axis of 1. A batch also gets `"steps_to_next_obs"`, which TorchRL's n-step targets read,
    and `"discount"`, `"priority_weight"`, `"index"` and its extras. Of a recurrent policy, neither
    the states nor the earlier steps are copied.

    Args:
        record: A rollout of shape `[time, env]`, or a batch from a buffer or a dataset.

    Returns:
        A TensorDict of batch size `[env, time]` for a rollout, or of the batch's own shape.

    Raises:
        TypeError: `record` is neither a `Rollout` nor a `Batch`.
        ValueError: A part of the observation, or an extra, has the name of one of TorchRL's keys.
    """
    if isinstance(record, Rollout):
        data = _transitions(record, record.truncated, record.reward.shape)
        data["raw_action"] = _tensor(record.raw_action)
        return data.permute(1, 0).contiguous().refine_names(None, "time")
    if not isinstance(record, Batch):
        raise TypeError(f"Expected a Rollout or a Batch, but got a {type(record).__name__}.")
    if isinstance(record.obs, Context):
        record = replace(record, obs=record.obs.obs, next_obs=record.next_obs.obs)
    shape = tuple(record.reward.shape)
    data = _transitions(record, np.zeros(shape, np.bool_), shape)
    data["steps_to_next_obs"] = _tensor(record.steps).unsqueeze(-1)
    data["discount"] = _tensor(record.discount).unsqueeze(-1)
    for key, values in (("priority_weight", record.weight), ("index", record.id)):
        data[key] = _tensor(values).reshape(-1, *[1] * (len(shape) - 1)).expand(shape)
    for name, values in record.extras.items():
        _set_new(data, name, _nested(values))
    return data


def rollout_from_tensordict(data: Any, obs_spec: Any, action_spec: Any) -> Rollout:
    """Copies what a TorchRL collector gives into a rollout.

    Args:
        data: A TensorDict of batch size `[env, time]`, or `[time]` for one environment.
        obs_spec: The spec or Gymnasium space of one observation.
        action_spec: The same, for actions. One-hot actions are converted to indices.

    Returns:
        A rollout of NumPy arrays of shape `[time, env, ...]`.

    Raises:
        ValueError: The batch size has other axes, a key is missing, or a value does not fit.
    """
    if data.ndim not in (1, 2):
        raise ValueError(f"Expected [env, time] or [time], but the batch size is {data.shape}.")
    data = data.unsqueeze(1) if data.ndim == 1 else data.permute(1, 0)
    fields = _read_transitions(data, as_spec(obs_spec), as_spec(action_spec))
    done = _column(data, ("next", "done"), np.bool_)
    truncated = _column(data, ("next", "truncated"), np.bool_, False) | (
        done & ~fields["terminated"]
    )
    raw_action = _array(data, "raw_action") if "raw_action" in data else fields["action"]
    return Rollout(**fields, truncated=truncated, raw_action=raw_action)


def batch_from_tensordict(
    data: Any, obs_spec: Any, action_spec: Any, *, gamma: float = 0.99, extras: Any = None
) -> Batch:
    """Copies a sample from a TorchRL replay buffer into a batch.

    Args:
        data: A TensorDict of batch size `[batch]`, or `[batch, time]` for sequences.
        obs_spec: The spec or Gymnasium space of one observation.
        action_spec: The same, for actions. One-hot actions are converted to indices.
        gamma: The discount factor, used only if `data` has no `"discount"`.
        extras: The specs of other keys to keep in `Batch.extras`, by name.

    Returns:
        A batch of NumPy arrays, whose leading axes are those of `data`.

    Raises:
        ValueError: A key is missing, or a value does not fit its spec.
    """
    fields = _read_transitions(data, as_spec(obs_spec), as_spec(action_spec))
    steps = _column(data, "steps_to_next_obs", np.int64, 1)
    discount = _column(data, "discount", np.float32, gamma**steps * ~fields["terminated"])
    first: Any = (slice(None), *[0] * (data.ndim - 1))
    return Batch(
        **fields,
        steps=steps,
        discount=discount,
        weight=_column(data, "priority_weight", np.float32, 1)[first],
        id=_column(data, "index", np.int64, -1)[first],
        extras={name: _read(data, (name,), as_spec(spec)) for name, spec in (extras or {}).items()},
    )


def _transitions(record: Rollout | Batch, truncated: Array, shape: tuple[int, ...]) -> Any:
    terminated, truncated_ = (
        _tensor(flags).unsqueeze(-1) for flags in (record.terminated, truncated)
    )
    data = TensorDict({"action": _nested(record.action), "next": {}}, shape)
    data["next", "reward"] = _tensor(record.reward).unsqueeze(-1)
    data["next", "terminated"] = terminated
    data["next", "truncated"] = truncated_ = truncated_.to(terminated.device)
    data["next", "done"] = terminated | truncated_
    for level, obs in ((data, record.obs), (data["next"], record.next_obs)):
        for key, values in (obs if isinstance(obs, dict) else {"observation": obs}).items():
            _set_new(level, key, _nested(values))
    return data


def _set_new(data: Any, key: str, values: Any) -> None:
    if key in data:
        raise ValueError(f"The field {key!r} has the name of one of TorchRL's keys. Rename it.")
    data[key] = values


def _tensor(values: Any) -> torch.Tensor:
    return values.clone() if isinstance(values, torch.Tensor) else torch.tensor(values)


def _nested(values: Tree) -> Any:
    if isinstance(values, tuple):
        values = {str(index): part for index, part in enumerate(values)}
    if isinstance(values, dict):
        return {key: _nested(part) for key, part in values.items()}
    return _tensor(values)


def _read_transitions(data: Any, obs_spec: Spec, action_spec: Spec) -> dict[str, Any]:
    obs_key = () if isinstance(leaf_specs(obs_spec), dict) else ("observation",)
    ending = "terminated" if "terminated" in _entry(data, "next") else "done"
    return {
        "obs": _read(data, obs_key, obs_spec),
        "action": _read(data, ("action",), action_spec),
        "reward": _column(data, ("next", "reward"), np.float32),
        "terminated": _column(data, ("next", ending), np.bool_),
        "next_obs": _read(data, ("next", *obs_key), obs_spec),
    }


def _read(data: Any, key: tuple[str, ...], spec: Spec) -> Tree:
    def read(path: tuple[str, ...], specs: Tree) -> Tree:
        if isinstance(specs, dict):
            return {name: read((*path, name), part) for name, part in specs.items()}
        if isinstance(specs, tuple):
            return tuple(read((*path, str(index)), part) for index, part in enumerate(specs))
        values = _array(data, path)
        if isinstance(specs, Discrete) and values.shape[data.ndim :] == (specs.n,):
            values = values.argmax(-1) + specs.start  # one-hot, which is TorchRL's default
        if (
            isinstance(specs, MultiDiscrete)
            and values.shape[data.ndim :] == (specs.nvec.sum(),) != specs.shape
        ):
            blocks = np.split(values, specs.nvec.cumsum()[:-1], -1)
            values = np.stack([block.argmax(-1) for block in blocks], -1) + specs.start.ravel()
        return specs.cast(values, tuple(data.shape), name=str(path))

    return read(key, leaf_specs(spec))


def _column(data: Any, key: Any, dtype: type, default: Any = None) -> Array:
    if default is not None and data.get(key, None) is None:
        return np.array(np.broadcast_to(default, data.shape), dtype)
    values = _array(data, key)
    if values.size != data.numel():
        raise ValueError(f"{key} has shape {values.shape}. It must hold one number a transition.")
    return values.reshape(data.shape).astype(dtype)


def _array(data: Any, key: Any) -> Array:
    values: Array = _entry(data, key).detach().cpu().numpy().copy()
    return values


def _entry(data: Any, key: Any) -> Any:
    if (entry := data.get(key, None)) is None:
        raise ValueError(unknown_name("key", str(key), map(str, data.keys(include_nested=True))))
    return entry
