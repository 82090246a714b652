import sys
import zipfile

import pytest
import xlsxwriter

from rpgrad.errors import InputError
from rpgrad.exact.solve import solve
from rpgrad.simulators.table_files import read_table

HEADER = ["State", "Action", "Next state", "Probability", "Reward"]
ROWS = [["00", "run", "00", 0.125, 1.234], ["00", "run", 7, 0.875, 1.234], ["00", "rest", "00", 1, -1e-7]]
EXPECTED_VALUE = 1.234 / (1 - 0.5 * 0.125)


@pytest.fixture
def write_xlsx(tmp_path):
    def write_sheets(sheets, edit_sheet=lambda sheet: None, offset=0):
        """Write the rows of each sheet, starting `offset` rows and columns from A1, and edit the last sheet."""
        with xlsxwriter.Workbook(tmp_path / "table.xlsx") as workbook:
            for name, rows in sheets.items():
                sheet = workbook.add_worksheet(name)
                for row_index, cells in enumerate(rows, offset):
                    sheet.write_row(row_index, offset, cells)
            edit_sheet(sheet)
        return tmp_path / "table.xlsx"

    return write_sheets


def write_ods(path, rows, row_repeat_count=1, column_repeat_count=1):
    def format_cell(value):
        attributes = f'table:number-columns-repeated="{column_repeat_count}" office:value-type'
        if isinstance(value, str):
            return f'<table:table-cell {attributes}="string"><text:p>{value}</text:p></table:table-cell>'
        return f'<table:table-cell {attributes}="float" office:value="{value}"/>'

    start_tag = f'<table:table-row table:number-rows-repeated="{row_repeat_count}">'
    body = "".join(f"{start_tag}{''.join(map(format_cell, cells))}</table:table-row>" for cells in rows)
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        archive.writestr("META-INF/manifest.xml", "<manifest:manifest/>")
        archive.writestr("content.xml", f'<document><table:table table:name="Pump">{body}</table:table></document>')
    return path


def test_table_is_found_among_notes_titles_and_totals(write_xlsx):
    rows = [["Pump"], [], HEADER, ["", "", "", "-", "EUR"], *ROWS, ["Total", "", "", 2, 2.468]]
    solution = solve(write_xlsx({"Notes": [["Rewards are in EUR"]], "Empty": [], "Pump": rows}, offset=2), 0.5)
    assert (solution.ids.states, solution.value) == (["00", 7], pytest.approx(EXPECTED_VALUE))


def test_ods_has_the_same_solution(tmp_path):
    assert solve(write_ods(tmp_path / "table.ods", [HEADER, *ROWS]), 0.5).value == pytest.approx(EXPECTED_VALUE)


def test_merged_cell_applies_to_each_of_its_rows(write_xlsx):
    rows = [HEADER, ROWS[0], *(["", *cells[1:]] for cells in ROWS[1:])]
    path = write_xlsx({"Pump": rows}, lambda sheet: sheet.merge_range("C4:C6", "00"), offset=2)
    assert solve(path, 0.5).value == pytest.approx(EXPECTED_VALUE)


def test_numeric_cells_do_not_determine_the_separator_of_text_cells(write_xlsx):
    path = write_xlsx({"Pump": [HEADER, ROWS[0], ["00", "run", 7, "0,875", "1,234"]]})
    assert solve(path, 0.5).value == pytest.approx(EXPECTED_VALUE)
    with pytest.raises(InputError, match=r"Line 3.*decimals or thousands"):
        read_table(write_xlsx({"Pump": [HEADER, ROWS[0], ["00", "run", 7, 0.875, "1.234"]]}))


def test_several_visible_tables_require_the_sheet_argument(write_xlsx):
    sheets = {"New": [HEADER, *ROWS], "Old": [HEADER, [0, 0, 0, 1, 5]]}
    path = write_xlsx(sheets)
    with pytest.raises(InputError, match=r"'New', 'Old'.* argument sheet"):
        read_table(path)
    with pytest.raises(InputError, match="Unknown sheet 'Older'"):
        read_table(path, sheet="Older")
    assert solve(path, 0.5, {"sheet": "Old"}).value == pytest.approx(10)
    assert solve(write_xlsx(sheets, lambda sheet: sheet.hide()), 0.5).value == pytest.approx(EXPECTED_VALUE)


@pytest.mark.parametrize(
    ("edit_sheet", "message"),
    [
        (lambda sheet: sheet.write_formula("G6", "=1/0", None, "#DIV/0!"), "Line 6: the reward '#DIV/0!'"),
        (lambda sheet: sheet.write_formula("G6", "=1+1"), "formulas have not been calculated"),
        (lambda sheet: sheet.write("G6", True), "Line 6: the reward 'True'"),
        (lambda sheet: sheet.write("G3", "Cost"), "lacks reward"),
        (lambda sheet: sheet.write("XFD1048576", "x"), "limit"),
    ],
)
def test_invalid_workbook_error_names_the_cause(write_xlsx, edit_sheet, message):
    with pytest.raises(InputError, match=f"table.xlsx: .*{message}"):
        read_table(write_xlsx({"Pump": [HEADER, *ROWS]}, edit_sheet, offset=2))


def test_corrupt_and_oversized_archives_are_rejected(tmp_path):
    (tmp_path / "text.xls").write_text(",".join(HEADER))
    with pytest.raises(InputError, match="cannot be read as a workbook"):
        read_table(tmp_path / "text.xls")
    with zipfile.ZipFile(tmp_path / "large.xlsx", "w") as archive:
        archive.writestr("xl/worksheets/sheet1.xml", b"")
        archive.getinfo("xl/worksheets/sheet1.xml").file_size = 10**9
    with pytest.raises(InputError, match="expands to more than the limit"):
        read_table(tmp_path / "large.xlsx")


@pytest.mark.skipif(sys.platform != "linux", reason="the memory limit is an rlimit")
def test_allocation_failure_in_the_reader_is_an_input_error(tmp_path):
    with pytest.raises(InputError, match="memory limit"):
        read_table(write_ods(tmp_path / "table.ods", [[1]], row_repeat_count=1_000_000, column_repeat_count=90))
