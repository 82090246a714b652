import numpy as np
import pytest
from problems import make_queue_mdp, make_random_mdp

from rpgrad.envs.lqg import LQG
from rpgrad.envs.tabular import TabularMDP
from rpgrad.errors import InputError
from rpgrad.exact import lqg, tabular
from rpgrad.policies.linear_gaussian import LinearGaussianPolicy

PLANT = LQG(
    A=[[0.9, 0.3, 0], [-0.2, 1.0, 0.1], [0, 0.1, 0.5]],
    B=[[0.5, 0], [0.2, 0.4], [0, 1]],
    R=[[1, 0.3], [0.3, 0.5]],
    noise=[[0.1, 0.05, 0], [0.05, 0.1, 0], [0, 0, 0]],
)
GAIN, LOG_STD = np.array([[0.3, 0.2, 0], [0, 0.3, 0.1]]), np.array([-0.5, -1.0])


def compute_finite_differences(function, point, step_size=1e-5):
    perturbations = step_size * np.eye(point.size).reshape(-1, *point.shape)
    derivatives = [(function(point + delta) - function(point - delta)) / (2 * step_size) for delta in perturbations]
    return np.reshape(derivatives, point.shape)


def make_masked_mdp():
    rng = np.random.default_rng(0)
    rewards = rng.normal(size=(5, 3, 5))
    rewards[1, 0] = -np.inf
    return TabularMDP(rng.dirichlet(np.ones(5), (5, 3)), rewards, [0.5, 0.2, 0, 0.1, 0.2], terminal=[3])


@pytest.mark.parametrize("mdp", [make_random_mdp(0), make_queue_mdp(8), make_masked_mdp()])
def test_tabular_gradient_matches_finite_differences(mdp):
    logits = np.random.default_rng(1).normal(size=mdp.allowed.shape)
    derivatives = compute_finite_differences(
        lambda x: tabular.compute_value(mdp, tabular.compute_softmax(mdp, x), 0.9), logits
    )
    np.testing.assert_allclose(tabular.compute_gradient(mdp, logits, 0.9), derivatives, atol=1e-7)


def test_lqg_gradient_matches_finite_differences():
    gain_gradient, log_std_gradient = lqg.gradient(PLANT, LinearGaussianPolicy(GAIN, LOG_STD), 0.9)
    compute_value = lambda gain, log_std: lqg.value(PLANT, LinearGaussianPolicy(gain, log_std), 0.9)
    np.testing.assert_allclose(
        gain_gradient, compute_finite_differences(lambda x: compute_value(x, LOG_STD), GAIN), rtol=1e-6
    )
    np.testing.assert_allclose(
        log_std_gradient, compute_finite_differences(lambda x: compute_value(GAIN, x), LOG_STD), rtol=1e-6
    )


def test_lqg_state_value_matches_second_moment_recursion():
    start, noise = np.array([1.0, -2.0, 0.5]), np.diag(np.exp(2 * LOG_STD))
    moments, closed_loop = np.outer(start, start), PLANT.A - PLANT.B @ GAIN
    expected_value = 0
    for t in range(400):
        expected_value -= 0.9**t * np.trace((PLANT.Q + GAIN.T @ PLANT.R @ GAIN) @ moments)
        expected_value -= 0.9**t * np.trace(PLANT.R @ noise)
        moments = closed_loop @ moments @ closed_loop.T + PLANT.B @ noise @ PLANT.B.T + PLANT.noise
    values = lqg.compute_state_values(PLANT, LinearGaussianPolicy(GAIN, LOG_STD), 0.9, start[None])
    assert values == pytest.approx([expected_value])


def test_lqg_optimum_is_stationary_and_better_than_another_gain():
    solution = lqg.compute_optimum(PLANT, 0.9)
    gain_gradient, _ = lqg.gradient(PLANT, LinearGaussianPolicy(solution.gain), 0.9)
    assert np.abs(gain_gradient).max() < 1e-9
    assert solution.value > lqg.value(PLANT, LinearGaussianPolicy(GAIN, -np.inf), 0.9)


def test_unstable_gain_is_rejected():
    with pytest.raises(InputError, match="grows faster"):
        lqg.value(LQG(A=2.0, B=1.0), LinearGaussianPolicy(0.0), 0.9)
