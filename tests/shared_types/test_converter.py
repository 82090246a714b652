"""`FastSpaceConverter` agrees with the general path through `Spaces` and `Layout`."""

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

from rpgrad.spaces import Layout, Spaces
from rpgrad.spaces.converter import FastSpaceConverter

BOX_PAIR = Tuple([Box(-1, 1, (2,)), Box(-1, 1, (3,))])
SPACES = [
    Box(-1, 1, (3,)),
    Box(-1, 1, ()),
    Box(0, 9, (2, 2), np.uint8),
    Box(0.1, 0.7, (2,), np.float64),
    Discrete(4),
    Discrete(3, start=10**9),
    MultiDiscrete([[3, 4], [2, 5]], start=[[0, -2], [1, 0]]),
    Dict(z=Discrete(3, start=-1), a=Tuple([MultiBinary(2), Box(-1, 1, (2,))])),
    BOX_PAIR,
]


@pytest.mark.parametrize("space", SPACES, ids=str)
@pytest.mark.parametrize("masked", [False, True])
def test_fast_path_matches_the_general_path(space, masked):
    layout, mask = Layout.from_space(space), np.array([0, 1, 1], np.int8)
    as_observation = Spaces(layout, Layout.from_space(Discrete(3)), masked)
    as_action = Spaces(layout, layout)
    space.seed(0)
    for value in (space.sample() for _ in range(10)):
        expected = as_observation.flatten_observation(value, mask)
        assert repr(FastSpaceConverter(as_observation).flatten_observation(value, mask)) == repr(expected)
        flat_value = layout.flatten(value)
        assert repr(FastSpaceConverter(as_action).unflatten_action(flat_value)) == repr(layout.unflatten(flat_value))


@pytest.mark.parametrize(
    ("space", "observation", "mask"),
    [
        (Box(-1, 1, (2,)), [0.0, np.nan], None),
        (Box(-1, 1, (2,)), [0.0], None),
        (Box(-1, 1, (2,)), "no", None),
        (Discrete(4), 4, None),
        (Discrete(4, start=1), 0, None),
        (MultiDiscrete([3, 3], start=[1, 1]), 2, None),
        (BOX_PAIR, (np.zeros(3), np.zeros(2)), None),
        (Discrete(4), 0, np.array([1, 1, 0, 0])),
        (Discrete(4), 0, np.ones(3)),
    ],
    ids=str,
)
def test_invalid_input_falls_back_to_the_general_path(space, observation, mask):
    spaces = Spaces(Layout.from_space(space), Layout.from_space(MultiDiscrete([2, 2])), mask is not None)
    assert FastSpaceConverter(spaces).flatten_observation(observation, mask) is None
