"""A batch and linear networks that are small enough to work a loss out on paper."""

import numpy as np
import torch

from keelrl.replay import Batch
from keelrl.specs import Box

OBS, TORQUE = Box(-9, 9, (1,)), Box(-2, 2, (1,))
LINEAR = {"hidden": (), "normalize_obs": False, "learning_rate": 1e-9}


def batch_of(action, **fields):
    """Two transitions from 0 to 1, paid 1. The second terminates, and has half the weight."""
    floats = {"obs": [[0], [0]], "next_obs": [[1], [1]], "reward": [1, 1], "discount": [0.5, 0]}
    floats |= {"weight": [1, 0.5], **fields}
    arrays = {name: np.float32(values) for name, values in floats.items()}
    return Batch(**arrays, action=np.array(action), terminated=None, steps=None, id=None)


def set_layer(mlp, weights, biases):
    """Of an MLP with no hidden layer. With one input, `weights` may be a flat list."""
    (layer,) = mlp
    layer.weight.data.copy_(torch.tensor(weights).view_as(layer.weight))
    layer.bias.data.copy_(torch.tensor(biases))
