"""The part of a policy that reads what only its critic sees, such as a game's whole state."""

import copy

import torch
from torch import Tensor, nn

from keelrl import tree
from keelrl.nn._encoders import encoded, make_encoder
from keelrl.nn._memory import raw_obs
from keelrl.nn._normalizer import ObsNormalizers, normalizers_for
from keelrl.nn._torch import to_tensor
from keelrl.records import Context
from keelrl.specs import Box, Spec, as_spec, leaf_specs, nearest_to_zero
from keelrl.tree import Tree


class CriticView(nn.Module):
    """Features of `critic_obs`, by the default encoder and with normalizers of their own."""

    def __init__(self, spec: Spec, *, normalize: bool) -> None:
        super().__init__()
        self._specs = leaf_specs(spec)
        self.encoder = make_encoder(None, spec)
        self.normalizers = normalizers_for(self._specs) if normalize else ObsNormalizers()
        zeros = nearest_to_zero(spec, 1)
        example = tree.map_leaves(lambda leaf: to_tensor(leaf, torch.device("cpu")), zeros)
        with torch.no_grad():
            self.width = self(example).shape[1]

    def forward(self, critic_obs: Tree) -> Tensor:
        parts = zip(tree.leaves(self._specs), tree.leaves(critic_obs), strict=True)
        leaves = (x.float() if isinstance(spec, Box) else x.long() for spec, x in parts)
        normalized = self.normalizers(tree.from_leaves(self._specs, leaves))
        return encoded(self.encoder, normalized, self._specs)[1]

    def twin(self) -> "CriticView":
        """For another critic: a copy with its own weights, and the same normalizers."""
        return copy.deepcopy(self, {id(self.normalizers): self.normalizers})


def split_spec(spec: Spec, critic_keys: tuple[str, ...]) -> tuple[Spec, Spec | None]:
    """The actor's part of an observation, and the critic's if it has one."""
    parts = leaf_specs(spec)
    if not _has(parts, critic_keys):
        return spec, None
    return as_spec(without(parts, critic_keys)), as_spec({key: parts[key] for key in critic_keys})


def without(obs: Tree, critic_keys: tuple[str, ...]) -> Tree:
    if not critic_keys or not isinstance(obs, dict):
        return obs
    return {key: part for key, part in obs.items() if key not in critic_keys}


def set_apart(obs: Tree, critic_keys: tuple[str, ...]) -> Tree:
    """Observations that hold the critic's entries, as a `Context` with those in `critic_obs`."""
    if not _has(raw := raw_obs(obs), critic_keys):
        return obs
    context = obs if isinstance(obs, Context) else Context(obs=obs)
    for_actor = context._with_obs(lambda each: without(each, critic_keys))
    return Context(for_actor, critic_obs={key: raw[key] for key in critic_keys})


def _has(obs: Tree, keys: tuple[str, ...]) -> bool:
    return bool(keys) and isinstance(obs, dict) and all(key in obs for key in keys)
