"""The noise matrices of a policy with gSDE, which are held for several steps."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from keelrl._arrays import like, saved
from keelrl.nn import Policy, noise_like

_STEPS_WITHOUT_ROLLOUTS = 32  # where a rollout is one step, and so would smooth nothing


class HeldNoise:
    """All environments draw at the same steps, so that a device need not be asked which are due.

    Attributes:
        matrices: One for each environment. Draws are in place, since machine code reads them.
    """

    def __init__(self, matrices: Tensor, steps: int) -> None:
        self.matrices, self._steps = matrices, steps
        self._steps_left = 0

    @classmethod
    def of(cls, policy: Policy, num_envs: int) -> "HeldNoise | None":
        if (shape := policy._gsde_shape) is None:
            return None
        matrices = torch.zeros(num_envs, *shape, dtype=torch.float32, device=policy.device)
        return cls(matrices, policy._traits.gsde_steps)

    def steps_ahead(self, rollout_steps: int) -> int:
        """How many of the next steps share one draw."""
        by_default = rollout_steps if rollout_steps > 1 else _STEPS_WITHOUT_ROLLOUTS
        return self._steps_left or self._steps or by_default

    def take(self, steps: int, rollout_steps: int, rng: np.random.Generator) -> None:
        """Get `matrices` ready for so many steps, which must be no more than `steps_ahead`."""
        if not self._steps_left:
            self.matrices.copy_(noise_like(self.matrices, rng))
        self._steps_left = self.steps_ahead(rollout_steps) - steps

    def drop(self) -> None:
        """Have the next step draw."""
        self._steps_left = 0

    def state_dict(self) -> dict[str, Any]:
        return {"noise": {"matrices": saved(self.matrices), "steps_left": self._steps_left}}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.drop()
        if (own := state.get("noise")) and own["matrices"].shape == self.matrices.shape:
            self.matrices.copy_(like(own["matrices"], self.matrices))
            self._steps_left = own["steps_left"]


def matrices_of(noise: HeldNoise | None) -> Tensor | None:
    return None if noise is None else noise.matrices
