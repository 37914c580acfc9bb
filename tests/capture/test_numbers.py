"""Special values, accuracy, ties, and indices out of range."""

import math
from functools import partial

import pytest
import torch
from capture.programs import assert_same, needs_replay, replayed
from torch.nn import functional as F

import keelrl

pytestmark = needs_replay
as_in_a_current_torch = pytest.mark.skipif(
    torch.__version__ < "2.13",
    reason="2.4 rounds elu near 0, and takes hardswish's other slope at 3",
)

NAN, INF = math.nan, math.inf
SIZES = 0, 1e-45, 1e-39, 1.2e-38, 1e-20, 1e-7, 0.5, 1, 1.5, 2.5, 3, 9.5, 20, 88, 89, 104, 2**23 + 1
SPECIAL = torch.tensor([NAN, *(s * float(x) for x in (*SIZES, 1e20, 3.4e38, INF) for s in (1, -1))])


def named(names, owner=torch):
    return {name: getattr(owner, name) for name in names.split()}


def cases(functions):
    return pytest.mark.parametrize("function", functions.values(), ids=functions)


def all_of(functions):
    """One function for all, whose loops then share kernels."""
    return lambda *args: {name: function(*args) for name, function in functions.items()}


def assert_close(function, *args, atol=0.0, signed_zeros=False):
    captured = keelrl.capture(function)
    actual, expected = captured(*args), function(*args)
    assert (captured.fallback, captured.left_to_torch) == (None, [])
    torch.testing.assert_close(actual, expected, rtol=1e-5, atol=atol + 3e-45, equal_nan=True)
    for name, values in expected.items() if signed_zeros else ():
        zeros = (values == 0) & (actual[name] == 0)
        assert torch.equal(actual[name].signbit()[zeros], values.signbit()[zeros]), name


def test_functions_agree_with_torch_at_special_values_to_the_sign_of_zero():
    functions = named(
        "neg abs sqrt rsqrt reciprocal floor ceil trunc round exp expm1 log log1p erf tanh atanh "
        "sign square isnan isinf isfinite logical_not nan_to_num"
    )
    assert_close(all_of(functions), SPECIAL, signed_zeros=True)


ACTIVATIONS = named(
    "relu relu6 leaky_relu hardtanh hardsigmoid hardswish elu celu selu silu mish softplus "
    "softsign logsigmoid",
    F,
) | named("sigmoid tanh")


@as_in_a_current_torch
def test_activations_agree_with_torch_at_special_values():
    assert_close(all_of(ACTIVATIONS), SPECIAL[SPECIAL != 3.4e38], atol=1e-30)


@pytest.mark.parametrize("approximate", ["none", "tanh"])
def test_gelu_agrees_with_torch_at_all_but_the_largest_values(approximate):
    """At those, torch's own answer depends on the processor."""
    values = SPECIAL[~(SPECIAL.abs() > 1e10)]
    assert_close(partial(F.gelu, approximate=approximate), values, atol=1e-6)


@as_in_a_current_torch
def test_slopes_of_activations_agree_with_torch_at_special_values():
    def slopes(x):
        x, ones = x.detach().requires_grad_(), torch.ones_like(x)
        return {name: torch.autograd.grad(f(x), x, ones)[0] for name, f in ACTIVATIONS.items()}

    # At NaN, torch's vector and scalar loops disagree with each other.
    assert_close(slopes, SPECIAL[1:], atol=1e-6)


def test_functions_of_two_agree_with_torch_at_every_pair_of_special_values():
    functions = named("add sub mul div maximum minimum eq ne lt ge logical_or logaddexp xlogy")
    functions["clamp"] = lambda x, y: x.clamp(y, y + 1)
    functions["where"] = lambda x, y: torch.where(x > y, x, y)
    assert_close(all_of(functions), SPECIAL[:, None], SPECIAL, atol=1e-7)


def test_powers_agree_with_torch_at_special_values():
    functions = {n: partial(torch.pow, exponent=n) for n in (0, 1, 2, 3, 0.5, -0.5, -1, -2)}
    assert_close(all_of(functions | {"discount": lambda x: 0.99**x}), SPECIAL)


ULPS = {"exp": 2, "expm1": 4, "log": 3, "log1p": 5, "tanh": 6, "erf": 8, "sigmoid": 4}


@pytest.mark.parametrize(("name", "most"), ULPS.items())
def test_a_function_is_within_a_few_units_in_the_last_place(name, most):
    every_size = torch.arange(-(2**31), 2**31, 21_473).int().view(torch.float32)
    x = torch.cat([every_size, torch.linspace(-12, 12, 100_001)])
    function = getattr(torch, name)
    actual, exact = keelrl.capture(function)(x), function(x.double())
    size = exact.float().abs()
    errors = (actual - exact).abs() / (size.nextafter(torch.tensor(INF)) - size)
    assert errors[size.isfinite() & (size > 1e-37)].max() <= most


@pytest.mark.parametrize("width", [3, 37])
def test_reductions_keep_nan_and_take_the_first_of_equals(width):
    x = torch.randint(3, (6, width)).float()
    x[0, 1:] = NAN
    x[1, -1], x[2], x[3, 1], x[4, :2] = NAN, -INF, INF, torch.tensor([INF, -INF])
    along = named("sum mean amax amin argmax argmin max min any all logsumexp softmax log_softmax")
    replayed(all_of(along), x, 1)
    replayed(all_of(named("argmax argmin max")), x[2:].T)


def test_a_long_sum_and_a_variance_about_a_large_mean_lose_no_precision():
    x = torch.rand(300_000) + 1000
    replayed(lambda x: (x.mean(), *torch.std_mean(x)), x, tolerance=1e-6)


def put(x, index):
    x = x.clone()
    x[index] = 1
    return x


LOOKUPS = {
    "index": lambda x, i: x[i],
    "index_put": put,
    "gather": lambda x, i: x[:, 0].gather(0, i),
    "scatter": lambda x, i: x[:, 0].scatter(0, i, 1),
    "index_select": lambda x, i: x.index_select(0, i),
    "index_add": lambda x, i: x.index_add(0, i, x),
    "index_fill": lambda x, i: x.index_fill(1, i[3:], 2),
    "embedding": lambda x, i: F.embedding(i, x),
    "one_hot": lambda x, i: F.one_hot(i, 5),
    "cross_entropy": F.cross_entropy,
}


@cases(LOOKUPS)
def test_an_index_out_of_range_raises_as_in_torch_and_stops_there(function):
    table, before, after = torch.randn(5, 5), torch.zeros(5), torch.zeros(5)

    def look_up(index, count):
        before.add_(1)
        result = function(table, index + 1)  # a computed index, whose loop the lookup could join
        after.add_(1)
        count.add_(1)
        return result

    captured, count, good = keelrl.capture(look_up), torch.zeros(5), torch.arange(5) - 1
    captured(good, count)
    for bad in (5, -6, 2**40):
        index = torch.tensor([0, 1, 2, 3, bad])
        with pytest.raises((IndexError, RuntimeError)) as plain:
            function(table, index)
        with pytest.raises(plain.type):
            captured(index - 1, count)
    assert (before[0], after[0], count[0]) == (4, 1, 1)
    assert_same(captured(good, count), function(table, good + 1))
    assert (captured.fallback, captured.left_to_torch) == (None, [])
