"""The base of algorithms that learn from a dataset alone."""

from dataclasses import dataclass
from typing import Any

from keelrl._support import fixed
from keelrl.algorithms._core._off_policy import BatchAlgorithm, BatchConfig
from keelrl.nn import ActorCritic, GaussianHead, Policy

# Where the recorded actions have no noise, the likeliest standard deviation would be zero.
_LEAST_LOG_STD = -5.0


@dataclass(frozen=True, kw_only=True)
class OfflineConfig(BatchConfig):
    """The settings of every offline algorithm. `keelrl train ALGO --help` explains each."""

    rollout_steps: int = fixed(1)
    anneal: bool = True


class OfflineAlgorithm(BatchAlgorithm):
    """Learns from batches of a dataset. The environment serves only for evaluation.

    The policy is an `ActorCritic`, whose normalizers take in the whole dataset before the first
    update, and whose `log_std` is kept at -5 or above. `learn` gets a `Batch` of tensors, whose
    actions are the environment's: `policy.to_raw_action` gives them as the policy draws them.
    """

    Config = OfflineConfig

    def default_policy(self) -> Policy:
        return self.make_policy(ActorCritic)

    def _after_step(self, results: Any) -> dict[str, Any]:
        head = getattr(self.policy, "head", None)
        for part in getattr(head, "parts", [head]):
            if isinstance(part, GaussianHead):
                part.log_std.detach().clamp_(min=_LEAST_LOG_STD)
        return {}
