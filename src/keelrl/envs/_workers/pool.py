"""A batch of environments that is split between worker processes."""

import os
import pickle
import warnings
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from keelrl import kernels, tree
from keelrl._processes import Failure, TimeLimit, WorkerLostError, WorkerProcess
from keelrl._random import derive_seed, env_seeds
from keelrl.envs._base import RESTARTED, Env, calls_lost, shard_name, split_envs
from keelrl.envs._infos import Info
from keelrl.envs._key_watch import KeyWatch
from keelrl.envs._pickling import pack_call
from keelrl.envs._workers.memory import Exchange, SharedMemory
from keelrl.errors import WorkerError
from keelrl.records import Array, Step
from keelrl.specs import Spec
from keelrl.tree import Tree

_LEAST_SECONDS_TO_START = 120.0  # imports take far longer than a step
_SECONDS_TO_CLOSE = 10.0
_MOST_RESTARTS_IN_A_ROW = 3

_WORKER = "keelrl.envs._workers.worker"
_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")


class WorkerPool(Env):
    """Environment i gets the same seed in any worker, so their number changes no result."""

    def __init__(
        self,
        packed_source: bytes,
        num_envs: int,
        workers: int,
        *,
        timeout: float | None,
        restart: bool,
        **options: Any,
    ) -> None:
        self._packed_source, self._options = packed_source, options
        self._shards = split_envs(num_envs, workers)
        self._all_workers = range(workers)
        self._timeout, self._restart = timeout, restart
        self._restarts_in_a_row = 0
        self._restarted: set[int] = set()  # workers whose restart no step has reported yet
        self._obs_before_restart: Tree = None
        self._playing: Any = False  # by environment and agent: has acted, and has not ended
        self._called: set[str] = set()
        self._first_seed: int | None = None  # which restarts derive theirs from
        self._memory = SharedMemory()
        self._processes: dict[int, WorkerProcess] = {}
        self._owned = self._processes, self._memory, os.getpid()
        self._finalizer = weakref.finalize(self, _shut_down, *self._owned, _SECONDS_TO_CLOSE)
        try:
            super().__init__(*self._start(self._all_workers, like=None), num_envs)
            self._exchange = Exchange.over(
                self._memory.key, self.obs_spec, self.action_spec, num_envs, slice(None)
            )
            self._attach(self._all_workers)
            if options["info_keys"]:
                self._key_watch = KeyWatch(options["info_keys"], num_envs)
        except BaseException:
            self._finalizer()
            raise

    def state_dict(self) -> dict[str, Any] | None:
        """As one process would give it, so that a run can resume with other workers."""
        if self._steps_taken is None or self._is_out_of_step or self._restarted:
            return None
        states, lost = self._request(self._all_workers, lambda _: ("state_dict",), self._timeout)
        if lost or None in states:  # the next step deals with one that was lost
            return None
        return {name: _joined([state[name] for state in states]) for name in states[0]}

    def load_state_dict(self, state: dict[str, Any] | None) -> bool:
        if state is None or any(_has_rows(v) and len(v) != self.num_envs for v in state.values()):
            return False

        def request(worker: int) -> Any:
            rows = slice(self._shards[worker].start, self._shards[worker].stop)
            return "load_state_dict", {k: v[rows] if _has_rows(v) else v for k, v in state.items()}

        steps = sum(episode["steps"] for episode in state.get("episodes", ()))  # to be replayed
        limit = self._timeout and self._timeout * (1 + steps)
        outcomes = self._request_or_raise(self._all_workers, request, limit)
        if loaded := self._is_loaded(next((each for each in outcomes if each is not True), True)):
            self._steps_taken, self._playing = state["steps_taken"], True
        return loaded

    def _describe(self) -> str:
        return f"{len(self._shards)} worker{'s' * (len(self._shards) > 1)}"

    def _reset(self, seeds: list[int] | None) -> Tree:
        if seeds is not None:
            self._first_seed = seeds[0]
        self._replace_busy()
        _, lost = self._request(self._all_workers, self._reset_request(seeds), self._timeout)
        if lost:
            self._recover(lost, seeds)
        self._restarted.clear()
        self._playing = False
        return tree.copy(self._exchange.obs)

    def _step(self, actions: Tree) -> Step:
        exchange = self._exchange
        tree.put(exchange.actions, ..., actions)
        self._remember_obs()
        # One that was restarted during a call sits this step out, since its actions are stale.
        stepping = [worker for worker in self._all_workers if worker not in self._restarted]
        answers, lost = self._request(stepping, lambda _: None, self._timeout)
        if lost:
            self._recover(lost, self._fresh_seeds())
        else:
            self._restarts_in_a_row = 0

        step = exchange.read()
        if keys := self._options["info_keys"]:
            replies = map(dict(zip(stepping, answers, strict=True)).get, self._all_workers)
            step.info = _join_infos([reply and reply[0] for reply in replies], keys, self._shards)
        if self._key_watch:
            self._key_watch.note(key for reply in answers if reply for key in reply[1])
        if self._restart:
            step.info[RESTARTED] = restarted = np.zeros(self.num_envs, np.bool_)
            if self._restarted:
                restarted[[env for worker in self._restarted for env in self._shards[worker]]] = (
                    True
                )
                tree.put(step.final_obs, restarted, tree.take(self._obs_before_restart, restarted))
                step.reward[restarted], step.terminated[restarted] = 0, False
                step.truncated |= restarted
                self._restarted.clear()
            if self.agents:
                self._truncate_agents(step, restarted)
        return step

    def _truncate_agents(self, step: Step, restarted: Array) -> None:
        """A game that was lost with its worker ends for each agent that was playing it."""
        final, playing = step.final_obs, self._playing | self._obs_before_restart["acts"]
        for name in ("acts", "reward", "terminated"):
            final[name][restarted] = 0
        final["truncated"][restarted] = playing[restarted]
        self._playing = playing & ~(final["terminated"] | final["truncated"])

    def _offered_mask(self) -> str | None:
        offers, _ = self._request([0], lambda _: ("offered_mask",), self._timeout)
        offer: str | None = offers[0]
        return offer

    def _call(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        request = "call", pack_call(name, args, kwargs)
        self._replace_busy()
        self._remember_obs()
        answers: dict[int, bytes] = {}
        waiting = list(self._all_workers)
        while waiting:
            replies, lost = self._request(waiting, lambda _: request, self._timeout)
            answers.update(zip(waiting, replies, strict=True))
            if waiting := list(lost):
                self._recover(lost, self._fresh_seeds())
        self._called.add(name)
        return [result for worker in self._all_workers for result in pickle.loads(answers[worker])]

    def _visit(self, function: Callable[[Any, Any], Any], values: Sequence[Any]) -> list[Any]:
        """It restarts no worker, since a run that is ending does this to save."""
        idle = [worker for worker, process in self._processes.items() if not process.busy]
        idle = [] if self._closed else idle
        answers, _ = self._request(idle, self._visit_request(function, values), self._timeout)
        results = dict(zip(idle, answers, strict=True))
        return [
            result
            for worker, shard in enumerate(self._shards)
            for result in results.get(worker) or [None] * len(shard)
        ]

    def _visit_request(
        self, function: Callable[[Any, Any], Any], values: Sequence[Any]
    ) -> Callable[[int], Any]:
        return lambda worker: ("visit", function, [values[env] for env in self._shards[worker]])

    def _remember_obs(self) -> None:
        """A restart overwrites the observations that its truncated episodes must end with."""
        if self._restart and not self._restarted:
            self._obs_before_restart = tree.copy(self._exchange.obs)

    def _close(self) -> None:
        del self._exchange  # the last views of the memory
        if not self._finalizer.detach():
            return
        limit = self._timeout and max(self._timeout, _SECONDS_TO_CLOSE)
        for worker, problem in _shut_down(*self._owned, limit).items():
            if isinstance(problem, Failure):
                raise problem.error(self._worker_name(worker))
            warnings.warn(f"{self._worker_name(worker)} {problem} as it closed.", RuntimeWarning, 3)

    def _start(self, workers: Sequence[int], like: tuple[Spec, Spec] | None) -> tuple[Spec, Spec]:
        for worker in workers:
            self._processes[worker] = WorkerProcess(_WORKER, _ONE_THREAD, self._memory.key)
        replies = self._request_or_raise(
            workers,
            lambda worker: ("build", self._packed_source, self._shards[worker], self._options),
            self._timeout and max(self._timeout, _LEAST_SECONDS_TO_START),
        )
        specs = [their_specs for their_specs, _, _ in replies]
        if problems := [problem for _, _, problem in replies if problem]:
            kernels.fall_back(problems[0])  # warns once, for all of them
        expected: tuple[Spec, Spec] = like or specs[0]
        for worker, other in zip(workers, specs, strict=True):
            if other != expected:
                raise ValueError(
                    f"{self._worker_name(worker)} has the specs {other}, but the first had "
                    f"{expected}. A factory must give the same spaces every time."
                )
        if replies and not like:
            self.agents = replies[0][1]
        for worker, (_, agents, _) in zip(workers, replies, strict=True):
            if agents != self.agents:
                raise ValueError(
                    f"{self._worker_name(worker)} has the agents {agents}, but the first had "
                    f"{self.agents}. A factory must list them in the same order every time."
                )
        return expected

    def _attach(self, workers: Sequence[int]) -> None:
        self._request_or_raise(workers, lambda _: ("attach", self._memory.key, self.num_envs), None)

    def _replace_busy(self) -> None:
        """Replace those that never answered a request, because of Ctrl-C or their own death."""
        busy = [worker for worker, process in self._processes.items() if process.busy]
        for worker in busy if self._called else ():
            message = f"{self._worker_name(worker)} is restarted.{calls_lost(self._called)}"
            warnings.warn(message, RuntimeWarning, stacklevel=4)
        self._replace(busy)

    def _replace(self, workers: Sequence[int]) -> None:
        for worker in workers:
            self._processes[worker].kill()
        try:
            self._start(workers, like=(self.obs_spec, self.action_spec))
            self._attach(workers)
            if self._on_restart:
                request = self._visit_request(*self._on_restart)
                self._request_or_raise(workers, request, self._timeout)
        except BaseException:
            self._steps_taken = None
            for worker in workers:
                self._processes[worker].busy = True  # of no use, until it is replaced in turn
            raise

    def _recover(self, lost: dict[int, str], seeds: list[int] | None) -> None:
        """Put new processes in place of the `lost` ones, at the start of new episodes."""
        self._restarts_in_a_row += 1
        if not self._restart:
            raise self._lost_error(lost, "With restart_workers, a new one takes its place.")
        if self._restarts_in_a_row > _MOST_RESTARTS_IN_A_ROW:
            raise self._lost_error(
                lost, f"{_MOST_RESTARTS_IN_A_ROW} restarts in a row have not helped."
            )
        for problem in lost.values():
            warnings.warn(
                f"{problem} It is restarted, and its episodes close as truncated."
                + calls_lost(self._called),
                RuntimeWarning,
                stacklevel=4,
            )
        self._replace(list(lost))
        self._restarted.update(lost)
        _, lost_again = self._request(list(lost), self._reset_request(seeds), self._timeout)
        if lost_again:
            self._recover(lost_again, seeds)

    def _fresh_seeds(self) -> list[int]:
        first, purpose = self._first_seed, f"restart at {self._steps_taken}"
        return env_seeds(None if first is None else derive_seed(first, purpose), self.num_envs)

    def _reset_request(self, seeds: list[int] | None) -> Callable[[int], Any]:
        shards, steps = self._shards, self._steps_taken
        return lambda worker: ("reset", seeds and [seeds[env] for env in shards[worker]], steps)

    def _request_or_raise(
        self, workers: Sequence[int], request: Callable[[int], Any], limit: float | None
    ) -> list[Any]:
        answers, lost = self._request(workers, request, limit)
        if lost:
            raise self._lost_error(lost, "Anything that it printed is above.")
        return answers

    def _request(
        self, workers: Sequence[int], request: Callable[[int], Any], limit: float | None
    ) -> tuple[list[Any], dict[int, str]]:
        """Every worker's answer, and what became of each that gave none."""
        processes = self._processes
        answers = dict.fromkeys(workers)
        lost: dict[int, str] = {}
        # One that needs this core is asked last and awaited first, so that it has it in between.
        order = sorted(workers, key=lambda worker: processes[worker].channel.shares_core)
        # While two are on one core, ours must fall idle for the system to move one here.
        is_spread = len({processes[worker].channel.their_core for worker in workers}) == len(order)
        try:
            for worker in order:
                processes[worker].request(request(worker))
            time_limit = TimeLimit(limit)
            for worker in reversed(order):
                if is_spread:
                    processes[worker].channel.spin_wait()
                try:
                    answers[worker] = processes[worker].reply(time_limit)
                except WorkerLostError as error:
                    when = f" at step {self._steps_taken}" if self._steps_taken else ""
                    lost[worker] = f"{self._worker_name(worker)} {error}{when}."
        except BaseException:  # Ctrl-C: some have stepped and some have not
            self._steps_taken = None
            raise
        for worker, answer in answers.items():
            if type(answer) is Failure:
                raise answer.error(self._worker_name(worker))
        return list(answers.values()), lost

    def _lost_error(self, lost: dict[int, str], advice: str) -> WorkerError:
        self._steps_taken, self._restarts_in_a_row = None, 0  # a reset will start it anew
        return WorkerError(" ".join([*lost.values(), advice]))

    def _worker_name(self, worker: int) -> str:
        return shard_name("Worker", worker, self._shards[worker])


def _shut_down(
    processes: dict[int, WorkerProcess], memory: SharedMemory, owner: int, limit: float | None
) -> dict[int, Failure | WorkerLostError]:
    """Close the environments and end the processes. Returns what went wrong in each."""
    if os.getpid() != owner:  # a forked copy of the program is exiting
        return {}
    problems: dict[int, Failure | WorkerLostError] = {}
    try:
        idle = {worker: process for worker, process in processes.items() if not process.busy}
        for process in idle.values():
            process.request(("close",))
        time_limit = TimeLimit(limit)
        for worker, process in idle.items():
            try:
                if failure := process.reply(time_limit):
                    problems[worker] = failure
                process.finish()
            except WorkerLostError as error:
                problems[worker] = error
    finally:
        for process in processes.values():
            process.kill()
        memory.close()
    return problems


def _has_rows(value: Any) -> bool:
    """Whether an entry of a state has a part for each environment."""
    return isinstance(value, list) or np.ndim(value) > 0


def _joined(parts: list[Any]) -> Any:
    if isinstance(parts[0], list):
        return [row for part in parts for row in part]
    return np.concatenate(parts) if np.ndim(parts[0]) else parts[0]


def _join_infos(infos: list[Any], keys: Sequence[str], shards: list[range]) -> Info:
    """Of all workers, with None for one that took no step."""
    values, flags = {}, {}
    for key in keys:
        values[key] = _join_info([info and info[key] for info in infos], shards)
        if any(isinstance(info, Info) for info in infos):
            flags[key] = _join_info([info and info.reported[key] for info in infos], shards)
    return Info(values, flags)


def _join_info(parts: Iterable[Array | None], shards: list[range]) -> Array:
    """One info entry of all workers. A worker that has no value for it gives float zeros."""
    reported = [
        part if part is not None and (part.dtype != float or part.ndim > 1 or part.any()) else None
        for part in parts
    ]
    like = next((part for part in reported if part is not None), np.zeros(0))
    return np.concatenate(
        [
            np.zeros((len(shard), *like.shape[1:]), like.dtype) if part is None else part
            for part, shard in zip(reported, shards, strict=True)
        ]
    )
