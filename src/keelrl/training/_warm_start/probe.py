"""Made-up observations, on which two policies can be compared without any environment."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from keelrl import tree
from keelrl.nn import Policy, seeded, to_array
from keelrl.specs import Box
from keelrl.tree import Tree

_STEPS = 4  # for a memory to fill


def likely_obs(policy: Policy, rows: int, rng: np.random.Generator) -> Tree:
    """Within its spec, and spread as its normalizers have seen them, if they have seen any."""
    obs = policy.obs_spec.sample(rows, rng=rng)
    leaves, specs = tree.leaves(obs), tree.leaves(policy._leaf_specs)
    for place, spec in enumerate(specs):
        if not isinstance(spec, Box) or spec.dtype.kind != "f":
            continue
        known: Any = policy.obs_normalizers._modules.get(str(place))
        mean, std = (to_array(known.mean), to_array(known.std)) if known else (0, 1)
        is_wide = spec.high / 2 - spec.low / 2 > 100  # as when the largest float means no bound
        drawn = np.clip(mean + std * rng.standard_normal(leaves[place].shape), spec.low, spec.high)
        is_used = is_wide | bool(known and known.count)
        leaves[place] = np.where(is_used, drawn, leaves[place]).astype(spec.dtype)
    return tree.from_leaves(obs, leaves)


@torch.no_grad()
@seeded(0)  # for a user's network that draws noise
def likely_features(policy: Policy, like: Policy, rows: int) -> Tensor:
    """Its actor's inputs, on the CPU. Policies that are `like` the same one see the same."""
    rng, state = np.random.default_rng(0), torch.zeros(rows, policy._state_size)
    if not policy._state_size:
        return policy.features_of(policy.to_tensors(likely_obs(like, rows, rng)))[0].cpu()
    memory: Any = policy.encoder
    for _ in range(_STEPS):
        obs = policy.obs_normalizers(policy.to_tensors(likely_obs(like, rows, rng)))
        features, state = memory.step(obs, state.to(policy.device))
    return features[0].cpu()  # type: ignore[no-any-return]


def act_alike(source: Policy, target: Policy, rows: int = 32) -> bool:
    """A device's rounding may change a little of every action, or a close choice outright."""
    rng, states = np.random.default_rng(0), [each.initial_state(rows) for each in (source, target)]
    for _ in range(_STEPS if source._state_size else 1):
        obs = likely_obs(source, rows, rng)
        with seeded(0):
            theirs, states[0] = Policy.step(source, obs, states[0])
        with seeded(0):
            ours, states[1] = Policy.step(target, obs, states[1])
    pairs = zip(tree.leaves(theirs), tree.leaves(ours), strict=True)
    return all(np.isclose(a, b, atol=0.01 * np.abs(a + 0.0).max()).mean() >= 0.9 for a, b in pairs)
