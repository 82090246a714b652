"""The margin for events that an evaluation sampled only a few times, or never.

A rare cost late in a rollout is discounted to almost nothing, so the returns do not show that it can also occur early.
Its undiscounted size does.
"""

from dataclasses import dataclass, replace
from typing import Self

import jax
import numpy as np
from jaxtyping import Float

from rpgrad.analysis.rare_events import MAX_UNOBSERVED_EVENTS, ExtremesTable, RareEvents, sum_residuals
from rpgrad.compilation.tracing import get_namespace
from rpgrad.estimate import Estimate, widen_interval
from rpgrad.objectives.base import Objective
from rpgrad.rollouts.batch import Batch
from rpgrad.type_aliases import RolloutArray, StepArray

type RolloutExtremes = Float[np.ndarray, "rollout channel 2"]
"""The largest downward and the largest upward deviation in each rollout."""

_MAX_BLOCK_COUNT = 512
_MAX_CONSTANT_VARIATION = 1e-10  # relative; the rounding error of sums in float64
_TAIL_THRESHOLD = 3  # times the 80% quantile of the deviations. A normal sample rarely exceeds it
_TAIL_MASS_FACTOR = 2  # α / (α − 1) − 1, for a tail P(X > x) ∝ x^−α with α = 1.5


def compute_rollout_extremes(batch: Batch, objective: Objective, measure_names: tuple[str, ...]) -> RolloutExtremes:
    """Return the extremes of the reward and of each measure in `batch`, which may be a `TracedBatch`.

    Deviations are as in `compute_deviations`, but from each rollout's own mean value, so that batching has no effect.
    """
    xp, rollout_count = get_namespace(batch.rewards), len(batch.lengths)

    def compute_maxima(values: StepArray) -> RolloutArray | jax.Array:
        if xp is np:
            return np.maximum.reduceat(values, batch.starts)
        return jax.ops.segment_max(values, batch.spread(xp.arange(rollout_count)), rollout_count)

    decays, extremes = 1 - objective.compute_discounts(batch), []
    total_decays = batch.totals(decays)
    for values in (batch.rewards, *(batch.channels[name] for name in measure_names)):
        mean_values = batch.totals(values) / (total_decays + (total_decays == 0))
        deviations = sum_residuals(batch, objective, values - batch.spread(mean_values) * decays)
        extremes += [compute_maxima(-deviations), compute_maxima(deviations)]
    return xp.maximum(xp.stack(extremes, axis=1), 0).reshape(rollout_count, -1, 2)


def compute_tail_margins(values: np.ndarray) -> tuple[float, float]:
    """Return what a heavy tail beyond the extremes of `values` may subtract from their mean, and add to it.

    Under infinite variance most samples lack that tail, so their standard error and skewness are both too small.
    """
    deviations = values - np.median(values)
    excesses = np.array([-deviations.min(), deviations.max()]) - _TAIL_THRESHOLD * np.quantile(abs(deviations), 0.8)
    low_margin, high_margin = (_TAIL_MASS_FACTOR * excesses.clip(min=0) / values.size).tolist()
    return low_margin, high_margin


@dataclass(frozen=True)
class Outliers:
    """The extremes of an evaluation's rollouts.

    Attributes:
        lengths: the steps of each rollout.
        total_weight: the mean of Σ w_t. That many steps contain as many events as affect one return.
        is_difference: whether `extremes` are what pairing with another policy has not cancelled.
    """

    extremes: RolloutExtremes
    lengths: RolloutArray
    total_weight: float
    is_difference: bool = False

    def __sub__(self, other: Self) -> Self:
        changes = self.extremes - other.extremes
        return replace(self, extremes=np.maximum(changes, -changes[..., ::-1]).clip(min=0), is_difference=True)

    def estimate_mean(self, returns: RolloutArray, channel: int, step_count: int, prior_step_count: int) -> Estimate:
        """Estimate the mean of `returns`. The margin widens only the interval: `stderr` remains that of the sample.

        If `returns` are all equal, the margin allows for an event that neither they nor `prior_step_count` earlier
        steps contain. Its size is taken to be that of a return, as for a termination, or else 1, as for a flag.
        """
        estimate = Estimate.of(returns, step_count)
        if np.ptp(returns) <= _MAX_CONSTANT_VARIATION * abs(estimate.mean):
            size = abs(estimate.mean) or float(not self.is_difference)
            margin = size * MAX_UNOBSERVED_EVENTS * self.total_weight / float(self.lengths.sum() + prior_step_count)
            estimate = widen_interval(estimate, margin, margin)
        extremes = self.extremes[:, [channel]]
        events = RareEvents(self._tabulate(extremes), np.median(extremes, axis=0), np.array([estimate.mean]))
        # The last bits of `extremes` depend on the batching, and so on the number of workers.
        margins = (float(f"{margin:.3g}") for margin in events.compute_margins(float(returns.std()), len(returns)))
        widened = widen_interval(estimate, *margins)
        low_margin, high_margin = compute_tail_margins(returns)
        low, high = min(widened.low, estimate.low - low_margin), max(widened.high, estimate.high + high_margin)
        return replace(estimate, low=low, high=high)

    def _tabulate(self, extremes: RolloutExtremes) -> ExtremesTable:
        """Return a table with the longest rollouts first.

        `RareEvents` omits events that occur only in its first rows. Here those are due to growth with time, and cannot
        occur early in a rollout.
        """
        order = np.argsort(-self.lengths, kind="stable")
        starts = np.arange(0, len(order), -(-len(order) // _MAX_BLOCK_COUNT))
        step_counts = np.add.reduceat(self.lengths[order], starts)
        maxima = np.maximum.reduceat(extremes[order], starts).reshape(len(starts), -1)
        return np.column_stack([step_counts / self.total_weight, step_counts, maxima])
