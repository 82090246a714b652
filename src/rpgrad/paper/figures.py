"""The figures. They depend only on the data points in the CSV files."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np
from jaxtyping import Float
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.typing import ColorType

from rpgrad.paper import bernoulli, pendulum, remark
from rpgrad.paper.points import Curve, Point, PointsByExperiment, group_curves

type _Series = Float[np.ndarray, " point"]

_ITERATION_LABEL = "iteration k"
_DEVIATION_CAPTION = "bands: one standard deviation over runs"
_STDERR_CAPTION = "bands: two standard errors of the mean"


def plot_figures(results: PointsByExperiment) -> dict[str, Figure]:
    """Return each figure, keyed by the stem of its file name."""
    literal_points, changed_points = results["literal"], [*results["changed"], *results["default"]]
    return {
        "figure-1": _plot_returns(literal_points, "Figure 1, as printed"),
        "figure-2": _plot_norms(literal_points, "Figure 2, as printed"),
        "figure-1-changed": _plot_returns(changed_points, "Figure 1, with changes and with rpgrad's default"),
        "figure-2-changed": _plot_norms(changed_points, "Figure 2, with changes and with rpgrad's default", 1e4),
        "theorems": _plot_theorems(results["theorems"]),
        "remark-1": _plot_remark(results["remark"]),
        "saddle": _plot_saddle(results["saddle"]),
    }


def _plot_returns(points: Sequence[Point], title: str) -> Figure:
    curves = group_curves(points, pendulum.VALUE)
    return _plot_learning_curves(f"{title} ({_DEVIATION_CAPTION})", curves, "discounted return J(θ)", "deviation")


def _plot_norms(points: Sequence[Point], title: str, linear_threshold: float | None = None) -> Figure:
    curves, ylabel = group_curves(points, pendulum.SQUARED_NORM), "unbiased estimate of E‖∇J(θ)‖²"
    figure = _plot_learning_curves(f"{title} (bands: one standard error of the mean)", curves, ylabel, "stderr")
    if linear_threshold:
        figure.axes[0].set_yscale("symlog", linthresh=linear_threshold)
    return figure


def _plot_learning_curves(
    title: str, curves: Mapping[str, Curve], ylabel: str, band_field: Literal["deviation", "stderr"]
) -> Figure:
    """Plot `curves` against iterations and against env steps. `band_field` selects the half-width of the bands."""
    figure, (iteration_axes, step_axes) = _create_subplots(title, 2, height=5, sharey=True)
    for (series, curve), marker in zip(curves.items(), itertools.cycle("os^vD<>")):
        style = {"marker": marker, "markersize": 5, "fillstyle": "none"}  # overlapping curves stay visible
        half_widths = getattr(curve, band_field)
        _plot_with_band(iteration_axes, curve.x, curve.mean, half_widths, label=series, **style)
        _plot_with_band(step_axes, curve.steps, curve.mean, half_widths, **style)
    _set_symlog_xaxis(iteration_axes, _ITERATION_LABEL, linear_threshold=1)
    _set_symlog_xaxis(step_axes, "simulator steps", linear_threshold=100)
    iteration_axes.set_ylabel(ylabel)
    figure.legend(loc="outside lower center", ncols=4, frameon=False)
    return figure


def _plot_theorems(points: Sequence[Point]) -> Figure:
    title = f"The theorems, where ∇J is known exactly ({_STDERR_CAPTION})"
    figure, subplots = _create_subplots(title, 2, row_count=2, height=8)
    single_run_axes, diminishing_axes, constant_axes, plateau_axes = subplots
    for series, curve in group_curves(points, bernoulli.SQUARED_NORM).items():
        style: dict[str, Any] = {"color": "k"} if series == bernoulli.MAX_OVER_RUNS else {"linewidth": 0.8}
        single_run_axes.plot(curve.x, curve.mean, label=series, **style)
    single_run_axes.set_title(f"Theorem 2: single runs, steps k^−{bernoulli.SINGLE_RUN_DECAY}")
    single_run_axes.set(xlabel=_ITERATION_LABEL, ylabel="‖∇J(θ)‖²")
    bounds = group_curves(points, bernoulli.RUNNING_MEAN_BOUND)
    for series, curve in group_curves(points, bernoulli.RUNNING_MEAN).items():
        axes = diminishing_axes if series.startswith("a") else constant_axes
        colour = _plot_with_band(axes, curve.x, curve.mean, 2 * curve.stderr, label=series)
        axes.plot(bounds[series].x, bounds[series].mean, "--", color=colour)
        axes.set(xlabel=_ITERATION_LABEL, ylabel="mean of E‖∇J‖² up to k")
    diminishing_axes.set_title("Theorem 3: steps k^−a; dashed, the bound (20)")
    constant_axes.set_title("Corollary 1: constant steps; dashed, the bound (24)")
    for (series, curve), linestyle in zip(group_curves(points, bernoulli.PLATEAU).items(), ("-", "--"), strict=True):
        style = {"label": series, "linestyle": linestyle, "marker": "o"}
        _plot_with_band(plateau_axes, curve.x, curve.mean, 2 * curve.stderr, **style)
    plateau_axes.set(title="Corollary 1: the plateau", xlabel="step size α", ylabel="E‖∇J‖² over the second half")
    for axes in subplots:
        axes.loglog()
        axes.legend(fontsize="small")
    return figure


def _plot_remark(points: Sequence[Point]) -> Figure:
    title = f"Remark 1: EstQ under two horizon laws ({_DEVIATION_CAPTION})"
    figure, subplots = _create_subplots(title, 3, row_count=2, height=6.5)
    cases = itertools.product(remark.PROBLEMS, remark.STATISTICS)
    for axes, (problem, statistic) in zip(subplots, cases, strict=True):
        for series, curve in group_curves(points, f"{problem}: {statistic}").items():
            _plot_with_band(axes, 1 / (1 - curve.x), curve.mean, curve.deviation, label=series, marker="o")
        axes.set(title=problem, xlabel="discount γ", ylabel=statistic, xscale="log", yscale="log")
        axes.set_xticks([1 / (1 - gamma) for gamma in remark.GAMMAS], list(map(str, remark.GAMMAS)))
        axes.set_xticks([], minor=True)
    subplots[1].legend(loc="upper left", fontsize="small")
    return figure


def _plot_saddle(points: Sequence[Point]) -> Figure:
    figure, (axes,) = _create_subplots(f"Leaving a saddle ({_STDERR_CAPTION})", 1)
    for series, curve in group_curves(points, bernoulli.VALUE).items():
        _plot_with_band(axes, curve.x, curve.mean, 2 * curve.stderr, label=series)
    for label, logit, linestyle in (("the best policy", np.inf, "--"), ("the saddle", 0, ":")):
        value = float(bernoulli.compute_matching_value(np.full(2, logit)))
        axes.axhline(value, color="0.4", linestyle=linestyle, label=label)
    axes.set(xlabel=_ITERATION_LABEL, ylabel="exact J(θ) of the iterate")
    axes.legend(fontsize="small", loc="upper left", bbox_to_anchor=(0, 0.94))
    return figure


def _create_subplots(
    title: str, column_count: int, row_count: int = 1, height: float = 4.4, sharey: bool = False
) -> tuple[Figure, list[Axes]]:
    figure = Figure(figsize=(7 if column_count == 1 else 11.5, height), layout="constrained")
    figure.suptitle(title)
    subplots = list(figure.subplots(row_count, column_count, squeeze=False, sharey=sharey).flat)
    for axes in subplots:
        axes.grid(alpha=0.25)
    return figure, subplots


def _plot_with_band(axes: Axes, x: _Series, means: _Series, half_widths: _Series, **style: Any) -> ColorType:
    """Plot `means` with a band of ± `half_widths`, and return the colour of the line."""
    colour = axes.plot(x, means, **style)[0].get_color()
    axes.fill_between(x, means - half_widths, means + half_widths, color=colour, alpha=0.15, linewidth=0)
    return colour


def _set_symlog_xaxis(axes: Axes, xlabel: str, linear_threshold: float) -> None:
    axes.set_xscale("symlog", linthresh=linear_threshold, linscale=0.4)
    axes.set(xlabel=xlabel, xlim=(0, None))
