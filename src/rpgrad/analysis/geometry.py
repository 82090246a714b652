"""Norms of and angles between mean vectors, from independent pairs of samples.

Noise biases the norm and the angle of a sample mean, so these use unbiased estimates of squared norms and inner
products. Each interval is the worst case over the 95% intervals of its two components.
"""

import math

import numpy as np

from rpgrad.analysis.certify import VectorSamples, compute_mean_cross_product, estimate_squared_norm
from rpgrad.estimate import Estimate, compute_student_quantile


def estimate_relative_norm(samples: VectorSamples, reference: VectorSamples) -> Estimate | None:
    """Estimate ‖E samples‖ / ‖E reference‖. Return None if the interval of the denominator includes 0."""
    reference_norm, reference_low, reference_high = _estimate_norm(reference)
    if not reference_low:
        return None
    norm, low, high = _estimate_norm(samples)
    return _create_estimate(norm / reference_norm, low / reference_high, high / reference_low, len(reference))


def estimate_angle(samples: VectorSamples, reference: VectorSamples) -> Estimate | None:
    """Estimate the degrees between E samples and E reference. Return None if the latter's norm may be 0."""
    reference_norm, reference_low, _ = _estimate_norm(reference)
    if not reference_low:
        return None
    count, parallel = len(samples), _estimate_projection(samples, reference)
    jackknife_replicates = [
        _estimate_projection(np.delete(samples, index, 0), np.delete(reference, index, 0)) for index in range(count)
    ]
    margin = compute_student_quantile(count - 1) * math.sqrt((count - 1) * np.var(jackknife_replicates))
    orthogonal, *orthogonal_bounds = _estimate_norm(samples - parallel / reference_norm * reference)
    corner_angles = [
        math.degrees(math.atan2(y, x)) for y in orthogonal_bounds for x in (parallel - margin, parallel + margin)
    ]
    angle = math.degrees(math.atan2(orthogonal, parallel))
    return _create_estimate(angle, min(corner_angles), max(corner_angles), count)


def _estimate_norm(samples: VectorSamples) -> tuple[float, float, float]:
    """Return an estimate of ‖E samples‖, and the bounds of its 95% interval."""
    squared_norm = estimate_squared_norm(samples)
    return math.sqrt(max(squared_norm.mean, 0)), math.sqrt(squared_norm.low), math.sqrt(squared_norm.high)


def _estimate_projection(samples: VectorSamples, reference: VectorSamples) -> float:
    """Estimate the scalar projection of E samples onto E reference."""
    reference_norm = math.sqrt(max(compute_mean_cross_product(reference, reference), 1e-300))
    return compute_mean_cross_product(samples, reference) / reference_norm


def _create_estimate(mean: float, low: float, high: float, sample_count: int) -> Estimate:
    """Return an `Estimate` whose standard error is derived from the interval [`low`, `high`]."""
    return Estimate(mean, (high - low) / (2 * compute_student_quantile(sample_count - 1)), low, high)
