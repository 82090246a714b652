"""The names of the five columns of a table file."""

import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from rpgrad.errors import InputError
from rpgrad.simulators.table_files.ids import parse_id

COLUMN_NAMES = ("idstatefrom", "idaction", "idstateto", "probability", "reward")
MODEL_COLUMN_NAME = "idoutcome"
MAX_HEADER_LINE_NUMBER = 1_000
_COLUMN_ALIASES = {"state": "idstatefrom", "action": "idaction", "nextstate": "idstateto"}


class Header(NamedTuple):
    """A candidate for the header row. The names of its columns are normalised."""

    line_number: int
    column_names: list[str]

    @property
    def missing_names(self) -> list[str]:
        return [name for name in COLUMN_NAMES if name not in self.column_names]

    def get_column_indices(self) -> list[int]:
        """Return the indices of `COLUMN_NAMES`, followed by that of `MODEL_COLUMN_NAME` if the header has it."""
        names = [*COLUMN_NAMES, *{MODEL_COLUMN_NAME}.intersection(self.column_names)]
        for name in names:
            if self.column_names.count(name) > 1:
                raise InputError(f"Line {self.line_number}: the header contains {name} twice.")
        return [self.column_names.index(name) for name in names]


def parse_header(line_number: int, cells: Sequence[object]) -> Header:
    """Convert `cells` to lower case, remove whitespace and punctuation, and resolve the aliases."""
    names = [re.sub(r"[\W_]", "", str(cell)).lower() for cell in cells]
    return Header(line_number, [_COLUMN_ALIASES.get(name, name) for name in names])


def make_missing_header_error(missing_names: Sequence[str]) -> InputError:
    return InputError(f"A table needs a header with {', '.join(COLUMN_NAMES)}. It lacks {', '.join(missing_names)}.")


def check_single_model(model_ids: Iterable[object]) -> None:
    if (model_count := len({parse_id(model_id) for model_id in set(model_ids)})) > 1:
        raise InputError(
            f"The column {MODEL_COLUMN_NAME} numbers {model_count} separate models, which cannot be merged. "
            "Keep the rows of one model."
        )
