"""Variation that float32 loses is rejected where a policy needs it, and nowhere else."""

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from toy_envs import TWO_OPTIONS, make_requests, make_toy_env

import rpgrad
from rpgrad.sampling.precision import check_float32_precision
from rpgrad.sampling.simulator import open_simulator

PLANE = gym.spaces.Box(-np.inf, np.inf, (2,), np.float64)


def create_signal_env(observe, **options):
    """Return an env that rewards the action which equals the sign of a signal. It shows `observe(env, signal)`."""

    def draw_observation(env):
        env.signal = env.np_random.uniform(-1, 1)
        return np.array(observe(env, env.signal))

    return make_toy_env(lambda env, action: float(action == (env.signal > 0)), draw_observation, PLANE, **options)


def check_precision(env, **options):
    """Check a first batch of `env`, and return the number of further steps that this took."""
    with open_simulator(env, rpgrad.Options(**options)) as simulator:
        batch = simulator.sample(lambda observation: 0, make_requests([19] * 4))
        initial_step_count = simulator.step_count
        check_float32_precision(simulator, batch)
        return simulator.step_count - initial_step_count


@pytest.mark.parametrize(
    "observe",
    [
        pytest.param(lambda env, x: [0, 300 + 1e-5 * x], id="small centre"),
        pytest.param(lambda env, x: [env.uniform_sample, 0.3 + 1e-10 * x], id="beside a resolved coordinate"),
        pytest.param(lambda env, x: [env.uniform_sample, 1e9 * (env.t > 0) + x], id="0 at reset"),
        pytest.param(lambda env, x: [env.t, -1e9 * (env.t > 2) + x], id="0 at first"),
        pytest.param(lambda env, x: [0, 1e9 * (1 + env.t % 2) + x], id="two centres"),
        pytest.param(lambda env, x: [x, 1.7e9 + env.t], id="timestamp"),
    ],
)
def test_lost_variation_is_rejected(observe):
    env = create_signal_env(observe, info=lambda env: {"action_mask": np.array([True, env.t != 3])})
    with pytest.raises(rpgrad.InputError, match=r"coordinate 1 of observation stays within.*float32 precision"):
        check_precision(env, max_envs=1)


@pytest.mark.parametrize(
    "observe",
    [
        pytest.param(lambda env, x: [x, 1 + 1e-9 * env.np_random.normal()], id="jitter"),
        pytest.param(lambda env, x: [0.1 * (1 + (x > 0)), 1e9 + 0.1], id="levels and a constant"),
        pytest.param(lambda env, x: [x, 3000 * (np.cos(x) ** 2 + np.sin(x) ** 2)], id="float64 rounding"),
        pytest.param(lambda env, x: [x, 3000 + 0.1**env.t], id="convergence"),
        pytest.param(lambda env, x: [x, 1e9 * env.uniform_sample + 0.1 * env.t], id="wide range"),
    ],
)
def test_irrelevant_rounding_is_accepted(observe):
    assert check_precision(create_signal_env(observe)) <= 230


def test_resolved_observations_cost_no_steps():
    assert check_precision(create_signal_env(lambda env, x: [x, 1000 + x])) == 0


def test_compiled_env_with_large_integers_is_rejected():
    env = rpgrad.compiled_env(
        lambda key: jnp.array([10**9]),
        lambda state, action, key: (10**9 + jax.random.randint(key, (1,), 0, 9), 1.0 * (action == state[0] % 2)),
        gym.spaces.Box(0, 2 * 10**9, (1,), np.int32),
        TWO_OPTIONS,
    )
    with pytest.raises(rpgrad.InputError, match="float32 precision"):
        check_precision(env)


def test_placeholder_from_reset_does_not_hide_a_resolved_signal():
    env = create_signal_env(lambda env, x: [0, 1e5 * (env.t > 0) + x])
    policy = rpgrad.train(env, 0.9, 5_000, score=False).policy
    assert policy.act_batch([[0, 1e5 - 0.3], [0, 1e5 + 0.3]]).tolist() == [0, 1]
