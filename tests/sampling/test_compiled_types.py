"""Values of a compiled env that float32 arrays cannot hold as they are."""

import gymnasium as gym
import jax
import numpy as np
import pytest
from checks import is_within_tolerance

import rpgrad

ACTION_POLICIES = [rpgrad.TabularPolicy([[50.0, 0.0]]), rpgrad.TabularPolicy([[0.0, 50.0]])]
SPACES = gym.spaces.Discrete(1), gym.spaces.Discrete(2)
parametrize_samplers = pytest.mark.parametrize(
    "policies", [ACTION_POLICIES, [lambda _: 0, lambda _: 1]], ids=["compiled", "host"]
)


@parametrize_samplers
@pytest.mark.parametrize("offset", [3e5, 4e7, -1e10])
def test_table_keeps_a_small_difference_between_large_rewards(policies, offset):
    mdp = rpgrad.TabularMDP(np.ones((1, 2, 1)), [[offset + 0.3, offset]])
    assert rpgrad.compare(mdp, *policies, 0.9, rollouts=20).mean == pytest.approx(3, rel=1e-3)


@parametrize_samplers
def test_float64_reward_keeps_its_precision(policies):
    env = rpgrad.compiled_env(lambda key: 0, lambda state, action, key: (0, 1e9 - 0.3 * action, False), *SPACES)
    with jax.enable_x64(True):
        assert rpgrad.compare(env, *policies, 0.9, rollouts=20).mean == pytest.approx(3, rel=1e-3)


@parametrize_samplers
def test_state_may_hold_a_typed_prng_key(policies):
    def step(state, action, key):
        next_key, reward_key = jax.random.split(state["key"])
        return {"key": next_key}, action * jax.random.uniform(reward_key), False

    env = rpgrad.compiled_env(lambda key: {"key": key}, step, *SPACES, observe=lambda state: 0)
    value = rpgrad.evaluate(env, policies[1], 0.9, rollouts=100)
    assert is_within_tolerance(value, 5) and 0.03 < value.stderr < 0.15  # one draw for a whole rollout gives 0.29
