"""The affine map from a policy's continuous actions to the env's."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from jaxtyping import Bool, Float

_MAX_FINITE_BOUND = 1e9  # envs often declare an unbounded Box with the largest number of its dtype
_MIN_WIDE_RANGE = 1e6
_MIN_RELATIVE_SCALE = 1e-3  # as a fraction of the only bound of a coordinate

type _CoordinateArray = Float[np.ndarray, "*batch continuous_size"]


@dataclass(frozen=True, eq=False)
class Scaling:
    """Converts from a policy's units, in which a bounded action spans [-1, 1], to the env's."""

    offset: _CoordinateArray
    scale: _CoordinateArray
    low: _CoordinateArray
    high: _CoordinateArray
    is_integer: Bool[np.ndarray, " continuous_size"]
    is_unbounded: Bool[np.ndarray, " continuous_size"]

    @classmethod
    def from_bounds(
        cls, low: _CoordinateArray, high: _CoordinateArray, is_integer: Bool[np.ndarray, " continuous_size"]
    ) -> Scaling:
        has_low, has_high = low > -_MAX_FINITE_BOUND, high < _MAX_FINITE_BOUND
        start = np.where(has_low, low, np.where(has_high, high - 2, -1))
        end = np.where(has_high, high, start + 2)
        # An integer range is widened by 0.5 on each side, so that equally wide intervals round to each value.
        scale = np.where(end > start, (end - start + is_integer) / 2, 1)
        max_float = np.finfo(np.float32).max
        arrays = ((start + end) / 2, scale, low.clip(-max_float, max_float), high.clip(-max_float, max_float))
        offset, scale, low, high = (array.astype(np.float32) for array in arrays)
        return cls(offset, scale, low, high, is_integer, ~(has_low & has_high))

    @property
    def is_bounded(self) -> bool:
        return not self.is_unbounded.any()

    @cached_property
    def is_wide(self) -> Bool[np.ndarray, " continuous_size"]:
        """Whether a coordinate's bounds include 0 and are so far apart that they say little about its scale."""
        return ~self.is_unbounded & (2 * self.scale >= _MIN_WIDE_RANGE) & (self.low <= 0) & (self.high >= 0)

    @cached_property
    def policy_bounds(self) -> Float[np.ndarray, "2 continuous_size"]:
        """`low` and `high` in the policy's units, within ±1e9."""
        bounds = (np.array([self.low, self.high], float) - self.offset) / self.scale
        return bounds.clip(-_MAX_FINITE_BOUND, _MAX_FINITE_BOUND)

    @cached_property
    def initial_frame(self) -> tuple[_CoordinateArray, _CoordinateArray]:
        """The centre and the scale, in the policy's units, around which a new network explores.

        A wide coordinate starts at the env's 0, with the geometric mean of one env unit and its range as the scale.
        """
        # In float32, a unit step away from a large bound would round to nothing.
        scales = np.maximum(_MIN_RELATIVE_SCALE * np.abs(self.offset) * self.is_unbounded, 1)
        return np.where(self.is_wide, -self.offset / self.scale, 0), np.where(self.is_wide, self.scale**-0.5, scales)

    def to_env(self, flat_actions: Float[Any, "*batch action_size"]) -> Float[Any, "*batch action_size"]:
        """Scale, round and clip NumPy or JAX `flat_actions` from the policy's units to the env's."""
        if not (continuous_size := self.offset.shape[-1]):
            return flat_actions
        xp = flat_actions.__array_namespace__()
        values = self.offset + self.scale * flat_actions[..., :continuous_size]
        if self._has_integers:
            values = xp.where(self.is_integer, xp.round(values), values)
        values = xp.minimum(xp.maximum(values, self.low), self.high)
        if continuous_size == flat_actions.shape[-1]:
            return values
        return xp.concatenate([values, flat_actions[..., continuous_size:]], axis=-1)

    def repeat_rows(self, row_count: int) -> Scaling:
        """Return this scaling tiled for exactly `row_count` actions, since broadcasting dominates NumPy's cost."""
        arrays = np.stack([self.offset, self.scale, self.low, self.high])
        offset, scale, low, high = arrays[:, None].repeat(row_count, axis=1)
        return replace(self, offset=offset, scale=scale, low=low, high=high)

    @cached_property
    def _has_integers(self) -> bool:
        return bool(self.is_integer.any())
