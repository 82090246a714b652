"""Action selection for built-in policies: a forward pass in NumPy, plus noise that JAX generates in advance."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, UInt32

from rpgrad.compilation import programs
from rpgrad.policies.agent import Agent
from rpgrad.policies.distributions import Categorical, Gaussian
from rpgrad.policies.noise import generate_noise
from rpgrad.policies.numpy_forward import ForwardFunction
from rpgrad.policies.spec import PolicySpec
from rpgrad.rollouts.requests import Requests

NOISE_BUFFER_LENGTH = 128  # vector steps
MAX_NOISE_SIZE = 128  # per action; above this, generating unused noise costs more time than NumPy saves

type _NoiseBuffer = Float[np.ndarray, "vector_step output env"]

# The columns of `_generate_noise_buffer`'s input.
_NOISE_WORDS, _FIRST_STEP = slice(0, 4), 4


class NumpyVectorActor:
    """Selects the same actions as `JaxVectorActor`, up to rounding. `forward_function` reads `flat_observations`."""

    def __init__(
        self,
        agent: Agent,
        requests: Requests,
        flat_observations: Float[np.ndarray, "env observation_size"],
        forward_function: ForwardFunction,
    ) -> None:
        spaces, env_count = agent.spaces, len(flat_observations)
        self.flat_observations, self._forward_function, self._agent = flat_observations, forward_function, agent
        self._unflatten_actions = agent.spec.converter.unflatten_actions
        self._is_categorical = bool(spaces.action.option_counts)
        self._scaling = spaces.action.scaling.repeat_rows(env_count)
        self._masks = flat_observations.T[spaces.observation.size :] if spaces.masked else None
        self._rollout_noise_words = requests.noise_words()
        self._start_order = requests.longest_first()
        self._start_ranks = np.argsort(self._start_order)
        self._env_noise_words = np.zeros((env_count, 4), np.uint32)
        self._first_vector_steps = np.zeros(env_count, int)
        # A ring buffer, indexed by the vector step modulo its length.
        self._noise: _NoiseBuffer = np.zeros((NOISE_BUFFER_LENGTH, agent.spec.noise_size, env_count), np.float32)
        # This compiles the program before the watchdog starts, which would count the time against the env.
        self._load_initial_noise(chunk_index=0)

    def start_rollout(self, env_index: int, rollout_index: int, vector_step_index: int) -> None:
        self._env_noise_words[env_index] = self._rollout_noise_words[rollout_index]
        self._first_vector_steps[env_index] = vector_step_index
        chunk_index, index_in_chunk = divmod(int(self._start_ranks[rollout_index]), len(self.flat_observations))
        if chunk_index != self._chunk_index:
            self._load_initial_noise(chunk_index)
        offset = vector_step_index % NOISE_BUFFER_LENGTH
        self._noise[offset:, :, env_index] = self._initial_noise[: NOISE_BUFFER_LENGTH - offset, :, index_in_chunk]

    @np.errstate(all="ignore")  # `check_batch` reports the first non-finite value
    def select_actions(
        self, vector_step_index: int, active_indices: Sequence[int], observations: Sequence[Any]
    ) -> tuple[np.ndarray, Any]:
        offset = vector_step_index % NOISE_BUFFER_LENGTH
        if vector_step_index and not offset:
            self._noise[:] = self._generate_noise(self._env_noise_words, vector_step_index - self._first_vector_steps)
        outputs = self._forward_function()
        outputs += self._noise[offset]
        if self._is_categorical:  # the Gumbel-max trick
            options = (outputs if self._masks is None else np.where(self._masks, outputs, -np.inf)).argmax(0)[:, None]
            return options, self._unflatten_actions(options)
        flat_outputs, sampled_actions = outputs.ravel(), outputs.T
        is_finite = math.isfinite(flat_outputs.dot(flat_outputs))
        finite_actions = sampled_actions if is_finite else np.nan_to_num(sampled_actions)
        return sampled_actions, self._unflatten_actions(self._scaling.to_env(finite_actions))

    def _load_initial_noise(self, chunk_index: int) -> None:
        """Generate the noise for the first steps of a chunk: as many rollouts of `_start_order` as there are envs."""
        env_count = len(self.flat_observations)
        rollout_indices = self._start_order.take(chunk_index * env_count + np.arange(env_count), mode="clip")
        self._chunk_index = chunk_index
        self._initial_noise = self._generate_noise(self._rollout_noise_words[rollout_indices], np.zeros(env_count))

    def _generate_noise(self, noise_words: UInt32[np.ndarray, "env 4"], first_steps: np.ndarray) -> _NoiseBuffer:
        inputs = np.column_stack([noise_words, first_steps.astype(np.uint32)])
        return programs.run_program(_generate_noise_buffer, self._agent.spec, self._agent.numbers, inputs)


def _generate_noise_buffer(
    spec: PolicySpec, flat_variables: jax.Array, inputs: UInt32[Array, "env 5"]
) -> Float[Array, "vector_step output env"]:
    """Return the noise to add to the policy's outputs in the next `NOISE_BUFFER_LENGTH` steps of each env."""
    # For the policies that have a `ForwardFunction`, this noise does not depend on the observation.
    distribution = spec.bind_variables(flat_variables)(jnp.zeros(spec.spaces.flat_observation_size))
    assert isinstance(distribution, Gaussian | Categorical)

    def generate_step_noise(env_inputs: jax.Array, offset: jax.Array) -> jax.Array:
        noise = generate_noise(spec.noise_size, env_inputs[_NOISE_WORDS], env_inputs[_FIRST_STEP] + offset)
        return jnp.where(noise.is_deterministic, 0, distribution.jitter(noise.uniforms))

    offsets = jnp.arange(NOISE_BUFFER_LENGTH, dtype=jnp.uint32)
    return jax.vmap(jax.vmap(generate_step_noise, (0, None), 1), (None, 0))(inputs, offsets)
