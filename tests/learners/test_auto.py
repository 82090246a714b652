"""The default learner chooses by the env's noise, ends on the true gradient, and resumes exactly in either phase."""

import random
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from learning_problems import AlternatingStates, DelayedPenalty, Regulator
from stored_runs import read_run_snapshot

import rpgrad
from rpgrad.compilation import programs
from rpgrad.updates import natural


class GlobalNoise(Regulator):
    def step(self, action):
        self.x += random.gauss(0, 0.5)
        return super().step(action)


class PredrawnNoise(Regulator):
    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x, self.disturbances = 0.0, iter(self.np_random.normal(0, 0.5, 1000))
        return np.float32([0]), {}

    def step(self, action):
        self.x += next(self.disturbances)
        return super().step(action)


class UnboundedAction(Regulator):
    action_space = gym.spaces.Box(-np.inf, np.inf, (1,))


@pytest.mark.parametrize(
    ("env", "keywords", "expected_learner", "reason"),
    [
        (Regulator, {}, "off-policy", "no noise"),
        (partial(Regulator, noise=0.01), {}, "off-policy", "times as much"),
        (partial(Regulator, noise=0.5), {}, "on-policy", "times as much"),
        (GlobalNoise, {}, "on-policy", "times as much"),
        (PredrawnNoise, {}, "on-policy", "times as much"),
        (UnboundedAction, {}, "on-policy", "unbounded"),
        ("rpgrad/Pendulum", {}, "on-policy", "compiled"),
        ("FrozenLake-v1", {}, "off-policy", "table"),
        (Regulator, {"start_from": lambda observation: -observation}, "on-policy", "given policy"),
        (Regulator, {"estimator": "all-steps"}, "on-policy", "settings"),
        (Regulator, {"learner": "auto", "rollouts": 4}, "on-policy", "settings"),
        (Regulator, {"until_stationary": 1.0}, "on-policy", "settings"),
    ],
)
def test_the_run_says_which_learner_ran_and_why(env, keywords, expected_learner, reason):
    [phase] = rpgrad.train(env, 0.9, 10_000, score=False, callback=lambda run: True, **keywords).phases
    assert phase.learner == expected_learner
    assert reason in phase.reason


@pytest.mark.parametrize("is_box", [False, True])
@pytest.mark.parametrize("env_type", [DelayedPenalty, AlternatingStates])
def test_the_gradient_corrects_a_q_function_where_two_states_share_an_observation(env_type, is_box):
    def get_action(learner):
        run = rpgrad.train(
            partial(env_type, is_box),
            env_type.gamma,
            40_000 if learner == "auto" else 4000,
            learner=learner,
            score=False,
        )
        return run.policy.act(env_type(is_box).observations[0])

    assert get_action("auto") == env_type.best_action
    assert get_action("off-policy") != env_type.best_action


@pytest.mark.parametrize("has_barrier", [True, False])
def test_an_action_that_was_dropped_returns(monkeypatch, has_barrier):
    monkeypatch.setattr(natural, "MIN_PROBABILITY_RATIO", natural.MIN_PROBABILITY_RATIO if has_barrier else 1e-30)
    programs._compile_once.cache_clear()
    policy = rpgrad.TabularPolicy([[12.0, 0.0], [0.0, 0.0]])
    run = rpgrad.train(AlternatingStates, 0.5, 8000, policy=policy, score=False)
    programs._compile_once.cache_clear()
    assert (run.policy.act(0) == AlternatingStates.best_action) == has_barrier


@pytest.mark.parametrize("env", [Regulator, DelayedPenalty])
def test_a_run_resumes_to_the_same_bits_in_either_phase(tmp_path, env):
    unbroken = rpgrad.train(env, 0.8, 40_000, out=tmp_path / "unbroken")
    handover_step = unbroken.phases[1].first_step
    rpgrad.train(env, 0.8, handover_step // 2, out=tmp_path / "resumed")
    for steps in (handover_step, handover_step + 1000, 40_000):
        resumed = rpgrad.resume(tmp_path / "resumed", steps, env=env)
    assert read_run_snapshot(resumed.folder) == read_run_snapshot(unbroken.folder)
    assert f"on-policy from step {handover_step:,}, because" in rpgrad.report(resumed.folder, gif=False).read_text()


def test_until_stationary_ends_the_off_policy_phase_of_a_resumed_run(tmp_path):
    rpgrad.train(Regulator, 0.9, 500, out=tmp_path, score=False)
    run = rpgrad.resume(tmp_path, 1500, env=Regulator, until_stationary=1e-9)
    assert "until_stationary" in run.phases[1].reason


def test_constant_rewards_restart_the_run_with_random_search():
    class NoReward(Regulator):
        def step(self, action):
            return super().step(action)[0], 0.0, False, False, {}

    run = rpgrad.train(NoReward, 0.8, 3000, score=False)
    assert "no reward" in run.phases[1].reason
    assert "gradient_norm" not in run.history[-1]
