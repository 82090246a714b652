"""The final evaluation covers rare costs, and runs keep to their budgets of steps and time."""

from functools import partial
from unittest import mock

import gymnasium as gym
import jax
import numpy as np
import pytest
from gymnasium.spaces import Discrete
from stored_runs import QUICK_SETTINGS, Drift, proportional_rule, read_run_snapshot

import rpgrad
from rpgrad.analysis.limits import exceeds_step_limit
from rpgrad.analysis.rare_events import RareEvents
from rpgrad.sampling.simulator import open_simulator
from rpgrad.simulators.options import Options

COST, COST_PROBABILITY = 500.0, 1 / 1000
EXPECTED_COST = 10 * COST * COST_PROBABILITY
SEED_COUNT = 16
BANDIT = rpgrad.TabularMDP(np.ones((1, 2, 1)), np.array([[0.0, 1.0]]))


class RareCost(gym.Env):
    observation_space, action_space = Discrete(1), Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return 0, {}

    def step(self, action):
        cost = COST * (self.np_random.random() < COST_PROBABILITY)
        return 0, 1 - cost, False, False, {"cost": cost}


class CountingDrift(Drift):
    total_step_count = 0

    def step(self, action):
        CountingDrift.total_step_count += 1
        return super().step(action)


def select_action(observation, level):
    return int(level > 0.5)


def covers_rare_cost(value):
    cost = value.measures["cost"].discounted
    return value.low <= 10 - EXPECTED_COST <= value.high and cost.low <= EXPECTED_COST <= cost.high


def spy_on_widening():
    return mock.patch.object(RareEvents, "widen_estimate", autospec=True, side_effect=RareEvents.widen_estimate)


@pytest.mark.parametrize(
    "call",
    [
        lambda seed: rpgrad.train(RareCost, 0.9, 6000, seed, measures="cost", critic=False),
        lambda seed: rpgrad.tune(RareCost, select_action, {"level": (0.5, 0, 1)}, 0.9, 6000, seed, measures="cost"),
    ],
    ids=["train", "tune"],
)
def test_interval_covers_a_cost_that_only_training_observed(call):
    with spy_on_widening() as spy:
        values = [call(seed).value for seed in range(SEED_COUNT)]
    raw_values = [spy_call.args[1] for spy_call in spy.call_args_list if spy_call.args[1].measures]
    assert sum(map(covers_rare_cost, values)) >= 13 > sum(map(covers_rare_cost, raw_values))


def test_sweep_covers_a_cost_that_only_training_observed(tmp_path):
    env = rpgrad.compiled_env(
        lambda key: 0,
        lambda state, action, key: (state, 1 - COST * jax.random.bernoulli(key, COST_PROBABILITY), False),
        Discrete(1),
        Discrete(2),
    )
    with spy_on_widening() as spy:
        result = rpgrad.sweep(env=env, gamma=0.9, steps=6000, critic=False, grid={"seed": range(4)}, out=tmp_path)
    ranking = result.rankings[0]
    for value in (ranking.standings[0].value, ranking.winner.value, ranking.winner.run_value):
        assert value.low <= 10 - EXPECTED_COST <= value.high
    winner_calls = spy.call_args_list[4:]
    assert any(call.args[1].low > 10 - EXPECTED_COST for call in winner_calls)
    assert all(RareEvents.widen_estimate(*call.args).low < 10 - EXPECTED_COST for call in winner_calls)


def test_margin_ignores_events_that_ceased_but_not_an_isolated_one():
    def compute_margins(downward_deviations):
        table = np.column_stack([np.full((40, 2), 25.0), downward_deviations, np.zeros(40)])
        return RareEvents(table, np.ones((1, 2)), np.array([10.0])).compute_margins(std=0.0, rollout_count=50)

    assert compute_margins(np.where(np.arange(40) < 10, 10.0 ** (12 - np.arange(40)), 1)) == [0, 0]
    # One event in 1,000 rollouts has the upper Poisson limit 5.57, and one in every block the rule of three.
    assert compute_margins(np.where(np.arange(40) == 2, 1001, 1)) == pytest.approx([5.57, 0], rel=0.1)
    assert compute_margins(np.full(40, 1001)) == pytest.approx([3 / 50 * 1000, 0])


def test_ordinary_run_is_counted_and_keeps_to_its_shares_of_the_steps(monkeypatch):
    monkeypatch.setattr(CountingDrift, "total_step_count", 0)
    with spy_on_widening() as spy:
        run = rpgrad.train(CountingDrift, steps=20_000, **QUICK_SETTINGS)
    assert run.steps < run.total_steps == CountingDrift.total_step_count <= 1.15 * run.steps + run.selection_steps
    assert run.selection_steps <= 0.1 * run.steps
    raw_value = spy.call_args.args[1]
    assert run.value.high - run.value.low < 1.5 * (raw_value.high - raw_value.low)


def test_short_run_with_imitation_and_measures_stays_near_its_budget():
    run = rpgrad.train(Drift, 0.97, 5000, hidden=(8,), start_from=proportional_rule, measures="error")
    assert run.gain
    assert run.total_steps - run.selection_steps < 2 * 5000
    assert run.selection_steps < 5000 / 4


def test_imitation_that_leaves_few_steps_is_reported(caplog):
    run = rpgrad.train(BANDIT, 0.9, 300, start_from=lambda _: 1, score=False)
    assert run.steps < 1000
    assert f"took {run.steps} of steps=300, which leaves 0" in caplog.text


class TimedEnv(RareCost):
    """The first step lasts `first_duration`, and each other one `duration`."""

    def __init__(self, duration, first_duration=None):
        self.duration, self.first_duration = duration, first_duration or duration

    def reset(self, *, seed=None, options=None):
        self.next_duration = self.first_duration
        return super().reset(seed=seed)

    def step(self, action):
        duration, self.next_duration = self.next_duration, self.duration
        return 0, 1.0, False, False, {"time": duration}


@pytest.mark.parametrize(
    ("durations", "expected"), [((1e-300,), True), ((0.09,), True), ((0.11,), False), ((1, 1e-9), False)]
)
def test_step_limit_accounts_for_durations_within_few_steps(durations, expected):
    with open_simulator(partial(TimedEnv, *durations), Options(duration="time")) as simulator:
        assert exceeds_step_limit(simulator, lambda _: 0, horizon=100, step_limit=1000) == expected
    assert simulator.step_count < (4000 if expected else 500)


def test_episode_count_grows_with_the_budget():
    env = rpgrad.compiled_env(
        lambda key: 0, lambda state, action, key: (state, jax.random.normal(key), True), Discrete(1), Discrete(2)
    )
    run = rpgrad.train(env, 0.5, 4000)
    estimate = run.episode_return
    assert estimate.steps == run.steps // 25
    assert abs(estimate.mean) < 4.5 * estimate.stderr < 0.5


def test_truncation_is_reported_before_the_first_callback(caplog):
    messages = []
    settings = {"env_args": {"truncation_step": 8}, "score": False, **QUICK_SETTINGS}
    rpgrad.train(Drift, steps=1000, callback=lambda run: messages.append(list(caplog.messages)), **settings)
    assert messages[0] == messages[-1]
    assert 'truncation="end"' in messages[0][0]


def test_max_seconds_stops_a_run_that_resumes_exactly(tmp_path):
    settings = {"steps": 1500, **QUICK_SETTINGS}
    run = rpgrad.train(Drift, out=tmp_path / "stopped", max_seconds=1e-6, **settings)
    assert (run.updates, run.value is None) == (1, False)
    while run.steps < 1500:
        run = rpgrad.resume(tmp_path / "stopped", env=Drift)
    rpgrad.train(Drift, out=tmp_path / "whole", **settings)
    assert read_run_snapshot(tmp_path / "stopped") == read_run_snapshot(tmp_path / "whole")
    tuned = rpgrad.tune(BANDIT, select_action, {"level": (0.5, 0, 1)}, 0.5, max_seconds=1e-6)
    assert (len(tuned.history), tuned.value is None) == (1, False)


def test_failure_rate_is_stored(tmp_path):
    run = rpgrad.train(Drift, steps=500, failure_reward=-1, out=tmp_path, **QUICK_SETTINGS)
    assert run.value.failure_rate.high > 0
    assert rpgrad.load(tmp_path).value == run.value


UNIFORM_POLICY = rpgrad.TabularPolicy(np.zeros((1, 2)))


@pytest.mark.parametrize(
    ("call", "pattern"),
    [
        (lambda: rpgrad.train(BANDIT, 0.9999, 1000), "steps=1,000 is too small for gamma 0.9999"),
        (lambda: rpgrad.train(BANDIT, 1 - 1e-6, 1000, start_from=lambda _: 1), "too small for gamma"),
        (lambda: rpgrad.tune(BANDIT, select_action, {"level": (0.5, 0, 1)}, 1 - 1e-6, 1000), "too small for gamma"),
        (lambda: rpgrad.evaluate(BANDIT, UNIFORM_POLICY, 1 - 1e-6), "smaller gamma"),
        (lambda: rpgrad.gradient(BANDIT, UNIFORM_POLICY, 1 - 1e-6), "smaller gamma"),
        (lambda: rpgrad.sample(BANDIT, UNIFORM_POLICY, 0.999, 100_000), "rollouts=100,000"),
        (lambda: rpgrad.train(BANDIT, 0.999, rollouts=100_000), "rollouts=100,000"),
        (lambda: rpgrad.train(BANDIT, rollouts=10**12), "rollouts must be at most"),
        (lambda: rpgrad.evaluate(RareCost, UNIFORM_POLICY, measures="cost", warm_up=10**12), "at most warm_up=300000"),
        (
            lambda: rpgrad.evaluate(
                partial(TimedEnv, 0.1), UNIFORM_POLICY, 0.5, duration="time", measures="time", warm_up=10**5
            ),
            r"at most warm_up=(29|30)\d\d\d\b",
        ),
        (lambda: rpgrad.train(Drift, hidden=(10**6,)), "hidden may have"),
        (lambda: rpgrad.train(Drift, hidden=(4096,) * 2), "hidden may have"),
        (lambda: rpgrad.train(Drift, hidden=(2,) * 1000), "hidden may have"),
    ],
)
def test_size_above_the_limit_is_rejected(call, pattern):
    with pytest.raises(rpgrad.InputError, match=pattern):
        call()


def test_gamma_near_1_works_if_the_env_terminates():
    env = rpgrad.compiled_env(
        lambda key: 0, lambda state, action, key: (state + 1, 1.0, state == 9), Discrete(10), Discrete(2)
    )
    run = rpgrad.train(env, 1 - 1e-6, 2000)
    for estimate in (run.value, rpgrad.evaluate(env, run.policy, rollouts=10)):
        assert estimate.mean == pytest.approx(10, rel=1e-3)
