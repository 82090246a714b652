from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rpgrad import Estimate
from rpgrad.runs.sweep.ranking import RankingEntry, estimate_interquartile_mean, summarize_seeds


def make_runs(*values):
    return [value and SimpleNamespace(value=Estimate(value, 1, value - 2, value + 2)) for value in values]


def test_interquartile_mean_averages_the_middle_half():
    assert estimate_interquartile_mean([-1000, 0, 1, 2, 3, 6, 7, 50]).mean == 3


def test_one_seed_gives_no_interval():
    assert estimate_interquartile_mean([2.0]).to_json() == {"mean": 2.0, "stderr": None, "low": None, "high": None}


@pytest.mark.parametrize("seed_count", [3, 8])
def test_interval_has_nominal_coverage_with_few_seeds_unlike_the_normal_interval(seed_count):
    samples = np.random.default_rng(0).normal(size=(600, seed_count))
    estimates = [estimate_interquartile_mean(values) for values in samples]
    min_coverage = 0.95 - 2 * np.sqrt(0.95 * 0.05 / len(estimates))
    assert np.mean([estimate.low < 0 < estimate.high for estimate in estimates]) > min_coverage
    assert np.mean([abs(estimate.mean) < 1.96 * estimate.stderr for estimate in estimates]) < min_coverage


def test_margin_that_all_seeds_share_is_kept():
    summary = summarize_seeds([Estimate(10.0, 1.0, 4.0, 10.0)] * 8)
    assert (summary.low, summary.high) == (4, 10)
    assert summarize_seeds([Estimate(mean, 1.0, mean - 2, mean + 2) for mean in (1, 2)]) == estimate_interquartile_mean(
        [1, 2]
    )


def test_entry_with_failed_seeds_ranks_lower():
    complete_entry = RankingEntry.from_runs({}, make_runs(1.0, 2.0, 3.0))
    incomplete_entry = RankingEntry.from_runs({}, make_runs(9.0, None, None))
    assert complete_entry.sort_key > incomplete_entry.sort_key


@given(st.lists(st.integers(-(10**6), 10**6), min_size=2, max_size=12))
def test_estimate_is_invariant_to_seed_order(values):
    estimate = estimate_interquartile_mean(values)
    assert estimate == estimate_interquartile_mean(values[::-1])
    assert estimate.low <= estimate.mean <= estimate.high
