"""Noise from a NumPy generator, or from the torch generator that one carries for its device."""

from typing import Any

import numpy as np
import torch
from torch import Tensor


class DeviceRng(np.random.Generator):
    """A NumPy generator whose noise for tensors is drawn on their device, by `generator`.

    It shares the state of `rng`, from which it takes its seed.
    """

    def __init__(self, rng: np.random.Generator, device: torch.device) -> None:
        super().__init__(rng.bit_generator)
        self.device, self.generator = device, torch.Generator(device)
        self._reseed()

    def device_state(self) -> Any:
        return self.generator.get_state().numpy()

    def load_device_state(self, state: Any) -> None:
        """Each kind of device has its own layout, so another's gives way to a new seed."""
        if np.shape(state) == np.shape(self.device_state()):
            self.generator.set_state(torch.from_numpy(np.array(state)))
        else:
            self._reseed()

    def noise(self, method: str, shape: Any) -> Tensor:
        if method not in ("standard_normal", "random", "gumbel"):
            raise ValueError(
                f'method must be "standard_normal", "random" or "gumbel", not {method!r}.'
            )
        noise = torch.empty(shape, dtype=torch.float32, device=self.device)
        if method == "standard_normal":
            return noise.normal_(generator=self.generator)
        noise.uniform_(generator=self.generator)
        return noise if method == "random" else -(-noise.clamp(min=1e-30).log()).log()

    def __reduce__(self) -> Any:
        bits = type(self.bit_generator)()
        bits.state = self.bit_generator.state
        state = self.bit_generator.state, self.device_state()
        return DeviceRng, (np.random.Generator(bits), self.device), state

    def __setstate__(self, state: Any) -> None:
        self.bit_generator.state = state[0]
        self.load_device_state(state[1])

    def _reseed(self) -> None:
        self.generator.manual_seed(int(self.integers(2**63)))


def rng_state(rng: np.random.Generator) -> dict[str, Any]:
    """Entries for a `state_dict`."""
    on_device = {"device_rng": rng.device_state()} if isinstance(rng, DeviceRng) else {}
    return {"rng": rng.bit_generator.state, **on_device}


def load_rng_state(rng: np.random.Generator, state: dict[str, Any]) -> None:
    rng.bit_generator.state = state["rng"]
    if isinstance(rng, DeviceRng):
        rng.load_device_state(state.get("device_rng"))


def eager_noise(rng: Any, method: str, like: Tensor) -> Tensor:
    noise = getattr(rng, method)(size=like.shape)
    return torch.from_numpy(np.asarray(noise, np.float32)).to(like.device)
