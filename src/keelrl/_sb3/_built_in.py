"""A model as one of keelrl's own policies, which can go on learning.

Whatever the two libraries do differently is linear, and so is worked into the weights: the order
of the features, the scale of pixels, and the scale of actions.
"""

from typing import Any

import numpy as np
import torch
from torch import nn

from keelrl import tree
from keelrl._sb3._inputs import Input, feature_widths
from keelrl._sb3._model import Layer, Model, Net
from keelrl.nn import (
    ACTIVATIONS,
    DEFAULT_LOG_STD,
    ActorCritic,
    Critics,
    Policy,
    QPolicy,
    SquashedActor,
    is_image,
    seeded,
    to_array,
)
from keelrl.records import Array
from keelrl.specs import Box, Spec

_CLIP = 10.0  # of keelrl's normalizers, and of VecNormalize by default
_NOISE = 0.1  # TD3's usual one, which a model stores only as an object


class NoCounterpartError(ValueError):
    """The model has something that keelrl's own networks lack. The message says what."""


def shape_settings(model: Model) -> dict[str, Any]:
    """The settings of a run whose networks have the model's shapes."""
    if model.activation.lower() not in ACTIVATIONS:
        raise NoCounterpartError(f"its activation is {model.activation}")
    settings = {"hidden": model.actor.hidden, "activation": model.activation.lower()}
    critic = model.value or next(iter(model.critics.get("critics", ())), None)
    return settings | ({"critic_hidden": critic.hidden} if critic else {})


def built_in_policy(model: Model, inputs: list[Input], obs_spec: Spec, action_spec: Spec) -> Policy:
    if model.clip_mean:
        raise NoCounterpartError("it clips its actions before their tanh")
    options = shape_settings(model)
    options.update(normalize_obs=_normalizes(inputs), seed=0)
    critic_hidden = options.pop("critic_hidden", None)
    policy: Any
    if model.family == "dqn":
        epsilon = model.data.get("exploration_rate")
        options |= {"epsilon": epsilon} if isinstance(epsilon, float) else {}
        policy = QPolicy(obs_spec, action_spec, **options)
    elif model.squashes:
        noise = None if model.family == "sac" else _NOISE
        policy = SquashedActor(obs_spec, action_spec, noise=noise, **options)
    else:
        policy = ActorCritic(obs_spec, action_spec, critic_hidden=critic_hidden, **options)

    layers = [*model.actor.layers[:-1], output_layer(model, policy.head)]
    if model.family == "sac":
        weight, bias = layers[-1]
        log_std = model.log_std or (0 * weight, np.full_like(bias, DEFAULT_LOG_STD))
        layers[-1] = np.concatenate([weight, log_std[0]]), np.concatenate([bias, log_std[1]])
    actor = policy.action_values if model.family == "dqn" else policy.actor
    _fill_network(policy.encoder, actor, Net(model.actor.cnns, layers), inputs)
    if isinstance(policy, ActorCritic):
        if model.value:
            _fill_network(policy.encoder, policy.critic, model.value, inputs)
        if model.log_std is not None and model.log_std.shape == (policy.head.width,):
            assign(policy.head.log_std, model.log_std - np.log(_reach(policy.head)))
    for position, part in enumerate(_in_our_order(inputs)):
        if statistics := part.statistics:
            normalizer = policy.obs_normalizers[str(position)]
            for name in ("mean", "std", "count"):
                assign(getattr(normalizer, name), getattr(statistics, name))
    return policy  # type: ignore[no-any-return]


def critics_of(model: Model, inputs: list[Input], policy: Policy) -> dict[str, Critics]:
    """SAC's or TD3's critics and their targets, for the model's `built_in_policy`."""
    found = {}
    for name, nets in model.critics.items():
        with seeded(0):
            found[name] = critics = Critics(policy, nets[0].hidden, count=len(nets))
        for network, net in zip(critics.networks, nets, strict=True):
            _fill_network(critics.encoder, network, net, inputs)
    return found


def output_layer(model: Model, head: Any) -> Layer:
    """The actor's last layer, changed to give what `head` takes."""
    weight, bias = model.actor.layers[-1]
    if model.actions.kind == "MultiBinary":  # a logit z is the pair of logits (0, z)
        pairs = np.stack([0 * weight, weight], 1), np.stack([0 * bias, bias], 1)
        return pairs[0].reshape(-1, weight.shape[1]), pairs[1].ravel()
    if model.actions.kind == "Box" and not model.squashes:
        reach = _reach(head)
        return weight / reach[:, None], (bias - to_array(head.centre)) / reach
    return weight, bias


def assign(tensor: Any, values: Any) -> None:
    tensor.detach().copy_(torch.tensor(np.array(values)))


def fill(network: nn.Module, layers: list[Layer]) -> None:
    """Give its linear layers and convolutions these weights, in order."""
    own = [each for each in network.modules() if isinstance(each, (nn.Linear, nn.Conv2d))]
    for module, (weight, bias) in zip(own, layers, strict=True):
        assign(module.weight, weight)
        assign(module.bias, bias)


def _fill_network(encoder: Any, mlp: Any, net: Net, inputs: list[Input]) -> None:
    (weight, bias), *others = net.layers
    edges = np.cumsum(feature_widths(inputs, net.cnns))
    *blocks, for_actions = np.split(weight, edges, 1)
    columns = dict(zip(inputs, blocks, strict=True))
    ours = []
    for part, own in zip(_in_our_order(inputs), getattr(encoder, "parts", [encoder]), strict=True):
        if cnn := net.cnns.get(part.key):
            ours.append(_padded(columns[part], _fill_cnn(own, cnn, part), axis=1))
        elif is_image(part.spec):
            raise NoCounterpartError("it reads an image without convolutions")
        else:
            ours.append(columns[part][:, np.argsort(part.places)] * part.scale)
    fill(mlp, [(np.concatenate([*ours, for_actions], 1), bias), *others])


def _fill_cnn(encoder: Any, cnn: list[Layer], part: Input) -> int:
    """Returns the width of keelrl's features. Those that the model lacks stay at zero."""
    (first, first_bias), *middle, (last, last_bias) = cnn
    is_moved = part.axes != tuple(sorted(part.axes))
    is_alike = is_image(part.spec) and (encoder.channels, *encoder.sides) == part.shape
    if not is_alike or encoder.channels_last != is_moved:
        raise NoCounterpartError("it lays out its images in another way")
    if len(last) > (width := int(encoder.layers[-2].out_features)):
        raise NoCounterpartError(f"its convolutions end in over {width} features")
    first = first * (part.scale / encoder.scale)
    fill(encoder, [(first, first_bias), *middle, (_padded(last, width), _padded(last_bias, width))])
    return width


def _normalizes(inputs: list[Input]) -> bool:
    if not any(part.statistics for part in inputs):
        return False
    for part in inputs:
        ours = _CLIP if isinstance(part.spec, Box) and not is_image(part.spec) else None
        if (part.statistics and part.statistics.clip) != ours:
            raise NoCounterpartError("its VecNormalize has another clip_obs or norm_obs_keys")
    return True


def _in_our_order(inputs: list[Input]) -> list[Input]:
    return tree.leaves({part.key or "": part for part in inputs})


def _padded(values: Array, size: int, axis: int = 0) -> Array:
    margins = [(0, size - n if each == axis else 0) for each, n in enumerate(values.shape)]
    return np.pad(values, margins)


def _reach(head: Any) -> Array:
    """Half of each action's range, or 1 where its bounds leave no choice."""
    reach = to_array(head.reach).astype(np.float64)
    return np.where(reach > 0, reach, 1.0)
