"""Properties of `HorizonLaw`."""

import numpy as np
import pytest
from checks import is_within_tolerance
from hypothesis import given
from hypothesis import strategies as st

import rpgrad
from rpgrad import Estimate, HorizonLaw

laws = st.builds(HorizonLaw, st.floats(0.25, 0.999) | st.just(1.0), st.floats(0, 4))
gammas = st.floats(0.01, 0.99) | st.just(0.9999)


@given(laws, gammas, st.floats(0, 2), st.booleans())
def test_weight_times_survival_is_the_discount(law, gamma, time_constants, stratified):
    time = np.array(time_constants / -np.log(gamma))
    survives = law.draw(np.random.default_rng(0), 20_000, gamma, stratified) >= time
    assert survives.mean() * law.weights(time, gamma) == pytest.approx(gamma**time, rel=0.08)  # 4.5 standard errors


@given(laws, gammas)
def test_weight_sums_match_direct_summation_and_the_expected_mean(law, gamma):
    horizons = law.draw(np.random.default_rng(0), 5_000, gamma)
    sums = law.weight_sums(horizons, gamma)
    assert sums[:3] == pytest.approx(
        [law.weights(np.arange(int(horizon) + 1), gamma).sum() for horizon in horizons[:3]]
    )
    expected_mean = 1 / (1 - gamma)
    assert is_within_tolerance(Estimate.of(sums), expected_mean) or sums.mean() == pytest.approx(
        expected_mean, rel=1e-3
    )


@given(laws, gammas, st.floats(0, 1e7))
def test_no_weight_exceeds_one(law, gamma, time):
    assert 0 <= law.weights(np.array(time), gamma) <= 1 + 1e-12


@pytest.mark.parametrize(("power", "flat"), [(0, 0), (1.5, 0), (1, -1), (1, np.inf), ("1", 0)])
def test_invalid_power_or_flat_is_rejected(power, flat):
    with pytest.raises(rpgrad.InputError, match="power"):
        HorizonLaw(power, flat)


def test_discount_near_one_loses_no_precision():
    mdp = rpgrad.TabularMDP(np.ones((1, 1, 1)), [[0.1]])
    value = rpgrad.evaluate(mdp, rpgrad.TabularPolicy([[0.0]]), 0.9999, rollouts=16)
    assert value.low <= 1000 <= value.high
    assert value.mean == pytest.approx(1000, rel=1e-6)
