"""The entry points: `train`, `resume`, and the `Trainer` that both run to its end."""

import os
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from pathlib import Path
from types import TracebackType
from typing import Any

import torch

from keelrl.algorithms import Algorithm
from keelrl.envs import EnvSource
from keelrl.nn import Network
from keelrl.training._env_settings import ENV_SETTINGS
from keelrl.training._loops import Progress
from keelrl.training._run import Run
from keelrl.training._runner import Runner
from keelrl.training._start import (
    new_run,
    refuse_within_a_named_file,
    resolve_plan,
    sources_of,
    stored_run,
)

PathLike = str | os.PathLike[str]


def train(
    algorithm: str | type[Algorithm],
    env: Any,
    *,
    out: PathLike | None = None,
    config: PathLike | None = None,
    network: Network | None = None,
    progress: bool = False,
    **settings: Any,
) -> Run:
    """Train an agent, and save it in a folder that `resume` and `load_policy` can open.

    Under `torchrun`, the processes that call it alike learn together, and the first writes the run.

    Args:
        algorithm: A built-in algorithm's name, such as "ppo" or "sac"; a class of your own; or
            "file.py:Name" for one in a file. Offline algorithms, such as "bc", need `dataset=`.
        env: Anything that `make_env` takes.
        out: A new or empty folder. The default is a new one under `runs`.
        config: A TOML file of settings.
        network: Your own encoder of observations. See `keelrl.nn.ActorCritic`. If you give it as
            "file.py:Name", the run remembers it.
        progress: Show a progress bar.
        **settings: The hyperparameters that `keelrl train ALGORITHM --help` lists, such as
            `steps=100_000`. These beat the config file, which beats the environment's preset.
            `env_kwargs` may be a dict, `wrappers` may hold classes and functions, and `eval_env`
            may be anything that `env` may.

    Raises:
        ValueError: A setting is unknown or out of range. Nothing has been written.
        FileExistsError: `out` is not empty.
        DivergedError: A loss or a weight stopped being finite. The last checkpoint is kept.
    """
    options: dict[str, Any] = {"out": out, "config": config, "network": network}
    return Trainer(algorithm, env, progress=progress, **options, **settings)._finish()


def resume(
    path: PathLike,
    *,
    steps: int | None = None,
    env: Any = None,
    network: Network | None = None,
    device: str | torch.device | None = None,
    workers: int | None = None,
    ray: str | None = None,
    dataset: PathLike | None = None,
    progress: bool = False,
    algorithm: str | type[Algorithm] | None = None,
    env_kwargs: Mapping[str, Any] | None = None,
    wrappers: Sequence[Any] | None = None,
    eval_env: Any = None,
    eval_env_kwargs: Mapping[str, Any] | None = None,
) -> Run:
    """Finish a run from its last checkpoint, or train it for longer.

    Args:
        path: The run's folder.
        steps: A new total. Give one to train on after the run has ended, also if it ended by
            reaching `stop_at_return` or by running out of `patience`.
        env: The environment again, if it was given as an object or its file has moved.
        network: Your own network again, if it was given as an object or its file has moved.
        device: Another device to carry on with.
        workers: Another number of worker processes.
        ray: Another cluster, or "off" to carry on without one.
        dataset: The run's dataset again, if it has moved.
        progress: Show a progress bar.
        algorithm: Your own algorithm again, if no file names it or its file has moved.
        env_kwargs: Those that are objects which a file cannot hold, or changes to the others.
        wrappers: All of them again, if no file names one or its file has moved, or others.
        eval_env: That environment again, if it was given as an object or its file has moved.
        eval_env_kwargs: As `env_kwargs`.

    Raises:
        FileNotFoundError: There is no run at `path`.
        CheckpointError: No checkpoint is intact, or it does not fit the networks.
    """
    again: dict[str, Any] = {"env": env, "network": network, "dataset": dataset}
    again |= {"env_kwargs": env_kwargs, "wrappers": wrappers}
    again |= {"eval_env": eval_env, "eval_env_kwargs": eval_env_kwargs}
    changes: dict[str, Any] = {"steps": steps, "device": device, "workers": workers, "ray": ray}
    return Trainer.resume(
        path, algorithm=algorithm, progress=progress, **again, **changes
    )._finish()


class Trainer:
    """A run that hands control back to you after each rollout, or offline after each update.

    It takes the arguments of `train`, and logs, evaluates and saves as that does. Leaving the
    `with` block saves the run, also after a `break` or an error in your loop.

        with keelrl.Trainer("ppo", env, steps=100_000) as trainer:
            for progress in trainer:
                if progress.steps > 50_000:
                    trainer.env.call("set_level", 2)
        print(trainer.run)

    Within the block, torch's number of threads is the run's. What your loop draws from torch's
    generator does not change the run.
    """

    _hands_back_control = True
    _runner: Runner | None = None
    _cleanup: ExitStack | None = None
    _generator: Generator[Progress, None, None] | None = None

    def __init__(
        self,
        algorithm: str | type[Algorithm],
        env: Any,
        *,
        out: PathLike | None = None,
        config: PathLike | None = None,
        network: Network | None = None,
        progress: bool = False,
        **settings: Any,
    ) -> None:
        refuse_within_a_named_file()
        source, folder = EnvSource.of(env), None if out is None else Path(out).expanduser()
        plan, chosen = resolve_plan(algorithm, source, network, config, settings)
        sources = sources_of(plan, source, settings)
        self._prepare(partial(new_run, plan, sources, network, folder, chosen), progress)

    @classmethod
    def resume(cls, path: PathLike, *, progress: bool = False, **changes: Any) -> "Trainer":
        """A trainer that goes on from a run's last checkpoint.

        It takes the arguments of `keelrl.resume`. What `env.call` has changed is not in a
        checkpoint, so make those calls again.
        """
        refuse_within_a_named_file()
        names = "algorithm", "env", "network", "dataset", "steps", "device", "workers", "ray"
        if unknown := sorted(changes.keys() - {*names, *ENV_SETTINGS}):
            raise TypeError(f"resume cannot change {unknown[0]}. Edit the run's config.toml.")
        arguments: dict[str, Any] = dict.fromkeys(names) | changes
        trainer = cls.__new__(cls)
        trainer._prepare(partial(stored_run, Path(path).expanduser(), **arguments), progress)
        return trainer

    @property
    def algorithm(self) -> Any:
        """The algorithm, with its networks and optimizers. For several agents, index it by name."""
        return self._started().learner.algorithm

    @property
    def policy(self) -> Any:
        """The policy that is being trained. For several agents, index it by an agent's name."""
        return self.algorithm.policy

    @property
    def env(self) -> Any:
        """The batch of training environments. Use its `call`, and leave stepping to the trainer."""
        return self._started().learner.env

    @property
    def run(self) -> Run:
        """The run as it stands: after the `with` block, what `train` would return."""
        return self._started().result()

    def __enter__(self) -> "Trainer":
        if self._runner is not None:
            raise RuntimeError("A trainer runs once. To go on with its run, use Trainer.resume.")
        self._cleanup = ExitStack()
        self._runner = self._cleanup.enter_context(self._open())
        if self._hands_back_control:
            self._runner.note_state()
        return self

    def __iter__(self) -> Iterator[Progress]:
        """Train, and yield a `Progress` after each rollout. After a `break`, it can go on."""
        return self._in_own_block() if self._runner is None else self._turns(every_rollout=True)

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        cleanup, self._cleanup = self._cleanup, None
        assert cleanup is not None
        with cleanup:
            if self._generator is not None:
                self._generator.close()
            if self._hands_back_control:
                self._started().save_changes()

    def __repr__(self) -> str:
        return f"Trainer({'not started' if self._runner is None else self.run})"

    def _prepare(self, opening: Callable[[], AbstractContextManager[Runner]], shows: bool) -> None:
        self._open, self._shows_progress = opening, shows

    def _started(self) -> Runner:
        if self._runner is None:
            raise RuntimeError("The trainer has not started. Write: with Trainer(...) as trainer:")
        return self._runner

    def _turns(self, *, every_rollout: bool) -> Iterator[Progress]:
        if self._cleanup is None:
            raise RuntimeError("The trainer is closed. To go on with its run, use Trainer.resume.")
        self._generator = self._generator or self._started().turns(
            every_rollout=every_rollout, show_progress=self._shows_progress
        )
        return self._generator

    def _in_own_block(self) -> Iterator[Progress]:
        with self:
            yield from self._turns(every_rollout=True)

    def _finish(self, goes_on: Callable[[Progress], bool] = lambda _: True) -> Run:
        """Asked only after evaluations, the off-policy loop can stay in machine code."""
        self._hands_back_control = False
        with self:
            for progress in self._turns(every_rollout=False):
                if not goes_on(progress):
                    break
        return self.run
