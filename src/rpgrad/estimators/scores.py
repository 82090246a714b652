"""Weighted sums of the score ∇ log π, which convert an estimator's credit to a gradient."""

from itertools import pairwise

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from rpgrad.compilation import programs
from rpgrad.errors import RunError
from rpgrad.policies.agent import Agent
from rpgrad.policies.spec import PolicySpec
from rpgrad.rollouts.batch import Batch
from rpgrad.type_aliases import ParameterVector, StepArray

CHUNK_SIZE = 512


def sum_weighted_scores(agent: Agent, batch: Batch, credit: StepArray, steps: slice = slice(None)) -> ParameterVector:
    """Return Σ `credit` · ∇ log π(a | s) over the `steps` of `batch`, in float64."""
    credit, observations, actions = credit[steps], batch.observations[steps], batch.actions[steps]
    if 2 * np.count_nonzero(credit) < len(credit):
        credit, observations, actions = (array[credit != 0] for array in (credit, observations, actions))
    score_sum, step_count = np.zeros(agent.spec.parameter_count), len(credit)
    if not step_count:
        return score_sum
    credit_scale = np.abs(credit).max()  # dividing by it keeps rewards of any magnitude within the range of float32
    if not np.isfinite(credit_scale):
        raise RunError(f"The estimator returned a credit that is not finite: {credit_scale}.")
    chunk_count, column_count = -(-step_count // CHUNK_SIZE), observations.shape[1] + actions.shape[1] + 1
    packed_steps = np.empty((chunk_count * CHUNK_SIZE, column_count), np.float32)
    np.concatenate([observations, actions, credit[:, None] / credit_scale], axis=1, out=packed_steps[:step_count])
    packed_steps[step_count:, :-1] = packed_steps[0, :-1]  # the padding is a valid step with zero credit
    packed_steps[step_count:, -1] = 0
    program = programs.compile_program(sum_chunk_scores, agent.spec, agent.numbers, packed_steps[:CHUNK_SIZE])
    for chunk in packed_steps.reshape(chunk_count, CHUNK_SIZE, column_count):
        score_sum += np.asarray(program(agent.numbers, chunk))
    return credit_scale * score_sum


def sum_weighted_scores_by_block(
    agent: Agent, batch: Batch, credit: StepArray, first_group_indices: Int[np.ndarray, " block"]
) -> Float[np.ndarray, "block parameter"]:
    """Return `sum_weighted_scores` for each block of consecutive groups. The blocks start at `first_group_indices`."""
    boundaries = [*batch.starts[first_group_indices * batch.requests.group_size], batch.steps]
    return np.array([sum_weighted_scores(agent, batch, credit, slice(*bounds)) for bounds in pairwise(boundaries)])


def sum_chunk_scores(
    spec: PolicySpec, flat_variables: jax.Array, chunk: Float[Array, "step column"]
) -> Float[Array, " parameter"]:
    """Return Σ credit · ∇ log π over `chunk`, whose rows hold a flat observation, a flat action and a credit."""
    split_indices = [spec.spaces.flat_observation_size, chunk.shape[1] - 1]
    flat_observations, flat_actions, credit = jnp.split(chunk, split_indices, axis=1)
    normaliser = spec.unpack_variables(flat_variables)[1]

    def compute_surrogate(parameters: jax.Array) -> jax.Array:
        module = spec.build_module(parameters)

        def compute_log_prob(flat_observation: jax.Array, flat_action: jax.Array) -> jax.Array:
            return spec.compute_distribution(module, normaliser, flat_observation).log_prob(flat_action)

        log_probs = jax.vmap(compute_log_prob)(flat_observations, flat_actions)
        return jnp.sum(credit[:, 0] * log_probs)

    return jax.grad(compute_surrogate)(flat_variables[: spec.parameter_count])
