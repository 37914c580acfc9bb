"""Keeps the policy of a run's best evaluation, and counts the evaluations since."""

import math
import warnings
from dataclasses import asdict, dataclass
from pathlib import Path

from keelrl import _storage
from keelrl._storage import State
from keelrl.errors import CheckpointError
from keelrl.nn import AgentPolicies, Policy, write_policy_file


@dataclass(frozen=True)
class Score:
    steps: int
    eval_return: float


class BestPolicy:
    """The file holds its own score, since a kill can leave it ahead of the last checkpoint."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self.score = _score_in(path)

    def offer(self, policy: Policy | AgentPolicies, score: Score) -> None:
        if score.eval_return > (self.score.eval_return if self.score else -math.inf):
            write_policy_file(self._path, policy._file_state() | {"evaluation": asdict(score)})
            self.score = score


@dataclass
class Plateau:
    """The evaluations since the best. It is saved, so that a resumed run stops at the same one."""

    best: float | None = None
    evaluations: int = 0

    def note(self, eval_return: float) -> None:
        if self.best is None or eval_return > self.best:
            self.best, self.evaluations = eval_return, 0
        else:
            self.evaluations += 1

    def state_dict(self) -> State:
        return asdict(self)


def _score_in(path: Path) -> Score | None:
    if not path.exists():
        return None
    try:
        return Score(**_storage.load(path)["evaluation"])
    except _storage.NewerFormatError:
        raise
    except (CheckpointError, KeyError):
        aside = path.replace(path.with_name(f"{path.name}.damaged"))
        warnings.warn(
            f"{path} holds no evaluated policy, so it is now {aside.name}. "
            "The best of the evaluations to come will take its place.",
            RuntimeWarning,
            stacklevel=2,
        )
        return None
