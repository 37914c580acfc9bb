"""Finds the agents of a TorchRL environment, and the entries that belong to each."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from math import prod
from typing import Any

from keelrl.envs._device.torchrl_specs import Entry, Key, as_key, is_a, leaves_of
from keelrl.specs import MASK
from keelrl.tree import Tree

FLAGS = ("done", "terminated", "truncated")
# What TorchRL, its transforms and OmniDrones keep among the observations, by their default names.
_BOOKKEEPING = {*FLAGS, "step_count", "episode_reward", "is_init", "traj_count", "info", "stats"}
# The attribute in which each such transform holds the keys that it was given.
_KEYS_OF_TRANSFORMS = {
    "StepCounter": "step_count_keys",
    "RewardSum": "out_keys",
    "InitTracker": "init_keys",
    "TrajCounter": "out_keys",
    "Timer": "out_keys",
}


@dataclass(kw_only=True)
class Role:
    """The entries of one agent. `obs` and `action` are trees of them."""

    obs: Tree
    action: Tree
    reward: Entry
    flags: dict[str, Entry] = field(default_factory=dict)  # if it has endings of its own
    info: dict[str, Entry] = field(default_factory=dict)  # by the names that `info_keys` may use


class Layout:
    """What an environment's specs say of its agents.

    Attributes:
        roles: By the agents' names. A single agent's is None.
        flags: The endings at which a whole environment is reset.
        state: A tree of the observations that belong to no agent, or None.
    """

    def __init__(self, env: Any, example: Any) -> None:
        """`example` has the transforms and the agents' names: `env`, or one of its batch."""
        self._axes = len(env.batch_size)
        self._group_map = None if is_batched(example) else getattr(example, "group_map", None)
        self._specs = {
            "obs": env.full_observation_spec,
            "action": env.full_action_spec,
            "reward": env.full_reward_spec,
            "done": env.full_done_spec,
        }
        self._bookkeeping = {*_keys_of_transforms(example), *_keys_from_info(example)}
        groups = self._groups()
        shared = {kind: self._outside(kind, groups) for kind in self._specs}
        self.flags = _shared_flags(shared["done"])
        self.state: Tree = None
        self.roles: dict[Any, Role] = {}
        if not groups:
            self.roles[None] = self._role(shared | {"done": []}, shared, depth=0)
            return
        if shared["action"]:
            raise ValueError(
                f"The action {_names(shared['action'])} belongs to none of the groups of agents, "
                f"{list(groups)}. Move it into a group."
            )
        for group, size in groups.items():
            for index, name in enumerate(self._names_in(group, size)):
                own = {kind: self._inside(kind, group, index, size) for kind in self._specs}
                self.roles[name] = self._role(own, shared, depth=1)
        self.state = _nested(self._inputs(shared["obs"]), depth=0)

    def _groups(self) -> dict[str, int | None]:
        """The number of agents in each, or None for one agent with no axis of its own."""
        groups: dict[str, int | None] = {}
        rewards = self._specs["reward"]
        for name, spec in self._specs["action"].items():
            if not is_a(spec, "Composite"):
                continue
            if len(spec.shape) > self._axes:
                groups[name] = spec.shape[self._axes]
            elif is_a(paid := rewards.get(name, None), "Composite"):
                # As in OmniDrones, the axis may be in the entries and not in the group's shape.
                shape = next(leaves_of(paid))[1].shape[self._axes :]
                groups[name] = shape[0] if len(shape) > 1 else None
        return {} if list(groups.values()) == [None] else groups

    def _names_in(self, group: str, size: int | None) -> list[str]:
        if size is None:
            return [group]
        names = self._group_map.get(group, ()) if isinstance(self._group_map, Mapping) else ()
        return (
            list(map(str, names)) if len(names) == size else [f"{group}_{i}" for i in range(size)]
        )

    def _outside(self, kind: str, groups: Mapping[str, Any]) -> list[Entry]:
        parts = {name: spec for name, spec in self._specs[kind].items() if name not in groups}
        return [Entry(key, spec, self._axes) for key, spec in leaves_of(parts)]

    def _inside(self, kind: str, group: str, index: int, size: int | None) -> list[Entry]:
        if (spec := self._specs[kind].get(group, None)) is None:
            return []
        if is_a(spec, "StackedComposite"):
            own = leaves_of(spec[(*[slice(None)] * self._axes, index)], (group,))
            return [Entry(key, leaf, self._axes, member=index) for key, leaf in own]
        # An entry with no axis of agents is shared by the group.
        axis = slice(self._axes, self._axes + 1)
        return [
            Entry(key, leaf, self._axes, index if tuple(leaf.shape[axis]) == (size,) else None)
            for key, leaf in leaves_of(spec, (group,))
        ]

    def _role(
        self, own: dict[str, list[Entry]], shared: dict[str, list[Entry]], depth: int
    ) -> Role:
        if depth and any(entry.key[1:] == ("mask",) for entry in own["obs"]):
            raise ValueError(
                "The agents have a 'mask' entry, so they take turns or leave early, which keelrl "
                "cannot follow through TorchRL. Give it the PettingZoo environment itself."
            )
        obs = _nested(self._inputs(own["obs"]), depth) or _nested(self._inputs(shared["obs"]), 0)
        if obs is None or not own["action"]:
            raise ValueError(
                "The environment must declare observations and actions in its specs. These "
                f"entries do not count as observations: {', '.join(sorted(_BOOKKEEPING))}. To "
                "use one as such, give it another name with a RenameTransform."
            )
        rewards = own["reward"] or shared["reward"]
        if len(rewards) != 1 or prod(rewards[0].shape) != 1:
            raise ValueError(
                f"An agent needs one reward of one number, but the specs give {_names(rewards)} of "
                f"shapes {[each.shape for each in rewards]}. Add them up with a transform, such as "
                "LineariseRewards. For several agents, put their entries in a group."
            )
        entries = (*shared["obs"], *own["obs"])
        return Role(
            obs=obs,
            action=_nested(own["action"], depth),
            reward=rewards[0],
            flags={entry.key[-1]: entry for entry in own["done"]},
            info={
                name: entry for entry in entries for name in (entry.key[-1], ".".join(entry.key))
            },
        )

    def _inputs(self, entries: list[Entry]) -> list[Entry]:
        return [
            e for e in entries if _BOOKKEEPING.isdisjoint(e.key) and e.key not in self._bookkeeping
        ]


def transforms_of(env: Any) -> Iterator[Any]:
    while is_a(env, "TransformedEnv"):
        yield from env.transform.modules()
        env = env.base_env


def base_of(env: Any) -> Any:
    return base_of(env.base_env) if is_a(env, "TransformedEnv") else env


def is_batched(env: Any) -> bool:
    """Whether it is a `SerialEnv` or `ParallelEnv`, which passes unknown names to its workers."""
    return is_a(base_of(env), "BatchedEnvBase")


def _keys_of_transforms(env: Any) -> Iterator[Key]:
    for transform in transforms_of(env):
        for kind, attribute in _KEYS_OF_TRANSFORMS.items():
            if is_a(transform, kind):
                yield from map(as_key, getattr(transform, attribute))
        if is_a(transform, "TensorDictPrimer"):  # a TorchRL policy's own state
            yield from (key for key, _ in leaves_of(transform.primers))


def _keys_from_info(env: Any) -> Iterator[Key]:
    """What a `GymEnv` copies from `info` to its observations. A mask is of use there."""
    for reader in vars(base_of(env)).get("_info_dict_reader", ()):
        if (spec := getattr(reader, "info_spec", None)) is not None:
            yield from (key for key, _ in leaves_of(spec) if key != (MASK,))


def _shared_flags(entries: list[Entry]) -> dict[str, Entry]:
    """The outermost, which are those that TorchRL resets by."""
    depth = min((len(entry.key) for entry in entries), default=0)
    outermost = [entry for entry in entries if len(entry.key) == depth]
    if len({e.key[:-1] for e in outermost}) != 1 or any(prod(e.shape) != 1 for e in outermost):
        raise ValueError(
            "TorchRL would reset parts of an environment on their own, since its done_spec has no "
            "one flag for the whole. Add a 'done' of shape [*batch_size, 1] at the root."
        )
    return {entry.key[-1]: entry for entry in outermost}


def _nested(entries: list[Entry], depth: int) -> Tree:
    """By their keys from `depth` on, without the outer levels that hold only one thing."""
    nested: Tree = {}
    for entry in entries:
        node = nested
        for name in entry.key[depth:-1]:
            node = node.setdefault(name, {})
        node[entry.key[-1]] = entry
    while isinstance(nested, dict) and len(nested) == 1:
        (nested,) = nested.values()
    return nested or None


def _names(entries: list[Entry]) -> str:
    return ", ".join(".".join(entry.key) for entry in entries) or "none"
