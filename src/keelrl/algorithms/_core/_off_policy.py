"""The base of algorithms that learn from a replay buffer, and what offline ones share with them."""

import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from keelrl import tree
from keelrl._random import derive_seed
from keelrl._support import capability, located, setting
from keelrl.algorithms._core._algorithm import Algorithm
from keelrl.algorithms._core._config import AlgorithmConfig
from keelrl.algorithms._core._own_settings import delegated
from keelrl.nn import Policy, QPolicy, SquashedActor, to_tensor
from keelrl.records import Batch
from keelrl.replay import STRATEGIES, Prioritized, ReplayBuffer
from keelrl.specs import Box, Discrete, Leaf


@dataclass(frozen=True, kw_only=True)
class BatchConfig(AlgorithmConfig):
    max_grad_norm: float = 0.0
    hidden: tuple[int, ...] = (256, 256)
    activation: str = "relu"
    sequence_length: int = 8
    burn_in: int = setting(
        16, "steps that warm up the memory before a replayed sequence", at_least=0, at_most=2**12
    )
    batch_size: int = setting(256, "transitions in a gradient step", at_least=1, at_most=2**24)
    n_step: int = setting(1, "rewards summed before bootstrapping", at_least=1)
    mmap_dir: str | None = setting(None, "a folder for rows that are too many for memory")


@dataclass(frozen=True, kw_only=True)
class OffPolicyConfig(BatchConfig):
    """The settings of every off-policy algorithm. `keelrl train ALGO --help` explains each."""

    rollout_steps: int = 1
    updates_per_step: float = setting(1.0, "gradient steps for each transition", above=0)
    warmup_steps: int = setting(1000, "steps of uniform actions before learning starts", at_least=0)
    buffer_size: int = setting(1_000_000, "the replay buffer's capacity in rows", at_least=2)
    prioritized: bool = setting(False, "replay large errors more often")
    priority_alpha: float = setting(0.6, "how much priorities count", at_least=0, at_most=1)
    priority_beta: float = setting(
        0.4, "the weights' exponent at first; it rises to 1 over the run", at_least=0, at_most=1
    )
    hindsight: str | None = setting(
        None, "replay transitions with goals that their episode achieved", choices=STRATEGIES
    )
    hindsight_share: float = setting(
        0.8, "the share of replayed rows that get such a goal", at_least=0, at_most=1
    )

    def _updates_by(self, steps: Any) -> Any:
        """The gradient steps that so many transitions earn. Like the next, it takes arrays too."""
        return np.int64(np.maximum(steps - self.warmup_steps, 0) * self.updates_per_step)

    def _beta_at(self, progress: Any) -> Any:
        return 1 - (1 - self.priority_beta) * (1 - progress)


class BatchAlgorithm(Algorithm):
    """Learns from batches of transitions, whether of replay or of a dataset."""

    def draw_batch(self, source: Any) -> Batch:
        """Draw a batch for `update` from a `ReplayBuffer` or a `Dataset`.

        For a recurrent policy it is made of sequences, and its observations are in a `Context`.
        """
        config, learners = self.config, self._updater.learners
        length = min(config.sequence_length, config.batch_size) if self.policy._state_size else 1
        rows = learners.share(config.batch_size // length) * length
        # Learners hold the same dataset and draw alike from it, so each takes its own part.
        is_shared = learners.count > 1 and not isinstance(source, ReplayBuffer)
        rows *= learners.count if is_shared else 1
        batch: Batch
        if self.policy._state_size:
            batch = source._sample_windows(rows, length, config.burn_in)
        else:
            batch = source.sample(rows)
        return _part_of(batch, learners.rank, learners.count) if is_shared else batch

    def update(self, batch: Batch, *, progress: float = 0.0) -> dict[str, Tensor]:
        """Call `learn` once, on `batch` as tensors.

        Args:
            batch: Of arrays or tensors, as from `ReplayBuffer.sample`.
            progress: The share of the run so far, for `anneal` and the schedules.

        Returns:
            What `learn` returned. Tensors stay on their device, so that it is not kept waiting.
            `td_error`, if there is one, is `[batch]`, for `update_priorities`.
        """
        if not isinstance(batch, Batch) or batch.reward.ndim != 1:
            raise TypeError("update takes a batch of transitions, as from ReplayBuffer.sample.")
        updater = self._updater
        updater.anneal(progress)
        with updater.watching():
            results = updater.take_steps(1, as_tensors(batch, self.policy))
        if "td_error" in results and (shape := results["td_error"].shape) != batch.reward.shape:
            problem = f"td_error has shape {tuple(shape)}, in a batch of {len(batch.reward)}"
            raise ValueError(located(self.learn, f"{problem}. Return one error for each row."))
        return results


class OffPolicyAlgorithm(BatchAlgorithm):
    """Collects into a replay buffer, and learns from batches that are drawn from it.

    The policy is a `QPolicy` for Discrete actions, and a `SquashedActor` for a Box. Its normalizers
    take in each rollout. `learn` gets a `Batch` of tensors. It weights each row's loss by
    `batch.weight`, and returns `td_error`, `[batch]`, if it is to work with `prioritized`.
    """

    Config = OffPolicyConfig

    def make_buffer(self, num_envs: int, *, device: Any = None) -> ReplayBuffer:
        """An empty buffer with this algorithm's settings, for rollouts of so many environments.

        Args:
            num_envs: With several learners, this one's. Its buffer has its share of `buffer_size`.
            device: The environments' own, if they give tensors. The buffer then lies on the
                algorithm's device, and its noise is drawn there.
        """
        config, updater = self.config, self._updater
        if device is not None:
            updater.stay_on_device()
        capacity, learners = config.buffer_size, updater.learners
        if learners.count > 1:  # so that a ring is as long with any number of them
            capacity = capacity // (num_envs * learners.count) * num_envs
        priorities = Prioritized(alpha=config.priority_alpha, beta=config.priority_beta)
        buffer = ReplayBuffer(
            capacity,
            self.obs_spec if self.policy._traits.critic_keys else self.policy.obs_spec,
            self.policy.action_spec,
            num_envs=num_envs,
            n_step=config.n_step,
            gamma=config.gamma,
            frame_stack=config.frame_stack,
            sampler=priorities if config.prioritized else None,
            mmap_dir=config.mmap_dir,
            seed=derive_seed(learners.own_seed(updater.seed), "buffer"),
            device=self.device if updater.is_on_device else None,
        )
        buffer._set_capture(config.capture)
        # The trainer then gives it the environment's functions.
        buffer._awaits_hindsight = bool(capability(config, "hindsight"))
        return buffer

    def default_policy(self) -> Policy:
        is_discrete = isinstance(self.action_spec, Discrete)
        return self.make_policy(QPolicy if is_discrete else SquashedActor)

    def _is_before(self, steps: int) -> bool:
        return bool(self._updater.count < self.config._updates_by(steps))

    def _finish_building(self) -> None:
        super()._finish_building()
        if 0 < (steps := delegated(self, "critic_warmup") or 0) <= self.config.warmup_steps:
            warnings.warn(
                f"critic_warmup is {steps:,}, so it is over before learning starts, at "
                f"warmup_steps = {self.config.warmup_steps:,}. Make it the larger of the two.",
                RuntimeWarning,
                stacklevel=2,
            )


def _part_of(batch: Batch, rank: int, count: int) -> Batch:
    """Rows and their windows lie in the same order, so each array is cut alike."""
    whole = {name: getattr(batch, name) for name in Batch.__dataclass_fields__}
    return Batch(**tree.map_leaves(lambda leaf: np.array_split(leaf, count)[rank], whole))


def as_tensors(batch: Batch, policy: Policy) -> Batch:
    """On the policy's device, in the dtypes that networks take. Memory may be shared."""
    device = policy.device

    def as_action(spec: Leaf, leaf: Any) -> Tensor:
        return to_tensor(leaf, device).to(torch.float32 if isinstance(spec, Box) else torch.int64)

    others = ("reward", "discount", "terminated", "steps", "weight", "id", "extras")
    return Batch(
        obs=policy.to_tensors(batch.obs),
        action=tree.map_leaves(as_action, policy._action_specs, batch.action),
        next_obs=policy.to_tensors(batch.next_obs),
        **tree.map_leaves(
            lambda leaf: None if leaf is None else to_tensor(leaf, device),
            {name: getattr(batch, name) for name in others},
        ),
    )
