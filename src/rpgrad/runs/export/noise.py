"""`Distribution.sample` as an ONNX subgraph, which transforms the uniform noise of the input `noise`."""

import math

import numpy as np

from rpgrad.policies.agent import MIN_UNIFORM
from rpgrad.runs.export.families import Heads
from rpgrad.runs.export.graph import Graph, TensorName
from rpgrad.spaces import Layout

NOISE_INPUT = "noise"

# ONNX has no inverse error function. With w = −log(1 − x²), erfinv(x) / x is smooth in √w, so a polynomial fits it.
_ERFINV_DEGREE = 16  # the relative error is then below 3e-7
_MAX_ERF = np.float32(1 - MIN_UNIFORM)
_MAX_ROOT = math.sqrt(-math.log(MIN_UNIFORM))  # bounds √w for |x| ≤ _MAX_ERF


def add_action_noise(graph: Graph, heads: Heads, layout: Layout) -> Heads:
    """Return `heads` with each mean replaced by a sample, and with Gumbel noise added to the logits."""
    noise = graph.add_input(NOISE_INPUT, np.float32, (layout.encoded_size,))
    noise = graph.clip(noise, *np.array([[MIN_UNIFORM], [1 - MIN_UNIFORM]], np.float32))
    if heads.means:
        heads = heads._replace(
            means=_sample_gaussian(graph, heads, graph.slice_columns(noise, 0, layout.continuous_size))
        )
    if heads.logits:
        uniforms = graph.slice_columns(noise, layout.continuous_size, layout.encoded_size)
        exponentials = graph.add_node("Neg", graph.add_node("Log", uniforms))
        heads = heads._replace(logits=graph.add_node("Sub", heads.logits, graph.add_node("Log", exponentials)))
    return heads


def _sample_gaussian(graph: Graph, heads: Heads, uniforms: TensorName) -> TensorName:
    """Apply the inverse distribution function. The action outputs clip a truncated sample to its bounds."""
    scales, bounds = (math.sqrt(2) * heads.stds).astype(np.float32), np.array([-1, 1], np.float32)
    low, high = (
        graph.add_node("Erf", graph.add_node("Div", graph.add_node("Sub", bound, heads.means), scales))
        if heads.is_truncated
        else bound
        for bound in bounds
    )
    erf_values = graph.add_node("Add", graph.add_node("Mul", uniforms, graph.add_node("Sub", high, low)), low)
    deviations = _invert_erf(graph, graph.clip(erf_values, np.array(-_MAX_ERF), np.array(_MAX_ERF)))
    return graph.add_node("Add", heads.means, graph.add_node("Mul", deviations, scales))


def _invert_erf(graph: Graph, x: TensorName) -> TensorName:
    """Return erfinv(`x`). The polynomial is evaluated in float64, since its coefficients cancel."""
    from scipy.special import erfinv

    def compute_ratios(points: np.ndarray) -> np.ndarray:
        arguments = np.sqrt(-np.expm1(-(((points + 1) * _MAX_ROOT / 2) ** 2)))
        return erfinv(arguments) / arguments

    chebyshev = np.polynomial.chebyshev
    polynomial, *coefficients = chebyshev.cheb2poly(chebyshev.chebinterpolate(compute_ratios, _ERFINV_DEGREE))[::-1]
    x = graph.cast(x, np.float64)
    logarithms = graph.add_node("Log", graph.add_node("Sub", 1.0, graph.add_node("Mul", x, x)))
    roots = graph.add_node("Sqrt", graph.add_node("Abs", logarithms))
    points = graph.apply_affine(roots, np.array(2 / _MAX_ROOT), np.array(-1.0))
    for coefficient in coefficients:
        polynomial = graph.add_node("Add", graph.add_node("Mul", polynomial, points), coefficient)
    return graph.cast(graph.add_node("Mul", polynomial, x), np.float32)
