"""The gradient estimate of a batch that stays on an accelerator."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from rpgrad.estimators.base import Estimator, ValueFunction
from rpgrad.estimators.scores import sum_chunk_scores
from rpgrad.objectives.base import Objective
from rpgrad.policies.agent import Agent
from rpgrad.policies.spec import PolicySpec
from rpgrad.rollouts.device_batch import DeviceBatch, TracedBatch

CHUNK_SIZE = 2**17  # steps in one backward pass


class GradientSums(NamedTuple):
    """What a gradient step needs from a batch.

    Attributes:
        half_sums: Σ credit · ∇ log π over the first half of the groups, and over the second.
        squared_credit: Σ credit².
        values: each group's estimate of the objective.
    """

    half_sums: Float[np.ndarray, "2 parameter"]
    squared_credit: float
    values: Float[np.ndarray, " group"]


def sum_device_gradient(
    agent: Agent, batch: DeviceBatch, estimator: Estimator, objective: Objective, critic: ValueFunction
) -> GradientSums:
    """Run `estimator`, which must be traceable, on the device of `batch` in one call."""
    requests = batch.requests
    boundaries = np.array([0, batch.lengths[: requests.groups // 2 * requests.group_size].sum(), batch.steps])
    half_sums, squared_credit, values = batch.run(
        _sum_gradient, agent.spec, agent.numbers, boundaries, estimator, objective, critic
    )
    return GradientSums(half_sums, float(squared_credit), values[: requests.groups])


def _sum_gradient(
    batch: TracedBatch,
    spec: PolicySpec,
    flat_variables: jax.Array,
    boundaries: jax.Array,
    estimator: Estimator,
    objective: Objective,
    critic: ValueFunction,
) -> tuple[jax.Array, jax.Array, object]:
    terms = estimator.compute_terms(batch, objective, critic)
    credit = jnp.where(batch.is_step, terms.credit, 0)
    credit_scale = jnp.abs(credit).max() + 1e-300  # dividing by it keeps the credit within the range of float32
    packed_steps = jnp.column_stack([batch.observations, batch.actions, (credit / credit_scale).astype(jnp.float32)])
    chunk_size = min(CHUNK_SIZE, batch.steps)

    def sum_range(bounds: jax.Array) -> jax.Array:
        start, stop = bounds

        def add_chunk(chunk_index: jax.Array, score_sum: jax.Array) -> jax.Array:
            step_indices = start + chunk_index * chunk_size + jnp.arange(chunk_size)
            chunk = packed_steps.at[step_indices].get(mode="clip")
            return score_sum + sum_chunk_scores(spec, flat_variables, chunk.at[:, -1].multiply(step_indices < stop))

        return jax.lax.fori_loop(0, -((start - stop) // chunk_size), add_chunk, jnp.zeros(spec.parameter_count))

    half_sums = jax.lax.map(sum_range, jnp.stack([boundaries[:2], boundaries[1:]]))
    return credit_scale * half_sums, credit @ credit, terms.values
