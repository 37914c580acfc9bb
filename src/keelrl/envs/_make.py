"""Builds a batched environment from whatever the user has."""

from collections.abc import Sequence
from typing import Any

from keelrl.envs._base import Env
from keelrl.envs._source import EnvSource


def make_env(
    env: Any,
    *,
    num_envs: int | None = None,
    workers: int = 0,
    backend: str = "auto",
    info_keys: Sequence[str] = (),
    worker_timeout: float | None = None,
    restart_workers: bool = False,
    masked: bool = False,
    device: Any = None,
) -> Env:
    """Make a vectorized environment: a batch of environments that step together.

    Args:
        env: A Gymnasium id, environment or vector environment; a PettingZoo id, module or
            environment; a `Dynamics`; a function or class that returns one of those objects when
            called with no arguments; or "file.py:name" or "module:name" for one of these.
        num_envs: How many environments to make. The default is 1, or the size of the vector
            environment that is given.
        workers: The number of processes to split the environments between. With 0, they step in
            this process.
        backend: For an id, "auto" uses the compiled version if there is one, "compiled" requires
            it, and "gymnasium" uses Gymnasium's own.
        info_keys: The entries of the environments' `info` dicts to put in `Step.info`.
        worker_timeout: The seconds that a worker may take over a step, a reset or a `call`.
        restart_workers: Replace a worker that dies or times out, instead of raising an error.
            Its episodes end as truncated, in a step that `Step.info["restarted"]` marks.
        masked: Put the action mask from `info["action_mask"]` or `action_masks()` in the
            observation, which becomes `{"observation": obs, "action_mask": mask}`.

    Returns:
        The batch. Call `reset` before the first `step`.

    Raises:
        ValueError: The id or name is unknown, or the arguments conflict. For example, an
            environment that already exists cannot be copied or moved to a worker.
        TypeError: `env` is not an environment, or has a space that keelrl does not support.
        FileNotFoundError: The file does not exist.
        ImportError: The environment needs a package that is not installed.
        WorkerError: Making an environment raised an exception in a worker.
    """
    return (
        EnvSource.of(env)
        .adapted(masked=masked)
        .make(
            num_envs,
            workers=workers,
            backend=backend,
            info_keys=info_keys,
            worker_timeout=worker_timeout,
            restart_workers=restart_workers,
            device=device,
        )
    )
