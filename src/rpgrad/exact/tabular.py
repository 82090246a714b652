"""Values, gradients and optima of a tabular MDP, in float64."""

import itertools

import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike
from scipy import sparse

from rpgrad.envs.outcomes import to_float_array
from rpgrad.envs.tabular import PROBABILITY_TOLERANCE, TabularMDP
from rpgrad.errors import InputError, check_gamma
from rpgrad.exact.chains import MarkovRewardProcess, Matrix, StateVector
from rpgrad.exact.lookahead import route_to_states
from rpgrad.exact.solution import Solution
from rpgrad.progress import advance_progress, show_progress

_MAX_DENSE_STATE_COUNT = 150
_INITIAL_SWEEP_COUNT = 4  # steps of value iteration that select the initial policy
_EXACT_EVALUATION_INTERVAL = 32  # sweeps alone propagate values slowly when γ is near 1
_FIRST_LOOKAHEAD_ITERATION = 64  # most tables converge sooner, and a lookahead costs about 30 iterations

type StateActionArray = Float[np.ndarray, "state action"]


def compute_softmax(mdp: TabularMDP, logits: ArrayLike) -> StateActionArray:
    """Return the softmax of `logits` over the allowed actions of each state."""
    masked_logits = np.where(mdp.allowed, _to_state_action_array(mdp, "logits", logits), -np.inf)
    weights = np.exp(masked_logits - masked_logits.max(axis=1, keepdims=True))
    return weights / weights.sum(axis=1, keepdims=True)


def compute_state_values(mdp: TabularMDP, probabilities: ArrayLike, gamma: float) -> StateVector:
    """Return V = (I − γ P_π)⁻¹ r_π, for the policy π(a | s) = `probabilities[s, a]`."""
    return np.where(mdp.terminal, 0, _create_reward_process(mdp, probabilities, gamma).compute_values())


def compute_value(mdp: TabularMDP, probabilities: ArrayLike, gamma: float) -> float:
    """Return J, the expected value of the initial state, for the policy π(a | s) = `probabilities[s, a]`."""
    return float(mdp.start @ compute_state_values(mdp, probabilities, gamma))


def compute_gradient(mdp: TabularMDP, logits: ArrayLike, gamma: float) -> StateActionArray:
    """Return ∂J/∂logits[s, a] = d(s) π(a | s) (Q(s, a) − V(s)), where d is the discounted state occupancy.

    d is computed by a complete LU factorisation, which scales to a few thousand states.
    """
    from scipy.sparse.linalg import spsolve

    probabilities = compute_softmax(mdp, logits)
    process = _create_reward_process(mdp, probabilities, gamma)
    values = process.compute_values()
    system = sparse.eye_array(len(values), format="csc") - sparse.csc_array(process.discounted_transitions.T)
    occupancy = spsolve(system, mdp.start)
    action_values = _compute_action_values(_create_discounted_transitions(mdp, gamma), mdp.mean_rewards, values)
    return occupancy[:, None] * probabilities * (action_values - values[:, None])


@show_progress("solve", "iteration")
def compute_optimum(mdp: TabularMDP, gamma: float) -> Solution:
    """Solve `mdp` by modified policy iteration, which evaluates the policy approximately while it still changes.

    It stops when no action improves on the exact values by more than the tolerance. Ties go to the first action.
    """
    transitions = _create_discounted_transitions(mdp, gamma)
    rewards = np.where(mdp.allowed, mdp.mean_rewards, -np.inf)
    state_count, action_count = rewards.shape
    row_offsets = np.arange(state_count) * action_count

    values = rewards.take(row_offsets + rewards.argmax(axis=1))
    for _ in range(_INITIAL_SWEEP_COUNT):
        action_values = _compute_action_values(transitions, rewards, values)
        policy = action_values.argmax(axis=1)
        values = action_values.take(row_offsets + policy)
    has_policy_changed, improvable_counts, lookahead_iteration = True, [], _FIRST_LOOKAHEAD_ITERATION
    for iteration in itertools.count(1):
        advance_progress()
        if has_policy_changed:
            row_indices = row_offsets + policy
            process = MarkovRewardProcess(transitions[row_indices], rewards.take(row_indices), gamma)
        is_exact = not has_policy_changed or iteration % _EXACT_EVALUATION_INTERVAL == 0
        values = process.compute_values(values) if is_exact else process.estimate_values(values)
        action_values = _compute_action_values(transitions, rewards, values)
        policy_values, tolerances = action_values.take(row_indices), 10 * process.compute_tolerances(values)
        improvable_states = (action_values > (policy_values + tolerances)[:, None]).ravel().nonzero()[0] // action_count
        has_policy_changed = bool(improvable_states.size)
        if not has_policy_changed and (is_exact or (np.abs(policy_values - values) <= tolerances).all()):
            break
        policy[improvable_states] = action_values.take(improvable_states, axis=0).argmax(axis=1)
        values = action_values.take(row_offsets + policy)
        improvable_counts.append(len(improvable_states))
        is_stalled = 2 * improvable_counts[-1] > improvable_counts[iteration // 2]
        if is_exact and is_stalled and iteration >= lookahead_iteration and not isinstance(transitions, np.ndarray):
            candidate_policy = route_to_states(improvable_states, policy, action_values, transitions, gamma)
            candidate_rows = row_offsets + candidate_policy
            candidate = MarkovRewardProcess(transitions[candidate_rows], rewards.take(candidate_rows), gamma)
            candidate_values = candidate.compute_values(values)
            # Taking each state's action from the better of two policies gives a policy that is as good as both.
            is_better = candidate_values > values + tolerances
            policy, values = (
                np.where(is_better, candidate_policy, policy),
                np.where(is_better, candidate_values, values),
            )
            lookahead_iteration = 3 * iteration // 2
    values[mdp.terminal] = 0
    policy = (action_values >= (policy_values - tolerances)[:, None]).argmax(axis=1)
    return Solution(values, policy, float(mdp.start @ values), mdp.ids, mdp.terminal, mdp.start)


def _compute_action_values(
    discounted_transitions: Matrix, rewards: StateActionArray, values: StateVector
) -> StateActionArray:
    """Return Q = r + γ P V."""
    return rewards + (discounted_transitions @ values).reshape(rewards.shape)


def _create_discounted_transitions(mdp: TabularMDP, gamma: float) -> Matrix:
    """Return γP, with one row for each state-action pair. A small matrix is dense, which is faster."""
    shape = pair_count, state_count = mdp.allowed.size, len(mdp.allowed)
    discounted_probabilities = check_gamma(gamma) * mdp.probabilities
    if state_count > _MAX_DENSE_STATE_COUNT or pair_count > _MAX_DENSE_STATE_COUNT**2:
        return sparse.csr_array((discounted_probabilities, mdp.successors, mdp.outcome_distributions.offsets), shape)
    matrix = np.zeros(shape)
    matrix[np.arange(pair_count).repeat(np.diff(mdp.outcome_distributions.offsets)), mdp.successors] = (
        discounted_probabilities
    )
    return matrix


def _create_reward_process(mdp: TabularMDP, probabilities: ArrayLike, gamma: float) -> MarkovRewardProcess:
    """Return the Markov reward process that the policy π(a | s) = `probabilities[s, a]` induces on `mdp`."""
    policy = _to_state_action_array(mdp, "probabilities", probabilities)
    totals = policy.sum(axis=1, keepdims=True)
    is_valid = ((policy >= 0) & (np.abs(totals - 1) <= PROBABILITY_TOLERANCE)).all(axis=1)
    for state in np.flatnonzero(~is_valid)[:1].tolist():
        raise InputError(f"The policy's probabilities in state {mdp.ids.states[state]!r} do not sum to 1.")
    for state, action in np.argwhere((policy > 0) & ~mdp.allowed)[:1].tolist():
        raise InputError(f"The policy takes a forbidden action: {mdp.ids.format_pair(state, action)}.")
    policy = policy / totals
    states, actions = np.nonzero(policy)
    entries = policy[states, actions], (states, states * policy.shape[1] + actions)
    transitions = sparse.csr_array(entries, (len(policy), policy.size)) @ _create_discounted_transitions(mdp, gamma)
    return MarkovRewardProcess(transitions, (policy * mdp.mean_rewards).sum(axis=1), gamma)


def _to_state_action_array(mdp: TabularMDP, name: str, value: ArrayLike) -> StateActionArray:
    if (array := to_float_array(name, value)).shape != mdp.allowed.shape:
        raise InputError(f"{name} must have the shape {mdp.allowed.shape}, not {array.shape}.")
    return array
