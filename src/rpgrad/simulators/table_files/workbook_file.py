"""The reader of five-column tables in Excel and OpenDocument workbooks."""

import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import IO, Any

import orjson

from rpgrad.envs.tabular import TabularMDP
from rpgrad.errors import InputError
from rpgrad.simulators.table_files import workbook_dump
from rpgrad.simulators.table_files.columns import (
    COLUMN_NAMES,
    MAX_HEADER_LINE_NUMBER,
    Header,
    make_missing_header_error,
    parse_header,
)
from rpgrad.simulators.table_files.ids import StartLike
from rpgrad.simulators.table_files.rows import Row, create_mdp_from_rows

WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".ods")


def read_workbook_table(path: Path, start: StartLike, sheet_name: str | None) -> TabularMDP:
    with tempfile.TemporaryFile() as dump:
        _dump_workbook(path, sheet_name, dump)
        sheet_name, header = _find_header(dump)
        return create_mdp_from_rows(header, _iter_rows(dump, sheet_name, header), start, assumed_separators="")


def _dump_workbook(path: Path, sheet_name: str | None, dump: IO[bytes]) -> None:
    sheet_arguments = [] if sheet_name is None else [str(sheet_name)]
    command = [sys.executable, "-P", workbook_dump.__file__, path, *sheet_arguments]
    result = subprocess.run(command, stdout=dump, stderr=subprocess.PIPE, errors="replace", check=False)
    message = result.stderr.strip().rpartition("\n")[2]
    if result.returncode == -signal.SIGABRT or message == "MemoryError":
        raise InputError(
            f"Reading the workbook exceeds the memory limit of {workbook_dump.MAX_MEMORY_BYTES:,} bytes. "
            "Delete the cells outside the table, or save it as CSV."
        )
    if result.returncode:
        raise InputError(message or f"The workbook reader exited with the code {result.returncode}.")


def _iter_sheets(dump: IO[bytes]) -> Iterator[tuple[str, Iterator[list[Any]]]]:
    dump.seek(0)
    return groupby(map(orjson.loads, dump), itemgetter(0))


def _find_header(dump: IO[bytes]) -> tuple[str, Header]:
    """Return the name and the header of the only sheet that has a header."""
    headers_by_sheet, fewest_missing_names = {}, list(COLUMN_NAMES)
    for sheet_name, rows in _iter_sheets(dump):
        for _, row_number, cells in rows:
            if row_number > MAX_HEADER_LINE_NUMBER:
                break
            if not (header := parse_header(row_number, cells)).missing_names:
                headers_by_sheet[sheet_name] = header
                break
            fewest_missing_names = min(fewest_missing_names, header.missing_names, key=len)
    if not headers_by_sheet:
        raise make_missing_header_error(fewest_missing_names)
    if len(headers_by_sheet) > 1:
        raise InputError(f"The sheets {list(headers_by_sheet)} each hold a table. Set the env argument sheet to one.")
    return headers_by_sheet.popitem()


def _iter_rows(dump: IO[bytes], sheet_name: str, header: Header) -> Iterator[Row]:
    numeric_indices = [header.column_names.index(name) for name in ("probability", "reward")]
    rows = next(rows for name, rows in _iter_sheets(dump) if name == sheet_name)
    for _, row_number, cells in rows:
        if row_number > header.line_number:
            texts = [str(int(cell) if isinstance(cell, float) and cell.is_integer() else cell) for cell in cells]
            for index in numeric_indices:
                if isinstance(cells[index], float):
                    texts[index] = _format_without_separator(cells[index])
            yield row_number, texts


def _format_without_separator(number: float) -> str:
    """Return 1234e-3 for 1.234, so that a numeric cell implies nothing about the separators in text cells."""
    mantissa, _, exponent = repr(number).partition("e")
    integer_digits, _, decimal_digits = mantissa.partition(".")
    return f"{integer_digits}{decimal_digits}e{int(exponent or 0) - len(decimal_digits)}"
