"""The data points that the experiments produce, and their CSV format."""

import csv
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike

from rpgrad.errors import InputError

type PointsByExperiment = Mapping[str, Sequence[Point]]


@dataclass(frozen=True)
class ExperimentConfig:
    """`run_count` independent runs of each method, each for `scale` times the full iteration count."""

    run_count: int
    scale: float
    seed: int

    def scale_count(self, full_count: int, min_count: int = 20) -> int:
        return max(min_count, round(full_count * self.scale))


class Point(NamedTuple):
    """The mean and standard deviation of `quantity` over runs. The field names are the CSV columns.

    `x` is the iteration, except for the step size in Corollary 1 and γ in Remark 1.
    """

    quantity: str
    series: str
    x: float
    steps: float
    mean: float
    deviation: float
    runs: int

    @classmethod
    def from_samples(cls, quantity: str, series: str, x: float, samples: ArrayLike, step_counts: ArrayLike = 0) -> Self:
        """Summarise `samples` and `step_counts`, which have one entry per run, to six significant digits."""
        values = np.atleast_1d(samples)
        deviation = values.std(ddof=1) if len(values) > 1 else 0
        statistics = (x, np.asarray(step_counts).mean(), values.mean(), deviation)
        x, steps, mean, deviation = (float(f"{statistic:.6g}") for statistic in statistics)
        return cls(quantity, series, x, steps, mean, deviation, len(values))


class Curve(NamedTuple):
    """The numeric fields of the points of one series."""

    x: Float[np.ndarray, " point"]
    steps: Float[np.ndarray, " point"]
    mean: Float[np.ndarray, " point"]
    deviation: Float[np.ndarray, " point"]
    runs: Float[np.ndarray, " point"]

    @property
    def stderr(self) -> Float[np.ndarray, " point"]:
        return self.deviation / np.sqrt(self.runs)


def group_curves(points: Iterable[Point], quantity: str) -> dict[str, Curve]:
    """Group the `points` that measure `quantity` by series."""
    rows_by_series: dict[str, list[tuple[float, ...]]] = {}
    for point in points:
        if point.quantity == quantity:
            rows_by_series.setdefault(point.series, []).append(point[2:])
    return {series: Curve(*np.array(rows).T) for series, rows in rows_by_series.items()}


def select_log_spaced(last_iteration: int, max_count: int) -> list[int]:
    """Return at most `max_count` log-spaced iterations from 1 to `last_iteration`."""
    return sorted({round(iteration) for iteration in np.geomspace(1, last_iteration, max_count)})


def write_points(path: Path, points: Iterable[Point]) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file, lineterminator="\n").writerows([Point._fields, *points])


def read_points(path: Path) -> list[Point]:
    try:
        with path.open(encoding="utf-8", newline="") as file:
            rows = list(csv.reader(file))[1:]
        return [Point._make((*row[:2], *map(float, row[2:6]), int(row[6]))) for row in rows]
    except (OSError, ValueError, IndexError) as error:
        raise InputError(
            f"Cannot read the earlier results in {path}. Omit `only` to run every part: {error}"
        ) from error
