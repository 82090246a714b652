"""The reader of .npz files, which hold dense arrays, a SciPy sparse matrix or the five columns."""

import zipfile
import zlib
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse

from rpgrad.envs.outcomes import Outcomes, check_table_size, to_float_array
from rpgrad.envs.tabular import TabularMDP
from rpgrad.errors import InputError, check_choice
from rpgrad.simulators.table_files.columns import COLUMN_NAMES, MODEL_COLUMN_NAME, check_single_model
from rpgrad.simulators.table_files.ids import StartLike, encode_ids, resolve_start

_MAX_EXPANDED_BYTES = 4_000_000_000
# pymdptoolbox names the arrays P and R, and QuantEcon names them Q and R.
_ARRAY_ALIASES = {"p": "transitions", "q": "transitions", "r": "rewards"}


def read_npz_table(path: Path, start: StartLike, first_axis: str | None, rewards: ArrayLike | None) -> TabularMDP:
    arrays = _load_arrays(path)
    if rewards is not None:
        if arrays.keys() & {"rewards", "reward"}:
            raise InputError("The file has rewards, so the argument rewards must be None.")
        arrays["rewards"] = to_float_array("rewards", rewards)
    start = arrays.get("start") if start is None else start
    first_axis = first_axis or (str(arrays["first_axis"]) if "first_axis" in arrays else None)
    if arrays.keys() >= {"format", "shape", "data"}:
        return _create_mdp_from_transitions(*_load_sparse_transitions(path, arrays, first_axis), arrays, start)
    if arrays.keys() >= {"transitions", "rewards"}:
        transitions = to_float_array("transitions", arrays["transitions"])
        return _create_mdp_from_transitions(transitions, first_axis, arrays, start)
    if arrays.keys() >= set(COLUMN_NAMES):
        return _create_mdp_from_columns(arrays, start)
    raise InputError(
        f"A table requires the arrays transitions and rewards, or {', '.join(COLUMN_NAMES)}. "
        f"This file has {', '.join(arrays) or 'none'}."
    )


def _load_arrays(path: Path) -> dict[str, np.ndarray]:
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
            names = archive.files
            assert archive.zip is not None  # until it is closed
            if (byte_count := sum(member.file_size for member in archive.zip.infolist())) > _MAX_EXPANDED_BYTES:
                raise InputError(f"The arrays have {byte_count:,} bytes, above the limit of {_MAX_EXPANDED_BYTES:,}.")
            arrays = {_ARRAY_ALIASES.get(name.lower(), name.lower()): np.asarray(archive[name]) for name in names}
    except InputError:
        raise
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(
            f"This is not an .npz file of plain arrays ({error}). Save a sparse matrix with scipy.sparse.save_npz."
        ) from error
    if len(arrays) < len(names):
        raise InputError(f"Two of the array names {', '.join(names)} are aliases of each other. Remove one array.")
    return arrays


def _create_mdp_from_columns(arrays: dict[str, np.ndarray], start: StartLike) -> TabularMDP:
    if any(arrays[name].shape != (arrays["reward"].size,) for name in COLUMN_NAMES):
        raise InputError(f"{', '.join(COLUMN_NAMES)} must be one-dimensional arrays of equal length.")
    if unsupported_names := arrays.keys() & {"allowed", "terminal"}:
        raise InputError(f"The five-column format has no {unsupported_names.pop()} array. Omit those rows instead.")
    check_single_model(np.ravel(arrays.get(MODEL_COLUMN_NAME, [])))
    outcomes, ids = encode_ids(Outcomes(*(arrays[name] for name in COLUMN_NAMES)))
    return TabularMDP(outcomes, start=resolve_start(start, ids.states), ids=ids)


def _load_sparse_transitions(
    path: Path, arrays: dict[str, np.ndarray], first_axis: str | None
) -> tuple[sparse.coo_array, str | None]:
    """Return the matrix that `save_npz` wrote to `path` with three axes, and which of them is first."""
    if "rewards" not in arrays:
        raise InputError(
            "The file holds a sparse matrix but no rewards. Pass them as the env argument rewards, or add them with "
            "np.savez(path, **np.load(path), rewards=rewards)."
        )
    try:
        transitions = sparse.load_npz(path)
        if transitions.format in ("csr", "csc", "bsr"):
            transitions.check_format(full_check=True)  # SciPy's conversions assume that the indices are in range
    except (KeyError, NotImplementedError, TypeError, ValueError) as error:
        raise InputError(f"The sparse matrix is invalid: {error}") from error
    shape, transitions = transitions.shape, sparse.coo_array(transitions)
    if len(shape) == 2 and 0 < shape[1] < shape[0] and shape[0] % shape[1] == 0:
        if first_axis is None:
            raise InputError(
                f"The rows of the sparse matrix of shape {shape} could be ordered by state, as after a reshape of "
                "(S, A, S), or by action, as after a vstack. Set first_axis to 'state' or 'action'."
            )
        transitions = transitions.reshape(
            (shape[1], -1, shape[1]) if first_axis == "state" else (-1, shape[1], shape[1])
        )
    elif len(shape) == 2:
        transitions, first_axis = transitions.reshape((shape[0], 1, shape[1])), "state"
    return transitions, first_axis


def _create_mdp_from_transitions(
    transitions: np.ndarray | sparse.coo_array, first_axis: str | None, arrays: dict[str, np.ndarray], start: StartLike
) -> TabularMDP:
    rewards = to_float_array("rewards", arrays["rewards"])
    if _is_action_axis_first(transitions.shape, first_axis):
        transitions = transitions.transpose((1, 0, 2))
        rewards = rewards.swapaxes(0, 1) if rewards.ndim == 3 else rewards
    pair_shape = state_count, action_count = transitions.shape[:2]
    check_table_size(state_count, action_count)
    if rewards.shape == (state_count,):
        rewards = np.broadcast_to(rewards[:, None], pair_shape)
    elif rewards.shape == (action_count, state_count) != pair_shape:
        rewards = rewards.T
    allowed = arrays.get("allowed")
    if allowed is None and isinstance(transitions, np.ndarray) and rewards.shape[:2] == pair_shape:
        # As in a CSV file, an action with no transitions and no reward is forbidden.
        allowed = transitions.any(axis=2) | rewards.reshape(*pair_shape, -1).any(axis=2)
    terminal = arrays.get("terminal", ())
    return TabularMDP(
        transitions, rewards, resolve_start(start, range(state_count)), allowed=allowed, terminal=terminal
    )


def _is_action_axis_first(shape: tuple[int, ...], first_axis: str | None) -> bool:
    if len(shape) != 3 or 0 in shape or shape[2] not in shape[:2]:
        raise InputError(f"transitions must have the shape (S, A, S) or (A, S, S), not {shape}.")
    if first_axis is not None:
        check_choice("first_axis", first_axis, ("state", "action"))
        return first_axis == "action"
    if shape[0] == shape[1] > 1:
        raise InputError(
            f"transitions of shape {shape} could be (S, A, S) or (A, S, S). Set first_axis to 'state' or "
            "'action', as an argument of the env or as an array in the file."
        )
    return shape[0] != shape[2]
