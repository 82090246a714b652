"""The rollouts and per-rollout gradients behind an estimate, for studying estimators."""

from collections.abc import Mapping
from typing import Any, Unpack

from jaxtyping import PyTree

from rpgrad.analysis.chunks import check_rollouts
from rpgrad.analysis.gradient import count_groups, estimate_block_gradients
from rpgrad.analysis.limits import check_rollout_length, check_stored_steps
from rpgrad.errors import InputError, check_count
from rpgrad.estimators.base import ValueFunction
from rpgrad.estimators.registry import EstimatorLike, resolve_estimator
from rpgrad.keywords import expand_keywords
from rpgrad.policies.agent import PolicyLike, get_problem_defaults
from rpgrad.rollouts.batch import Batch
from rpgrad.rollouts.requests import make_rng
from rpgrad.sampling.simulator import open_simulator
from rpgrad.simulators.problem import ProblemKeywords, parse_problem
from rpgrad.simulators.resolve import EnvLike

_MAX_GRADIENT_ELEMENTS = 100_000_000


@expand_keywords
def sample(
    env: EnvLike,
    policy: PolicyLike,
    gamma: float | None = None,
    rollouts: int = 100,
    seed: int = 0,
    estimator: EstimatorLike = "all-steps",
    estimator_args: Mapping[str, Any] | None = None,
    **keywords: Unpack[ProblemKeywords],
) -> Batch:
    """Return the rollouts that `estimator` plans, as one in-memory batch. The arguments are those of `gradient`.

    With the same arguments, `rollout_gradients` uses the same rollouts. `policy` may be a plain callable.
    """
    objective, options = parse_problem(gamma, keywords, get_problem_defaults(policy))
    estimator = resolve_estimator(estimator, estimator_args)
    rng = make_rng(check_count("seed", seed, minimum=0), "gradient")
    requests = estimator.plan_rollouts(rng, count_groups(estimator, check_rollouts(rollouts)), objective)
    with open_simulator(env, options) as simulator:
        prepared_policy = simulator.prepare_policy(policy)
        check_stored_steps(simulator, prepared_policy, requests)
        return simulator.sample(prepared_policy, requests)


@expand_keywords
def rollout_gradients(
    env: EnvLike,
    policy: PolicyLike,
    gamma: float | None = None,
    rollouts: int = 100,
    seed: int = 0,
    estimator: EstimatorLike = "all-steps",
    estimator_args: Mapping[str, Any] | None = None,
    critic: bool | ValueFunction = True,
    **keywords: Unpack[ProblemKeywords],
) -> PyTree:
    """Return one estimate of ∇J per rollout, or per group if the estimator's `group_size` is above 1.

    The result is the policy's module with a leading axis over the estimates. The arguments are those of `gradient`.
    """
    objective, options = parse_problem(gamma, keywords, get_problem_defaults(policy))
    estimator = resolve_estimator(estimator, estimator_args)
    group_count = count_groups(estimator, check_rollouts(rollouts))
    with open_simulator(env, options) as simulator:
        agent = simulator.prepare_agent(policy)
        if group_count * agent.spec.parameter_count > _MAX_GRADIENT_ELEMENTS:
            raise InputError(
                f"rollouts={rollouts:,} gives {group_count:,} gradients of {agent.spec.parameter_count:,} parameters, "
                f"but the limit is {_MAX_GRADIENT_ELEMENTS:,} numbers. Use fewer rollouts."
            )
        check_rollout_length(simulator, agent, objective)
        group_gradients, _ = estimate_block_gradients(
            simulator, agent, estimator, objective, rollouts, seed, critic, blocks=group_count
        )
    return agent.spec.build_module(group_gradients)
