from functools import partial

import numpy as np
import pytest
from checks import is_within_tolerance
from hypothesis import given
from hypothesis import strategies as st
from operations import (
    PI,
    QUEUE_CAPACITY,
    QUEUE_GAMMA,
    Admission,
    Plant,
    Stock,
    admit,
    compute_admission_value,
    make_admission_flags,
    reorder,
)

import rpgrad
from rpgrad.rules.parameters import ParameterSpace
from rpgrad.rules.search import SearchState

PI_RANGES = {"kp": (1, 0, 10), "ki": (0.1, 0, 2)}


def test_an_s_S_rule_converges_to_the_optimal_levels():
    stock, ranges = Stock(fixed=64), {"s": (30, 0, 100), "S": (100, 0, 200)}
    tune = partial(rpgrad.tune, partial(Stock, fixed=64), reorder, ranges, 0.95, 7000, whole=["s", "S"])
    results = [tune(seed=seed, score=seed == 0) for seed in range(3)]
    exact_values = [stock.compute_exact_value(**result.parameters, gamma=0.95) for result in results]
    assert np.median(exact_values) > 1.005 * stock.compute_exact_value(
        14, 62, 0.95
    )  # the optimum; a local one is at S = 46
    tuned = results[0]
    assert is_within_tolerance(tuned.value, exact_values[0])
    assert is_within_tolerance(tuned.gain, exact_values[0] - stock.compute_exact_value(30, 100, 0.95))
    assert "beats the start values" in str(tuned)


def test_a_PI_controller_converges_to_the_optimal_gains():
    tuned = rpgrad.tune(Plant, PI, PI_RANGES, 0.95, steps=24_000, score=False)
    assert Plant.compute_exact_value(**tuned.parameters, gamma=0.95) > 1.01 * Plant.find_optimum(0.95)[0]
    assert isinstance(tuned.rule.fresh(), PI) and tuned.rule.fresh().kp == tuned.parameters["kp"]


def test_duration_gives_the_continuous_time_optimal_threshold():
    continuous_time_limit, per_event_limit = (
        np.argmax([compute_admission_value(make_admission_flags(n), per_event) for n in range(QUEUE_CAPACITY + 1)])
        for per_event in (False, True)
    )
    tune = partial(
        rpgrad.tune, Admission, admit, {"limit": (6, 0, QUEUE_CAPACITY)}, QUEUE_GAMMA, whole="limit", score=False
    )
    assert tune(10_000, duration="dt").parameters == {"limit": continuous_time_limit}
    assert per_event_limit > continuous_time_limit + 2
    assert tune(1500).parameters["limit"] > continuous_time_limit + 2


@pytest.mark.filterwarnings("ignore:overflow", "ignore:invalid")
def test_divergent_rollouts_do_not_stop_the_search():
    plant = rpgrad.LQG([[1.0]], [[1.0]], [[1.0]], [[1.0]])
    tuned = rpgrad.tune(plant, lambda x, gain: -gain * x, {"gain": (3, -50, 50)}, 0.95, steps=3000)
    assert tuned.parameters["gain"] == pytest.approx(rpgrad.solve(plant, 0.95).gain.item(), abs=0.1)
    assert tuned.value and tuned.gain is None  # the initial gain has no finite value


def test_an_optimal_start_reports_no_gain_and_the_seed_determines_the_history():
    tune = partial(rpgrad.tune, Stock, lambda x, S: reorder(x, S, S), {"S": (26, 0, 3000)}, 0.8, 800)
    tuned = tune()
    assert tuned.gain.low <= 0 and "Nothing better was found" in str(tuned)
    assert tune(score=False).history == tuned.history != tune(seed=1, score=False).history
    assert tune(callback=lambda result: result.steps > 300).history == [
        entry for previous, entry in zip([(0, 0), *tuned.history], tuned.history, strict=False) if previous[0] <= 300
    ]


def test_hidden_state_is_rejected():
    def compute_stateful_action(error, kp, ki, memory=[0.0]):  # noqa: B006
        memory[0] += error[0]
        return -kp * error[0] - ki * memory[0]

    with pytest.raises(rpgrad.InputError, match="hidden state"):
        rpgrad.tune(Plant, compute_stateful_action, PI_RANGES, 0.9, steps=1000)


@pytest.mark.parametrize(
    ("parameters", "whole", "message"),
    [
        ({}, (), "must map each name"),
        (PI_RANGES | {"kp": 1}, (), "three finite numbers"),
        (PI_RANGES | {"kp": (1, 0, np.inf)}, (), "three finite numbers"),
        (PI_RANGES | {"kp": (0, 1, 10)}, (), "low <= start <= high"),
        (PI_RANGES, ["kpp"], "Did you mean 'kp'"),
        (PI_RANGES, "ki", "listed in whole"),
        ({"kp": (1, 0, 10)}, (), "missing.*'ki'"),
        (PI_RANGES | {"kd": (0, 0, 1)}, (), "unexpected.*'kd'"),
    ],
)
def test_invalid_parameters_are_rejected(parameters, whole, message):
    with pytest.raises(rpgrad.InputError, match=message):
        rpgrad.tune(Plant, PI, parameters, whole=whole)


@given(st.lists(st.floats(-1e9, 1e9), min_size=3, max_size=3, unique=True), st.floats(0, 1))
def test_values_stay_within_their_bounds(numbers, point):
    low, start, high = sorted(numbers)
    assert (
        low <= ParameterSpace.parse_ranges({"x": (start, low, high)}, ()).decode_point(np.array([point]))["x"] <= high
    )


def run_search(sample_returns, dimension, iteration_count):
    state = SearchState.create_initial(np.full(dimension, 0.5), np.full(dimension, 0.05))
    rng = np.random.default_rng(0)
    for _ in range(iteration_count):
        points = state.sample_points(rng)
        state = state.update_distribution(points, sample_returns(points, rng))
    return state.mean


def test_the_search_stops_at_a_bound_and_leaves_a_plateau():
    def compute_quadratic(points, rng):
        return -((points - [1.3, 0.2, 0.4, 0.6, 0.8]) ** 2) @ [1, 100, 1, 10, 1]

    assert run_search(compute_quadratic, 5, 40) == pytest.approx([1, 0.2, 0.4, 0.6, 0.8], abs=0.01)
    assert run_search(lambda points, rng: 1.0 * (points[..., 0] > 0.9), 1, 30) > 0.9


def test_the_search_eventually_gives_rare_large_costs_their_full_weight():
    def sample_returns(points, rng):  # level 0 is optimal in 98% of the groups, but 0.7 maximises the mean
        level = points[..., 0]
        return -1 - level**2 - (rng.random((len(level), 1)) < 0.02) * 50 * (level - 1.4) ** 2

    assert run_search(sample_returns, 1, 80) == pytest.approx(0.7, abs=0.12)
