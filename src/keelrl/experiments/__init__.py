"""Many runs: seeds, sweeps, comparisons and plots."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from keelrl.experiments._compare import compare
    from keelrl.experiments._jobs import Job
    from keelrl.experiments._plot import draw_runs, plot
    from keelrl.experiments._seed_jobs import begin_seeds
    from keelrl.experiments._seeds import (
        SEEDS_FILE,
        SWEEP_FILE,
        finish_seeds,
        raise_failures,
        resume_seeds,
        started_processes,
        train_seeds,
    )
    from keelrl.experiments._study import Trial
    from keelrl.experiments._sweep import Sweep, resume_sweep, sweep

__all__ = ["Sweep", "Trial", "compare", "plot", "resume_seeds", "sweep", "train_seeds"]

# Imported on first use, so that a command can start its processes before anything loads torch.
_HOMES = {
    "_compare": ("compare",),
    "_jobs": ("Job",),
    "_plot": ("draw_runs", "plot"),
    "_seed_jobs": ("begin_seeds",),
    "_seeds": (
        *("SEEDS_FILE", "SWEEP_FILE", "finish_seeds", "raise_failures", "resume_seeds"),
        *("started_processes", "train_seeds"),
    ),
    "_study": ("Trial",),
    "_sweep": ("Sweep", "resume_sweep", "sweep"),
}

if not TYPE_CHECKING:  # a type checker would take this to allow any name

    def __getattr__(name: str) -> Any:
        for home, names in _HOMES.items():
            if name in names:
                return getattr(import_module(f"{__name__}.{home}"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
