"""The reader of five-column CSV files, including those that a spreadsheet exports."""

import csv
import json
import re
from collections.abc import Iterable, Iterator
from functools import partial
from io import TextIOWrapper
from itertools import chain, islice
from pathlib import Path
from typing import TYPE_CHECKING, TextIO

from rpgrad.envs.tabular import TabularMDP
from rpgrad.errors import InputError
from rpgrad.simulators.table_files.columns import (
    COLUMN_NAMES,
    MAX_HEADER_LINE_NUMBER,
    Header,
    make_missing_header_error,
    parse_header,
)
from rpgrad.simulators.table_files.ids import StartLike
from rpgrad.simulators.table_files.rows import Row, create_mdp_from_rows

if TYPE_CHECKING:
    from _csv import Reader

_MAX_FILE_BYTES = 500_000_000
_MAX_LINE_LENGTH = 100_000
# Spreadsheets write semicolons where the decimal separator is a comma, and commas only where it is a point.
_ASSUMED_SEPARATORS_BY_DELIMITER = {",": ".,", ";": "", "\t": ".", "|": ".", " ": "."}
_NUMBER_PATTERN = re.compile(r"\W*\d[\d\WeE]*")


def read_csv_table(path: Path, start: StartLike) -> TabularMDP:
    if (byte_count := path.stat().st_size) > _MAX_FILE_BYTES:
        raise InputError(
            f"The file has {byte_count:,} bytes, which exceeds the limit of {_MAX_FILE_BYTES:,} for text. "
            "Save the five columns as an .npz file."
        )
    try:
        with path.open("rb") as raw, TextIOWrapper(raw, json.detect_encoding(raw.peek()), newline="") as file:
            lines = _iter_lines(file)
            header, delimiter = _find_header(lines)
            rows = _iter_rows(lines, header, delimiter)
            return create_mdp_from_rows(header, rows, start, _ASSUMED_SEPARATORS_BY_DELIMITER[delimiter])
    except UnicodeError as error:
        raise InputError('This is not UTF-8 or UTF-16 text. In a spreadsheet, save it as "CSV UTF-8".') from error


def _iter_lines(file: TextIO) -> Iterator[str]:
    for line_number, line in enumerate(iter(partial(file.readline, _MAX_LINE_LENGTH + 1), ""), 1):
        if len(line) > _MAX_LINE_LENGTH:
            raise InputError(f"Line {line_number} exceeds the limit of {_MAX_LINE_LENGTH:,} characters.")
        yield line


def _find_header(lines: Iterator[str]) -> tuple[Header, str]:
    """Consume `lines` up to the first that some delimiter splits into a header, and return that and the delimiter."""
    fewest_missing_names = list(COLUMN_NAMES)
    for line_number, line in enumerate(islice(lines, MAX_HEADER_LINE_NUMBER), 1):
        if not re.search("state|action|probability|reward", line, re.IGNORECASE):
            continue  # splitting the lines of a wide matrix is slow
        for delimiter in _ASSUMED_SEPARATORS_BY_DELIMITER:
            header = parse_header(line_number, next(_create_reader([line], delimiter)))
            if not header.missing_names:
                return header, delimiter
            fewest_missing_names = min(fewest_missing_names, header.missing_names, key=len)
    raise make_missing_header_error(fewest_missing_names)


def _iter_rows(lines: Iterator[str], header: Header, delimiter: str) -> Iterator[Row]:
    column_count = max(index for index, name in enumerate(header.column_names) if name) + 1
    record_lines: list[str] = []  # a quoted cell may contain line breaks

    def iter_recorded_lines() -> Iterator[str]:
        for line in chain(lines, [""]):  # only an unclosed quotation mark joins the final "" to a record
            record_lines.append(line)
            yield line

    line_number = header.line_number + 1
    try:
        for cells in _create_reader(iter_recorded_lines(), delimiter):
            if len(record_lines) > 1 and (not record_lines[-1] or _count_outcome_lines(record_lines, delimiter) > 1):
                raise _make_quotation_error(line_number)
            if len(cells) > column_count and any(map(str.strip, cells[column_count:])):
                raise InputError(
                    f"Line {line_number} has more cells than the header. Quote any cell that contains {delimiter!r}."
                )
            yield line_number, cells
            line_number += len(record_lines)
            record_lines.clear()
    except csv.Error as error:  # the cell exceeds the size limit of the csv module
        raise _make_quotation_error(line_number) from error


def _count_outcome_lines(lines: list[str], delimiter: str) -> int:
    """Count the `lines` that have at least five cells and two numbers if quotation marks are ignored."""
    rows = (line.split(delimiter) for line in lines)
    return sum(
        len(cells) >= len(COLUMN_NAMES) and sum(bool(_NUMBER_PATTERN.fullmatch(cell)) for cell in cells) >= 2
        for cells in rows
    )


def _make_quotation_error(line_number: int) -> InputError:
    return InputError(
        f"Line {line_number}: a quotation mark is not closed in this row, so its cell would include the next rows. "
        'Remove it, or quote the cell and double the mark, as in """6 inch".'
    )


def _create_reader(lines: Iterable[str], delimiter: str) -> Reader:
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
