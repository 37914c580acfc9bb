"""The training loops, as generators: what happens between updates is up to their consumer."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from keelrl._support import located, settings_of
from keelrl.algorithms import (
    Algorithm,
    BatchAlgorithm,
    OffPolicyAlgorithm,
    OnPolicyAlgorithm,
)
from keelrl.collector import RolloutSource
from keelrl.datasets import Dataset
from keelrl.nn import ALONE, Policy, require_fit
from keelrl.replay import Prioritized, ReplayBuffer, all_transitions
from keelrl.training._compiled_loop import CompiledLoop, refuse_td_error
from keelrl.training._reports import Reports
from keelrl.training._stored_outliers import replace_outliers


@dataclass(frozen=True, slots=True, kw_only=True)
class Progress:
    """Where training stands.

    Attributes:
        steps: Transitions collected so far. Offline, the gradient steps.
        updates: Gradient steps taken so far.
        episodes: Training episodes that have ended.
        mean_return: Of the last 100 of them, or None before one has ended.
        metrics: What the last update since the last report returned. With it, once an episode has
            ended, `mean_length` and an `info/KEY` for each of `info_keys`, over the same episodes
            as `mean_return`. From a `Trainer`, also `eval_return` if an evaluation has just run.
    """

    steps: int
    updates: int
    episodes: int
    mean_return: float | None
    metrics: dict[str, float]


def on_policy_loop(
    algorithm: OnPolicyAlgorithm, collector: RolloutSource, *, steps: int
) -> Iterator[Progress]:
    """Collect and learn in whole rollouts, until the collector has taken at least `steps`."""
    _leave_outliers_to(collector, algorithm)
    while collector.steps < steps:
        share_done = collector.steps / steps
        algorithm.set_exploration(share_done)
        metrics = algorithm.update(collector.collect(), progress=share_done)
        yield progress_of(algorithm, collector, metrics)


def off_policy_loop(
    algorithm: OffPolicyAlgorithm,
    collector: RolloutSource,
    buffer: ReplayBuffer,
    *,
    steps: int,
) -> Iterator[Progress]:
    """Add rollouts to `buffer` and learn from it, until the collector has taken at least `steps`.

    Updates keep to `config.updates_per_step`, whatever the number of environments.
    """
    turns = off_policy_runs(algorithm, collector, buffer, steps=steps, pause_at=None)
    return (for_user(progress) for progress in turns)


def off_policy_runs(
    algorithm: OffPolicyAlgorithm,
    collector: RolloutSource,
    buffer: ReplayBuffer,
    *,
    steps: int,
    pause_at: Callable[[int], int] | None,
) -> Iterator[Progress]:
    """The same, but it may report nothing from any step to the one that `pause_at` gives."""
    _leave_outliers_to(collector, algorithm)
    if algorithm.config.replace_outliers and not collector.steps and buffer.device is None:
        replace_outliers(buffer)  # which a dataset may have filled
    compiled = CompiledLoop(algorithm, collector, buffer, steps)
    reports = Reports(algorithm, pause_at, collector.steps, steps)
    results: dict[str, Any] = {}

    while collector.steps < steps:
        config = algorithm.config
        until = min(pause_at(collector.steps), steps) if pause_at else None
        if until and (metrics := compiled.run(until)) is not None:
            yield progress_of(algorithm, collector, metrics)
            continue

        share_done, earned_before = collector.steps / steps, config._updates_by(collector.steps)
        algorithm.set_exploration(share_done)
        uniform = collector.steps < config.warmup_steps
        if reports.are_put_off:
            rollout = collector._collect_unsettled(uniform)
        else:
            rollout = collector.collect(uniform=uniform)
        buffer.extend(rollout)
        algorithm._updater.update_normalizers(buffer._for_normalizers(rollout.obs))
        earned = config._updates_by(collector.steps) - earned_before
        results |= learn_from_replay(algorithm, buffer, earned, share_done)
        if reports.is_due(collector.steps):
            if reports.are_put_off:
                collector._settle()  # first, since a fault of the environment may be the cause
            metrics, results = algorithm._updater.report(results) if results else {}, {}
            yield progress_of(algorithm, collector, metrics)


def learn_from_replay(
    algorithm: OffPolicyAlgorithm, buffer: ReplayBuffer, updates: int, share_done: float
) -> dict[str, Tensor]:
    """Take so many updates, and return the latest of each result."""
    priorities = buffer.sampler if isinstance(buffer.sampler, Prioritized) else None
    results: dict[str, Tensor] = {}
    for _ in range(updates):
        if priorities:
            priorities.beta = algorithm.config._beta_at(share_done)
        batch = algorithm.draw_batch(buffer)
        results |= algorithm.update(batch, progress=share_done)
        td_error = results.pop("td_error", None)
        if priorities:
            if td_error is None:
                problem = 'prioritized needs learn to return "td_error", one for each row.'
                raise ValueError(located(algorithm._updater.author_of(algorithm.learn), problem))
            if buffer.device is None and not td_error.isfinite().all():
                refuse_td_error()  # as divergence, and not as a bad priority
            buffer.update_priorities(batch.id, td_error)
    return results


def offline_loop(algorithm: BatchAlgorithm, dataset: Dataset, *, steps: int) -> Iterator[Progress]:
    """Learn from `dataset` until the algorithm has taken `steps` gradient steps in all.

    Before the very first, the policy's normalizers take in the whole dataset. With
    `config.replace_outliers`, the outliers in `dataset` are replaced, but not those in its file.
    """
    return offline_runs(algorithm, dataset, steps=steps, pause_at=None)


def offline_runs(
    algorithm: BatchAlgorithm,
    dataset: Dataset,
    *,
    steps: int,
    pause_at: Callable[[int], int] | None,
) -> Iterator[Progress]:
    """The same, with `pause_at` as in `off_policy_runs`."""
    _require_suitable(dataset, algorithm)
    if algorithm.config.replace_outliers:
        replace_outliers(dataset._buffer)
    if not algorithm.updates:
        fit_normalizers(algorithm.policy, dataset, dataset._buffer)
    reports = Reports(algorithm, pause_at, algorithm.updates, steps)
    results: dict[str, Any] = {}
    while algorithm.updates < steps:
        batch = algorithm.draw_batch(dataset)
        results |= algorithm.update(batch, progress=algorithm.updates / steps)
        td_error, done = results.pop("td_error", None), algorithm.updates
        if not reports.is_due(done):
            continue
        metrics, results = algorithm._updater.report(results), {}
        if td_error is not None and isinstance(dataset.sampler, Prioritized):  # only in own loops
            dataset.update_priorities(batch.id, td_error)
        yield Progress(steps=done, updates=done, episodes=0, mean_return=None, metrics=metrics)


def fit_normalizers(policy: Policy, dataset: Dataset, buffer: ReplayBuffer) -> None:
    """`buffer` is where the policy will learn the dataset from."""
    if policy.obs_normalizers or policy._critic_view:
        with ALONE.active():  # since each learner has all of it
            for batch in all_transitions(dataset._buffer):
                policy.update_normalizers(buffer._for_normalizers(batch.obs))


def _leave_outliers_to(collector: RolloutSource, algorithm: Algorithm) -> None:
    collector._obs_spec = algorithm.obs_spec
    if not algorithm.config.replace_outliers:
        collector._keep_outliers()


def _require_suitable(dataset: Dataset, algorithm: BatchAlgorithm) -> None:
    if not isinstance(dataset, Dataset):
        raise TypeError(f"dataset must come from load_dataset, but it is {dataset!r}.")
    if not isinstance(algorithm, BatchAlgorithm):
        raise TypeError(
            f"{type(algorithm).__name__} cannot learn from a dataset. Use BC, IQL, TD3BC or CQL."
        )
    policy, config = algorithm.policy, algorithm.config
    try:
        require_fit(policy, dataset.obs_spec, dataset.action_spec)
    except ValueError:
        raise ValueError(
            f"The policy maps {policy.obs_spec} to {policy.action_spec}, but this is {dataset!r}. "
            "Give the policy's specs to load_dataset, as obs_spec and action_spec."
        ) from None
    # Batches come with their discounts worked in, so the config's would be silently ignored.
    for name in {"gamma", "n_step"} & settings_of(type(config)).keys():
        if (ours := getattr(config, name)) != (theirs := getattr(dataset._buffer, name)):
            raise ValueError(
                f"The algorithm's {name} is {ours}, but the dataset's is {theirs}. "
                f"Give load_dataset {name}={ours}."
            )


def progress_of(
    algorithm: Algorithm, collector: RolloutSource, metrics: dict[str, float]
) -> Progress:
    return Progress(
        steps=collector.steps,
        updates=algorithm.updates,
        episodes=collector.episodes,
        mean_return=collector.mean_return,
        metrics=collector._to_log(metrics),
    )


def for_user(progress: Progress) -> Progress:
    """With no metrics if there was no update, which programs test for. The log has them all."""
    if all(name == "mean_length" or name.startswith("info/") for name in progress.metrics):
        return replace(progress, metrics={})
    return progress
