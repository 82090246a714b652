"""The result types of the exact solvers."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Bool, Float, Int

from rpgrad.envs.outcomes import Ids


@dataclass(frozen=True, eq=False)
class Solution:
    """The optimal value and action of each state, in the order of `ids.states`, and the initial state's `value`.

    `policy` holds zero-based indices into `ids.actions`. It is 0 where `terminal` is true. `start` holds
    the probability that each state is the initial state.
    """

    values: Float[np.ndarray, " state"]
    policy: Int[np.ndarray, " state"]
    value: float
    ids: Ids
    terminal: Bool[np.ndarray, " state"]
    start: Float[np.ndarray, " state"]


@dataclass(frozen=True, eq=False)
class LinearSolution:
    """The optimal action of an LQG is −`gain` · s, and `value` is its expected return from the initial state."""

    gain: Float[np.ndarray, "action state"]
    value: float


@dataclass(frozen=True)
class Gap:
    """The exact `value` of a policy at the initial state, and the `optimum`."""

    value: float
    optimum: float

    @property
    def gap(self) -> float:
        return max(self.optimum - self.value, 0.0)

    @property
    def percent(self) -> float | None:
        """The gap as a percentage of |`optimum`|, or None if that is 0."""
        return 100 * self.gap / abs(self.optimum) if self.optimum else None
