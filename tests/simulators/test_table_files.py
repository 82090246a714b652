import io
import zipfile

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse

from rpgrad.errors import InputError
from rpgrad.exact.solve import solve
from rpgrad.simulators.table_files import read_table

HEADER = "idstatefrom,idaction,idstateto,probability,reward\n"
ROWS = "0,0,0,0.25,-1.5\n0,0,1,0.75,1234.5\n0,1,2,1,3\n1,0,0,1,2\n"
CANONICAL_CSV = HEADER + ROWS
FIRST_STATE_VALUE = (925.5 + 0.5 * 0.75 * 2) / (1 - 0.5 * 0.25 - 0.25 * 0.75)
EXPECTED_VALUES = [FIRST_STATE_VALUE, 2 + 0.5 * FIRST_STATE_VALUE, 0]


@pytest.fixture
def read_csv(tmp_path):
    def write_and_read(text, encoding="utf-8", **arguments):
        (tmp_path / "table.csv").write_bytes(text.encode(encoding))
        return read_table(tmp_path / "table.csv", **arguments)

    return write_and_read


@pytest.fixture
def read_npz(tmp_path):
    def write_and_read(arrays, **arguments):
        np.savez(tmp_path / "table.npz", **arrays)
        return read_table(tmp_path / "table.npz", **arguments)

    return write_and_read


CSV_VARIANTS = {
    "canonical": CANONICAL_CSV,
    "byte-order mark": "\ufeff" + CANONICAL_CSV.replace("\n", "\r\n"),
    "decimal commas": CANONICAL_CSV.replace(",", ";").replace(".", ","),
    "semicolons": CANONICAL_CSV.replace(",", ";"),
    "tabs": CANONICAL_CSV.replace(",", "\t"),
    "tabs and decimal commas": CANONICAL_CSV.replace(",", "\t").replace(".", ","),
    "title": 'Pumps; 2" model,,,,\n\n' + CANONICAL_CSV,
    "empty rows": CANONICAL_CSV.replace("\n", "\n,,,,\n\n"),
    "header": ' ID State From , "IdAction",id_state_to,PROBABILITY,Reward\n' + ROWS,
    "plain header": "state,action,next state,probability,reward\n" + ROWS,
    "column order": "\n".join(",".join(line.split(",")[::-1]) for line in CANONICAL_CSV.splitlines()),
    "row order": HEADER + "".join(ROWS.splitlines(keepends=True)[::-1]),
    "extra column": "note," + CANONICAL_CSV.replace("\n", "\nok,"),
    "one model": "idoutcome," + CANONICAL_CSV.strip().replace("\n", "\n0,"),
    "ids from 1": HEADER + "1,1,1,.25,-1.5\n1,1,2.0,.75,1234.5\n1,2,10,1,3\n2,1,1,1,2\n",
    "names": HEADER + "s1,go,s1,.25,-1.5\ns1,go,s2,.75,1234.5\ns1,quit,s10,1,3\ns2,go,s1,1,2\n",
    "accents": HEADER + "0,é,0,.25,-1.5\n0,e\u0301,1,.75,1234.5\n0,ü,2,1,3\n1,é,0,1,2\n",
    "formats": HEADER + '0,0,0,25%,($1.50)\n0,0,1,3/4,"$1,234.50"\n0,1,2,100%,3\n1,0,0,1,2\n',
    "thousands": CANONICAL_CSV.replace(",", ";").replace(".", ",").replace("1234", "1.234").replace("-", "−"),
    "spaced thousands": CANONICAL_CSV.replace(",", ";").replace(".", ",").replace("1234,5", "1\u00a0234,5 €"),
    "units row": HEADER + ",,,(0 to 1),EUR\n" + ROWS,
    "units in every column": HEADER + "id,id,id,-,1000 $\n" + ROWS,
    "totals row": CANONICAL_CSV + "Gesamt,,,3,1238\n",
    "totals of every column": CANONICAL_CSV + "Total,2,3,3,1238\n",
    "totals with dashes": CANONICAL_CSV + "Total,-,-,1,30\n",
    "subtotals": CANONICAL_CSV.replace("0,1,2,", "0 Total,,,1,1233\n0,1,2,") + ",,,3,1238\n",
    "repeated header and footer": CANONICAL_CSV.replace("0,1,2,", HEADER + "0,1,2,") + "Source: ERP\n",
    "inch marks": "note," + CANONICAL_CSV.strip().replace("\n", '\n6" valve,'),
    "note with line break": "note," + CANONICAL_CSV.strip().replace("\n", '\n"a, b,\nc, ""d"", e, f, g",'),
    "duplicate rows": CANONICAL_CSV.replace("1,0,0,1,2", "1,0,0,0.2,10\n1,0,0,0.8,0"),
}


@pytest.mark.parametrize("text", CSV_VARIANTS.values(), ids=CSV_VARIANTS)
def test_every_csv_variant_has_the_same_solution(read_csv, text):
    mdp = read_csv(text)
    assert solve(mdp, 0.5).values == pytest.approx(EXPECTED_VALUES)
    assert mdp.allowed[:2].tolist() == [[True, True], [True, False]]
    assert (mdp.terminal.tolist(), mdp.start.tolist()) == ([False, False, True], [1, 0, 0])


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_utf16_file_is_decoded(read_csv, encoding):
    mdp = read_csv("\ufeff" + CSV_VARIANTS["accents"].replace(",", "\t").replace("\n", "\r\n"), encoding)
    assert (solve(mdp, 0.5).values.tolist(), mdp.ids.actions) == (pytest.approx(EXPECTED_VALUES), ["é", "ü"])


@pytest.mark.parametrize(
    "state_ids", [[0, "00"], ["01", 1], [1, "1,0"], ["1.1", "1.10"], [1, "1.000"], ["X  O", "X O"], ["S", "s"]]
)
def test_distinct_ids_are_not_merged(read_csv, state_ids):
    mdp = read_csv(HEADER + "".join(f'"{state}",wait,"{state}",1,{index}\n' for index, state in enumerate(state_ids)))
    assert dict(zip(mdp.ids.states, mdp.mean_rewards[:, 0], strict=True)) == {state_ids[0]: 0, state_ids[1]: 1}


def test_zero_padded_ids_are_ordered_and_selected_by_value(read_csv):
    mdp = read_csv(HEADER + "10,go,09,1,1\n09,go,10,1,1\n08,go,09,1,1\n", start=9)
    assert (mdp.ids.states, mdp.start.tolist()) == (["08", "09", 10], [0, 1, 0])


@pytest.mark.parametrize("separator", [",", ".", "\u00a0"])
def test_integer_ids_may_have_thousands_separators(read_csv, separator):
    assert read_csv(HEADER + f'999,go,"1{separator}000",1,1').ids.states == [999, 1000]


def test_float_start_that_matches_two_ids_is_rejected(read_csv):
    text = HEADER + "1.1,go,1.10,1,1\n1.10,go,1.1,1,1\n"
    assert read_csv(text, start="1.10").start.tolist() == [0, 1]
    with pytest.raises(InputError, match="matches the states"):
        read_csv(text, start=1.10)


def test_start_terminal_states_and_skipped_lines_are_logged_with_escapes(read_csv, caplog):
    read_csv(HEADER + "new,run,\x1b[31mgone,1,1\nTotal,,,1,1\n", start="new")
    assert caplog.messages == [
        "Skipped the lines that hold no outcome, such as units or totals: 3.",
        r"'table.csv' starts in state 'new'. Terminal states (1): '\x1b[31mgone'.",
    ]


def test_tilde_is_expanded(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "table.csv").write_text(CANONICAL_CSV)
    assert solve(read_table("~/table.csv"), 0.5).values == pytest.approx(EXPECTED_VALUES)
    assert solve("~/table.csv", 0.5).values == pytest.approx(EXPECTED_VALUES)


def test_oversized_file_is_rejected_before_it_is_read(tmp_path):
    with (tmp_path / "large.csv").open("wb") as file:
        file.truncate(10**9)
    with pytest.raises(InputError, match="limit of 500,000,000"):
        read_table(tmp_path / "large.csv")
    with zipfile.ZipFile(tmp_path / "large.npz", "w") as archive:
        archive.writestr("transitions.npy", b"")
        archive.getinfo("transitions.npy").file_size = 10**10
    with pytest.raises(InputError, match="limit of 4,000,000,000"):
        read_table(tmp_path / "large.npz")


def test_ids_are_preserved_and_select_the_initial_state(read_csv):
    mdp = read_csv(CSV_VARIANTS["names"], start="s2")
    assert (mdp.ids.states, mdp.ids.actions) == (["s1", "s2", "s10"], ["go", "quit"])
    assert mdp.start.tolist() == [0, 1, 0]
    assert read_csv(CSV_VARIANTS["ids from 1"], start={"1": 0.25, 10: 0.75}).start.tolist() == [0.25, 0, 0.75]
    with pytest.raises(InputError, match="start state 0"):
        read_csv(CSV_VARIANTS["ids from 1"], start=0)


@settings(derandomize=True, max_examples=30, deadline=None)
@given(st.lists(st.integers(1, 50), min_size=2, max_size=5), st.integers(2, 8))
def test_rounded_probabilities_are_normalised(tmp_path_factory, weights, decimals):
    exact = np.array(weights) / sum(weights)
    path = tmp_path_factory.getbasetemp() / "rounded.csv"
    rounded = np.floor(exact * 10**decimals + 0.5 + 1e-9) / 10**decimals  # ties round up, as in a spreadsheet
    path.write_text(
        HEADER + "".join(f"0,0,{state},{probability},{state}\n" for state, probability in enumerate(rounded))
    )
    assert read_table(path).mean_rewards[0, 0] == pytest.approx(np.average(range(len(exact)), weights=rounded))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CANONICAL_CSV.replace("0.25", "0.24"), "state 0, action 0 sum to 0.99,"),
        (HEADER + "a,b,a,0.3,0\na,b,c,0.3,0\na,b,d,0.3,0", "state 'a', action 'b' sum to 0.9,"),
        (CANONICAL_CSV.replace("0.25", "25"), "Line 2: the probability"),
        (CANONICAL_CSV + ROWS, "sum to 2,"),
        (CANONICAL_CSV.replace("0.25", "-0.25"), "Line 2: the probability"),
        ("Title\n\n" + CANONICAL_CSV.replace("0.75", ""), "Line 5: the probability is empty"),
        (CANONICAL_CSV.replace(",3\n", "\n"), "Line 4: the reward is empty"),
        (CANONICAL_CSV.replace("-1.5", "#N/A"), "Line 2: the reward '#N/A' is not a number"),
        (CANONICAL_CSV.replace("-1.5", "nan"), "Line 2: the reward must be finite"),
        (CANONICAL_CSV.replace("-1.5", "-1,5"), "Line 2 has more cells"),
        (CANONICAL_CSV.replace("-1.5", '"-1,5"'), "mixed.*line 2"),
        (HEADER.replace(",", ";") + "0;0;0;1;1.234", "Line 2.*decimals or thousands"),
        (CANONICAL_CSV.replace("reward", "cost"), "lacks reward"),
        (CANONICAL_CSV.replace("reward", "reward,Reward"), "reward twice"),
        ("idoutcome," + HEADER + "0,0,0,0,1,1\n1,0,0,0,1,2", "idoutcome numbers 2"),
        (HEADER + "low,go,Low,1,1", "'Low' has no rows"),
        (HEADER + 'low,go,low",1,1', """'low"' has no rows, and resembles 'low'"""),
        (HEADER + "low,go,low,1,1\nLow,wait,low,1,2", "'Low' is never a next state"),
        (HEADER + "1,go,02,1,1\n2,go,01,1,1", "'01' has no rows, and resembles 1"),
        (HEADER + '1000,go,"1,000",1,1', "'1,000' has no rows"),
        (CANONICAL_CSV.replace("-1.5", "10 20"), "Line 2: the reward '10 20' is not a number"),
        (CANONICAL_CSV.replace("-1.5", "10$20"), "Line 2: the reward"),
        (CANONICAL_CSV.replace("-1.5", "10_20"), "Line 2: the reward"),
        (CANONICAL_CSV.replace("0.25,-1.5", "tbd,tbd"), "Line 2: the probability 'tbd'"),
        (CANONICAL_CSV + "1,1", "Line 6: the idstateto is empty"),
        (CANONICAL_CSV + "5,1,5,100,1", "Line 6: the probability"),
        (CANONICAL_CSV.replace("0,1,2,", ",,2,"), "Line 4: the idstatefrom is empty"),
        ("note," + CANONICAL_CSV.strip().replace("\n", '\n",'), "Line 2: a quotation mark"),
        ("note," + HEADER + ',0,0,0,1,1\n"6 inch,0,1,0,1,5', "Line 3: a quotation mark"),
        (HEADER.strip() + ',note\n0,0,0,1,1,"\n0,1,0,1,5,"\n', "Line 2: a quotation mark"),
        pytest.param(HEADER + '"' + ROWS * 3_000, "Line 2: a quotation mark", id="long quotation"),
        pytest.param(HEADER + "0," * 60_000, "Line 2 exceeds the limit", id="long line"),
        (HEADER, "no rows"),
        ("", "needs a header"),
    ],
)
def test_invalid_table_error_names_the_line_or_state(read_csv, text, message):
    with pytest.raises(InputError, match=f"table.csv: .*{message}"):
        read_csv(text)


def test_unreadable_files_raise_input_error(read_csv, tmp_path):
    with pytest.raises(InputError, match="CSV UTF-8"):
        read_csv(CSV_VARIANTS["names"].replace("go", "été"), "cp1252")
    with pytest.raises(InputError, match="Cannot read"):
        read_table(tmp_path / "missing.csv")
    (tmp_path / "text.npz").write_text(CANONICAL_CSV)
    with pytest.raises(InputError, match=r"not an \.npz"):
        read_table(tmp_path / "text.npz")


TRANSITIONS = np.array([[[0.25, 0.75, 0], [0, 0, 1]], [[1, 0, 0], [0, 0, 0]], [[0, 0, 0], [0, 0, 0]]])
REWARDS = np.array([[925.5, 3], [2, 0], [0, 0]])
COLUMNS = dict(zip(HEADER.strip().split(","), np.loadtxt(ROWS.split(), delimiter=",").T, strict=True))


@pytest.mark.parametrize(
    "arrays",
    [
        {"transitions": TRANSITIONS, "rewards": REWARDS},
        {"P": TRANSITIONS.swapaxes(0, 1), "R": REWARDS},
        {"P": TRANSITIONS.swapaxes(0, 1), "R": np.repeat(REWARDS.T[..., None], 3, axis=2)},
        {"Q": TRANSITIONS, "R": np.where(REWARDS == 0, -np.inf, REWARDS), "terminal": [2]},
        {"transitions": TRANSITIONS, "rewards": REWARDS + (REWARDS == 0), "allowed": REWARDS != 0},
        COLUMNS,
    ],
)
def test_every_npz_layout_has_the_same_solution(read_npz, arrays):
    assert solve(read_npz(arrays | {"start": 1}), 0.5).value == pytest.approx(EXPECTED_VALUES[1])


def convert_to_npz_arrays(matrix):
    sparse.save_npz(buffer := io.BytesIO(), matrix)
    buffer.seek(0)
    return dict(np.load(buffer))


@pytest.mark.parametrize(
    ("matrix", "first_axis"),
    [
        (sparse.csr_array(TRANSITIONS.reshape(-1, 3)), "state"),
        (sparse.csc_matrix(np.vstack(TRANSITIONS.swapaxes(0, 1))), "action"),
        (sparse.coo_array(TRANSITIONS), None),
    ],
)
def test_sparse_npz_has_the_same_solution(read_npz, matrix, first_axis):
    arrays = convert_to_npz_arrays(matrix)
    for mdp in (
        read_npz(arrays | {"rewards": REWARDS}, first_axis=first_axis),
        read_npz(arrays, first_axis=first_axis, rewards=REWARDS.tolist()),
    ):
        assert solve(mdp, 0.5).values == pytest.approx(EXPECTED_VALUES)


def test_incomplete_or_corrupt_sparse_npz_is_rejected(read_npz):
    arrays = convert_to_npz_arrays(sparse.csr_array(TRANSITIONS.reshape(-1, 3)))
    with pytest.raises(InputError, match="no rewards"):
        read_npz(arrays)
    with pytest.raises(InputError, match="first_axis"):
        read_npz(arrays, rewards=REWARDS)
    with pytest.raises(InputError, match="sparse matrix is invalid"):
        read_npz(arrays | {"indices": arrays["indices"] + 10}, rewards=REWARDS, first_axis="state")


def test_npz_state_with_only_infinite_costs_is_rejected(read_npz):
    with pytest.raises(InputError, match="state 2"):
        read_npz({"Q": TRANSITIONS, "R": np.where(REWARDS == 0, -np.inf, REWARDS)})


def test_ambiguous_transition_shape_requires_first_axis(read_npz):
    arrays = {"P": [[[1, 0], [0, 1]], [[1, 0], [0, 1]]], "R": [0, 1]}
    with pytest.raises(InputError, match="first_axis"):
        read_npz(arrays)
    assert solve(read_npz(arrays, first_axis="state"), 0.5).value == pytest.approx(1)
    assert solve(read_npz(arrays | {"first_axis": "action"}), 0.5).value == 0


def test_pickled_arrays_are_never_loaded(read_npz):
    with pytest.raises(InputError, match="plain arrays"):
        read_npz({"P": np.array([{}], object), "R": REWARDS})
