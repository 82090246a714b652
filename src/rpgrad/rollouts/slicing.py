"""Derive smaller batches from a batch without running the env again, and flatten pytrees to vectors."""

from dataclasses import replace

import jax
import numpy as np
from jaxtyping import Int, PyTree

from rpgrad.rollouts.batch import Batch, Ending, concatenate_ranges
from rpgrad.rollouts.requests import Requests

_TIME_TOLERANCE = 1e-9  # for the rounding error in `Batch.times`


def select_rollouts(batch: Batch, rollout_slice: slice) -> Batch:
    """Return the batch that `batch.requests[rollout_slice]` would produce."""
    return _slice_batch(batch, batch.requests[rollout_slice], rollout_slice, batch.lengths[rollout_slice])


def shorten_rollouts(batch: Batch, requests: Requests) -> Batch:
    """Return the batch that `requests` would produce. They must have the keys of `batch`, and no longer horizons."""
    lengths = batch.totals((batch.times <= batch.spread(requests.horizons) + _TIME_TOLERANCE).astype(int))
    return _slice_batch(batch, requests, slice(None), lengths)


def take_prefixes(batch: Batch, indices: Int[np.ndarray, " rollout"], lengths: Int[np.ndarray, " rollout"]) -> Batch:
    """Return the first `lengths` steps of the rollouts at `indices`, with requests that produce only those steps."""
    horizons = batch.times[batch.starts[indices] + lengths - 1] + _TIME_TOLERANCE
    requests = replace(batch.requests[indices], horizons=np.maximum(horizons, 0), group_size=1)
    return _slice_batch(batch, requests, indices, lengths)


def flatten_tree(tree: PyTree) -> np.ndarray:
    """Concatenate the leaves of `tree` into one NumPy vector."""
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(tree)])


def _slice_batch(
    batch: Batch, requests: Requests, rollout_slice: slice | np.ndarray, lengths: Int[np.ndarray, " rollout"]
) -> Batch:
    """Return the first `lengths` steps of the rollouts in `rollout_slice`."""
    starts = batch.starts[rollout_slice]
    is_shortened = lengths < batch.lengths[rollout_slice]
    step_indices = concatenate_ranges(starts, lengths)
    last_observations = batch.last_observations[rollout_slice].copy()
    last_observations[is_shortened] = batch.observations[(starts + lengths)[is_shortened]]
    return Batch(
        requests=requests,
        lengths=lengths,
        endings=np.where(is_shortened, Ending.HORIZON, batch.endings[rollout_slice]),
        last_observations=last_observations,
        observations=batch.observations[step_indices],
        actions=batch.actions[step_indices],
        rewards=batch.rewards[step_indices],
        channels={name: values[step_indices] for name, values in batch.channels.items()},
        duration=batch.duration,
        failures=None if batch.failures is None else batch.failures[rollout_slice] & ~is_shortened,
    )
