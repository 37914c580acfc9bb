"""Moves an action mask from `info` or `action_masks()` into the observation."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from keelrl import tree
from keelrl._arrays import to_numpy
from keelrl.envs._adapter import Adapter, AdapterError, attribute_of, specs_of
from keelrl.envs._infos import FINAL_OBS_KEYS
from keelrl.envs._rows import are_bits
from keelrl.records import Array
from keelrl.specs import MASK, Composite, MultiBinary, Spec, discrete_sizes, mask_frames

OBSERVATION = "observation"
IN_INFO, IN_METHOD = f'info["{MASK}"]', "action_masks()"
OFFER_A_MASK = (
    f"Give it in {IN_INFO} at the reset and at every step, or from a method {IN_METHOD}; "
    "or leave masked out."
)


class MaskReader:
    """Turns each form in which environments give a mask into one flat array of int8."""

    def __init__(self, action_spec: Spec, name: str = "the action mask") -> None:
        self._action_spec, self._name = action_spec, name
        self._shape = (sum(discrete_sizes(action_spec)),)

    def spec_with(self, obs_spec: Spec) -> Spec:
        return Composite({OBSERVATION: obs_spec, MASK: MultiBinary(self._shape[0])})

    def read(self, mask: Any) -> Array:
        """A new array. None stands for a mask that allows everything."""
        if type(mask) is np.ndarray and mask.shape == self._shape and are_bits(mask):
            return mask.astype(np.int8)
        if mask is None:
            return np.ones(self._shape, np.int8)
        flat = np.concatenate(list(_parts(mask, self._action_spec, self._name)))
        # Anything else may be a list of the legal actions, or a term to add to the logits.
        if (is_odd := (flat != 0) & (flat != 1)).any():
            raise AdapterError(
                f"{self._name} holds {flat[is_odd][0]}. "
                "Give True or 1 for each legal action, and False or 0 for each other."
            )
        return flat.astype(np.int8)


class MaskedEnv(Adapter):
    """Observes `{"observation": obs, "action_mask": mask}`."""

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        obs_spec, action_spec = specs_of(env)
        self._reader = MaskReader(action_spec)
        self.observation_space = self._reader.spec_with(obs_spec).to_gymnasium()
        self.action_space = env.action_space
        self._method: Any = None  # looked up at a reset, which may be what creates it

    def reset(self, **arguments: Any) -> Any:
        result = self.env.reset(**arguments)
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)):
            return result  # for the batch to refuse
        obs, info = result
        self._method = self._method or mask_method(self.env)
        return {OBSERVATION: obs, MASK: self._reader.read(self._required(info))}, info

    def step(self, action: Any) -> Any:
        result = self.env.step(action)
        if not isinstance(result, tuple) or len(result) != 5:
            return result
        obs, reward, terminated, truncated, info = result
        if terminated or truncated:
            mask = self._reader.read(self._final(info, terminated))
            for key in FINAL_OBS_KEYS if isinstance(info, Mapping) else ():
                if info.get(key) is not None:  # the batch compares it with the observation
                    info = {**info, key: {OBSERVATION: info[key], MASK: mask}}
        else:
            mask = self._reader.read(self._required(info))
        return {OBSERVATION: obs, MASK: mask}, reward, terminated, truncated, info

    def _offered(self, info: Any) -> Any:
        mask = info.get(MASK) if info else None
        return self._method() if mask is None and self._method else mask

    def _required(self, info: Any) -> Any:
        if (mask := self._offered(info)) is None:
            raise AdapterError(f"masked is set, but there is no action mask. {OFFER_A_MASK}")
        return mask

    def _final(self, info: Any, terminated: bool) -> Any:
        if not terminated:
            return self._offered(info)
        with suppress(Exception):  # a finished game may have no moves to list, and needs none
            return self._offered(info)
        return None


def lacks_mask(obs_spec: Spec, action_spec: Spec) -> bool:
    """Whether there are discrete actions, for which the observation holds no mask."""
    return bool(discrete_sizes(action_spec)) and mask_frames(obs_spec, action_spec) is None


def mask_method(env: Any) -> Any:
    """`env.action_masks`, through wrappers, or None. A plain attribute is read at each call."""
    try:
        found = attribute_of(env, "action_masks")
    except AttributeError:
        return None
    if found is None or callable(found):
        return found
    return lambda: attribute_of(env, "action_masks")


def _parts(mask: Any, spec: Spec, name: str) -> Iterator[Array]:
    """The mask of `spec`, as rows that are checked against the sizes of its discrete parts."""
    if not (sizes := discrete_sizes(spec)):
        return
    row = _as_row(mask)
    if row is None and isinstance(spec, Composite):
        for key, part in _branches(mask, spec, name).items():
            yield from _parts(part, spec[key], tree.branch_name(name, key))
        return
    rows = list(_rows(mask, name)) if row is None else [row]
    lengths = [len(each) for each in rows]
    if lengths not in (sizes, [sum(sizes)]):
        given = f"{lengths[0]} entries" if len(lengths) == 1 else f"parts of sizes {lengths}"
        split = f", in one array or in parts of sizes {sizes}" if sizes[1:] else ""
        raise AdapterError(
            f"{name} has {given}, but {spec} needs {sum(sizes)}{split}. "
            "Give one entry for each value of each discrete action."
        )
    yield from rows


def _branches(mask: Any, spec: Composite, name: str) -> dict[Any, Any]:
    """The mask of each part that has discrete actions. The others may be left out."""
    is_dict = isinstance(spec.spaces, dict)
    every_key: list[Any] = list(spec.spaces) if is_dict else list(range(len(spec.spaces)))
    keys = [key for key in every_key if discrete_sizes(spec[key])]
    if is_dict and isinstance(mask, Mapping) and {*keys} <= mask.keys() <= {*every_key}:
        return {key: mask[key] for key in keys}
    if not is_dict and isinstance(mask, (tuple, list, np.ndarray)):
        if len(mask) == len(every_key):
            return {key: mask[key] for key in keys}
        if len(mask) == len(keys):
            return dict(zip(keys, mask, strict=True))
    form = f"a dict with the keys {keys}" if is_dict else f"a tuple of {len(every_key)} parts"
    raise AdapterError(
        f"{name} is {mask!r}, which does not match the actions. "
        f"Give {form}, or one array of {sum(discrete_sizes(spec))} entries."
    )


def _rows(mask: Any, name: str) -> Iterator[Array]:
    mask = to_numpy(mask)
    if (row := _as_row(mask)) is not None:
        yield row
    elif isinstance(mask, (tuple, list)) or (isinstance(mask, np.ndarray) and mask.ndim):
        for part in mask:
            yield from _rows(part, name)
    else:
        raise AdapterError(f"{name} holds {mask!r}, where an array of booleans should be.")


def _as_row(mask: Any) -> Array | None:
    try:
        array = np.asarray(to_numpy(mask))
    except ValueError:  # its parts have different lengths
        return None
    return array if array.ndim == 1 and array.dtype.kind in "biuf" else None
