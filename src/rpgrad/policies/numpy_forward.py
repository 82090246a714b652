"""The forward pass of a built-in policy in NumPy, for a small number of envs.

One call into JAX costs as much as several steps of a cheap env, and five times as much as this forward pass.
"""

from collections.abc import Callable

import numpy as np
from jaxtyping import Float

from rpgrad.policies.agent import Agent
from rpgrad.policies.network import Network
from rpgrad.policies.tabular import TabularPolicy

_IN_PLACE_ACTIVATIONS: dict[str, Callable[[np.ndarray, np.ndarray], np.ndarray]] = {
    "tanh": np.tanh,
    "relu": lambda x, out: np.maximum(x, 0, out=out),
}

type ForwardFunction = Callable[[], Float[np.ndarray, "output env"]]
"""Returns the means or the logits for the current contents of an observation buffer."""

type _ObservationBuffer = Float[np.ndarray, "env observation_size"]


def create_forward_function(agent: Agent, observation_buffer: _ObservationBuffer) -> ForwardFunction | None:
    """Return the forward pass of `agent`, which reads `observation_buffer` on each call.

    Return None unless the policy is built in, and its output is either untransformed Gaussians or one softmax.
    """
    module, spaces = agent.spec.build_module(agent.numbers[: agent.spec.parameter_count]), agent.spaces
    if agent.spec.module_type is TabularPolicy:
        logits, states = np.ascontiguousarray(module.logits.T), observation_buffer[:, 0]
        return lambda: logits.take(states.astype(int), axis=1, mode="clip")
    if agent.spec.module_type is not Network or spaces.observation.is_index:
        return None
    if module.activation not in _IN_PLACE_ACTIVATIONS:
        return None
    if module.frame or module.ordinal or module.distribution != "gaussian":
        return None
    if spaces.action.size > 1 and spaces.action.option_counts:
        return None
    return _NetworkForwardPass(agent, module, observation_buffer)


class _NetworkForwardPass:
    """Each layer is one matrix product into a preallocated buffer. Its bias multiplies a last input of 1.

    Envs are columns. BLAS applies the same kernel to 16 of them, so an env's output does not depend on its index.
    """

    def __init__(self, agent: Agent, network: Network, observation_buffer: _ObservationBuffer) -> None:
        layout, (shift, scale) = agent.spaces.observation, np.array(agent.normaliser, np.float32)
        continuous_size = layout.continuous_size
        layers = zip(network.weights, network.biases, strict=True)
        matrices = [np.vstack(layer, dtype=np.float32).T.copy() for layer in layers]
        matrices[0][:, :continuous_size] /= scale
        inputs = [np.ones((matrix.shape[1], len(observation_buffer)), np.float32) for matrix in matrices]
        self._hidden_layers = [(matrices[i], inputs[i], inputs[i + 1][:-1]) for i in range(len(matrices) - 1)]
        self._output_layer = matrices[-1], inputs[-1]
        self._activation = _IN_PLACE_ACTIVATIONS[network.activation]
        self._centring_operands = observation_buffer.T[:continuous_size], shift[:, None], inputs[0][:continuous_size]
        self._one_hot_inputs = inputs[0][continuous_size:-1]
        self._layout, self._observation_buffer = layout, observation_buffer

    def __call__(self) -> Float[np.ndarray, "output env"]:
        np.subtract(*self._centring_operands)
        if len(self._one_hot_inputs):
            self._one_hot_inputs[:] = self._layout.encode_one_hot(self._observation_buffer).T
        for matrix, inputs, outputs in self._hidden_layers:
            self._activation(matrix.dot(inputs, outputs), outputs)
        matrix, inputs = self._output_layer
        return matrix.dot(inputs)
