"""Imports of the packages that only some features need."""

from importlib import import_module
from typing import Any

from keelrl._support._shell import install_command

_PACKAGES = {
    "atari": ("ale-py>=0.12.1",),
    "compare": ("scipy",),
    "mlflow": ("mlflow",),
    "mujoco": ("gymnasium[mujoco]",),
    "offline": ("h5py", "pyarrow>=14.0.1", "pillow"),
    "onnx": ("onnx", "onnxscript", "onnxruntime"),
    "plot": ("matplotlib",),
    "ray": ("ray",),
    "sweep": ("optuna",),
    "tensorboard": ("tensorboard",),
    "torchrl": ("torchrl",),
    "vmas": ("vmas",),
    "video": ("pillow", "imageio-ffmpeg", "gymnasium[classic-control]"),
    "wandb": ("wandb",),
}


def require(module: str, *, extra: str, purpose: str) -> Any:
    """The module, or one line with the command that installs it."""
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        if not f"{module}.".startswith(f"{error.name}."):
            raise
        raise missing(extra, purpose) from error


def missing(extra: str, purpose: str) -> ImportError:
    command = install_command(*_PACKAGES[extra])
    return ImportError(f"{purpose} needs the {extra} extra. Run: {command}")
