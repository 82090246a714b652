"""Detect drift in the batches of an env with unseeded noise, whose rollouts cannot be replayed."""

import numpy as np

from rpgrad.rollouts.batch import Batch
from rpgrad.simulators.validation.random_episodes import Finding
from rpgrad.simulators.validation.serial_dependence import has_drift

DRIFT_FINDING = Finding(
    "seed",
    "Its first observations or rewards drift from one rollout to the next, so it keeps state from earlier episodes or "
    "depends on the time. Initialise all state in reset.",
)


def has_batch_drift(batch: Batch) -> bool:
    """Test the first observation and the first rewards of the rollouts, in the order in which they started."""
    requests = batch.requests
    indices = requests.longest_first()
    indices = indices[indices % requests.group_size == 0]  # the rollouts of a group share their seed
    starts = batch.starts[indices]
    if has_drift(np.column_stack([batch.rewards[starts], batch.observations[starts]])):
        return True
    # Each rollout of the first half reaches the median horizon, unless it terminates. A duration may end it sooner.
    indices = indices[: (len(indices) + 1) // 2]
    is_included = batch.step_numbers <= requests.horizons[indices[-1]]
    return batch.duration is None and has_drift(batch.totals(batch.rewards * is_included)[indices, None])
