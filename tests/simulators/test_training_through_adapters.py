"""One non-terminating problem in each library's API, with the reward 1 − (a − 0.5)² and a time limit of 3 steps."""

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import rpgrad

BOX = gym.spaces.Box(-1, 1, (1,))


def sample_initial_state(key):
    return jax.random.uniform(key, (1,))


def compute_reward(action):
    return 1 - (action[0] - 0.5) ** 2


def make_function_env():
    return rpgrad.compiled_env(
        sample_initial_state, lambda state, action, key: (state, compute_reward(action)), BOX, BOX, episode_steps=3
    )


def make_gymnax_env():
    pytest.importorskip("gymnax")
    from gymnax.environments import environment, spaces

    class Env(environment.Environment):
        default_params = environment.EnvParams(max_steps_in_episode=3)
        observation_space = action_space = lambda self, params: spaces.Box(-1, 1, (1,))

        def reset_env(self, key, params):
            return sample_initial_state(key), environment.EnvState(time=0)

        def step_env(self, key, state, action, params):
            state = state.replace(time=state.time + 1)
            return (
                sample_initial_state(key),
                state,
                compute_reward(action),
                state.time >= params.max_steps_in_episode,
                {},
            )

    return Env()


def make_brax_env():
    envs = pytest.importorskip("brax.envs")

    class Env(envs.Env):
        observation_size, action_size, backend = 1, 1, "none"

        def reset(self, rng):
            return envs.State(None, sample_initial_state(rng), 0.0, 0.0)

        def step(self, state, action):
            return state.replace(reward=compute_reward(action))

    return envs.training.wrap(Env(), episode_length=3)


def make_functional_env():
    from gymnasium.experimental.functional import FuncEnv

    class Env(FuncEnv):
        observation_space = action_space = BOX
        initial = staticmethod(sample_initial_state)
        transition = observation = staticmethod(lambda state, *_: state)
        reward = staticmethod(lambda state, action, *_: compute_reward(action))
        terminal = staticmethod(lambda *_: jnp.array(False))

    return Env()


@pytest.mark.parametrize("make_env", [make_function_env, make_gymnax_env, make_brax_env, make_functional_env])
def test_training_finds_optimal_action_and_value_ignores_time_limit(make_env):
    env = make_env()
    run = rpgrad.train(env, gamma=0.9, steps=30_000, score=False)
    assert run.policy.act(np.array([0.5])) == pytest.approx(0.5, abs=0.15)
    value = rpgrad.evaluate(env, run.policy, gamma=0.9, rollouts=200)
    assert 8.5 < value.mean < 10 + 4 * value.stderr  # truncation at the time limit would give at most 2.71
