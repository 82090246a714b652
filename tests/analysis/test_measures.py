import re
from functools import partial

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import is_within_tolerance
from operations import (
    QUEUE_GAMMA,
    Admission,
    CompiledAdmission,
    admit,
    compute_admission_averages,
    compute_admission_value,
    make_admission_flags,
    make_threshold_policy,
)

import rpgrad
from rpgrad.analysis.mixing import BIN_COUNT, compute_average
from rpgrad.analysis.returns import Returns, plan_evaluation
from rpgrad.objectives.discounted import Discounted
from rpgrad.sampling.simulator import open_simulator
from rpgrad.simulators.options import Options

KEYWORDS = {"gamma": QUEUE_GAMMA, "duration": "dt", "measures": ["refused", "present"]}
parametrize_env = pytest.mark.parametrize("env", [CompiledAdmission(), Admission], ids=["compiled", "simpy"])


def compute_discounted_rejections(admission_probabilities):
    return compute_admission_value(admission_probabilities, rewards=1 - admission_probabilities)


@parametrize_env
def test_totals_and_averages_match_the_exact_values(env):
    measures = rpgrad.evaluate(env, partial(admit, limit=5), rollouts=150, **KEYWORDS).measures
    assert is_within_tolerance(measures["refused"].discounted, compute_discounted_rejections(make_admission_flags(5)))
    for name, expected in compute_admission_averages(5).items():
        assert is_within_tolerance(measures[name].average, expected)
        assert measures[name].warm_up > 0
    per_step_average = compute_admission_averages(5)["refused"] / 4
    assert not is_within_tolerance(measures["refused"].average, per_step_average)


@pytest.mark.parametrize(
    ("env", "other_policy", "rollouts"),
    [
        pytest.param(CompiledAdmission(), partial(admit, limit=2), 60, id="compiled-callable"),
        pytest.param(Admission, partial(admit, limit=2), 60, id="simpy-callable"),
        pytest.param(CompiledAdmission(), make_threshold_policy(2), 200, id="compiled-module"),
    ],
)
def test_compare_returns_paired_differences(env, other_policy, rollouts):
    measures = rpgrad.compare(env, make_threshold_policy(5), other_policy, rollouts=rollouts, **KEYWORDS).measures
    total, other_total = (compute_discounted_rejections(make_admission_flags(limit)) for limit in (5, 2))
    assert is_within_tolerance(measures["refused"].discounted, total - other_total)
    average, other_average = (compute_admission_averages(limit)["present"] for limit in (5, 2))
    assert is_within_tolerance(measures["present"].average, average - other_average)


@parametrize_env
def test_equivalent_policies_have_equal_averages(env):
    difference = rpgrad.compare(env, make_threshold_policy(2), partial(admit, limit=2), rollouts=10, **KEYWORDS)
    assert abs(difference.measures["present"].average.high) < 1e-5


def count_covering_intervals(seed_count, **keywords):
    expected = compute_admission_averages(8)["present"]
    values = (
        rpgrad.evaluate(CompiledAdmission(), make_threshold_policy(8), rollouts=100, seed=seed, **KEYWORDS, **keywords)
        for seed in range(seed_count)
    )
    averages = [value.measures["present"].average for value in values]
    return sum(bool(average) and average.low <= expected <= average.high for average in averages)


def test_averages_cover_the_stationary_value_only_with_enough_warm_up():
    assert 90 <= count_covering_intervals(100) <= 99
    assert count_covering_intervals(10, warm_up=0.5) == 0


class CounterEnv(gym.Env):
    """Reports a growing, a periodic, a constant and a decaying measure."""

    observation_space, action_space = gym.spaces.Discrete(1), gym.spaces.Discrete(1)

    def __init__(self, episode_length=None):
        self.episode_length = episode_length

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return 0, {}

    def step(self, action):
        self.t += 1
        info = {"growing": self.t, "periodic": self.t % 7 == 0, "constant": 1, "decaying": 0.5**self.t}
        return 0, 0.0, self.t == self.episode_length, False, info


def test_only_a_measure_without_drift_has_an_average():
    names = ["growing", "periodic", "constant", "decaying"]
    measures = rpgrad.evaluate(CounterEnv, lambda state: 0, 0.9, rollouts=100, measures=names, warm_up=40).measures
    assert measures["growing"].average is None
    assert "drifts" in measures["growing"].average_missing
    assert measures["decaying"].average.low <= 0 <= measures["decaying"].average.high < 1e-6
    assert is_within_tolerance(measures["growing"].discounted, 100.0)
    assert is_within_tolerance(measures["periodic"].average, 1 / 7)
    assert measures["constant"].average.mean == 1
    assert measures["constant"].warm_up == 40


def test_an_env_that_terminates_has_no_average():
    value = rpgrad.evaluate(CounterEnv, lambda state: 0, 0.5, 20, measures="constant", env_args={"episode_length": 2})
    assert value.measures["constant"].average is None
    assert "terminate" in value.measures["constant"].average_missing
    assert value.measures["constant"].discounted.mean == pytest.approx(1.5)


def test_a_run_reports_its_measures():
    run = rpgrad.train(CompiledAdmission(), steps=2000, **KEYWORDS)
    actions = np.array([run.policy.act(queue_length) for queue_length in range(13)], float)
    assert is_within_tolerance(run.value.measures["refused"].discounted, compute_discounted_rejections(actions))
    assert run.to_json()["measures"]["present"]["warm_up"] > 0


def estimate_queue_average(load, **keywords):
    """Return the measure of the length of a queue that starts empty. Its long-run mean is load / (1 − load)."""

    def step(length, action, key):
        length = jnp.maximum(length + jnp.where(jax.random.bernoulli(key, load / (1 + load)), 1, -1), 0)
        return length, 0.0, False, {"length": length}

    spaces = gym.spaces.Discrete(1), gym.spaces.Discrete(1)
    env = rpgrad.compiled_env(lambda key: 0, step, *spaces, observe=lambda length: 0)
    return rpgrad.evaluate(env, rpgrad.TabularPolicy([[0.0]]), 0.9, measures="length", **keywords).measures["length"]


def test_a_slow_queue_is_withheld_with_a_warm_up_that_gives_its_average():
    measure = estimate_queue_average(0.95, rollouts=100)
    assert measure.average is None
    warm_up = float(re.search(r"warm_up=(\d+)", measure.average_missing)[1])
    average = estimate_queue_average(0.95, rollouts=100, warm_up=warm_up).average
    assert is_within_tolerance(average, 19) and not is_within_tolerance(average, 12)


def test_an_unstable_queue_has_no_average():
    assert all(
        "not converged" in estimate_queue_average(1.02, rollouts=200, seed=seed).average_missing for seed in range(3)
    )


def test_a_default_warm_up_that_is_too_short_is_extended():
    measure = estimate_queue_average(0.7, rollouts=100)
    assert measure.warm_up > 100 and is_within_tolerance(measure.average, 7 / 3)


def test_mixing_is_judged_within_each_rollout():
    rng, elapsed_times = np.random.default_rng(0), np.ones((24, BIN_COUNT))
    for _ in range(50):
        noise = rng.normal(size=elapsed_times.shape)
        for totals in (noise + 100 * rng.normal(size=(24, 1)), rng.pareto(1.1, noise.shape)):
            assert not isinstance(compute_average(totals, elapsed_times, 1.0), str)
        one_unstable_rollout = noise + np.outer(np.arange(24) == 0, 20 * np.arange(BIN_COUNT))
        for totals in (noise.cumsum(axis=1), one_unstable_rollout):
            assert isinstance(compute_average(totals, elapsed_times, 1.0), str)


@pytest.mark.parametrize("period", [11, 12.5, 50, 130])
def test_a_periodic_measure_is_covered_at_any_phase(period):
    """A segment is 12 bins, so the first two periods alias. The phases cover a part of the period."""
    phases = np.random.default_rng(0).uniform(0, 0.8 * period, (24, 1))
    totals = np.sin(2 * np.pi * (np.arange(BIN_COUNT) + phases) / period)
    average = compute_average(totals, np.ones(totals.shape), 1.0)
    if period == 130:  # the window holds under two cycles
        assert isinstance(average, str)
    else:
        assert average.to_estimate(0).low <= 0 <= average.to_estimate(0).high


def test_a_truncation_after_every_horizon_withholds_only_the_average():
    class TruncatingEnv(CounterEnv):
        def step(self, action):
            observation, reward, terminated, _, info = super().step(action)
            return observation, reward, terminated, self.t == 100, info

    value = rpgrad.evaluate(TruncatingEnv, lambda state: 0, 0.5, 20, measures="constant", warm_up=50)
    assert is_within_tolerance(value.measures["constant"].discounted, 2)
    assert "truncates" in value.measures["constant"].average_missing


@pytest.mark.parametrize(("max_extra_steps", "has_average"), [(500, False), (3000, True)])
def test_averages_stay_within_max_extra_steps(max_extra_steps, has_average):
    objective = Discounted(0.9)
    requests = plan_evaluation(objective, 100, 0, "test", False)
    with open_simulator(CounterEnv, Options(measures=("constant", "growing"))) as simulator:
        value = Returns.sample(
            simulator, lambda state: 0, requests, objective, max_extra_steps=max_extra_steps
        ).to_estimate()
    assert value.steps <= (np.floor(requests.horizons) + 1).sum() + max_extra_steps
    assert bool(value.measures["constant"].average) == has_average
    assert has_average or "exceeds the budget" in value.measures["constant"].average_missing
