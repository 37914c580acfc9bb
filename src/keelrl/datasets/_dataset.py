"""Loads a dataset into replay's storage."""

import os
import tempfile
import warnings
from typing import Any

from keelrl import tree
from keelrl._support import memory_limit, printable, whole_number
from keelrl.datasets._blocks import read_blocks
from keelrl.datasets._errors import DatasetError
from keelrl.datasets._info import DatasetInfo, Statistics
from keelrl.datasets._opening import checked_options, locate, opened_dataset
from keelrl.datasets._provenance import RecordedEnv
from keelrl.datasets._source import Source, Wanted
from keelrl.datasets._stacking import mostly_slides, size_of
from keelrl.datasets._summary import Summary
from keelrl.records import Batch
from keelrl.replay import ReplayBuffer, Sampler, fill
from keelrl.specs import Spec, is_shaped_as_stacks, leaf_specs, nbytes_of, stacked_spec

_MAX_MEMORY_SHARE = 0.5  # the share that a dataset may take before it is mapped


class Dataset:
    """Recorded transitions, sampled like those of a `ReplayBuffer`.

    Get one from `load_dataset`. `len(dataset)` is the number of transitions, and a notebook shows
    a summary of the episodes and their returns.

    Attributes:
        info: Facts about the file, such as each episode's return.
        obs_spec: The spec of one observation.
        action_spec: The spec of one action.
    """

    def __init__(self, buffer: ReplayBuffer, info: DatasetInfo) -> None:
        self._buffer = buffer
        self._reference_env: RecordedEnv | None = None
        self._wrapper_statistics: dict[str, Any] | None = None
        self.info = info
        self.obs_spec = buffer.obs_spec
        self.action_spec = buffer.action_spec
        loses_last_row = ~info.terminated & (info.unusable_rows > 0)
        self._longest = int((info.lengths - loses_last_row).max())

    @property
    def sampler(self) -> Sampler:
        """The sampler that chooses each batch's transitions."""
        return self._buffer.sampler

    def __len__(self) -> int:
        return len(self._buffer)

    def __repr__(self) -> str:
        return f"<Dataset of {len(self):,} transitions: {self.obs_spec} -> {self.action_spec}>"

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(Summary(self.info, self.obs_spec, self.action_spec)))

    def sample(self, batch_size: int) -> Batch:
        """Draws a batch of transitions.

        Args:
            batch_size: The number of transitions.

        Returns:
            NumPy arrays of shape `[batch_size, ...]`. They are copies, so changing them is safe.
        """
        return self._buffer.sample(batch_size)

    def sample_sequences(self, batch_size: int, length: int) -> Batch:
        """Draws sequences of consecutive transitions, each from within one episode.

        Args:
            batch_size: The number of sequences.
            length: The number of transitions in each.

        Returns:
            NumPy arrays of shape `[batch_size, length, ...]`. `id` and `weight` are `[batch_size]`.

        Raises:
            ValueError: No episode has `length` transitions.
        """
        if whole_number("length", length, at_least=1) > self._longest:
            raise ValueError(
                f"The longest episode has {self._longest} transitions. Ask for a shorter length."
            )
        return self._buffer.sample_sequences(batch_size, length)

    def _sample_windows(self, batch_size: int, length: int, burn_in: int) -> Batch:
        return self._buffer._sample_windows(batch_size, length, burn_in)

    def update_priorities(self, ids: Any, errors: Any) -> None:
        """Sets the priorities of sampled transitions to `|errors| + 1e-6`.

        Args:
            ids: A batch's `id`, as an array or a tensor of shape `[batch_size]`.
            errors: Their TD errors, as an array or a tensor of the same shape.
        """
        self._buffer.update_priorities(ids, errors)


def load_dataset(
    path: str | os.PathLike[str],
    *,
    n_step: int = 1,
    gamma: float = 0.99,
    sampler: Sampler | None = None,
    seed: int | None = None,
    obs_spec: Any = None,
    action_spec: Any = None,
    max_episode_steps: int | None = None,
    frame_stack: int = 1,
    mmap_dir: str | os.PathLike[str] | None = None,
) -> Dataset:
    """Loads an offline RL dataset: a flat (D4RL-style) HDF5 or `.npz` file, or a Minari dataset.

    Args:
        path: The file, a Minari dataset's folder or its `data` folder, or a local Minari id.
        n_step: The number of rewards that each sampled transition sums.
        gamma: The discount factor for those sums and for the batch's `discount`.
        sampler: How transitions are chosen, such as `Prioritized()`. By default, uniformly.
        seed: Seeds the sampling.
        obs_spec: An environment's observation spec or space. The data must fit it, and is cast
            to its dtypes. By default, the spec is taken from the file.
        action_spec: The same, for actions.
        max_episode_steps: The environment's time limit, for a flat file that does not mark
            timeouts.
        frame_stack: Each sampled observation holds this many frames along its first axis, with
            the newest last. Observations that are not such stacks already are stacked, and an
            episode's first stands in for those before it. Either way, each frame is stored once.
            `obs_spec` may be that of a frame or of a stack.
        mmap_dir: A folder in which to keep the data as a temporary memory-mapped file. A dataset
            larger than half of the machine's memory goes in the system's temporary folder.

    Returns:
        The dataset, ready to sample from.

    Raises:
        FileNotFoundError: There is no dataset at `path`.
        DatasetError: The file is damaged or ambiguous, or does not fit the specs. The message
            names the array and the row.
        ImportError: The format needs the `offline` extra, which is not installed.
        OSError: The disk has too little room for the memory-mapped file.

    Warns:
        RuntimeWarning: The file may have been misread, such as when its time limits appear to be
            marked as terminations.
    """
    wanted = checked_options(obs_spec, action_spec, max_episode_steps, frame_stack)
    found, frame_stack = locate(path), wanted.frame_stack
    with opened_dataset(found, wanted) as source:
        options = {"n_step": n_step, "gamma": gamma, "sampler": sampler, "seed": seed}
        sampled_spec = _settle_stacking(source, wanted)
        buffer = _buffer_for(source, sampled_spec, frame_stack, mmap_dir, options)
        statistics = Statistics(source)
        fill(buffer, map(statistics.add, read_blocks(source, frame_stack)))
        if not len(buffer):
            raise DatasetError(
                "No row forms a transition: each is a truncated episode of its own. "
                "Add next_observations, or correct the flags."
            )
        info = statistics.finish(found)
    for warning in source.warnings:
        warnings.warn(printable(f"{found}: {warning}"), RuntimeWarning, stacklevel=2)
    dataset = Dataset(buffer, info)
    dataset._reference_env = source.reference_env
    dataset._wrapper_statistics = source.statistics
    return dataset


def _settle_stacking(source: Source, wanted: Wanted) -> Spec:
    """Decide `source.holds_frames`, and give the spec of the observations that are sampled."""
    stored, given, frames = source.obs_spec, wanted.obs_spec, wanted.frame_stack
    if frames == 1:
        return stored
    if given is not None and size_of(given) != size_of(stored):
        source.holds_frames = size_of(given) > size_of(stored)
        return given if source.holds_frames else stored
    # The shape may be a stack's by chance, as CartPole's four numbers are.
    if is_shaped_as_stacks(stored, frames):
        if mostly_slides(block.runs for block in read_blocks(source)):
            return stored
        if any(len(leaf.shape) > 1 for leaf in tree.leaves(leaf_specs(stored))):
            source.warnings.append(
                f"The observations are shaped like stacks of {frames} frames, but do not slide by "
                "one frame with the newest last, so they are stacked. If they are stacks already, "
                "use frame_stack=1."
            )
    source.holds_frames = True
    return stacked_spec(stored, frames)


def _buffer_for(
    source: Source,
    obs_spec: Spec,
    frame_stack: int,
    mmap_dir: str | os.PathLike[str] | None,
    options: Any,
) -> ReplayBuffer:
    """In memory, room for the worst case: what is never written is never taken from the system."""
    specs = obs_spec, source.action_spec
    obs_bytes, action_bytes = map(nbytes_of, specs)
    row_bytes = obs_bytes // frame_stack + action_bytes + 16  # with the header and padding
    max_in_memory = _MAX_MEMORY_SHARE * memory_limit() / row_bytes
    capacity = source.steps + source.max_runs * frame_stack
    if source.max_runs == source.steps and (mmap_dir is not None or capacity > max_in_memory):
        # A mapped file takes all its space at once, so a second reading is the lesser cost.
        blocks = (block.runs for block in read_blocks(source, frame_stack))
        runs = sum(len(each.counts) - each.continues for each in blocks)
        capacity = source.steps + max(runs, 1) * frame_stack
    if mmap_dir is None and capacity > max_in_memory:
        mmap_dir = tempfile.gettempdir()
    try:
        return ReplayBuffer(capacity, *specs, frame_stack=frame_stack, mmap_dir=mmap_dir, **options)
    except OSError as error:
        if error.errno is not None:
            raise
        raise OSError(
            f"The dataset needs {capacity * row_bytes / 1e9:,.1f} GB of mapped storage, and "
            f"{mmap_dir} has less free. Give a folder on a larger disk as mmap_dir (--mmap-dir)."
        ) from error
