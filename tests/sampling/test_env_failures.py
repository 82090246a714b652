"""Simulators that raise, exit or have few licence seats, and the isolation of the caller's process from an env."""

import os
import random
import sys
import threading
import time
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from checks import is_within_tolerance
from hypothesis import given
from hypothesis import strategies as st
from toy_envs import REAL_LINE, UNIFORM_POLICY, ToyEnv, make_requests, make_toy_env, sample_batch

import rpgrad
from rpgrad.sampling.simulator import open_simulator
from rpgrad.simulators.arguments import call_builder


class LicensedEnv(gym.Env):
    """Pays 1 a step. A step fails with `failure_probability`, and leaves the instance unusable.

    Each instance holds one of `seat_count` files in `seat_directory`.
    """

    observation_space, action_space = gym.spaces.Discrete(1), gym.spaces.Discrete(2)

    def __init__(self, seat_directory, seat_count, failure_probability):
        self.failure_probability, self.is_broken = failure_probability, False
        for index in range(seat_count):
            try:
                self.seat = Path(seat_directory, str(index))
                self.seat.touch(exist_ok=False)
            except FileExistsError:
                continue
            return
        raise PermissionError("no licence seat is free")

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return 0, {}

    def step(self, action):
        self.is_broken = self.is_broken or self.np_random.random() < self.failure_probability
        if self.is_broken:
            raise ArithmeticError("the solver diverged")
        return 0, 1.0, False, False, {}

    def close(self):
        self.seat.unlink()


def compute_exact_value(gamma, probability, failure_reward):
    return (1 - probability + probability * failure_reward) / (1 - gamma * (1 - probability))


def test_failing_licensed_simulator_trains_with_workers(tmp_path):
    env = partial(LicensedEnv, tmp_path, 4, 1 / 500)
    run = rpgrad.train(env, gamma=0.9, steps=30_000, workers=2, max_envs=4, failure_reward=-50)
    assert is_within_tolerance(run.value, compute_exact_value(0.9, 1 / 500, -50))
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("seat_count", [1, 3])
def test_failures_terminate_with_failure_reward_and_are_counted(tmp_path, seat_count):
    env = partial(LicensedEnv, tmp_path, seat_count, 0.1)
    estimate = rpgrad.evaluate(env, UNIFORM_POLICY, 0.8, 300, max_envs=seat_count, failure_reward=-20)
    assert is_within_tolerance(estimate, compute_exact_value(0.8, 0.1, -20))
    assert not is_within_tolerance(estimate, compute_exact_value(0.8, 0.1, 0))
    assert is_within_tolerance(estimate.failure_rate, 0.1)
    assert not list(tmp_path.iterdir())


def test_max_envs_does_not_close_the_callers_instance(tmp_path):
    env = LicensedEnv(tmp_path, 1, 0)
    assert rpgrad.evaluate(lambda: env, UNIFORM_POLICY, 0.5, 10, max_envs=1).mean == pytest.approx(2, rel=0.01)
    assert env.seat.exists()


def test_error_gives_the_seed_and_actions_that_reproduce_it():
    def run_step(env, action):
        env.uniform_sample += abs(float(action[0]))
        if env.uniform_sample > 40:
            raise ArithmeticError(f"diverged at {env.uniform_sample!r}")
        return 0.0

    make_env = make_toy_env(run_step, lambda env: [0.0], REAL_LINE, REAL_LINE)
    with pytest.raises(rpgrad.RunError) as caught:
        sample_batch(make_env, rpgrad.LinearGaussianPolicy([[0.0]]), make_requests(np.arange(40) * 5))
    error, env = caught.value, make_env()
    assert f"step index {len(error.actions) - 1} after reset(seed={error.reset_seed})" in str(error)
    assert str([action.tolist() for action in error.actions]) in str(error)
    env.reset(seed=error.reset_seed)
    for action in error.actions[:-1]:
        env.step(action)
    with pytest.raises(ArithmeticError) as reproduced:
        env.step(error.actions[-1])
    assert str(reproduced.value) in str(error)


def test_failure_past_the_time_limit_names_truncation():
    env = make_toy_env(lambda env, action: [1.0, 1.0, 1.0][env.t - 1], limit=3)
    with pytest.raises(rpgrad.RunError, match=r'time limit of 3 steps.*truncation="end"'):
        rpgrad.evaluate(env, UNIFORM_POLICY, 0.5, 10)
    assert rpgrad.evaluate(env, UNIFORM_POLICY, 0.5, 10, truncation="end").mean == pytest.approx(1.75)


@pytest.mark.parametrize("method_name", ["__init__", "reset", "step"])
def test_sys_exit_is_a_run_error(method_name):
    env_class = type("ExitingEnv", (ToyEnv,), {method_name: lambda *arguments, **keywords: sys.exit(0)})
    spaces = LicensedEnv.observation_space, LicensedEnv.action_space
    with pytest.raises(rpgrad.RunError, match=r"sys\.exit\(0\)"):
        rpgrad.evaluate(
            lambda: env_class(None, lambda env: 0, *spaces, lambda env: {}), UNIFORM_POLICY, failure_reward=0
        )


def test_error_in_close_is_logged_and_other_instances_are_closed(tmp_path, caplog):
    class FailingCloseEnv(LicensedEnv):
        def close(self):
            super().close()
            raise ConnectionError("already closed")

    assert rpgrad.evaluate(partial(FailingCloseEnv, tmp_path, 16, 0), UNIFORM_POLICY, 0.5, 20).mean == pytest.approx(
        2, rel=0.01
    )
    assert "already closed" in caplog.text
    assert not list(tmp_path.iterdir())


def test_env_keeps_its_working_directory_and_so_does_the_caller(tmp_path, monkeypatch):
    (tmp_path / "model").mkdir()
    (tmp_path / "model" / "reward").write_text("3")
    monkeypatch.chdir(tmp_path)

    def make_env():
        os.chdir("model")
        return make_toy_env(lambda env, action: float(Path("reward").read_text()))()

    with open_simulator(make_env, rpgrad.Options()) as simulator:
        assert (
            simulator.sample(simulator.prepare_policy(UNIFORM_POLICY), make_requests([1, 0])).rewards.tolist()
            == [3] * 3
        )
        assert Path.cwd() == tmp_path
    assert Path.cwd() == tmp_path


@pytest.fixture
def concurrent_draws():
    """Yield the list of values that another thread draws from both global generators meanwhile."""
    draws, stop_event = [], threading.Event()

    def draw_until_stopped():
        while not stop_event.wait(0.0005):
            draws.append((random.random(), np.random.random()))

    random.seed(5)
    np.random.seed(5)
    thread = threading.Thread(target=draw_until_stopped)
    thread.start()
    yield draws
    stop_event.set()
    thread.join()


@pytest.mark.parametrize("policy", [UNIFORM_POLICY, lambda _: 1], ids=["module", "callable"])
def test_global_generators_of_another_thread_are_left_alone(concurrent_draws, policy):
    rpgrad.evaluate(make_toy_env(lambda env, action: time.sleep(1e-5) or 1.0), policy, 0.8, 30)
    draws, python_rng, numpy_rng = list(concurrent_draws), random.Random(5), np.random.RandomState(5)
    assert len(draws) > 20
    assert draws == [(python_rng.random(), numpy_rng.random()) for _ in draws]


@pytest.mark.parametrize("draw", [random.random, np.random.random, partial(random.gauss, 0, 1)])
def test_global_draws_are_seeded_alike_with_and_without_other_threads(draw):
    env, requests, stop_event = (
        make_toy_env(lambda env, action: draw()),
        make_requests(np.arange(20)),
        threading.Event(),
    )
    expected = sample_batch(env, UNIFORM_POLICY, requests).rewards
    thread = threading.Thread(target=stop_event.wait)
    thread.start()
    try:
        assert sample_batch(env, UNIFORM_POLICY, requests).rewards.tolist() == expected.tolist()
    finally:
        stop_event.set()
        thread.join()


def test_another_numpy_bit_generator_changes_no_result_and_is_restored():
    env, requests = make_toy_env(lambda env, action: np.random.random()), make_requests(np.arange(5))
    expected, original = sample_batch(env, UNIFORM_POLICY, requests).rewards, np.random.get_bit_generator()
    np.random.set_bit_generator(np.random.PCG64(3))
    try:
        assert sample_batch(env, UNIFORM_POLICY, requests).rewards.tolist() == expected.tolist()
        assert np.random.random() == np.random.RandomState(np.random.PCG64(3)).random()
    finally:
        np.random.set_bit_generator(original)


def test_spec_keeps_its_time_limit():
    env = gym.make("CartPole-v1")
    rpgrad.evaluate(env, lambda _: int(env.spec.max_episode_steps > 0), 0.5, 2)
    assert env.spec.max_episode_steps == 500


def test_rule_may_read_the_state_of_the_env_instance():
    env = make_toy_env(lambda env, action: float(action))()
    assert sample_batch(env, lambda _: int(env.t < 2), make_requests([3] * 5)).rewards.tolist() == [1, 1, 0, 0] * 5


@given(st.recursive(st.integers(), lambda items: st.lists(items, min_size=1) | st.dictionaries(st.text(), items)))
def test_builder_cannot_modify_its_arguments(value):
    def clear_all(item):
        if isinstance(item, list | dict):
            for child in item.values() if isinstance(item, dict) else item:
                clear_all(child)
            item.clear()

    expected = repr(value)
    assert call_builder("env", lambda config: (repr(config), clear_all(config))[0], {"config": value}) == expected
    assert repr(value) == expected


@pytest.mark.parametrize(("rewards", "failure_reward"), [([1.0] * 3 + [np.nan] * 999, None), ([1.0] * 3, -100)])
def test_data_that_ends_at_the_time_limit_names_truncation(rewards, failure_reward):
    class SeriesEnv(gym.Env):
        observation_space, action_space = gym.spaces.Discrete(1), gym.spaces.Discrete(2)

        def reset(self, *, seed=None, options=None):
            self.rewards = iter(rewards)
            return 0, {}

        def step(self, action):
            return 0, next(self.rewards), False, False, {}

    def evaluate_series(**keywords):
        env = gym.wrappers.TimeLimit(SeriesEnv(), 3)
        return rpgrad.evaluate(env, lambda _: 0, gamma=0.9, rollouts=20, failure_reward=failure_reward, **keywords)

    with pytest.raises(rpgrad.RunError, match=r'time limit of 3 steps.*truncation="end"'):
        evaluate_series()
    assert evaluate_series(truncation="end").mean == pytest.approx(2.71)
