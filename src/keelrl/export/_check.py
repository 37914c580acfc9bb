"""Checks that an exported file gives the same actions as `policy.act`."""

import copy
from collections.abc import Iterator

import numpy as np
import torch

from keelrl import tree
from keelrl.export._errors import ExportError
from keelrl.export._formats import Runner
from keelrl.export._graph import FlatPolicy
from keelrl.nn import PRACTICALLY_UNBOUNDED, Normalizer, Policy, to_array
from keelrl.records import Array
from keelrl.specs import Box, Leaf
from keelrl.tree import Tree

# The size that was traced, 3, is left out. Single observations are what most programs will send.
BATCH_SIZES = (1,) * 8 + (2, 7, 111)
_TOLERANCE = 1e-4
_ROUNDING, _PERTURBATIONS = 1e-5, 16


def sample_batches(flat: FlatPolicy) -> list[tuple[Tree, list[Array]]]:
    """Batches of inputs, each with the policy's outputs. The same ones every time."""
    rng = np.random.default_rng(0)
    batches = [_observations(flat, size, rng) for size in BATCH_SIZES]
    return [(given, flat.expected(given)) for given in batches]


def check(flat: FlatPolicy, run: Runner, batches: list[tuple[Tree, list[Array]]]) -> None:
    for given, expected in batches:
        results = tree.leaves(run(flat.arguments(given)))
        for index, pair in enumerate(zip(results, expected, strict=True)):
            _check_output(flat, index, given, *pair)


def _check_output(flat: FlatPolicy, index: int, given: Tree, found: Array, expected: Array) -> None:
    port, batch = flat.outputs[index], f"For a batch of {len(expected)},"
    method = "policy.step" if flat.is_recurrent else "policy.act"
    if (found.shape, found.dtype) != (expected.shape, port.dtype):
        raise ExportError(
            f"{batch} the file gives {found.dtype} of shape {found.shape}, and "
            f"{method} gives {expected.dtype} of shape {expected.shape}."
        )
    # A policy that is not deterministic would make the comparison below meaningless.
    if not _agrees(port.spec, flat.expected(given)[index], expected[None]).all():
        raise ExportError(f"{batch} {method} gives other actions each time it is asked.")
    if _agrees(port.spec, found, expected[None]).all():
        return
    # Where two discrete actions nearly tie, another order of summation may pick the other.
    perturbed = (flat.expected(given, one)[index] for one in _perturbed(flat.policy))
    agrees = _agrees(port.spec, found, np.array([expected, *perturbed]))
    if not agrees.all():
        row = np.argwhere(~agrees)[0, 0]
        raise ExportError(
            f"{batch} the file gives the {port.name} {found[row]} where {method} gives "
            f"{expected[row]}."
        )


def _agrees(spec: Leaf, actions: Array, allowed: Array) -> Array:
    """Whether each entry is one of those along `allowed`'s first axis or, if a float, amid them."""
    if spec.dtype.kind != "f":
        return np.asarray((actions == allowed).any(0))
    low, high = allowed.min(0).astype(np.float64), allowed.max(0).astype(np.float64)
    bounds = _without_huge_bounds(spec)
    reach = (bounds.high.astype(np.float64) - bounds.low) / 2
    unit = np.where(np.isfinite(reach), reach, np.maximum(1, np.abs(low)))
    precision = max(np.finfo(spec.dtype).eps, np.finfo(np.float32).eps)
    margin = _TOLERANCE * unit + 2 * precision * np.abs(low)
    return np.asarray((low - margin <= actions) & (actions <= high + margin))


def _perturbed(policy: Policy) -> Iterator[Policy]:
    """The policy over and over, its weights moved by about what rounding moves a sum."""
    generator = torch.Generator().manual_seed(0)
    perturbed = copy.deepcopy(policy)
    for _ in range(_PERTURBATIONS):
        for weight, original in zip(perturbed.parameters(), policy.parameters(), strict=True):
            weight.copy_(
                original * (1 + _ROUNDING * torch.randn(weight.shape, generator=generator))
            )
        yield perturbed


def _observations(flat: FlatPolicy, size: int, rng: np.random.Generator) -> Tree:
    normalizers = dict(flat.policy.obs_normalizers.items())
    leaves = []
    for position, port in enumerate(flat.inputs):
        values = _without_huge_bounds(port.spec).sample(size, rng=rng)
        normalizer = normalizers.get(str(position))
        # Far from what training saw, every observation would be clipped to the same one.
        if isinstance(normalizer, Normalizer):
            mean, std = to_array(normalizer.mean), to_array(normalizer.std)
            usual = rng.normal(mean, std, values.shape).clip(port.spec.low, port.spec.high)
            values[::2] = usual[::2]
        leaves.append(values)
    return tree.from_leaves(flat.structure, leaves)


def _without_huge_bounds(spec: Leaf) -> Leaf:
    """Without bounds such as the largest float, near which any network overflows."""
    if spec.dtype.kind != "f":
        return spec
    low, high = spec.low.astype(np.float64), spec.high.astype(np.float64)
    low[low < -PRACTICALLY_UNBOUNDED], high[high > PRACTICALLY_UNBOUNDED] = -np.inf, np.inf
    return Box(low, high, spec.shape, spec.dtype)
