"""The interface between the off-policy learner and the model from which it derives policies."""

from typing import Protocol

import numpy as np

from rpgrad.objectives.base import Objective
from rpgrad.policies.agent import Agent
from rpgrad.rollouts.batch import Batch


class QModel[State](Protocol):
    """A Q-function with its data, as pure functions of a pytree.

    Attributes:
        batch_fraction: the steps in a batch, as a fraction of the steps so far.
    """

    batch_fraction: float

    def init_state(self) -> State:
        """Return the state before the first batch."""

    def store_batch(self, state: State, batch: Batch, objective: Objective) -> State:
        """Add `batch`, which any policy may have sampled, to the data."""

    def fit(self, state: State, step_count: int, rng: np.random.Generator) -> State:
        """Improve the Q-function and the policy on the data, which came from `step_count` env steps."""

    def has_full_horizon(self, state: State, step_count: int) -> bool:
        """Return whether `fit` discounts as the batches' objective does, and not more."""

    def get_policy(self, state: State) -> Agent:
        """Return the policy whose mode is the best known action."""

    def get_exploring_policy(self, state: State, level: float) -> Agent:
        """Return a policy that explores most if `level` is 1, and hardly at all if it is near 0."""
