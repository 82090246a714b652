import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from problems import make_random_mdp

import rpgrad
from rpgrad.exact import tabular

BOUNDS = rpgrad.Bounds(reward=2, score=3, score_lipschitz=5, gamma=0.25)


def test_constants_match_the_paper():
    assert BOUNDS.lipschitz == pytest.approx(2 * 5 / 0.75**2 + 1.25 * 2 * 9 / 0.75**3)
    assert BOUNDS.gradient == pytest.approx(6 / 0.75**2)
    assert BOUNDS.estimate == pytest.approx(16)
    noise_term = BOUNDS.lipschitz * 16**2
    assert BOUNDS.neighbourhood(0.1) == pytest.approx(0.1 * noise_term)
    assert BOUNDS.mean_square(50, 0.1, decay=0) == pytest.approx(4 / 0.75 / 5 + 0.1 * noise_term)


@given(st.integers(1, 1000), st.floats(0, 0.9))
def test_mean_square_is_a_tight_upper_bound_on_equation_20(k, decay):
    step_sizes = 0.3 * np.arange(1.0, k + 1) ** -decay
    exact_bound = (2 * BOUNDS.value / step_sizes[-1] + BOUNDS.lipschitz * BOUNDS.estimate**2 * step_sizes.sum()) / k
    assert exact_bound * (1 - 1e-9) <= BOUNDS.mean_square(k, 0.3, decay) <= 1.2 * exact_bound


@pytest.mark.parametrize(("decay", "power"), [(0.25, 4), (0.5, 2), (0.75, 4)])
def test_iterations_grow_at_the_rate_of_theorem_3(decay, power):
    counts = [BOUNDS.iterations(epsilon, decay=decay) for epsilon in (1e-4, 1e-5)]
    assert np.log10(counts[1] / counts[0]) == pytest.approx(power, abs=0.01)
    k = BOUNDS.iterations(1000, decay=decay)
    assert BOUNDS.mean_square(k, decay=decay) <= 1000 < BOUNDS.mean_square(k - 1, decay=decay)


def test_epsilon_below_the_constant_step_size_limit_is_rejected():
    with pytest.raises(rpgrad.InputError, match="never reaches"):
        BOUNDS.iterations(BOUNDS.neighbourhood(0.1) / 2, 0.1, decay=0)


@pytest.mark.parametrize(("rewards", "min_ratio"), [(None, 0.2), (np.ones((7, 3)), 0.8)])
def test_no_rpg_estimate_exceeds_its_bound(rewards, min_ratio):
    mdp = make_random_mdp(0)
    mdp = mdp if rewards is None else rpgrad.TabularMDP(mdp.probabilities.reshape(7, 3, 7), rewards)
    policy = rpgrad.TabularPolicy(np.random.default_rng(0).normal(0, 2, (7, 3)))
    estimates = rpgrad.rollout_gradients(mdp, policy, 0.9, 3000, estimator="rpg").logits
    assert min_ratio < np.linalg.norm(estimates, axis=(1, 2)).max() / rpgrad.Bounds.of_table(mdp, 0.9).estimate <= 1


@given(st.integers(0, 2**32), st.floats(0.01, 0.99), st.floats(1e-3, 3))
def test_exact_gradients_respect_their_bounds(seed, gamma, distance):
    mdp = make_random_mdp(seed, 3, 2)
    logits, direction = np.random.default_rng(seed).normal(size=(2, 3, 2))
    bounds = rpgrad.Bounds.of_table(mdp, gamma)
    gradient = tabular.compute_gradient(mdp, logits, gamma)
    shifted_gradient = tabular.compute_gradient(mdp, logits + distance * direction, gamma)
    assert np.linalg.norm(gradient) <= bounds.gradient
    assert np.linalg.norm(gradient - shifted_gradient) <= bounds.lipschitz * distance * np.linalg.norm(direction)
