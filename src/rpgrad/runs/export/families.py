"""The ONNX subgraph of each built-in policy family, from features to the parameters of its distribution."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from rpgrad.policies.linear_gaussian import LinearGaussianPolicy
from rpgrad.policies.network import Network
from rpgrad.policies.tabular import TabularPolicy
from rpgrad.runs.export.graph import Graph, TensorName

_ACTIVATION_OPERATORS = {"tanh": "Tanh", "relu": "Relu", "softmax": "Softmax"}


class Features(NamedTuple):
    """For each observation, `tensor` holds a feature vector, or if `is_index` the index of a one-hot vector."""

    tensor: TensorName
    is_index: bool

    def apply_matrix(self, graph: Graph, matrix: Float[np.ndarray, "feature output"]) -> TensorName:
        """Add the product of the features and `matrix` to `graph`."""
        if self.is_index:
            return graph.add_node("Gather", matrix, self.tensor)
        return graph.add_node("MatMul", self.tensor, matrix)


class Heads(NamedTuple):
    """The outputs of a policy module. A head that the action space does not have is the empty string.

    `stds` has one constant for each of `means`. If `is_truncated`, the Gaussian is conditioned on [-1, 1].
    """

    means: TensorName = ""
    logits: TensorName = ""
    stds: Float[np.ndarray, " mean"] = np.empty(0)
    is_truncated: bool = False


def _build_tabular_heads(graph: Graph, module: TabularPolicy, features: Features) -> Heads:
    return Heads(logits=features.apply_matrix(graph, module.logits))


def _build_linear_gaussian_heads(graph: Graph, module: LinearGaussianPolicy, features: Features) -> Heads:
    return Heads(means=features.apply_matrix(graph, -module.gain.T), stds=np.exp(module.log_std))


def _build_network_heads(graph: Graph, module: Network, features: Features) -> Heads:
    outputs = graph.add_node("Add", features.apply_matrix(graph, module.weights[0]), module.biases[0])
    for weight, bias in zip(module.weights[1:], module.biases[1:], strict=True):
        activations = graph.add_node(_ACTIVATION_OPERATORS[module.activation], outputs)
        outputs = graph.add_node("Add", graph.add_node("MatMul", activations, weight), bias)
    mean_count = len(module.log_std)  # one for each continuous coordinate, then one for each ordinal coordinate
    continuous_size = mean_count - module.ordinal * len(module.choices)
    means = graph.slice_columns(outputs, 0, mean_count) if mean_count else ""
    stds = np.exp(module.log_std)
    if module.frame:
        offset, scale = np.array(module.frame, np.float32).T
        means, stds = graph.apply_affine(means, scale, offset), stds * scale
    logits = ""
    if module.choices and module.ordinal:
        mean_indices = np.repeat(np.arange(continuous_size, mean_count), module.choices)
        option_means = graph.add_node("Gather", means, mean_indices, axis=1)
        options = np.concatenate([np.arange(option_count, dtype=np.float32) for option_count in module.choices])
        z_scores = graph.add_node("Div", graph.add_node("Sub", option_means, options), stds[mean_indices])
        logits = graph.add_node("Mul", graph.add_node("Mul", z_scores, z_scores), np.float32(-0.5))
    elif module.choices:
        logits = graph.slice_columns(outputs, mean_count, mean_count + sum(module.choices))
    if not continuous_size:
        return Heads(logits=logits)
    means = graph.slice_columns(means, 0, continuous_size)
    is_truncated = module.distribution == "truncated"
    return Heads(graph.add_node("Tanh", means) if is_truncated else means, logits, stds[:continuous_size], is_truncated)


HEAD_BUILDERS: dict[type, Callable[[Graph, Any, Features], Heads]] = {
    Network: _build_network_heads,
    TabularPolicy: _build_tabular_heads,
    LinearGaussianPolicy: _build_linear_gaussian_heads,
}
