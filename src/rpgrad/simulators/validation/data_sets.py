"""Find the unusual rows of the data that an env holds, which a few episodes from its beginning would not read."""

from collections.abc import Iterable
from itertools import islice
from typing import Any

import numpy as np

from rpgrad.simulators.variables import is_number

_MIN_DATA_LENGTH, _MAX_DATA_SIZE, _MAX_RECORD_COUNT, _MAX_EXTREMUM_COUNT = 32, 2**22, 10_000, 8
_MAX_RARE_FRACTION = 0.1


def find_extrema(sequences: list[Any]) -> list[int]:
    """Return the indices at which the numeric columns of the longest `sequences` have their extreme values."""
    tables = (table for sequence in sequences if len(table := _convert_to_table(sequence)) >= _MIN_DATA_LENGTH)
    columns = (column for table in sorted(tables, key=len, reverse=True) for column in table.T)
    indices = (int(index) for column in columns for index in (column.argmax(), column.argmin()) if index)
    return list(dict.fromkeys(islice(indices, 4 * _MAX_EXTREMUM_COUNT)))[:_MAX_EXTREMUM_COUNT]


def has_rare_rows(data: Any) -> bool:
    """Return whether `data` is an array, list, tuple or dict with a column that is constant apart from a few rows."""
    if type(data) not in (np.ndarray, list, tuple, dict) or getattr(data, "size", 0) > _MAX_DATA_SIZE:
        return False
    table = _convert_to_table(list(data.values()) if isinstance(data, dict) else data)[:, :_MAX_EXTREMUM_COUNT]
    if len(table) < _MIN_DATA_LENGTH or len(table) > len(data):
        return False
    fractions = (table != np.median(table, axis=0)).mean(axis=0)
    return bool(((fractions > 0) & (fractions < _MAX_RARE_FRACTION)).any())


def spread_rare_rows(data: Any) -> Any:
    """Return a copy of `data` in which a random half of the rows are replaced by extreme ones."""
    rows = list(data.values()) if isinstance(data, dict) else data
    rng, row_count = np.random.default_rng(0), len(rows)
    indices = np.where(
        rng.random(row_count) < 0.5, rng.choice(find_extrema([rows]) or [0], row_count), range(row_count)
    )
    if isinstance(data, np.ndarray):
        return data[indices]
    spread_rows = [rows[index] for index in indices]
    return dict(zip(data, spread_rows, strict=True)) if isinstance(data, dict) else type(data)(spread_rows)


def _convert_to_table(sequence: Any) -> np.ndarray:
    """Return the numbers of `sequence` with one row for each item, or for each index of an array's longest axis."""
    if isinstance(sequence, np.ndarray):
        if sequence.dtype.kind not in "biuf" or sequence.size < _MIN_DATA_LENGTH:
            return np.zeros((0, 0))
        rows = np.moveaxis(sequence, np.argmax(sequence.shape), 0)
        rows = rows[: _MAX_DATA_SIZE * len(rows) // rows.size]
        return rows.reshape(len(rows), rows.size // max(len(rows), 1))
    if len(sequence) < _MIN_DATA_LENGTH:
        return np.zeros((0, 0))
    if all(isinstance(item, int | float | np.number) for item in islice(sequence, _MAX_DATA_SIZE)):
        return np.fromiter(islice(sequence, _MAX_DATA_SIZE), float)[:, None]
    rows = [list(filter(is_number, _get_fields(record))) for record in islice(sequence, _MAX_RECORD_COUNT)]
    column_count = min(map(len, rows))
    return np.array([row[:column_count] for row in rows], float)


def _get_fields(record: Any) -> Iterable[Any]:
    record = getattr(record, "__dict__", record)
    if isinstance(record, dict):
        return record.values()
    return record[:_MAX_EXTREMUM_COUNT] if isinstance(record, tuple | list) or getattr(record, "ndim", 0) == 1 else ()
