"""An estimate of ‖∇J‖², which measures how close a policy is to a stationary point."""

import math
from dataclasses import replace
from typing import Unpack

import numpy as np
from jaxtyping import Float

from rpgrad.analysis.chunks import check_rollouts
from rpgrad.analysis.gradient import estimate_block_gradients
from rpgrad.analysis.limits import check_rollout_length, estimate_steps_per_time
from rpgrad.analysis.rare_actions import ImportanceWeightedEstimator, add_probability_floor
from rpgrad.analysis.reward_variation import VariationCounter
from rpgrad.errors import NoValue, check_count
from rpgrad.estimate import CONFIDENCE_LEVEL, RELATIVE_ROUNDING, Estimate, compute_student_quantile, estimate_proportion
from rpgrad.estimators.all_steps import AllSteps
from rpgrad.estimators.base import Estimator
from rpgrad.keywords import expand_keywords
from rpgrad.objectives.base import Objective
from rpgrad.policies.agent import Agent, PolicyLike, get_problem_defaults
from rpgrad.rollouts.requests import make_rng
from rpgrad.sampling.simulator import Simulator, open_simulator
from rpgrad.simulators.problem import ProblemKeywords, parse_problem
from rpgrad.simulators.resolve import EnvLike

type VectorSamples = Float[np.ndarray, "sample coordinate"]

BLOCK_COUNT = 40
ESTIMATOR = AllSteps(group_size=1, power=0.5, flat=0, stratified=False)  # longer rollouts give lighter tails
_PILOT_ROLLOUT_COUNT = 16
_MIN_VARYING_ROLLOUTS = 30  # with fewer, the blocks do not reveal the variance


@expand_keywords
def certify(
    env: EnvLike,
    policy: PolicyLike,
    gamma: float | None = None,
    rollouts: int = 4000,
    seed: int = 0,
    **keywords: Unpack[ProblemKeywords],
) -> Estimate:
    """Return an unbiased estimate of ‖∇J‖², with a 95% interval that is also valid at and near a stationary point.

    Because it is unbiased, the mean can be negative; the interval cannot. Stationary does not mean optimal:
    a saddle point is stationary, and so is a policy that has saturated on a suboptimal action.

    Args:
        env: any env that `train` accepts.
        policy: `run.policy` or a policy module. The gradient is with respect to its parameters, with sampled actions.
        gamma: the discount factor. By default, the one that the policy was trained with, or else 0.99.
        rollouts: the number of rollouts, rounded up to 40 equal blocks.
        seed: the random seed. The same seed gives the same result.
        keywords: `half_life` instead of `gamma`, and the fields of `Options`.

    Raises:
        NoValue: if every rollout had the same rewards, the value may be infinite, or the env truncates a rollout.
    """
    objective, options = parse_problem(gamma, keywords, get_problem_defaults(policy))
    rollouts = check_rollouts(rollouts)
    with open_simulator(env, options) as simulator:
        agent = simulator.prepare_agent(policy)
        check_rollout_length(simulator, agent, objective)
        return estimate_stationarity(simulator, agent, objective, rollouts, seed)


def estimate_stationarity(
    simulator: Simulator,
    agent: Agent,
    objective: Objective,
    rollout_count: int,
    seed: int,
    confidence_level: float = CONFIDENCE_LEVEL,
) -> Estimate:
    """Estimate ‖∇J‖² at `agent`, with importance sampling of rare discrete actions. Raise as `certify` does."""
    estimator: Estimator = ESTIMATOR
    initial_step_count = simulator.step_count
    if agent.spaces.action.option_counts:
        rng = make_rng(check_count("seed", seed, minimum=0), "step rate")
        pilot_requests = ESTIMATOR.plan_rollouts(rng, _PILOT_ROLLOUT_COUNT, objective)
        steps_per_time = max(estimate_steps_per_time(simulator, agent, pilot_requests), objective.decay_rate)
        agent = add_probability_floor(agent, objective, steps_per_time)
        estimator = ImportanceWeightedEstimator(agent, ESTIMATOR.law)
    counter = VariationCounter(estimator, agent)
    rollout_count = -(-rollout_count // BLOCK_COUNT) * BLOCK_COUNT
    block_gradients, _ = estimate_block_gradients(
        simulator, agent, counter, objective, rollout_count, seed, blocks=BLOCK_COUNT
    )
    if not (counter.varying_count or counter.is_saturated):
        raise NoValue(
            f"All {rollout_count:,} rollouts of {simulator.name} had the same rewards, so they cannot distinguish a "
            "stationary policy from one that rarely reaches a reward. Increase rollouts, or check that the reward "
            "depends on the actions."
        )
    estimate = estimate_squared_norm(block_gradients, simulator.step_count - initial_step_count, confidence_level)
    if 0 < counter.varying_count < _MIN_VARYING_ROLLOUTS:
        # The gradient is proportional to the probability of these rollouts, so scale it by that one's upper bound.
        probability = estimate_proportion(counter.varying_count, rollout_count, confidence_level)
        scaled_gradient = block_gradients.mean(axis=0) * probability.high / probability.mean
        return replace(estimate, high=max(estimate.high, float(scaled_gradient @ scaled_gradient)))
    return estimate


def compute_mean_cross_product(first: VectorSamples, second: VectorSamples) -> float:
    """Return the mean of first[i] · second[j] over i ≠ j: unbiased for E first · E second if rows are independent."""
    count = len(first)
    return float(first.sum(axis=0) @ second.sum(axis=0) - np.vdot(first, second)) / (count * (count - 1))


def estimate_squared_norm(
    samples: VectorSamples, step_count: int = 0, confidence_level: float = CONFIDENCE_LEVEL
) -> Estimate:
    """Estimate θ = ‖μ‖² from K ≥ 4 independent `samples` with mean μ and covariance Σ.

    The U-statistic U = `compute_mean_cross_product` has the variance 4 μᵀΣμ / K + 2 F² / (K (K − 1)), with
    F² = tr Σ². Estimates of μᵀΣμ are unreliable for small μ, so it is bounded by θ F, and the interval contains each
    θ within t standard deviations of U. At θ = 0, U can be as skewed as χ² with one degree of freedom, so the lower
    bound counts the second term twice.
    """
    count = len(samples)
    u_statistic = compute_mean_cross_product(samples, samples)
    frobenius_norm = _estimate_frobenius_norm(samples - samples.mean(axis=0))
    variance_slope = 4 * frobenius_norm / count
    null_variance = 2 * frobenius_norm**2 / (count * (count - 1))
    centre = max(u_statistic, 0.0)
    t_squared = compute_student_quantile(count - 1, confidence_level) ** 2
    variance = variance_slope * centre + null_variance
    shift = t_squared * variance_slope / 2
    lower_margin, upper_margin = (
        max(math.sqrt(t_squared * side_variance + shift**2), shift + RELATIVE_ROUNDING * centre)
        for side_variance in (variance + null_variance, variance)
    )
    low, high = max(centre + shift - lower_margin, 0.0), centre + shift + upper_margin
    return Estimate(u_statistic, math.sqrt(variance), low, high, step_count)


def _estimate_frobenius_norm(deviations: VectorSamples) -> float:
    """Return the square root of an estimate of tr Σ² that is unbiased for any distribution of the samples."""
    n, gram = len(deviations), deviations @ deviations.T
    squared_norms = np.diag(gram)
    total = (n - 2) / (n - 1) * np.vdot(gram, gram) + squared_norms.sum() ** 2 / (n - 1) ** 2
    total -= n / (n - 1) * squared_norms @ squared_norms
    return math.sqrt(max((n - 1) * total / (n * (n - 2) * (n - 3)), 0))
