"""Random search runs only while the policy has learnt nothing that it would discard."""

import pytest
from toy_envs import UNIFORM_POLICY, make_ending_step, make_requests, make_toy_env, sample_batch

from rpgrad.learners.plateau import CONSTANT_BATCH_LIMIT, MAX_INFORMATIVE_BATCHES, PlateauState
from rpgrad.objectives.discounted import Discounted


def make_batch(reward, terminates=False):
    def step(env, action):
        make_ending_step(3 if terminates else 99)(env, action)
        return reward

    return sample_batch(make_toy_env(step), UNIFORM_POLICY, make_requests([5]))


def observe_batches(*batches):
    plateau = PlateauState()
    for batch in batches:
        plateau = plateau.observe_batch(batch, Discounted(0.9))
    return plateau


def test_random_search_runs_until_a_reward_or_discount_differs():
    assert observe_batches(make_batch(-1), make_batch(-1)).needs_random_search
    assert not observe_batches(make_batch(-1), make_batch(0)).needs_random_search
    assert not observe_batches(make_batch(-1), make_batch(-1, terminates=True)).needs_random_search


@pytest.mark.parametrize(("reward", "is_termination_better"), [(-1, True), (1, False)])
def test_random_search_resumes_only_after_losing_a_higher_value(reward, is_termination_better):
    constant_batch, terminating_batch = make_batch(reward), make_batch(reward, terminates=True)
    batches = [constant_batch, terminating_batch, *[constant_batch] * (CONSTANT_BATCH_LIMIT - 1)]
    assert not observe_batches(*batches).needs_random_search
    assert observe_batches(*batches, constant_batch).needs_random_search == is_termination_better


def test_random_search_does_not_resume_after_many_informative_batches():
    batches = [make_batch(0), make_batch(1)] * (MAX_INFORMATIVE_BATCHES + 1)
    assert not observe_batches(*batches, *[make_batch(0)] * 9).needs_random_search


def test_single_step_episodes_are_not_a_plateau():
    batch = sample_batch(make_toy_env(make_ending_step(1)), UNIFORM_POLICY, make_requests([5] * 4))
    assert not observe_batches(batch).needs_random_search


def test_a_learnt_constant_reward_is_not_a_plateau():
    assert not observe_batches(
        make_batch(-1, terminates=True), make_batch(5), *[make_batch(-1)] * 9
    ).needs_random_search
    assert not observe_batches(make_batch(0), make_batch(5), *[make_batch(1)] * 9).needs_random_search
