"""Running statistics, kept as buffers so that they are saved and exported with a policy."""

import copy
import math
from typing import Any, NoReturn

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from keelrl import tree
from keelrl._arrays import namespace
from keelrl.kernels import BoundCall, Kernel
from keelrl.nn._encoders import is_image
from keelrl.nn._learners import active_learners
from keelrl.nn._torch import to_array
from keelrl.records import Array, Context
from keelrl.specs import Box
from keelrl.tree import Tree

_LEAST_STD = 1e-4
_LIMIT = 10.0
_FAR = 32.0  # standard deviations from the mean, beyond which a value is an outlier
_CLIPPED = 16.0  # where it then counts. Values that recur in over 1 / 16**2 of the rows still win.
_ENOUGH_ROWS = 20  # to judge by
_COMMON_ROWS, _COMMON_SHARE = 64, 0.02  # so many outliers at once, among all rows, are real


class Normalizer(nn.Module):
    """`(x - mean) / std`, clipped to [-10, 10]. Only `update` changes the statistics.

    Args:
        shape: The shape of one value. Each of its entries has statistics of its own.
        clip_outliers: Keep a glitch from wrecking the statistics. A rare value that is over 32
            standard deviations from the mean then counts as only 16 away. The statistics still
            follow such values if they persist. A policy's normalizers have it on.
    """

    mean: Tensor
    mean_residue: Tensor  # what float32 rounds off, or small updates would be lost; MPS has no more
    std: Tensor
    count: Tensor
    _stays_on_device = False  # tensors on the CPU are otherwise taken in as arrays are

    def __init__(self, shape: tuple[int, ...] = (), *, clip_outliers: bool = False) -> None:
        super().__init__()
        self.clip_outliers = clip_outliers
        self.register_buffer("mean", torch.zeros(shape, dtype=torch.float32))
        self.register_buffer("mean_residue", torch.zeros(shape, dtype=torch.float32))
        self.register_buffer("std", torch.ones(shape, dtype=torch.float32))
        self.register_buffer("count", torch.zeros((), dtype=torch.int64))

    def forward(self, values: Tensor) -> Tensor:
        return ((values - self.mean) / self.std).clamp(-_LIMIT, _LIMIT)

    def extra_repr(self) -> str:
        return f"shape={tuple(self.mean.shape)}"

    def update(self, batch: ArrayLike) -> None:
        """Take in `[..., *shape]` values, merging the variances as Chan et al. (1979) do.

        Values on a GPU stay there, and are not checked for being finite.
        """
        learners = active_learners.get()
        if isinstance(batch, Tensor) and (self._stays_on_device or not batch.is_cpu):
            tensor = learners.joined(self._rows(batch.detach().to(self.mean)))
            own = self.mean.view(-1), self.mean_residue.view(-1), self.std.view(-1)
            if len(tensor):
                _merge_rows(tensor, *own, self.count.view(1), self.clip_outliers)
            return
        is_single = getattr(batch, "dtype", None) == np.float32  # which the loop widens itself
        values = np.asarray(batch, np.float32 if is_single else np.float64, order="C")
        rows = learners.joined(self._rows(values))
        buffers = self.mean, self.mean_residue, self.std
        moments = [np.asarray(to_array(buffer), np.float32).reshape(-1) for buffer in buffers]
        count = np.array([int(self.count)], np.int64)
        if self.clip_outliers and not count[0]:
            rows = _first_rows_clipped(rows)
        if _merge(rows, *moments, count, np.empty((4, rows.shape[1])), int(self.clip_outliers)):
            self._refuse(values)
        if rows.size:
            for buffer, moment in zip(buffers, moments, strict=True):
                buffer.copy_(torch.from_numpy(moment).view(buffer.shape))
            self.count.fill_(int(count[0]))

    def _bind_update(self, values: Array) -> BoundCall:
        """`update(values)` after the first, into the buffers: bind again if they are replaced."""
        buffers = self.mean, self.mean_residue, self.std, self.count
        if not values.flags.c_contiguous or self.mean.dtype != torch.float32:
            raise ValueError("Only contiguous values and float32 statistics can be bound.")
        rows = self._rows(values)
        return _merge.compiled.bind(
            rows,
            *(buffer.view(-1).numpy() for buffer in buffers),
            np.empty((4, rows.shape[1])),
            int(self.clip_outliers),
            fail=lambda: self._refuse(values),
        )

    def _rows(self, values: Any) -> Any:
        shape = tuple(self.mean.shape)
        if values.shape[values.ndim - len(shape) :] != shape:
            self._refuse(values)
        return values.reshape(math.prod(values.shape) // max(math.prod(shape), 1), math.prod(shape))

    def _refuse(self, values: Array) -> NoReturn:
        shape = tuple(self.mean.shape)
        raise ValueError(
            f"Expected finite values ending in shape {shape}; got {tuple(values.shape)}."
        )


class ObsNormalizers(nn.ModuleDict):
    """One for each part of an observation that has one. Critics and targets share the policy's.

    They are keyed by the part's position among the sorted leaves, since a key of the observation
    may hold any character.
    """

    is_following = False

    def follow(self, leader: "ObsNormalizers") -> None:
        """Use `leader`'s statistics, until a `load_state_dict` gives this its own."""
        self.update(dict(leader.items()))
        self.is_following = True

    def _load_from_state_dict(self, *arguments: Any, **options: Any) -> None:
        if self.is_following:
            self.update({key: copy.deepcopy(normalizer) for key, normalizer in self.items()})
            self.is_following = False
        super()._load_from_state_dict(*arguments, **options)

    def forward(self, obs: Tree) -> Tree:
        if not self:
            return obs
        if isinstance(obs, Context):
            return obs._with_obs(self)
        leaves = tree.leaves(obs)
        for position, normalizer in self.items():
            leaves[int(position)] = normalizer(leaves[int(position)])
        return tree.from_leaves(obs, leaves)

    def _take_in(self, obs: Tree) -> None:
        leaves = tree.leaves(obs)
        for position, normalizer in self.items():
            assert isinstance(normalizer, Normalizer)
            normalizer.update(leaves[int(position)])


def normalizers_for(leaf_specs: Tree) -> ObsNormalizers:
    """One for each Box that is not an image."""
    return ObsNormalizers(
        {
            str(position): Normalizer(spec.shape, clip_outliers=True)
            for position, spec in enumerate(tree.leaves(leaf_specs))
            if isinstance(spec, Box) and not is_image(spec)
        }
    )


def _first_rows_clipped(rows: Array) -> Array:
    """With no statistics yet, judge by the middle nine tenths, which span 3.3 deviations."""
    if len(rows) < _ENOUGH_ROWS or not np.isfinite(rows).all():
        return rows
    low, high = np.quantile(np.float64(rows), (0.05, 0.95), axis=0, method="nearest")
    mean, std = (low + high) / 2, (high - low) / 3.3
    is_far = (np.abs(rows - mean) > _FAR * std) & (std > 2 * _LEAST_STD)
    return np.where(is_far, mean + _CLIPPED * std * np.sign(rows - mean), rows).astype(rows.dtype)


def _merge_loop(
    rows: Array, mean: Array, residue: Array, std: Array, count: Array, sums: Array, clips: int
) -> int:
    """Returns 1, and changes nothing, if a value is not finite. `sums` is `[4, column]` scratch."""
    size, width = rows.shape
    if not size:
        return 0
    reach, outliers = sums[2], sums[3]
    for column in range(width):
        sums[0, column] = sums[1, column] = outliers[column] = 0.0
        # An entry that has been constant gives no hint of its scale.
        is_judged = clips and count[0] >= _ENOUGH_ROWS and std[column] > 2 * _LEAST_STD
        reach[column] = _FAR * std[column] if is_judged else math.inf
    is_finite = True
    for row in range(size):
        for column in range(width):
            is_finite &= math.isfinite(rows[row, column])
            sums[0, column] += rows[row, column]
            outliers[column] += abs(np.float64(rows[row, column]) - mean[column]) > reach[column]
    if not is_finite:
        return 1
    for column in range(width):
        sums[0, column] /= size
    for row in range(size):
        for column in range(width):
            deviation = rows[row, column] - sums[0, column]
            sums[1, column] += deviation * deviation

    for column in range(width):
        if 0 < outliers[column] < max(_COMMON_ROWS, _COMMON_SHARE * (size + count[0])):
            total = squares = 0.0
            for row in range(size):
                deviation = np.float64(rows[row, column]) - mean[column]
                if abs(deviation) > reach[column]:
                    deviation = math.copysign(_CLIPPED * std[column], deviation)
                total, squares = total + deviation, squares + deviation * deviation
            sums[0, column] = mean[column] + total / size
            sums[1, column] = max(squares - total * total / size, 0.0)

    new = size / (size + count[0])
    for column in range(width):
        old_mean, old_std = np.float64(mean[column]) + residue[column], np.float64(std[column])
        shift = sums[0, column] - old_mean
        variance = (1 - new) * (old_std * old_std) + new * (sums[1, column] / size)
        spread = math.sqrt(variance + new * (1 - new) * (shift * shift))
        std[column] = _LEAST_STD if spread < _LEAST_STD else spread
        mean[column] = merged = old_mean + new * shift
        residue[column] = merged - mean[column]
    count[0] += size
    return 0


def _merge_twin(
    rows: Array, mean: Array, residue: Array, std: Array, count: Array, _sums: Array, clips: int
) -> int:
    if not len(rows):
        return 0
    if not np.isfinite(rows).all():
        return 1
    _merge_rows(np.asarray(rows, np.float64), mean, residue, std, count, bool(clips))
    return 0


def _merge_rows(rows: Any, mean: Any, residue: Any, std: Any, count: Any, clips: bool) -> None:
    """The loop's arithmetic on whole arrays or tensors, with no branch on a value."""
    xp, size = namespace(rows), len(rows)
    if clips:
        is_judged = (std > 2 * _LEAST_STD) & (count >= _ENOUGH_ROWS)
        is_far = (abs(rows - mean) > _FAR * std) & is_judged
        outliers = is_far.sum(0)
        is_far &= (outliers < _COMMON_ROWS) | (outliers < _COMMON_SHARE * (size + count))
        rows = xp.where(is_far, mean + _CLIPPED * std * xp.sign(rows - mean), rows)
    offsets = rows - rows[0]  # so that float32 finds the mean of a constant entry exactly
    new, centre = size / (size + count), offsets.mean(0)
    shift, spread = rows[0] - mean - residue + centre, ((offsets - centre) ** 2).mean(0)
    variance = (1 - new) * std * std + new * spread + new * (1 - new) * shift**2
    std[:] = xp.sqrt(variance).clip(_LEAST_STD)
    before, change = tree.copy(mean), residue + new * shift
    mean[:] = before + change
    residue[:] = change - (mean - (before + xp.zeros_like(change)))
    count += size


_merge = Kernel(_merge_loop, _merge_twin)
