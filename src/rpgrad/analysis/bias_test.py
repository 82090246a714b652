"""A test of a gradient estimator against exact gradients."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, override

import numpy as np
from jaxtyping import Float

from rpgrad.analysis.gradient import gradient
from rpgrad.envs.lqg import LQG
from rpgrad.envs.tabular import TabularMDP
from rpgrad.errors import check_count
from rpgrad.estimators.base import Estimator, Terms, ValueFunction
from rpgrad.estimators.registry import EstimatorLike, resolve_estimator
from rpgrad.exact import lqg, tabular
from rpgrad.policies.linear_gaussian import LinearGaussianPolicy
from rpgrad.policies.tabular import TabularPolicy
from rpgrad.rollouts.batch import Batch
from rpgrad.rollouts.requests import Requests
from rpgrad.rollouts.slicing import flatten_tree, select_rollouts
from rpgrad.type_aliases import FlatObservations, ParameterVector, StepArray

_GAMMA = 0.9
_MAX_Z_SCORE = 4.5
_MIN_ROLLOUTS = 2000  # with fewer, the rare long rollouts make the standard errors unreliable


class Problem(NamedTuple):
    """An env and a policy whose ∇J is `exact`. With `uses_small_batches`, the estimator gets two groups per batch."""

    name: str
    env: TabularMDP | LQG
    policy: TabularPolicy | LinearGaussianPolicy
    exact_gradient: ParameterVector
    uses_small_batches: bool = False


class Finding(NamedTuple):
    """The exact and the estimated gradient on one problem."""

    problem: str
    exact: ParameterVector
    mean: ParameterVector
    stderr: ParameterVector

    @property
    def max_z_score(self) -> float:
        """The maximum absolute z-score over the parameters."""
        return float(np.max(np.abs(self.mean - self.exact) / np.maximum(self.stderr, 1e-12)))

    @property
    def resolution(self) -> float:
        """The approximate minimum detectable bias, as a fraction of ‖∇J‖."""
        return float(_MAX_Z_SCORE * np.linalg.norm(self.stderr) / np.linalg.norm(self.exact))

    @property
    def passed(self) -> bool:
        return self.max_z_score < _MAX_Z_SCORE


@dataclass(frozen=True)
class BiasReport:
    """The result of `bias_test`. It is truthy if the estimator passed, and prints as a table."""

    findings: tuple[Finding, ...]

    @property
    def passed(self) -> bool:
        return all(finding.passed for finding in self.findings)

    def __bool__(self) -> bool:
        return self.passed

    def __str__(self) -> str:
        return "\n".join(
            f"{'ok' if finding.passed else 'BIASED':6} {finding.problem:32} off by {finding.max_z_score:5.1f} "
            f"standard errors; resolves {finding.resolution:.0%} of the gradient"
            for finding in self.findings
        )


def bias_test(
    estimator: EstimatorLike,
    estimator_args: Mapping[str, Any] | None = None,
    rollouts: int = 40_000,
    seed: int = 0,
) -> BiasReport:
    """Compare the mean of `estimator` with the exact ∇J on five small problems at γ = 0.9.

    The critic is deliberately wrong, so an estimator whose mean depends on it fails. The false positive rate is
    about 1 in 500 seeds. Passing shows only that any bias is below each problem's `resolution`.

    Args:
        estimator: a registered name, or a custom `Estimator`.
        estimator_args: keyword arguments for a named estimator.
        rollouts: the number of rollouts per problem, at least 2,000. The small-batch problem uses a tenth of it,
            but also at least 2,000.
        seed: the random seed. The same seed gives the same result.
    """
    estimator = resolve_estimator(estimator, estimator_args)
    rollouts = check_count("rollouts", rollouts, minimum=_MIN_ROLLOUTS)
    return BiasReport(tuple(_run_problem(problem, estimator, rollouts, seed) for problem in create_test_problems()))


def predict_wrong_values(flat_observations: FlatObservations) -> StepArray:
    return 3 * np.cos(2.0 * flat_observations[:, 0])


def create_test_problems() -> list[Problem]:
    rng = np.random.default_rng(0)
    transitions = rng.dirichlet(np.full(4, 0.5), (4, 3))
    rewards = rng.normal(0, 1, (4, 3))
    logits = rng.normal(0, 0.5, (4, 3))
    action_masks = np.arange(12).reshape(4, 3) % 5 != 1
    terminating_mdp = TabularMDP(transitions, rewards + 1, allowed=action_masks, terminal=[3])
    # The first action selects an absorbing state with reward +1 or −1, so any truncation biases the gradient.
    absorbing_mdp = TabularMDP(np.eye(3)[[[1, 2], [1, 1], [2, 2]]], [[0, 0], [1, 1], [-1, -1]])
    absorbing_problem = _create_tabular_problem("a choice that lasts for ever", absorbing_mdp, np.zeros((3, 2)))
    lqg_env, lqg_policy = LQG(), LinearGaussianPolicy([[-0.05, 0.2]], -0.5)
    lqg_gradient = flatten_tree(lqg.gradient(lqg_env, lqg_policy, _GAMMA))
    return [
        _create_tabular_problem("a random table", TabularMDP(transitions, rewards), logits),
        _create_tabular_problem("termination and action masks", terminating_mdp, logits),
        absorbing_problem,
        absorbing_problem._replace(name="the same, in batches of two", uses_small_batches=True),
        Problem("linear-quadratic control", lqg_env, lqg_policy, lqg_gradient),
    ]


def _create_tabular_problem(name: str, mdp: TabularMDP, logits: Float[np.ndarray, "state action"]) -> Problem:
    return Problem(name, mdp, TabularPolicy(logits), tabular.compute_gradient(mdp, logits, _GAMMA).ravel())


def _run_problem(problem: Problem, estimator: Estimator, rollout_count: int, seed: int) -> Finding:
    if problem.uses_small_batches:
        estimator = _SmallBatchEstimator(estimator)
        rollout_count = max(rollout_count // 10, _MIN_ROLLOUTS)
    estimate = gradient(
        problem.env, problem.policy, _GAMMA, rollout_count, seed, estimator, critic=predict_wrong_values
    )
    return Finding(problem.name, problem.exact_gradient, flatten_tree(estimate.mean), flatten_tree(estimate.stderr))


class _SmallBatchEstimator(Estimator):
    """Applies `estimator` to two groups at a time, to expose an O(1 / batch size) bias from batch statistics."""

    def __init__(self, estimator: Estimator) -> None:
        self.estimator = estimator
        self.group_size = estimator.group_size

    @override
    def plan(self, rng: np.random.Generator, groups: int, gamma: float) -> Requests:
        return self.estimator.plan(rng, groups, gamma)

    @override
    def terms(self, batch: Batch, gamma: float, critic: ValueFunction) -> Terms:
        size = 2 * self.group_size
        minibatches = (
            select_rollouts(batch, slice(start, start + size)) for start in range(0, len(batch.lengths), size)
        )
        credits = [self.estimator.terms(minibatch, gamma, critic).credit for minibatch in minibatches]
        return Terms(np.concatenate(credits))
