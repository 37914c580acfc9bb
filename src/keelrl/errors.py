"""The failures that a program may want to tell apart from a plain wrong argument."""

__all__ = ["CheckpointError", "DivergedError", "EnvError", "WorkerError"]

NAN_ACTIONS = "The policy gave NaN actions: it has diverged. Lower learning_rate."


class EnvError(ValueError):
    """An environment returned something that breaks its own specs, such as a NaN."""


class WorkerError(RuntimeError):
    """An environment in a worker process raised an exception, or the process died or hung.

    With several learners, the others raise it when one has died or failed.
    """

    def __init__(self, summary: str, traceback: str = "") -> None:
        super().__init__(summary, traceback)

    def __str__(self) -> str:
        return "\n\n".join(self.args).rstrip()


class DivergedError(ArithmeticError):
    """A loss, a gradient or a policy's output stopped being finite."""


class CheckpointError(ValueError):
    """A stored file is damaged, comes from a newer keelrl, or does not fit what loads it."""
