"""Line charts of the training metrics against steps or seconds, with one line for each run."""

import io
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from rpgrad.learners.base import SHORT_HORIZON_VALUE
from rpgrad.training.run import Run

_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#6a3d9a", "#555555")
_MAX_BINS = 80  # consecutive updates are averaged, because the estimate from one small batch is noisy
_VALUE_CAPTION = "The batches' estimates for sampled actions, ± 2 standard errors. The dot is the final evaluation."
# The metric, the x-axis metric, the title and the caption of each chart.
_CHART_SPECS = (
    ("value", "steps", "Value against steps", _VALUE_CAPTION),
    ("value", "seconds", "Value against seconds", "The same, against the time spent sampling and learning."),
    (
        SHORT_HORIZON_VALUE,
        "steps",
        "Value at a smaller gamma",
        "The same, at the off-policy learner's shorter horizon.",
    ),
    ("signal", "steps", "Gradient signal", "The fraction of the gradient that is not noise."),
    ("gradient_norm", "steps", "Gradient norm", "The norm of each batch's gradient, noise included."),
    ("entropy", "steps", "Policy entropy", "How much the policy still explores, in nats."),
    ("kl", "steps", "Step size", "The KL divergence between one policy and the next."),
)


class Chart(NamedTuple):
    title: str
    caption: str
    png: bytes


def get_colour(run_index: int) -> str:
    return _COLOURS[run_index % len(_COLOURS)]


def get_series(run: Run, *metric_names: str) -> Float[np.ndarray, "metric update"]:
    """Return the metrics of the updates in `run.history` at which all of `metric_names` are finite."""
    rows = [[metrics.get(name) for name in metric_names] for metrics in run.history]
    values = np.array(rows, float).reshape(-1, len(metric_names))
    return values[np.isfinite(values).all(axis=1)].T


def render_charts(runs: Sequence[Run]) -> list[Chart]:
    """Render each chart for which at least one of `runs` has data."""
    return [
        Chart(title, caption, render_png(curves(runs, metric, x_metric)))
        for metric, x_metric, title, caption in _CHART_SPECS
        if any(get_series(run, x_metric, metric).size for run in runs)
    ]


def curves(runs: Sequence[Run], metric: str = "value", x_metric: str = "steps") -> Figure:
    """Plot `metric` against `x_metric` for each of `runs`."""
    figure = Figure(figsize=(5.2, 3.1), layout="constrained")
    axes = figure.add_subplot(xlabel=x_metric, ylabel=metric.replace("_", " "))
    for run_index, run in enumerate(runs):
        x, y = (_average_bins(series) for series in get_series(run, x_metric, metric))
        axes.plot(x, y, color=get_colour(run_index), linewidth=1.2, marker="." if len(x) < 10 else "")
        if metric == "value":
            _plot_value_intervals(axes, run, x_metric, get_colour(run_index))
    if x_metric == "steps":
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    return figure


def render_png(figure: Figure) -> bytes:
    figure.savefig(buffer := io.BytesIO(), format="png", dpi=160, metadata={"Software": None})
    return buffer.getvalue()


def _plot_value_intervals(axes: Axes, run: Run, x_metric: str, colour: str) -> None:
    """Plot a band of ± 2 standard errors around the value, and the interval of the final evaluation."""
    x, values, stderrs = get_series(run, x_metric, "value", "value_stderr")
    _, bin_sizes = _compute_bins(len(x))
    means, half_widths = _average_bins(values), 2 * np.sqrt(_average_bins(stderrs**2) / bin_sizes)
    axes.fill_between(_average_bins(x), means - half_widths, means + half_widths, color=colour, alpha=0.2, linewidth=0)
    if run.value:
        final_x = getattr(run, x_metric)
        axes.plot([final_x, final_x], [run.value.low, run.value.high], color=colour, linewidth=2)
        axes.plot(final_x, run.value.mean, "o", color=colour, markeredgecolor="white")


def _compute_bins(update_count: int) -> tuple[Int[np.ndarray, " bin"], Int[np.ndarray, " bin"]]:
    """Return the start index and the size of each bin of consecutive updates."""
    edges = np.linspace(0, update_count, min(update_count, _MAX_BINS) + 1).astype(int)
    return edges[:-1], np.diff(edges)


def _average_bins(series: Float[np.ndarray, " update"]) -> Float[np.ndarray, " bin"]:
    start_indices, bin_sizes = _compute_bins(len(series))
    return np.add.reduceat(series, start_indices) / bin_sizes
