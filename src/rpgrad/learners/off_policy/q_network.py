"""The Q-function: one network with normalised hidden layers, for every observation space and action space."""

import math
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from rpgrad.spaces import Spaces
from rpgrad.type_aliases import ParameterVector

ADVANTAGE_SCALE = 0.3


@dataclass(frozen=True)
class QNetwork:
    """Q(s, a) = V(s, c) + Σ_k A_k(s, c, o_k), for the continuous part c of an action and its options o_k.

    The parameters are one vector, in which each layer's weights are followed by its biases.
    """

    spaces: Spaces
    width: int

    @cached_property
    def layer_shapes(self) -> list[tuple[int, int]]:
        input_size = self.spaces.observation.encoded_size + self.spaces.action.continuous_size
        return list(pairwise([input_size, self.width, self.width, 1 + self.spaces.action.option_count]))

    def initialise(self, rng: np.random.Generator) -> ParameterVector:
        """Return parameters for which Q is 0."""
        fan_ins = (self.spaces.observation.size + self.spaces.action.continuous_size, self.width, math.inf)
        arrays = [
            array
            for fan_in, (input_size, output_size) in zip(fan_ins, self.layer_shapes, strict=True)
            for array in (rng.normal(0, fan_in**-0.5, input_size * output_size), np.zeros(output_size))
        ]
        arrays[1] = rng.normal(0, 0.5, self.width)  # without it, the normalisation would erase an input's magnitude
        return np.concatenate(arrays, dtype=np.float32)

    def scale_outputs(self, parameters: ParameterVector, factor: float) -> ParameterVector:
        input_size, output_size = self.layer_shapes[-1]
        start = len(parameters) - (input_size + 1) * output_size
        return np.concatenate([parameters[:start], factor * parameters[start:]], dtype=np.float32)

    def compute_values(
        self,
        parameters: Float[Array, " parameter"],
        inputs: Float[Array, "row input"],
        option_probabilities: Float[Array, "row option"] | None,
    ) -> Float[Array, " row"]:
        """Return the mean of Q under `option_probabilities`. `inputs` are features, then the continuous action."""
        outputs, start = inputs, 0
        for input_size, output_size in self.layer_shapes:
            if start:
                outputs = jax.nn.relu(outputs * jax.lax.rsqrt(jnp.square(outputs).mean(axis=1, keepdims=True) + 1e-5))
            end = start + input_size * output_size
            outputs = outputs @ parameters[start:end].reshape(input_size, -1) + parameters[end : end + output_size]
            start = end + output_size
        if option_probabilities is None:
            return outputs[:, 0]
        option_counts = self.spaces.action.option_counts
        uniform_probabilities = 1 / np.repeat(option_counts, option_counts).astype(np.float32)
        return outputs[:, 0] + ADVANTAGE_SCALE * (outputs[:, 1:] * (option_probabilities - uniform_probabilities)).sum(
            1
        )
