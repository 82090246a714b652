import random
from functools import partial

import gymnasium as gym
import jax.numpy as jnp
import numpy as np
import pytest

from rpgrad.envs.registry import BUILTINS
from rpgrad.simulators.functions import compiled_env
from rpgrad.simulators.host import get_max_episode_steps
from rpgrad.simulators.validation.contract import check

UNIT_BOX = gym.spaces.Box(0, 1, (1,))


class ValidEnv(gym.Env):
    observation_space, action_space = UNIT_BOX, gym.spaces.Discrete(3, start=-1)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.sample_observation(), {}

    def step(self, action):
        self.time += 1
        return self.sample_observation(), 1.0, False, False, {}

    def sample_observation(self):
        return self.np_random.random(1)


def override_step(get_overrides):
    """Return a subclass of `ValidEnv` in which `get_overrides(env, action)` replaces values of `step`, by index."""

    class OverriddenStepEnv(ValidEnv):
        def step(self, action):
            return tuple((dict(enumerate(super().step(action))) | get_overrides(self, action)).values())

    return OverriddenStepEnv


def override_observation(sample):
    """Return a subclass of `ValidEnv` whose observation is `[sample(env)]`."""
    return type("OverriddenObservationEnv", (ValidEnv,), {"sample_observation": lambda env: np.array([sample(env)])})


class ResetWithoutInfoEnv(ValidEnv):
    def reset(self, *, seed=None, options=None):
        return super().reset(seed=seed)[0]


class FourValueStepEnv(ValidEnv):
    def step(self, action):
        return self.sample_observation(), 1.0, False, {}


class UnseededEnv(ValidEnv):
    def reset(self, *, seed=None, options=None):
        return super().reset()


class SharedStateEnv(ValidEnv):
    def reset(self, *, seed=None, options=None):
        SharedStateEnv.level = 0.5
        return super().reset(seed=seed)

    def sample_observation(self):
        SharedStateEnv.level = (SharedStateEnv.level + super().sample_observation()) % 1
        return SharedStateEnv.level


class RandomConstructorEnv(ValidEnv):
    def __init__(self):
        self.scale = np.random.default_rng().random()

    def sample_observation(self):
        return self.scale * super().sample_observation()


def make_compiled_env(step, reset=lambda key: jnp.zeros(1), **options):
    return compiled_env(reset, step, UNIT_BOX, gym.spaces.Discrete(2), **options)


CONTRACT_VIOLATIONS = [
    (override_step(lambda env, _: {0: np.array([env.time / 6])}), "space", "1.16667 at step 7"),
    (override_step(lambda env, _: {0: np.zeros(2)}), "space", "shape (2,)"),
    (override_step(lambda env, _: {0: np.zeros((1, 1))}), "space", "shape (1, 1)"),
    (override_step(lambda env, _: {0: "full"}), "space", "not numbers"),
    (type("TextSpaceEnv", (ValidEnv,), {"observation_space": gym.spaces.Text(4)}), "space", "Text"),
    (type("BinarySpaceEnv", (ValidEnv,), {"observation_space": gym.spaces.MultiBinary(1)}), "space", "whole numbers"),
    (override_step(lambda env, _: {1: np.nan if env.time == 7 else 0}), "non-finite", "reward at step 7"),
    (override_step(lambda env, _: {0: np.array([np.inf])}), "non-finite", "observation at step 1"),
    (override_step(lambda env, _: {1: None}), "api", "one number"),
    (ResetWithoutInfoEnv, "api", "bare observation"),
    (FourValueStepEnv, "api", "four values"),
    (lambda: gym.wrappers.TimeLimit(FourValueStepEnv(), 5), "api", "four values"),
    (UnseededEnv, "seed", "same seed"),
    (override_observation(lambda env: random.random()), "seed", "global generator"),
    (override_observation(lambda env: np.random.random()), "seed", "global generator"),
    (RandomConstructorEnv, "seed", "constructor draws"),
    (SharedStateEnv, "shared-state", "changed the episode of another"),
    (override_step(lambda env, _: {2: env.time == 5}), "clock", "10 of 10 episodes terminated at step 5"),
    (override_step(lambda env, _: {2: env.time == 30 or env.sample_observation()[0] < 0.01}), "clock", "at step 30"),
    (override_step(lambda env, _: {3: env.time == 40}), "truncation", "step 40"),
    (override_step(lambda env, _: {4: {"action_mask": np.zeros(3)}}), "mask", "allows no action"),
    (override_step(lambda env, _: {1: 1 / (3 - env.time)}), "error", "ZeroDivisionError"),
    (make_compiled_env(lambda state, action, key: (state + 0.3, 0.0)), "space", "1.2 at step 4"),
    (make_compiled_env(lambda state, action, key: (state, state[0] / 0)), "non-finite", "reward at step 1"),
    (make_compiled_env(lambda state, action, key: (state[0], 0.0)), "state", "(1,)"),
    (make_compiled_env(lambda state, action, key: (state, 1.0 if state[0] else 0.0)), "error", "Tracer"),
    (
        make_compiled_env(lambda t, action, key: (t + 1, 0.0, t == 8), lambda key: 0, observe=lambda t: jnp.zeros(1)),
        "clock",
        "step 9",
    ),
]


@pytest.mark.parametrize(("env", "kind", "expected_text"), CONTRACT_VIOLATIONS)
def test_each_violation_produces_exactly_one_finding(env, kind, expected_text):
    (finding,) = check(env, steps=50)
    assert finding.kind == kind
    assert expected_text in finding.message


GYMNASIUM_IDS = ["CartPole-v1", "Pendulum-v1", "Acrobot-v1", "Blackjack-v1", "Taxi", "FrozenLake-v1"]


@pytest.mark.parametrize("env", [ValidEnv, *GYMNASIUM_IDS, *BUILTINS])
def test_valid_envs_have_no_findings(env):
    assert check(env, steps=250) == []


def test_default_steps_detect_termination_at_step_1000():
    assert [finding.kind for finding in check(override_step(lambda env, _: {2: env.time == 1000}))] == ["clock"]


def test_observable_time_limit_is_not_a_violation():
    class CountdownEnv(override_step(lambda env, _: {2: env.time == 5})):
        def sample_observation(self):
            return np.array([0.5**self.time])

    assert check(CountdownEnv) == []

    class OneHotTimeEnv(override_step(lambda env, _: {2: env.time == 3})):
        """The observation is a one-hot grid, in which the row is the time and the column is random."""

        observation_space = gym.spaces.MultiBinary((4, 2))

        def sample_observation(self):
            return np.outer(np.arange(4) == self.time, np.arange(2) == self.np_random.integers(2))

    assert check(OneHotTimeEnv) == []


def test_masked_actions_are_never_sampled():
    def mask_last_action(env, action):
        assert env.time == 1 or action != 1
        return {4: {"action_mask": np.array([1, 1, 0])}}

    assert check(override_step(mask_last_action), steps=50) == []


def test_check_preserves_global_rng_state_and_borrowed_env():
    closed_envs = []
    env_class = type("GlobalRngEnv", (override_observation(lambda env: random.random() * np.random.random()),), {})
    env_class.close = lambda env: closed_envs.append(env)
    borrowed_env = gym.wrappers.TimeLimit(env_class(), 5)
    rng_states = random.getstate(), np.random.get_state()
    for env_like in (borrowed_env, partial(env_class)):
        check(env_like, steps=20)
    np.testing.assert_equal((random.getstate(), np.random.get_state()), rng_states)
    assert get_max_episode_steps(borrowed_env) == 5
    assert len(closed_envs) == 2
    assert borrowed_env.unwrapped not in closed_envs
