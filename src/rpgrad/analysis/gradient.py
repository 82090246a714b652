"""The gradient of the value at a fixed policy."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any, Unpack

import numpy as np
from jaxtyping import Float

from rpgrad.analysis.chunks import check_rollouts, iter_batches
from rpgrad.analysis.divergence import DivergenceDetector
from rpgrad.analysis.limits import check_rollout_length
from rpgrad.critics.base import create_critic
from rpgrad.errors import InputError, check_count
from rpgrad.estimate import Estimate
from rpgrad.estimators.base import Estimator, ValueFunction, predict_zero_values
from rpgrad.estimators.registry import EstimatorLike, resolve_estimator
from rpgrad.estimators.scores import sum_weighted_scores_by_block
from rpgrad.keywords import expand_keywords
from rpgrad.objectives.base import Objective
from rpgrad.policies.agent import Agent, PolicyLike, get_problem_defaults
from rpgrad.rollouts.batch import Batch
from rpgrad.rollouts.requests import make_rng
from rpgrad.sampling.simulator import Simulator, open_simulator
from rpgrad.simulators.problem import ProblemKeywords, parse_problem
from rpgrad.simulators.resolve import EnvLike
from rpgrad.type_aliases import FlatObservations, StepArray

type BlockGradients = Float[np.ndarray, "block parameter"]

_DEFAULT_BLOCK_COUNT = 64  # the standard error is computed from the block means
_PILOT_FRACTION = 0.05
_MIN_PILOT_GROUPS = 4
_MAX_PILOT_GROUPS = 500
_MAX_CRITIC_FIT_STEPS = 1_000_000


@expand_keywords
def gradient(
    env: EnvLike,
    policy: PolicyLike,
    gamma: float | None = None,
    rollouts: int = 10_000,
    seed: int = 0,
    estimator: EstimatorLike = "all-steps",
    estimator_args: Mapping[str, Any] | None = None,
    critic: bool | ValueFunction = True,
    **keywords: Unpack[ProblemKeywords],
) -> Estimate:
    """Estimate ∇J. The result's `mean`, `stderr`, `low` and `high` each have the structure of the policy's module.

    Args:
        env: any env that `train` accepts.
        policy: `run.policy` or a policy module. Its actions are sampled, whatever its action mode.
        gamma: the discount factor. By default, the one that the policy was trained with, or else 0.99.
        rollouts: the number of rollouts, rounded up to equal blocks.
        seed: the random seed. The same seed gives the same result.
        estimator: a registered name, or a custom `Estimator`.
        estimator_args: keyword arguments for a named estimator.
        critic: True fits a critic on earlier rollouts, whose steps are included in `steps`. False uses V = 0.
            A function maps an array of flat observations to their V.
        keywords: `half_life` instead of `gamma`, and the fields of `Options`.
    """
    objective, options = parse_problem(gamma, keywords, get_problem_defaults(policy))
    estimator = resolve_estimator(estimator, estimator_args)
    rollouts = check_rollouts(rollouts)
    with open_simulator(env, options) as simulator:
        agent = simulator.prepare_agent(policy)
        check_rollout_length(simulator, agent, objective)
        block_gradients, step_count = estimate_block_gradients(
            simulator, agent, estimator, objective, rollouts, seed, critic
        )
    flat_estimate = Estimate.of(block_gradients, step_count)
    vectors = (flat_estimate.mean, flat_estimate.stderr, flat_estimate.low, flat_estimate.high)
    mean, stderr, low, high = map(agent.spec.build_module, vectors)
    return Estimate(mean, stderr, low, high, step_count)


def count_groups(estimator: Estimator, rollout_count: int) -> int:
    """Return the number of groups that contain `rollout_count` rollouts, rounded up and at least 2."""
    return max(2, -(-rollout_count // estimator.group_size))


def estimate_block_gradients(
    simulator: Simulator,
    agent: Agent,
    estimator: Estimator,
    objective: Objective,
    rollout_count: int,
    seed: int,
    critic: bool | ValueFunction = True,
    blocks: int = _DEFAULT_BLOCK_COUNT,
) -> tuple[BlockGradients, int]:
    """Return uncorrelated estimates of ∇J from at most `blocks` equal blocks of groups, and the step count."""
    group_count = count_groups(estimator, rollout_count)
    block_size = -(-group_count // blocks)
    block_count = -(-group_count // block_size)
    gradient_sums = np.zeros((block_count, agent.spec.parameter_count))
    completed_count = step_count = 0
    for batch, value_function, step_count in iter_batches_with_critic(  # noqa: B007
        simulator, agent, estimator, objective, block_count * block_size, seed, critic
    ):
        group_indices = completed_count + np.arange(batch.requests.groups)
        block_indices, block_starts = np.unique(group_indices // block_size, return_index=True)
        credit = estimator.compute_terms(batch, objective, value_function).credit
        gradient_sums[block_indices] += sum_weighted_scores_by_block(agent, batch, credit, block_starts)
        completed_count += batch.requests.groups
    return gradient_sums / block_size, step_count


def iter_batches_with_critic(
    simulator: Simulator,
    agent: Agent,
    estimator: Estimator,
    objective: Objective,
    group_count: int,
    seed: int,
    critic: bool | ValueFunction,
) -> Iterator[tuple[Batch, ValueFunction, int]]:
    """Yield each batch, a value function that depends only on earlier rollouts, and the cumulative step count."""
    if not (isinstance(critic, bool) or callable(critic)):
        raise InputError(f"critic must be True, False or a function of flat observations, not {critic!r}.")
    seed = check_count("seed", seed, minimum=0)
    fitted_critic, step_count = None, 0
    if critic is True and estimator.uses_critic:
        fitted_critic = create_critic(simulator.spaces.observation, make_rng(seed, "critic"))
        pilot_group_count = int(np.clip(_PILOT_FRACTION * group_count, _MIN_PILOT_GROUPS, _MAX_PILOT_GROUPS))
        pilot_requests = estimator.plan_rollouts(make_rng(seed, "pilot"), pilot_group_count, objective)
        for batch in iter_batches(simulator, agent, pilot_requests):
            fitted_critic = fitted_critic.refit(batch, objective, memory=1)
            step_count += batch.steps
    fixed_critic = partial(_predict_validated_values, critic) if callable(critic) else predict_zero_values
    requests = estimator.plan_rollouts(make_rng(seed, "gradient"), group_count, objective)
    detector = DivergenceDetector(simulator, agent, requests, objective)
    for batch in detector.monitor_batches(iter_batches(simulator, agent, requests)):
        if detector.completed_count == len(requests):
            detector.check_batches()
        step_count += batch.steps + detector.probe_step_count
        yield batch, fitted_critic or fixed_critic, step_count
        if fitted_critic is not None and step_count < _MAX_CRITIC_FIT_STEPS:
            fitted_critic = fitted_critic.refit(batch, objective, memory=1)


def _predict_validated_values(critic: ValueFunction, flat_observations: FlatObservations) -> StepArray:
    values = np.ravel(critic(flat_observations))
    if len(values) != len(flat_observations) or not np.isfinite(values).all():
        raise InputError(
            f"critic must return one finite number for each of {len(flat_observations)} observations, "
            f"but returned an array of size {len(values)} with {np.isfinite(values).sum()} finite."
        )
    return values
