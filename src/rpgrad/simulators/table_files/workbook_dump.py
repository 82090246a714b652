"""A script that prints the non-empty rows of a workbook as JSON lines of [sheet name, row number, cells].

Its arguments are the path and, optionally, a sheet name. It runs in a child process, because a small workbook can
expand to gigabytes and calamine aborts the process if an allocation fails. It imports nothing from rpgrad.
"""

import sys
import zipfile
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import orjson
from python_calamine import CalamineError, CalamineSheet, CellError, SheetVisibleEnum, load_workbook

MAX_MEMORY_BYTES = 2_000_000_000
_MAX_EXPANDED_BYTES = 500_000_000
_MAX_CELL_COUNT = 30_000_000


def print_rows(path: str, sheet_name: str | None = None) -> None:
    if zipfile.is_zipfile(path):
        _check_archive(path)
    output_byte_count, is_ods = 0, path.lower().endswith(".ods")
    # Given a file object, calamine detects a misnamed format, but discards the cause of an error in an ODS file.
    with Path(path).open("rb") as file, load_workbook(path if is_ods else file) as workbook:
        if sheet_name not in (None, *workbook.sheet_names):
            sys.exit(f"Unknown sheet {sheet_name!r}. The sheets are {workbook.sheet_names}.")
        visible_names = [sheet.name for sheet in workbook.sheets_metadata if sheet.visible == SheetVisibleEnum.Visible]
        for name in visible_names if sheet_name is None else [sheet_name]:
            sheet = workbook.get_sheet_by_name(name, load_merged_cells=not is_ods)
            for row_number, cells in _iter_rows(sheet, has_merged_cells=not is_ods):
                line = orjson.dumps([name, row_number, cells], _format_cell, orjson.OPT_APPEND_NEWLINE)
                output_byte_count += sys.stdout.buffer.write(line)
                _check_expanded_size(output_byte_count)


def _check_archive(path: str) -> None:
    with zipfile.ZipFile(path) as archive:
        _check_expanded_size(sum(member.file_size for member in archive.infolist()))
        # A library that cannot calculate formulas stores 0 as each result, and requests a calculation on opening.
        if "xl/workbook.xml" in archive.namelist() and b'fullCalcOnLoad="1"' in archive.read("xl/workbook.xml"):
            sheet_members = (name for name in archive.namelist() if name.startswith("xl/worksheets/"))
            if any(b"</f><v>0</v>" in archive.read(name) for name in sheet_members):
                sys.exit("The workbook's formulas have not been calculated. Open it in a spreadsheet, and save it.")


def _check_expanded_size(byte_count: int) -> None:
    if byte_count > _MAX_EXPANDED_BYTES:
        sys.exit(f"The workbook expands to more than the limit of {_MAX_EXPANDED_BYTES:,} bytes. Save it as CSV.")


def _iter_rows(sheet: CalamineSheet, has_merged_cells: bool) -> Iterator[tuple[int, list[Any]]]:
    """Yield the number and the cells of each non-empty row. A merged cell is repeated in each row that it spans."""
    if sheet.start is None or sheet.end is None:
        return
    if (sheet.end[0] + 1) * sheet.width > _MAX_CELL_COUNT:
        sys.exit(
            f"The sheet {sheet.name!r} extends to row {sheet.end[0] + 1:,} and column {sheet.end[1] + 1:,}, which "
            f"exceeds the limit of {_MAX_CELL_COUNT:,} cells. Delete the cells outside the table."
        )
    merged_ranges_by_row = defaultdict(list)
    for (first_row, column), (last_row, _) in sheet.merged_cell_ranges if has_merged_cells else ():
        if sheet.start[1] <= column <= sheet.end[1]:
            merged_ranges_by_row[first_row].append((column - sheet.start[1], last_row))
    merged_cells: list[tuple[int, int, Any]] = []
    # `iter_rows` starts at the first row of the sheet, but at the first column that has a value.
    for row_index, cells in enumerate(sheet.iter_rows(preserve_errors=True)):
        merged_cells = [merged_cell for merged_cell in merged_cells if merged_cell[1] >= row_index]
        merged_cells += [(index, last_row, cells[index]) for index, last_row in merged_ranges_by_row.get(row_index, ())]
        if cells.count("") < len(cells):
            for index, _, value in merged_cells:
                cells[index] = value
            yield row_index + 1, cells


def _format_cell(value: object) -> str:
    return value.value if isinstance(value, CellError) else str(value)


if __name__ == "__main__":
    if sys.platform == "linux":
        import resource

        soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_DATA)
        if not 0 <= soft_limit <= MAX_MEMORY_BYTES:
            resource.setrlimit(resource.RLIMIT_DATA, (MAX_MEMORY_BYTES, hard_limit))
    try:
        print_rows(*sys.argv[1:])
    except (CalamineError, OSError, zipfile.BadZipFile) as error:
        sys.exit(f"This cannot be read as a workbook: {str(error)!r}.")
