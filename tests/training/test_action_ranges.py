"""Training finds the scale of an action that its space leaves open, and rejects spaces that are too large."""

import gymnasium as gym
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete, Tuple
from toy_envs import ONE_OPTION, TWO_OPTIONS, make_toy_env

import rpgrad
from rpgrad.updates import action_scale


class TargetEnv(rpgrad.CompiledEnv):
    """The reward decreases with the relative distance of the action from `target`, up to `max_cost`."""

    target: np.ndarray
    max_cost: np.ndarray

    @property
    def observation_space(self) -> gym.Space:
        return ONE_OPTION

    @property
    def action_space(self) -> gym.Space:
        return Box(0, np.inf, (1,))

    def reset(self, key):
        return 0

    def step(self, state, action, key):
        return rpgrad.Transition(state, -jnp.minimum(jnp.abs(action[0] / self.target - 1), self.max_cost))


def train_action(target, max_cost=np.inf, **settings):
    env = TargetEnv(np.array(target, np.float32), np.array(max_cost, np.float32))
    return rpgrad.train(env, 0.9, 50_000, score=False, **settings).policy.act(0)[0]


@pytest.mark.parametrize("target", [0.5, 3, 1000, 50_000])
def test_optimum_of_any_magnitude_is_found(target):
    assert train_action(target) == pytest.approx(target, rel=0.02)


def test_distant_optimum_is_not_found_without_growth(monkeypatch):
    monkeypatch.setattr(action_scale, "GROWTH_RATE", 0.0)
    assert train_action(1000, hidden=(31,)) < 500  # another width compiles the step again


def test_distant_reward_beyond_a_plateau_is_found():
    assert train_action(300, max_cost=0.5) == pytest.approx(300, rel=0.05)


def test_small_optimum_in_a_wide_range_is_found():
    env = make_toy_env(lambda env, action: -abs(float(action[0]) - 1000), actions=Box(0, 1e8, (1,)))
    assert rpgrad.train(env, 0.5, 20_000, score=False).policy.act(0) == pytest.approx([1000], rel=0.05)


def test_action_with_a_large_lower_bound_is_explored_despite_float32():
    env = make_toy_env(lambda env, action: float(action[0] > 2e9), actions=Box(2e9, 3e9, (1,)))
    assert rpgrad.train(env, 0.5, 1, score=False).history[0]["value"] > 0.5


@pytest.mark.parametrize(
    ("observation_space", "action_space", "message"),
    [
        (Box(0, 1, (4,)), Discrete(10**6), "action space has 1,000,000 options"),
        (ONE_OPTION, MultiDiscrete([10**4] * 3), "action space has 30,000 options"),
        (Box(0, 255, (210, 160, 3), np.uint8), TWO_OPTIONS, "observation space has 100,800 options and continuous"),
        (Tuple([Discrete(10**7), TWO_OPTIONS]), TWO_OPTIONS, "observation space has 10,000,002 options"),
        (Dict(camera=Box(0, 255, (1080, 1920), np.uint8)), TWO_OPTIONS, "space has 2,073,600 coordinates"),
        (Discrete(10**7), Box(0, 1), "observation space gives the first layer 320,000,000 weights"),
        (Discrete(10**7), Discrete(10**4), "tabular policy .* has 100,000,000,000 entries"),
    ],
    ids=["options", "sum of options", "image", "one-hot", "large image", "first layer", "table"],
)
def test_oversized_space_is_rejected(observation_space, action_space, message):
    observation = observation_space.sample()
    env = make_toy_env(lambda env, action: 0.0, lambda env: observation, observation_space, action_space)
    with pytest.raises(rpgrad.InputError, match=f"{message}.*above the limit"):
        rpgrad.train(env, 0.9, 100)
