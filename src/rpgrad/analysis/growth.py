"""Statistical tests for a channel (the reward or a measure) whose discounted sum has no finite mean.

Each test uses deviations from a typical value, so that an offset cannot hide growth. Times are in units of the time
constant −1 / log γ, and rates in its inverse.
"""

import math
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from rpgrad.compilation.tracing import get_namespace
from rpgrad.objectives.base import Objective
from rpgrad.rollouts.batch import Batch
from rpgrad.type_aliases import RolloutArray, StepArray

type StepChannels = Float[np.ndarray, "step channel"]
type RolloutChannels = Float[np.ndarray, "rollout channel"]

MAX_GROWTH_RATE = 0.75  # the estimator's variance is infinite from this rate, and the value from 1
MAX_RETAINED_STEPS = 2**19
PROBE_WINDOW_EDGES = np.array([12.0, 18.0, 24.0, 30.0])  # late enough that t^10 is below MAX_GROWTH_RATE

_EARLY_TIME = 2
_MIN_TOP_STEP_COUNT = 32
_MAX_STEP_RATIO = 10  # so that a few jumps cannot dominate the mean ratio
_MIN_LEVEL_RANGE = 30
_MIN_Z_SCORE = 3.0
_BOUND_ROLLOUT_COUNT = 4  # if so many share the latest time or the largest payout, the sample has reached a bound
_TAIL_RANKS = np.array([4, 16, 64, 256])
_MAX_TAIL_INDEX = 0.7  # the mean is infinite up to 1; the margin allows for sampling error


class GrowthSummary(NamedTuple):
    """What the tests need of a batch. Deviations are from the first step of their rollout.

    Attributes:
        early_levels: the sum of the deviations per time constant, over the first two.
        late_levels: the sum of the deviations over the last time constant, divided by the time of the last step.
            It is 0 if that period overlaps the early one.
        discounted_sums: Σ γ^t x_t.
        values, times: the channels and the time of the first `MAX_RETAINED_STEPS` steps.
    """

    early_levels: RolloutChannels
    late_levels: RolloutChannels
    discounted_sums: RolloutChannels
    values: StepChannels
    times: StepArray


class RetainedSteps(NamedTuple):
    """Consecutive steps of rollouts. A step that `is_usable` either `is_terminal` or is followed by its successor."""

    values: StepChannels
    times: StepArray
    is_terminal: Bool[np.ndarray, " step"]
    is_usable: Bool[np.ndarray, " step"]


def summarize_growth(batch: Batch, objective: Objective, measure_names: tuple[str, ...]) -> GrowthSummary:
    """Return the summary of `batch`, which may be a `TracedBatch`."""
    values, times = batch.stack_channels(measure_names), batch.times * objective.decay_rate
    xp, end_times = get_namespace(values), times[batch.lasts]
    deviations = abs(values - batch.spread(values[batch.starts]))
    late_factors = (end_times >= _EARLY_TIME + 1) / xp.maximum(end_times, 1)
    return GrowthSummary(
        batch.totals(deviations * (times < _EARLY_TIME)[:, None]) / _EARLY_TIME,
        batch.totals(deviations * (times > batch.spread(end_times - 1))[:, None]) * late_factors[:, None],
        batch.totals(values * xp.exp(-times)[:, None]),
        values[:MAX_RETAINED_STEPS],
        times[:MAX_RETAINED_STEPS],
    )


def estimate_steady_growth_rate(deviations: StepArray, times: StepArray) -> float | None:
    """Return the growth rate of `deviations` if it exceeds `MAX_GROWTH_RATE` between all `PROBE_WINDOW_EDGES`."""
    window_indices = np.searchsorted(PROBE_WINDOW_EDGES, times, side="right")
    sums = np.bincount(window_indices, deviations, len(PROBE_WINDOW_EDGES))[1 : len(PROBE_WINDOW_EDGES)]
    if not sums.all():
        return None
    # Require two consecutive increases, since one heavy-tailed outlier can cause a single increase.
    rates = np.diff(np.log(sums)) / np.diff(PROBE_WINDOW_EDGES)[1:]
    return float(rates[-1]) if rates.min() > MAX_GROWTH_RATE else None


def estimate_mean_growth_rate(steps: RetainedSteps, channel: int) -> float | None:
    """Return the rate at which the largest deviations grow on average, if it significantly exceeds `MAX_GROWTH_RATE`.

    Under multiplicative noise the mean can grow while almost every rollout decays. The mean ratio of successive values
    shows that. Ever more of the top steps are tested until the result is significant either way, so a bound that the
    sample reaches takes precedence over any growth below it.
    """
    all_values = steps.values[:, channel]
    values = all_values[steps.is_usable]
    if len(values) < 4 * _MIN_TOP_STEP_COUNT:
        return None
    centre = np.median(values[:: 1 + len(values) // 4096])
    levels = abs(values - centre)
    max_count = len(levels) // 4
    if np.count_nonzero(levels >= levels.max() / _MIN_LEVEL_RANGE) >= max_count:
        return None
    top_indices = np.argpartition(-levels, max_count)[:max_count]
    top_indices = top_indices[levels[top_indices] > 0]
    top_indices = top_indices[np.argsort(-levels[top_indices])]
    levels, step_indices = levels[top_indices], np.flatnonzero(steps.is_usable)[top_indices]
    has_successor = ~steps.is_terminal[step_indices]
    next_indices = step_indices + has_successor
    durations = steps.times[next_indices] - steps.times[step_indices]
    next_levels = abs(all_values[next_indices] - centre) * has_successor
    ratios = np.minimum(next_levels, _MAX_STEP_RATIO * levels) / levels
    excess_ratios = ratios * np.exp(-MAX_GROWTH_RATE * durations) - 1
    count = _MIN_TOP_STEP_COUNT
    while count <= len(levels):
        mean, margin = excess_ratios[:count].mean(), _MIN_Z_SCORE * excess_ratios[:count].std() / math.sqrt(count)
        if mean < -margin:
            break
        if mean > margin and levels[0] > _MIN_LEVEL_RANGE * levels[count - 1] and durations[:count].any():
            return MAX_GROWTH_RATE + math.log1p(mean) / durations[:count].mean()
        count += count // 2
    return None


def estimate_payout_growth_rate(steps: RetainedSteps, channel: int) -> float | None:
    """Return the growth rate of the mean final payout, if it exceeds `MAX_GROWTH_RATE` by its standard error.

    A final payout is the last value of a rollout that is not 0, before a termination or zeros. It has no successor to
    show growth, so the rate is the slope of its logarithm over time, minus the rate at which rollouts stop.
    """
    values = steps.values[:, channel]
    last_indices = np.flatnonzero(steps.is_terminal | ~steps.is_usable)
    if len(last_indices) < 2 * _MIN_TOP_STEP_COUNT or (values[last_indices].all() and not steps.is_terminal.any()):
        return None
    payout_indices = np.maximum.accumulate(np.where(values != 0, np.arange(len(values)), -1))[last_indices]
    has_payout = payout_indices > np.append(-1, last_indices[:-1])
    has_stopped = steps.is_terminal[last_indices] | (has_payout & (payout_indices < last_indices))
    end_indices = np.where(has_payout, payout_indices, last_indices)
    order = np.lexsort((has_stopped, -steps.times[end_indices]))  # the latest first
    times, has_stopped = steps.times[end_indices[order]], has_stopped[order]
    ranks = np.flatnonzero(has_stopped & has_payout[order])
    if len(ranks) < 2 * _MIN_TOP_STEP_COUNT:
        return None
    payouts = values[end_indices[order[ranks]]]
    levels = abs(payouts - np.median(payouts[len(ranks) // 2 :]))[: len(ranks) // 2]
    is_bounded = any((array == array.max()).sum() >= _BOUND_ROLLOUT_COUNT for array in (levels, times[ranks]))
    if is_bounded or not levels.all():
        return None
    # Each stop among k remaining rollouts multiplies the survival function by 1 − 1 / k (Kaplan and Meier).
    log_survival_ratios = np.cumsum(has_stopped * np.log1p(1 / np.maximum(np.arange(len(times)), 1)))

    def fit_rates(count: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the slope and the negative stopping rate for the latest `count` payouts, with standard errors."""
        # Of the rollouts that outlast the earliest of these payouts, take the time until a quarter remain.
        start, end = (np.searchsorted(-times, -times[ranks[index]]) for index in (count - 1, count // 4))
        elapsed_time = times[end] - times[start]
        if not (elapsed_time and end):
            return np.zeros(2), np.full(2, np.inf)
        stopping_rate = (log_survival_ratios[start - 1] - log_survival_ratios[end - 1]) / elapsed_time
        centred_times = times[ranks[:count]] - times[ranks[:count]].mean()
        variation, log_levels = centred_times @ centred_times, np.log(levels[:count])
        slope = centred_times @ log_levels / variation
        stderrs = (
            np.std(log_levels - slope * centred_times) / variation**0.5,
            (1 / end - 1 / start) ** 0.5 / elapsed_time,
        )
        return np.array([slope, -stopping_rate]), np.array(stderrs)

    (rates, stderrs), (late_rates, late_stderrs) = fit_rates(len(levels)), fit_rates(_MIN_TOP_STEP_COUNT)
    # The latest payouts show whether the growth slows down, as that of a polynomial does, or rollouts stop sooner.
    is_growing = np.minimum(rates - stderrs, late_rates + _MIN_Z_SCORE * late_stderrs).sum() > MAX_GROWTH_RATE
    return float(rates.sum()) if is_growing else None


def estimate_tail_index(discounted_sums: RolloutArray) -> float | None:
    """Return the index α of a power-law tail P(|sum| > x) ∝ x^−α, if it is below `_MAX_TAIL_INDEX`.

    The index must also be below 1 between each two `_TAIL_RANKS`, which a single rare penalty does not satisfy.
    """
    if len(discounted_sums) < 2 * _TAIL_RANKS[-1]:
        return None
    levels = np.sort(abs(discounted_sums - np.median(discounted_sums)))[-_TAIL_RANKS]
    if not levels.all():
        return None
    inverse_indices = -np.diff(np.log(levels)) / np.diff(np.log(_TAIL_RANKS))
    is_infinite = inverse_indices.min() > 1 and inverse_indices.mean() > 1 / _MAX_TAIL_INDEX
    return float(1 / inverse_indices.mean()) if is_infinite else None
