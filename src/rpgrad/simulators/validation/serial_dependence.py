"""Rank tests of whether consecutive rows of a series are independent and identically distributed."""

from collections.abc import Iterator

import numpy as np
from jaxtyping import Float

_MAX_COLUMN_COUNT = 256
_MAX_CUSUM = 2.8  # the supremum of a Brownian bridge exceeds this with probability 3e-7
_MAX_AUTOCORRELATION, _MIN_UNTIED_COUNT, _MIN_SERIES_LENGTH = 0.7, 8, 48

type Series = Float[np.ndarray, "row column"]


def has_drift(series: Series) -> bool:
    """Return whether the level of some column changes along `series`, by the cumulative sums of its ranks."""
    return any(np.abs(np.cumsum(ranks)).max() > _MAX_CUSUM * np.linalg.norm(ranks) for ranks in _iter_ranks(series))


def is_autocorrelated(series: Series) -> bool:
    """Return whether consecutive rows are alike in some column, as on a moving window of data."""
    return len(series) >= _MIN_SERIES_LENGTH and any(
        ranks[1:] @ ranks[:-1] > _MAX_AUTOCORRELATION * (ranks @ ranks) for ranks in _iter_ranks(series)
    )


def _iter_ranks(series: Series) -> Iterator[np.ndarray]:
    """Yield the centred midranks of each column that varies enough for a test."""
    for column in series[:, (series != series[:1]).any(axis=0)].T[:_MAX_COLUMN_COUNT]:
        _, indices, counts = np.unique(column, return_inverse=True, return_counts=True)
        if len(column) - counts.max() >= _MIN_UNTIED_COUNT:
            yield (np.cumsum(counts) - counts / 2)[indices] - len(column) / 2
