"""The result of a command, and text formatting that several commands share."""

from typing import TYPE_CHECKING, Any, NamedTuple

from rpgrad.runs.terminal_text import escape_line

if TYPE_CHECKING:
    from rpgrad.estimate import Estimate


class CommandOutput(NamedTuple):
    """`data` is printed with `--json`, and `text` without it."""

    data: dict[str, Any]
    text: str
    exit_code: int = 0


def format_measure_lines(estimate: Estimate, label_prefix: str = "") -> list[str]:
    return [escape_line(f"{label}: {text}") for label, text in estimate.measure_rows(label_prefix)]
