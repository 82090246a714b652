import itertools
from dataclasses import replace
from unittest.mock import Mock

import gymnasium as gym
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from problems import make_queue_mdp, make_random_mdp

from rpgrad.envs.inventory import PerishableInventory
from rpgrad.envs.lqg import LQG
from rpgrad.envs.outcomes import Outcomes
from rpgrad.envs.tabular import TabularMDP
from rpgrad.errors import InputError
from rpgrad.exact import tabular
from rpgrad.exact.solve import gap, solve
from rpgrad.objectives.discounted import Discounted
from rpgrad.policies.agent import Agent
from rpgrad.policies.linear_gaussian import LinearGaussianPolicy
from rpgrad.policies.tabular import TabularPolicy
from rpgrad.spaces import Layout, Spaces


def make_sparse_mdp(successors, probabilities, rewards):
    state, action, _ = np.indices(successors.shape)
    columns = np.broadcast_arrays(state, action, successors, probabilities, rewards[..., None])
    return TabularMDP(Outcomes(*map(np.ravel, columns)))


def make_gridworld():
    """Return the MDP of Example 3.5 in Sutton and Barto."""
    successors, rewards = np.zeros((5, 5, 4, 1), int), np.zeros((5, 5, 4))
    for row, column in np.ndindex(5, 5):
        for action, (row_step, column_step) in enumerate([(1, 0), (-1, 0), (0, 1), (0, -1)]):
            is_in_bounds = 0 <= row + row_step < 5 and 0 <= column + column_step < 5
            successors[row, column, action] = 5 * row + column + is_in_bounds * (5 * row_step + column_step)
            rewards[row, column, action] = is_in_bounds - 1
    successors[0, 1], rewards[0, 1], successors[0, 3], rewards[0, 3] = 21, 10, 13, 5
    return make_sparse_mdp(successors.reshape(25, 4, 1), 1.0, rewards.reshape(25, 4))


def test_forest_values_match_published_values():
    wait_transitions, cut_transitions = [[0.1, 0.9, 0], [0.1, 0, 0.9], [0.1, 0, 0.9]], [[1, 0, 0]] * 3
    solution = solve(TabularMDP(np.stack([wait_transitions, cut_transitions], axis=1), [[0, 0], [0, 1], [4, 2]]), 0.9)
    assert solution.values == pytest.approx([26.244, 29.484, 33.484], abs=1e-9)
    assert solution.policy.tolist() == [0, 0, 0]


def test_gridworld_values_match_published_values():
    assert solve(make_gridworld(), 0.9).values[:5].round(1).tolist() == [22.0, 24.4, 22.0, 19.4, 17.5]
    uniform_policy_values = tabular.compute_state_values(make_gridworld(), np.full((25, 4), 0.25), 0.9)
    assert uniform_policy_values[:5].round(1).tolist() == [3.3, 8.8, 4.4, 5.3, 1.5]


def test_riverswim_values_match_reference_values():
    transitions, rewards = np.zeros((6, 2, 6)), np.zeros((6, 2, 6))
    transitions[:, 0] = np.eye(6, k=-1)
    transitions[:, 1] = 0.1 * np.eye(6, k=-1) + 0.6 * np.eye(6) + 0.3 * np.eye(6, k=1)
    transitions[0, :, 0], transitions[5, 1, 4:] = (1, 0.7), (0.7, 0.3)
    rewards[0, 0, 0], rewards[5, 1, 5] = 5, 10_000
    expected = [1530.964, 2097.988, 3064.028, 4520.867, 6680.875, 9875.276]
    assert solve(TabularMDP(transitions, rewards), 0.9).values == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize(
    ("env", "arguments", "expected", "state_count"),
    [
        ("FrozenLake-v1", {}, 0.542026, 16),
        ("CliffWalking-v1", {}, -12.247898, 48),
        ("Taxi-v4", {}, 6.327464, 500),
        ("rpgrad/PerishableInventory", {"issuing": "lifo"}, -1603.597, 121),
        ("rpgrad/PerishableInventory", {"issuing": "fifo"}, -1510.469, 121),
    ],
)
def test_optimum_matches_reference_value(env, arguments, expected, state_count):
    solution = solve(env, 0.99, arguments)
    assert solution.value == pytest.approx(expected, rel=1e-6)
    assert len(solution.values) == len(solution.policy) == len(solution.ids.states) == state_count


@settings(derandomize=True, max_examples=20, deadline=None)
@given(st.integers(0, 1000), st.sampled_from([0.1, 0.9, 0.9999]))
def test_optimum_matches_exhaustive_policy_search(seed, gamma):
    rng = np.random.default_rng(seed)
    transitions, rewards = rng.dirichlet(np.full(4, 0.1), (4, 2)), rng.integers(-1, 2, (4, 2))
    policy_values = [
        np.linalg.solve(np.eye(4) - gamma * transitions[range(4), policy], rewards[range(4), policy])
        for policy in itertools.product(range(2), repeat=4)
    ]
    solution = solve(TabularMDP(transitions, rewards), gamma)
    assert solution.values == pytest.approx(np.max(policy_values, axis=0), rel=1e-7, abs=1e-7)


def sample_successors(structure, state_count, rng):
    state_indices = np.arange(state_count)[:, None, None]
    if structure == "graph":
        return rng.integers(state_count, size=(state_count, 2, 3))
    if structure == "ring":  # in shuffled order, so neither banded nor rapidly mixing
        order = rng.permutation(state_count)
        return order[(order.argsort()[:, None, None] + np.array([[1, 1, 1], [1, 1, 2]])) % state_count]
    max_offset = {"path": 1, "band": 10, "wide": 60}[structure]
    return np.clip(state_indices + rng.integers(-max_offset, max_offset + 1, (state_count, 2, 3)), 0, state_count - 1)


@pytest.mark.parametrize("gamma", [0.99, 0.99999])
@pytest.mark.parametrize("state_count", [400, 4000])
@pytest.mark.parametrize("structure", ["graph", "ring", "path", "band", "wide"])
def test_sparse_optima_satisfy_bellmans_equation(structure, state_count, gamma):
    rng = np.random.default_rng(0)
    successors, rewards = sample_successors(structure, state_count, rng), rng.normal(size=(state_count, 2))
    solution = solve(make_sparse_mdp(successors, 1 / 3, rewards), gamma)
    action_values = rewards + gamma * solution.values[successors].mean(axis=2)
    assert solution.values == pytest.approx(action_values.max(axis=1), rel=1e-10, abs=1e-10)
    assert solution.values == pytest.approx(action_values[range(state_count), solution.policy], rel=1e-10, abs=1e-10)


@pytest.mark.parametrize("is_shuffled", [False, True])
@pytest.mark.parametrize("advance_cost", [0, 1e-4])
@pytest.mark.parametrize("advance_offsets", [(1, 1, 1), (1, 0, -1)])
def test_iteration_count_does_not_grow_with_the_length_of_a_chain(
    monkeypatch, advance_offsets, advance_cost, is_shuffled
):
    state_count, gamma, probabilities = 2_000, 0.9999, np.array([0.5, 0.4, 0.1])
    order = np.random.default_rng(0).permutation(state_count) if is_shuffled else np.arange(state_count)
    positions = order.argsort()[:, None]
    successors = order[(positions[..., None] + np.array([(0, 0, 0), advance_offsets])).clip(0, state_count - 1)]
    rewards = np.where(positions == state_count - 1, [1, 0], [0, -advance_cost])
    compute_action_values = Mock(wraps=tabular._compute_action_values)
    monkeypatch.setattr(tabular, "_compute_action_values", compute_action_values)
    solution = solve(make_sparse_mdp(successors, probabilities, rewards), gamma)
    assert compute_action_values.call_count < 150
    assert solution.policy[order].tolist() == [1] * (state_count - 1) + [0]
    expected_values = (rewards + gamma * solution.values[successors] @ probabilities).max(axis=1)
    assert solution.values == pytest.approx(expected_values, rel=1e-10)


@pytest.mark.parametrize("penalty", [1e9, 1e30])
@pytest.mark.parametrize("state_count", [20, 400])
def test_large_penalty_does_not_reduce_precision_in_other_states(state_count, penalty):
    rng = np.random.default_rng(0)
    successors, rewards = sample_successors("graph", state_count, rng), rng.normal(size=(state_count, 2))
    baseline = solve(make_sparse_mdp(successors, 1 / 3, rewards), 0.99)
    padding = ((0, 1), (0, 1), (0, 0))
    successors = np.pad(successors, padding, constant_values=state_count)
    rewards = np.pad(rewards, padding[:2], constant_values=10)
    rewards[-1] = -penalty
    values = solve(make_sparse_mdp(successors, 1 / 3, rewards), 0.99).values
    assert values == pytest.approx([*baseline.values, -100 * penalty], rel=1e-8)


def test_optimum_respects_forbidden_actions_and_terminal_states():
    transitions = [[[1, 0], [0, 1]], [[0, 1], [0, 1]]]
    solution = solve(TabularMDP(transitions, [[-np.inf, -3], [7, 7]], terminal=[1]), 0.9)
    assert (solution.values.tolist(), solution.policy[0]) == ([-3, 0], 1)
    assert solve(TabularMDP(transitions, [[1, 1], [7, 7]], start=1, terminal=[1]), 0.9).value == 0


def test_zero_rewards_give_zero_value():
    result = gap(make_sparse_mdp(np.zeros((200, 2, 1), int), 1.0, np.zeros((200, 2))), lambda state: 0, 0.9)
    assert (result.value, result.optimum, result.percent) == (0, 0, None)


def test_gap_of_a_rule_matches_expected_value():
    solution = solve("Taxi-v4", 0.99)
    assert gap("Taxi-v4", lambda state: solution.policy[state], 0.99).gap < 1e-9
    zero_order_gap = gap(PerishableInventory(), lambda observation: 0, 0.99)
    assert zero_order_gap.value == pytest.approx(-5 * 4 / 0.01, rel=1e-3)
    assert zero_order_gap.percent == pytest.approx(100 * (2000 / 1603.597 - 1), rel=1e-2)


def test_gap_of_a_policy_module_uses_its_exact_value():
    mdp, logits = make_random_mdp(0), np.random.default_rng(0).normal(size=(7, 3))
    sampled, greedy = (
        gap(mdp, TabularPolicy(logits), 0.9, deterministic=deterministic) for deterministic in (False, True)
    )
    assert sampled.value == pytest.approx(
        tabular.compute_value(mdp, tabular.compute_softmax(mdp, logits), 0.9), rel=1e-6
    )
    assert greedy.value == pytest.approx(tabular.compute_value(mdp, np.eye(3)[logits.argmax(axis=1)], 0.9))


@pytest.mark.parametrize("deterministic", [False, True])
def test_gap_defaults_to_the_discount_and_action_mode_of_the_policy(deterministic):
    mdp, module = make_random_mdp(0), TabularPolicy(np.random.default_rng(0).normal(size=(7, 3)))
    spaces = Spaces(Layout.from_space(mdp.observation_space), Layout.from_space(mdp.action_space), False)
    agent = replace(Agent.from_module(module, spaces), objective=Discounted(0.8), deterministic=deterministic)
    expected, other_mode = (gap(mdp, module, 0.8, deterministic=mode) for mode in (deterministic, not deterministic))
    assert gap(mdp, agent) == gap(mdp, agent.act) == expected != other_mode
    assert gap(mdp, agent, deterministic=not deterministic) == other_mode
    assert gap(mdp, agent, 0.5) == gap(mdp, module, 0.5, deterministic=deterministic)


def test_lqg_gap_of_optimal_gain_is_due_to_action_noise():
    policy = LinearGaussianPolicy(solve("rpgrad/LQG", 0.9).gain)
    assert gap(LQG(), policy, 0.9, deterministic=True).gap < 1e-9
    assert gap(LQG(), policy, 0.9).gap > 0.5 / (1 - 0.9)


@pytest.mark.parametrize(
    ("invalid_call", "message"),
    [
        (lambda: solve("CartPole-v1", 0.9), "no table"),
        (lambda: solve("rpgrad/Pendulum", 0.9), "no table"),
        (lambda: solve(make_queue_mdp(), 1), "gamma"),
        (lambda: solve("rpgrad/PerishableInventory", 0.9, {"shelf_life": 7}), "too large"),
        (lambda: solve("Taxi-v4", 0.9, {"fickle_passenger": True}), "fickle_passenger"),
        (lambda: solve(gym.wrappers.ClipReward(gym.make("Taxi-v4"), 0, 1), 0.9), "ClipReward"),
        (lambda: gap(make_queue_mdp(), lambda state: -1, 0.9), "not an action"),
        (lambda: gap("Taxi-v4", lambda state: 5, 0.9), "forbidden"),
        (lambda: gap(LQG(), lambda state: 0, 0.9), "LinearGaussianPolicy"),
    ],
)
def test_input_without_exact_solution_is_rejected(invalid_call, message):
    with pytest.raises(InputError, match=message):
        invalid_call()
