"""Long-run averages of the user's measures, from a few long rollouts with the warm-up period discarded."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from rpgrad.analysis.chunks import iter_batches
from rpgrad.analysis.limits import MAX_STORED_STEPS, MAX_WARM_UP_STEPS
from rpgrad.analysis.mixing import BIN_COUNT, AverageSamples, compute_average
from rpgrad.errors import NoValue, RunError
from rpgrad.policies.agent import Policy
from rpgrad.rollouts.batch import Batch, Ending
from rpgrad.rollouts.requests import Requests
from rpgrad.sampling.simulator import Simulator
from rpgrad.type_aliases import RolloutArray

TERMINATION_REASON = "Rollouts terminate, so there is no long run."

_MIN_ROLLOUTS = 24
_MIN_ROLLOUT_STEPS, _MAX_ROLLOUT_STEPS = 80, 20_000  # unless `warm_up` is given
_HORIZON_TO_WARM_UP_RATIO = 5
_RETRY_FACTOR = 4
_PLANNED_FRACTION = 0.85  # of the budget; the rest is for rounding and jitter
# A system that has not mixed reveals no upper bound on its mixing time, so the suggested warm-up is generous.
_SUGGESTION_FACTOR, _MIN_SUGGESTED_STEPS = 16, 10_000
_MAX_SUGGESTED_STEPS = 0.8 * MAX_WARM_UP_STEPS  # the steps per unit of time are only estimated


@dataclass(frozen=True)
class Averages:
    """For each measure, either its samples or the reason why it has no average."""

    results: Mapping[str, AverageSamples | str] = field(default_factory=dict)
    warm_up: float = 0.0
    step_count: int = 0

    def __sub__(self, other: Self) -> Averages:
        def subtract_results(first: AverageSamples | str, second: AverageSamples | str) -> AverageSamples | str:
            return first if isinstance(first, str) else second if isinstance(second, str) else first.subtract(second)

        results = {name: subtract_results(result, other.results[name]) for name, result in self.results.items()}
        return Averages(results, min(self.warm_up, other.warm_up), self.step_count + other.step_count)


@dataclass(frozen=True)
class AverageRollouts:
    """Requests for long rollouts. Each is averaged from its start time, which is 1 to 1.25 times `warm_up`."""

    requests: Requests
    start_times: RolloutArray
    warm_up: float
    is_warm_up_given: bool
    steps_per_time: float

    @classmethod
    def plan_for_budget(cls, requests: Requests, step_count: int, warm_up: float | None, max_steps: float) -> Self:
        """Plan rollouts that take about the `step_count` steps of `requests`, so that bias falls with the budget.

        They are shortened to fit in `max_steps`, but not below the mean horizon of `requests`.
        """
        steps_per_time = step_count / float((1 + requests.horizons).sum())
        total_time = min(step_count, _PLANNED_FRACTION * max_steps) / steps_per_time
        is_warm_up_given = warm_up is not None
        if warm_up is None:
            min_horizon = max(requests.horizons.mean(), _MIN_ROLLOUT_STEPS / steps_per_time)
            horizon = max(min_horizon, min(total_time / _MIN_ROLLOUTS, _MAX_ROLLOUT_STEPS / steps_per_time))
            warm_up = _round_time(horizon / _HORIZON_TO_WARM_UP_RATIO)
        rollout_count = max(_MIN_ROLLOUTS, min(len(requests), int(total_time / (_HORIZON_TO_WARM_UP_RATIO * warm_up))))
        rng = np.random.default_rng(requests.env_keys[0])
        # Jitter both ends of the window, so that a periodic system is not always sampled at the same phase.
        start_times, end_times = warm_up * (rng.random((2, rollout_count)) / 4 + [[1], [_HORIZON_TO_WARM_UP_RATIO]])
        return cls(Requests.of(rng, end_times), start_times, warm_up, is_warm_up_given, steps_per_time)

    def sample_averages(self, simulator: Simulator, policy: Policy, deterministic: bool, max_steps: float) -> Averages:
        """Return the average of each measure. If one has not converged, retry once with a longer default warm-up."""
        names, initial_step_count = simulator.options.measures, simulator.step_count
        plan = replace(self, requests=replace(self.requests, deterministic=deterministic))
        if (step_count := plan._estimate_step_count()) > max_steps:
            reason = f"It needs about {step_count:,.0f} steps, which exceeds the budget. Call evaluate to estimate it."
            return Averages(dict.fromkeys(names, reason), self.warm_up)
        try:
            results = plan._sample_once(simulator, policy)
            has_converged = not any(isinstance(result, str) for result in results.values())
            if not (has_converged or self.is_warm_up_given) and (1 + _RETRY_FACTOR) * step_count <= max_steps:
                requests = replace(plan.requests, horizons=_RETRY_FACTOR * plan.requests.horizons)
                start_times, warm_up = _RETRY_FACTOR * plan.start_times, _RETRY_FACTOR * plan.warm_up
                plan = replace(plan, requests=requests, start_times=start_times, warm_up=warm_up)
                results = plan._sample_once(simulator, policy)
            results = {
                name: plan._format_reason(result) if isinstance(result, str) else result
                for name, result in results.items()
            }
        except NoValue as error:
            results = dict.fromkeys(names, str(error))
        except RunError as error:  # the value does not depend on rollouts this long, so it is still reported
            results = dict.fromkeys(names, f"A long rollout failed. {error}")
        return Averages(results, plan.warm_up, simulator.step_count - initial_step_count)

    def _estimate_step_count(self) -> float:
        return self.steps_per_time * float(self.requests.horizons.sum())

    def _sample_once(self, simulator: Simulator, policy: Policy) -> dict[str, AverageSamples | str]:
        names = simulator.options.measures
        bin_sums, magnitudes, completed_count = [], np.zeros(len(names)), 0
        chunk_size = max(int(len(self.requests) * MAX_STORED_STEPS / self._estimate_step_count()), 1)
        chunks = (self.requests[start : start + chunk_size] for start in range(0, len(self.requests), chunk_size))
        for batch in (batch for chunk in chunks for batch in iter_batches(simulator, policy, chunk)):
            if (batch.endings == Ending.TERMINATED).any():
                raise NoValue(TERMINATION_REASON)
            start_times = self.start_times[completed_count : completed_count + len(batch.lengths)]
            completed_count += len(batch.lengths)
            bin_sums.append(_sum_bins(batch, start_times, names))
            magnitudes += [abs(batch.channels[name]).sum() for name in names]
        elapsed_times, *measure_totals = np.concatenate(bin_sums, axis=1)
        if not all(half.any() for half in np.hsplit(elapsed_times, 2)):
            return dict.fromkeys(names, "too few steps begin")
        magnitudes /= self.requests.horizons.sum() + len(self.requests) / self.steps_per_time
        return {
            name: compute_average(totals, elapsed_times, float(magnitude))
            for name, totals, magnitude in zip(names, measure_totals, magnitudes, strict=True)
        }

    def _format_reason(self, evidence: str) -> str:
        reason = (
            f"It had not converged: {evidence} between times {self.warm_up:.12g} and "
            f"{_HORIZON_TO_WARM_UP_RATIO * self.warm_up:.12g}. The system is unstable or mixes slowly."
        )
        warm_up = max(_SUGGESTION_FACTOR * self.warm_up, _MIN_SUGGESTED_STEPS / self.steps_per_time)
        warm_up = _round_time(min(warm_up, _MAX_SUGGESTED_STEPS / self.steps_per_time))
        if warm_up <= self.warm_up:
            return reason
        step_count = _round_time(_MIN_ROLLOUTS * _HORIZON_TO_WARM_UP_RATIO * warm_up * self.steps_per_time)
        return (
            f"{reason} If it is stable, evaluate with warm_up={warm_up:.12g} (--warm-up), which takes about "
            f"{step_count:,.0f} steps."
        )


def estimate_min_average_steps(rollout_length: float) -> float:
    """Return the least budget that averages need, if a rollout for the value takes `rollout_length` steps."""
    return _MIN_ROLLOUTS * max(rollout_length, _MIN_ROLLOUT_STEPS) / _PLANNED_FRACTION


def _sum_bins(batch: Batch, start_times: RolloutArray, names: tuple[str, ...]) -> np.ndarray:
    """Return the sums of the duration and of each measure, by rollout and by equal bin after `start_times`."""
    fractions = (batch.times - batch.spread(start_times)) / batch.spread(batch.requests.horizons - start_times)
    window_indices = np.clip(np.floor(fractions * BIN_COUNT), -1, BIN_COUNT - 1).astype(int)
    shape = (len(start_times), 1 + BIN_COUNT)  # bin 0 is the warm-up
    bin_indices = batch.spread(np.arange(shape[0]) * shape[1]) + 1 + window_indices
    durations = np.ones(batch.steps) if batch.duration is None else batch.channels[batch.duration]
    columns = (durations, *(batch.channels[name] for name in names))
    return np.array([np.bincount(bin_indices, column, shape[0] * shape[1]).reshape(shape)[:, 1:] for column in columns])


def _round_time(time: float) -> float:
    return float(f"{time:.2g}")
