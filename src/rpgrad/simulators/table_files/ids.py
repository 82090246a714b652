"""The encoding of a file's state and action ids as indices."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Mapping, Sequence
from decimal import Decimal
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from rpgrad.envs.outcomes import Ids, Outcomes, format_list, to_float_array
from rpgrad.errors import InputError, make_unknown_name_error

# Excludes 01, which may be a code, 1,0, which may be a coordinate, and 1.000, which may be a thousand.
_INTEGER_PATTERN = re.compile(r"([+-]?(?:0|[1-9]\d{0,99}))(?:\.0{1,2})?")
_DECIMAL_PATTERN = re.compile(r"[+-]?\d+(?:[.,]\d+)?")
_SEPARATOR_PATTERN = re.compile(r"[.,\s]")
_GROUPED_PATTERN = re.compile(r"[+-]?[1-9]\d{0,2}(?:[.,\s]\d{3}){1,5}")
_STRAY_CHARACTERS = '"“”\0\ufeff\u200b'
_WORD_PATTERN = re.compile(r"#? ?(\w[\w ]{2,})\.?")  # commented out, or followed by a period

type Id = int | str
type StartLike = ArrayLike | Mapping[Any, float] | None
"""A state id, a mapping from state ids to probabilities, or one probability for each state."""


def parse_id(cell: object) -> Id:
    text = unicodedata.normalize("NFC", str(cell)).strip()
    return int(match[1]) if (match := _INTEGER_PATTERN.fullmatch(text.replace("−", "-"))) else text


def encode_ids(columns: Outcomes) -> tuple[Outcomes, Ids]:
    """Return `columns` with each id replaced by its index in the sorted ids, and the sorted ids."""
    state_ids, (states, successors) = _factorise_columns(columns.state, columns.successor)
    action_ids, (actions,) = _factorise_columns(columns.action)
    outcomes = columns._replace(state=states, action=actions, successor=successors)
    _check_state_spellings(outcomes, state_ids)
    return outcomes, Ids(state_ids, action_ids)


def resolve_start(start: Any, state_ids: Sequence[Id]) -> ArrayLike:
    """Convert `start`, a `StartLike` in terms of `state_ids`, to the `start` argument of `TabularMDP`."""
    if start is None or np.ndim(start):
        return 0 if start is None else start
    indices_by_id = {state_id: index for index, state_id in enumerate(state_ids)}
    probabilities = np.zeros(len(state_ids))
    for state_id, probability in start.items() if isinstance(start, Mapping) else [(start, 1)]:
        index = indices_by_id.get(parsed_id := parse_id(state_id))
        is_fraction = isinstance(state_id, float) and isinstance(parsed_id, str) and _parse_decimal(parsed_id)
        if index is None or is_fraction:  # the float 1.1 may have been typed as 1.10
            index = _find_equal_number(state_id, state_ids)
        probabilities[index] += to_float_array("start", probability).sum()
    return probabilities


def _find_equal_number(start_id: object, state_ids: Sequence[Id]) -> int:
    """Return the index of the only id that has the numeric value of `start_id`, as 007 has that of 7."""
    number = _parse_decimal(str(start_id))
    indices = [index for index, state_id in enumerate(state_ids) if _parse_decimal(str(state_id)) == number]
    if number is None or not indices:
        raise make_unknown_name_error("start state", start_id, map(str, state_ids))
    if len(indices) > 1:
        matching_ids = format_list([state_ids[index] for index in indices])
        raise InputError(f"start={start_id!r} matches the states {matching_ids}. Pass one of them in quotation marks.")
    return indices[0]


def _factorise_columns(*columns: np.ndarray) -> tuple[list[Id], list[np.ndarray]]:
    """Return the sorted distinct ids of `columns`, and each column as indices into them."""
    ids_by_cell = {cell: parse_id(cell) for cell in set().union(*columns)}
    numbers_by_id = _parse_grouped_ids(set(ids_by_cell.values()))
    ids_by_cell = {cell: numbers_by_id.get(parsed_id, parsed_id) for cell, parsed_id in ids_by_cell.items()}
    sorted_ids = sorted(set(ids_by_cell.values()), key=_get_natural_sort_key)
    indices_by_id = {parsed_id: index for index, parsed_id in enumerate(sorted_ids)}
    indices_by_cell = {cell: indices_by_id[parsed_id] for cell, parsed_id in ids_by_cell.items()}
    return sorted_ids, [np.fromiter(map(indices_by_cell.get, column), np.int64) for column in columns]


def _parse_grouped_ids(ids: set[Id]) -> dict[Id, int]:
    """Return the integers that ids such as 1,000 denote, if all other ids are integers that need no separator."""
    text_ids = [parsed_id for parsed_id in ids if isinstance(parsed_id, str)]
    max_integer = max((abs(parsed_id) for parsed_id in ids if isinstance(parsed_id, int)), default=0)
    if not (10 <= max_integer < 1000 and all(map(_GROUPED_PATTERN.fullmatch, text_ids))):
        return {}
    numbers_by_id: dict[Id, int] = {text: int(_SEPARATOR_PATTERN.sub("", text)) for text in text_ids}
    return numbers_by_id if len(set(numbers_by_id.values())) == len(text_ids) else {}


def _check_state_spellings(outcomes: Outcomes, state_ids: list[Id]) -> None:
    """Raise `InputError` if two similar ids divide the rows of one state between them.

    A second spelling would silently add a terminal state, or move some actions to an unreachable state.
    """
    has_rows, is_successor = (
        np.bincount(column, minlength=len(state_ids)) > 0 for column in (outcomes.state, outcomes.successor)
    )
    if (has_rows & is_successor).all() or all(isinstance(state_id, int) for state_id in state_ids):
        return
    indices_by_key = defaultdict(list)
    for index, state_id in enumerate(state_ids):
        indices_by_key[_get_similarity_key(state_id)].append(index)
    row_order = outcomes.state.argsort()
    row_offsets = np.searchsorted(outcomes.state[row_order], np.arange(len(state_ids) + 1))

    def get_actions(state: int) -> set[int]:
        return set(outcomes.action[row_order[row_offsets[state] : row_offsets[state + 1]]].tolist())

    for key, indices in indices_by_key.items():
        if len(indices) == 1 or not has_rows[indices].any():
            continue
        main_index = max(indices, key=lambda index: (has_rows[index], is_successor[index]))
        for index in set(indices) - {main_index}:
            # Codes such as 0 and 00 are often distinct, so they are suspect only if each column has one spelling.
            if not has_rows[index] and not (isinstance(key, Decimal) and is_successor[main_index]):
                symptom = "has no rows"
            elif not is_successor[index] and get_actions(index).isdisjoint(get_actions(main_index)):
                symptom = "is never a next state"
            else:
                continue
            raise InputError(
                f"The state {state_ids[index]!r} {symptom}, and resembles {state_ids[main_index]!r}. "
                "Use one spelling for both, or rename one if they are different states."
            )


def _get_similarity_key(state_id: Id) -> Decimal | str:
    """Return a key that ignores case, character width, spacing, stray punctuation and the format of a number."""
    text = " ".join(unicodedata.normalize("NFKC", str(state_id)).casefold().strip(_STRAY_CHARACTERS).split())
    text = match[1] if (match := _WORD_PATTERN.fullmatch(text)) else text
    number = _parse_decimal(_SEPARATOR_PATTERN.sub("", text) if _GROUPED_PATTERN.fullmatch(text) else text)
    return text if number is None else number


def _parse_decimal(text: str) -> Decimal | None:
    return Decimal(text.replace(",", ".")) if _DECIMAL_PATTERN.fullmatch(text) else None


def _get_natural_sort_key(parsed_id: Id) -> tuple[Any, ...]:
    """Return a key that sorts numbers by value, and then names alphabetically, with s2 before s10."""
    if isinstance(parsed_id, int):
        return 0, parsed_id, ""
    if (number := _parse_decimal(parsed_id)) is not None:
        return 0, number, parsed_id
    return 1, re.sub(r"\d+", lambda digits: digits[0].zfill(20), parsed_id.casefold()), parsed_id
