"""The exact optimum of an env that has a model, and the optimality gap of a policy."""

from collections.abc import Callable, Mapping
from typing import Any

import equinox as eqx
import numpy as np

from rpgrad.envs.lqg import LQG
from rpgrad.envs.outcomes import Ids
from rpgrad.errors import InputError
from rpgrad.exact import lqg, tabular
from rpgrad.exact.models import TabularModel, extract_model, resolve_single_env
from rpgrad.exact.solution import Gap, LinearSolution, Solution
from rpgrad.exact.toy_text import get_discrete_values
from rpgrad.objectives.settings import resolve_objective
from rpgrad.policies.agent import Agent, PolicyLike, resolve_action_mode, unwrap_act_method
from rpgrad.policies.linear_gaussian import LinearGaussianPolicy
from rpgrad.simulators.resolve import EnvLike
from rpgrad.spaces import Layout, Spaces


def solve(
    env: EnvLike,
    gamma: float | None = None,
    env_args: Mapping[str, Any] | None = None,
    *,
    half_life: float | None = None,
) -> Solution | LinearSolution:
    """Return the optimal policy and values of `env`: a table, a toy-text env, a small built-in problem or an LQG."""
    gamma = resolve_objective(gamma, None, half_life=half_life).gamma
    source = resolve_single_env(env, env_args)
    if isinstance(source.env, LQG):
        return lqg.compute_optimum(source.env, gamma)
    model = extract_model(source)
    solution = tabular.compute_optimum(model.mdp, gamma)
    env_states = slice(len(model.observations))  # excludes a terminal state that the model appended
    ids = Ids(solution.ids.states[env_states], solution.ids.actions)
    values, policy, terminal, start = (
        array[env_states] for array in (solution.values, solution.policy, solution.terminal, solution.start)
    )
    return Solution(values, policy, solution.value, ids, terminal, start)


def gap(
    env: EnvLike,
    policy: PolicyLike,
    gamma: float | None = None,
    *,
    half_life: float | None = None,
    deterministic: bool | None = None,
    env_args: Mapping[str, Any] | None = None,
) -> Gap:
    """Return the exact value of `policy` and the optimum, for any `env` that `solve` accepts.

    A trained policy is evaluated with its own discount and action mode, unless `gamma`, `half_life` or
    `deterministic` is given. A module is sampled. A plain function is called once for each state, so it must be
    deterministic and stateless.
    """
    deterministic, policy = resolve_action_mode(policy, deterministic), unwrap_act_method(policy)
    gamma = resolve_objective(gamma, policy.objective if isinstance(policy, Agent) else None, half_life=half_life).gamma
    source = resolve_single_env(env, env_args)
    if isinstance(source.env, LQG):
        linear_policy = _unwrap_linear_policy(policy)
        linear_policy = LinearGaussianPolicy(linear_policy.gain, -np.inf) if deterministic else linear_policy
        return Gap(lqg.value(source.env, linear_policy, gamma), lqg.compute_optimum(source.env, gamma).value)
    model = extract_model(source)
    probabilities = _compute_action_probabilities(model, policy)
    if deterministic:
        probabilities = probabilities.argmax(axis=1)[:, None] == np.arange(probabilities.shape[1])
    return Gap(tabular.compute_value(model.mdp, probabilities, gamma), tabular.compute_optimum(model.mdp, gamma).value)


def _unwrap_linear_policy(policy: PolicyLike) -> LinearGaussianPolicy:
    if isinstance(policy, Agent) and not policy.normaliser.shift.any() and (policy.normaliser.scale == 1).all():
        policy = policy.module
    if not isinstance(policy, LinearGaussianPolicy):
        raise InputError(
            "On an LQG, policy must be a LinearGaussianPolicy with unnormalised observations to have an exact value. "
            "Use evaluate."
        )
    return policy


def _compute_action_probabilities(model: TabularModel, policy: PolicyLike) -> tabular.StateActionArray:
    """Return π(a | s). `policy` is not evaluated in terminal states, which are assigned the first action."""
    mdp = model.mdp
    probabilities = np.zeros(mdp.allowed.shape)
    nonterminal_states = np.flatnonzero(~mdp.terminal)
    probabilities[mdp.terminal, 0] = 1
    if isinstance(policy, eqx.Module | Agent):
        spaces = Spaces(Layout.from_space(model.observation_space), Layout.from_space(model.action_space), mdp.masked)
        agent = policy.on(spaces) if isinstance(policy, Agent) else Agent.from_module(policy, spaces)
        probabilities[nonterminal_states] = agent.probabilities(
            model.observations[nonterminal_states], mdp.allowed[nonterminal_states]
        )
    elif callable(policy):
        action_indices = [_select_action_index(model, policy, state) for state in nonterminal_states.tolist()]
        probabilities[nonterminal_states, action_indices] = 1
    else:
        raise InputError(f"policy must be a trained policy or a function, not {type(policy).__name__}.")
    return probabilities


def _select_action_index(model: TabularModel, rule: Callable[..., Any], state: int) -> int:
    action = rule(model.observations[state].copy())
    actions = get_discrete_values(model.action_space)
    try:
        return actions.index(np.asarray(action).item())
    except ValueError:
        raise InputError(
            f"In state {model.mdp.ids.states[state]!r} the policy returned {action!r}, which is not an action "
            f"from {actions[0]} to {actions[-1]}."
        ) from None
