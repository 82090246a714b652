"""Admission control for one queue, and routing among several queues.

Both are uniformised: a step is one event, sampled in proportion to the rates. A service event at an empty
queue leaves the state unchanged.
"""

from collections.abc import Callable, Sequence
from functools import partial
from types import ModuleType

import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike

from rpgrad.envs.compiled import Transition
from rpgrad.envs.counting import (
    CountingEnv,
    Counts,
    Indices,
    Scalar,
    check_non_negative_scalar,
    check_non_negative_vector,
)
from rpgrad.errors import InputError, check_count


class AdmissionQueue(CountingEnv):
    """Reject (0) or admit (1) the arriving job. An admitted job pays its class's fee, and incurs a holding cost.

    The observation is the queue length, and the class of the arriving job: from 1 up, or 0 if there is none.
    """

    fees: Float[np.ndarray, " job_class"]
    holding_cost: Scalar

    def __init__(
        self,
        arrival_rates: Sequence[float] = (0.5, 0.4, 0.3),
        fees: Sequence[float] = (4.0, 8.0, 16.0),
        service_rate: float = 1.0,
        holding_cost: float = 0.25,
        capacity: int = 20,
    ) -> None:
        rates = check_non_negative_vector("arrival_rates", arrival_rates)
        class_fees = check_non_negative_vector("fees", fees)
        if len(rates) != len(class_fees):
            raise InputError(f"There are {len(rates)} arrival_rates but {len(class_fees)} fees. Pass one per class.")
        self.fees = np.append(0, class_fees)
        self.holding_cost = check_non_negative_scalar("holding_cost", holding_cost)
        max_counts = check_count("capacity", capacity), len(rates)
        super().__init__(max_counts, 2, np.append(check_non_negative_scalar("service_rate", service_rate), rates))

    def advance(self, state: Counts, action: Indices, event: Indices, xp: ModuleType) -> Transition:
        length, job_class = state[..., 0], state[..., 1]
        admitted = ((job_class > 0) & (action == 1) & (length < self.max_counts[0])).astype(length.dtype)
        length = length + admitted
        revenue, cost = admitted * xp.asarray(self.fees)[job_class], self.holding_cost * length
        info = {"revenue": revenue, "cost": cost, "length": length, "rejected": (job_class > 0) - admitted}
        next_state = xp.stack([xp.maximum(length - (event == 0), 0), event], axis=-1)
        return Transition(next_state, revenue - cost, info=info)

    def rule(self, threshold: ArrayLike | None = None) -> Callable[[Counts], int]:
        """Return the rule that admits while the queue length is below `threshold`: one number, or one per class.

        By default a job is admitted if its fee covers the expected cost of its own waiting time (Naor's rule).
        """
        if threshold is None:
            waiting_costs = self.holding_cost * np.arange(1, self.max_counts[0] + 1)
            threshold = (waiting_costs <= self.fees[1:, None] * self.event_probabilities[0]).sum(axis=1)
        thresholds, class_count = check_non_negative_vector("threshold", threshold), self.max_counts[1]
        if len(thresholds) not in (1, class_count):
            raise InputError(
                f"threshold must be one number, or one for each of the {class_count} classes, not {threshold!r}."
            )
        return partial(_apply_threshold_rule, (0, *np.broadcast_to(thresholds, class_count).tolist()))


class RoutingQueues(CountingEnv):
    """Choose the queue that the next job joins, if one arrives. A job routed to a full queue is lost.

    The observation is the number of jobs in each queue.
    """

    holding_cost: Scalar
    loss_cost: Scalar

    def __init__(
        self,
        arrival_rate: float = 1.3,
        service_rates: Sequence[float] = (1.0, 0.5, 0.15),
        holding_cost: float = 1.0,
        loss_cost: float = 100.0,
        capacity: int = 10,
    ) -> None:
        rates = check_non_negative_vector("service_rates", service_rates)
        self.holding_cost = check_non_negative_scalar("holding_cost", holding_cost)
        self.loss_cost = check_non_negative_scalar("loss_cost", loss_cost)
        max_counts = (check_count("capacity", capacity),) * len(rates)
        super().__init__(
            max_counts, len(rates), np.append(rates, check_non_negative_scalar("arrival_rate", arrival_rate))
        )

    def advance(self, state: Counts, action: Indices, event: Indices, xp: ModuleType) -> Transition:
        queue_indices = np.arange(self.action_count)
        lengths_after_arrival = state + ((event[..., None] == self.action_count) & (action[..., None] == queue_indices))
        length, lost = state.sum(axis=-1), (lengths_after_arrival > self.max_counts[0]).sum(axis=-1)
        cost = self.holding_cost * length + self.loss_cost * lost
        next_state = xp.clip(lengths_after_arrival - (event[..., None] == queue_indices), 0, self.max_counts[0])
        return Transition(next_state, -cost, info={"cost": cost, "length": length, "lost": lost})

    def rule(self) -> Callable[[Counts], int]:
        """Return the join-the-shortest-queue rule, which breaks ties by the highest service rate."""
        return partial(
            _select_shortest_queue, tuple(np.argsort(-self.event_probabilities[:-1], kind="stable").tolist())
        )


def _apply_threshold_rule(thresholds: tuple[float, ...], observation: Counts) -> int:
    return int(observation[0] < thresholds[int(observation[1])])


def _select_shortest_queue(queues_by_rate: tuple[int, ...], observation: Counts) -> int:
    return min(queues_by_rate, key=lambda queue: observation[queue])
