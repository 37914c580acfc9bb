"""Consumes the training loop, and logs, evaluates and saves between its updates."""

import hashlib
import pickle
import time
import warnings
from collections.abc import Callable, Generator
from contextlib import AbstractContextManager, ExitStack, closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from keelrl._capture import seconds_preparing
from keelrl._random import derive_seed
from keelrl._storage import State
from keelrl._support import located, score_text, settings_of
from keelrl.collector import RECENT_EPISODES
from keelrl.datasets import normalized
from keelrl.envs import EnvSource, pooled_statistics
from keelrl.errors import CheckpointError, DivergedError
from keelrl.nn import (
    AgentPolicies,
    OwnGenerators,
    Policy,
    Preprocessing,
    active_learners,
    misfit,
    split_spec,
)
from keelrl.specs import Spec
from keelrl.training._agents.learner import group_means
from keelrl.training._collecting import Environments
from keelrl.training._config_file import write_plan
from keelrl.training._directory import RunDirectory
from keelrl.training._display import Display
from keelrl.training._edits import FIXED_WHILE_RUNNING, remembered
from keelrl.training._evaluation import evaluate
from keelrl.training._learners import Learner
from keelrl.training._loops import Progress
from keelrl.training._metrics import MetricsLog, NoLog
from keelrl.training._players import RANDOM, Player
from keelrl.training._policy_file import load_policy
from keelrl.training._signals import deferred_signals
from keelrl.training._together import warn_if_apart
from keelrl.training._warm_up import warm_up

_SECONDS_BETWEEN_CHECKPOINTS = 30.0
_MOST_TIME_SAVING = 0.05  # a share of the run, which a large replay buffer would otherwise exceed


@dataclass(frozen=True, slots=True, kw_only=True)
class Run:
    """A finished run, which also serves as its own path. The totals include what came before
    a resume.

    Attributes:
        path: The run's folder.
        policy: The trained policy. For several agents, `policy["agent_0"]` is that agent's.
        steps: Transitions collected. Offline, the gradient steps.
        updates: Gradient steps.
        episodes: Training episodes that have ended.
        mean_return: Of the last 100 training episodes, or None if none has ended. Offline, where
            there are no such episodes, of the last evaluation.
        normalized_score: That on the scale of the dataset's reference scores, if it has any.
        train_seconds: Spent collecting and learning, without start-up, compiling, evaluation or
            saving.
        captured: Whether this call's updates were replayed as machine code.
        fallback: If they ran eagerly instead, why.
    """

    path: Path
    policy: Any
    steps: int
    updates: int
    episodes: int
    mean_return: float | None
    normalized_score: float | None
    train_seconds: float
    captured: bool = False
    fallback: str | None = None

    def __fspath__(self) -> str:
        return str(self.path)

    def __repr__(self) -> str:
        score = None if self.mean_return is None else score_text(self.mean_return)
        return (
            f"Run({str(self.path)!r}, steps={self.steps:_}, updates={self.updates:_}, "
            f"episodes={self.episodes:_}, mean_return={score}, "
            f"train_seconds={self.train_seconds:.1f}, captured={self.captured})"
        )


class Runner:
    directory: RunDirectory  # once the caller has locked it

    def __init__(
        self, learner: Learner, envs: Environments, env_source: EnvSource, generators: OwnGenerators
    ) -> None:
        self.plan = learner.plan
        self.learner = learner
        self._envs, self._env_source, self._generators = envs, env_source, generators
        self._algorithm = learner.algorithm
        self._policy: Policy | AgentPolicies = self._algorithm.policy
        self._eval_return: float | None = None
        self._train_seconds = 0.0
        self._unlogged: dict[str, float] = {}  # the latest of each metric, since the last line
        self._saved_config = self.plan.config
        self._noted: bytes | None = None
        self._learners = active_learners.get()
        self._writes = not self._learners.rank
        self._is_training = False  # it stays true after an error, when nothing may be saved
        self._read_statistics()
        self._opponent: Any = self.plan.run.eval_opponent
        if self._opponent not in (None, RANDOM):  # now, so that a wrong run shows at once
            self._opponent = load_policy(self._opponent, device=self._policy.device)
            Player(self._policy, sample=False, opponent=self._opponent).take_seats(envs.env)

    def restore(self, state: State, specs: tuple[Spec, Spec] | None) -> None:
        """Go on from a checkpoint, which was trained on `specs` if those are known."""
        if state.get("algorithm_name") != self.plan.algorithm.name:
            raise CheckpointError(
                f"The checkpoint is not of {self.plan.algorithm.name}, which config.toml names. "
                "Put back the run's own config.toml and checkpoints."
            )
        learners, states = self._learners, [state, *state.get("learners", ())]
        is_shared_anew = len(states) != learners.count
        state = self.learner.redistributed(states) if is_shared_anew else states[learners.rank]
        with self._seeded(learners.own_seed(0)):  # environments are reset, and may draw from torch
            self._algorithm.load_state_dict(state["algorithm"])
            for algorithm in self.learner.algorithms if is_shared_anew else ():
                algorithm._updater.draw_apart()
            if "wrappers" in state:  # first, so that they see that reset in the saved terms
                self._envs.restore_statistics(state["wrappers"])
            self.learner.load_state_dict(state)
        self._read_statistics(state.get("wrappers"))
        critic_keys = self.learner.algorithms[0].policy._traits.critic_keys
        obs_spec, _ = split_spec(self._envs.obs_spec, critic_keys)
        if specs and (problem := misfit(specs, (obs_spec, self._envs.action_spec))):
            warnings.warn(
                f"{problem} What it has learned is now read in the new terms. "
                "Unless you meant that, stop and put the environment back.",
                RuntimeWarning,
                stacklevel=3,
            )
        self._eval_return = state.get("eval_return")
        self._unlogged = state.get("unlogged", {})
        self._train_seconds = state["train_seconds"]
        if self._writes or not is_shared_anew:
            self._generators.restore(state)

    def progress(self) -> Progress:
        return self._scored(self.learner.progress())

    def reached_target(self) -> bool:
        if (target := self.plan.run.stop_at_return) is None:
            return False
        now = self.progress()
        is_settled = self.plan.is_offline or now.episodes >= RECENT_EPISODES
        return is_settled and now.mean_return is not None and now.mean_return >= target

    def result(self) -> Run:
        now, updaters = self.progress(), [each._updater for each in self.learner.algorithms]
        return Run(
            path=self.directory.path,
            policy=self._policy,
            steps=now.steps,
            updates=now.updates,
            episodes=now.episodes,
            mean_return=now.mean_return,
            normalized_score=normalized(now.mean_return, self.learner.reference_scores),
            train_seconds=self._train_seconds,
            captured=all(updater.is_captured() for updater in updaters),
            fallback=next(filter(None, (updater.fallback() for updater in updaters)), None),
        )

    def turns(self, *, every_rollout: bool, show_progress: bool) -> Generator[Progress, None, None]:
        """Train to the end of the plan. Closing this generator sooner saves the run."""
        if self.reached_target() or self.progress().steps >= self.plan.run.steps:
            if self._writes:
                self._policy.save(self.directory.policy)  # a kill may have left it one behind
            return
        run, before = self.plan.run, self.progress()
        self._is_training = True
        self.learner.evaluation_source(self._env_source)  # which warns now if it has to
        with self._generators.applied(), ExitStack() as cleanup:
            stop_requests = cleanup.enter_context(deferred_signals())
            warm_up(self.learner.buffer)
            log: MetricsLog | NoLog = NoLog()
            if self._writes:
                log = MetricsLog(self.directory, steps=before.steps, tensorboard=run.tensorboard)
            cleanup.enter_context(closing(log))
            display, interrupted = None, False
            if show_progress and self._writes:
                display = Display(self.plan, self.directory.path, before, self.learner.dataset_info)
                cleanup.callback(lambda: display.close(interrupted=interrupted))

            started = _training_clock()
            save_at = time.perf_counter() + _SECONDS_BETWEEN_CHECKPOINTS
            for now in self.learner.loop(run.steps, every_rollout=every_rollout):
                self._train_seconds += _training_clock() - started
                self._unlogged |= now.metrics
                needs_score = self.plan.is_offline and now.steps >= run.steps
                evaluates = needs_score or _crossed(run.eval_every, before, now)
                scores = self._evaluate() if evaluates else {}
                finished = now.steps >= run.steps or self.reached_target()
                if is_logged := finished or scores or _crossed(run.log_every, before, now):
                    log.write(self._next_line(now) | scores)
                if display:
                    display.update(self._scored(now))

                stopping = finished or bool(stop_requests)
                try:
                    if every_rollout and not stop_requests:
                        if self._has_statistics:
                            self._read_statistics()
                        with self._generators.suspended():
                            yield replace(self._scored(now), metrics=now.metrics | scores)
                except GeneratorExit:
                    stopping = True
                    if not is_logged:
                        log.write(self._next_line(now))
                self._follow_changes(log.sync)
                if run.checkpoint_every:
                    is_due = _crossed(run.checkpoint_every, before, now)
                else:
                    is_due = time.perf_counter() >= save_at
                stopping, is_due = self._agree(stopping, is_due)
                if stopping or is_due:
                    log.sync()
                    save_at = self._save()
                if stopping:
                    interrupted, self._is_training = not finished, False
                    if every_rollout:
                        self.note_state()
                    break
                self._generators.let_others_in()
                before, started = now, _training_clock()

    def note_state(self) -> None:
        """As the one that is saved, so that `save_changes` can tell whether it still is."""
        self._noted = _digest(self._algorithm) if self.progress().steps else None

    def save_changes(self) -> None:
        """Those that the user has made outside `turns`, or else a run that has not begun."""
        if self._is_training:
            return
        if any(self._learners.gather(_digest(self._algorithm) != self._noted)):
            with self._generators.applied():
                self._follow_changes(lambda: None)
                self._save()

    def _agree(self, stopping: bool, saves: bool) -> tuple[bool, bool]:
        """All learners stop if one does, and save if one would."""
        stops, savers = zip(*self._learners.gather((stopping, saves)), strict=True)
        if any(stops) and not stopping:
            message = (
                f"Learner {stops.index(True)} was asked to stop, so the run is saved and ends."
            )
            warnings.warn(message, RuntimeWarning, stacklevel=2)
        return any(stops), any(savers)

    def _follow_changes(self, sync_log: Callable[[], None]) -> None:
        """Those that `learn` or a trainer's loop has made to what the run was set up from."""
        algorithm, before = self._algorithm, self.plan.config
        if algorithm.policy is not self._policy:
            problem = (
                "self.policy was replaced during training, but the first one would go on acting. "
                "Change it in place, as with load_state_dict."
            )
            raise ValueError(located(algorithm.learn, problem))
        if algorithm.config is not before:
            fixed = FIXED_WHILE_RUNNING | ({"gamma"} if self.learner.buffer is not None else set())
            for name in sorted(fixed & settings_of(type(before)).keys()):
                if getattr(algorithm.config, name) != getattr(before, name):
                    algorithm.config = before
                    sync_log()
                    self._save()
                    raise ValueError(f"{name} cannot change during a run. Start a new one.")
            self.plan = replace(self.plan, config=algorithm.config)

    def _scored(self, progress: Progress) -> Progress:
        """An offline run plays no episodes of its own, so its score is the last evaluation's."""
        return (
            replace(progress, mean_return=self._eval_return) if self.plan.is_offline else progress
        )

    def _next_line(self, progress: Progress) -> dict[str, Any]:
        counts = {
            "steps": progress.steps,
            "updates": progress.updates,
            "episodes": progress.episodes,
            "mean_return": progress.mean_return,
            "train_seconds": round(self._train_seconds, 4),
        }
        metrics, self._unlogged = self._unlogged, {}
        # An algorithm's metric may have one of these names.
        return counts | {
            f"learn/{name}" if name in counts else name: value for name, value in metrics.items()
        }

    def _seeded(self, seed: int) -> AbstractContextManager[None]:
        is_exclusive = self._generators.is_exclusive
        return OwnGenerators(seed, self._policy.device, is_exclusive=is_exclusive).applied()

    def _read_statistics(self, known: State | None = None) -> State | None:
        """Those of the environments' wrappers, which the policy carries to its evaluations."""
        # Offline they have seen nothing, and the dataset's observations are what they are.
        statistics = known or (None if self.plan.is_offline else self._envs.read_statistics())
        pooled = pooled_statistics(statistics) or self.learner.dataset_statistics
        self._has_statistics = bool(pooled)
        if isinstance(self._policy, Policy):
            self._policy._preprocessing = Preprocessing(self._envs.frames_stacked, pooled)
        return statistics

    def _evaluate(self) -> dict[str, float]:
        scores = self._learners.gather(self._play() if self._writes else {})[0]
        self._eval_return = scores["eval_return"]
        return scores

    def _play(self) -> dict[str, float]:
        run, shared = self.plan.run, self._envs.shared
        source = self.learner.evaluation_source(self._env_source)
        self._read_statistics()
        with self._seeded(derive_seed(run.seed, "evaluation")):
            options: Any = {"episodes": run.eval_episodes, "opponent": self._opponent}
            result = evaluate(self._policy, shared or source, seed=run.seed, **options)
        if shared:
            shared._settle()  # what it has logged meanwhile is not of training
            self.learner.start_new_episodes()
        scores = {"eval_return": result.mean_return}
        if isinstance(self._policy, AgentPolicies):
            scores |= group_means(self._policy.groups, result.agent_returns, "eval_return")
            scores |= group_means(self._policy.groups, result.win_rates, "win_rate")
        if (score := normalized(result.mean_return, self.learner.reference_scores)) is not None:
            scores["normalized_score"] = score
        return scores

    def _save(self) -> float:
        """Write a checkpoint and the policy. Returns the time at which the next is due."""
        started = time.perf_counter()
        state = {
            "algorithm_name": self.plan.algorithm.name,
            "settings": remembered(self.plan.settings()),
            "algorithm": self._algorithm.state_dict(),
            "frames_stacked": self._envs.frames_stacked,
            "wrappers": self._read_statistics(),
            **self.learner.state_dict(),
            "eval_return": self._eval_return,
            "unlogged": self._unlogged,
            **{name: each.numpy() for name, each in self._generators.current_states().items()},
            "train_seconds": self._train_seconds,
        }
        if not all(parameter.isfinite().all() for parameter in self._policy.parameters()):
            raise DivergedError("Training diverged: a weight is not finite. Lower learning_rate.")
        warn_if_apart(self._policy, self._learners)
        if states := self._learners.gather_on_first(state):
            if self.plan.config is not self._saved_config:
                write_plan(self.directory.config, self.plan)
            others = {"learners": states[1:]} if states[1:] else {}
            self.directory.save_checkpoint(self.progress().steps, state | others)
            self._policy.save(self.directory.policy)
        self._saved_config = self.plan.config
        self._learners.gather(None)  # so that none goes on before the files are there
        ended = time.perf_counter()
        return ended + max(_SECONDS_BETWEEN_CHECKPOINTS, (ended - started) / _MOST_TIME_SAVING)


def _digest(algorithm: Any) -> bytes:
    return hashlib.sha256(pickle.dumps(algorithm.state_dict())).digest()


def _training_clock() -> float:
    return time.perf_counter() - seconds_preparing()


def _crossed(interval: int, before: Progress, now: Progress) -> bool:
    return interval > 0 and now.steps // interval > before.steps // interval
