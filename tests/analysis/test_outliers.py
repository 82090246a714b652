"""Intervals cover under rare events and heavy tails, and stay narrow without them."""

from unittest import mock

import jax
import numpy as np
import pytest
from gymnasium.spaces import Discrete
from hypothesis import given
from hypothesis import strategies as st

import rpgrad
from rpgrad.analysis.mixing import BIN_COUNT, compute_average
from rpgrad.analysis.outliers import Outliers, compute_tail_margins

SAFE_POLICY, RISKY_POLICY = (rpgrad.TabularPolicy(np.array([[logit, -logit]])) for logit in (20.0, -20.0))


def make_env(compute_outcome):
    """`compute_outcome(time, action, key)` returns the reward and whether the step terminates."""

    def step(time, action, key):
        return time + 1, *compute_outcome(time, action, key)

    return rpgrad.compiled_env(lambda key: 0.0, step, Discrete(1), Discrete(2), observe=lambda time: 0)


def compute_coverage(estimates, expected):
    return np.mean([estimate.low <= expected <= estimate.high for estimate in estimates])


def estimate_without_margins(function, seed):
    with mock.patch.object(Outliers, "estimate_mean", lambda self, returns, *_: rpgrad.Estimate.of(returns)):
        return function(seed)


RARE_COST_ENV = make_env(lambda time, action, key: (action * (1 - 500.0 * jax.random.bernoulli(key, 1e-3)), False))
RARE_TERMINATION_ENV = make_env(lambda time, action, key: (1.0, jax.random.bernoulli(key, 1e-4)))


@pytest.mark.parametrize(
    ("estimate", "expected"),
    [
        (lambda seed: rpgrad.evaluate(RARE_COST_ENV, RISKY_POLICY, 0.9, 100, seed), 5),
        (lambda seed: rpgrad.compare(RARE_COST_ENV, SAFE_POLICY, RISKY_POLICY, 0.9, 100, seed), -5),
        (lambda seed: rpgrad.evaluate(RARE_TERMINATION_ENV, SAFE_POLICY, 0.9, 100, seed), 1 / (1 - 0.9 * 0.9999)),
    ],
    ids=["cost", "difference", "termination"],
)
def test_rare_event_is_covered_only_with_the_margin(estimate, expected):
    assert compute_coverage(map(estimate, range(40)), expected) >= 0.92
    assert compute_coverage((estimate_without_margins(estimate, seed) for seed in range(40)), expected) < 0.92


def test_rare_cost_that_pairing_cancels_adds_no_margin():
    difference = rpgrad.compare(RARE_COST_ENV, RISKY_POLICY, RISKY_POLICY, 0.9, 200)
    assert difference.low == difference.high == 0


def test_reward_that_is_always_0_has_the_interval_of_an_unobserved_flag():
    value = rpgrad.evaluate(RARE_COST_ENV, SAFE_POLICY, 0.9, 100)
    assert value.mean == 0
    assert value.high == -value.low == pytest.approx(10 * 3 / value.steps, rel=0.05)


def test_noise_and_growth_with_time_add_little_margin():
    env = make_env(lambda time, action, key: (action * time**2 + jax.random.normal(key), False))
    for policy in (SAFE_POLICY, RISKY_POLICY):
        value = rpgrad.evaluate(env, policy, 0.9, 300)
        assert value.high - value.low < 1.5 * 4 * value.stderr


def test_average_with_infinite_variance_is_covered_only_with_the_margin():
    rng, elapsed_times = np.random.default_rng(0), np.ones((24, BIN_COUNT))
    averages = [compute_average(rng.pareto(1.5, elapsed_times.shape), elapsed_times, 1.0) for _ in range(500)]
    assert compute_coverage((average.to_estimate(0) for average in averages), 2) >= 0.92
    with mock.patch("rpgrad.analysis.mixing.compute_tail_margins", return_value=(0, 0)):
        assert compute_coverage((average.to_estimate(0) for average in averages), 2) < 0.92


@given(st.lists(st.integers(-(10**6), 10**6), min_size=2, max_size=30), st.integers(-(10**6), 10**6))
def test_tail_margins_ignore_an_offset_and_swap_with_the_sign(values, offset):
    low_margin, high_margin = compute_tail_margins(np.array(values))
    assert compute_tail_margins(offset - np.array(values)) == (high_margin, low_margin)
