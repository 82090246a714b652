"""The value of a policy, and the paired difference between the values of two policies."""

from typing import Unpack

from rpgrad.analysis.chunks import check_rollouts
from rpgrad.analysis.limits import check_rollout_length
from rpgrad.analysis.returns import Returns, estimate_value, plan_evaluation
from rpgrad.errors import InputError, check_positive
from rpgrad.estimate import Estimate
from rpgrad.keywords import expand_keywords
from rpgrad.policies.agent import PolicyLike, get_problem_defaults, resolve_action_mode, unwrap_act_method
from rpgrad.progress import show_progress
from rpgrad.sampling.simulator import open_simulator
from rpgrad.simulators.problem import ProblemKeywords, parse_problem
from rpgrad.simulators.resolve import EnvLike


@expand_keywords
def evaluate(
    env: EnvLike,
    policy: PolicyLike,
    gamma: float | None = None,
    rollouts: int = 1000,
    seed: int = 0,
    deterministic: bool | None = None,
    warm_up: float | None = None,
    **keywords: Unpack[ProblemKeywords],
) -> Estimate:
    """Return an unbiased estimate of J = E Σ γ^t r_t, with a 95% confidence interval.

    Args:
        env: any env that `train` accepts.
        policy: `run.policy`, a policy module, a plain observation -> action callable, or a `Rule`.
        gamma: the discount factor. By default, the one that the policy was trained with, or else 0.99.
        rollouts: the number of rollouts. Each takes about 5 / (1 − γ) steps unless it terminates.
        seed: the random seed. The same seed gives the same result.
        deterministic: whether to take the most likely action instead of sampling one. By default a trained policy
            acts as its `act` does, and a module is sampled.
        warm_up: the initial time that the long-run averages of `measures` exclude. By default it grows with
            `rollouts`.
        keywords: `half_life` instead of `gamma`, and the fields of `Options`.

    Raises:
        NoValue: if the value may be infinite, or the env truncates a rollout.
    """
    objective, options = parse_problem(gamma, keywords, get_problem_defaults(policy))
    is_deterministic = resolve_action_mode(policy, deterministic)
    requests = plan_evaluation(objective, check_rollouts(rollouts), seed, "evaluate", is_deterministic)
    warm_up = None if warm_up is None else check_positive("warm_up", warm_up)
    with open_simulator(env, options) as simulator, show_progress("evaluate"):
        prepared_policy = simulator.prepare_policy(unwrap_act_method(policy))
        check_rollout_length(simulator, prepared_policy, objective, is_deterministic)
        return estimate_value(simulator, prepared_policy, requests, objective, warm_up)


@expand_keywords
def compare(
    env: EnvLike,
    policy: PolicyLike,
    other: PolicyLike,
    gamma: float | None = None,
    rollouts: int = 1000,
    seed: int = 0,
    deterministic: bool | None = None,
    warm_up: float | None = None,
    **keywords: Unpack[ProblemKeywords],
) -> Estimate:
    """Estimate J(policy) − J(other) from pairs of rollouts with a common horizon and common random numbers.

    The arguments are those of `evaluate`. By default each policy acts in its own mode. If the two were trained with
    different values of `gamma`, `duration` or `truncation`, that keyword must be given. The result's `measures` are
    also differences.
    """
    objective, options = parse_problem(gamma, keywords, get_problem_defaults(policy, other))
    other_objective, other_options = parse_problem(gamma, keywords, get_problem_defaults(other, policy))
    if other_objective != objective:
        raise InputError(
            f"policy was trained with {objective} and other with {other_objective}. "
            "Pass gamma (--gamma) to select the discount under which to compare them."
        )
    for name in ("duration", "truncation"):
        if (value := getattr(options, name)) != (other_value := getattr(other_options, name)):
            raise InputError(
                f"policy was trained with {name}={value!r} and other with {name}={other_value!r}. "
                f"Pass {name} (--{name}) to select the problem on which to compare them."
            )
    is_deterministic = resolve_action_mode(policy, deterministic)
    requests = plan_evaluation(objective, check_rollouts(rollouts), seed, "evaluate", is_deterministic)
    warm_up = None if warm_up is None else check_positive("warm_up", warm_up)
    with open_simulator(env, options) as simulator, show_progress("compare"):
        first_policy, second_policy = (simulator.prepare_policy(unwrap_act_method(side)) for side in (policy, other))
        is_other_deterministic = resolve_action_mode(other, deterministic)
        check_rollout_length(simulator, first_policy, objective, is_deterministic)
        check_rollout_length(simulator, second_policy, objective, is_other_deterministic)
        returns = Returns.sample(simulator, first_policy, requests, objective, warm_up)
        other_returns = returns.sample_paired(simulator, second_policy, deterministic=is_other_deterministic)
        return (returns - other_returns).to_estimate()


def format_comparison(difference: Estimate, policy_name: str, other_name: str) -> str:
    """Describe `difference` in a sentence, which ranks the two policies only if the interval excludes 0."""
    subject = policy_name[0].upper() + policy_name[1:]
    if difference.low > 0:
        return f"{subject} beats {other_name} by {difference}."
    relation = "is worse than" if difference.high < 0 else "cannot be told from"
    return f"{subject} {relation} {other_name}: the difference is {difference}."


def format_gain(gain: Estimate, policy_name: str, initial_policy_name: str) -> str:
    """Describe the `gain` of a trained or tuned policy over its initial policy."""
    prefix = "" if gain.low > 0 else "Nothing better was found. "
    return prefix + format_comparison(gain, policy_name, initial_policy_name)
