"""A setting that changes during training, such as a learning rate."""

import torch

from keelrl._capture import refuse


class Dial:
    """A number with a copy in a tensor, which a captured function reads at each call."""

    def __init__(
        self, value: float, device: torch.device | str = "cpu", dtype: torch.dtype = torch.float32
    ) -> None:
        self._value = value
        self.tensor = torch.full((), value, dtype=dtype, device=device)

    @property
    def value(self) -> float:
        refuse("it reads a learning rate or an epsilon, which may change. Do that outside it")
        return self._value

    @value.setter
    def value(self, value: float) -> None:
        refuse("it sets a learning rate or an epsilon. Do that outside it")
        self._value = value
        self.tensor.fill_(value)
