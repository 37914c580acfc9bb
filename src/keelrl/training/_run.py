"""What training returns."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from keelrl._support import score_text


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
        eval_return: The mean return of the last evaluation, or None if there was none.
        best_return: That of the best, whose policy `load_policy(run, best=True)` gives.
        best_steps: The step at which that one was played.
        carried_over: What this call took from `init_from`, and what it did not, in sentences.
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
    eval_return: float | None = None
    best_return: float | None = None
    best_steps: int | None = None
    carried_over: tuple[str, ...] = ()

    def __fspath__(self) -> str:
        return str(self.path)

    def __repr__(self) -> str:
        score = None if self.mean_return is None else score_text(self.mean_return)
        return (
            f"Run({str(self.path)!r}, steps={self.steps:_}, updates={self.updates:_}, "
            f"episodes={self.episodes:_}, mean_return={score}, "
            f"train_seconds={self.train_seconds:.1f}, captured={self.captured})"
        )
