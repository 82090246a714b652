"""Single steps of the compiled classic control envs, compared with Gymnasium's from the same state."""

import gymnasium as gym
import jax
import numpy as np
import pytest

from rpgrad.envs.acrobot import Acrobot
from rpgrad.envs.cartpole import CartPole
from rpgrad.envs.pendulum import PaperPendulum, Pendulum, wrap_angle
from rpgrad.errors import InputError

KEY = jax.random.key(0)
# For each Gymnasium id: the compiled env, and the bounds within which states are sampled.
CASES = {
    "Pendulum-v1": (Pendulum(), [np.pi, 8]),
    "CartPole-v1": (CartPole(), [2.4, 3, 0.21, 3]),
    "Acrobot-v1": (Acrobot(), [np.pi, np.pi, 12, 20]),
}


def run_compiled_steps(env, states, actions):
    structure = jax.tree.structure(jax.eval_shape(env.reset, KEY))

    def step_env(state, action):
        transition = env.step(state if structure.num_leaves == 1 else tuple(state), action, KEY)
        return env.observe(transition.state), transition.reward, transition.terminated

    return jax.jit(jax.vmap(step_env))(states, np.array(actions))


def run_gymnasium_step(env, state, action):
    env.reset(seed=0)
    env.state = state.astype(float)
    return env.step(action)[:3]


def run_compiled_and_gymnasium_steps(env, env_id):
    reference_env = gym.make(env_id).unwrapped
    reference_env.action_space.seed(0)
    bounds = np.array(CASES[env_id][1])
    states = np.random.default_rng(0).uniform(-bounds, bounds, (400, len(bounds))).astype(np.float32)
    actions = [reference_env.action_space.sample() for _ in states]
    expected = zip(
        *(run_gymnasium_step(reference_env, *pair) for pair in zip(states, actions, strict=True)), strict=True
    )
    return run_compiled_steps(env, states, actions), [np.array(column) for column in expected]


@pytest.mark.parametrize("env_id", CASES)
def test_steps_match_gymnasium(env_id):
    (observations, rewards, terminations), expected = run_compiled_and_gymnasium_steps(CASES[env_id][0], env_id)
    np.testing.assert_allclose(observations, expected[0], atol=1e-3 if "Acrobot" in env_id else 1e-5)
    np.testing.assert_allclose(rewards, expected[1], atol=1e-5)
    np.testing.assert_array_equal(terminations, expected[2])
    assert expected[2].any() == ("Pendulum" not in env_id)


@pytest.mark.parametrize("env_id", CASES)
def test_spaces_time_limits_and_initial_states_match_gymnasium(env_id):
    env, reference_env = CASES[env_id][0], gym.make(env_id)
    assert (env.observation_space, env.action_space) == (reference_env.observation_space, reference_env.action_space)
    assert env.episode_steps == reference_env.spec.max_episode_steps
    actual_starts = jax.jit(jax.vmap(lambda key: env.observe(env.reset(key))))(jax.random.split(KEY, 2000))
    expected_starts = np.array([reference_env.reset(seed=seed)[0] for seed in range(2000)])
    quantiles = [np.quantile(starts, [0, 0.25, 0.5, 0.75, 1], axis=0) for starts in (actual_starts, expected_starts)]
    assert np.all(np.abs(quantiles[0] - quantiles[1]) < 0.07 * np.ptp(expected_starts, axis=0))


def test_paper_pendulum_differs_from_v1_in_reward_offset_and_at_max_speed():
    (observations, rewards, _), expected = run_compiled_and_gymnasium_steps(PaperPendulum(max_torque=2), "Pendulum-v1")
    np.testing.assert_allclose(rewards, expected[1] - 0.5, atol=1e-5)
    is_equal = np.abs(observations - expected[0]).max(axis=1) < 1e-5
    np.testing.assert_array_equal(is_equal, np.abs(expected[0][:, 2]) < 8)
    assert not is_equal.all()


def test_paper_pendulum_integrates_unclipped_velocity_and_has_reward_of_equation_25():
    env = PaperPendulum()
    (angle, velocity), reward, *_ = env.step((np.pi, 8.0), np.array([25.0]), KEY)
    assert reward == pytest.approx(-17.1696, abs=1e-4)
    assert (angle, velocity) == pytest.approx((-np.pi + 0.05 * (8 + 3 * 20 * 0.05), 8), abs=1e-5)
    assert env.action_space == gym.spaces.Box(-20, 20, (1,))


def test_wrap_angle_returns_an_equivalent_angle():
    angles = np.linspace(-20, 20, 401, dtype=np.float32)
    wrapped = np.asarray(wrap_angle(angles))
    assert np.abs(wrapped).max() <= np.pi + 1e-5
    np.testing.assert_allclose(np.exp(1j * wrapped), np.exp(1j * angles), atol=1e-5)


@pytest.mark.parametrize("max_torque", [0, -2, "2", float("nan")])
def test_invalid_max_torque_is_rejected(max_torque):
    with pytest.raises(InputError, match="max_torque"):
        Pendulum(max_torque=max_torque)
