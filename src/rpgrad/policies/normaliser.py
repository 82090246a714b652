"""The mean and the standard deviation of each continuous observation coordinate."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from rpgrad.type_aliases import FlatObservations

_MIN_RELATIVE_STD = 1e-7  # a standard deviation below this fraction of the mean is float32 rounding error
_MIN_PLACEHOLDER_DISTANCE = 30  # in standard deviations of the later observations
_COLUMN_CHUNK_SIZE = 256  # bounds the float64 copies of a batch of images


class Normaliser(NamedTuple):
    """A policy's input is (observation − shift) / scale."""

    shift: Float[np.ndarray, " continuous_size"]
    scale: Float[np.ndarray, " continuous_size"]

    @classmethod
    def identity(cls, size: int) -> Normaliser:
        return cls(np.zeros(size, np.float32), np.ones(size, np.float32))

    def refit(self, flat_observations: FlatObservations) -> Normaliser:
        """Return the normaliser that standardises `flat_observations`.

        A coordinate that is constant in them keeps its scale, unless its mean has moved by more than that.
        """
        mean, std = np.empty((2, len(self.shift)))
        for start in range(0, len(mean), _COLUMN_CHUNK_SIZE):
            chunk = slice(start, min(start + _COLUMN_CHUNK_SIZE, len(mean)))
            columns = flat_observations[:, chunk].T.astype(float, order="C")
            mean[chunk] = columns.mean(axis=1)
            std[chunk] = np.sqrt(np.square(columns - mean[chunk, None]).mean(axis=1))
        is_varying = std > _MIN_RELATIVE_STD * np.abs(mean) + 1e-30
        scale = np.where(is_varying, std, np.maximum(self.scale, np.abs(mean - self.shift)))
        return Normaliser(mean.astype(np.float32), scale.astype(np.float32))

    def exclude_placeholders(
        self, flat_observations: FlatObservations, is_initial: Bool[np.ndarray, " step"]
    ) -> Normaliser:
        """Return this fit of `flat_observations`, without the `is_initial` ones where they are far from all others.

        A placeholder from `reset`, such as 0 before readings of 300 ± 1, would otherwise determine the scale.
        """
        initial_values = flat_observations[is_initial, : len(self.shift)]
        is_clustered = 4 * initial_values.std(axis=0, dtype=float) < self.scale
        if not is_clustered.any():
            return self
        later = self.refit(flat_observations[~is_initial])
        distances = np.abs(initial_values - later.shift).min(axis=0)
        is_placeholder = is_clustered & (distances > _MIN_PLACEHOLDER_DISTANCE * later.scale)
        return Normaliser(*np.where(is_placeholder, later, self))

    def compute_distance(self, other: Normaliser) -> float:
        """Return the largest change to `other` in any shift, in units of `scale`, or in the logarithm of any scale."""
        changes = np.abs([(other.shift - self.shift) / self.scale, np.log(other.scale / self.scale)])
        return float(changes.max(initial=0))
