import pickle
from dataclasses import replace

import numpy as np
import pytest
from checks import is_within_tolerance
from operations import Stock, reorder
from problems import as_gymnasium, make_queue_mdp
from toy_envs import UNIFORM_POLICY, make_toy_env

import rpgrad
from rpgrad.analysis.value import format_comparison
from rpgrad.exact import tabular

QUEUE, GAMMA = make_queue_mdp(8), 0.8
SLOW_POLICY = rpgrad.TabularPolicy(np.tile([1.0, 0, 0], (8, 1)))
FAST_POLICY = rpgrad.TabularPolicy(np.tile([0, 0.5, 0], (8, 1)))
parametrize_env = pytest.mark.parametrize("env", [QUEUE, as_gymnasium(QUEUE)], ids=["compiled", "host"])


def compute_exact_value(policy):
    return tabular.compute_value(QUEUE, tabular.compute_softmax(QUEUE, policy.logits), GAMMA)


@parametrize_env
def test_the_difference_is_unbiased_and_pairing_reduces_its_stderr(env):
    difference = rpgrad.compare(env, SLOW_POLICY, FAST_POLICY, GAMMA, rollouts=500)
    assert is_within_tolerance(difference, compute_exact_value(SLOW_POLICY) - compute_exact_value(FAST_POLICY))
    assert not is_within_tolerance(difference, compute_exact_value(FAST_POLICY) - compute_exact_value(SLOW_POLICY))
    first, second = (rpgrad.evaluate(env, policy, GAMMA, rollouts=500) for policy in (SLOW_POLICY, FAST_POLICY))
    assert difference.mean == pytest.approx(first.mean - second.mean)
    assert difference.stderr < 0.7 * np.hypot(first.stderr, second.stderr)
    assert difference.steps == first.steps + second.steps


@parametrize_env
def test_a_callable_and_a_policy_module_get_common_random_numbers(env):
    difference = rpgrad.compare(env, FAST_POLICY, lambda length: 1, GAMMA, rollouts=50, deterministic=True)
    assert (difference.low, difference.mean, difference.high) == (0, 0, 0)


def test_intervals_cover_the_difference():
    expected = compute_exact_value(SLOW_POLICY) - compute_exact_value(FAST_POLICY)
    estimates = [rpgrad.compare(QUEUE, SLOW_POLICY, FAST_POLICY, GAMMA, rollouts=100, seed=seed) for seed in range(200)]
    assert 180 <= sum(estimate.low <= expected <= estimate.high for estimate in estimates) <= 198


def test_pairing_resolves_half_a_percent_on_an_inventory():
    stock = Stock()
    difference = rpgrad.compare(Stock, lambda x: reorder(x, 26, 26), lambda x: reorder(x, 27, 27), 0.9, 400)
    assert is_within_tolerance(
        difference, stock.compute_exact_value(26, 26, 0.9) - stock.compute_exact_value(27, 27, 0.9)
    )
    assert difference.stderr < 0.005 * -stock.compute_exact_value(26, 26, 0.9)


@pytest.mark.parametrize(("low", "high", "expected"), [(1, 2, "beats"), (-1, 2, "cannot be told"), (-2, -1, "worse")])
def test_format_comparison_ranks_policies_only_if_the_interval_excludes_zero(low, high, expected):
    assert expected in format_comparison(rpgrad.Estimate((low + high) / 2, 1.0, low, high), "new", "old")


@pytest.mark.parametrize("keywords", [{"gamma": 1}, {"rollouts": 1}, {"warm_up": -1}, {"duraton": "dt"}, {"other": 3}])
def test_invalid_arguments_are_rejected(keywords):
    with pytest.raises(rpgrad.InputError):
        rpgrad.compare(QUEUE, SLOW_POLICY, **{"other": FAST_POLICY} | keywords)


def test_calls_default_to_the_truncation_of_training(tmp_path):
    env, truncated_value = make_toy_env(lambda env, action: 1.0, limit=5), (1 - 0.9**5) / 0.1
    run = rpgrad.train(env, 0.9, 500, truncation="end", score=False, out=tmp_path)
    for policy in (run.policy, run.policy.act, rpgrad.load(tmp_path).policy, pickle.loads(pickle.dumps(run.policy))):
        assert rpgrad.evaluate(env, policy, rollouts=10).mean == pytest.approx(truncated_value)
    assert rpgrad.evaluate(env, run.policy, 0.5, 10).mean == pytest.approx((1 - 0.5**5) / 0.5)
    assert rpgrad.evaluate(env, run.policy, rollouts=10, truncation="continue").mean == pytest.approx(10)
    assert rpgrad.Settings.given({"start_from": run.policy}).truncation == "end"
    assert rpgrad.compare(env, UNIFORM_POLICY, run.policy, rollouts=10).mean == 0
    with pytest.raises(rpgrad.InputError, match="truncation='end' and other with truncation='continue'"):
        rpgrad.compare(env, run.policy, replace(run.policy, truncation="continue"))
