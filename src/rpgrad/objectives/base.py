"""The interface of an objective."""

import abc
from typing import Any

import numpy as np

from rpgrad.objectives.horizons import HorizonLaw
from rpgrad.rollouts.batch import Batch
from rpgrad.rollouts.requests import Requests
from rpgrad.type_aliases import RolloutArray, StepArray


class Objective(abc.ABC):
    """The quantity that is estimated and maximised: an expected weighted sum of rewards.

    It is an immutable pytree, and `decay_rate` and the methods that take a batch also run inside a compiled program.

    The caller of a method passes a `HorizonLaw`, which trades rollout length against variance. The objective turns
    that law into horizons and into weights whose weighted sum has the same mean under every law.

    Attributes:
        gamma: the discount factor for each unit of simulator time, which an `Estimator` receives.
    """

    gamma: float

    @property
    @abc.abstractmethod
    def decay_rate(self) -> float:
        """The inverse of the time constant, which is the simulator time over which rewards matter."""

    @abc.abstractmethod
    def draw_horizons(
        self, rng: np.random.Generator, count: int, law: HorizonLaw, stratified: bool = False
    ) -> RolloutArray:
        """Draw `count` horizons, in units of simulator time."""

    @abc.abstractmethod
    def compute_weights(self, batch: Batch, law: HorizonLaw) -> StepArray:
        """Return w_t such that Σ w_t r_t is unbiased for a rollout whose horizon was drawn from `law`."""

    @abc.abstractmethod
    def compute_discounts(self, batch: Batch) -> StepArray:
        """Return the factor on the value of each step's next state. It is 0 where that state is not bootstrapped."""

    @abc.abstractmethod
    def compute_control_variate(self, requests: Requests, law: HorizonLaw) -> RolloutArray:
        """Return a function of each horizon that has mean 0 and correlates with the rollout's total weight."""

    @abc.abstractmethod
    def estimate_rollout_length(self, law: HorizonLaw) -> float:
        """Return the mean number of unit-duration steps in a rollout that does not terminate."""

    @abc.abstractmethod
    def to_keywords(self) -> dict[str, Any]:
        """Return the keywords that select this objective, as JSON values."""
