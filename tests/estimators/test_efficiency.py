"""Interval coverage and sample efficiency. benchmarks/statistics_checks.py runs the same checks at full size."""

import numpy as np
import pytest
from measurements import (
    make_bimodal_length_mdp,
    measure_cost_against_truncation,
    measure_coverage,
    measure_gain_over_rpg,
)
from problems import make_queue_mdp, make_random_mdp


@pytest.mark.parametrize(("mdp", "gamma"), [(make_random_mdp(0), 0.8), (make_bimodal_length_mdp(), 0.9)])
def test_intervals_from_100_rollouts_have_nominal_coverage(mdp, gamma):
    assert 0.9 <= measure_coverage(mdp, gamma, rollouts=100, repeats=200) <= 0.99  # 95% ± 3 standard errors


@pytest.mark.parametrize("reward_offset", [0, 10])
def test_evaluate_is_more_efficient_than_truncated_rollouts(reward_offset):
    assert measure_cost_against_truncation(make_random_mdp(0), 0.9, 6_000, reward_offset) < 1


def test_default_estimator_is_1000_times_as_efficient_as_rpg_on_random_mdps():
    assert np.median([measure_gain_over_rpg(make_random_mdp(seed), 0.97, 3_000) for seed in range(3)]) > 1000


def test_default_estimator_is_1000_times_as_efficient_as_rpg_on_a_queue():
    assert measure_gain_over_rpg(make_queue_mdp(), 0.99, 10_000) > 1000
