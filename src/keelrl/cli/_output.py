"""What the training commands print."""

import json
import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from typing import TYPE_CHECKING, Any

from keelrl._support import Tolerant, command_line, score_text

if TYPE_CHECKING:
    from keelrl.training import Run

_IN_JSON = (
    *("steps", "updates", "episodes", "mean_return", "normalized_score", "train_seconds"),
    *("captured", "fallback", "eval_return", "best_return", "best_steps", "carried_over"),
)


@contextmanager
def stdout_reserved(reserved: bool) -> Iterator[None]:
    """Send all output to standard error, even a simulator's own, to leave room for JSON."""
    if not reserved or sys.stdout is None:
        yield
        return
    sys.stdout.flush()
    original = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        _flush_c_streams()
        os.dup2(original, 1)
        os.close(original)


@contextmanager
def output_of_training(as_json: bool) -> Iterator[None]:
    """A run outlives the reader of its output, whoever prints: we, a warning or an environment."""
    with stdout_reserved(as_json):
        streams: Any = Tolerant(sys.stdout), Tolerant(sys.stderr)
        with redirect_stdout(streams[0]), redirect_stderr(streams[1]):
            yield


def print_json(result: dict[str, Any]) -> None:
    print(json.dumps(result), flush=True)


def run_as_json(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {"path": str(fields["path"]), **{name: fields[name] for name in _IN_JSON}}


def report_run(run: "Run", *, as_json: bool) -> None:
    from keelrl.collector import RECENT_EPISODES
    from keelrl.distributed import launched_rank

    if launched_rank():
        return
    if as_json:
        print_json(run_as_json({name: getattr(run, name) for name in ("path", *_IN_JSON)}))
        return
    print(f"Trained for {run.steps:,} steps in {run.train_seconds:.1f} s.")
    if run.fallback:
        print(f"The updates ran eagerly, which is slower. {run.fallback}")
    is_offline = run.mean_return is not None and not run.episodes
    if run.mean_return is None:
        print("No episode has ended yet, so there is no score. Is there a time limit?")
    else:
        recent = min(run.episodes, RECENT_EPISODES)
        basis = "the last evaluation" if is_offline else f"the last {recent} episodes"
        print(f"Final score: {score_text(run.mean_return)}, the mean return of {basis}.")
    if run.eval_return is not None and not is_offline:
        print(f"Last evaluation: {score_text(run.eval_return)} (eval_return).")
    if run.best_return is not None:
        best = f"{score_text(run.best_return)}, at step {run.best_steps:,}"
        print(
            f"Best evaluation: {best}. eval, export and data record take that policy with --best."
        )
    if run.normalized_score is not None:
        print(f"Normalized score: {run.normalized_score:,.1f}, by the dataset's reference scores.")
    how = "on more episodes" if is_offline else "without exploration"
    print(f"To score it {how}: {command_line('keelrl', 'eval', run.path)}")


def _flush_c_streams() -> None:
    """Text that native code has buffered would otherwise follow the JSON, at exit."""
    import ctypes

    with suppress(OSError, AttributeError):
        ctypes.CDLL("ucrtbase" if sys.platform == "win32" else None).fflush(None)
