"""Training depends on what a component does, not on whether it was given by name or as an object."""

import numpy as np
import optax
import pytest
from problems import make_random_mdp
from toy_envs import REAL_LINE, TWO_OPTIONS, make_toy_env

import rpgrad
from rpgrad.estimators.all_steps import AllSteps
from rpgrad.policies.network import Network
from rpgrad.rollouts.requests import make_rng
from rpgrad.spaces import Layout, Spaces
from rpgrad.updates.natural import NaturalStep

GAMMA = 0.9
MDP = make_random_mdp(0)


def assert_runs_identical(run, expected_run):
    def get_metrics(history):
        return [{name: value for name, value in metrics.items() if name != "seconds"} for metrics in history]

    assert run.policy.numbers.tobytes() == expected_run.policy.numbers.tobytes()
    assert get_metrics(run.history) == get_metrics(expected_run.history)


@pytest.mark.parametrize(
    ("name_settings", "object_settings"),
    [
        ({"estimator": "all-steps"}, {"estimator": AllSteps()}),
        ({"estimator": "all-steps", "estimator_args": {"flat": 2}}, {"estimator": AllSteps(flat=2)}),
        ({"update": "natural"}, {"update": NaturalStep()}),
        ({"update": "adam"}, {"update": optax.adam(0.01)}),
    ],
    ids=["all-steps", "estimator_args", "natural", "adam"],
)
def test_name_and_object_give_identical_runs(name_settings, object_settings):
    step_budget = 100_000  # large enough for the batch size to grow above its minimum
    expected_run = rpgrad.train(MDP, GAMMA, step_budget, score=False, **name_settings)
    assert_runs_identical(rpgrad.train(MDP, GAMMA, step_budget, score=False, **object_settings), expected_run)


def test_mlp_name_and_untrained_network_give_identical_runs_with_random_search():
    def reward_repeated_action(env, action):
        env.streak_length = (env.t > 1 and env.streak_length + 1) * int(action)
        return float(env.streak_length >= 10)

    env = make_toy_env(reward_repeated_action, lambda env: np.array([env.uniform_sample]), REAL_LINE, TWO_OPTIONS)
    spaces = Spaces(Layout.from_space(REAL_LINE), Layout.from_space(TWO_OPTIONS))
    network = Network.initialise(spaces, make_rng(0, "policy"))
    expected_run = rpgrad.train(env, GAMMA, 6_000, seed=0, policy="mlp", learner="on-policy", score=False)
    is_gradient_step = ["gradient_norm" in metrics for metrics in expected_run.history]
    assert not is_gradient_step[0] and any(is_gradient_step)  # random search runs first, and then leaves the plateau
    assert_runs_identical(rpgrad.train(env, GAMMA, 6_000, seed=0, policy=network, score=False), expected_run)


class DelegatingEstimator(rpgrad.Estimator):
    """A user's estimator, which implements only the public interface."""

    uses_critic = True
    delegate = AllSteps()

    def plan(self, rng, groups, gamma):
        return self.delegate.plan(rng, groups, gamma)

    def terms(self, batch, gamma, critic):
        return self.delegate.terms(batch, gamma, critic)


def test_batch_size_grows_for_a_custom_estimator():
    history = rpgrad.train(MDP, GAMMA, 300_000, estimator=DelegatingEstimator(), score=False).history
    assert history[-1]["rollouts"] > 3 * history[0]["rollouts"]
