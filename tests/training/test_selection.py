"""A finished run holds its best policy, and the comparison keeps to its budget."""

from dataclasses import replace

import numpy as np
import pytest
from learning_problems import Regulator
from problems import make_random_mdp
from toy_envs import make_toy_env

import rpgrad
from rpgrad.learners.peak_tracker import PeakTracker
from rpgrad.objectives.discounted import Discounted
from rpgrad.sampling.simulator import open_simulator
from rpgrad.training.selection import SELECTION_FRACTION, Candidate, select_policy
from rpgrad.updates.plain import PlainStep

MDP = make_random_mdp(0)


@pytest.fixture
def collapse_after(monkeypatch):
    """Make `update="plain"` descend from a given update on."""

    def set_first_descending_update(first_update_index):
        def apply_gradient(self, state, inputs):
            sign = 1 if inputs.update_index < first_update_index else -10
            return inputs.agent.parameters + sign * 0.3 * inputs.gradient, state, {}

        monkeypatch.setattr(PlainStep, "apply_gradient", apply_gradient)

    return set_first_descending_update


def test_a_run_that_collapses_returns_its_earlier_policy(collapse_after, tmp_path):
    collapse_after(60)
    policies = []
    run = rpgrad.train(MDP, 0.8, 60_000, update="plain", out=tmp_path, callback=lambda run: policies.append(run.policy))
    values = [rpgrad.gap(MDP, policy, 0.8).value for policy in (*policies[::10], policies[-1], run.policy)]
    *earlier_values, latest_value, result_value = values
    assert result_value - latest_value > 0.95 * (max(earlier_values) - latest_value) > 0
    assert run.policy_step < run.steps
    assert 0 < run.selection_steps <= 0.1 * run.steps
    assert run.value.low < result_value < run.value.high
    np.testing.assert_array_equal(rpgrad.load(tmp_path).policy.numbers, run.policy.numbers)


def test_a_run_never_ends_below_its_start(collapse_after):
    start = rpgrad.train(MDP, 0.8, 20_000, score=False).policy
    collapse_after(0)
    soft_start = replace(start, parameters=start.parameters / 4)
    run = rpgrad.train(MDP, steps=3000, update="plain", start_from=soft_start, score=False)
    np.testing.assert_array_equal(run.policy.numbers, soft_start.numbers)
    assert run.policy_step == 0


def select_among(env, latest, earlier, step_count=20_000):
    with open_simulator(env, rpgrad.Options()) as simulator:
        latest, earlier = (replace(simulator.prepare_agent(module), deterministic=True) for module in (latest, earlier))
        initial_step_count = simulator.step_count
        candidates = Candidate(latest, step_count), [], [Candidate(earlier, 0)]
        winner = select_policy(simulator, Discounted(0.9), 0, *candidates, rollout_length=30)
        assert simulator.step_count - initial_step_count <= 1.1 * SELECTION_FRACTION * step_count
        return "earlier" if winner.policy is earlier else "latest"


def test_a_policy_that_is_best_when_sampled_is_kept():
    """Alternating the actions pays 1. Always taking action 1 pays 0.1, and always taking action 0 nothing."""

    def compute_reward(env, action):
        reward, env.previous_action = float(env.t > 1 and action != env.previous_action) + 0.1 * action, action
        return reward

    env, earlier = make_toy_env(compute_reward), rpgrad.TabularPolicy([[0.0, 9.0]])
    assert select_among(env, rpgrad.TabularPolicy([[0.1, 0.0]]), earlier) == "latest"
    assert select_among(env, rpgrad.TabularPolicy([[9.0, 0.0]]), earlier) == "earlier"


def test_a_policy_whose_rollouts_overflow_loses():
    class Unclipped(Regulator):
        action_space = Regulator.observation_space

    stable, unstable = (rpgrad.LinearGaussianPolicy([[gain]]) for gain in (1.0, -1e6))
    assert select_among(Unclipped, unstable, stable) == "earlier"
    assert select_among(Unclipped, stable, unstable) == "latest"


def test_one_lucky_batch_does_not_hide_a_later_peak():
    policy, tracker = rpgrad.train(MDP, 0.8, 1, score=False).policy, PeakTracker()
    for index, value in enumerate([0, 0, 12, 0, 0, *[6] * 20, *[1] * 20]):
        tracker = tracker.observe_update({"value": value}, policy, 100 * index, 100)
    assert 1000 <= tracker.peak_step < 2500
    assert tracker.has_declined
