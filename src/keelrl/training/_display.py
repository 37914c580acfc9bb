"""Shows training as it goes: a live bar on a terminal, plain lines anywhere else."""

import sys
import time
from collections.abc import Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any

import gymnasium
from rich.console import Console
from rich.progress import BarColumn, TextColumn
from rich.progress import Progress as Bar

from keelrl._support import Tolerant, command_line, say, score_text
from keelrl.datasets import DatasetInfo
from keelrl.envs import EnvSource, gymnasium_id_of
from keelrl.training._algorithm_source import AlgorithmSource
from keelrl.training._loops import Progress
from keelrl.training._plan import Plan
from keelrl.training._presets import preset

_SECONDS_BETWEEN_LINES = 5.0
_SECONDS_BETWEEN_FRAMES = 0.2


class Display:
    def __init__(
        self,
        plan: Plan,
        path: Path,
        start: Progress,
        dataset: DatasetInfo | None = None,
        notes: Sequence[str] = (),
    ) -> None:
        self._total = plan.run.steps
        self._path = path
        self._first_steps = start.steps
        self._started = time.perf_counter()
        self._next_due = 0.0
        self._latest = self._shown = start
        self._eval_return: float | None = None
        self._is_offline = plan.is_offline

        verb = f"Resuming from step {start.steps:,}:" if start.steps else "Training"
        say(f"{verb} {plan.algorithm.name} on {plan.env or 'your environment'} in {path}", *notes)
        if dataset is not None:
            say(
                f"The dataset has {dataset.steps - dataset.unusable_rows:,} transitions in "
                f"{dataset.episodes:,} episodes, with a mean return of "
                f"{score_text(dataset.mean_return)}.",
                *dataset.notes,
            )
        self._bar: Bar | None = None
        output: Any = Tolerant(sys.stdout)
        console = Console(file=output)
        if output.isatty() and console.is_interactive:
            columns = BarColumn(bar_width=None), TextColumn("{task.description}", markup=False)
            self._bar = Bar(*columns, console=console, auto_refresh=False)
            self._task = self._bar.add_task("", total=self._total, completed=start.steps)
            self._bar.start()

    def update(self, progress: Progress, eval_return: float | None = None) -> None:
        self._latest, self._eval_return = progress, eval_return
        if time.perf_counter() >= self._next_due:
            self._show()

    def close(self, *, interrupted: bool) -> None:
        try:
            if self._latest is not self._shown:
                self._show()
        finally:
            if self._bar is not None:
                self._bar.stop()
        if interrupted:
            resume = command_line("keelrl", "resume", self._path)
            say(f"Stopped and saved at step {self._latest.steps:,}. To go on: {resume}")

    def _show(self) -> None:
        now = time.perf_counter()
        progress = self._shown = self._latest
        rate = (progress.steps - self._first_steps) / max(now - self._started, 1e-9)
        left = timedelta(seconds=round(min(max(self._total - progress.steps, 0) / rate, 1e9)))
        score = "-" if progress.mean_return is None else score_text(progress.mean_return)
        if self._eval_return is not None and not self._is_offline:  # where it is the return
            score += f"  eval_return {score_text(self._eval_return)}"
        text = (
            f"{progress.steps:,}/{max(self._total, progress.steps):,} steps  {rate:,.0f} steps/s  "
            f"return {score}  {left} left"
        )
        if self._bar is None:
            say(text)
            self._next_due = now + _SECONDS_BETWEEN_LINES
        else:
            self._bar.update(self._task, completed=progress.steps, description=text, refresh=True)
            self._next_due = now + _SECONDS_BETWEEN_FRAMES


def unused_preset(algorithm: AlgorithmSource, source: EnvSource, env: Any) -> list[str]:
    """A note, if a factory makes an id that has a preset. Only the id itself gets that."""
    if source.task is not None or not (env_id := gymnasium_id_of(env)):
        return []
    if env_id not in gymnasium.registry or not preset(algorithm, EnvSource.of(env_id).task):
        return []
    return [
        f"The preset for {env_id} is not used, since a factory makes the environment. "
        "To have it, give the id, with --env-kwargs and --wrapper."
    ]
