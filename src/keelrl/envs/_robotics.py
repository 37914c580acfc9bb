"""Lets Gymnasium-Robotics 1.4.2 make its robots under the MuJoCo releases that it predates."""

import sys
from types import ModuleType, SimpleNamespace

import numpy as np


def mend_joint_types() -> bool:
    """Give its helpers, and nothing else, the joint types as integers. False if that is not needed.

    They assert `joint_type in (HINGE, SLIDE)` of a NumPy integer, which newer enums do not equal.
    """
    helpers = sys.modules.get("gymnasium_robotics.utils.mujoco_utils")
    mujoco = sys.modules.get("mujoco")
    if mujoco is None or not hasattr(helpers, "mujoco"):
        return False
    types = vars(helpers)["mujoco"].mjtJoint
    if types.mjJNT_HINGE == np.int32(int(types.mjJNT_HINGE)):
        return False
    integers = {name: int(getattr(types, name)) for name in dir(types) if name.startswith("mjJNT")}
    mended = ModuleType(mujoco.__name__)
    vars(mended).update(vars(mujoco), mjtJoint=SimpleNamespace(**integers))
    vars(helpers)["mujoco"] = mended
    return True
