"""Ranking of settings by the interquartile mean of the value over seeds."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from rpgrad.estimate import Estimate, compute_student_quantile, widen_interval
from rpgrad.rollouts.requests import make_rng
from rpgrad.training.run import Run

_BOOTSTRAP_RESAMPLE_COUNT = 4000
_MIN_SEEDS_FOR_BOOTSTRAP_ONLY = 8


@dataclass(frozen=True)
class RankingEntry:
    """One combination of settings.

    Attributes:
        runs: the runs that have a value.
        missing: the number of seeds that failed or have no value.
        value: the interquartile mean over `runs`, or None if there are none. With one run, its bounds are None.
    """

    settings: dict[str, Any]
    runs: list[Run]
    missing: int
    value: Estimate | None

    @classmethod
    def from_runs(cls, settings: dict[str, Any], runs: Sequence[Run | None]) -> Self:
        """Summarise `runs`, which has one item per seed and None for each failed seed."""
        evaluated_runs = [run for run in runs if run and run.value]
        values = [run.value for run in evaluated_runs if run.value]
        value = summarize_seeds(values) if values else None
        return cls(settings, evaluated_runs, len(runs) - len(evaluated_runs), value)

    @property
    def sort_key(self) -> tuple[float, float]:
        """Higher is better. Excluding failed seeds biases `value` upward, so `missing` takes precedence."""
        return -self.missing, self.value.mean if self.value else -np.inf

    def to_json(self) -> dict[str, Any]:
        value = self.value and self.value.to_json()
        return {"settings": self.settings, "seeds": len(self.runs), "missing": self.missing, "value": value}


@dataclass(frozen=True)
class Winner:
    """The top-ranked settings, re-evaluated on independent rollouts to remove the selection bias of evaluation.

    Attributes:
        value: the interquartile mean of the re-evaluated values over seeds.
        run: the run with the highest value in the original evaluation.
        run_value: the re-evaluated value of `run`.
    """

    settings: dict[str, Any]
    value: Estimate
    run: Run
    run_value: Estimate

    def to_json(self) -> dict[str, Any]:
        values = {"value": self.value.to_json(), "run_value": self.run_value.to_json()}
        return {"settings": self.settings, "run": str(self.run.folder), **values}


@dataclass(frozen=True)
class Ranking:
    """The entries for one `problem` (an env with its arguments, and an objective), best first."""

    problem: dict[str, Any]
    standings: list[RankingEntry]
    winner: Winner | None = None

    def to_json(self) -> dict[str, Any]:
        standings = [entry.to_json() for entry in self.standings]
        return {"problem": self.problem, "standings": standings, "winner": self.winner and self.winner.to_json()}


def summarize_seeds(values: Sequence[Estimate]) -> Estimate:
    """Return the interquartile mean of `values`, with the median asymmetry of their intervals as a further margin.

    That asymmetry is due to skewness and rare events. Most seeds then err in the same direction, which their spread
    does not show and more seeds do not cancel.
    """
    estimate = estimate_interquartile_mean([value.mean for value in values])
    if len(values) < 2:
        return estimate
    asymmetry = float(np.median([value.low + value.high - 2 * value.mean for value in values]))
    return widen_interval(estimate, max(-asymmetry, 0), max(asymmetry, 0))


def estimate_interquartile_mean(values: Sequence[float]) -> Estimate:
    """Return the mean of the middle half of `values`, with a 95% bootstrap confidence interval.

    The percentile interval undercovers for few seeds, so its level is widened as Student's t widens the normal
    interval (Hesterberg's expanded percentile interval). It still lies within the range of `values`, which with two
    seeds excludes the true centre half the time. For small samples it is therefore extended to contain the t interval.
    """
    from scipy import stats

    seed_count, mean = len(values), float(stats.trim_mean(values, 0.25))
    if seed_count < 2:
        return Estimate(mean, None, None, None)
    sorted_values, t_quantile = np.sort(values), compute_student_quantile(seed_count - 1)
    resamples = make_rng(0, "bootstrap").choice(sorted_values, (_BOOTSTRAP_RESAMPLE_COUNT, seed_count))
    bootstrap_means = stats.trim_mean(resamples, 0.25, axis=1)
    tail_probability = stats.norm.sf(t_quantile * np.sqrt(seed_count / (seed_count - 1)))
    low, high = np.quantile(bootstrap_means, [tail_probability, 1 - tail_probability]).tolist()
    if seed_count < _MIN_SEEDS_FOR_BOOTSTRAP_ONLY:
        half_width = float(t_quantile * stats.sem(sorted_values))
        low, high = min(low, mean - half_width), max(high, mean + half_width)
    return Estimate(mean, float(bootstrap_means.std()), low, high)
