"""Builds a batched environment from whatever the user has."""

from collections.abc import Mapping, Sequence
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
    env_kwargs: Mapping[str, Any] | None = None,
    wrappers: Sequence[Any] = (),
    action_repeat: int = 1,
) -> Env:
    """Make a vectorized environment: a batch of environments that step together.

    Args:
        env: A Gymnasium id, environment or vector environment; a PettingZoo id, module or
            environment; a `Dynamics`; a simulator that gives tensors, which is a TorchRL `EnvBase`,
            a VMAS environment or "vmas:scenario", an Isaac Lab environment or rsl_rl's `VecEnv`;
            a function or class that returns one of those objects; or "file.py:name" or
            "module:name" for one of these. A function is called with `env_kwargs`. If it has a
            parameter `num_envs`, it makes the whole batch, and gets `num_envs`, and also
            `device` if it has that parameter.
        num_envs: How many environments to make. The default is 1, or the size of the vector
            environment or simulator that is given.
        workers: The number of processes to split the environments between. With 0, they step in
            this process, as a simulator that gives tensors must.
        backend: For an id, "auto" uses the compiled version if there is one, "compiled" requires
            it, and "gymnasium" uses Gymnasium's own. "torch" gives CartPole or Pendulum as tensors.
        info_keys: The entries of the environments' `info` dicts to put in `Step.info`.
        worker_timeout: The seconds that a worker may take over a step, a reset or a `call`.
        restart_workers: Replace a worker that dies or times out, instead of raising an error.
            Its episodes end as truncated, in a step that `Step.info["restarted"]` marks.
        masked: Put the action mask from `info["action_mask"]` or `action_masks()` in the
            observation, which becomes `{"observation": obs, "action_mask": mask}`.
        device: Where to put the environments of backend "torch", of "vmas:scenario", or of a
            function that takes it. The default is the CPU, or the function's own. It does not move
            other environments.
        env_kwargs: Keyword arguments for the id, the class or the function.
        wrappers: What to put around each environment, inmost first: classes, functions of an
            environment, or text such as "file.py:Name" or "TimeLimit(max_episode_steps=50)".
        action_repeat: Hold each action for so many steps, and add up their rewards.

    Returns:
        The batch. Call `reset` before the first `step`. If the environments give tensors, its
            `device` is theirs, and its observations and `Step`s hold tensors on it.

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
        .customized(env_kwargs, wrappers)
        .adapted(masked=masked, action_repeat=action_repeat)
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
