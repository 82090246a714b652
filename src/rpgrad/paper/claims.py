"""The paper's claims, each evaluated against the data points, and the Markdown page that lists them."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from rpgrad.paper import bernoulli, pendulum, remark
from rpgrad.paper.points import Curve, Point, PointsByExperiment, group_curves

_MIN_Z_SCORE = 2  # the significance threshold, in standard errors


class Claim(NamedTuple):
    """A claim and its measurement. `holds` is None for an asymptotic claim that the runs were too short to confirm."""

    source: str
    claim: str
    measured: str
    holds: bool | None

    @property
    def verdict(self) -> str:
        return {True: "yes", False: "no", None: "open"}[self.holds]


def evaluate_claims(results: PointsByExperiment) -> list[Claim]:
    return [
        *_evaluate_literal_claims(results["literal"]),
        *_evaluate_changed_claims(results["changed"], results["default"]),
        *_evaluate_theorem_claims(results["theorems"]),
        *_evaluate_remark_claims(results["remark"]),
        _evaluate_saddle_claim(results["saddle"]),
    ]


def format_results_page(claims: Sequence[Claim], figure_names: Sequence[str], run_count: int) -> str:
    lines = [
        "# The paper's claims, measured",
        "",
        f"Written by `rpgrad reproduce`, from {run_count} runs of each method. ± is one standard error of the mean.",
        f"A difference counts when it exceeds {_MIN_Z_SCORE} of them. The CSV files beside this page hold the data.",
        "",
        "| source | claim | measured | borne out |",
        "|---|---|---|---|",
        *(f"| {claim.source} | {claim.claim} | {claim.measured} | {claim.verdict} |" for claim in claims),
        *(f"\n![{name}]({name}.png)" for name in figure_names),
    ]
    return "\n".join(lines) + "\n"


def _evaluate_literal_claims(points: Sequence[Point]) -> Iterator[Claim]:
    values, norms = group_curves(points, pendulum.VALUE), group_curves(points, pendulum.SQUARED_NORM)
    rpg, reinforce = values[pendulum.RPG_LARGE_STEP], values[pendulum.REINFORCE]
    yield Claim(
        "Figure 1",
        "RPG learns to hold the pendulum up.",
        f"J starts at {_format_point(reinforce, 0)}. After {reinforce.x[-1]:,.0f} iterations: "
        f"{_format_final_points(values)}.",
        _has_improved(values[pendulum.RPG_DIMINISHING_STEP]) and _has_improved(rpg),
    )
    yield Claim(
        "Figure 1",
        "RPG ends slightly above REINFORCE.",
        f"{_format_point(rpg)} against {_format_point(reinforce)} at α = 0.05, for {rpg.steps[-1] / rpg.x[-1]:.1f} "
        f"against {reinforce.steps[-1] / reinforce.x[-1]:.0f} steps an iteration.",
        _is_significantly_above(rpg, reinforce),
    )
    large_step, small_step = norms[pendulum.RPG_LARGE_STEP], norms[pendulum.RPG_SMALL_STEP]
    yield Claim(
        "Figure 2",
        "Constant steps leave a floor under E‖∇J‖², which is lower for the smaller step.",
        f"It starts at {_format_point(large_step, 0)} and ends at: {_format_final_points(norms)}.",
        _is_significantly_above(large_step, small_step)
        and bool(small_step.mean[-1] > _MIN_Z_SCORE * small_step.stderr[-1]),
    )


def _evaluate_changed_claims(changed_points: Sequence[Point], default_points: Sequence[Point]) -> Iterator[Claim]:
    values = group_curves(changed_points, pendulum.VALUE)
    adam, default = values[pendulum.ADVANTAGE_ADAM], group_curves(default_points, pendulum.VALUE)[pendulum.DEFAULT]
    yield Claim(
        "ours",
        "With the advantage estimator and Adam, it learns.",
        f"After {adam.x[-1]:,.0f} iterations: {_format_final_points(values)}.",
        _has_improved(adam),
    )
    yield Claim(
        "ours",
        "rpgrad's default gets further on fewer steps.",
        f"{_format_point(default)} after {default.x[-1]:,.0f} updates and {default.steps[-1]:,.0f} steps, against "
        f"{_format_point(adam)} after {adam.steps[-1]:,.0f} steps.",
        _is_significantly_above(default, adam) and bool(default.steps[-1] < adam.steps[-1]),
    )


def _evaluate_theorem_claims(points: Sequence[Point]) -> Iterator[Claim]:
    max_norm = group_curves(points, bernoulli.SQUARED_NORM)[bernoulli.MAX_OVER_RUNS]
    yield Claim(
        "Theorem 2",
        "Under Assumption 2, every run approaches a stationary point.",
        f"The largest ‖∇J‖² of any run falls from {max_norm.mean[0]:.2g} to {max_norm.mean[-1]:.2g} in "
        f"{max_norm.x[-1]:,.0f} iterations. A fall to a tenth counts as yes; no finite run can say no.",
        bool(max_norm.mean[-1] < max_norm.mean[0] / 10) or None,
    )
    running_means = group_curves(points, bernoulli.RUNNING_MEAN)
    bounds = group_curves(points, bernoulli.RUNNING_MEAN_BOUND)
    exponents, ratios = [], []
    for decay in bernoulli.DECAYS:
        curve = running_means[series := f"a = {decay}"]
        slope = _fit_log_log_slope(curve, min_x=curve.x[-1] / 10)
        exponents.append(f"{series}: {slope:.2f} against {-min(decay, 1 - decay):.2f}")
        ratios.append(_compute_min_ratio(bounds[series], curve))
    min_ratio = min(ratios)
    yield Claim(
        "Theorem 3",
        "Under steps k^−a, the mean of E‖∇J‖² is within a bound of order k^−min(a, 1−a).",
        f"Exponents over the last decade: {'; '.join(exponents)}. "
        f"The bound is at least {min_ratio:,.0f} times the mean.",
        min_ratio >= 1,
    )
    plateau, plateau_bound = group_curves(points, bernoulli.PLATEAU).values()
    min_ratio = _compute_min_ratio(plateau_bound, plateau)
    yield Claim(
        "Corollary 1",
        "A constant step α leaves a plateau that shrinks with α and lies below α L ℓ̂².",
        f"It grows as α^{_fit_log_log_slope(plateau):.2f}. The bound is at least {min_ratio:,.0f} times the plateau.",
        min_ratio >= 1 and bool((np.diff(plateau.mean) > 0).all()),
    )


def _evaluate_remark_claims(points: Sequence[Point]) -> Iterator[Claim]:
    gamma_index = remark.GAMMAS.index(pendulum.GAMMA)
    predicates = ("is bounded, with smaller extremes", "has less variance", "has less variance for its steps")
    for statistic, predicate in zip(remark.STATISTICS, predicates, strict=True):
        measurements, holds = [], True
        for problem in remark.PROBLEMS:
            paper, baseline = group_curves(points, f"{problem}: {statistic}").values()
            measurements.append(
                f"{problem}, {_format_point(paper, gamma_index)} against {_format_point(baseline, gamma_index)}"
            )
            holds &= _is_significantly_above(baseline, paper, gamma_index, gamma_index)
        yield Claim(
            "ours" if "steps" in statistic else "Remark 1",
            f"EstQ under Geom(1 − √γ) {predicate} than under Geom(1 − γ).",
            f"At γ = {pendulum.GAMMA}: {'; '.join(measurements)}.",
            holds,
        )


def _evaluate_saddle_claim(points: Sequence[Point]) -> Claim:
    values = group_curves(points, bernoulli.VALUE)
    mrpg, rpg, _ = values.values()
    return Claim(
        "companion paper",
        "MRPG's large steps leave a saddle sooner than its small steps alone.",
        f"From J = {mrpg.mean[0]:.3f} at the saddle, after {mrpg.x[-1]:,.0f} iterations: "
        f"{_format_final_points(values)}.",
        _is_significantly_above(mrpg, rpg),
    )


def _format_point(curve: Curve, index: int = -1) -> str:
    """Format the mean ± standard error of `curve` at `index`, rounded to two significant digits of the latter."""
    mean, stderr = curve.mean[index], curve.stderr[index]
    if not stderr > 1e-6 * abs(mean) or stderr < 1e-4:
        return f"{mean:.4g} ± {stderr:.1g}"
    decimal_count = max(0, 1 - int(np.floor(np.log10(stderr))))
    return f"{mean:,.{decimal_count}f} ± {stderr:,.{decimal_count}f}"


def _format_final_points(curves: Mapping[str, Curve]) -> str:
    return "; ".join(f"{_format_point(curve)} ({series})" for series, curve in curves.items())


def _is_significantly_above(curve: Curve, reference: Curve, index: int = -1, reference_index: int = -1) -> bool:
    """Return whether `curve` at `index` exceeds `reference` at `reference_index` by `_MIN_Z_SCORE` standard errors."""
    difference = curve.mean[index] - reference.mean[reference_index]
    return bool(difference > _MIN_Z_SCORE * np.hypot(curve.stderr[index], reference.stderr[reference_index]))


def _has_improved(curve: Curve) -> bool:
    return _is_significantly_above(curve, curve, reference_index=0)


def _compute_min_ratio(bound: Curve, curve: Curve) -> float:
    return float((bound.mean / curve.mean).min())


def _fit_log_log_slope(curve: Curve, min_x: float = 0) -> float:
    mask = curve.x >= min_x
    return float(np.polyfit(np.log(curve.x[mask]), np.log(curve.mean[mask]), 1)[0])
