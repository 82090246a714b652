"""Action selection for all envs of the host sampler at once."""

from collections.abc import Sequence
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, PyTree

from rpgrad.compilation import programs
from rpgrad.policies.agent import Agent
from rpgrad.policies.noise import generate_noise
from rpgrad.policies.numpy_forward import create_forward_function
from rpgrad.policies.spec import PolicySpec
from rpgrad.rollouts.requests import Requests
from rpgrad.sampling.numpy_actor import MAX_NOISE_SIZE, NumpyVectorActor

# The columns of `JaxVectorActor`'s input. Only the first row holds the current vector step.
_NOISE_WORDS, _FIRST_STEP, _CURRENT_STEP, _OBSERVATION = slice(0, 4), 4, 5, slice(6, None)


class VectorActor(Protocol):
    flat_observations: Float[np.ndarray, "env observation_size"]
    """The current observation of each env, which the sampler writes."""

    def start_rollout(self, env_index: int, rollout_index: int, vector_step_index: int, /) -> None:
        """Prepare for the rollout that starts in env `env_index` at step `vector_step_index` of the vector env."""

    def select_actions(
        self, vector_step_index: int, active_indices: Sequence[int], observations: Sequence[Any], /
    ) -> tuple[np.ndarray, Any]:
        """Return the flat actions to record and the actions to pass to the envs, both indexed by env."""


def create_vector_actor(agent: Agent, requests: Requests, env_count: int) -> VectorActor:
    flat_observations = np.zeros((env_count, agent.spaces.flat_observation_size), np.float32)
    supports_numpy = agent.spec.is_feed_forward and agent.spec.noise_size <= MAX_NOISE_SIZE
    if supports_numpy and (forward_function := create_forward_function(agent, flat_observations)):
        return NumpyVectorActor(agent, requests, flat_observations, forward_function)
    return JaxVectorActor(agent, requests, env_count)


class JaxVectorActor:
    """Runs the policy's `Actor` in one compiled call for all envs.

    The inputs are packed into one array, because each further argument adds to the cost of a call.
    """

    def __init__(self, agent: Agent, requests: Requests, env_count: int) -> None:
        self._converter, self._flat_variables = agent.spec.converter, agent.resident
        self._noise_words = requests.noise_words()
        self._inputs = np.zeros((env_count, _OBSERVATION.start + agent.spaces.flat_observation_size), np.uint32)
        self._state_leaves = jax.tree.leaves(agent.spec.create_zero_actor_states(env_count))
        self._program = programs.compile_program(
            _select_actions, agent.spec, self._flat_variables, self._inputs, *self._state_leaves
        )
        self.flat_observations = self._inputs[:, _OBSERVATION].view(np.float32)

    def start_rollout(self, env_index: int, rollout_index: int, vector_step_index: int) -> None:
        self._inputs[env_index, _NOISE_WORDS] = self._noise_words[rollout_index]
        self._inputs[env_index, _FIRST_STEP] = vector_step_index

    def select_actions(
        self, vector_step_index: int, active_indices: Sequence[int], observations: Sequence[Any]
    ) -> tuple[np.ndarray, Any]:
        self._inputs[0, _CURRENT_STEP] = vector_step_index
        actions, self._state_leaves = self._program(self._flat_variables, self._inputs, *self._state_leaves)
        actions = np.array(actions)
        return actions[0], self._converter.unflatten_actions(actions[1])


def _select_actions(
    spec: PolicySpec, flat_variables: jax.Array, inputs: jax.Array, *state_leaves: jax.Array
) -> tuple[jax.Array, list[jax.Array]]:
    """Return the sampled actions stacked on the env's actions, and the leaves of the next actor states."""
    actor = spec.create_actor(flat_variables)
    initial_state = actor.init_state()

    def select_action(env_inputs: jax.Array, state: PyTree) -> tuple[jax.Array, list[jax.Array]]:
        step_index = inputs[0, _CURRENT_STEP] - env_inputs[_FIRST_STEP]
        state = jax.tree.map(lambda initial, leaf: jnp.where(step_index == 0, initial, leaf), initial_state, state)
        flat_observation = jax.lax.bitcast_convert_type(env_inputs[_OBSERVATION], jnp.float32)
        noise = generate_noise(spec.noise_size, env_inputs[_NOISE_WORDS], step_index)
        sampled_action, state = actor.select_action(state, flat_observation, noise)
        # The env never receives a NaN, so that `check_batch` reports the first non-finite value and not its effect.
        env_action = spec.spaces.action.scaling.to_env(jnp.nan_to_num(sampled_action))
        return jnp.stack([sampled_action, env_action], dtype=jnp.float32), jax.tree.leaves(state)

    states = jax.tree.unflatten(jax.tree.structure(initial_state), state_leaves)
    return jax.vmap(select_action, out_axes=(1, 0))(inputs, states)
