"""The conversion of the text rows of a CSV file or a sheet to an MDP."""

import logging
from collections.abc import Iterable, Sequence
from itertools import islice
from operator import itemgetter

import numpy as np
from jaxtyping import Bool, Float, Shaped

from rpgrad.envs.outcomes import Outcomes, format_list
from rpgrad.envs.tabular import PROBABILITY_TOLERANCE, TabularMDP
from rpgrad.errors import InputError
from rpgrad.simulators.table_files.columns import COLUMN_NAMES, MODEL_COLUMN_NAME, Header, check_single_model
from rpgrad.simulators.table_files.ids import StartLike, encode_ids, parse_id, resolve_start
from rpgrad.simulators.table_files.numeric_columns import LineNumbers, find_probabilities, parse_numeric_columns

_MAX_ROUNDING_TOLERANCE = 0.025
_DASHES = "-\N{EN DASH}\N{EM DASH}"  # a spreadsheet may show an empty cell as one
_CHUNK_ROW_COUNT = 10_000  # limits the rows that are held as Python objects

type Row = tuple[int, Sequence[str]]
"""A line number, and the cells of that line."""
type _Cells = Shaped[np.ndarray, "row column"]

log = logging.getLogger(__name__)


def create_mdp_from_rows(header: Header, rows: Iterable[Row], start: StartLike, assumed_separators: str) -> TabularMDP:
    """Return the MDP of the `rows` below `header`. `parse_numeric_columns` describes `assumed_separators`."""
    line_numbers, cells = _collect_cells(header, rows)
    if (is_annotation := _find_annotations(cells)).any():
        skipped_lines = format_list(line_numbers[is_annotation].tolist())
        log.warning("Skipped the lines that hold no outcome, such as units or totals: %s.", skipped_lines)
        line_numbers, cells = line_numbers[~is_annotation], cells[~is_annotation]
    for row_index, column_index in np.argwhere(cells == "")[:1]:
        column_name = (*COLUMN_NAMES, MODEL_COLUMN_NAME)[column_index]
        raise InputError(f"Line {line_numbers[row_index]}: the {column_name} is empty.")
    states, actions, successors, probabilities, rewards, *model_columns = cells.T
    for model_ids in model_columns:
        check_single_model(model_ids)
    probabilities, rewards = parse_numeric_columns(probabilities, rewards, line_numbers, assumed_separators)
    for is_invalid, message in (
        (~(probabilities >= 0) | (probabilities > 1 + PROBABILITY_TOLERANCE), "the probability must be from 0 to 1"),
        (~np.isfinite(rewards), "the reward must be finite. To forbid an action, omit its rows"),
    ):
        for line_number in line_numbers[is_invalid][:1]:
            raise InputError(f"Line {line_number}: {message}.")
    outcomes, ids = encode_ids(Outcomes(states, actions, successors, probabilities, rewards))
    del cells, states, actions, successors, model_columns  # the text is larger than the MDP
    start = resolve_start(start, ids.states)
    return TabularMDP(outcomes, start=start, ids=ids, tolerance=_compute_rounding_tolerances(outcomes))


def _collect_cells(header: Header, rows: Iterable[Row]) -> tuple[LineNumbers, _Cells]:
    """Return the line numbers of the non-empty `rows`, and their cells in the columns that a table uses."""
    column_indices = header.get_column_indices()
    select_cells, padding = itemgetter(*column_indices), [""] * (max(column_indices) + 1)
    line_number_chunks, cell_chunks, row_iterator = [], [], iter(rows)
    while True:
        line_numbers, flat_cells = [], []  # a list for each row would make the garbage collector dominate the time
        for line_number, cells in islice(row_iterator, _CHUNK_ROW_COUNT):
            line_numbers.append(line_number)
            flat_cells += select_cells(cells if len(cells) >= len(padding) else [*cells, *padding])
        if not line_numbers:
            break
        chunk = np.array(list(map(str.strip, flat_cells)), np.dtypes.StringDType()).reshape(len(line_numbers), -1)
        has_text = (chunk != "").any(axis=1)
        line_number_chunks.append(np.array(line_numbers)[has_text])
        cell_chunks.append(chunk if has_text.all() else chunk[has_text])
    if not any(map(len, cell_chunks)):
        raise InputError("There are no rows below the header.")
    return np.concatenate(line_number_chunks), np.concatenate(cell_chunks)


def _find_annotations(cells: _Cells) -> Bool[np.ndarray, " row"]:
    """Return which rows hold units, totals or notes. They are identified by structure, so in any language.

    Such a row has no probability together with an action or a next state, and it uses no ids of the other
    rows. An outcome with a missing or invalid cell does use them, so it remains and is reported.
    """
    states, actions, successors, probabilities = cells.T[:4]
    is_blank = (np.strings.strip(cells[:, 1:3], _DASHES) == "").all(axis=1)
    is_outcome = find_probabilities(probabilities) & ~is_blank
    is_annotation = np.zeros(len(cells), bool)
    if is_outcome.any() and not is_outcome.all():
        state_ids = set(map(parse_id, {*states[is_outcome], *successors[is_outcome]})) - {""}
        action_ids = set(map(parse_id, set(actions[is_outcome])))
        is_annotation[~is_outcome] = [
            state_ids.isdisjoint(map(parse_id, (state, successor)))
            and not (successor and parse_id(action) in action_ids)
            for state, action, successor in cells[~is_outcome, :3]
        ]
    return is_annotation


def _compute_rounding_tolerances(outcomes: Outcomes) -> Float[np.ndarray, " outcome"]:
    """Return, for each outcome, the maximum rounding error in the sum of its state-action pair's probabilities.

    The probabilities of a pair are assumed to be rounded to the fewest decimal places that fit them, at least two.
    """
    _, pair_indices = np.unique(outcomes.state * (outcomes.action.max() + 1) + outcomes.action, return_inverse=True)
    max_errors = np.zeros(pair_indices.max() + 1)
    for decimals in range(6, 1, -1):
        has_more_decimals = ~np.isclose(outcomes.probability, outcomes.probability.round(decimals), rtol=0, atol=1e-12)
        max_errors[np.bincount(pair_indices, has_more_decimals) == 0] = 0.5 * 10.0**-decimals
    # Ties round up, so the bound is inclusive for a sum above 1 and exclusive for a sum below 1.
    epsilons = np.copysign(1e-9, np.bincount(pair_indices, outcomes.probability) - 1)
    tolerances = np.bincount(pair_indices) * max_errors + epsilons
    return np.clip(tolerances, PROBABILITY_TOLERANCE, _MAX_ROUNDING_TOLERANCE)[pair_indices]
