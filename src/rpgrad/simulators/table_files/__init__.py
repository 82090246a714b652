"""Readers of tabular MDPs from five-column CSV files and workbooks, and from NumPy .npz files."""

import logging
import os
import stat
from pathlib import Path

from numpy.typing import ArrayLike

from rpgrad.envs.tabular import TabularMDP
from rpgrad.errors import InputError
from rpgrad.simulators.table_files.csv_file import read_csv_table
from rpgrad.simulators.table_files.ids import StartLike
from rpgrad.simulators.table_files.npz_file import read_npz_table
from rpgrad.simulators.table_files.workbook_file import WORKBOOK_SUFFIXES, read_workbook_table
from rpgrad.type_aliases import StrPath

log = logging.getLogger(__name__)


def read_table(
    path: StrPath,
    start: StartLike = None,
    first_axis: str | None = None,
    *,
    sheet: str | None = None,
    rewards: ArrayLike | None = None,
) -> TabularMDP:
    """Read a tabular MDP from a file, and log its start and terminal states.

    Args:
        path: An .npz file, or a text file or workbook with the columns idstatefrom, idaction, idstateto,
            probability and reward.
        start: A state id, or a mapping from state ids to probabilities. By default, the lowest id.
        first_axis: "state" or "action", for an .npz file in which the shape of the transitions is ambiguous.
        sheet: The name of the sheet, for a workbook that holds several tables.
        rewards: The rewards, for an .npz file that holds only transitions, as `scipy.sparse.save_npz` writes it.
    """
    path = Path(os.path.expanduser(path))  # noqa: PTH111 (Path raises for a file name such as ~old.csv)
    is_npz, is_workbook = path.suffix.lower() == ".npz", path.suffix.lower() in WORKBOOK_SUFFIXES
    try:
        if not is_npz and (first_axis is not None or rewards is not None):
            raise InputError("first_axis and rewards are valid only for .npz files.")
        if not is_workbook and sheet is not None:
            raise InputError(f"sheet={sheet!r} is valid only for workbooks.")
        if not stat.S_ISREG(path.stat().st_mode):
            raise InputError("This is not a regular file.")
        if is_npz:
            mdp = read_npz_table(path, start, first_axis, rewards)
        else:
            mdp = read_workbook_table(path, start, sheet) if is_workbook else read_csv_table(path, start)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror or error}.") from error
    except MemoryError as error:
        raise InputError(f"{path.name}: The table does not fit in memory. {error}".strip()) from error
    except InputError as error:
        raise InputError(f"{path.name}: {error}") from error
    # Both are implicit in a file, where a misspelt id changes them, so they are shown at the default log level.
    log.warning(
        "%r starts in %s. %s.", path.name, mdp.ids.format_start(mdp.start), mdp.ids.format_terminal(mdp.terminal)
    )
    return mdp
