import numpy as np
import pytest
from checks import is_within_tolerance
from problems import as_gymnasium, make_random_mdp

import rpgrad
from rpgrad.analysis.bias_test import create_test_problems
from rpgrad.analysis.restart import est_q, est_v, sample_q_estimates
from rpgrad.exact import lqg, tabular
from rpgrad.objectives.horizons import HorizonLaw
from rpgrad.simulators.options import Options

GAMMA, MDP = 0.9, make_random_mdp(0)
POLICY = rpgrad.TabularPolicy(np.random.default_rng(0).normal(0, 1, (7, 3)))
PROBABILITIES = tabular.compute_softmax(MDP, POLICY.logits)


def test_rollout_gradients_match_a_direct_computation_on_the_sampled_batch():
    batch = rpgrad.sample(MDP, POLICY, GAMMA, 150, 3, "reinforce")
    states, actions = batch.observations[:, 0].astype(int), batch.actions[:, 0].astype(int)
    scores = np.eye(7)[states, :, None] * (np.eye(3)[actions] - PROBABILITIES[states])[:, None]
    expected = batch.totals(batch.sums_to_go(GAMMA**batch.times * batch.rewards)[:, None, None] * scores)
    actual = rpgrad.rollout_gradients(MDP, POLICY, GAMMA, 150, 3, "reinforce").logits
    np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_rollout_gradients_are_per_group_and_average_to_the_gradient():
    problem = create_test_problems()[-1]
    arguments = (problem.env, problem.policy, GAMMA, 128, 0, "rpg-td")
    group_gradients, mean = rpgrad.rollout_gradients(*arguments), rpgrad.gradient(*arguments).mean
    assert (group_gradients.gain.shape, group_gradients.log_std.shape) == ((64, 1, 2), (64, 1))
    np.testing.assert_allclose(group_gradients.gain.mean(axis=0), mean.gain, rtol=1e-4)


def test_est_q_and_est_v_match_exact_tabular_values():
    values = tabular.compute_state_values(MDP, PROBABILITIES, GAMMA)
    action_values = (MDP.mean_rewards + GAMMA * MDP.probabilities.reshape(7, 3, 7) @ values)[4]
    assert is_within_tolerance(est_v(MDP, POLICY, 4, GAMMA, 20_000), values[4])
    estimate = est_q(MDP, POLICY, 4, action_values.argmax(), GAMMA, 20_000)
    assert is_within_tolerance(estimate, action_values.max())
    assert not is_within_tolerance(estimate, action_values.min())


def test_est_v_matches_linear_quadratic_control():
    problem = create_test_problems()[-1]
    expected = lqg.compute_state_values(problem.env, problem.policy, GAMMA, [2, -1])
    assert is_within_tolerance(est_v(problem.env, problem.policy, [2, -1], GAMMA, 5000), expected)


@pytest.mark.parametrize(("power", "variance"), [(0.5, 359.23), (1, 1077.8)])
def test_est_q_has_the_variance_of_remark_1(power, variance):
    constant_reward_mdp, policy = rpgrad.TabularMDP([[[1.0]]], [[1.0]]), rpgrad.TabularPolicy([[0.0]])
    estimates, _ = sample_q_estimates(constant_reward_mdp, policy, 0, 0, 0.97, 20_000, 0, Options(), HorizonLaw(power))
    assert is_within_tolerance(rpgrad.Estimate.of((estimates - 1 / 0.03) ** 2), variance)


@pytest.mark.parametrize(
    ("env", "state", "action", "message"),
    [
        (as_gymnasium(MDP), 0, 0, "cannot be set"),
        (MDP, 7, 0, "not a valid state"),
        (MDP, 0.5, 0, "not a valid state"),
        (MDP, 0, 3, "not a valid action"),
        (MDP, 0, "left", "not a valid action"),
        (create_test_problems()[1].env, 0, 1, "forbids"),
        (rpgrad.LQG(), [1, 2, 3], [0], "not a valid state"),
    ],
)
def test_an_invalid_initial_state_or_action_is_rejected(env, state, action, message):
    with pytest.raises(rpgrad.InputError, match=message):
        est_q(env, POLICY, state, action)
