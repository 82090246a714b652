"""The long-run average of one measure from batch means, with tests of whether the system had mixed."""

from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Float

from rpgrad.analysis.outliers import compute_tail_margins
from rpgrad.estimate import RELATIVE_ROUNDING, Estimate, compute_student_quantile
from rpgrad.type_aliases import RolloutArray

type BinSums = Float[np.ndarray, "rollout bin"]

BIN_COUNT = 192
_SEGMENT_COUNT = 16
_FINER_SEGMENT_COUNTS = (48, 64, BIN_COUNT)
_DRIFT_CONFIDENCE_LEVEL = 0.9999
# Of successive segments. Independent segments give 0, and a random walk about 0.75.
_MAX_MEAN_CORRELATION = 0.35
_MAX_POOLED_CORRELATION = 0.75


class AverageSamples(NamedTuple):
    """Per-rollout samples of an average.

    Attributes:
        samples: the average over the whole window.
        late_samples: the average over its second half.
        residuals: the total of each bin beyond its share of the average, divided by the mean duration of a bin.
        resolution: the rounding error of the measure.
        correlation: the mean correlation of successive segments of a rollout.
    """

    samples: RolloutArray
    late_samples: RolloutArray
    residuals: BinSums
    resolution: float
    correlation: float

    def subtract(self, other: Self) -> AverageSamples:
        return AverageSamples(
            self.samples - other.samples,
            self.late_samples - other.late_samples,
            self.residuals - other.residuals,
            max(self.resolution, other.resolution),
            max(self.correlation, other.correlation),
        )

    def to_estimate(self, step_count: int) -> Estimate:
        """Extend the interval by the shift from the whole window to its second half, which estimates the bias.

        A sample that only just passes the correlation test tends to lack large excursions, so the margins are also
        scaled, by up to 2 at `_MAX_MEAN_CORRELATION`. That factor was calibrated on queues.
        """
        estimate = Estimate.of(self.samples, step_count)
        shift = float(self.late_samples.mean()) - estimate.mean
        mean, factor = estimate.mean, 1 + (max(self.correlation, 0) / _MAX_MEAN_CORRELATION) ** 2
        # The range of the cumulative residuals bounds the bias from a cycle that the window covers only in part.
        min_margin = max(self.resolution, float(np.ptp(self.residuals.mean(axis=0).cumsum())) / BIN_COUNT)
        low_tail_margin, high_tail_margin = compute_tail_margins(self.residuals)
        low_margin = max(factor * (mean - estimate.low + max(-shift, 0)) + low_tail_margin, min_margin)
        high_margin = max(factor * (estimate.high - mean + max(shift, 0)) + high_tail_margin, min_margin)
        return Estimate(mean, estimate.stderr, mean - low_margin, mean + high_margin, step_count)


def compute_average(totals: BinSums, elapsed_times: BinSums, magnitude: float) -> AverageSamples | str:
    """Return samples of Σ `totals` / Σ `elapsed_times`, or describe the evidence that the system had not mixed.

    Variation below the rounding error of `magnitude` is ignored, so that a decay to a constant counts as converged.
    """
    resolution = RELATIVE_ROUNDING * magnitude
    halves = zip(np.hsplit(totals, 2), np.hsplit(elapsed_times, 2), strict=True)
    early_samples, late_samples = (_compute_ratio_samples(*half) for half in halves)
    if _has_drift(late_samples - early_samples, resolution):
        return "it still drifts"
    mean_correlation, pooled_correlation = _compute_correlations(totals, elapsed_times, resolution)
    if mean_correlation > _MAX_MEAN_CORRELATION or pooled_correlation > _MAX_POOLED_CORRELATION:
        return "it varies too slowly"
    samples = _compute_ratio_samples(totals, elapsed_times)
    residuals = (totals - samples.mean() * elapsed_times) / elapsed_times.mean()
    return AverageSamples(samples, late_samples, residuals, resolution, mean_correlation)


def _compute_ratio_samples(totals: BinSums, elapsed_times: BinSums) -> RolloutArray:
    """Return samples with the mean Σ totals / Σ elapsed_times, and that ratio's standard error (the delta method)."""
    rollout_totals, rollout_times = totals.sum(axis=1), elapsed_times.sum(axis=1)
    ratio = rollout_totals.sum() / rollout_times.sum()
    return ratio + (rollout_totals - ratio * rollout_times) / rollout_times.mean()


def _merge_bins(sums: BinSums, segment_count: int) -> Float[np.ndarray, "rollout segment"]:
    return sums.reshape(len(sums), segment_count, -1).sum(axis=2)


def _has_drift(differences: RolloutArray, resolution: float) -> bool:
    """Return whether a t-test rejects that the mean of `differences` is within `resolution` of 0."""
    count = len(differences)
    margin = compute_student_quantile(count - 1, _DRIFT_CONFIDENCE_LEVEL) * differences.std(ddof=1) / count**0.5
    return bool(abs(differences.mean()) > margin + resolution)


def _compute_correlations(totals: BinSums, elapsed_times: BinSums, resolution: float) -> tuple[float, float]:
    """Return the correlation of successive segments by von Neumann's ratio: the mean over rollouts, and pooled.

    Each rollout is centred separately, since a parameter drawn at reset is no failure to mix. The mean is the more
    precise, and the pooled correlation detects a few unstable rollouts among stable ones.
    """
    rollout_times = np.maximum(elapsed_times.sum(axis=1, keepdims=True), np.finfo(float).tiny)
    residuals = totals - totals.sum(axis=1, keepdims=True) * (elapsed_times / rollout_times)
    finer_variations = [(_merge_bins(residuals, count) ** 2).sum(axis=1) for count in _FINER_SEGMENT_COUNTS]
    rounding_variations = ((resolution * _merge_bins(elapsed_times, _SEGMENT_COUNT)) ** 2).sum(axis=1)
    residuals = _merge_bins(residuals, _SEGMENT_COUNT)
    variations = (residuals**2).sum(axis=1)
    # A period near the segment length aliases to a slow wave. Unlike slow mixing, it varies more in finer segments.
    is_varying = variations > np.max([rounding_variations, *finer_variations], axis=0)
    if not is_varying.any():
        return 0.0, 0.0
    variations, successive_variations = variations[is_varying], (np.diff(residuals[is_varying]) ** 2).sum(axis=1) / 2
    mean_correlation = (1 - successive_variations / variations).sum() / len(totals)
    pooled_correlation = 1 - successive_variations.sum() / variations.sum()
    return float(mean_correlation), float(pooled_correlation)
