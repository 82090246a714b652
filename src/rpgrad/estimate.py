"""An estimate with its standard error and 95% confidence interval."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from decimal import ROUND_CEILING, ROUND_FLOOR, ROUND_HALF_EVEN, Context
from typing import Any

import numpy as np
from jaxtyping import Real

CONFIDENCE_LEVEL = 0.95
RELATIVE_ROUNDING = 1e-6  # envs and policies compute in float32, which bounds an interval's relative width from below


@dataclass(frozen=True)
class Estimate:
    """`mean` with its standard error and 95% confidence interval, at a cost of `steps` simulator steps.

    `mean`, `stderr`, `low` and `high` are floats, or for a gradient are pytrees with the structure of the policy.
    A value estimate holds the requested `measures`, and under `failure_reward` the `failure_rate` per step.
    The interval does not account for events that were never sampled.
    """

    mean: Any
    stderr: Any
    low: Any
    high: Any
    steps: int = 0
    measures: Mapping[str, Measure] = field(default_factory=dict, repr=False)
    failure_rate: Estimate | None = field(default=None, repr=False)

    @classmethod
    def of(cls, samples: Real[np.ndarray, "sample ..."], steps: int = 0) -> Estimate:
        """Estimate the mean of two or more independent `samples`.

        The interval is the union of Student's and Hall's (1992). Hall's corrects for skewness,
        and so has far better coverage when large penalties are rare.
        """
        sample_count = len(samples)
        mean = samples.mean(axis=0)
        deviations = samples - mean
        std = np.sqrt((deviations**2).sum(axis=0) / (sample_count - 1))
        skewness = ((deviations / np.where(std > 0, std, 1)) ** 3).mean(axis=0) / np.sqrt(sample_count)
        quantile = compute_student_quantile(sample_count - 1)
        stderr = std / np.sqrt(sample_count)
        min_margin = RELATIVE_ROUNDING * np.abs(mean)
        low_margin = np.maximum(stderr * np.maximum(quantile, _invert_hall_transform(quantile, skewness)), min_margin)
        high_margin = np.maximum(
            stderr * np.maximum(quantile, -_invert_hall_transform(-quantile, skewness)), min_margin
        )
        statistics = (mean, np.maximum(stderr, min_margin / quantile), mean - low_margin, mean + high_margin)
        mean, stderr, low, high = (statistic if np.ndim(statistic) else float(statistic) for statistic in statistics)
        return cls(mean, stderr, low, high, steps)

    def to_json(self) -> dict[str, Any]:
        data = {"mean": self.mean, "stderr": self.stderr, "low": self.low, "high": self.high}
        return data | ({"failure_rate": self.failure_rate.to_json()} if self.failure_rate else {})

    def measure_rows(self, what: str = "") -> list[tuple[str, str]]:
        """Return `failure_rate` and `measures` as pairs of a label and a formatted estimate. `what` is a qualifier."""
        rows = [(f"{what}failures per step".capitalize(), str(self.failure_rate))] if self.failure_rate else []
        for name, measure in self.measures.items():
            discounted = measure.discounted or f"none. {measure.discounted_missing}"
            average = measure.average or f"none. {measure.average_missing or ''}".rstrip()
            rows.append((f"{name}, {what}discounted total", str(discounted)))
            rows.append((f"{name}, {what}average after time {measure.warm_up:.4g}", str(average)))
        return rows

    def measures_to_json(self) -> dict[str, Any]:
        return {name: measure.to_json() for name, measure in self.measures.items()}

    def format_numbers(self, min_digit_count: int = 6) -> tuple[str, str, str]:
        """Format `mean`, `low` and `high`, with enough digits to resolve the interval and its bounds rounded outwards.

        A `mean` outside the interval, such as a negative estimate of a squared norm, is shown as the nearest bound.
        """
        width, magnitude = self.high - self.low, max(abs(self.low), abs(self.high))
        resolving_digit_count = math.ceil(math.log10(magnitude / width)) + 2 if 0 < width < math.inf else 0
        digit_count = max(min_digit_count, resolving_digit_count)

        def format_rounded(number: float, rounding: str) -> str:
            return f"{float(Context(digit_count, rounding).create_decimal(str(number))):.{digit_count}g}"

        mean = format_rounded(min(max(self.mean, self.low), self.high), ROUND_HALF_EVEN)
        return mean, format_rounded(self.low, ROUND_FLOOR), format_rounded(self.high, ROUND_CEILING)

    def __str__(self) -> str:
        if not isinstance(self.mean, float):
            return repr(self)
        return "{} (95% interval {} to {})".format(*self.format_numbers())


@dataclass(frozen=True)
class Measure:
    """An entry of the env's `info`: its discounted total, and its average per unit of time after `warm_up`.

    If `discounted` or `average` is None, `discounted_missing` or `average_missing` gives the reason.
    """

    discounted: Estimate | None
    average: Estimate | None
    warm_up: float
    average_missing: str | None = None
    discounted_missing: str | None = None

    def to_json(self) -> dict[str, Any]:
        return {
            "discounted": self.discounted and self.discounted.to_json(),
            "average": self.average and self.average.to_json(),
            "warm_up": self.warm_up,
            "average_missing": self.average_missing,
            "discounted_missing": self.discounted_missing,
        }


def estimate_proportion(event_count: int, trial_count: int, confidence_level: float = CONFIDENCE_LEVEL) -> Estimate:
    """Estimate the probability of an event, with the Clopper-Pearson interval, which also covers at zero events."""
    from scipy.special import betaincinv

    tail, other_count = (1 - confidence_level) / 2, trial_count - event_count
    low = float(betaincinv(event_count, other_count + 1, tail)) if event_count else 0.0
    high = float(betaincinv(event_count + 1, other_count, 1 - tail)) if other_count else 1.0
    mean = event_count / trial_count
    return Estimate(mean, math.sqrt(mean * (1 - mean) / trial_count), low, high, trial_count)


def subtract_estimates(first: Estimate, second: Estimate) -> Estimate:
    """Estimate a difference from two intervals (Newcombe's method). Positive correlation makes it conservative."""
    mean = first.mean - second.mean
    low = mean - math.hypot(first.mean - first.low, second.high - second.mean)
    high = mean + math.hypot(first.high - first.mean, second.mean - second.low)
    return Estimate(mean, math.hypot(first.stderr, second.stderr), low, high, first.steps + second.steps)


def widen_interval(estimate: Estimate, low_margin: float, high_margin: float) -> Estimate:
    """Add the margins to the interval of `estimate` in quadrature, like independent errors."""
    low = estimate.mean - math.hypot(estimate.mean - estimate.low, low_margin) if low_margin else estimate.low
    high = estimate.mean + math.hypot(estimate.high - estimate.mean, high_margin) if high_margin else estimate.high
    return replace(estimate, low=low, high=high)


def compute_student_quantile(degrees_of_freedom: int, confidence_level: float = CONFIDENCE_LEVEL) -> float:
    """Return the half-width, in standard errors, of a two-sided Student's t interval at `confidence_level`."""
    from scipy.special import stdtrit

    return float(stdtrit(degrees_of_freedom, (1 + confidence_level) / 2))


def _invert_hall_transform(quantile: float, skewness: np.ndarray) -> np.ndarray:
    """Solve t + s t²/3 + s² t³/27 + s/6 = `quantile` for t, with s = `skewness`. The formula is also valid at s = 0."""
    shifted_quantile = quantile - skewness / 6
    cube_root = np.cbrt(1 + skewness * shifted_quantile)
    return 3 * shifted_quantile / (cube_root**2 + cube_root + 1)
