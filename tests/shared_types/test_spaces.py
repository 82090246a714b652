"""Properties of flattening, for every kind of fixed-size space."""

import json

import jax
import numpy as np
import pytest
from gymnasium import spaces as gs
from hypothesis import given, settings
from hypothesis import strategies as st

import rpgrad
from rpgrad.spaces import Layout, Spaces
from rpgrad.spaces.masks import flatten_mask

shapes = st.sampled_from([(), (1,), (3,), (2, 2)])
starts = st.integers(-5, 5) | st.just(10**9)
float_bounds = st.sampled_from([(-1, 1), (0.1, 0.7), (2, 2), (10, np.inf), (-np.inf, -3), (-np.inf, np.inf)])
integer_bounds = st.sampled_from(
    [(0, 1, "bool"), (0, 255, "uint8"), (-3, 4, "int8"), (7, 7, "int32"), (-9, 99, "int64")]
)
leaves = st.one_of(
    st.builds(lambda b, s, t: gs.Box(*b, s, t), float_bounds, shapes, st.sampled_from(["f2", "f4", "f8"])),
    st.builds(lambda b, s: gs.Box(*b[:2], s, b[2]), integer_bounds, shapes),
    st.builds(gs.Discrete, st.integers(1, 5), start=starts),
    st.builds(lambda n, s: gs.MultiDiscrete(n, start=np.full_like(n, s)), st.just([[3, 1], [2, 4]]), starts),
    st.builds(gs.MultiBinary, st.sampled_from([1, 3, (2, 2)])),
)
any_space = st.recursive(
    leaves,
    lambda inner: (
        st.lists(inner, min_size=1, max_size=3).map(gs.Tuple)
        | st.dictionaries(st.sampled_from("abc"), inner, min_size=1).map(lambda items: gs.Dict(items, sort_keys=False))
    ),
    max_leaves=4,
)


@settings(max_examples=100)
@given(any_space)
def test_unflatten_inverts_flatten(space):
    space.seed(0)
    layout, value = Layout.from_space(space), space.sample()
    restored = layout.unflatten(layout.flatten(value))
    assert restored in space
    jax.tree.map(
        lambda actual, expected: np.testing.assert_allclose(1.0 * actual, 1.0 * expected, 1e-6), restored, value
    )


@given(any_space, st.sampled_from([-1e3, -1.0, 0.3, 1.0, 1e3]), st.booleans())
def test_any_sample_maps_into_the_action_space(space, continuous_value, use_last_option):
    layout = Layout.from_space(space)
    flat_action = np.array(
        [continuous_value] * layout.continuous_size + [use_last_option * (count - 1) for count in layout.option_counts],
        np.float32,
    )
    assert layout.unflatten(np.asarray(jax.jit(layout.scaling.to_env)(flat_action))) in space


@given(any_space, any_space, st.booleans())
def test_spaces_round_trip_through_strict_json(observation_space, action_space, masked):
    spaces = Spaces(Layout.from_space(observation_space), Layout.from_space(action_space), masked)
    assert Spaces.from_json(json.loads(json.dumps(spaces.to_json(), allow_nan=False))) == spaces


def test_flat_value_is_independent_of_dict_key_order():
    items = [("stock", gs.Box(0, 9, (1,))), ("price", gs.Box(0, 5, (1,))), ("day", gs.Discrete(7))]
    layout, reversed_layout = Layout.from_space(gs.Dict(items)), Layout.from_space(gs.Dict(items[::-1]))
    assert layout.parts == reversed_layout.parts and layout.sort_keys() == reversed_layout.sort_keys()
    assert layout.flatten({"day": 3, "stock": [8], "price": [2]}).tolist() == [2, 8, 3]


@pytest.mark.parametrize("space", [gs.Text(5), gs.Sequence(gs.Discrete(2)), gs.OneOf([gs.Discrete(2)])])
def test_error_names_a_variable_size_space(space):
    with pytest.raises(rpgrad.InputError, match=type(space).__name__):
        Layout.from_space(gs.Dict(inner=space))


@given(st.lists(st.integers(0, 2), min_size=1, max_size=4), st.booleans())
def test_ternary_mask_of_a_multi_binary_allows_what_gymnasium_samples(values, is_nested):
    space, mask = gs.MultiBinary(len(values), seed=0), np.array(values, np.int8)
    samples = np.array([space.sample(mask) for _ in range(40)])
    expected = [option in column for column in samples.T for option in (0, 1)]
    if is_nested:
        space, mask, expected = gs.Tuple([space, gs.Discrete(2)]), (mask, [0, 1]), [*expected, 0, 1]
    assert flatten_mask(mask, Layout.from_space(space)).tolist() == expected


@pytest.mark.parametrize(("mask", "message"), [([2, 3], "other than 1.*: 3"), ([True, False], "2 flags for 4 options")])
def test_invalid_or_ambiguous_ternary_mask_is_rejected(mask, message):
    with pytest.raises(rpgrad.InputError, match=message):
        flatten_mask(np.array(mask), Layout.from_space(gs.MultiBinary(2)))
