"""A setting that changes during training, such as a learning rate."""

import torch
from torch import Tensor, nn

from keelrl._capture import refuse


class Dial(nn.Module):
    """A number with a copy in `tensor`, which a captured function reads at each call."""

    tensor: Tensor

    def __init__(self, value: float, dtype: torch.dtype = torch.float32) -> None:
        super().__init__()
        with torch.inference_mode(False):  # or it could not be set outside that mode
            self.register_buffer("tensor", torch.zeros((), dtype=dtype), persistent=False)
        self.set(value)

    def get(self) -> float:
        refuse("it reads a learning rate or an epsilon, which may change. Do that outside it")
        return self._value

    def set(self, value: float) -> None:
        refuse("it sets a learning rate or an epsilon. Do that outside it")
        self._value = float(value)
        self.tensor.fill_(self._value)
