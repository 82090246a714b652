"""Custom policy modules and optimisers, and the first-order updates."""

import equinox as eqx
import gymnasium as gym
import jax
import numpy as np
import optax
import pytest
from checks import flatten_tree, is_within_tolerance
from problems import make_random_mdp
from toy_envs import REAL_LINE, make_toy_env

import rpgrad
from rpgrad.exact import lqg


class Controller(eqx.Module):
    """In addition to its parameters it holds a function, and an integer array that must not be trained."""

    body: eqx.nn.MLP
    permutation: np.ndarray
    log_std: jax.Array

    def __call__(self, features):
        return rpgrad.Gaussian(self.body(features[self.permutation]), self.log_std)


CONTROLLER = Controller(
    eqx.nn.MLP(2, 1, 1, 0, use_final_bias=False, key=jax.random.key(0)), np.array([1, 0]), np.array([-0.5])
)


def convert_to_linear_policy(module):
    return rpgrad.LinearGaussianPolicy(-np.asarray(module.body.layers[0].weight)[:, ::-1], module.log_std)


def test_gradient_has_the_structure_of_a_custom_module():
    estimate = rpgrad.gradient(rpgrad.LQG(), CONTROLLER, 0.7, 20_000)
    linear_estimate = rpgrad.Estimate(
        convert_to_linear_policy(estimate.mean),
        abs(flatten_tree(convert_to_linear_policy(estimate.stderr))),
        None,
        None,
    )
    assert is_within_tolerance(linear_estimate, lqg.gradient(rpgrad.LQG(), convert_to_linear_policy(CONTROLLER), 0.7))


@pytest.mark.parametrize("update", ["natural", optax.chain(optax.clip_by_global_norm(1), optax.adamw(0.05))])
def test_custom_module_trains(update):
    env, gamma = rpgrad.LQG(), 0.7
    run = rpgrad.train(env, gamma, 40_000, policy=CONTROLLER, update=update, normalise=False, score=False)
    initial_gap, final_gap = (
        rpgrad.gap(env, convert_to_linear_policy(module), gamma).gap for module in (CONTROLLER, run.policy.module)
    )
    assert final_gap < initial_gap / 4
    assert run.policy.module.permutation.tolist() == [1, 0]


class ConstantModule(eqx.Module):
    output: object

    def __call__(self, features):
        return self.output


@pytest.mark.parametrize(
    ("output", "actions", "message"),
    [
        (np.zeros(2), gym.spaces.Discrete(2), "must return one of rpgrad's distributions"),
        (rpgrad.Categorical(np.zeros(1)), gym.spaces.Discrete(2), "among 1, but the env takes a choice among 2"),
        (rpgrad.Categorical(np.zeros(3)), REAL_LINE, "among 3, but the env takes 1 continuous number"),
        (rpgrad.Categorical(np.zeros(5), (3, 2)), gym.spaces.MultiDiscrete([2, 3]), "among 3 and a choice among 2,"),
        (rpgrad.Gaussian(np.zeros(1), np.zeros(1)), gym.spaces.Box(-1, 1, (2,)), "takes 2 continuous numbers"),
        (rpgrad.Gaussian(np.zeros(()), np.zeros(1)), REAL_LINE, r"shape \(\), not \(1,\)"),
        (rpgrad.Gaussian(np.full(1, np.nan), np.zeros(1)), REAL_LINE, "not finite"),
    ],
)
def test_module_that_does_not_match_the_action_space_is_rejected(output, actions, message):
    with pytest.raises(rpgrad.InputError, match=message):
        rpgrad.gradient(make_toy_env(lambda env, action: 0.0, actions=actions), ConstantModule(output))


MDP = make_random_mdp(0)


def test_plain_update_follows_its_schedule_and_matches_optax_sgd():
    settings = {"gamma": 0.8, "steps": 5_000, "rollouts": 50, "score": False}
    plain_run = rpgrad.train(MDP, update="plain", step_size=0.3, update_args={"decay": 0.5}, **settings)
    optax_run = rpgrad.train(MDP, update=optax.sgd(lambda count: 0.3 / (count + 1) ** 0.5), **settings)
    assert [metrics["step_size"] for metrics in plain_run.history[:4]] == pytest.approx(0.3 / np.sqrt([1, 2, 3, 4]))
    np.testing.assert_allclose(plain_run.policy.parameters, optax_run.policy.parameters, atol=1e-5)


@pytest.mark.parametrize(("update", "step_size"), [("plain", 1.0), ("adam", 0.2)])
def test_first_order_updates_close_most_of_the_gap(update, step_size):
    run = rpgrad.train(MDP, 0.8, 30_000, rollouts=100, update=update, step_size=step_size, score=False)
    assert rpgrad.gap(MDP, run.policy, 0.8).gap < rpgrad.gap(MDP, rpgrad.TabularPolicy(np.zeros((7, 3))), 0.8).gap / 4


def test_optimiser_that_needs_the_loss_is_rejected():
    with pytest.raises(rpgrad.InputError, match="from the gradient and the parameters alone"):
        rpgrad.train(MDP, 0.8, 1, update=optax.polyak_sgd())
