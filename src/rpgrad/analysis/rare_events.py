"""The most extreme returns that training observed, and the margin that they add to the final confidence intervals.

An evaluation has far fewer rollouts than training, so it can miss a rare cost altogether, and its interval is then
narrow and wrong. The margin bounds the effect of such events from the frequency with which training observed them.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from jaxtyping import Float

from rpgrad.compilation.tracing import get_namespace
from rpgrad.estimate import CONFIDENCE_LEVEL, Estimate, widen_interval
from rpgrad.objectives.base import Objective
from rpgrad.rollouts.batch import Batch
from rpgrad.rollouts.device_batch import DeviceBatch, run_on_batch
from rpgrad.type_aliases import StepArray

type ExtremesTable = Float[np.ndarray, "block column"]
"""One row for each block of consecutive batches. Its columns are the number of independent groups of rollouts, the
steps of one rollout from each, and then for each channel the largest downward and the largest upward deviation."""

MAX_UNOBSERVED_EVENTS = 3.0  # the 95% upper limit of a Poisson mean when the count is 0

_COUNT_COLUMNS = 2
_MIN_BLOCK_FRACTION = 1 / 128  # of all groups so far; it keeps the table's size logarithmic in the run's length
_MIN_DISCOUNT = 1e-8  # dividing by less would amplify rounding errors
_TAIL_PROBABILITY = (1 - CONFIDENCE_LEVEL) / 2
_CESSATION_P_VALUE = 5e-3  # below it, events are attributed to earlier policies
_SIMILAR_SIZE_RATIO = 4


def compute_deviations(batch: Batch, objective: Objective, values: StepArray) -> tuple[float, StepArray]:
    """Return the mean value v of a state in `batch`, and the discounted sum of `values` from each step, minus v.

    A sum is completed with v at its rollout's horizon. Sums, unlike single rewards, also reveal a rare termination
    and a rare state with lasting costs.
    """
    decays = 1 - objective.compute_discounts(batch)
    total_decay = batch.totals(decays).sum()
    mean_value = batch.totals(values).sum() / (total_decay + (total_decay == 0))
    return mean_value, sum_residuals(batch, objective, values - mean_value * decays)


def sum_residuals(batch: Batch, objective: Objective, residuals: StepArray) -> StepArray:
    """Return the sum of `residuals` from each step, discounted to that step."""
    xp = get_namespace(residuals)
    discounts = xp.exp(batch.times * -objective.decay_rate)
    return batch.sums_to_go(discounts * residuals) / xp.maximum(discounts, _MIN_DISCOUNT)


def record_extremes(
    table: ExtremesTable | None,
    batches: Sequence[Batch | DeviceBatch],
    objective: Objective,
    measure_names: tuple[str, ...],
    group_size: int,
) -> ExtremesTable:
    """Return `table` extended by `batches`, in which `group_size` consecutive rollouts share the env's noise."""
    for batch in batches:
        extremes = run_on_batch(batch, _compute_extremes, objective, measure_names)
        row = np.array([[len(batch.lengths) / group_size, batch.steps / group_size, *extremes]])
        if table is None:
            table = row
        elif table[-1, 0] >= _MIN_BLOCK_FRACTION * table[:, 0].sum():
            table = np.concatenate([table, row])
        else:
            table = table.copy()  # a pending checkpoint may refer to the original
            table[-1, :_COUNT_COLUMNS] += row[0, :_COUNT_COLUMNS]
            table[-1, _COUNT_COLUMNS:] = np.maximum(table[-1], row[0])[_COUNT_COLUMNS:]
    assert table is not None
    return table


def _compute_extremes(batch: Batch, objective: Objective, measure_names: tuple[str, ...]) -> list[float]:
    extremes = []
    for values in (batch.rewards, *(batch.channels[name] for name in measure_names)):
        _, deviations = compute_deviations(batch, objective, values)
        extremes += [-deviations.min(), deviations.max()]
    return extremes


@dataclass(frozen=True)
class RareEvents:
    """What training observed, and the scale of the final policy's returns, against which an event is rare.

    Attributes:
        typical_deviations: the largest downward and upward deviation in the median rollout of the final policy.
        mean_values: the mean value of a state under the final policy.
    """

    table: ExtremesTable | None
    typical_deviations: Float[np.ndarray, "channel 2"]
    mean_values: Float[np.ndarray, " channel"]

    @classmethod
    def from_pilot(
        cls, table: ExtremesTable | None, pilot: Batch | None, objective: Objective, measure_names: tuple[str, ...]
    ) -> Self:
        typical_deviations, mean_values = np.zeros((1 + len(measure_names), 2)), np.zeros(1 + len(measure_names))
        if pilot is not None:
            table = record_extremes(table, [pilot], objective, measure_names, group_size=1)
            for channel, values in enumerate(pilot.stack_channels(measure_names).T):
                mean_values[channel], deviations = compute_deviations(pilot, objective, values)
                extremes = [np.maximum.reduceat(sign * deviations, pilot.starts) for sign in (-1, 1)]
                typical_deviations[channel] = np.quantile(extremes, 0.5, axis=1, method="lower").clip(min=0)
        return cls(table, typical_deviations, mean_values)

    def compute_margins(
        self, std: float, rollout_count: int, channel: int = 0, rollout_length: float = 0, threshold_factor: float = 1
    ) -> list[float]:
        """Return how far below and above a mean of `rollout_count` returns the truth may lie due to unsampled events.

        Args:
            std: the standard deviation of those returns, which shows what they did sample.
            rollout_count: the number of those returns.
            channel: 0 for the reward, and 1 + its index for a measure.
            rollout_length: the mean steps of an undiscounted return. A longer one has more events.
            threshold_factor: scales the deviation above which an event counts as unsampled.
        """
        if self.table is None:
            return [0.0, 0.0]
        group_counts, step_counts = self.table[:, :_COUNT_COLUMNS].T
        exposure_ratio = max(1.0, rollout_length * group_counts.sum() / step_counts.sum())
        deviations = self.table[:, _COUNT_COLUMNS:].reshape(len(self.table), -1, 2)[:, channel]
        # An outlier shifts its batch's mean value, which appears as a smaller deviation in the other direction.
        deviations = np.where(_SIMILAR_SIZE_RATIO * deviations < deviations[:, ::-1], 0, deviations)
        thresholds = threshold_factor * (self.typical_deviations[channel] + 2 * std)
        exposures, max_rate = group_counts / exposure_ratio, MAX_UNOBSERVED_EVENTS / rollout_count
        return [
            _bound_tail_mean(side, exposures, threshold, threshold + abs(self.mean_values[channel]), max_rate)
            for side, threshold in zip(deviations.T, thresholds, strict=True)
        ]

    def widen_estimate(
        self, estimate: Estimate, rollout_count: int, channel: int = 0, rollout_length: float = 0
    ) -> Estimate:
        """Return `estimate`, a mean of `rollout_count` returns, with the margins added, also to its measures."""
        measures = {
            name: replace(
                measure, discounted=measure.discounted and self.widen_estimate(measure.discounted, rollout_count, index)
            )
            for index, (name, measure) in enumerate(estimate.measures.items(), start=1)
        }
        margins = self.compute_margins(estimate.stderr * rollout_count**0.5, rollout_count, channel, rollout_length)
        return _add_margins(replace(estimate, measures=measures), *margins)

    def widen_difference(self, difference: Estimate, value: Estimate, rollout_count: int, channel: int = 0) -> Estimate:
        """Widen `difference`, between the final policy, whose estimate is `value`, and another on paired rollouts.

        Pairing cancels most of the ordinary tail, so only outliers count. They may affect either policy.
        """
        measures = dict(difference.measures)
        for index, (name, measure) in enumerate(difference.measures.items(), start=1):
            if measure.discounted and (total := value.measures[name].discounted):
                discounted = self.widen_difference(measure.discounted, total, rollout_count, index)
                measures[name] = replace(measure, discounted=discounted)
        std = value.stderr * rollout_count**0.5
        margin = max(self.compute_margins(std, rollout_count, channel, threshold_factor=2))
        return _add_margins(replace(difference, measures=measures), margin, margin)


def _bound_tail_mean(
    deviations: np.ndarray, exposures: np.ndarray, threshold: float, ordinary_size: float, max_rate: float
) -> float:
    """Return ∫ rate(x) dx from `threshold`, where rate(x) bounds the events above x per rollout.

    Block i has `exposures[i]` rollouts and the maximum `deviations[i]`. No rate exceeds `max_rate`.
    Events that ceased as the policy improved, such as those of an unstable initial policy, are left out.
    """
    from scipy.special import gammaincinv

    end_fractions = np.cumsum(exposures) / exposures.sum()
    event_indices = np.flatnonzero(deviations > threshold)[::-1]  # of equal events, the latest ranks first
    event_indices = event_indices[np.argsort(-deviations[event_indices], kind="stable")]
    sizes = deviations[event_indices]
    # At a constant rate, the k largest events all occur in the first fraction f of training with probability f^k.
    p_values = np.maximum.accumulate(end_fractions[event_indices]) ** np.arange(1, len(sizes) + 1)
    # Each event is tested with those of a similar size, so that an isolated outlier is not dismissed with smaller ones.
    min_similar_sizes = np.minimum(sizes / _SIMILAR_SIZE_RATIO, np.sqrt(sizes) * np.sqrt(ordinary_size))
    similar_counts = np.searchsorted(-sizes, -min_similar_sizes, side="right")
    sizes = sizes[[p_values[index:count].min() > _CESSATION_P_VALUE for index, count in enumerate(similar_counts)]]
    exposure = exposures.sum()
    block_count = exposure**2 / (exposures**2).sum()
    # A block records one event at most, so the rate follows from the fraction of blocks that have one.
    block_fractions = gammaincinv(np.arange(len(sizes)) + 2, 1 - _TAIL_PROBABILITY) / block_count
    with np.errstate(divide="ignore"):
        rates = -np.log1p(-np.minimum(block_fractions, 1)) * block_count / exposure
    return float(np.minimum(rates, max_rate) @ -np.diff(sizes, append=threshold))


def _add_margins(estimate: Estimate, low_margin: float, high_margin: float) -> Estimate:
    """Widen the interval of `estimate`, and its `stderr` accordingly."""
    stderr = math.hypot(estimate.stderr, max(low_margin, high_margin) / 2)
    return replace(widen_interval(estimate, low_margin, high_margin), stderr=stderr)
