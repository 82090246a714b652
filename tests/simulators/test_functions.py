import equinox as eqx
import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from rpgrad.errors import InputError
from rpgrad.simulators.functions import compiled_env
from rpgrad.simulators.gymnasium_view import GymnasiumView

KEY = jax.random.key(0)


def reset_walk(key):
    return jax.random.randint(key, (), 0, 3)


def step_walk(state, action, key):
    return state + action, -1.0, state + action >= 3, {"dt": 2.0}


def make_walk_env(step=step_walk, size=5, **options):
    return compiled_env(reset_walk, step, gym.spaces.Discrete(size), gym.spaces.Discrete(2), **options)


def test_step_tuple_is_converted_to_transition():
    transition = make_walk_env().step(2, 1, KEY)
    assert (transition.state, transition.reward, transition.terminated, transition.info) == (3, -1.0, True, {"dt": 2.0})
    assert make_walk_env(lambda state, action, key: (state, 1.0)).step(0, 0, KEY)[2:] == (False, None)
    assert (make_walk_env().observe(2), make_walk_env().action_mask(2), make_walk_env().episode_steps) == (
        2,
        None,
        None,
    )


def test_envs_with_equal_arguments_share_one_compiled_program():
    traced_sizes = []

    @eqx.filter_jit
    def trace_env(env):
        traced_sizes.append(env.observation_space.n)

    for env in (make_walk_env(), make_walk_env(), make_walk_env(size=6)):
        trace_env(env)
    assert traced_sizes == [5, 6]


def test_gymnasium_view_returns_observations_masks_and_info():
    env = GymnasiumView(
        make_walk_env(observe=lambda state: 4 - state, action_mask=lambda state: jnp.array([state > 9, True]))
    )
    initial_observations = [env.reset(seed=seed)[0] for seed in [*range(20), 0]]
    assert (set(initial_observations), initial_observations[0]) == ({2, 3, 4}, initial_observations[-1])
    observation, reward, _, truncated, info = env.step(1)
    assert (observation, reward, truncated, info["dt"]) == (initial_observations[0] - 1, -1.0, False, 2.0)
    np.testing.assert_array_equal(info["action_mask"], [False, True])


@pytest.mark.parametrize(
    ("invalid_call", "message"),
    [
        (lambda: make_walk_env(None), "step must be a function"),
        (lambda: make_walk_env(observe=3), "observe must be a function"),
        (lambda: make_walk_env(episode_steps=0), "episode_steps"),
        (lambda: compiled_env(reset_walk, step_walk, gym.spaces.Text(3), gym.spaces.Discrete(2)), "Text"),
        (lambda: make_walk_env(lambda *_: jnp.zeros(3)).step(0, 0, KEY), "must return"),
        (lambda: make_walk_env(lambda *_: (0, 0.0, False, False, {})).step(0, 0, KEY), "not 5 values"),
        (lambda: make_walk_env(lambda *_: (0, 0.0, False, False)).step(0, 0, KEY), "info dict"),
    ],
)
def test_invalid_arguments_and_step_results_raise_input_error(invalid_call, message):
    with pytest.raises(InputError, match=message):
        invalid_call()
