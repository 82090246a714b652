"""The policy at which the training batches have been best so far. It costs no env steps."""

import math
from typing import NamedTuple, Self

import numpy as np

from rpgrad.learners.base import MAX_TRACKED_LEVEL, SHORT_HORIZON_VALUE, Metrics
from rpgrad.policies.agent import Agent

WINDOW_FRACTION = 0.1  # of the steps so far
MAX_SMOOTHING_RATE = 0.5


class PeakTracker(NamedTuple):
    """A moving average of the metric `value`, and the policy at the maximum of its lower confidence bound.

    Attributes:
        mean: the moving average, or None before the first value.
        variance: the moving average of the squared deviations from `mean`.
        peak_bound: the highest `mean` minus its standard error.
        peak_variables: the `Agent.numbers` of the policy at that time.
        peak_step: the run's step count at that time.
        last_step: the step count after the latest batch in `mean`.
    """

    mean: float | None = None
    variance: float | None = None
    peak_bound: float | None = None
    peak_variables: np.ndarray | None = None
    peak_step: int = 0
    last_step: int = 0

    @property
    def has_declined(self) -> bool:
        """Whether the moving average is below the peak by more than its own noise explains."""
        if self.mean is None or self.variance is None or self.peak_bound is None:
            return False
        return self.mean + math.sqrt(self.variance) / 2 < self.peak_bound

    def observe_update(self, metrics: Metrics, policy: Agent, step_count: int, batch_steps: int) -> Self:
        """Add the `metrics` of a batch of `batch_steps`, before which the run had `policy` and `step_count` steps."""
        value = metrics.get("value", metrics.get(SHORT_HORIZON_VALUE))
        if value is None or not abs(value) < 1e150 or metrics.get("exploration", 0) > MAX_TRACKED_LEVEL:
            return self
        if "exploration" not in metrics:  # when a policy collapses, its critic makes `value` far noisier
            value -= 2 * metrics.get("value_stderr", 0)
        if self.mean is None:
            return self._replace(mean=value, last_step=step_count + batch_steps)
        end_step = step_count + batch_steps
        rate = min((end_step - self.last_step) / (WINDOW_FRACTION * end_step), MAX_SMOOTHING_RATE)
        squared_deviation = (value - self.mean) ** 2
        variance = squared_deviation if self.variance is None else (1 - rate) * self.variance + rate * squared_deviation
        mean = self.mean + rate * (value - self.mean)
        bound = mean - math.sqrt(variance * rate) / 2
        if self.peak_bound is not None and bound < self.peak_bound:
            return self._replace(mean=mean, variance=variance, last_step=end_step)
        return type(self)(mean, variance, bound, policy.numbers, step_count, end_step)
