"""The interface of an estimator: it plans rollouts, and then weights the score of each step."""

import abc
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Shaped

from rpgrad.compilation.tracing import get_namespace
from rpgrad.objectives.base import Objective
from rpgrad.objectives.horizons import HorizonLaw
from rpgrad.rollouts.batch import Batch, Ending
from rpgrad.rollouts.requests import Requests
from rpgrad.type_aliases import FlatObservations, StepArray

type ValueFunction = Callable[[FlatObservations], StepArray]
"""Returns V for each flat observation. It must be fixed before the batch that it is applied to is sampled."""


class Terms(NamedTuple):
    """An estimator's output for one batch.

    Attributes:
        credit: the weight of each step's score. A group's gradient estimate is its Σ credit · ∇ log π(a | s).
        values: each group's estimate of the value J, for the learning curve.
        visits: the discounted occupancy weight of each step's state, for natural steps. None means equal weights.
        errors: each step's temporal-difference error δ, if the estimator computes them.
    """

    credit: StepArray
    values: Float[np.ndarray, " group"] | None = None
    visits: Shaped[np.ndarray, " step"] | None = None
    errors: StepArray | None = None


class SamplingDesign(NamedTuple):
    """The learner's recommendation for sampling the next batch, based on earlier batches.

    Attributes:
        group_size: the number of rollouts that should share the env's noise.
        flat: the `HorizonLaw.flat` that minimises variance × steps.
        shared_variance_fraction: the fraction of a return's variance that the rollouts of a group have in common.
    """

    group_size: int
    flat: float
    shared_variance_fraction: float


class Estimator(abc.ABC):
    """Subclass this and pass an instance as `estimator=` to `train` or `gradient`."""

    group_size: int = 1
    """The number of rollouts that together give one independent estimate."""

    uses_critic: bool = False
    """Whether to fit a critic. Without one, `terms` receives V = 0."""

    @abc.abstractmethod
    def plan(self, rng: np.random.Generator, groups: int, gamma: float) -> Requests:
        """Return the requests for `groups` groups of rollouts, drawn with `rng` for the discount factor `gamma`."""

    @abc.abstractmethod
    def terms(self, batch: Batch, gamma: float, critic: ValueFunction) -> Terms:
        """Return the terms for `batch`, which was sampled from the requests that `plan` returned."""

    # The library calls the members below. They are not part of the interface that users implement.

    adapted_law: HorizonLaw | None = None  # set by `adapt` if the estimator follows the design

    @property
    def is_traceable(self) -> bool:  # whether it is a pytree whose `terms` accepts a `TracedBatch`
        return False

    def adapt(self, design: SamplingDesign) -> Estimator:
        return self

    def plan_rollouts(self, rng: np.random.Generator, group_count: int, objective: Objective) -> Requests:
        return self.plan(rng, group_count, objective.gamma)

    def compute_terms(self, batch: Batch, objective: Objective, critic: ValueFunction) -> Terms:
        return self.terms(batch, objective.gamma, critic)


def predict_zero_values(flat_observations: FlatObservations) -> StepArray:
    return get_namespace(flat_observations).zeros(len(flat_observations))


def td_errors(batch: Batch, gamma: float, critic: ValueFunction) -> tuple[StepArray, StepArray]:
    """Return δ = r + γ V(s′) − V(s) and V(s) for each step of `batch`. V is `critic`, and 0 after termination."""
    xp = get_namespace(batch.rewards)
    # The observation after termination may be invalid. Its discount is 0, so any valid one can replace it.
    is_terminated = batch.endings[:, None] == Ending.TERMINATED.value
    last_observations = xp.where(is_terminated, batch.observations[batch.lasts], batch.last_observations)
    predictions = xp.asarray(critic(xp.concatenate([batch.observations, last_observations])), float)
    values, final_values = predictions[: batch.steps], predictions[batch.steps :]
    return batch.rewards + batch.discounts(gamma) * batch.following(values, final_values) - values, values
