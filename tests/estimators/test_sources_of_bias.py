"""Each known source of bias fails the z-test that the unbiased estimator passes."""

from dataclasses import dataclass, field, replace
from functools import cache

import numpy as np
import pytest
from checks import is_within_tolerance
from toy_envs import REAL_LINE, TWO_OPTIONS, make_requests, make_toy_env, sample_batch

import rpgrad
from rpgrad.critics.base import create_critic
from rpgrad.estimators.all_steps import AllSteps
from rpgrad.estimators.base import predict_zero_values
from rpgrad.estimators.paper import RPG
from rpgrad.exact import tabular
from rpgrad.objectives.discounted import Discounted
from rpgrad.policies.normaliser import Normaliser
from rpgrad.rollouts.batch import Ending
from rpgrad.sampling.simulator import open_simulator
from rpgrad.spaces import Layout
from rpgrad.updates.base import Update

# Action 1 leads to the rewarding state, and action 0 to the initial or the terminal one.
# Rewards are thus delayed, and rollout lengths vary.
GAMMA, ROLLOUT_COUNT, SMALL_BATCH_SIZE = 0.8, 24_000, 2
MDP = rpgrad.TabularMDP(
    [[[0.5, 0, 0.5], [0, 1, 0]], [[0.5, 0, 0.5], [0, 1, 0]], [[0, 0, 1], [0, 0, 1]]],
    [[0, 0], [1, 3], [0, 0]],
    terminal=[2],
)
POLICY = rpgrad.TabularPolicy(np.zeros((3, 2)))
EXACT_GRADIENT = tabular.compute_gradient(MDP, POLICY.logits, GAMMA)
ALL_STEPS = AllSteps()


def plan_requests(estimator=ALL_STEPS):
    return estimator.plan(np.random.default_rng(0), ROLLOUT_COUNT, GAMMA)


@cache
def get_batch(estimator=ALL_STEPS):
    return sample_batch(MDP, POLICY, plan_requests(estimator))


def compute_rollout_gradients(batch, credit=None):
    """Return Σ credit · ψ for each rollout, shaped like the logits, using the closed form of the softmax's score ψ."""
    credit = ALL_STEPS.terms(batch, GAMMA, predict_zero_values).credit if credit is None else credit
    states, actions = batch.observations[:, 0].astype(int), batch.actions[:, 0].astype(int)
    return batch.totals(credit[:, None, None] * np.eye(3)[states][:, :, None] * (np.eye(2)[actions] - 0.5)[:, None])


def sum_small_batches(rollout_values):
    return rollout_values.reshape(-1, SMALL_BATCH_SIZE, *rollout_values.shape[1:]).sum(axis=1)


def compute_small_batch_means(batch, step_values):
    means = sum_small_batches(batch.totals(step_values)) / sum_small_batches(batch.lengths)
    return batch.spread(np.repeat(means, SMALL_BATCH_SIZE))


def estimate_with_horizons(transform_horizons):
    requests = plan_requests()
    requests = replace(requests, horizons=transform_horizons(requests.horizons))
    return compute_rollout_gradients(sample_batch(MDP, POLICY, requests))


def estimate_with_all_steps():
    return compute_rollout_gradients(get_batch())


def estimate_with_rpg():
    return compute_rollout_gradients(get_batch(RPG()), RPG().terms(get_batch(RPG()), GAMMA, predict_zero_values).credit)


def estimate_in_small_batches():
    return sum_small_batches(estimate_with_all_steps()) / SMALL_BATCH_SIZE


def estimate_with_previous_batch_baseline():
    return estimate_with_batch_mean_baseline(rollout_lag=SMALL_BATCH_SIZE)


def estimate_with_capped_horizon():
    return estimate_with_horizons(lambda horizons: np.minimum(horizons, 4))


def estimate_with_horizon_off_by_one():
    return estimate_with_horizons(lambda horizons: horizons + 1)


def estimate_with_time_limit():
    batch = get_batch()
    return compute_rollout_gradients(replace(batch, rewards=batch.rewards * (batch.step_numbers < 5)))


def estimate_without_long_rollouts():
    return estimate_with_all_steps()[get_batch().lengths <= 6]


def estimate_with_step_quota():
    gradients, means = estimate_with_all_steps(), []
    start_index = step_count = 0
    for end_index, length in enumerate(get_batch().lengths):
        step_count += length
        if step_count >= 6:
            means.append(gradients[start_index : end_index + 1].mean(axis=0))
            start_index, step_count = end_index + 1, 0
    return np.array(means)


def estimate_with_step_count_divisor():
    lengths = get_batch().lengths
    return sum_small_batches(estimate_with_all_steps()) * lengths.mean() / sum_small_batches(lengths)[:, None, None]


def estimate_with_episode_count_divisor():
    return estimate_with_all_steps() / np.mean(get_batch().endings == Ending.TERMINATED)


def estimate_without_early_terminations():
    batch = get_batch(RPG())
    return estimate_with_rpg()[batch.lengths > batch.requests.notes["T"]]


def estimate_with_batch_mean_baseline(rollout_lag=0):
    batch = get_batch()
    credit = ALL_STEPS.terms(batch, GAMMA, predict_zero_values).credit
    baselines = np.roll(compute_small_batch_means(batch, credit)[batch.starts], rollout_lag)
    return sum_small_batches(compute_rollout_gradients(batch, credit - batch.spread(baselines))) / SMALL_BATCH_SIZE


def estimate_with_lagged_critic(lag):
    """Return the gradient of each small batch, using a critic that was fitted on the batch `lag` positions earlier."""
    requests = plan_requests()
    initial_critic = create_critic(Layout.from_space(MDP.observation_space), np.random.default_rng(0))
    with open_simulator(MDP, rpgrad.Options()) as simulator:
        agent = simulator.prepare_policy(POLICY)
        batches = [
            simulator.sample(agent, requests[start_index : start_index + SMALL_BATCH_SIZE])
            for start_index in range(0, 2000, SMALL_BATCH_SIZE)
        ]
    critics = [initial_critic.refit(batch, Discounted(GAMMA), 1) for batch in batches]
    credits = (ALL_STEPS.terms(batch, GAMMA, critics[index - lag]).credit for index, batch in enumerate(batches))
    return np.array([compute_rollout_gradients(*pair).mean(axis=0) for pair in zip(batches, credits, strict=True)])


def estimate_with_previous_batch_critic():
    return estimate_with_lagged_critic(lag=1)


def estimate_with_same_batch_critic():
    return estimate_with_lagged_critic(lag=0)


def estimate_with_standardised_advantages():
    batch = get_batch()
    credit = ALL_STEPS.terms(batch, GAMMA, predict_zero_values).credit
    centred = credit - compute_small_batch_means(batch, credit)
    stds = np.sqrt(compute_small_batch_means(batch, centred**2)) + 1e-8
    return sum_small_batches(compute_rollout_gradients(batch, credit.std() * centred / stds)) / SMALL_BATCH_SIZE


def estimate_with_lambda_below_one():
    batch = get_batch()
    decay = 0.9**batch.step_numbers
    return compute_rollout_gradients(batch, batch.sums_to_go(decay * batch.rewards) / decay)


@pytest.mark.parametrize(
    "variant",
    [
        estimate_with_all_steps,
        estimate_with_rpg,
        estimate_in_small_batches,
        estimate_with_previous_batch_baseline,
        estimate_with_previous_batch_critic,
    ],
)
def test_unbiased_variants_pass(variant):
    assert is_within_tolerance(rpgrad.Estimate.of(variant()), EXACT_GRADIENT)


@pytest.mark.parametrize(
    "variant",
    [
        estimate_with_capped_horizon,
        estimate_with_time_limit,
        estimate_without_long_rollouts,
        estimate_with_step_quota,
        estimate_with_step_count_divisor,
        estimate_with_episode_count_divisor,
        estimate_without_early_terminations,
        estimate_with_batch_mean_baseline,
        estimate_with_same_batch_critic,
        estimate_with_standardised_advantages,
        estimate_with_lambda_below_one,
        estimate_with_horizon_off_by_one,
    ],
)
def test_biased_variants_fail(variant):
    assert not is_within_tolerance(rpgrad.Estimate.of(variant()), EXACT_GRADIENT)


@pytest.mark.parametrize("lag", [0, 1], ids=["same batch fails", "earlier batch passes"])
def test_normaliser_fitted_on_the_same_batch_adds_bias(lag):
    """With a ~ N(−gain · s, 1), s ~ U(−1, 1) and one reward s · a, dJ/dgain is −1/3."""

    def step(env, action):
        env.terminated = True
        return (2 * env.uniform_sample - 1) * action[0]

    env = make_toy_env(step, lambda env: np.array([2 * env.uniform_sample - 1]), REAL_LINE, REAL_LINE)
    batch = sample_batch(env, rpgrad.LinearGaussianPolicy([[0.0]]), make_requests(np.zeros(4_000)))
    observations = batch.observations.reshape(-1, SMALL_BATCH_SIZE, 1)
    shifts = np.roll([Normaliser.identity(1).refit(small_batch).shift for small_batch in observations], lag, axis=0)
    gradients = -(observations[..., 0] - shifts) * (batch.actions[:, 0] * batch.rewards).reshape(-1, SMALL_BATCH_SIZE)
    assert is_within_tolerance(rpgrad.Estimate.of(gradients.mean(axis=1)), -1 / 3) == bool(lag)


@dataclass(frozen=True)
class RecordingUpdate(Update):
    """An update that records its inputs and leaves the parameters unchanged."""

    recorded_inputs: list = field(default_factory=list)

    def apply_gradient(self, state, inputs):
        self.recorded_inputs.append(inputs)
        return inputs.agent.parameters, state, {}


def record_update_inputs(env, update_count, **settings):
    recorder = RecordingUpdate()
    should_stop = lambda run: len(recorder.recorded_inputs) >= update_count
    rpgrad.train(
        env, GAMMA, 10**9, callback=should_stop, update=recorder, rollouts=SMALL_BATCH_SIZE, score=False, **settings
    )
    return recorder.recorded_inputs


def test_training_passes_an_unbiased_gradient_to_the_update():
    """States rarely recur, so a critic fitted on the current batch would be detected even with a slow decay."""
    rng = np.random.default_rng(0)
    mdp = rpgrad.TabularMDP(rng.dirichlet(np.ones(200), (200, 2)), np.tile([0.0, 1.0], (200, 1)))
    recorded_inputs = record_update_inputs(mdp, 600, policy=rpgrad.TabularPolicy(np.zeros((200, 2))))
    gradient_sums = np.array([inputs.gradient.reshape(200, 2).sum(axis=0) for inputs in recorded_inputs])
    assert is_within_tolerance(rpgrad.Estimate.of(gradient_sums), np.array([-0.25, 0.25]) / (1 - GAMMA))


def test_training_computes_scores_with_the_normaliser_that_sampled_the_batch():
    """The reward is s · a, so the gradient of the weights on (s − shift) / scale is known for each update."""
    env = make_toy_env(
        lambda env, a: env.uniform_sample * a, lambda env: np.array([env.uniform_sample]), REAL_LINE, TWO_OPTIONS
    )
    errors = []
    for inputs in record_update_inputs(env, 600, policy="linear"):
        (shift,), (scale,) = inputs.agent.normaliser
        gradient = inputs.agent.spec.build_module(inputs.gradient)
        expected = np.array([(1 / 3 - shift / 2) / scale, 1 / 2]) / (4 * (1 - GAMMA))
        errors.append([gradient.weights[0][0, 1], gradient.biases[0][1]] - expected)
    assert is_within_tolerance(rpgrad.Estimate.of(np.array(errors)), np.zeros(2))
