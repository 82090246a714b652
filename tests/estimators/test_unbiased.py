"""Gradient and value estimates agree with exact solutions."""

import equinox as eqx
import gymnasium as gym
import jax
import numpy as np
import pytest
from checks import is_within_tolerance
from problems import as_gymnasium, make_random_mdp
from scipy import stats
from toy_envs import ONE_OPTION, make_requests, sample_batch

import rpgrad
from rpgrad.estimators.base import predict_zero_values
from rpgrad.estimators.paper import draw_step_counts, estimate_q_values
from rpgrad.estimators.registry import resolve_estimator
from rpgrad.exact import lqg, tabular

GAMMA = 0.7


def make_terminating_masked_mdp():
    rng = np.random.default_rng(1)
    allowed = np.ones((7, 3), bool)
    allowed[[0, 2, 2], [1, 0, 2]] = False
    transitions, rewards = rng.dirichlet(np.ones(7), (7, 3)), rng.normal(1, 1, (7, 3, 7))
    return rpgrad.TabularMDP(transitions, rewards, np.arange(7)[::-1] / 21, allowed=allowed, terminal=[5, 6])


def make_tabular_problem(mdp):
    logits = np.random.default_rng(2).normal(0, 0.5, mdp.allowed.shape)
    probabilities = tabular.compute_softmax(mdp, logits)
    # The value 50 of the terminal states is incorrect, and must never be used.
    values = np.where(mdp.terminal, 50, tabular.compute_state_values(mdp, probabilities, GAMMA))
    solution = tabular.compute_gradient(mdp, logits, GAMMA), tabular.compute_value(mdp, probabilities, GAMMA)
    return mdp, rpgrad.TabularPolicy(logits), lambda observations: values[observations[:, 0].astype(int)], *solution


def make_lqg_problem():
    env, policy = rpgrad.LQG(), rpgrad.LinearGaussianPolicy([[0.5, -0.2]], -0.3)
    solution = lqg.gradient(env, policy, GAMMA), lqg.value(env, policy, GAMMA)
    return env, policy, lambda observations: lqg.compute_state_values(env, policy, GAMMA, observations), *solution


PROBLEMS = {
    "dense": make_tabular_problem(make_random_mdp(0)),
    "terminating": make_tabular_problem(make_terminating_masked_mdp()),
    "lqg": make_lqg_problem(),
}
VARIANTS = [
    ("all-steps", {"group_size": 4}),
    ("all-steps", {"power": 0.5, "flat": 1}),
    ("all-steps", {"stratified": True, "group_size": 2, "power": 0.75}),
    ("rpg", {}),
]
parametrize_problem = pytest.mark.parametrize("name", PROBLEMS)
parametrize_sampler = pytest.mark.parametrize("is_host", [False, True], ids=["compiled", "host"])


def predict_inaccurate_values(observations):
    return 2 * np.cos(3 * observations[:, 0]) - 1


def get_problem(name, is_host):
    env, *other_fields = PROBLEMS[name]
    return (as_gymnasium(env), 1_500, *other_fields) if is_host else (env, 60_000, *other_fields)


@parametrize_problem
@parametrize_sampler
@pytest.mark.parametrize("critic", ["exact", "inaccurate", "none", "fitted"])
def test_the_gradient_is_unbiased_with_any_critic(name, is_host, critic):
    env, rollout_count, policy, exact_critic, expected, _ = get_problem(name, is_host)
    critic = {"exact": exact_critic, "inaccurate": predict_inaccurate_values, "none": False, "fitted": True}[critic]
    estimate = rpgrad.gradient(env, policy, GAMMA, rollout_count, critic=critic)
    assert is_within_tolerance(estimate, expected)
    assert is_host or not is_within_tolerance(estimate, jax.tree.map(lambda g: GAMMA * g, expected))


@parametrize_problem
@parametrize_sampler
@pytest.mark.parametrize(("estimator", "arguments"), VARIANTS)
def test_the_gradient_is_unbiased_for_every_variant(name, is_host, estimator, arguments):
    env, rollout_count, policy, _, expected, _ = get_problem(name, is_host)
    assert is_within_tolerance(
        rpgrad.gradient(env, policy, GAMMA, rollout_count // 2, 0, estimator, arguments, predict_inaccurate_values),
        expected,
    )


@parametrize_problem
@parametrize_sampler
def test_every_value_estimator_is_unbiased(name, is_host):
    env, rollout_count, policy, exact_critic, _, expected = get_problem(name, is_host)
    assert is_within_tolerance(rpgrad.evaluate(env, policy, GAMMA, rollout_count // 4), expected)
    for name_and_arguments in [("all-steps", {}), *VARIANTS]:
        estimator = resolve_estimator(*name_and_arguments)
        batch = sample_batch(env, policy, estimator.plan(np.random.default_rng(0), rollout_count // 4, GAMMA))
        for critic in (exact_critic, predict_inaccurate_values, predict_zero_values):
            assert is_within_tolerance(rpgrad.Estimate.of(estimator.terms(batch, GAMMA, critic).values), expected)


@pytest.mark.parametrize(("power", "variance"), [(0.5, 359.23), (1, 1077.8)])
def test_est_q_has_the_known_mean_and_variance(power, variance):
    law, mdp = rpgrad.HorizonLaw(power), rpgrad.TabularMDP(np.ones((1, 1, 1)), np.ones((1, 1)))
    horizons = draw_step_counts(law, np.random.default_rng(0), 20_000, 0.97)
    batch = sample_batch(mdp, rpgrad.TabularPolicy([[0.0]]), make_requests(horizons))
    estimates = estimate_q_values(batch, np.zeros(len(horizons)), 0.97, law)
    assert is_within_tolerance(rpgrad.Estimate.of(estimates), 1 / 0.03)
    assert is_within_tolerance(rpgrad.Estimate.of((estimates - 1 / 0.03) ** 2), variance)


class ConstantPolicy(eqx.Module):
    mean: np.ndarray
    log_std: np.ndarray
    distribution_class: type = eqx.field(static=True)

    def __call__(self, state):
        return self.distribution_class(self.mean, self.log_std)


class ClippedScoreGaussian(rpgrad.Gaussian):
    def log_prob(self, action):
        return rpgrad.Gaussian(self.mean, self.log_std).log_prob(action.clip(-1, 1))


class UnnormalisedTruncatedGaussian(rpgrad.TruncatedGaussian):
    def log_prob(self, action):
        return rpgrad.Gaussian(self.mean, self.log_std).log_prob(action)


BANDIT = rpgrad.compiled_env(
    lambda key: 0, lambda state, a, key: (state, -((a[0] - 1) ** 2), True), ONE_OPTION, gym.spaces.Box(0, 4, (1,))
)


def integrate_reward(is_truncated, mean, log_std):
    probabilities, std = (np.arange(100_000) + 0.5) / 100_000, np.exp(log_std)
    low, high = stats.norm.cdf([-1, 1], mean, std) if is_truncated else (0, 1)
    actions = 2 + 2 * stats.norm.ppf(low + probabilities * (high - low), mean, std).clip(-1, 1)
    return -np.mean((actions - 1) ** 2)


@pytest.mark.parametrize(
    ("distribution_class", "is_unbiased"),
    [
        (rpgrad.Gaussian, True),
        (rpgrad.TruncatedGaussian, True),
        (ClippedScoreGaussian, False),
        (UnnormalisedTruncatedGaussian, False),
    ],
)
def test_bounded_actions_need_the_exact_score(distribution_class, is_unbiased):
    is_truncated, parameters = issubclass(distribution_class, rpgrad.TruncatedGaussian), np.array([0.6, -0.3])
    expected = [
        (integrate_reward(is_truncated, *(parameters + step)) - integrate_reward(is_truncated, *(parameters - step)))
        / 2e-3
        for step in 1e-3 * np.eye(2)
    ]
    # An exact critic would hide the missing normalising constant, whose score does not depend on the action.
    estimate = rpgrad.gradient(
        BANDIT, ConstantPolicy(parameters[:1], parameters[1:], distribution_class), GAMMA, 40_000, critic=False
    )
    assert is_within_tolerance(estimate, expected) == is_unbiased
