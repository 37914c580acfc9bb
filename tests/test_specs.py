import json

import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st

from keelrl import tree
from keelrl.specs import Box, Composite, Discrete, MultiBinary, MultiDiscrete, as_spec, from_json
from keelrl.specs._composite import first_difference

shapes = st.lists(st.integers(1, 3), max_size=3).map(tuple)
leaf_spaces = st.one_of(
    st.builds(
        spaces.Box,
        st.sampled_from([-np.inf, -1.5, 0]),
        st.sampled_from([0, 0.1, np.inf]),
        shapes,
        st.sampled_from([np.float32, np.float64]),
    ),
    st.builds(spaces.Box, st.just(0), st.just(100), shapes, st.sampled_from([np.uint8, np.int64])),
    st.just(spaces.Box(np.float32([-np.inf, 0, -1]), np.float32([1, np.inf, 1]))),
    st.builds(spaces.Discrete, st.integers(1, 5), start=st.integers(-3, 3)),
    st.builds(spaces.MultiBinary, st.integers(1, 4) | st.just((2, 3))),
    st.just(spaces.MultiDiscrete([[2, 3], [4, 1]], np.int32, start=[[0, -1], [5, 2]])),
)
any_space = st.recursive(
    leaf_spaces,
    lambda parts: (
        st.lists(parts, min_size=1, max_size=3).map(spaces.Tuple)
        | st.dictionaries(st.text("ab/é", max_size=2), parts, min_size=1).map(spaces.Dict)
    ),
    max_leaves=5,
)


@given(any_space)
def test_spaces_convert_both_ways(space):
    assert as_spec(space).to_gymnasium() == space


@given(any_space)
def test_specs_survive_strict_json(space):
    text = json.dumps(as_spec(space).to_json(), allow_nan=False)
    assert from_json(json.loads(text)).to_gymnasium() == space


@given(any_space, st.integers(0, 1000))
def test_each_side_contains_the_others_samples(space, seed):
    spec = as_spec(space)
    space.seed(seed)
    assert spec.contains(space.sample())
    assert space.contains(spec.sample(rng=np.random.default_rng(seed)))


@given(any_space)
def test_batches_are_allocated_and_sampled_alike(space):
    spec = as_spec(space)
    zeros, samples = spec.zeros((4, 2)), spec.sample((4, 2), rng=np.random.default_rng(0))
    spec.check(samples, (4, 2))
    for zero, sample in zip(tree.leaves(zeros), tree.leaves(samples), strict=True):
        assert (zero.shape, zero.dtype) == (sample.shape, sample.dtype)
        assert not zero.any()


def test_sampling_reaches_both_ends_of_integer_ranges():
    assert set(Discrete(3, start=-1, seed=0).sample(200)) == {-1, 0, 1}
    assert set(Box(254, 255, (), np.uint8, seed=0).sample(200)) == {254, 255}


def test_a_seeded_spec_repeats_its_stream():
    one, other = Box(0, 1, (2,), seed=3), Box(0, 1, (2,), seed=3)
    first = one.sample()
    assert (first == other.sample()).all()
    assert (first != one.sample()).all()


def test_the_widest_bounds_sample_finite_values():
    widest = np.finfo(np.float64).max
    assert np.isfinite(Box(-widest, widest, (50,), np.float64, seed=0).sample()).all()


def test_infinite_bounds_of_an_integer_box_are_its_dtypes():
    box = Box(-np.inf, np.inf, (1,), np.int64)
    assert (box.low[0], box.high[0]) == (-(2**63), 2**63 - 1)
    assert from_json(box.to_json()) == box


def test_composite_takes_the_arguments_of_dict_and_of_tuple():
    a, b = Discrete(2), spaces.Box(0, 1)
    assert Composite(b=b, a=a) == Composite({"a": a, "b": b}) == Composite([("a", a), ("b", b)])
    assert Composite([a, b])[1] == Box(0, 1)
    assert Composite([a, b]) != Composite([b, a])


def test_float64_is_cast_to_a_float32_spec():
    assert Box(0, 1, (2,)).cast(np.array([0.5, 1.0])).dtype == np.float32


def test_a_spec_casts_to_this_machines_byte_order():
    floats, integers = (np.dtype(kind).newbyteorder() for kind in (np.float32, np.int16))
    assert Box(0, 1, (), floats).cast(np.ones((), floats)).tobytes() == np.float32(1).tobytes()
    assert Discrete(2, dtype=integers).cast(1).tobytes() == np.int16(1).tobytes()


def test_bounds_are_checked_but_do_not_stop_a_cast():
    box = Box(0, 1, (2,))
    assert box.cast([0, 7]).tolist() == [0, 7]
    with pytest.raises(ValueError, match=r"obs\[1\] is 7.0, but its spec allows 0.0 to 1.0"):
        box.check([0, 7], name="obs")
    assert not box.contains([0, np.nan])


NESTED = Composite(
    camera=Box(0, 255, (2,), np.uint8), arm=Composite([Discrete(2), Box(0, 1, (3,))])
)
GOOD = {"camera": [1, 2], "arm": (1, [0, 0, 0])}


@pytest.mark.parametrize(
    ("value", "error", "message"),
    [
        (
            GOOD | {"camera": [0.5, 1]},
            TypeError,
            'obs["camera"] has dtype float64, but its spec is uint8',
        ),
        (GOOD | {"camera": [256, 1]}, ValueError, 'obs["camera"] holds 256'),
        (GOOD | {"camera": [-1, 1]}, ValueError, 'obs["camera"] holds -1'),
        (GOOD | {"camera": None}, TypeError, 'obs["camera"] must be numbers'),
        (GOOD | {"camera": [[1], [1, 2]]}, ValueError, 'obs["camera"] has rows of unequal'),
        (
            GOOD | {"arm": (1, [0])},
            ValueError,
            'obs["arm"][1] has shape (1,), but its spec needs (3,)',
        ),
        (GOOD | {"arm": (2, [0, 0, 0])}, ValueError, 'obs["arm"][0] is 2'),
        (GOOD | {"arm": (-1, [0, 0, 0])}, ValueError, 'obs["arm"][0] is -1'),
        (GOOD | {"arm": (1,)}, ValueError, 'obs["arm"] has 1 parts'),
        (GOOD | {"leg": 0}, ValueError, 'obs["leg"] is not in the spec'),
        ({"camera": [1, 2]}, ValueError, 'obs["arm"] is missing'),
        (np.zeros(3), TypeError, "obs must be a dict"),
    ],
)
def test_a_wrong_value_is_refused_by_name(value, error, message):
    with pytest.raises(error) as caught:
        NESTED.cast(value, name="obs")
    assert message in str(caught.value)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Box(1, 0), "above its high"),
        (lambda: Box([0, 0], [1, 1, 1]), "has shape"),
        (lambda: Box(np.nan, 1), "NaN"),
        (lambda: Box(0, 256, (1,), np.uint8), "does not fit uint8"),
        (lambda: Discrete(0), "at least 1"),
        (lambda: Discrete(300, dtype=np.uint8), "do not fit uint8"),
        (lambda: MultiDiscrete([2, 0]), "from 1 up"),
        (lambda: MultiDiscrete([2, 2], start=[0]), "shaped"),
        (lambda: MultiBinary(0), "at least 1"),
        (lambda: from_json({"type": "Boxx"}), "Did you mean 'Box'"),
        (lambda: from_json({"type": "Box"}), "'shape' is missing"),
    ],
)
def test_an_impossible_spec_is_refused(build, message):
    with pytest.raises(ValueError, match=message):
        build()


def test_an_unsupported_space_names_the_supported_ones():
    with pytest.raises(TypeError, match=r"Text is not a supported space.*MultiBinary"):
        as_spec(spaces.Dict(mission=spaces.Text(5)))


@pytest.mark.parametrize(
    ("other", "expected"),
    [
        (Composite(a=Discrete(2), b=Composite([Discrete(3)])), None),
        (
            Composite(a=Discrete(2), b=Composite([Discrete(4)])),
            ('x["b"][0]', Discrete(3), Discrete(4)),
        ),
        (Composite(b=Composite([Discrete(3)])), ('x["a"]', Discrete(2), "absent")),
        (
            Composite(a=Discrete(2), b=Discrete(3)),
            ('x["b"]', Composite([Discrete(3)]), Discrete(3)),
        ),
    ],
)
def test_a_difference_is_narrowed_to_the_part_that_has_it(other, expected):
    one = Composite(a=Discrete(2), b=Composite([Discrete(3)]))
    assert first_difference(one, other, "x") == expected
