"""The replay buffer: n-step transitions as the rows of one float32 array."""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from rpgrad.objectives.base import Objective
from rpgrad.rollouts.batch import Batch, Ending
from rpgrad.spaces import Spaces

MAX_ELEMENTS, MAX_ROWS = 2**25, 1_000_000

type Rows = Float[np.ndarray, "transition column"]


class Transitions(NamedTuple):
    """The columns of NumPy or JAX rows. `discounts` apply to the value of `next_observations`."""

    observations: Any
    next_observations: Any
    actions: Any
    rewards: Any
    discounts: Any

    @classmethod
    def split(cls, rows: Any, spaces: Spaces) -> Transitions:
        size = spaces.flat_observation_size
        return cls(rows[..., :size], rows[..., size : 2 * size], rows[..., 2 * size : -2], rows[..., -2], rows[..., -1])


def count_columns(spaces: Spaces) -> int:
    return 2 * spaces.flat_observation_size + spaces.action.size + 2


def extract_transitions(batch: Batch, objective: Objective, spaces: Spaces, step_count: int) -> Rows:
    """Return one row for each step of `batch`. It spans `step_count` steps, or as many as its rollout has left."""
    # A rollout's last observation has no mask, so its value is unknown unless the rollout terminated.
    last_indices = batch.spread(batch.lasts - (spaces.masked & (batch.endings != Ending.TERMINATED)))
    step_discounts = objective.compute_discounts(batch)
    indices, rewards, discounts = np.arange(batch.steps), batch.rewards, step_discounts
    for _ in range(step_count - 1):
        has_next = indices < last_indices
        indices = indices + has_next
        rewards = rewards + has_next * discounts * batch.rewards[indices]
        discounts = np.where(has_next, discounts * step_discounts[indices], discounts)
    # A terminal observation is never validated, and its discount is 0.
    last_observations = np.where(batch.endings[:, None] == Ending.TERMINATED, 0, batch.last_observations)
    next_observations = batch.following(batch.observations, last_observations)[indices]
    rows = np.column_stack([batch.observations, next_observations, batch.actions, rewards, discounts])
    return rows[indices <= last_indices].astype(np.float32)


def append_rows(buffer: Rows, rows: Rows) -> Rows:
    """Return `buffer` followed by `rows`, without the oldest quarter if that would exceed the capacity.

    The result is a view of a larger array, into which the next call writes. So `buffer` keeps its contents, and
    each buffer may be extended only once.
    """
    capacity = min(MAX_ROWS, MAX_ELEMENTS // buffer.shape[1])
    if len(buffer) + len(rows) > capacity:
        return np.concatenate([buffer, rows])[-(3 * capacity // 4) :].copy()
    storage, row_count = buffer.base, len(buffer) + len(rows)
    if not (isinstance(storage, np.ndarray) and storage.shape == (capacity, buffer.shape[1])):
        storage = np.empty((capacity, buffer.shape[1]), np.float32)  # its pages are allocated on first use
        storage[: len(buffer)] = buffer
    storage[len(buffer) : row_count] = rows
    return storage[:row_count]


def sample_rows(buffer: Rows, rng: np.random.Generator, shape: tuple[int, ...], recency: float) -> np.ndarray:
    """Draw rows with a density proportional to index ^ (`recency` − 1)."""
    indices = rng.random(shape) ** (1 / recency) * len(buffer)
    return buffer.take(indices.astype(int), axis=0, mode="clip")
