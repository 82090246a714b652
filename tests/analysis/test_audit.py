from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from problems import make_random_mdp

import rpgrad
from rpgrad.analysis.bias_test import create_test_problems
from rpgrad.analysis.geometry import estimate_angle, estimate_relative_norm
from rpgrad.estimators.base import predict_zero_values
from rpgrad.rollouts.slicing import shorten_rollouts
from rpgrad.sampling.simulator import open_simulator
from rpgrad.simulators.options import Options

GAMMA = 0.9


def is_close(estimate, expected):
    """Return whether the error is within the interval's width, and the interval is narrow."""
    return abs(estimate.mean - expected) <= estimate.high - estimate.low < 0.5 * max(abs(expected), 1)


def test_audit_matches_the_exact_bias_of_each_shortcut(tmp_path):
    problem = create_test_problems()[2]  # only the first action matters, and its value is Σ_{t≥1} γ^t
    policy = rpgrad.TabularPolicy(np.log([[3, 1]] * 3))
    report = rpgrad.audit(problem.env, policy, GAMMA, 20_000, horizons=[5], lams=[0.5], critic=predict_zero_values)
    rows = {row.shortcut: row for row in report.rows}
    retained_fractions = {"none (all-steps)": 1, "cut at 5": 1 - GAMMA**4, "λ = 0.5": 0.45 / 0.55 / 9}
    retained_fractions["cut at 5, bootstrapped"] = retained_fractions["cut at 5"]
    for name, fraction in retained_fractions.items():
        assert is_close(rows[name].bias, 1 - fraction), name
        assert is_close(rows[name].value_bias, -4.5 * (1 - fraction)), name
        assert rows[name].angle.low < 5
    assert is_close(report.value, 4.5)
    # Step k has the credit ±Σ_{k≤t<5} γ^t, and a score whose square has the mean 3/8.
    credits = np.array([sum(GAMMA**t for t in range(max(k, 1), 5)) for k in range(5)])
    variance = 3 / 8 * (credits**2).sum() - 2 * (3 / 8 * credits[0]) ** 2
    assert rows["cut at 5"].variance_steps == pytest.approx(5 * variance, rel=0.5)
    assert len(report.plot(tmp_path / "audit.png").axes) == 4
    assert all(name in str(report) for name in rows)


def test_bootstrapping_from_an_accurate_critic_removes_the_value_bias():
    problem = create_test_problems()[2]
    rows = rpgrad.audit(problem.env, rpgrad.TabularPolicy(np.log([[3, 1]] * 3)), GAMMA, horizons=[5]).rows
    assert rows[1].value_bias.high < -2.5
    assert abs(rows[2].value_bias.mean) < 0.1


def test_dropping_the_discount_can_reverse_the_gradient():
    """Two steps share one action distribution, and action 1 has the rewards +1 and −1.5."""

    class StateIndependentPolicy(rpgrad.TabularPolicy):
        def __call__(self, state):
            return super().__call__(0)

    two_step_mdp = rpgrad.TabularMDP(np.eye(3)[[[1, 1], [2, 2], [2, 2]]], [[0, 1], [0, -1.5], [0, 0]], terminal=[2])
    rows = rpgrad.audit(two_step_mdp, StateIndependentPolicy(np.zeros((3, 2))), 0.5, 4000).rows
    assert [row.angle.low > 150 for row in rows if "γ^t" in row.shortcut] == [True, True]
    assert rows[0].angle.high < 30
    untruncated_row = next(row for row in rows if row.shortcut == "cut at 4, bootstrapped")
    assert untruncated_row.bias.high == untruncated_row.value_bias.low == untruncated_row.value_bias.high == 0


def test_bias_and_angle_are_none_if_the_gradient_is_zero():
    zero_reward_mdp = rpgrad.TabularMDP(make_random_mdp(0).probabilities.reshape(7, 3, 7), np.zeros((7, 3)))
    report = rpgrad.audit(zero_reward_mdp, rpgrad.TabularPolicy(np.zeros((7, 3))), GAMMA, 40)
    assert all(row["bias"] is row["angle"] is None for row in report.to_json()["rows"])
    assert "cannot be told from zero" in str(report)


@pytest.mark.parametrize("degrees", [0, 10, 90, 180])
def test_norm_and_angle_intervals_cover_the_exact_values(degrees):
    rng, basis = np.random.default_rng(0), np.eye(20)[:2]
    direction = np.array([np.cos(np.radians(degrees)), np.sin(np.radians(degrees))]) @ basis
    covered = []
    for common_noise, independent_noise in rng.normal(0, 0.5, (100, 2, 40, 20)):
        reference, samples = basis[0] + common_noise, 0.7 * direction + (common_noise + independent_noise) / 2
        angle, norm = estimate_angle(samples, reference), estimate_relative_norm(samples, reference)
        covered.append([angle.low <= degrees <= angle.high, norm.low <= 0.7 <= norm.high])
        assert angle.high - angle.low < 75
    assert np.mean(covered, axis=0).min() >= 0.93


@given(st.integers(0, 2**32), st.floats(0, 1))
def test_shorten_rollouts_equals_sampling_with_shorter_horizons(seed, fraction):
    problem = create_test_problems()[1]
    batch = rpgrad.sample(problem.env, problem.policy, GAMMA, 8, seed)
    shorter_requests = replace(batch.requests, horizons=np.floor(fraction * batch.requests.horizons))
    with open_simulator(problem.env, Options()) as simulator:
        expected = simulator.sample(simulator.prepare_policy(problem.policy), shorter_requests)
    for name in ("lengths", "endings", "last_observations", "observations", "actions", "rewards"):
        assert np.array_equal(getattr(shorten_rollouts(batch, shorter_requests), name), getattr(expected, name)), name


@pytest.mark.parametrize("arguments", [{"horizons": []}, {"horizons": [0]}, {"lams": 0.5}, {"lams": [2]}])
def test_invalid_arguments_are_rejected(arguments):
    with pytest.raises(rpgrad.InputError, match=r"horizon|lam"):
        rpgrad.audit(make_random_mdp(0), rpgrad.TabularPolicy(np.zeros((7, 3))), **arguments)
