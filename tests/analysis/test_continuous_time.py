"""With `duration`, the discount applies per unit of simulator time instead of per event."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from checks import is_within_tolerance
from operations import (
    QUEUE_CAPACITY,
    QUEUE_GAMMA,
    Admission,
    CompiledAdmission,
    admit,
    compute_admission_value,
    make_admission_flags,
)
from scipy.special import softmax

import rpgrad

LOGITS = np.column_stack([np.zeros(QUEUE_CAPACITY + 1), 2.0 - 0.3 * np.arange(QUEUE_CAPACITY + 1)])
THRESHOLD_RULE = partial(admit, limit=2)
KEYWORDS = {"gamma": QUEUE_GAMMA, "duration": "dt"}
parametrize_env = pytest.mark.parametrize("env", [CompiledAdmission(), Admission], ids=["compiled", "simpy"])


def compute_threshold_value(per_event=False):
    return compute_admission_value(make_admission_flags(2), per_event)


def compute_softmax_value(logits, per_event=False):
    return compute_admission_value(softmax(logits, axis=1)[:, 1], per_event)


def compute_finite_difference_gradient(per_event=False):
    perturbations = 1e-5 * np.eye(LOGITS.size).reshape(-1, *LOGITS.shape)
    differences = [
        compute_softmax_value(LOGITS + delta, per_event) - compute_softmax_value(LOGITS - delta, per_event)
        for delta in perturbations
    ]
    return np.array(differences) / 2e-5


@parametrize_env
def test_evaluate_discounts_in_continuous_time(env):
    value = rpgrad.evaluate(env, THRESHOLD_RULE, rollouts=200, **KEYWORDS)
    assert is_within_tolerance(value, compute_threshold_value())
    assert not is_within_tolerance(value, compute_threshold_value(per_event=True))
    per_event_value = rpgrad.evaluate(env, THRESHOLD_RULE, QUEUE_GAMMA, rollouts=200)
    assert not is_within_tolerance(per_event_value, compute_threshold_value())


@parametrize_env
def test_compare_discounts_in_continuous_time(env):
    difference = rpgrad.compare(env, rpgrad.TabularPolicy(LOGITS), THRESHOLD_RULE, rollouts=100, **KEYWORDS)
    assert is_within_tolerance(difference, compute_softmax_value(LOGITS) - compute_threshold_value())
    per_event_difference = compute_softmax_value(LOGITS, per_event=True) - compute_threshold_value(per_event=True)
    assert not is_within_tolerance(difference, per_event_difference)


@pytest.mark.parametrize(("env", "rollouts"), [(CompiledAdmission(), 20_000), (Admission, 2000)])
def test_gradient_discounts_in_continuous_time(env, rollouts):
    gradient = rpgrad.gradient(env, rpgrad.TabularPolicy(LOGITS), rollouts=rollouts, **KEYWORDS)
    visited_state_gradient = rpgrad.Estimate(gradient.mean.logits[:7], gradient.stderr.logits[:7], None, None)
    assert is_within_tolerance(visited_state_gradient, compute_finite_difference_gradient()[:14])
    assert not is_within_tolerance(visited_state_gradient, compute_finite_difference_gradient(per_event=True)[:14])


@parametrize_env
def test_train_finds_the_continuous_time_optimal_threshold(env):
    run = rpgrad.train(env, half_life=np.log(0.5) / np.log(QUEUE_GAMMA), duration="dt", steps=40_000)
    assert [run.policy.act(queue_length) for queue_length in range(3)] == [1, 1, 0]
    assert is_within_tolerance(run.value, compute_threshold_value())
    assert run.value.steps <= run.total_steps - run.steps < 0.25 * run.steps  # the budget of validation and evaluation


def test_the_discount_weight_is_one_half_after_a_half_life():
    assert rpgrad.half_life(30) ** 30 == pytest.approx(0.5)


@parametrize_env
def test_a_misspelt_duration_key_suggests_the_closest_match(env):
    with pytest.raises(rpgrad.InputError, match="Did you mean 'dt'"):
        rpgrad.evaluate(env, lambda queue_length: 0, duration="dtt")


def test_calls_default_to_the_duration_of_the_training_discount():
    spaces = gym.spaces.Discrete(1), gym.spaces.Discrete(2)
    env = rpgrad.compiled_env(lambda key: 0, lambda state, action, key: (state, 1.0, False, {"hours": 2.0}), *spaces)
    policy = rpgrad.train(env, gamma=0.9, duration="hours", steps=1000, score=False).policy
    assert rpgrad.evaluate(env, policy).mean == pytest.approx(1 / (1 - 0.9**2), rel=0.01)
    assert rpgrad.evaluate(env, policy, gamma=0.9).mean == pytest.approx(10)
    assert rpgrad.train(env, start_from=policy, steps=1000, score=False).policy.duration == "hours"
