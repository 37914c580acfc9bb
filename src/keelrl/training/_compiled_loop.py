"""Many turns of the off-policy loop in one call: act, step, add, sample, update, prioritize.

It runs the recordings that the Python loop made, and the buffer's and environment's own compiled
loops. So the two give the same bits, and either can take over from the other at any turn.
"""

import time
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np
import torch

from keelrl._capture import Captured, Replay, link, preparing, sequence
from keelrl._support import is_ours
from keelrl.algorithms import OffPolicyAlgorithm, as_tensors
from keelrl.collector import Collector, CompiledSteps, RolloutSource
from keelrl.errors import DivergedError
from keelrl.nn import Dial, Optimizer
from keelrl.records import Array
from keelrl.replay import (
    Prioritized,
    ReplayBuffer,
    bind_extend,
    bind_sample,
    bind_update_priorities,
    can_bind,
)

if TYPE_CHECKING:
    from keelrl._capture._blocks import Block

_SECONDS_A_CALL = 0.1  # so that Ctrl-C and the display are not kept waiting
_MOST_PERIODS = 4  # of `every`; each doubles the kinds of update
# The parts that a run is made of. An update's number adds a bit for each period that is due.
_COLLECT, _UPDATE = 0, 1


class CompiledLoop:
    def __init__(
        self,
        algorithm: OffPolicyAlgorithm,
        collector: RolloutSource,
        buffer: ReplayBuffer,
        total_steps: int,
    ) -> None:
        self._algorithm, self._collector, self._buffer = algorithm, collector, buffer
        self._total_steps = total_steps
        self._parts: _Parts | None = None
        self._rollouts_a_call = 1
        # The Python loop calls these, and this one does what keelrl's own would.
        replaced = algorithm.update, algorithm.set_exploration, algorithm.policy.update_normalizers
        self._is_possible = all(map(is_ours, replaced)) and type(buffer) is ReplayBuffer
        self._is_possible &= algorithm._updater.learners.count == 1

    def run(self, until: int) -> dict[str, float] | None:
        """Take some turns, up to the one that reaches step `until`, and return their last metrics.

        Returns None, having done nothing, if the next turn needs Python.
        """
        algorithm, collector, config = self._algorithm, self._collector, self._algorithm.config
        if not isinstance(collector, Collector) or not (parts := self._ready_parts(collector)):
            return None
        rows, num_envs = parts.steps.rollout.reward.shape
        size = rows * num_envs
        count = min(-(-(until - collector.steps) // size), self._rollouts_a_call)
        if noise := collector._noise:  # which Python draws
            count = min(count, noise.steps_ahead(rows) // rows)
        marks = collector.steps + size * np.arange(min(count, parts.steps.most_rollouts) + 1)
        order = parts.order(np.diff(config._updates_by(marks)))
        starts = np.flatnonzero(order == _COLLECT)
        if len(missing := np.flatnonzero(~parts.is_recorded[order])):  # that turn is Python's
            turn = np.searchsorted(starts, missing[0]) - 1
            order, starts = order[: starts[turn]], starts[:turn]
        if not len(starts):
            return None

        progress = marks[: len(starts)] / self._total_steps
        parts.schedule(progress)
        if noise:
            noise.take(rows * len(starts), rows, collector._rng)
        started = time.perf_counter()
        ended = collector._run_compiled(lambda: parts.run(order))
        pace = len(starts) / (time.perf_counter() - started + 1e-9)
        self._rollouts_a_call = max(1, min(int(pace * _SECONDS_A_CALL), 8 * self._rollouts_a_call))

        updater = algorithm._updater
        collector._count(rows * len(starts), num_envs, ended)
        collector._settle()
        updater.count += len(order) - len(starts)
        algorithm.set_exploration(progress[-1])
        metrics = {}
        if len(order) > len(starts):
            last_update = progress[np.searchsorted(starts, np.flatnonzero(order)[-1]) - 1]
            updater.anneal(last_update)
            if isinstance(sampler := self._buffer.sampler, Prioritized):
                sampler.beta = config._beta_at(last_update)
            metrics = updater.report(parts.scalars(order))
        parts.restore_rates()
        return metrics

    def _ready_parts(self, collector: Collector) -> "_Parts | None":
        updater = self._algorithm._updater
        if not (self._is_possible and updater.is_captured() and can_bind(self._buffer)):
            return None
        collector._start_screening()
        if len(updater.periods) > _MOST_PERIODS or not (steps := collector._compiled_steps()):
            return None
        if not all(isinstance(each, Optimizer) for each in updater.parts.optimizers.values()):
            return None
        parts = self._parts
        if parts is None or parts.steps is not steps or parts.periods != updater.periods:
            parts = self._parts = _Parts(self._algorithm, steps, self._buffer)
        parts.refresh()
        return parts if parts.is_recorded[_UPDATE:].any() else None


class _Parts:
    """Machine code for collecting a rollout, and for each kind of update."""

    @preparing()
    def __init__(
        self, algorithm: OffPolicyAlgorithm, steps: CompiledSteps, buffer: ReplayBuffer
    ) -> None:
        self._algorithm, self.steps, self._buffer = algorithm, steps, buffer
        self.periods = list(algorithm._updater.periods)
        self._beta = np.ones(1)
        self._batch, self._sample = bind_sample(buffer, algorithm.config.batch_size, self._beta)
        kinds = 2 ** len(self.periods)
        self._replays: list[Replay | None] = [None] * kinds
        self._results: list[dict[str, Any]] = [{} for _ in range(1 + kinds)]
        self.is_recorded = np.arange(1 + kinds) == _COLLECT

        assert steps.block is not None
        rollout, collecting = steps.rollout, [self._link_schedules()]
        collecting += [steps.block] * len(rollout.reward) + bind_extend(buffer, rollout)  # type: ignore[operator]
        for normalizer in algorithm.policy.obs_normalizers.values():
            collecting.append(normalizer._bind_update(rollout.obs))
        self._blocks = [sequence(collecting), *(sequence([]) for _ in range(kinds))]

    def order(self, updates: Array) -> Array:
        """The parts to run, for rollouts that are followed by so many updates each."""
        numbers = self._algorithm.updates + 1 + np.arange(updates.sum())
        kinds = np.full(len(numbers), _UPDATE)
        for bit, period in enumerate(self.periods):
            kinds += (numbers % period == 0) << bit
        return np.insert(kinds, np.cumsum(updates) - updates, _COLLECT)

    def refresh(self) -> None:
        """Take up the algorithm's recordings, if they are not the ones that are linked."""
        batch = as_tensors(self._batch, self._algorithm.policy)
        replays = [
            self._algorithm._updater.recorded(
                batch, tuple(period for bit, period in enumerate(self.periods) if due >> bit & 1)
            )
            for due in range(len(self._replays))
        ]
        if replays == self._replays:
            return
        with preparing():
            for kind, replay in enumerate(replays, _UPDATE):
                block = replay and self._link_update(kind, replay)
                self._blocks[kind], self.is_recorded[kind] = block or sequence([]), bool(block)
            self._replays, self._whole = replays, sequence(self._blocks)

    def schedule(self, progress: Array) -> None:
        """Have each rollout to come begin by setting what changes over the run."""
        columns = self._algorithm.config._beta_at(progress), *self._schedules(progress).values()
        self._table.numpy()[: len(progress)] = np.stack(columns, 1)
        self._row.zero_()

    def run(self, order: Array) -> None:
        self._whole.run_in_order(order)
        for replay in filter(None, self._replays):
            replay.note_writes()

    def restore_rates(self) -> None:
        """Python's loop anneals at an update, and this one at a rollout, which may earn none."""
        for dial in self._schedules(np.zeros(0)):
            dial.set(dial.get())

    def scalars(self, order: Array) -> dict[str, Any]:
        """The results of these parts, with the later ones' in place of the earlier ones'."""
        last = {k: np.flatnonzero(order == k)[-1:].tolist() for k in range(len(self._results))}
        results: dict[str, Any] = {}
        for kind in sorted(filter(last.get, last), key=last.__getitem__):
            results |= self._results[kind]
        return {name: result for name, result in results.items() if name != "td_error"}

    def _schedules(self, progress: Array) -> dict[Dial, Array]:
        """What `update` and `set_exploration` would set, at each of these shares of the run."""
        algorithm, updater, schedules = self._algorithm, self._algorithm._updater, {}
        if updater.schedules.of_rate:
            factors = np.fromiter(map(updater.schedules.rate_factor, progress.tolist()), np.float64)
            for optimizer, rate in updater.rates.full_rates(updater.parts.optimizers):
                schedules[optimizer._rate] = rate * factors
        if algorithm.exploration_rate(0.0) is not None:
            rates = map(algorithm.exploration_rate, progress.tolist())
            schedules[algorithm.policy._epsilon] = np.fromiter(rates, np.float64)
        return schedules

    def _link_schedules(self) -> "Block":
        dials = self._schedules(np.zeros(0))
        targets = [torch.from_numpy(self._beta)[0], *(dial.tensor for dial in dials)]
        table = self._table = torch.zeros(
            self.steps.most_rollouts, len(targets), dtype=torch.float64
        )
        row = self._row = torch.zeros(1, dtype=torch.int64)

        def advance() -> None:
            for target, value in zip(targets, table.index_select(0, row)[0], strict=True):
                target.copy_(value)
            row.add_(1)

        for column, target in enumerate(targets):  # so that recording it changes nothing
            table[0, column] = target
        captured = Captured(advance)
        captured()
        block = link(captured.recorded())  # type: ignore[arg-type]
        assert block is not None
        return block

    def _link_update(self, kind: int, replay: Replay) -> "Block | None":
        batch, outputs = self._batch, (output.clone() for output in replay.program.outputs)
        results = self._results[kind] = {
            name: slot if isinstance(slot, float) else next(outputs)
            for name, slot in replay.template.items()
        }
        if not (update := link(replay, batch.to("cpu"), results)):
            return None
        parts = [*self._sample, update]
        if isinstance(self._buffer.sampler, Prioritized):
            if "td_error" not in results:
                return None
            errors = results["td_error"].numpy()
            parts += bind_update_priorities(self._buffer, batch.id, errors, refuse_td_error)
        return sequence(parts)  # type: ignore[arg-type]


def refuse_td_error() -> NoReturn:
    raise DivergedError(
        "Training diverged: a TD error is not finite. "
        "Lower learning_rate, or normalize the observations and rewards."
    )
