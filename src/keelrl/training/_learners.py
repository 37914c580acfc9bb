"""An algorithm, joined to what it learns from: environments, a dataset, or both."""

import json
import math
import re
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import asdict, replace
from typing import Any

import gymnasium

from keelrl._random import derive_seed
from keelrl._storage import State
from keelrl.algorithms import BatchConfig, OffPolicyAlgorithm, OffPolicyConfig
from keelrl.datasets import (
    Dataset,
    DatasetError,
    DatasetInfo,
    RecordedEnv,
    fingerprint,
    load_dataset,
)
from keelrl.envs import Env, EnvSource
from keelrl.nn import Learners, Network, active_learners
from keelrl.replay import Hindsight, ReplayBuffer, capacity_to_split, clip_rewards, split_into_rings
from keelrl.training._collecting import Environments
from keelrl.training._loops import (
    Progress,
    fit_normalizers,
    off_policy_runs,
    offline_runs,
    on_policy_loop,
    progress_of,
)
from keelrl.training._masking import with_masked_settled
from keelrl.training._plan import Plan
from keelrl.training._redistribution import share_of_rings
from keelrl.training._reference_env import reference_source


class Learner(ABC):
    """What the runner drives.

    Attributes:
        plan: The one given, with whatever the environments and the dataset have settled.
        dataset_info: None also after a resume that had no need to read the dataset again.
        dataset_statistics: Offline, those by which wrappers had scaled the recorded observations.
    """

    dataset_statistics: State | None = None
    dataset_info: DatasetInfo | None = None
    reference_scores: tuple[float, float] | None = None
    _reference_env: RecordedEnv | None = None

    def __init__(
        self, plan: Plan, envs: Environments, network: Network | None, dataset: Dataset | None
    ) -> None:
        plan = with_masked_settled(plan, envs.obs_spec, envs.action_spec, dataset)
        self.plan, self.env = plan, envs.env
        self.algorithm: Any = plan.algorithm.kind(
            envs.obs_spec,
            envs.action_spec,
            plan.config,
            network=network,
            device=plan.run.device,
            seed=plan.run.seed,
        )
        self.buffer: ReplayBuffer | None = None
        self.dataset_info = None if dataset is None else dataset.info
        self.reference_scores = None if dataset is None else dataset.info.reference_scores
        self._reference_env = None if dataset is None else dataset._reference_env
        self._recorded_in = None if dataset is None else dataset.info.env_id
        self._evaluation_sources: dict[EnvSource, EnvSource] = {}

    @property
    def algorithms(self) -> list[Any]:
        """One for each group of agents."""
        return [self.algorithm]

    def evaluation_source(self, source: EnvSource) -> EnvSource:
        """Where to evaluate: `source`, unless the dataset's reference scores belong to a variant.

        The first call warns if that cannot be made, so it is best made before training.
        """
        if self._reference_env is None:
            return source
        if source not in self._evaluation_sources:
            found = reference_source(source, self._reference_env, self._recorded_in)
            self._evaluation_sources[source] = found
            if found is not source and not self.plan.is_offline:
                warnings.warn(
                    f"The dataset's reference scores belong to {self._reference_env}, where only "
                    "evaluations are played. Set eval_every, and read normalized_score in "
                    "metrics.jsonl: the run's own is that of its training episodes.",
                    RuntimeWarning,
                    stacklevel=2,
                )
        return self._evaluation_sources[source]

    @abstractmethod
    def loop(self, steps: int, *, every_rollout: bool) -> Iterator[Progress]:
        """Without `every_rollout`, it need only report where the runner has something to do."""

    def start_new_episodes(self) -> None:  # noqa: B027
        """After something else has stepped its environments."""

    def read_statistics(self) -> State | None:
        """Those of the wrappers of the environments that a single agent learns in."""
        return None

    def restore_statistics(self, state: State) -> None:  # noqa: B027
        """Before the first step."""

    def redistributed(self, states: list[State]) -> State:
        """This learner's part of what another number of learners saved."""
        return states[0]

    def _pause_at(self, every_rollout: bool) -> Callable[[int], int] | None:
        return None if every_rollout else self._next_pause

    def _next_pause(self, steps: int) -> int:
        """The first step after `steps` at which the runner has something to do or to check."""
        run = self.plan.run
        if run.stop_at_return is not None and not self.plan.is_offline:
            return steps + 1
        intervals = filter(None, (run.log_every, run.eval_every, run.checkpoint_every))
        return min((steps // interval + 1) * interval for interval in intervals)

    @abstractmethod
    def progress(self) -> Progress: ...

    @abstractmethod
    def state_dict(self) -> State:
        """Of all but the algorithm."""

    @abstractmethod
    def load_state_dict(self, state: State) -> None: ...


class OnlineLearner(Learner):
    """With `resumes`, a checkpoint will fill the buffer, so a dataset is not read."""

    def __init__(
        self,
        plan: Plan,
        envs: Environments,
        network: Network | None,
        *,
        resumes: bool,
        hindsight: Hindsight | None = None,
    ) -> None:
        self._learners = learners = active_learners.get()
        plan = replace(plan, run=replace(plan.run, num_envs=envs.num_envs * learners.count))
        dataset = None if resumes or plan.run.dataset is None else _load(plan, envs)
        if dataset is not None:
            plan = _with_room_for(dataset, plan)
            if plan.run.clip_reward:
                clip_rewards(dataset._buffer)
            if dataset._wrapper_statistics:
                warnings.warn(
                    "The dataset's observations were normalized by a wrapper's fixed statistics, "
                    "so this run's own will be on another scale. Record and train without that "
                    "wrapper: normalize_obs does its job.",
                    RuntimeWarning,
                    stacklevel=2,
                )
        super().__init__(plan, envs, network, dataset)
        if envs.env.device is not None:
            self.algorithm._updater.stay_on_device()
        self._envs, self._collector = envs, envs.collector_for(self.algorithm.policy)
        if isinstance(self.algorithm, OffPolicyAlgorithm):
            self.buffer = self.algorithm.make_buffer(envs.num_envs)
            if hindsight and not self.buffer.hindsight:
                self.buffer.hindsight = hindsight
            if dataset is not None:
                _fill(self.buffer, dataset, learners, plan.config)
                fit_normalizers(self.algorithm.policy, dataset, self.buffer)
            if plan.run.steps <= (warmup := self.algorithm.config.warmup_steps):
                warnings.warn(
                    f"Nothing will be learned in {plan.run.steps:,} steps, "
                    f"since warmup_steps is {warmup:,}.",
                    RuntimeWarning,
                    stacklevel=2,
                )

    def loop(self, steps: int, *, every_rollout: bool) -> Iterator[Progress]:
        if self.buffer is None:
            return on_policy_loop(self.algorithm, self._collector, steps=steps)
        pause_at = self._pause_at(every_rollout)
        return off_policy_runs(
            self.algorithm, self._collector, self.buffer, steps=steps, pause_at=pause_at
        )

    def start_new_episodes(self) -> None:
        self._collector._start_new_episodes()

    def read_statistics(self) -> State | None:
        return self._envs.read_statistics()

    def restore_statistics(self, state: State) -> None:
        self._envs.restore_statistics(state)
        if isinstance(self.env, Env):  # whose first observations are in the old terms
            self.start_new_episodes()

    def redistributed(self, states: list[State]) -> State:
        own = {"collector": self._collector._for_other_envs(states[0]["collector"])}
        if self.buffer is not None:
            saved = [state["buffer"] for state in states]
            own["buffer"] = share_of_rings(saved, self._learners, self.buffer)
        return states[0] | own

    def progress(self) -> Progress:
        return progress_of(self.algorithm, self._collector, {})

    def state_dict(self) -> State:
        return {
            "collector": self._collector.state_dict(),
            "buffer": None if self.buffer is None else self.buffer.state_dict(),
            "reference_scores": self.reference_scores,
            # As text, since its kwargs may hold anything that JSON can.
            "reference_env": self._reference_env and json.dumps(asdict(self._reference_env)),
            "recorded_in": self._recorded_in,
        }

    def load_state_dict(self, state: State) -> None:
        self._collector.load_state_dict(state["collector"])
        if self.buffer is not None:
            self.buffer.load_state_dict(state["buffer"])
        self.reference_scores = state.get("reference_scores")
        if reference_env := state.get("reference_env"):
            self._reference_env = RecordedEnv(**json.loads(reference_env))
        self._recorded_in = state.get("recorded_in")


class OfflineLearner(Learner):
    """A checkpoint holds none of the dataset: only enough to notice another in its place."""

    def __init__(self, plan: Plan, envs: Environments, network: Network | None) -> None:
        self._dataset = _load(plan, envs)
        self._fingerprint = fingerprint(self._dataset)
        if plan.run.clip_reward:
            clip_rewards(self._dataset._buffer)
        super().__init__(plan, envs, network, self._dataset)
        self.buffer = self._dataset._buffer
        self.dataset_statistics = self._dataset._wrapper_statistics
        self._generator = self.buffer._rng.bit_generator

    def loop(self, steps: int, *, every_rollout: bool) -> Iterator[Progress]:
        pause_at = self._pause_at(every_rollout)
        return offline_runs(self.algorithm, self._dataset, steps=steps, pause_at=pause_at)

    def progress(self) -> Progress:
        done = self.algorithm.updates
        return Progress(steps=done, updates=done, episodes=0, mean_return=None, metrics={})

    def state_dict(self) -> State:
        return {
            "dataset": self._totals(),
            "fingerprint": self._fingerprint,
            "sampler_rng": self._generator.state,
        }

    def load_state_dict(self, state: State) -> None:
        if difference := self._difference_from(state):
            raise DatasetError(
                f"{self._dataset.info.path} is not the dataset that the run began with: "
                f"{difference}. Give the first one with --dataset, or start a new run."
            )
        self._generator.state = state["sampler_rng"]

    def _difference_from(self, state: State) -> str | None:
        for name, ours in self._totals().items():
            if not math.isclose(ours, saved := state["dataset"][name], abs_tol=1e-9):
                return f"its {name} is {ours}, and was {saved}"
        digests = state.get("fingerprint", {})  # the first release stored none
        changed = [name for name, digest in digests.items() if digest != self._fingerprint[name]]
        return f"its {' and '.join(changed)} differ" if changed else None

    def _totals(self) -> dict[str, float]:
        info = self._dataset.info
        return {
            "count of transitions": len(self._dataset),
            "count of episodes": info.episodes,
            "mean return": info.mean_return,
        }


def _load(plan: Plan, envs: Environments) -> Dataset:
    run, config = plan.run, plan.config
    assert run.dataset is not None
    assert isinstance(config, BatchConfig)
    registered = gymnasium.registry.get((plan.env or "").rpartition(":")[2])
    time_limit = registered.max_episode_steps if registered else None
    dataset = load_dataset(
        run.dataset,
        n_step=config.n_step,
        gamma=config.gamma,
        seed=derive_seed(run.seed, "dataset"),
        obs_spec=envs.obs_spec,
        action_spec=envs.action_spec,
        max_episode_steps=run.max_episode_steps or time_limit,
        frame_stack=config.frame_stack,
        mmap_dir=config.mmap_dir,
    )
    if dataset.obs_spec != envs.obs_spec:
        raise DatasetError(
            f"{dataset.info.path}: Its observations are shaped like stacks of "
            f"{config.frame_stack} frames, but do not slide by one frame with the newest last. "
            "Use frame_stack=1, or check that the dataset is of this environment."
        )
    if registered and (theirs := dataset.info.env_id) and _task(theirs) != _task(registered.id):
        warnings.warn(
            f"The dataset was recorded in {theirs!r}, but this run is in {registered.id!r}. "
            "Unless they are the same task, choose that environment.",
            RuntimeWarning,
            stacklevel=2,
        )
    return dataset


def _fill(buffer: ReplayBuffer, dataset: Dataset, learners: Learners, config: Any) -> None:
    """With this learner's part of the dataset."""
    if learners.count == 1:
        split_into_rings(dataset._buffer, buffer)
        return
    whole = ReplayBuffer(
        buffer.capacity * learners.count,
        buffer.obs_spec,
        buffer.action_spec,
        num_envs=buffer.num_envs * learners.count,
        frame_stack=buffer.frame_stack,
        sampler=buffer.sampler,
        mmap_dir=config.mmap_dir,
    )
    split_into_rings(dataset._buffer, whole)
    buffer.load_state_dict(share_of_rings([whole.state_dict()], learners, buffer))


def _task(env_id: str) -> str:
    """An id without its version. Tasks can share their specs, as Walker2d and HalfCheetah do."""
    return re.sub(r"-v\d+$", "", env_id)


def _with_room_for(dataset: Dataset, plan: Plan) -> Plan:
    config = plan.config
    assert isinstance(config, OffPolicyConfig)
    needed = capacity_to_split(dataset._buffer, plan.run.num_envs)
    if needed <= config.buffer_size:
        return plan
    warnings.warn(
        f"The dataset takes {needed:,} rows, and buffer_size is {config.buffer_size:,}. "
        "The buffer is made as large as both together.",
        RuntimeWarning,
        stacklevel=2,
    )
    return replace(plan, config=replace(config, buffer_size=needed + config.buffer_size))
