"""The default learner solves standard tasks, and each of its adaptive components responds to its statistics."""

from dataclasses import replace

import gymnasium as gym
import jax
import numpy as np
import pytest
from checks import is_within_tolerance
from hypothesis import given
from hypothesis import strategies as st
from problems import make_random_mdp
from toy_envs import REAL_LINE, TWO_OPTIONS, make_ending_step, make_requests, make_toy_env, sample_batch

import rpgrad
from rpgrad.compilation import programs
from rpgrad.critics.features import FeatureCritic
from rpgrad.estimators.all_steps import AllSteps
from rpgrad.estimators.base import predict_zero_values
from rpgrad.exact import tabular
from rpgrad.learners.batch_schedule import FLAT_DURATIONS, BatchScheduleState
from rpgrad.objectives.discounted import Discounted
from rpgrad.policies.normaliser import Normaliser
from rpgrad.rollouts.requests import make_rng
from rpgrad.spaces import Layout, Spaces
from rpgrad.updates.base import UpdateInputs
from rpgrad.updates.natural import NaturalStep

UNIFORM_AGENT = rpgrad.Agent.from_module(
    rpgrad.TabularPolicy([[0.0, 0.0]]),
    Spaces(Layout.from_space(gym.spaces.Discrete(1)), Layout.from_space(TWO_OPTIONS)),
)


@pytest.mark.parametrize(
    ("env", "gamma", "min_return"), [("Pendulum", 0.97, -250), ("CartPole", 0.99, 475), ("Acrobot", 0.99, -150)]
)
def test_the_classic_tasks_are_learnt(env, gamma, min_return):
    returns = [rpgrad.train(f"rpgrad/{env}", gamma, seed=seed).episode_return.mean for seed in range(2)]
    assert np.mean(returns) > min_return


def test_the_inventory_comes_within_a_percent_of_its_optimum():
    policy = rpgrad.train("rpgrad/PerishableInventory", 0.99, 1_000_000, score=False).policy
    assert rpgrad.gap("rpgrad/PerishableInventory", policy, 0.99, deterministic=True).percent < 1


def test_a_run_is_a_prefix_of_a_longer_one_and_compiles_nothing_new():
    short_run = rpgrad.train("rpgrad/Pendulum", 0.97, 10_000, score=False)
    program_count = programs.compilation_stats.program_count
    long_run = rpgrad.train("rpgrad/Pendulum", 0.97, 100_000, score=False)
    assert [metrics["value"] for metrics in long_run.history[: short_run.updates]] == [
        metrics["value"] for metrics in short_run.history
    ]
    assert programs.compilation_stats.program_count == program_count


@pytest.mark.parametrize(("shared_fraction", "group_size"), [(0.0, 1), (0.6, 4), (0.95, 8)])
@pytest.mark.parametrize("flat_index", range(len(FLAT_DURATIONS)))
def test_every_sampling_design_is_unbiased(shared_fraction, group_size, flat_index):
    mdp, policy = make_random_mdp(3), rpgrad.TabularPolicy(make_rng(0, "logits").normal(size=(7, 3)))
    flat_costs = np.arange(len(FLAT_DURATIONS)) != flat_index
    schedule = BatchScheduleState(shared_variance_fraction=shared_fraction, flat_costs=flat_costs)
    estimator = AllSteps().adapt(schedule.get_sampling_design(100, 0))
    assert (estimator.group_size, estimator.law.flat) == (group_size, FLAT_DURATIONS[flat_index])
    estimate = rpgrad.gradient(mdp, policy, 0.8, 8000, estimator=estimator)
    assert is_within_tolerance(estimate, tabular.compute_gradient(mdp, policy.logits, 0.8))
    assert not is_within_tolerance(estimate, tabular.compute_gradient(mdp, policy.logits, 0.7))


def fit_sampling_design(compute_reward):
    """Return the sampling design after 5 batches of an env with the reward `compute_reward(step, action, noise)`."""
    env = rpgrad.compiled_env(
        lambda key: 0,
        lambda step, action, key: (step + 1, compute_reward(step, action - 0.5, jax.random.normal(key))),
        gym.spaces.Discrete(1),
        TWO_OPTIONS,
        observe=lambda step: 0,
    )
    schedule, estimator = BatchScheduleState(), AllSteps(2, flat=1)
    for index in range(5):
        batch = sample_batch(env, UNIFORM_AGENT, estimator.plan(make_rng(index, "pace"), 100, 0.9))
        terms = estimator.terms(batch, 0.9, predict_zero_values)
        schedule = schedule.observe_td_errors(batch, terms, estimator.law, Discounted(0.9))
    return schedule.get_sampling_design(100, 0)


def test_env_noise_increases_the_group_size_and_late_rewards_lengthen_the_horizon():
    early_noise_design = fit_sampling_design(lambda step, action, noise: (step < 3) * noise)
    late_reward_design = fit_sampling_design(lambda step, action, noise: (step > 20) * action)
    assert (early_noise_design.group_size, early_noise_design.flat) == (8, FLAT_DURATIONS.min())
    assert (late_reward_design.group_size, late_reward_design.flat) == (1, FLAT_DURATIONS.max())


def test_batches_grow_with_the_steps_and_with_the_noise():
    high_signal, low_signal = (
        BatchScheduleState(100.0, gradient_cosine=1.0),
        BatchScheduleState(100.0, gradient_cosine=0.0),
    )
    assert (
        low_signal.get_rollout_count(0, False)
        < high_signal.get_rollout_count(500_000, False)
        < low_signal.get_rollout_count(500_000, False)
    )
    assert low_signal.get_rollout_count(0, False) < low_signal.get_rollout_count(0, False, action_size=6)


def apply_natural_steps(signs):
    update = NaturalStep(exploration=0)
    state = update.init_state(UNIFORM_AGENT)._replace(kl=0.01)
    for index, sign in enumerate(signs):
        gradient, observations = sign * np.array([-1.0, 1.0]), np.zeros((1, 1), "f")
        inputs = UpdateInputs(UNIFORM_AGENT, gradient, observations, np.ones(1), index, make_rng(0, "step"))
        parameters, next_state, _ = update.apply_gradient(state, inputs)
        probabilities = replace(UNIFORM_AGENT, parameters=parameters).probabilities([0])[0]
        assert np.mean(np.log(0.5 / probabilities)) == pytest.approx(state.kl, rel=0.1)
        assert sign * (probabilities[1] - 0.5) > 0
        state = next_state
    return state


def test_step_kl_matches_its_target_which_grows_on_alignment_and_shrinks_on_oscillation():
    assert apply_natural_steps([1] * 6).kl > 0.03
    assert apply_natural_steps([1, -1] * 3).kl < 0.003


def test_critic_fits_a_known_value_function_under_distribution_shift():
    critic = FeatureCritic.initialise(Layout.from_space(REAL_LINE), make_rng(0, "critic"))
    for centre in (0.0, 500.0):  # x′ − c = (x − c) / 2 and r = x − c, so V = (x − c) / (1 − γ / 2)
        env = rpgrad.compiled_env(
            lambda key, c=centre: c + jax.random.normal(key, (1,)),
            lambda x, action, key, c=centre: (c + (x - c) / 2, x[0] - c),
            REAL_LINE,
            TWO_OPTIONS,
        )
        for seed in range(2):
            batch = sample_batch(env, lambda _: 0, make_requests([9] * 400, seed))
            critic = critic.refit(batch, Discounted(0.9), memory=0.5)
        offsets = np.array([[-1.0], [0.0], [1.0]], "f")
        assert critic(centre + offsets) == pytest.approx(offsets[:, 0] / 0.55, abs=0.15)


def test_large_reward_offset_does_not_reduce_critic_accuracy():
    def compute_error_std(offset):
        env = make_toy_env(lambda env, action: offset + env.uniform_sample, lambda env: [env.uniform_sample], REAL_LINE)
        batch = sample_batch(env, lambda _: 0, make_requests([30] * 100))
        critic = FeatureCritic.initialise(Layout.from_space(REAL_LINE), make_rng(0, "critic"))
        critic = critic.refit(batch, Discounted(0.9), memory=1)
        return np.std(critic(batch.observations) - 10 * (offset + batch.observations[:, 0].astype(float)))

    assert compute_error_std(1e7) < 1.1 * compute_error_std(0) < 0.3


def test_constant_rewards_with_action_dependent_durations_give_a_gradient():
    def step(env, action):
        env.hours = 2.0 - action
        return 1.0

    env = make_toy_env(step, lambda env: [0.0], REAL_LINE, info=lambda env: {"hours": getattr(env, "hours", 1.0)})
    run = rpgrad.train(env, 0.8, 5000, duration="hours", score=False, learner="on-policy")
    assert run.policy.probabilities([[0.0]])[0, 1] > 0.9


def test_policy_stays_finite_as_its_variance_collapses():
    env = rpgrad.compiled_env(
        lambda key: np.zeros(1), lambda x, action, key: (x, -jax.numpy.abs(action[0])), REAL_LINE, REAL_LINE
    )
    run = rpgrad.train(env, 0.01, 100_000, rollouts=100, step_size=1, score=False)
    assert abs(run.policy.act([0.0])[0]) < 1e-3


def test_a_trained_policy_keeps_its_actions_when_passed_as_policy(trained_policy):
    observations = make_rng(0, "observations").uniform(-1, 1, (20, 3))
    run = rpgrad.train("rpgrad/Pendulum", 0.97, 1, policy=trained_policy, step_size=1e-9, score=False)
    assert run.policy.act_batch(observations) == pytest.approx(trained_policy.act_batch(observations), abs=1e-2)


def test_single_rollout_batches_report_no_standard_error():
    history = rpgrad.train(make_random_mdp(0), 0.9, 500, rollouts=1, score=False).history
    assert all(metrics["rollouts"] == 1 and "value_stderr" not in metrics for metrics in history)


def test_act_requires_a_mask_that_the_state_does_not_determine():
    env = make_toy_env(lambda env, action: 1.0, info=lambda env: {"action_mask": np.arange(2) == env.t % 2})
    with pytest.raises(rpgrad.InputError, match="pass mask="):
        rpgrad.train(env, 0.9, 500, score=False).policy.act(0)


def test_truncation_only_during_evaluation_still_gives_the_episode_return():
    run = rpgrad.train(make_toy_env(make_ending_step(9, "truncated")), 0.5, 1, rollouts=1, estimator_args={"flat": 0})
    assert run.lost_weight == 0 and run.value is None and run.episode_return.mean == 9


def test_run_error_holds_the_partial_run():
    with pytest.raises(rpgrad.RunError, match="reward is not finite") as error_info:
        rpgrad.train(
            make_toy_env(lambda env, action: np.nan if env.t > 8 else 1.0),
            0.5,
            1,
            rollouts=1,
            estimator_args={"flat": 0},
        )
    assert error_info.value.run.updates == 1


@given(shift=st.floats(-5, 5), scale=st.floats(0.1, 10))
def test_renormalisation_preserves_the_actions(trained_policy, shift, scale):
    observations = make_rng(0, "observations").uniform(-1, 1, (20, 3))
    renormalised = trained_policy.renormalised(Normaliser(np.full(3, shift, "f"), np.full(3, scale, "f")))
    assert renormalised.normaliser.scale[0] == np.float32(scale)
    assert renormalised.act_batch(observations) == pytest.approx(trained_policy.act_batch(observations), abs=1e-3)


@pytest.fixture(scope="module")
def trained_policy():
    return rpgrad.train("rpgrad/Pendulum", 0.97, 10_000, score=False).policy
