"""The conversion of dense and SciPy sparse transition arrays to `Outcomes`."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Int
from numpy.typing import ArrayLike

from rpgrad.envs.outcomes import Outcomes, check_table_size, to_float_array
from rpgrad.errors import InputError

if TYPE_CHECKING:
    from scipy import sparse

type TableArray = ArrayLike | sparse.sparray | sparse.spmatrix | Sequence[sparse.sparray | sparse.spmatrix]
type _PairMask = Bool[np.ndarray, "state action"]


class ConvertedTable(NamedTuple):
    """`infeasible_states` have no action left, and a reward of −inf is among the causes."""

    outcomes: Outcomes
    pair_shape: tuple[int, int]
    infeasible_states: Int[np.ndarray, " infeasible_state"]


def convert_arrays(transitions: TableArray, rewards: TableArray | None, allowed: ArrayLike | None) -> ConvertedTable:
    """Return the outcomes of the actions that neither `allowed` nor a reward of −inf forbids."""
    transition_array = _to_array("transitions", transitions)
    shape, is_dense = transition_array.shape, isinstance(transition_array, np.ndarray)
    if not is_dense and len(shape) == 2 and shape[1] and shape[0] % shape[1] == 0:
        shape = shape[1], shape[0] // shape[1], shape[1]
    if len(shape) != 3 or shape[0] != shape[2] or 0 in shape:
        raise InputError(f"transitions must have the shape [state, action, next state], not {shape}.")
    pair_shape = shape[:2]
    check_table_size(*pair_shape, int(np.count_nonzero(transition_array)) if is_dense else transition_array.nnz)
    reward_array = _to_array("rewards", rewards)
    if reward_array.shape == pair_shape:
        reward_array = reward_array if isinstance(reward_array, np.ndarray) else reward_array.toarray()
    elif reward_array.shape in (shape, transition_array.shape):
        reward_array = reward_array.reshape(shape)
    else:
        raise InputError(f"rewards must have the shape {pair_shape} or {shape}, not {reward_array.shape}.")

    indices, probabilities = _get_nonzero_entries(transition_array.reshape(shape))
    outcomes = Outcomes(*indices, probabilities, _get_entries(reward_array, indices[: reward_array.ndim]))
    has_outcomes = _mark_pairs(indices, pair_shape)
    if allowed is not None:
        if (is_allowed := to_float_array("allowed", allowed) != 0).shape != pair_shape:
            raise InputError(f"allowed must have the shape {pair_shape}, not {is_allowed.shape}.")
    elif is_dense:
        is_allowed = np.ones(pair_shape, bool)
    else:  # as with `Outcomes`, an action with no entry is forbidden
        is_allowed = has_outcomes | _mark_pairs(_get_nonzero_entries(reward_array)[0], pair_shape)
    is_usable = is_allowed & ~_find_infinite_costs(reward_array, outcomes, pair_shape)
    outcomes = outcomes.select(is_usable[outcomes.state, outcomes.action])
    # A usable row of zeros keeps one entry, so that `normalise` rejects it and it is not treated as forbidden.
    if (empty_pairs := np.argwhere(is_usable & ~has_outcomes)).size:
        zeros = np.zeros(len(empty_pairs), int)
        outcomes = Outcomes(*map(np.append, outcomes, (*empty_pairs.T, zeros, zeros, zeros), strict=True))
    return ConvertedTable(outcomes, pair_shape, np.flatnonzero(is_allowed.any(axis=1) & ~is_usable.any(axis=1)))


def _to_array(name: str, value: Any) -> Any:
    """Return `value` as a float64 array, in COO format if it is sparse. A list of matrices is indexed by action."""
    is_list = isinstance(value, list | tuple) or (
        isinstance(value, np.ndarray) and value.dtype == object and value.ndim
    )
    if not any(hasattr(matrix, "tocoo") for matrix in (value if is_list else [value])):
        return to_float_array(name, value)
    from scipy import sparse  # slow to import

    if not is_list:
        array = sparse.coo_array(value)
        return sparse.coo_array((to_float_array(name, array.data), array.coords), array.shape)
    matrices = [sparse.coo_array(_to_array(name, matrix)) for matrix in value]
    state_count = matrices[0].shape[0]
    if (shapes := {matrix.shape for matrix in matrices}) != {(state_count, state_count)}:
        raise InputError(f"A list of {name} must have one [state, next state] matrix for each action, not {shapes}.")
    return sparse.hstack(matrices, "coo").reshape((state_count, len(matrices), state_count))


def _get_nonzero_entries(array: Any) -> tuple[tuple[np.ndarray, ...], np.ndarray]:
    if isinstance(array, np.ndarray):
        return (indices := array.nonzero()), array[indices]
    is_nonzero = array.data != 0
    return tuple(coordinates[is_nonzero].astype(np.int64) for coordinates in array.coords), array.data[is_nonzero]


def _get_entries(array: Any, indices: tuple[np.ndarray, ...]) -> np.ndarray:
    if isinstance(array, np.ndarray):
        return array[indices]
    states, actions, successors = indices
    matrix = array.reshape((-1, array.shape[2])).tocsr()
    return matrix[states * array.shape[1] + actions, successors] if len(states) else np.zeros(0)


def _mark_pairs(indices: Sequence[np.ndarray], pair_shape: tuple[int, int]) -> _PairMask:
    mask = np.zeros(pair_shape, bool)
    mask[indices[0], indices[1]] = True
    return mask


def _find_infinite_costs(rewards: Any, outcomes: Outcomes, pair_shape: tuple[int, int]) -> _PairMask:
    """Return the pairs whose every outcome has the reward −inf, and those with no outcome and such a reward."""
    if isinstance(rewards, np.ndarray):
        has_infinite_cost = np.isneginf(rewards).reshape(*pair_shape, -1).any(axis=2)
    else:
        has_infinite_cost = _mark_pairs([axis[np.isneginf(rewards.data)] for axis in rewards.coords], pair_shape)
    return has_infinite_cost & ~_mark_pairs(outcomes.select(~np.isneginf(outcomes.reward)), pair_shape)
