"""Interval coverage and estimator efficiency on tabular MDPs under the uniform policy, for tests and benchmarks."""

import equinox as eqx
import numpy as np
from toy_envs import make_requests, sample_batch

import rpgrad
from rpgrad.exact import tabular


def make_uniform_policy(mdp):
    return rpgrad.TabularPolicy(np.zeros(mdp.allowed.shape))


def make_bimodal_length_mdp():
    """Return an MDP whose episodes have 1 or 100 steps with equal probability, and a reward of 1 per step."""
    transitions = np.eye(101, k=1)[:, None]
    transitions[0, 0, [1, 100]] = 0.5
    return rpgrad.TabularMDP(transitions, np.ones((101, 1)), terminal=[100])


def measure_coverage(mdp, gamma, rollouts, repeats):
    policy = make_uniform_policy(mdp)
    expected = tabular.compute_value(mdp, tabular.compute_softmax(mdp, policy.logits), gamma)
    intervals = (rpgrad.evaluate(mdp, policy, gamma, rollouts, seed) for seed in range(repeats))
    return np.mean([interval.low <= expected <= interval.high for interval in intervals])


def measure_cost_against_truncation(mdp, gamma, rollouts, reward_offset):
    """Return the variance × steps of `evaluate` divided by that of rollouts truncated at γ^t = 0.001."""
    mdp = eqx.tree_at(lambda mdp: mdp.rewards, mdp, mdp.rewards + reward_offset)
    policy = make_uniform_policy(mdp)
    unbiased = rpgrad.evaluate(mdp, policy, gamma, rollouts)
    batch = sample_batch(mdp, policy, make_requests(np.full(rollouts, np.log(0.001) / np.log(gamma))))
    truncated = rpgrad.Estimate.of(batch.totals(gamma**batch.times * batch.rewards), batch.steps)
    return unbiased.stderr**2 * unbiased.steps / (truncated.stderr**2 * truncated.steps)


def measure_gain_over_rpg(mdp, gamma, rollouts, estimator_args=None):
    """Return the variance × steps of `rpg` divided by that of `all-steps`, including the critic's steps."""
    policy = make_uniform_policy(mdp)
    rpg = rpgrad.gradient(mdp, policy, gamma, rollouts, estimator="rpg")
    all_steps = rpgrad.gradient(mdp, policy, gamma, rollouts, estimator_args=estimator_args)
    return (rpg.stderr.logits**2).sum() * rpg.steps / ((all_steps.stderr.logits**2).sum() * all_steps.steps)
