"""A parser for numbers in spreadsheet formats, such as 0,25 or 25% or 1/4, and 1.234,5 or ($1,234.50)."""

import contextlib
import functools
import re

import numpy as np
from jaxtyping import Bool, Float, Int, Shaped

from rpgrad.envs.tabular import PROBABILITY_TOLERANCE
from rpgrad.errors import InputError

type LineNumbers = Int[np.ndarray, " row"]
type _TextColumn = Shaped[np.ndarray, " row"]
type _FloatColumn = Float[np.ndarray, " row"]

_PADDING_PATTERN = re.compile(r"[\s'’$€£¥]")
_DIGIT_SPAN_PATTERN = re.compile(r"(\D*)(.*\d)(\D*)", re.DOTALL)
_SPACED_GROUPS_PATTERN = re.compile(r"[1-9]\d{0,2}(?:[ \u00a0\u202f\u2009'’]\d{3})+(?:[.,]\d+)?")
_ACCOUNTING_ZERO_PATTERN = re.compile(r"[$€£¥]\s*-|-\s*[$€£¥]")
_AMBIGUOUS_PATTERN = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")  # a decimal or a thousands separator
_GROUPED_PATTERN = re.compile(r"[+-]?[1-9]\d{0,2}([.,])\d{3}(?:\1\d{3})*(?:(?!\1)[.,]\d*)?")
_FRACTION_PATTERN = re.compile(r"([+-]?\d+) */ *(\d+)")
_OTHER_SEPARATOR = {".": ",", ",": "."}


def parse_numeric_columns(
    probabilities: _TextColumn, rewards: _TextColumn, line_numbers: LineNumbers, assumed_separators: str
) -> tuple[_FloatColumn, _FloatColumn]:
    """Parse `probabilities` and `rewards` as floats, with one decimal separator that is inferred from their cells.

    If no cell determines it, 1.234 and 1,234 are read as in English where their separator is in
    `assumed_separators`, and are otherwise rejected.
    """
    is_point_decimal = "." in assumed_separators or _contains(probabilities, ".") or not _contains(rewards, ".")
    if is_point_decimal and not (_contains(probabilities, "_") or _contains(rewards, "_")):
        with contextlib.suppress(ValueError):  # the fast path, for unformatted numbers
            return probabilities.astype(float), rewards.astype(float)
    separator = _infer_decimal_separator(probabilities, rewards, line_numbers)
    if separator is None:
        _check_ambiguous_rewards(rewards, line_numbers, assumed_separators)
    return (
        _parse_column("probability", probabilities, line_numbers, separator or "."),
        _parse_column("reward", rewards, line_numbers, separator or "."),
    )


def find_probabilities(cells: _TextColumn) -> Bool[np.ndarray, " row"]:
    """Return which `cells` are numbers from 0 to 1, with either decimal separator."""
    try:
        values = cells.astype(float)
    except ValueError:
        values = np.fromiter(map(_parse_probability, cells), float)
    return (values >= 0) & (values <= 1 + PROBABILITY_TOLERANCE)


@functools.lru_cache(1024)
def _parse_probability(cell: str) -> float:
    try:
        return _parse_number(cell, "," if "," in cell else ".")
    except ValueError, ZeroDivisionError:
        return np.nan


def _contains(cells: _TextColumn, character: str) -> bool:
    return bool((np.strings.find(cells, character) >= 0).any())


def _infer_decimal_separator(probabilities: _TextColumn, rewards: _TextColumn, line_numbers: LineNumbers) -> str | None:
    examples_by_separator: dict[str, str] = {}
    for column in probabilities, rewards:
        for line_number, cell in zip(line_numbers.tolist(), column, strict=True):
            text = _strip_formatting(cell)
            separators = re.findall("[.,]", text)
            if not separators or (column is rewards and _AMBIGUOUS_PATTERN.fullmatch(text)):
                continue
            is_thousands_separator = separators.count(separators[-1]) > 1
            decimal_separator = _OTHER_SEPARATOR[separators[-1]] if is_thousands_separator else separators[-1]
            if decimal_separator not in examples_by_separator:
                examples_by_separator[decimal_separator] = f"{cell!r} on line {line_number}"
    if len(examples_by_separator) > 1:
        examples = " and ".join(examples_by_separator.values())
        raise InputError(f"Decimal points and commas are mixed: {examples}. Use one decimal separator.")
    return next(iter(examples_by_separator), None)


def _check_ambiguous_rewards(rewards: _TextColumn, line_numbers: LineNumbers, assumed_separators: str) -> None:
    for line_number, cell in zip(line_numbers.tolist(), rewards, strict=True):
        if _AMBIGUOUS_PATTERN.fullmatch(text := _strip_formatting(cell)) and text[-4] not in assumed_separators:
            raise InputError(
                f"Line {line_number}: the separator in the reward {cell!r} could denote decimals or "
                "thousands. Append a 0 to the decimals, or remove the thousands separator."
            )


def _parse_column(name: str, cells: _TextColumn, line_numbers: LineNumbers, decimal_separator: str) -> _FloatColumn:
    values = np.empty(len(cells))
    for index, cell in enumerate(cells):
        try:
            values[index] = _parse_number(cell, decimal_separator)
        except ValueError, ZeroDivisionError:
            raise InputError(f"Line {line_numbers[index]}: the {name} {cell!r} is not a number.") from None
    return values


@functools.lru_cache(1024)
def _strip_formatting(cell: str) -> str:
    """Remove currency symbols and padding, and convert accounting parentheses to a minus sign.

    Spaces between digits are removed only if they separate thousands, so 10 20 remains invalid.
    """
    text = cell.replace("−", "-").replace("–", "-")
    if not (match := _DIGIT_SPAN_PATTERN.fullmatch(text)):
        return "0" if _ACCOUNTING_ZERO_PATTERN.fullmatch(text) else text
    prefix, digits, suffix = match.groups()
    if _SPACED_GROUPS_PATTERN.fullmatch(digits):
        digits = _PADDING_PATTERN.sub("", digits)
    text = _PADDING_PATTERN.sub("", prefix) + digits + _PADDING_PATTERN.sub("", suffix)
    return f"-{text[1:-1]}" if text[0] + text[-1] == "()" else text


def _parse_number(cell: str, decimal_separator: str) -> float:
    if fraction := _FRACTION_PATTERN.fullmatch(cell):
        return float(fraction[1]) / float(fraction[2])
    if "_" in cell:  # float() reads 10_20 as 1020
        raise ValueError(cell)
    text, thousands_separator = _strip_formatting(cell), _OTHER_SEPARATOR[decimal_separator]
    if thousands_separator in text and _GROUPED_PATTERN.fullmatch(text):
        text = text.replace(thousands_separator, "")
    text = text.replace(decimal_separator, ".")
    return float(text[:-1]) / 100 if text.endswith("%") else float(text)
