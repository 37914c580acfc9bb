"""Lets Gymnasium-Robotics 1.4.2 make its robots under the MuJoCo releases that it predates."""

import sys
from types import ModuleType, SimpleNamespace
from typing import Any

import numpy as np


def mend_joint_types() -> bool:
    """Give its helpers, and nothing else, the joint types as integers. False if that is not needed.

    They assert `joint_type in (HINGE, SLIDE)` of a NumPy integer, which newer enums do not equal.
    """
    helpers = sys.modules.get("gymnasium_robotics.utils.mujoco_utils")
    mujoco: Any = sys.modules.get("mujoco")
    if mujoco is None or getattr(helpers, "mujoco", None) is not mujoco:
        return False
    types = mujoco.mjtJoint
    if types.mjJNT_HINGE == np.int32(int(types.mjJNT_HINGE)):
        return False
    integers = {name: int(getattr(types, name)) for name in dir(types) if name.startswith("mjJNT")}
    mended = ModuleType(mujoco.__name__)
    vars(mended).update(vars(mujoco), mjtJoint=SimpleNamespace(**integers))
    vars(helpers)["mujoco"] = mended
    return True
