"""Tests that apply to every estimator in the registry."""

import itertools
import runpy
from dataclasses import replace
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from checks import is_within_tolerance
from hypothesis import given
from hypothesis import strategies as st
from problems import GymnasiumTable, as_gymnasium, make_random_mdp

import rpgrad
from rpgrad.analysis.bias_test import create_test_problems, predict_wrong_values
from rpgrad.estimators.companion import RPGTD, RPGAdvantage
from rpgrad.estimators.paper import RPG, estimate_q_values
from rpgrad.estimators.references import Reinforce, compute_discounted_sums
from rpgrad.estimators.registry import ESTIMATORS
from rpgrad.exact import tabular

GAMMA, BIASED_ESTIMATORS = 0.9, ("reinforce", "gae")
MDP, LOGITS = make_random_mdp(0), np.random.default_rng(1).normal(0, 0.5, (7, 3))
POLICY, EXACT_GRADIENT = rpgrad.TabularPolicy(LOGITS), tabular.compute_gradient(MDP, LOGITS, GAMMA)


@pytest.mark.parametrize("name", ESTIMATORS)
def test_only_reference_estimators_fail_the_bias_test(name):
    report = rpgrad.bias_test(name)
    assert bool(report) == (name not in BIASED_ESTIMATORS), report
    assert ("BIASED" in str(report)) == (name in BIASED_ESTIMATORS)


def is_unbiased_on_absorbing_mdp(estimator):
    _, env, policy, expected_gradient, _ = create_test_problems()[2]
    return is_within_tolerance(rpgrad.gradient(env, policy, GAMMA, 200_000, estimator=estimator), expected_gradient)


@pytest.mark.parametrize(
    "estimator", [RPGAdvantage(shared_horizon=False), RPGTD(shared_horizon=False), RPG(offset=-2.0)], ids=repr
)
def test_unbiased_variants_pass(estimator):
    assert rpgrad.bias_test(estimator)
    assert is_unbiased_on_absorbing_mdp(estimator)


class TDWithoutDiscount(RPGTD):
    def _estimate_targets(self, batch, fork_indices, gamma):
        next_values = estimate_q_values(batch, fork_indices + 1, gamma)
        return super()._estimate_targets(batch, fork_indices, gamma) + (1 - gamma) * next_values


class AdvantageWithoutFork(RPGAdvantage):
    def plan(self, rng, groups, gamma):
        requests = super().plan(rng, groups, gamma)
        return replace(requests, forks=np.full_like(requests.forks, 2**31 - 1))


class SameBatchBaseline(rpgrad.Estimator):
    plan = ESTIMATORS["all-steps"]().plan

    def terms(self, batch, gamma, critic):
        sums = batch.sums_to_go(batch.rewards)
        return rpgrad.Terms(sums - sums[batch.starts].mean())


@pytest.mark.parametrize("estimator_class", [TDWithoutDiscount, AdvantageWithoutFork])
def test_biased_variants_fail(estimator_class):
    assert not rpgrad.bias_test(estimator_class())
    assert not is_unbiased_on_absorbing_mdp(estimator_class())


def test_bias_test_detects_small_batch_bias():
    findings = rpgrad.bias_test(SameBatchBaseline()).findings
    failed_problems = [finding.problem for finding in findings if finding.max_z_score > 4.5]
    assert failed_problems == ["the same, in batches of two"]


def compute_expected_gradient(horizon, lam, discounted, values):
    """Return E Σ_{k<H} w_k ψ_k Σ_{k≤t<H} (γλ)^(t−k) δ_t on MDP, by recursion over the steps."""
    transitions, pi = MDP.probabilities.reshape(7, 3, 7), tabular.compute_softmax(MDP, LOGITS)
    errors = MDP.mean_rewards + GAMMA * transitions @ values - values[:, None]
    advantages = [errors]
    for _ in range(horizon - 1):
        advantages.append(errors + GAMMA * lam * transitions @ (pi * advantages[-1]).sum(axis=1))
    gradient, visits = 0, MDP.start
    for advantage in reversed(advantages):
        gradient += visits[:, None] * pi * (advantage - (pi * advantage).sum(axis=1, keepdims=True))
        visits = np.einsum("s,sa,sat->t", visits, pi, transitions) * (GAMMA if discounted else 1)
    return gradient


@pytest.mark.parametrize(
    ("name", "arguments", "horizon", "lam", "discounted"),
    [
        ("reinforce", {}, 19, 1, True),
        ("reinforce", {"horizon": 5, "discounted": False}, 5, 1, False),
        ("gae", {}, 20, 0.95, False),
        ("gae", {"lam": 0.5, "discounted": True}, 300, 0.5, True),
        ("gae", {"lam": 1, "discounted": True, "horizon": 6, "group_size": 2}, 6, 1, True),
    ],
)
def test_reference_estimators_have_the_predicted_bias(name, arguments, horizon, lam, discounted):
    values = predict_wrong_values(np.arange(7)[:, None]) * (name == "gae")
    estimate = rpgrad.gradient(MDP, POLICY, GAMMA, 60_000, 0, name, arguments, critic=predict_wrong_values)
    assert is_within_tolerance(estimate, compute_expected_gradient(horizon, lam, discounted, values))
    assert not is_within_tolerance(estimate, EXACT_GRADIENT)


def test_reinforce_has_the_papers_horizon():
    assert Reinforce().get_horizon(0.97) == 66


@pytest.mark.parametrize("name", ["rpg-advantage", "rpg-td"])
def test_forking_estimators_work_on_a_reproducible_gymnasium_env(name):
    problem = create_test_problems()[2]
    estimate = rpgrad.gradient(as_gymnasium(problem.env), problem.policy, GAMMA, 3000, estimator=name)
    assert is_within_tolerance(estimate, problem.exact_gradient)
    assert not is_within_tolerance(estimate, 0 * problem.exact_gradient)


class SeedIgnoringEnv(GymnasiumTable):
    seeds = itertools.count()

    def reset(self, *, seed=None, options=None):
        return super().reset(seed=next(self.seeds))


class HiddenStateEnv(gym.Env):
    """Its observations are reproducible, but its rewards depend on state that `reset` does not clear."""

    observation_space, action_space = gym.spaces.Discrete(7), gym.spaces.Discrete(3)
    action_sum = 0

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        self.action_sum += action
        return 0, -self.action_sum, False, False, {}


@pytest.mark.parametrize("name", ["rpg-advantage", "rpg-td"])
@pytest.mark.parametrize(
    ("env", "message"), [(lambda: SeedIgnoringEnv(MDP), "copy of the state"), (HiddenStateEnv, "action_sum")]
)
def test_forking_estimators_reject_an_irreproducible_env(name, env, message):
    with pytest.raises(rpgrad.InputError, match=message):
        rpgrad.gradient(env, POLICY, GAMMA, 200, estimator=name)


def test_reward_offset_applies_after_termination():
    problem = create_test_problems()[1]
    batch = rpgrad.sample(problem.env, problem.policy, GAMMA, 20_000, estimator="rpg")
    base_credit, offset_credit = (batch.totals(RPG(offset).terms(batch, GAMMA, None).credit) for offset in (0, 1))
    has_scored_step = batch.lengths > batch.requests.notes["T"]
    assert (offset_credit - base_credit)[has_scored_step].mean() == pytest.approx(1 / (1 - GAMMA) ** 2, rel=0.03)


@pytest.mark.parametrize("name", ESTIMATORS)
def test_training_improves_the_value(name):
    run = rpgrad.train(MDP, GAMMA, 100_000, estimator=name, update="adam", step_size=0.05, rollouts=100, score=False)
    untrained_value = tabular.compute_value(MDP, np.full((7, 3), 1 / 3), GAMMA)
    assert tabular.compute_value(MDP, run.policy.probabilities(range(7)), GAMMA) > untrained_value + 1


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("gae", {"lam": 1.5}),
        ("gae", {"discounted": "yes"}),
        ("reinforce", {"horizon": 0}),
        ("rpg", {"offset": float("nan")}),
        ("rpg-td", {"shared_horizon": 1}),
    ],
)
def test_error_names_the_invalid_argument(name, arguments):
    with pytest.raises(rpgrad.InputError, match=next(iter(arguments))):
        rpgrad.gradient(MDP, POLICY, estimator=name, estimator_args=arguments)


@given(st.integers(0, 2**32), st.floats(0, 1))
def test_discounted_sums_satisfy_their_recursion(seed, discount):
    batch = rpgrad.sample(MDP, POLICY, GAMMA, 5, seed)
    sums = compute_discounted_sums(batch, batch.rewards, np.full(batch.steps, discount))
    np.testing.assert_allclose(sums, batch.rewards + discount * batch.following(sums, 0), atol=1e-9)


def test_the_example_passes_one_estimator_and_fails_the_other(capsys):
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / "new_estimator.py"))
    unbiased_report, biased_report = capsys.readouterr().out.split("\n\n")
    assert unbiased_report.count("ok ") == 5
    assert "BIASED" in biased_report
