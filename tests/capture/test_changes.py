"""Whatever is changed between two calls, the second gives what the plain function does."""

import functools
import types
from collections import deque

import numpy as np
import pytest
import torch
from capture.programs import assert_same, needs_replay
from torch import nn

import keelrl
from keelrl._capture import Captured
from keelrl.nn import Adam

pytestmark = needs_replay

OFFSET = torch.zeros(4)


def fresh():
    layers = nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(0.0), nn.Linear(4, 4, bias=False)
    return nn.Sequential(*layers, nn.Sequential())


def loaded(network, **options):
    network.load_state_dict(fresh().state_dict(), **options)


CHANGES = {
    "written": lambda net: net[0].weight.data.mul_(2),
    "replaced": lambda net: setattr(net[0], "weight", nn.Parameter(torch.randn(4, 4))),
    "given new data": lambda net: setattr(net[0].weight, "data", torch.randn(4, 4)),
    "transposed": lambda net: setattr(net[0].weight, "data", net[0].weight.data.T),
    "loaded": loaded,
    "assigned": lambda net: loaded(net, assign=True),
    "frozen": lambda net: net[0].requires_grad_(False),
    "doubled": lambda net: net.double(),
    "shared": lambda net: net.share_memory(),
    "given a bias": lambda net: setattr(net[3], "bias", nn.Parameter(torch.ones(4))),
    "new layer": lambda net: net.__setitem__(0, nn.Linear(4, 4)),
    "longer": lambda net: net.append(nn.Tanh()),
    "no longer empty": lambda net: net[4].append(nn.Tanh()),
    "evaluating": lambda net: net.eval(),
    "more dropout": lambda net: setattr(net[2], "p", 0.5),
    "new forward": lambda net: setattr(net[2], "forward", torch.tanh),
    "parametrized": lambda net: nn.utils.parametrize.register_parametrization(
        net[0], "weight", nn.Tanh()
    ),
    "forward hook": lambda net: net[3].register_forward_hook(lambda _, x, y: y * 2),
    "pre-hook": lambda net: net[3].register_forward_pre_hook(lambda _, x: x[0] * 2),
    "backward hook": lambda net: net[3].register_full_backward_hook(lambda _, g, h: (g[0] * 2,)),
    "tensor hook": lambda net: net[3].weight.register_hook(lambda gradient: gradient * 2),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_change_to_a_network_is_noticed(change):
    def calls(wrap):
        torch.manual_seed(0)
        network = fresh()

        @wrap
        def gradients(x):
            loss = network(x.to(network[3].weight.dtype)).square().mean()
            learned = [p for p in network.parameters() if p.requires_grad]
            return loss, torch.autograd.grad(loss, learned)

        results = [gradients(torch.randn(4, 4))]
        _before = [tensor.data for tensor in network.parameters()], list(network.parameters())
        change(network)
        results += [gradients(torch.randn(4, 4)) for _ in range(2)]
        assert getattr(gradients, "fallback", None) is None
        return results, network.state_dict()

    assert_same(calls(keelrl.capture), calls(lambda function: function))


class Holder:
    shared = torch.zeros(4)

    def shifted(self, x):
        return x + OFFSET


class Slotted:
    __slots__ = ("value",)


class Attributes(dict):
    pass


def by_attribute(holder, name="value"):
    return (lambda x: x + getattr(holder, name)), functools.partial(setattr, holder, name)


def by_item(holder, key):
    return (lambda x: x + holder[key]), functools.partial(holder.__setitem__, key)


def by_closure():
    value = None

    def rebind(new):
        nonlocal value
        value = new

    return (lambda x: x if value is None else x + value), rebind


def by_module():
    module = types.ModuleType("settings")
    return (lambda x: x + module.value), functools.partial(setattr, module, "value")


def by_numpy():
    holder = {}
    return (lambda x: x + torch.from_numpy(holder[0])), lambda t: holder.update({0: t.numpy()})


def rebind_global(new):
    globals()["OFFSET"] = new


WAYS = {
    "global": lambda: ((lambda x: x + OFFSET), rebind_global),
    "global of a method": lambda: (Holder().shifted, rebind_global),
    "closure": by_closure,
    "attribute": lambda: by_attribute(Holder()),
    "class attribute": lambda: by_attribute(Holder, "shared"),
    "slot": lambda: by_attribute(Slotted()),
    "namespace": lambda: by_attribute(types.SimpleNamespace()),
    "attribute of a dict": lambda: by_attribute(Attributes()),
    "attribute of a tensor": lambda: by_attribute(torch.zeros(1)),
    "attribute of a module": lambda: by_attribute(nn.Identity()),
    "dict": lambda: by_item({}, "key"),
    "list": lambda: by_item([0], 0),
    "deque": lambda: by_item(deque([0]), 0),
    "Python module": by_module,
    "NumPy array": by_numpy,
}


@pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)
def test_a_tensor_from_outside_is_read_at_each_call_even_if_it_is_rebound(way):
    function, rebind = way()
    captured, x = keelrl.capture(function), torch.ones(4)
    for tensor in [torch.randn(4) for _ in range(2)]:
        rebind(tensor)
        for _ in range(2):
            assert_same(captured(x), x + tensor)
            assert captured.fallback is None
            tensor.add_(1)


def test_a_variable_that_was_none_is_noticed_once_it_holds_a_tensor():
    function, rebind = by_closure()
    captured, x = keelrl.capture(function), torch.ones(4)
    captured(x)
    rebind(x.clone())
    assert_same(captured(x), x + x)


def test_a_list_that_was_empty_is_noticed_once_it_holds_a_tensor():
    terms, x = [], torch.ones(4)
    captured = keelrl.capture(lambda x: sum(terms, x))
    captured(x)
    terms.append(x.clone())
    assert_same(captured(x), x + x)


def test_a_tensor_from_a_cached_function_is_replayed():
    ones = functools.cache(lambda: torch.ones(4))
    captured = keelrl.capture(lambda x: x + ones())
    for x in torch.randn(3, 4):
        assert_same(captured(x), x + 1)
    assert captured.fallback is None


def test_a_replaced_generator_is_noticed():
    holder = {}
    captured = keelrl.capture(lambda: torch.rand(4, generator=holder[0]))
    for seed in (1, 2):
        holder[0] = torch.Generator().manual_seed(seed)
        assert_same(captured(), torch.rand(4, generator=torch.Generator().manual_seed(seed)))
    assert captured.fallback is None


def test_a_new_learning_rate_takes_effect_without_a_new_recording():
    weight, runs = torch.zeros(4, requires_grad=True), []
    optimizer = Adam([weight], learning_rate=1.0)
    step = keelrl.capture(lambda: runs.append(1) or optimizer.minimize(weight.sum()))
    step()
    optimizer.learning_rate = 0.25
    step()
    assert_same(weight, torch.full([4], -1.25), 1e-4)
    assert len(runs) == 1


def test_auto_captures_only_known_modules_without_hooks():
    class Own(nn.Tanh):
        pass

    network, x = nn.Sequential(nn.Tanh()), torch.randn(4)
    captured = Captured(network, "auto")
    hook = network[0].register_forward_hook(lambda *_: None)
    captured(x)
    assert "has a hook" in captured.fallback
    hook.remove()
    captured(x)
    assert captured.fallback is None
    network[0] = Own()
    assert_same(captured(x), x.tanh())
    assert "Own is a module of your own" in captured.fallback


def test_a_weight_that_is_replaced_before_the_backward_pass_is_an_error():
    network = nn.Linear(4, 4)
    result = keelrl.capture(network)(torch.randn(4, 4))
    network.weight = nn.Parameter(torch.from_numpy(np.ones((4, 4), np.float32)))
    with pytest.raises(RuntimeError, match="changed between its call and the backward"):
        result.sum().backward()
