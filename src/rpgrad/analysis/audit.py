"""The bias and variance that common shortcuts (truncation, dropping γ^t, λ < 1) cause on a user's problem."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Unpack, override

import numpy as np

from rpgrad.analysis.audit_report import Audit, AuditRow
from rpgrad.analysis.certify import BLOCK_COUNT, estimate_squared_norm
from rpgrad.analysis.chunks import check_rollouts
from rpgrad.analysis.geometry import estimate_angle, estimate_relative_norm
from rpgrad.analysis.gradient import BlockGradients, iter_batches_with_critic
from rpgrad.analysis.limits import check_rollout_length
from rpgrad.analysis.totals import EVALUATION_LAW
from rpgrad.errors import InputError, check_count
from rpgrad.estimate import RELATIVE_ROUNDING, Estimate
from rpgrad.estimators.all_steps import AllSteps
from rpgrad.estimators.base import Estimator, Terms, ValueFunction
from rpgrad.estimators.references import GAE, Reinforce
from rpgrad.estimators.scores import sum_weighted_scores_by_block
from rpgrad.keywords import expand_keywords
from rpgrad.policies.agent import PolicyLike, get_problem_defaults
from rpgrad.rollouts.batch import Batch
from rpgrad.rollouts.requests import Requests
from rpgrad.rollouts.slicing import shorten_rollouts
from rpgrad.sampling.simulator import open_simulator
from rpgrad.simulators.problem import ProblemKeywords, parse_problem
from rpgrad.simulators.resolve import EnvLike
from rpgrad.type_aliases import StepArray

_REFERENCE_ESTIMATOR = AllSteps(group_size=1, power=EVALUATION_LAW.power, flat=EVALUATION_LAW.flat, stratified=False)


@expand_keywords
def audit(
    env: EnvLike,
    policy: PolicyLike,
    gamma: float | None = None,
    rollouts: int = 2000,
    seed: int = 0,
    horizons: Sequence[int] | None = None,
    lams: Sequence[float] = (0.95, 0.5),
    critic: bool | ValueFunction = True,
    **keywords: Unpack[ProblemKeywords],
) -> Audit:
    """Measure the bias and variance of each shortcut against an unbiased estimator, on the same rollouts.

    Args:
        env: any env that `train` accepts.
        policy: `run.policy` or a policy module. Its actions are sampled, whatever its action mode.
        gamma: the discount factor. By default, the one that the policy was trained with, or else 0.99.
        rollouts: the number of rollouts, rounded up to 40 equal blocks. Each takes about 5 / (1 − γ) steps.
        seed: the random seed. The same seed gives the same result.
        horizons: the truncation lengths in steps; by default 1/2, 1 and 2 times 1 / (1 − γ).
        lams: the values of λ to audit.
        critic: as in `gradient`. The bias of λ < 1, and the value bias of bootstrapping, come from its error.
        keywords: `half_life` instead of `gamma`, and the fields of `Options`.
    """
    objective, options = parse_problem(gamma, keywords, get_problem_defaults(policy))
    gamma = objective.gamma
    block_size = -(-check_rollouts(rollouts) // BLOCK_COUNT)
    shortcuts = _create_shortcut_estimators(gamma, horizons, lams)
    estimators = [_REFERENCE_ESTIMATOR, *shortcuts.values()]
    with open_simulator(env, options) as simulator:
        agent = simulator.prepare_agent(policy)
        check_rollout_length(simulator, agent, objective)
        accumulators = [_Accumulator(estimator, agent.spec.parameter_count) for estimator in estimators]
        completed_count = step_count = 0
        for batch, value_function, step_count in iter_batches_with_critic(  # noqa: B007
            simulator, agent, _MaxHorizonEstimator(estimators), objective, BLOCK_COUNT * block_size, seed, critic
        ):
            rollout_indices = completed_count + np.arange(len(batch.lengths))
            block_indices, block_starts = np.unique(rollout_indices // block_size, return_index=True)
            for index, accumulator in enumerate(accumulators):
                requests = replace(batch.requests, horizons=batch.requests.notes[str(index)])
                shortened_batch = shorten_rollouts(batch, requests)
                credit = accumulator.record_batch(shortened_batch, gamma, value_function)
                accumulator.gradient_sums[block_indices] += sum_weighted_scores_by_block(
                    agent, shortened_batch, credit, block_starts
                )
            completed_count += len(batch.lengths)
    reference, *shortcut_accumulators = accumulators
    rows = tuple(
        accumulator.create_audit_row(name, reference)
        for name, accumulator in zip(shortcuts, shortcut_accumulators, strict=True)
    )
    value = Estimate.of(np.array(reference.value_samples), step_count)
    squared_norm = estimate_squared_norm(reference.compute_block_gradients(), step_count)
    return Audit(simulator.name, gamma, value, squared_norm, rows)


def _create_shortcut_estimators(
    gamma: float, horizons: Sequence[int] | None, lams: Sequence[float]
) -> dict[str, Estimator]:
    """Return the estimators to audit, keyed by row label."""
    if horizons is None:
        horizons = [max(1, round(multiple / (1 - gamma))) for multiple in (0.5, 1, 2)]
    if not (isinstance(horizons, list | tuple) and horizons):
        raise InputError(f"horizons must be a non-empty list of step counts, not {horizons!r}.")
    if not isinstance(lams, list | tuple):
        raise InputError(f"lams must be a list of numbers, not {lams!r}.")
    horizons = sorted({check_count("Each entry of horizons", horizon) for horizon in horizons})
    undiscounted_horizon = math.ceil(3 / (1 - gamma))
    standard_gae = GAE(horizon=horizons[-1])
    lambda_estimators = [GAE(lam, discounted=True) for lam in lams]
    return {
        "none (all-steps)": GAE(1, discounted=True),
        **{f"cut at {horizon}": _ReinforceWithBaseline(horizon) for horizon in horizons},
        **{f"cut at {horizon}, bootstrapped": GAE(1, discounted=True, horizon=horizon) for horizon in horizons},
        f"no γ^t, over {undiscounted_horizon}": GAE(1, discounted=False, horizon=undiscounted_horizon),
        **{f"λ = {estimator.lam:g}": estimator for estimator in lambda_estimators},
        f"gae: cut at {standard_gae.horizon}, no γ^t, λ = {standard_gae.lam:g}": standard_gae,
    }


@dataclass(frozen=True)
class _ReinforceWithBaseline(Reinforce):
    """Treats truncation at H as termination. The critic is only a baseline, with the weight γ^t − γ^H."""

    @override
    def terms(self, batch: Batch, gamma: float, critic: ValueFunction) -> Terms:
        terms = super().terms(batch, gamma, critic)
        remaining_weights = gamma**batch.times - gamma ** self.get_horizon(gamma)
        return terms._replace(credit=terms.credit - remaining_weights * critic(batch.observations))


class _MaxHorizonEstimator(Estimator):
    """Plans the maximum horizon over `estimators`, and stores the horizons of estimator i in `notes[str(i)]`."""

    uses_critic = True

    def __init__(self, estimators: Sequence[Estimator]) -> None:
        self.estimators = estimators

    @override
    def plan(self, rng: np.random.Generator, groups: int, gamma: float) -> Requests:
        seed = rng.integers(2**63)  # shared, so that the estimators' horizons are correlated
        horizons = [
            estimator.plan(np.random.default_rng(seed), groups, gamma).horizons for estimator in self.estimators
        ]
        notes = {str(index): estimator_horizons for index, estimator_horizons in enumerate(horizons)}
        return replace(Requests.of(rng, np.max(horizons, axis=0)), notes=notes)

    @override
    def terms(self, batch: Batch, gamma: float, critic: ValueFunction) -> Terms:
        return self.estimators[0].terms(batch, gamma, critic)


class _Accumulator:
    """One estimator's gradient sums, value samples and step counts over all batches."""

    def __init__(self, estimator: Estimator, parameter_count: int) -> None:
        self.estimator = estimator
        self.gradient_sums: BlockGradients = np.zeros((BLOCK_COUNT, parameter_count))
        self.value_samples: list[float] = []
        self.step_count = 0
        self.discount_sum = 0.0

    def record_batch(self, batch: Batch, gamma: float, critic: ValueFunction) -> StepArray:
        """Record the value samples and step counts of `batch`, and return its credit."""
        credit, values, *_ = self.estimator.terms(batch, gamma, critic)
        if isinstance(self.estimator, GAE):  # use the λ-return, which is the regression target of its critic
            values = critic(batch.observations[batch.starts]) + credit[batch.starts]
        self.value_samples.extend(np.asarray(values))
        self.step_count += batch.steps
        self.discount_sum += float((gamma**batch.times).sum())
        return credit

    def compute_block_gradients(self) -> BlockGradients:
        """Return the mean gradient of each block.

        Dropping γ^t increases the norm, which a step size would absorb, so that case is scaled by the mean of γ^t.
        """
        is_undiscounted = isinstance(self.estimator, GAE) and not self.estimator.discounted
        scale = self.discount_sum / self.step_count if is_undiscounted else 1
        return self.gradient_sums * (BLOCK_COUNT / len(self.value_samples)) * scale

    def create_audit_row(self, name: str, reference: _Accumulator) -> AuditRow:
        gradients, reference_gradients = self.compute_block_gradients(), reference.compute_block_gradients()
        return AuditRow(
            name,
            estimate_relative_norm(_compute_differences(gradients, reference_gradients), reference_gradients),
            estimate_angle(gradients, reference_gradients),
            Estimate.of(_compute_differences(np.array(self.value_samples), np.array(reference.value_samples))),
            float(gradients.var(axis=0, ddof=1).sum() * self.step_count / BLOCK_COUNT),
        )


def _compute_differences(samples: np.ndarray, reference: np.ndarray) -> np.ndarray:
    """Return `samples - reference` with rounding errors set to 0. They are systematic, so would test as a bias."""
    differences = samples - reference
    return np.where(abs(differences) > RELATIVE_ROUNDING * abs(reference).mean(), differences, 0)
