"""Behaviour cloning: fit a policy's parameters to demonstrated actions by maximum likelihood."""

from dataclasses import replace
from functools import partial
from typing import cast

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, PyTree

from rpgrad.compilation import programs
from rpgrad.errors import RunError
from rpgrad.policies.agent import Agent
from rpgrad.policies.network import Network
from rpgrad.policies.spec import PolicySpec
from rpgrad.spaces import Layout
from rpgrad.type_aliases import FlatActions, FlatObservations

RANDOM_ACTION_PROBABILITY = 0.15  # of a uniformly random option, for an unordered categorical coordinate
_DATASET_SIZE, _MINIBATCH_SIZE, _ITERATION_COUNT = 4096, 128, 1500
_LEARNING_RATE = 0.02


def convert_to_policy_units(layout: Layout, flat_actions: FlatActions) -> FlatActions:
    scaling, continuous_size = layout.scaling, layout.continuous_size
    continuous = (flat_actions[:, :continuous_size].astype(float) - scaling.offset) / scaling.scale
    return np.hstack([continuous, flat_actions[:, continuous_size:]])


def clone_behaviour(
    agent: Agent,
    flat_observations: FlatObservations,
    flat_actions: FlatActions,
    stds: Float[np.ndarray, " action_size"],
    rng: np.random.Generator,
) -> Agent:
    """Return `agent` fitted to take `flat_actions` at `flat_observations`, with the standard deviations `stds`.

    `flat_actions` are in the env's units, and `stds` in the policy's.
    """
    indices, layout = np.resize(rng.permutation(len(flat_observations)), _DATASET_SIZE), agent.spaces.action
    flat_observations, flat_actions = flat_observations[indices], flat_actions[indices].astype(np.float32)
    low = np.concatenate([layout.scaling.low, np.zeros(len(layout.option_counts))])
    high = np.concatenate([layout.scaling.high, np.array(layout.option_counts) - 1])
    bound_signs = 1.0 * (flat_actions >= high) - (flat_actions <= low)
    random_actions = _sample_random_options(agent, flat_observations, rng)
    arrays = flat_observations, convert_to_policy_units(layout, flat_actions), bound_signs, random_actions, stds
    parameters = programs.run_program(
        _fit_parameters, agent.spec, agent.numbers, *(np.asarray(array, np.float32) for array in arrays)
    )
    if not np.isfinite(parameters).all():
        raise RunError(
            "The policy could not be fitted to the rule in start_from: its parameters are not finite. "
            "Is the env unstable under that rule?"
        )
    return replace(agent, parameters=parameters)


def _sample_random_options(agent: Agent, flat_observations: FlatObservations, rng: np.random.Generator) -> FlatActions:
    """Return flat actions with a uniformly random allowed option in each categorical coordinate, and 0 elsewhere."""
    layout = agent.spaces.action
    flat_actions = np.zeros((len(flat_observations), layout.size))
    if not agent.spaces.masked:
        uniforms = rng.random((len(flat_observations), len(layout.option_counts)))
        flat_actions[:, layout.continuous_size :] = uniforms * layout.option_counts // 1
        return flat_actions
    masks = agent.spaces.get_allowed_options(flat_observations)
    priorities, option_columns = rng.random(masks.shape, np.float32) + masks, layout.one_hot_indices[0]
    for column in range(layout.continuous_size, layout.size):
        flat_actions[:, column] = priorities[:, option_columns == column].argmax(axis=1)
    return flat_actions


def _fit_parameters(spec: PolicySpec, flat_variables: jax.Array, *arrays: jax.Array) -> jax.Array:
    import optax

    *dataset, stds = arrays
    normaliser = spec.unpack_variables(flat_variables)[1]
    optimiser = optax.adam(optax.cosine_decay_schedule(_LEARNING_RATE, _ITERATION_COUNT))

    def compute_mean_loss(parameters: jax.Array, *minibatch: jax.Array) -> jax.Array:
        return jax.vmap(partial(_compute_loss, spec, spec.build_module(parameters), normaliser, stds))(
            *minibatch
        ).mean()

    def apply_minibatch(iteration: jax.Array, carry: tuple[jax.Array, PyTree]) -> tuple[jax.Array, PyTree]:
        parameters, optimiser_state = carry
        start_index = iteration * _MINIBATCH_SIZE % _DATASET_SIZE
        minibatch = (jax.lax.dynamic_slice_in_dim(array, start_index, _MINIBATCH_SIZE) for array in dataset)
        updates, optimiser_state = optimiser.update(
            jax.grad(compute_mean_loss)(parameters, *minibatch), optimiser_state
        )
        return parameters + cast(jax.Array, updates), optimiser_state

    parameters = flat_variables[: spec.parameter_count]
    return jax.lax.fori_loop(0, _ITERATION_COUNT, apply_minibatch, (parameters, optimiser.init(parameters)))[0]


def _compute_loss(
    spec: PolicySpec,
    module: eqx.Module,
    normaliser: jax.Array,
    stds: jax.Array,
    flat_observation: jax.Array,
    flat_action: jax.Array,
    bound_signs: jax.Array,
    random_action: jax.Array,
) -> jax.Array:
    """Return the negative log-likelihood of `flat_action` ± `stds`, mixed with `random_action` where it is unordered.

    Its minimum fixes both the mean and the standard deviation, for any module. `bound_signs` is −1 for a coordinate
    at its lower bound, 1 at its upper bound, and otherwise 0.
    """
    ordered_count = spec.spaces.action.continuous_size
    if isinstance(module, Network) and module.ordinal:  # fit the underlying Gaussian, without a logit for every option
        module, ordered_count = replace(module, ordinal=False, choices=(), distribution="gaussian"), len(flat_action)
    distribution = spec.compute_distribution(module, normaliser, flat_observation)
    # An action at its bound, such as an order of 0, must be reproduced exactly. Any mean well beyond the bound does so.
    target, mode = flat_action + bound_signs * stds, jax.lax.stop_gradient(distribution.mode())
    target = jnp.where(bound_signs * (mode - target) > 0, mode, target)
    is_ordered = np.arange(len(flat_action)) < ordered_count
    mixture = (
        [(flat_action, 1.0)]
        if is_ordered.all()
        else [(flat_action, 1 - RANDOM_ACTION_PROBABILITY), (random_action, RANDOM_ACTION_PROBABILITY)]
    )
    log_likelihood = sum(
        weight / 2 * distribution.log_prob(jnp.where(is_ordered, target + sign * stds, options))
        for sign in (-1, 1)
        for options, weight in mixture
    )
    return -jnp.asarray(log_likelihood)
