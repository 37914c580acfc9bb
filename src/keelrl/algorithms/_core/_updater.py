"""Runs an algorithm's gradient steps: counts them, sets the networks' modes, and captures them.

An algorithm holds all of this under one name, so that its own attributes cannot clash with ours.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from types import MethodType
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from keelrl import tree
from keelrl._arrays import to_numpy
from keelrl._capture import (
    Captured,
    DeviceRng,
    Replay,
    is_recording,
    line_of,
    load_rng_state,
    refuse,
)
from keelrl._support import capability, fraction, is_ours, located, whole_number
from keelrl.algorithms._core._constants import (
    constants_of,
    global_draws,
    names_read,
    warn_of_global_draws,
)
from keelrl.algorithms._core._early_stop import EarlyStop, mean_kl, snapshot
from keelrl.algorithms._core._own_settings import delegated
from keelrl.algorithms._core._parts import Parts, all_normalizers
from keelrl.algorithms._core._rates import LearningRates, first_rate
from keelrl.algorithms._core._results import (
    author_of,
    checked_results,
    means_on_host,
    require_finite,
)
from keelrl.algorithms._core._samples import Minibatches
from keelrl.algorithms._core._schedules import Schedules
from keelrl.algorithms._core._state import State
from keelrl.algorithms._core._warmup import Held, limit_actors_rate
from keelrl.nn import (
    Policy,
    active_learners,
    autocast_for,
    tf32_products,
    usual_defaults,
    usual_modes,
)

if TYPE_CHECKING:
    from keelrl.algorithms._core._algorithm import Algorithm
    from keelrl.nn import Network

ResultT = TypeVar("ResultT")


class Updater:
    """
    Attributes:
        step_name: The algorithm's method that is one update, and is captured.
        periods: The arguments that `every` has had. Each set of them that is due at once gets a
            recording of its own, since a recording holds no branch.
        transitions: On-policy, those of the rollouts that it has learned from, over all learners.
        held: During `critic_warmup`, what must not change. Those steps have their own recordings.
    """

    def __init__(self, algorithm: Algorithm, seed: int, network: Network | None) -> None:
        self.algorithm, self.seed, self.network = algorithm, seed, network
        self.rng, self.rates, self.schedules = algorithm.rng, LearningRates(), Schedules(algorithm)
        self.learners = active_learners.get()
        self.precision = _precision_of(algorithm.config)
        self._has_fed_normalizers = False
        self.step_name = "learn_minibatch" if hasattr(algorithm, "learn_minibatch") else "learn"
        self.count = self.rollouts = self.transitions = 0
        self.held: Held | None = None
        self._critic_warmup = 0
        self._early_stop: EarlyStop | None = None
        self.has_stepped = False  # in this `learn`, through `take_steps`
        self.diagnostics: dict[str, Any] = {}  # of this rollout, from `estimate_advantages`
        self.is_between_steps = False  # in a `learn` that leaves them to `learn_minibatch`
        self.unseen_obs: Any = None  # on-policy, a rollout's, until the normalizers have them
        self.replaced_weights: list[Tensor] = []  # of a policy that `build` has replaced
        self.periods: list[int] = []
        self.captured: dict[str, Captured[..., Any]] = {}
        self.state = State(self)
        self._config = algorithm.config
        self._parts, self._parts_are_current = Parts.of(algorithm), False
        self._replayed = torch.zeros((), dtype=torch.int64, device=algorithm.device)
        self._has_learned = False
        self._generation = 0  # of the recordings
        self._read: set[str] = set()  # the attributes that steps read, and that they change
        self.changed: set[str] = set()

    def __getstate__(self) -> dict[str, Any]:
        """A copy makes its own recordings."""
        return {**vars(self), "captured": {}, "held": None}

    @property
    def parts(self) -> Parts:
        # A recording is dropped if an object on its way to a tensor is replaced, even by an equal.
        if not self._parts_are_current and (found := Parts.of(self.algorithm)) != self._parts:
            self._parts = found
        self._parts_are_current = True
        return self._parts

    @property
    def is_on_device(self) -> bool:
        """Whether its data comes as tensors, which it then never reads on the host."""
        return isinstance(self.rng, DeviceRng)

    def stay_on_device(self) -> None:
        if not self.is_on_device:
            on_host, self.rng = self.rng, DeviceRng(self.rng, self.algorithm.policy.device)
            if self.algorithm.rng is on_host:  # and not one that a user's `build` has put there
                self.algorithm.rng = self.rng
            for normalizer in all_normalizers(self.parts.modules.values()):
                normalizer._stays_on_device = True

    def join_learners(self) -> None:
        """After `build`: all start from the first one's weights, and then draw their own noise."""
        if self.learners.count > 1:
            self.parts.join(self.learners)
            self.draw_apart()

    def draw_apart(self) -> None:
        """From the first learner, whose generator's state this one has so far."""
        if self.learners.rank:
            seed = self.learners.own_seed(int(self.rng.integers(2**63)))
            load_rng_state(self.rng, {"rng": np.random.default_rng(seed).bit_generator.state})

    def update_normalizers(self, obs: Any) -> None:
        policy = self.algorithm.policy
        with self.learners.active():
            # A run that began on a device may go on with arrays.
            if not (self.is_on_device and isinstance(tree.leaves(obs)[0], Tensor)):
                policy.update_normalizers(obs)
            elif self._has_fed_normalizers or any(int(n.count) for n in all_normalizers([policy])):
                self.capture(_update_normalizers)(policy, obs)
            else:  # with no statistics yet, outliers are told by quantiles, which the host takes
                policy.update_normalizers(tree.map_leaves(to_numpy, obs))
        self._has_fed_normalizers = True

    def forget_parts(self) -> None:
        self._parts_are_current = False

    def note_built(self) -> None:
        self.forget_parts()  # a list of them may have grown
        self.replaced_weights = []
        self.rates.full_rates(self.parts.optimizers)
        self.state.note_built()
        self._read_config()

    def set_count(self, count: int) -> None:
        self.count = count
        self._replayed.fill_(count)

    def anneal(self, progress: float) -> None:
        """Set what changes over the run, for an update at this share of it."""
        algorithm, config, optimizers = self.algorithm, self.algorithm.config, self.parts.optimizers
        if config is not self._config:  # settings are constants of a recording
            self.rates.replace(optimizers, self._config.learning_rate, config.learning_rate)
            self.captured, self._config = {}, config
            self.schedules.read_config()
            self._read_config()
        if self.schedules.of_rate or self.schedules.dials:
            progress = fraction("progress", progress)
            self.schedules.move_to(progress, algorithm.policy.device)
        self.rates.anneal(optimizers, self.schedules.rate_factor(progress))
        is_warming_up = self._critic_warmup and algorithm._is_before(self._critic_warmup)
        self.held = (self.held or Held.of(algorithm, self.parts)) if is_warming_up else None

    def warming_up(self) -> AbstractContextManager[None]:
        return self.held.still() if self.held else nullcontext()

    def _read_config(self) -> None:
        self.precision = _precision_of(self._config)
        self._critic_warmup = delegated(self.algorithm, "critic_warmup") or 0
        if self._critic_warmup:  # now, so that it is refused before the run begins
            self.held = Held.of(self.algorithm, self.parts)
        if limit := delegated(self.algorithm, "max_actor_learning_rate"):
            limit_actors_rate(self.algorithm, self.parts, limit)
        target_kl = delegated(self.algorithm, "target_kl")
        if target_kl and self.step_name == "learn":
            problem = "target_kl stops the epochs of fit, but this class has no learn_minibatch."
            raise ValueError(located(self.algorithm.learn, f"{problem} Leave target_kl out."))
        self._early_stop = EarlyStop(target_kl, self.algorithm.device) if target_kl else None

    @property
    def early_stop(self) -> EarlyStop | None:
        """None during the warm-up, when only the normalizers move the policy."""
        return None if self.held else self._early_stop

    def recount(self) -> bool:
        """Take the steps that were undone off the count, and say if there were any. It waits."""
        counted, self.count = self.count, int(self._replayed)
        return self.count < counted

    def capture(self, function: Callable[..., ResultT]) -> Captured[..., ResultT]:
        """`function`, replayed as `config.capture` says."""
        if function.__name__ not in self.captured:
            self.captured[function.__name__] = Captured(function, self.algorithm.config.capture)
        return self.captured[function.__name__]

    def fallback(self) -> str | None:
        """Why the updates run eagerly, or None if they are replayed or there has been none."""
        reasons = (function.fallback for function in reversed(self.captured.values()))
        reason = next(filter(None, reasons), None)
        if self.rollouts and self._has_learned and _step.__name__ not in self.captured:
            return "learn never calls fit, and only learn_minibatch is captured in this class."
        # A cause without a line of the user's is placed in this file, around their method.
        line = str(line_of(self.author_of(getattr(self.algorithm, self.step_name))))
        return reason and re.sub(rf"^{re.escape(__file__)}:\d+", lambda _: line, reason)

    def is_captured(self) -> bool:
        return _step.__name__ in self.captured and self.fallback() is None

    def is_due(self, period: int) -> bool:
        if self.is_between_steps:
            return (self.rollouts + 1) % whole_number("period", period, at_least=1) == 0
        if period not in self.periods:
            self.periods.append(whole_number("period", period, at_least=1))
            if (self.count + 1) % period == 0:  # so the recording's key does not tell the truth
                self._generation += 1
        return (self.count + 1) % period == 0

    def take_steps(
        self, count: int, batch: Any, minibatches: Minibatches | None = None
    ) -> dict[str, Any]:
        """Run the step `count` times, on `batch` or its next minibatch. Gives the last results."""
        algorithm, done, self.has_stepped = self.algorithm, 0, True
        if self._replayed.device != (device := algorithm.policy.device):
            self._replayed = self._replayed.to(device)
        results: dict[str, Any] = {}
        while done < count:
            self._parts = self.parts  # found now, since a recording may not keep what it finds
            step = self.capture(MethodType(_step, algorithm))
            due = tuple(period for period in self.periods if (self.count + 1) % period == 0)
            arguments = batch, minibatches, due, self._constants()
            # A user's step that runs in Python may read the count, so it gets one call at a time.
            is_steady = count - done > 1 and not self.periods
            is_steady = is_steady and (is_ours(type(algorithm)) or bool(step.recorded(*arguments)))
            times = count - done if is_steady else 1
            was_between, self.is_between_steps = self.is_between_steps, False
            try:
                results |= step.repeat(times, *arguments)
            except BaseException:  # Ctrl-C, perhaps, after some of them
                self.count = int(self._replayed)
                raise
            finally:
                self.is_between_steps = was_between
            self.count += times
            done += times
        return results

    def learn_in_python(self, rollout: Any) -> dict[str, Any]:
        """Call a `learn` that is expected to take its steps through `fit`."""
        algorithm, self.has_stepped, self.is_between_steps = self.algorithm, False, True
        try:
            with torch.enable_grad(), self.warming_up():
                results = checked_results(algorithm, algorithm.learn(rollout), algorithm.learn)
        finally:
            self.is_between_steps = False
        self.rollouts += 1
        if not self.has_stepped:  # it took them itself
            self.set_count(self.count + 1)
        return results

    def recorded(self, batch: Any, due: tuple[int, ...]) -> Replay | None:
        """The recording of a step at which these periods are due, if one serves from now on."""
        step = None if self.held or self.schedules.dials else self.captured.get(_step.__name__)
        return None if step is None else step.recorded(batch, None, due, self._constants())

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Around an update, to explain two mistakes that would be hard to trace."""
        algorithm = self.algorithm
        before = None
        if not self._has_learned:
            self.state.note_first_update()
            before = None if is_ours(type(algorithm)) else global_draws()
        try:
            with (
                usual_modes(keep_autocast=True),  # a user's loop may want it
                usual_defaults(),
                self.learners.active(),
                self.schedules.in_config() if self.schedules.dials else nullcontext(),
                tf32_products() if self.precision == "tf32" else nullcontext(),
            ):
                yield
        except AttributeError as error:
            if error.obj is algorithm and not is_ours(algorithm.build):
                advice = "Set it in build, or call super().build() there."
                raise AttributeError(located(algorithm.build, f"{error}. {advice}")) from error
            raise
        self._has_learned = True
        if before:
            warn_of_global_draws(before, algorithm.learn)

    def report(self, results: dict[str, Any]) -> dict[str, float]:
        """Bring the learners' means to the host in one transfer, and stop on divergence."""
        metrics = means_on_host(results, self._replayed.device, self.learners)
        require_finite(self.algorithm, metrics)
        if (rate := first_rate(self.parts.optimizers)) is not None:
            metrics.setdefault("learning_rate", rate)
        return metrics | {n: d.get() for n, d in self.schedules.dials.items() if n not in metrics}

    def _constants(self) -> Hashable:
        """So that a number which is set between updates gets a new recording."""
        numbers = sorted(constants_of(self.algorithm, self._read - self.changed))
        return self._generation, self.held is None, *numbers

    @contextmanager
    def noting_constants(self) -> Iterator[None]:
        """While recording, note which Python values the step reads, and which it changes."""
        snapshot = partial(constants_of, self.algorithm, vars(self.algorithm), in_modules=True)
        before, token = snapshot(), names_read.set(self._read)
        try:
            yield
        finally:
            names_read.reset(token)
        self.changed |= {name for name, _ in before ^ snapshot()}

    def author_of(self, method: Callable[..., Any]) -> Callable[..., Any]:
        return author_of(self.algorithm, method)


def _step(
    algorithm: Algorithm, batch: Any, minibatches: Minibatches | None, _due: Any, _constants: Any
) -> dict[str, Any]:
    """One update. The last two arguments only tell its recordings apart."""
    updater = algorithm._updater
    method = getattr(algorithm, updater.step_name)
    stop = updater.early_stop
    before = snapshot(updater.parts) if stop else []
    # One that is in train mode already is left alone, with any layer that its owner has frozen.
    resting = [module for module in updater.parts.trained if not module.training]
    try:
        for module in resting:
            module.train()
        with (
            torch.enable_grad(),
            updater.warming_up(),
            updater.noting_constants() if is_recording() else nullcontext(),
            autocast_for(updater.precision, algorithm.device),
        ):
            results = method(batch if minibatches is None else minibatches.next_of(batch))
    finally:
        for module in resting:
            module.eval()
    more_results = algorithm._after_step(results)
    if stop:
        stop.undo_if_past(mean_kl(algorithm, results, "target_kl"), before)
    updater._replayed += stop.goes_on.long() if stop else 1
    if updater.changed:
        refuse(
            f"it changes self.{min(updater.changed)} in Python. Change a tensor in place instead"
        )
    return checked_results(algorithm, results, method) | more_results


def _update_normalizers(policy: Policy, obs: Any) -> None:
    policy.update_normalizers(obs)


def _precision_of(config: Any) -> str:
    return capability(config, "precision") or "float32"
