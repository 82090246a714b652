from contextlib import suppress

import gymnasium as gym
import jax.numpy as jnp
import numpy as np
import pytest
from problems import make_random_mdp
from stationary_points import GAMMA, LOGITS, compute_exact_squared_norm, scale_advantages

import rpgrad
from rpgrad.analysis.bias_test import create_test_problems
from rpgrad.analysis.certify import _estimate_frobenius_norm, estimate_squared_norm, estimate_stationarity
from rpgrad.analysis.rare_actions import add_probability_floor
from rpgrad.objectives.discounted import Discounted
from rpgrad.sampling.simulator import open_simulator
from rpgrad.simulators.options import Options
from rpgrad.training.stationarity import count_scheduled_tests, get_confidence_level

MDP = make_random_mdp(0)
CASES = {
    "at": (scale_advantages(MDP, 0), LOGITS),
    "near": (scale_advantages(MDP, 0.04), LOGITS),
    "saturated": (MDP, 20 * np.eye(3)[MDP.mean_rewards.argmax(axis=1)]),
    "far": (MDP, LOGITS),
}


@pytest.mark.parametrize("case", CASES)
def test_the_interval_covers_and_the_mean_is_unbiased(case):
    """benchmarks/checking.py measures the coverage. At 93%, four misses in twelve have a probability of 0.8%."""
    mdp, logits = CASES[case]
    expected = compute_exact_squared_norm(mdp, logits)
    estimates = [rpgrad.certify(mdp, rpgrad.TabularPolicy(logits), GAMMA, 4000, seed) for seed in range(12)]
    assert sum(not estimate.low <= expected <= estimate.high for estimate in estimates) < 4
    pooled = rpgrad.Estimate.of(np.array([estimate.mean for estimate in estimates]))
    assert abs(pooled.mean - expected) < 4 * pooled.stderr
    if case == "far":
        assert max(estimate.high - estimate.low for estimate in estimates) < expected / 2


def test_rare_actions_are_sampled_unless_masked():
    mdp = create_test_problems()[1].env
    logits = np.where(mdp.allowed, 12 * np.eye(3)[[0, 1, 2, 0]], 25)
    estimate = rpgrad.certify(mdp, rpgrad.TabularPolicy(logits), GAMMA, 8000)
    expected = compute_exact_squared_norm(mdp, logits)
    assert expected / 2 < estimate.low < expected < estimate.high < 3 * expected


def test_an_action_masked_by_its_logit_is_never_sampled():
    with open_simulator(MDP, Options()) as simulator:
        agent = simulator.prepare_agent(rpgrad.TabularPolicy([[0, -20, -1e9]] * 7))
    assert set(rpgrad.sample(MDP, add_probability_floor(agent, Discounted(GAMMA)), GAMMA, 400).actions[:, 0]) == {0, 1}


@pytest.mark.parametrize("dimension", [1, 20])
@pytest.mark.parametrize("mean", [0, 0.1, 0.3, 3])
def test_coverage_in_one_and_many_dimensions(dimension, mean):
    samples = np.random.default_rng(0).normal(mean, 1, (400, 40, dimension))
    estimates, expected = map(estimate_squared_norm, samples), dimension * mean**2
    assert np.mean([estimate.low <= expected <= estimate.high for estimate in estimates]) >= 0.93


def test_the_trace_estimate_is_unbiased_for_skewed_samples():
    samples = np.random.default_rng(0).exponential([1, 2], (5000, 8, 2))
    traces = [_estimate_frobenius_norm(sample - sample.mean(axis=0)) ** 2 for sample in samples]
    estimate = rpgrad.Estimate.of(np.array(traces))
    assert abs(estimate.mean - 17) < 4 * estimate.stderr


def test_a_saturated_suboptimal_policy_is_stationary():
    worst_policy = rpgrad.TabularPolicy(40 * np.eye(3)[MDP.mean_rewards.argmin(axis=1)])
    assert 0 <= rpgrad.certify(MDP, worst_policy, GAMMA, 2).high < 1e-9


def test_training_stops_once_certified_and_is_otherwise_unchanged():
    run = rpgrad.train(MDP, GAMMA, 2_000_000, until_stationary=0.05, score=False)
    assert run.steps < 2_000_000
    assert compute_exact_squared_norm(MDP, run.policy.module.logits) < 0.05
    assert run.stationary.high < 0.05
    reference_run = rpgrad.train(MDP, GAMMA, run.steps, score=False)
    assert reference_run.stationary is None
    assert np.array_equal(reference_run.policy.parameters, run.policy.parameters)


def test_a_resumed_run_stops_at_the_same_stationarity_test(tmp_path):
    uninterrupted = rpgrad.train(MDP, GAMMA, 2_000_000, until_stationary=0.05, score=False)
    rpgrad.train(MDP, GAMMA, uninterrupted.steps // 2, out=tmp_path / "run", until_stationary=0.05, score=False)
    for steps in (2_000_000, 3_000_000):
        resumed = rpgrad.resume(tmp_path / "run", steps=steps, env=MDP)
        assert (resumed.steps, resumed.stationary.high) == (uninterrupted.steps, uninterrupted.stationary.high)


def test_repeated_stationarity_tests_do_not_stop_a_policy_just_above_the_threshold():
    squared_norm, policy = compute_exact_squared_norm(MDP, LOGITS), rpgrad.TabularPolicy(LOGITS)
    settings = {"start_from": policy, "update": "plain", "step_size": 1e-12, "rollouts": 400, "score": False}
    runs = [
        rpgrad.train(MDP, GAMMA, 20_000, seed, until_stationary=0.999 * squared_norm, **settings) for seed in range(10)
    ]
    assert sum(run.stationary is not None for run in runs) <= 1
    assert rpgrad.train(MDP, GAMMA, 50_000, until_stationary=10 * squared_norm, **settings).stationary


def test_the_error_rates_of_all_stationarity_tests_sum_to_five_percent():
    assert [count_scheduled_tests(steps) for steps in (0, 3999, 4000, 6001)] == [0, 0, 1, 2]
    assert 0.049 < sum(1 - get_confidence_level(test_number) for test_number in range(1, 1000)) < 0.05


def make_chain_mdp(state_count, goal_reward, step_reward=0.0):
    """Action 1 advances, and earns `goal_reward` in the last state. Action 0 returns to the first state."""
    transitions = np.zeros((state_count, 2, state_count))
    transitions[:, 0, 0] = 1
    transitions[np.arange(state_count), 1, (np.arange(state_count) + 1) % state_count] = 1
    rewards = np.full((state_count, 2), step_reward)
    rewards[-1, 1] += goal_reward
    return rpgrad.TabularMDP(transitions, rewards)


@pytest.mark.parametrize("step_reward", [0.0, -1.0])
def test_rollouts_with_equal_rewards_give_no_certificate(step_reward, caplog):
    mdp, logits = make_chain_mdp(30, 1e12, step_reward), np.zeros((30, 2))
    assert compute_exact_squared_norm(mdp, logits) > 1
    with pytest.raises(rpgrad.NoValue, match="same rewards"):
        rpgrad.certify(mdp, rpgrad.TabularPolicy(logits), GAMMA, 400)
    assert rpgrad.train(mdp, GAMMA, 15_000, until_stationary=0.01, score=False).stationary is None
    assert "same rewards" in caplog.text


def test_the_interval_covers_when_few_rollouts_reach_a_reward():
    mdp, logits = make_chain_mdp(9, 1e3), np.zeros((9, 2))
    expected, upper_bounds = compute_exact_squared_norm(mdp, logits), []
    for seed in range(20):
        with suppress(rpgrad.NoValue):
            upper_bounds.append(rpgrad.certify(mdp, rpgrad.TabularPolicy(logits), GAMMA, 200, seed).high)
    assert len(upper_bounds) >= 15 and sum(bound < expected for bound in upper_bounds) <= 2


def test_a_policy_with_zero_scores_is_certified_without_reward_variation():
    policy = rpgrad.TabularPolicy(np.tile([20.0, -20.0], (9, 1)))
    assert rpgrad.certify(make_chain_mdp(9, 1.0), policy, GAMMA, 40).high < 1e-20


@pytest.mark.parametrize("duration", [0.1, 5.0])
def test_a_saturated_policy_is_covered_under_a_duration(duration):
    step = lambda state, action, key: (state, 1.0 * action, False, {"dt": jnp.float32(duration)})
    env = rpgrad.compiled_env(lambda key: 0, step, gym.spaces.Discrete(1), gym.spaces.Discrete(2))
    estimate = rpgrad.certify(env, rpgrad.TabularPolicy([[10.0, 0.0]]), GAMMA, 1000, duration="dt")
    probability = 1 / (1 + np.exp(10))
    expected = 2 * (probability * (1 - probability) / (1 - GAMMA**duration)) ** 2
    assert abs(estimate.mean - expected) < 4.5 * estimate.stderr < 1.5 * expected


def test_certify_defaults_to_the_discount_of_the_policy():
    policy = rpgrad.train(MDP, GAMMA, 500, score=False).policy
    assert rpgrad.certify(MDP, policy, rollouts=40) == rpgrad.certify(MDP, policy, GAMMA, rollouts=40)


def test_stationarity_tests_take_fewer_steps_than_training(monkeypatch, caplog):
    step_counts = []

    def record_steps(*arguments):
        estimate = estimate_stationarity(*arguments)
        step_counts.append(estimate.steps)
        return estimate

    monkeypatch.setattr("rpgrad.training.stationarity.estimate_stationarity", record_steps)
    rpgrad.train(MDP, 0.99, 10_000, until_stationary=1e-9, score=False)
    assert not step_counts and "needs steps of at least" in caplog.text
    run = rpgrad.train(MDP, GAMMA, 30_000, until_stationary=1e-9, score=False)
    assert 0 < sum(step_counts) < run.steps
