"""A candidate policy that carries an improvement through many states at once.

Policy iteration changes a state's action only after the values of its successors have improved. On a long chain
that is one state per iteration, and so quadratic time.
"""

import numpy as np
from jaxtyping import Float, Int
from scipy import sparse

from rpgrad.exact.chains import StateVector

type StateActions = Int[np.ndarray, " state"]


def route_to_states(
    target_states: Int[np.ndarray, " target"],
    policy: StateActions,
    action_values: Float[np.ndarray, "state action"],
    discounted_transitions: sparse.csr_array,
    gamma: float,
) -> StateActions:
    """Return `policy`, changed to follow a shortest path to `target_states` wherever that target has a higher value.

    An edge costs what its action loses against the best action and by discounting, divided by its probability.
    """
    from scipy.sparse.csgraph import dijkstra

    state_count, action_count = action_values.shape
    values: StateVector = action_values.max(axis=1)
    step_cost = (1 - gamma) * np.abs(values[target_states]).max() + np.finfo(float).tiny
    action_costs = (values[:, None] - action_values).ravel() + step_cost
    # The nodes are the states and then the state-action pairs. Edges are reversed: next state → pair → state.
    entries = discounted_transitions.tocoo()
    pair_indices = np.arange(action_values.size)
    with np.errstate(all="ignore"):  # a cost that overflows removes its edge
        weights = np.concatenate([action_costs[entries.row] / entries.data, np.full(len(pair_indices), step_cost)])
    tails = np.concatenate([entries.col, state_count + pair_indices])
    heads = np.concatenate([state_count + entries.row, pair_indices // action_count])
    graph = sparse.csr_array((weights, (tails, heads)), shape=(state_count + len(pair_indices),) * 2)
    _, predecessors, sources = dijkstra(graph, indices=target_states, return_predecessors=True, min_only=True)
    predecessors, sources = predecessors[:state_count], sources[:state_count]
    is_routed = (predecessors >= 0) & (values < values[sources.clip(0)])
    return np.where(is_routed, (predecessors - state_count) % action_count, policy)
