"""How an estimate is printed, and the failure rate that it carries."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from checks import is_within_tolerance
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import rpgrad
from rpgrad.estimate import estimate_proportion

MARGINS = st.floats(0, 1e6, allow_subnormal=False)


@given(st.floats(-1e15, 1e15, allow_subnormal=False), MARGINS, MARGINS)
def test_a_printed_interval_contains_the_exact_one(mean, low_margin, high_margin):
    estimate = rpgrad.Estimate(mean, 1.0, mean - low_margin, mean + high_margin)
    printed_mean, low, high = map(float, estimate.format_numbers())
    assert low <= estimate.low and estimate.high <= high and low <= printed_mean <= high
    assert estimate.low == estimate.high or high - low <= 1.5 * (estimate.high - estimate.low)


def test_a_printed_interval_has_enough_digits():
    assert str(rpgrad.Estimate(10_000_010.0, 5.0, 9_999_999.9, 10_000_020.1)) == (
        "10000010 (95% interval 9999999.9 to 10000021)"
    )
    assert str(rpgrad.Estimate(0.2, 0.05, 0.1, 0.3)) == "0.2 (95% interval 0.1 to 0.3)"
    assert str(rpgrad.Estimate(-0.2, 0.2, 0.0, 0.3)) == "0 (95% interval 0 to 0.3)"


@pytest.mark.parametrize("probability", [0.0, 1e-4, 0.002, 0.05, 1.0])
def test_the_interval_of_a_proportion_covers(probability):
    counts = np.arange(1001)
    estimates = [estimate_proportion(int(count), 1000) for count in counts]
    is_covered = [estimate.low <= probability <= estimate.high for estimate in estimates]
    assert stats.binom.pmf(counts, 1000, probability) @ is_covered >= 0.95


class FailingEnv(gym.Env):
    """Action 1 fails at one step in 50."""

    observation_space, action_space = gym.spaces.Discrete(1), gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return 0, {}

    def step(self, action):
        if self.np_random.random() < 0.02 * action:
            raise ArithmeticError("the solver did not converge")
        return 0, 1.0, False, False, {}


def test_the_failure_rate_is_per_step():
    evaluate = partial(rpgrad.evaluate, FailingEnv, gamma=0.9, rollouts=200)
    value = evaluate(lambda state: 1, failure_reward=-5)
    assert is_within_tolerance(value.failure_rate, 0.02) and not is_within_tolerance(value.failure_rate, 0.04)
    assert value.to_json()["failure_rate"] == value.failure_rate.to_json()
    assert value.measure_rows() == [("Failures per step", str(value.failure_rate))]
    safe_value = evaluate(lambda state: 0, failure_reward=-5)
    assert safe_value.failure_rate.mean == 0
    assert safe_value.failure_rate.high == pytest.approx(-np.log(0.025) / safe_value.steps, rel=0.01)
    assert evaluate(lambda state: 0).failure_rate is None


def test_compare_gives_the_difference_of_the_failure_rates():
    rate = rpgrad.compare(FailingEnv, lambda state: 0, lambda state: 1, 0.9, 200, failure_reward=-5).failure_rate
    assert is_within_tolerance(rate, -0.02) and rate.high < 0
