"""The result of `audit`, as a table, a plot or JSON."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from rpgrad.estimate import Estimate
from rpgrad.type_aliases import StrPath

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_ESTIMATE_LABELS = {"bias": "gradient bias / ‖∇J‖", "angle": "angle to ∇J, degrees", "value_bias": "value bias"}
_VARIANCE_LABEL = "variance × steps"


class AuditRow(NamedTuple):
    """The bias and variance of one shortcut. `bias` and `angle` are None if the interval of ‖∇J‖² includes 0.

    Attributes:
        bias: ‖E ĝ − ∇J‖ / ‖∇J‖.
        angle: the angle between E ĝ and ∇J, in degrees.
        value_bias: E Ĵ − J, where Ĵ is the shortcut's return from the initial state.
        variance_steps: tr Cov(ĝ) times the mean rollout length. Lower is more efficient.
    """

    shortcut: str
    bias: Estimate | None
    angle: Estimate | None
    value_bias: Estimate
    variance_steps: float


@dataclass(frozen=True)
class Audit:
    """Unbiased estimates of J (`value`) and ‖∇J‖² (`squared_norm`), and one row per shortcut. Prints as a table."""

    env: str
    gamma: float
    value: Estimate
    squared_norm: Estimate
    rows: tuple[AuditRow, ...]

    def to_json(self) -> dict[str, Any]:
        return {
            "env": self.env,
            "gamma": self.gamma,
            "steps": self.value.steps,
            "value": self.value.to_json(),
            "squared_norm": self.squared_norm.to_json(),
            "rows": [
                {name: cell.to_json() if isinstance(cell, Estimate) else cell for name, cell in row._asdict().items()}
                for row in self.rows
            ],
        }

    def __str__(self) -> str:
        table = [["shortcut", *_ESTIMATE_LABELS.values(), _VARIANCE_LABEL], *map(_format_row, self.rows)]
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        lines = ["   ".join(map(str.ljust, cells, widths, strict=True)).rstrip() for cells in table]
        footnote = (
            "In brackets, 95% intervals. One that reaches 0 shows no bias."
            if self.squared_norm.low
            else "∇J cannot be told from zero, so there is nothing to measure against. More rollouts may help."
        )
        return "\n".join([f"J = {self.value}", f"‖∇J‖² = {self.squared_norm}", "", *lines, "", footnote])

    def plot(self, path: StrPath | None = None) -> Figure:
        """Return a figure with one subplot per table column, and save it to `path` unless that is None."""
        from matplotlib.figure import Figure

        figure = Figure(figsize=(12, 1.4 + 0.3 * len(self.rows)), layout="constrained")
        *estimate_axes, variance_axes = figure.subplots(1, 4, sharey=True)
        for axes, (name, label) in zip(estimate_axes, _ESTIMATE_LABELS.items(), strict=True):
            for row_index, row in enumerate(self.rows):
                if estimate := getattr(row, name):
                    colour = "C0" if estimate.low <= 0 <= estimate.high else "C3"
                    axes.plot([estimate.low, estimate.high], [row_index] * 2, colour)
                    axes.plot(estimate.mean, row_index, f"{colour}o")
            axes.axvline(0, color="0.6", linewidth=0.8, zorder=0)
            axes.set_xlabel(label)
        variance_axes.barh([row.shortcut for row in self.rows], [row.variance_steps for row in self.rows], color="0.6")
        variance_axes.set_xlabel(_VARIANCE_LABEL)
        variance_axes.invert_yaxis()
        title = f"{self.env} at γ = {self.gamma:g}: 95% intervals, in red where they leave out 0"
        figure.suptitle(title, parse_math=False)
        if path is not None:
            figure.savefig(path, dpi=110)
        return figure


def _format_row(row: AuditRow) -> list[str]:
    estimate_cells = (_format_estimate(getattr(row, name)) for name in _ESTIMATE_LABELS)
    return [row.shortcut, *estimate_cells, f"{row.variance_steps:.3g}"]


def _format_estimate(estimate: Estimate | None) -> str:
    return "{} ({} to {})".format(*estimate.format_numbers(3)) if estimate else "-"
