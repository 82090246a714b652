"""The off-policy learner reaches known optima in every kind of space, and its metric `value` is unbiased."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from learning_problems import UNIT_BOX, CurrentLimit, Regulator
from problems import as_gymnasium, make_random_mdp
from toy_envs import make_ending_step, make_requests, make_toy_env, sample_batch

import rpgrad
from rpgrad.learners.off_policy import learner, neural_model, replay, table_model
from rpgrad.objectives.discounted import Discounted
from rpgrad.objectives.horizons import HorizonLaw
from rpgrad.spaces import Layout, Spaces

train_off_policy = partial(rpgrad.train, learner="off-policy", score=False)


def assert_regulates(policy):
    """The optimal action cancels 0.9 x, as far as its bounds allow."""
    actions = policy.act_batch(np.float32([[-0.8], [0.0], [0.8]]))[:, 0]
    np.testing.assert_allclose(actions, [1, 0, -1], atol=0.3)


@pytest.mark.parametrize(
    "keywords",
    [
        {},
        {"env_args": {"offset": 1000.0}},
        {"duration": "dt"},
        {"gamma": 0.999, "steps": 5000},
        {"normalise": False},
    ],
    ids=str,
)
def test_a_regulator_is_learnt_in_few_steps(keywords):
    assert_regulates(train_off_policy(Regulator, **{"gamma": 0.9, "steps": 3000} | keywords).policy)


def test_a_shortened_horizon_is_not_reported_as_the_value():
    history = train_off_policy(Regulator, 0.999, 4000).history
    assert all("short_horizon_value" in metrics and "value" not in metrics for metrics in history)


def test_a_nested_action_with_masks_reaches_the_best_allowed_action():
    def compute_reward(env, action):
        assert action["choices"][0] != 2
        return float(action["choices"].sum()) - 4 * float(action["level"][0] - 13) ** 2

    spaces = {"choices": gym.spaces.MultiDiscrete([3, 2]), "level": gym.spaces.Box(10, 14, (1,))}
    mask = np.array([1, 1, 0, 1, 1], np.int8)
    env = make_toy_env(compute_reward, actions=gym.spaces.Dict(spaces), info=lambda env: {"action_mask": mask})
    action = train_off_policy(env, 0.5, 4000).policy.act(0)
    assert action["choices"].tolist() == [1, 1]
    assert action["level"][0] == pytest.approx(13, abs=0.2)


def test_an_unbounded_action_leaves_its_initial_range():
    class DistantOptimum(Regulator):
        action_space = gym.spaces.Box(-np.inf, np.inf, (1,))

        def step(self, action):
            return np.float32([self.x]), -abs(float(action[0]) - 8), False, False, {}

    assert train_off_policy(DistantOptimum, 0.5, 6000).policy.act([0.0])[0] == pytest.approx(8, abs=0.5)


def test_the_default_learner_does_not_settle_for_terminating_at_once(monkeypatch):
    def get_median_value():
        policies = [rpgrad.train(CurrentLimit, steps=10_000, seed=seed, score=False).policy for seed in range(3)]
        return np.median([rpgrad.evaluate(CurrentLimit, policy, rollouts=8).mean for policy in policies])

    assert get_median_value() > -5
    monkeypatch.setattr(neural_model, "SMALL_PRESET", neural_model.Preset(time_constant_fraction=1e9))
    assert get_median_value() < -9


def test_a_given_policy_is_kept_while_the_critic_knows_nothing():
    start = train_off_policy(Regulator, 0.9, 3000).policy
    policies = []
    train_off_policy(Regulator, steps=3000, start_from=start, callback=lambda run: policies.append(run.policy))
    np.testing.assert_array_equal(policies[1].numbers, start.numbers)
    assert (policies[-1].parameters != start.parameters).any()
    assert_regulates(policies[-1])


@pytest.mark.parametrize("env", ["CliffWalking-v1", "FrozenLake-v1"])
def test_a_table_reaches_its_optimum(env):
    assert rpgrad.gap(env, train_off_policy(env, steps=25_000).policy, 0.99).percent < 2.5


@pytest.mark.parametrize("is_weighted", [True, False])
def test_the_value_of_a_batch_is_unbiased(monkeypatch, is_weighted):
    """The policy is frozen at uniform. Without the weights of the random horizon, the same test fails."""
    mdp = make_random_mdp(0)
    monkeypatch.setattr(table_model.TableModel, "get_exploring_policy", lambda self, state, level: self._agent)
    monkeypatch.setattr(learner, "MAX_BATCH_STEPS", 128)
    if not is_weighted:
        monkeypatch.setattr(learner, "_estimate_tail_value", lambda *arguments: 0.0)
        monkeypatch.setattr(HorizonLaw, "weights", lambda self, times, gamma: gamma**times)
    values = [metrics["value"] for metrics in train_off_policy(as_gymnasium(mdp), 0.8, 20_000).history]
    exact_value = rpgrad.gap(mdp, rpgrad.TabularPolicy(np.zeros((7, 3))), 0.8).value
    z_score = (np.mean(values) - exact_value) / (np.std(values) / len(values) ** 0.5)
    assert (abs(z_score) < 4) == is_weighted


def test_workers_and_a_compiled_env_train_as_one_process_does():
    serial, parallel = (train_off_policy(Regulator, 0.9, 1000, workers=count).policy for count in (1, 2))
    np.testing.assert_array_equal(serial.numbers, parallel.numbers)
    policy = train_off_policy("rpgrad/Pendulum", steps=8000).policy
    assert rpgrad.evaluate("rpgrad/Pendulum", policy).mean > -200


def test_a_custom_module_or_an_on_policy_setting_is_rejected():
    with pytest.raises(rpgrad.InputError, match="not LinearGaussianPolicy"):
        train_off_policy(Regulator, policy=rpgrad.LinearGaussianPolicy(np.zeros((1, 1))))
    with pytest.raises(rpgrad.InputError, match="step_size is a setting of the on-policy learner"):
        train_off_policy(Regulator, step_size=0.1)


def test_a_transition_sums_three_rewards_and_stops_at_the_end_of_its_rollout():
    env = make_toy_env(make_ending_step(4), lambda env: np.float32([env.t]), UNIT_BOX, UNIT_BOX)
    spaces = Spaces(Layout.from_space(UNIT_BOX), Layout.from_space(UNIT_BOX))
    batch = sample_batch(env, lambda observation: np.zeros(1), make_requests([9, 1]))
    transitions = replay.Transitions.split(replay.extract_transitions(batch, Discounted(0.5), spaces, 3), spaces)
    assert transitions.rewards.tolist() == [1.75, 1.75, 1.5, 1, 1.5, 1]
    assert transitions.discounts.tolist() == [0.125, 0, 0, 0, 0.25, 0.5]
    assert transitions.next_observations[[0, 4, 5], 0].tolist() == [3, 2, 2]


@given(st.lists(st.integers(0, 150), max_size=12))
def test_the_buffer_holds_the_latest_rows_within_its_capacity_and_never_changes_an_earlier_state(row_counts):
    capacity, buffers, row_count = 100, [], 0
    buffer = np.empty((0, 2), np.float32)
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(replay, "MAX_ROWS", capacity)
        for added_count in row_counts:
            rows = np.arange(row_count, row_count := row_count + added_count, dtype=np.float32)
            buffer = replay.append_rows(buffer, np.column_stack([rows, rows]))
            buffers.append((buffer, row_count))
    for buffer, row_count in buffers:
        assert min(row_count, 75) <= len(buffer) <= capacity
        assert buffer[:, 0].tolist() == list(range(row_count - len(buffer), row_count))
