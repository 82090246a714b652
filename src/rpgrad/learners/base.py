"""The interface between the training loop and a learning algorithm."""

from typing import Any, NamedTuple, Protocol

import numpy as np

from rpgrad.estimators.base import Terms
from rpgrad.objectives.base import Objective
from rpgrad.policies.agent import Agent
from rpgrad.rollouts.batch import Batch, Ending
from rpgrad.rollouts.device_batch import DeviceBatch
from rpgrad.rollouts.requests import Requests

type Metrics = dict[str, float]

SHORT_HORIZON_VALUE = "short_horizon_value"  # the metric in place of `value` if a batch has a smaller γ than the run
MAX_TRACKED_LEVEL = 0.5  # of the metric `exploration`; above it, a batch says little about the policy


class Phase(NamedTuple):
    """A part of a run: the name of its learner, why that one ran, and the run's step count at its start."""

    learner: str
    reason: str
    first_step: int = 0


class RolloutPlan[Context](NamedTuple):
    """The loop runs `requests` under `policy`.

    Attributes:
        context: whatever else the learner needs to use the batch.
        accepts_device_batches: whether all but the first few rollouts may stay on an accelerator.
    """

    policy: Agent
    requests: Requests
    context: Context
    accepts_device_batches: bool = False


class Learner[State](Protocol):
    """A learning algorithm as pure functions of its state. It never steps the env.

    The state is a pytree of arrays and numbers, whose shapes may change. A checkpoint stores it.
    """

    def init_state(self) -> State:
        """Return the state before the first batch."""

    def plan_rollouts(self, state: State) -> RolloutPlan[Any]:
        """Return the rollouts to sample next."""

    def update_state(
        self, state: State, plan: RolloutPlan[Any], batch: Batch, *device_batches: DeviceBatch
    ) -> tuple[State, Metrics | None]:
        """Return the next state and the update's metrics, which are None if `batch` was only a warm-up.

        `device_batches` hold the rollouts that follow those of `batch`, if the plan accepts them.
        """

    def get_policy(self, state: State) -> Agent:
        """Return the latest policy."""

    def get_phase(self, state: State) -> Phase:
        """Return the algorithm that learns from the next batch. The loop sets `first_step`."""


def compute_batch_metrics(batch: Batch, terms: Terms, objective: Objective) -> Metrics:
    rollout_count, truncated_steps = len(batch.lengths), batch.lasts[batch.endings == Ending.TRUNCATED]
    metrics: Metrics = {"lost_weight": 0.0}
    if len(truncated_steps):
        visits = 1 if terms.visits is None else terms.visits[truncated_steps]
        lost_weights = visits * objective.compute_discounts(batch)[truncated_steps]
        metrics["lost_weight"] = float(lost_weights.sum() / rollout_count)
    if terms.values is not None:
        metrics["value"] = mean = float(terms.values.mean())
        if (count := len(terms.values)) > 1:
            metrics["value_stderr"] = float(np.linalg.norm(terms.values - mean)) / (count * (count - 1)) ** 0.5
    return metrics
