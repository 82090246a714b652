"""The summary files of a sweep: a CSV table and a plot."""

import csv
import io
import textwrap
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, BinaryIO

from rpgrad.estimate import Estimate
from rpgrad.runs.sweep.grid import format_choices, format_value
from rpgrad.runs.sweep.ranking import Ranking

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MAX_PLOTTED_RANKINGS = 12
_MAX_PLOTTED_ENTRIES = 30
_ESTIMATE_COLUMNS = ("iqm", "low", "high")


def write_table(file: BinaryIO, rankings: Sequence[Ranking]) -> None:
    """Write one CSV row to `file` for each entry of `rankings`."""
    setting_names = [*rankings[0].problem, *rankings[0].standings[0].settings]
    winner_columns = (f"fresh_{name}" for name in _ESTIMATE_COLUMNS)
    rows: list[list[Any]] = [[*setting_names, "rank", "seeds", "missing", *_ESTIMATE_COLUMNS, *winner_columns]]
    for ranking in rankings:
        for rank, entry in enumerate(ranking.standings, 1):
            winner_value = ranking.winner.value if ranking.winner and rank == 1 else None
            choices = ranking.problem | entry.settings
            counts = [rank if entry.value else None, len(entry.runs), entry.missing]
            rows.append([*map(choices.get, setting_names), *counts, *_to_cells(entry.value), *_to_cells(winner_value)])
    buffer = io.StringIO()
    csv.writer(buffer).writerows([_escape_cell(value) for value in row] for row in rows)
    file.write(buffer.getvalue().encode("utf-8-sig", "backslashreplace"))


def write_plot(file: BinaryIO, rankings: Sequence[Ranking]) -> None:
    """Write a PNG to `file` with one subplot for each of the first `_MAX_PLOTTED_RANKINGS` of `rankings`."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    rankings = rankings[:_MAX_PLOTTED_RANKINGS]
    heights = [min(len(ranking.standings), _MAX_PLOTTED_ENTRIES) + 3 for ranking in rankings]
    with rc_context({"text.parse_math": False, "text.usetex": False}):  # labels may contain a literal $
        figure = Figure(figsize=(10, 0.4 * sum(heights) + 0.4), layout="constrained")
        subplots = figure.subplots(len(heights), squeeze=False, height_ratios=heights)[:, 0]
        for axes, ranking in zip(subplots, rankings, strict=True):
            _plot_ranking(axes, ranking)
        figure.supxlabel("Value: interquartile mean with its 95% interval; seeds in grey", fontsize=10)
        figure.savefig(file, format="png")


def _plot_ranking(axes: Axes, ranking: Ranking) -> None:
    entries, labels = ranking.standings[:_MAX_PLOTTED_ENTRIES], []
    for row_index, entry in enumerate(entries):
        seed_values = [run.value.mean for run in entry.runs if run.value]
        axes.plot(seed_values, [row_index] * len(seed_values), "|", color="0.6", markersize=12)
        _plot_estimate(axes, entry.value, row_index, color="C0")
        missing_suffix = f" ({entry.missing} missing)" if entry.missing else ""
        labels.append(_wrap_label(format_choices(entry.settings), 50) + missing_suffix)
    if ranking.winner:
        _plot_estimate(axes, ranking.winner.value, 0.3, color="C1", label="the winner on fresh rollouts")
        axes.legend(fontsize=8)
    axes.set_yticks(range(len(entries)), labels, fontsize=8)
    axes.set_ylim(len(entries) - 0.4, -0.6)
    axes.set_title(_wrap_label(format_choices(ranking.problem), 70), fontsize=10)


def _plot_estimate(axes: Axes, estimate: Estimate | None, y: float, color: str, **style: Any) -> None:
    if estimate:
        axes.plot(estimate.mean, y, "o", color=color, **style)
        if estimate.low is not None:
            axes.plot([estimate.low, estimate.high], [y, y], color=color)


def _wrap_label(text: str, width: int) -> str:
    return textwrap.fill("".join(filter(str.isprintable, text)), width, max_lines=2, placeholder="…")


def _to_cells(estimate: Estimate | None) -> list[float | None]:
    return [estimate.mean, estimate.low, estimate.high] if estimate else [None] * len(_ESTIMATE_COLUMNS)


def _escape_cell(value: Any) -> str | float | None:
    """Prefix an apostrophe to text that a spreadsheet would execute as a formula (CSV injection)."""
    if value is None or type(value) in (int, float):
        return value
    text = format_value(value)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
