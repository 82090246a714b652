"""Key order, masks, shapes and integer bounds mean what they do in Gymnasium."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete, Tuple
from hypothesis import given
from hypothesis import strategies as st
from toy_envs import ONE_OPTION, make_toy_env

import rpgrad
from rpgrad.policies.network import Network
from rpgrad.simulators.gymnasium_view import GymnasiumView
from rpgrad.spaces import Layout, Spaces

SPEED_AND_BRAKE = Dict(speed=Box(10, 20, (1,)), brake=Box(0, 1, (1,)))
MOVE_AND_FIRE = Dict(move=Discrete(3), aim=Box(0, 1, (1,)), fire=Discrete(2))
INVALID_MASKS = [[0, 0, -np.inf], [0, 0, -1e9], [0.5, 0.5, 0], [1, np.nan, 0], [1, 1, -1], [2, 1, 0], [0, 0, 1e9]]


def create_agent(observation_space, action_space, masked=False):
    spaces = Spaces(Layout.from_space(observation_space), Layout.from_space(action_space), masked)
    return rpgrad.Agent.from_module(Network.initialise(spaces, np.random.default_rng(0), hidden=()), spaces)


def create_env(is_compiled, compute_reward, action_space, mask=None):
    if not is_compiled:
        info = {} if mask is None else {"action_mask": np.array(mask)}
        return make_toy_env(lambda env, action: compute_reward(action), actions=action_space, info=lambda env: info)
    return rpgrad.compiled_env(
        lambda key: 0,
        lambda state, action, key: (state, compute_reward(action)),
        ONE_OPTION,
        action_space,
        action_mask=None if mask is None else lambda state: jnp.array(mask),
    )


def subtract_second_value(action):
    first, second = action.values()
    return first[0] - second[0]


@pytest.mark.parametrize("is_compiled", [False, True])
def test_env_receives_keys_in_declared_order(is_compiled):
    agent = create_agent(ONE_OPTION, SPEED_AND_BRAKE)
    assert list(agent.act(0, deterministic=True)) == list(agent.act_batch([0])) == ["speed", "brake"]
    reversed_space = Dict(dict(SPEED_AND_BRAKE), sort_keys=True)
    for action_space, expected in [(SPEED_AND_BRAKE, 29), (reversed_space, -29)]:
        env = create_env(is_compiled, subtract_second_value, action_space)
        for policy in (agent, lambda observation: {"brake": [0.5], "speed": [15]}):
            value = rpgrad.evaluate(env, policy, 0.5, rollouts=20, deterministic=True)
            assert value.mean == pytest.approx(expected, rel=0.01)


def test_rule_on_a_compiled_env_receives_keys_in_declared_order():
    state = {"speed": jnp.array([15.0]), "brake": jnp.array([0.5])}
    env = rpgrad.compiled_env(
        lambda key: state, lambda state, action, key: (state, action[0]), SPEED_AND_BRAKE, Box(-20, 20, (1,))
    )
    value = rpgrad.evaluate(env, lambda observation: [subtract_second_value(observation)], 0.5, rollouts=20)
    assert value.mean == pytest.approx(29, rel=0.01)


@pytest.mark.parametrize("is_compiled", [False, True])
def test_flat_mask_follows_declared_order(is_compiled):
    """In sorted order this mask would allow no option of "fire"."""
    env = create_env(is_compiled, lambda action: action["move"] + 10 * action["fire"], MOVE_AND_FIRE, [0, 0, 1, 0, 1])
    for policy in (create_agent(ONE_OPTION, MOVE_AND_FIRE), lambda observation: {"move": 2, "aim": [0], "fire": 1}):
        assert rpgrad.evaluate(env, policy, 0.5, rollouts=20).mean == pytest.approx(24, rel=0.01)


@given(st.permutations("abc"), st.permutations("xy"), st.integers(0, 99))
def test_flat_and_nested_masks_allow_the_options_that_gymnasium_samples(outer_keys, inner_keys, seed):
    inner_children = {"x": Discrete(4), "y": MultiDiscrete([2, 3])}
    inner_space = Dict([(key, inner_children[key]) for key in inner_keys])
    children = {"a": Discrete(3), "b": Tuple([Box(0, 1), inner_space]), "c": Discrete(2)}
    space, rng, flags = Dict([(key, children[key]) for key in outer_keys]), np.random.default_rng(seed), []

    def draw_mask(space):
        if isinstance(space, Discrete):
            flags.append(np.eye(space.n, dtype=np.int8)[rng.integers(space.n)])
            return flags[-1]
        if isinstance(space, Dict):
            return {key: draw_mask(child) for key, child in space.items()}
        return None if isinstance(space, Box) else tuple(map(draw_mask, space))

    nested_mask, layout = draw_mask(space), Layout.from_space(space)
    spaces = Spaces(Layout.from_space(ONE_OPTION), layout, masked=True)
    expected = layout.encode_one_hot(layout.flatten(space.sample(nested_mask))).tolist()
    for mask in (nested_mask, flags, np.concatenate(flags), np.concatenate(flags).tolist()):
        flat_observation = spaces.flatten_observation(0, mask)
        assert spaces.get_allowed_options(flat_observation).tolist() == expected
        assert spaces.find_validation_error(flat_observation) is None


def test_none_leaves_a_subspace_unmasked():
    spaces = create_agent(ONE_OPTION, MOVE_AND_FIRE, masked=True).spaces
    assert spaces.flatten_observation(0, {"fire": [0, 1], "move": None}).tolist() == [0, 1, 1, 1, 0, 1]


@pytest.mark.parametrize("mask", INVALID_MASKS, ids=str)
def test_act_rejects_a_mask_with_other_values_than_0_and_1(mask):
    with pytest.raises(rpgrad.InputError, match="action mask has a value other than"):
        create_agent(ONE_OPTION, Discrete(3), masked=True).act(0, mask=np.array(mask))
    observation_space = Dict(action_mask=Box(-np.inf, np.inf, (3,)))
    with pytest.raises(rpgrad.InputError, match="action mask has a value other than"):
        create_agent(observation_space, Discrete(3), masked=True).act({"action_mask": np.array(mask)})


@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize("mask", INVALID_MASKS[:4:3], ids=str)
def test_sampling_rejects_a_mask_with_other_values_than_0_and_1(is_compiled, mask):
    env = create_env(is_compiled, lambda action: 1.0 * action, Discrete(3), mask)
    for policy in (rpgrad.TabularPolicy(np.zeros((1, 3))), lambda observation: 0):
        with pytest.raises(rpgrad.Error, match="action mask has a value other than"):
            rpgrad.evaluate(env, policy, 0.5, rollouts=20)


@pytest.mark.parametrize("shape", [(), (1,), (6,), (3, 2), (1, 2, 3)], ids=str)
def test_observation_of_the_wrong_shape_is_rejected(shape):
    space = Box(0, 1, (2, 3))
    with pytest.raises(rpgrad.InputError, match=r"observation has the shape .* its space has the shape \(2, 3\)"):
        create_agent(space, Discrete(2)).act(np.zeros(shape))
    with pytest.raises(rpgrad.InputError, match=r"observation\['grid'\] has the shape"):
        create_agent(Dict(grid=space), Discrete(2)).act_batch([{"grid": np.zeros(shape)}])
    env = rpgrad.compiled_env(lambda key: jnp.zeros(shape), lambda state, action, key: (state, 0.0), space, Discrete(2))
    with pytest.raises(rpgrad.InputError, match="observation has the shape"):
        rpgrad.evaluate(env, lambda observation: 0)


def test_single_number_may_have_any_number_of_axes():
    agent = create_agent(Box(0, 1, (1,)), Discrete(2))
    assert agent.act_batch([0.5, [0.5], [[0.5]]]).shape == (3,)


@pytest.mark.parametrize(
    "space",
    [
        Box(0, np.inf, (1,), np.int64),
        Box(-np.inf, np.inf, (1,), np.int64),
        Box(0, 2**64 - 1, (1,), np.uint64),
        Box(1 - 2**62, 2**62 - 1, (1,), np.int64),
        Box(0, np.inf, (1,), np.int32),
        Box(0, 2**24 + 3, (1,), np.int32),
    ],
    ids=str,
)
@pytest.mark.parametrize("flat_value", [-1e30, 1e30])
def test_extreme_integer_action_stays_in_its_space(space, flat_value):
    layout, flat_action = Layout.from_space(space), np.array([flat_value], np.float32)
    bound = int((space.high if flat_value > 0 else space.low)[0])
    action = layout.unflatten(flat_action)
    assert action in space and int(action[0]) == pytest.approx(bound, rel=1e-15)
    traced_action = int(jax.jit(lambda value: layout.unflatten(value, jnp))(flat_action)[0])
    assert min(bound, 0) <= traced_action <= max(bound, 0) and abs(traced_action) >= min(abs(bound), 2**24)


def test_gymnasium_view_keeps_declared_order():
    env = GymnasiumView(create_env(True, subtract_second_value, SPEED_AND_BRAKE))
    env.reset(seed=0)
    assert env.step({"speed": np.array([15.0]), "brake": np.array([0.5])})[1] == 14.5


def test_check_reads_a_flat_mask_in_declared_order():
    assert rpgrad.check(create_env(False, lambda action: 0.0, MOVE_AND_FIRE, [0, 0, 1, 0, 1]), steps=5) == []


def test_run_stored_with_sorted_keys_resumes_in_declared_order(tmp_path):
    env = create_env(False, subtract_second_value, SPEED_AND_BRAKE)
    run = rpgrad.train(env, 0.5, 1, policy="linear", score=False, out=tmp_path)
    manifest = json.loads((tmp_path / "run.json").read_text())
    (tmp_path / "run.json").write_text(json.dumps(manifest | {"spaces": run.policy.spaces.sort_keys().to_json()}))
    assert list(rpgrad.load(tmp_path).policy.act(0)) == ["brake", "speed"]
    resumed_run = rpgrad.resume(tmp_path, env=env, score=False)
    assert list(resumed_run.policy.act(0)) == list(rpgrad.load(tmp_path).policy.act(0)) == ["speed", "brake"]
