"""The built-in policy: a linear map or a multilayer perceptron with a head for any action space."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any, cast

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from rpgrad.errors import InputError
from rpgrad.policies.distributions import Categorical, Distribution, Gaussian, Mixed, TruncatedGaussian
from rpgrad.spaces import Spaces
from rpgrad.spaces.limits import MAX_TABLE_SIZE, check_size
from rpgrad.spaces.scaling import Scaling

ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "tanh": jnp.tanh,
    "relu": jax.nn.relu,
    "softmax": jax.nn.softmax,
}
DISTRIBUTIONS = ("gaussian", "truncated")


class Network(eqx.Module):
    """Dense layers `x @ weight + bias`. The output layer gives the means, followed by the logits.

    Attributes:
        log_std: one for each mean. It does not depend on the state.
        distribution: "gaussian", or "truncated", whose means pass through tanh.
        choices: the number of options of each categorical coordinate.
        ordinal: whether each categorical coordinate also has a mean m and a standard deviation s instead of free
            logits. The logit of option j is then −((j − m) / s)² / 2, which suits options that are quantities.
        frame: an optional (centre, scale) for each mean. The mean is then centre + scale · output, and the standard
            deviation is scale · exp(log_std).
    """

    weights: tuple[Float[Any, "input output"], ...]
    biases: tuple[Float[Any, " output"], ...]
    log_std: Float[Any, " mean"]
    activation: str = eqx.field(static=True)
    distribution: str = eqx.field(static=True)
    choices: tuple[int, ...] = eqx.field(static=True)
    ordinal: bool = eqx.field(static=True, default=False)
    frame: tuple[tuple[float, float], ...] = eqx.field(static=True, default=())

    @classmethod
    def initialise(
        cls,
        spaces: Spaces,
        rng: np.random.Generator,
        hidden: Sequence[int] = (32, 32),
        activation: str = "tanh",
        distribution: str = "gaussian",
        std: float | None = None,
        ordinal: bool = False,
    ) -> Network:
        """Return a network with a constant output: uniform over the options, with means in the initial frame."""
        observation, action = spaces.observation, spaces.action
        spaces.check_policy_size()
        if distribution == "truncated" and not action.scaling.is_bounded:
            raise InputError('distribution="truncated" needs actions with a lower and an upper bound.')
        mean_count, logit_count = (action.size, 0) if ordinal else (action.continuous_size, sum(action.option_counts))
        layer_sizes = [observation.encoded_size, *hidden, mean_count + logit_count]
        for description, size in [
            ("The observation space gives the first layer {} weights", math.prod(layer_sizes[:2])),
            ("The action space gives the last layer {} weights", math.prod(layer_sizes[-2:])),
        ]:
            check_size(description, size, MAX_TABLE_SIZE, "Use a smaller space, or smaller widths in hidden.")
        fan_ins = [observation.size, *hidden]  # only one input of each one-hot encoding is nonzero
        weights = [
            rng.normal(0, fan_in**-0.5, shape) for fan_in, shape in zip(fan_ins, pairwise(layer_sizes), strict=True)
        ]
        biases = [rng.normal(0, 0.5, size) for size in layer_sizes[1:]]
        weights[-1][:] = biases[-1][:] = 0
        # The noise of the other coordinates obscures the effect of each one, so it decreases with their number.
        log_std = np.full(mean_count, math.log(std or 0.9 * max(mean_count, 1) ** -0.25))
        if std is None and distribution == "gaussian":
            centres, scales = action.scaling.initial_frame
            biases[-1][: len(centres)] = centres
            log_std[: len(scales)] += np.log(scales)
        return cls(tuple(weights), tuple(biases), log_std, activation, distribution, action.option_counts, ordinal)

    def is_untrained(self, scaling: Scaling) -> bool:
        """Return whether the output layer is unchanged since `initialise`, for actions with `scaling`."""
        centres = scaling.initial_frame[0] * (self.distribution == "gaussian")
        initial_bias = np.pad(centres, (0, len(self.biases[-1]) - len(centres))).astype(np.float32)
        return not (self.frame or np.any(self.weights[-1]) or np.any(self.biases[-1] != initial_bias))

    @property
    def has_bounded_features(self) -> bool:
        """Whether the first hidden layer saturates, so that an extreme input gives an ordinary output."""
        return len(self.weights) > 1 and self.activation != "relu"

    def compute_outputs(self, features: jax.Array) -> jax.Array:
        """Return the output layer's values. A scalar `features` is the index of a one-hot input."""
        input_weight = jnp.asarray(self.weights[0])
        outputs = (input_weight[features] if features.ndim == 0 else features @ input_weight) + self.biases[0]
        for weight, bias in zip(self.weights[1:], self.biases[1:], strict=True):
            outputs = ACTIVATIONS[self.activation](outputs) @ weight + bias
        return outputs

    def __call__(self, features: jax.Array) -> Distribution:
        outputs, log_std = self.compute_outputs(features), self.log_std
        means, logits = outputs[: len(log_std)], outputs[len(log_std) :]
        if self.frame:
            centres, scales = np.array(self.frame, np.float32).T
            means, log_std = cast(jax.Array, centres + scales * means), log_std + np.log(scales)
        continuous_size = len(log_std) - self.ordinal * len(self.choices)
        if self.ordinal and self.choices:
            gaussians = zip(self.choices, means[continuous_size:], jnp.exp(log_std[continuous_size:]), strict=True)
            logits = jnp.concatenate([-0.5 * ((np.arange(count) - mean) / std) ** 2 for count, mean, std in gaussians])
        if not continuous_size:
            return Categorical(logits, self.choices)
        continuous = (
            TruncatedGaussian(jnp.tanh(means[:continuous_size]), log_std[:continuous_size])
            if self.distribution == "truncated"
            else Gaussian(means[:continuous_size], log_std[:continuous_size])
        )
        return Mixed(continuous, Categorical(logits, self.choices)) if self.choices else continuous

    def randomise_output_layer(
        self,
        rng: np.random.Generator,
        scales: Float[np.ndarray, " continuous_size"],
        units: Float[np.ndarray, " continuous_size"],
    ) -> Network:
        """Return a candidate for random search: output weights from `rng`, and continuous actions spread by `scales`.

        `units` are the scales of the initial frame, which `log_std` already includes.
        """
        shape, log_std = np.shape(self.weights[-1]), np.array(self.log_std)
        weight = rng.normal(0, shape[0] ** -0.5, shape)
        log_std[: len(scales)] += np.log(scales)
        weight[:, : len(scales)] *= scales * units
        return replace(self, weights=(*self.weights[:-1], weight), log_std=log_std)

    def scale_noise(self, std_factor: float, temperature: float) -> Network:
        """Return the network with each σ multiplied by `std_factor`, and each logit divided by `temperature`."""
        mean_count, continuous_size = len(self.log_std), len(self.log_std) - self.ordinal * len(self.choices)
        std_factors = np.where(np.arange(mean_count) < continuous_size, std_factor, temperature**0.5)
        divisors = np.where(np.arange(len(self.biases[-1])) < mean_count, 1, temperature)
        weights, biases = ((*arrays[:-1], arrays[-1] / divisors) for arrays in (self.weights, self.biases))
        return replace(self, weights=weights, biases=biases, log_std=self.log_std + np.log(std_factors))

    def reparameterise(self, factor: Float[np.ndarray, " input"], offset: Float[np.ndarray, " input"]) -> Network:
        """Return the network x ↦ self(x · `factor` + `offset`). Inputs beyond `len(factor)` are not transformed."""
        weight = np.array(self.weights[0])
        bias = self.biases[0] + offset @ weight[: len(offset)]
        weight[: len(factor)] *= factor[:, None]
        return replace(self, weights=(weight, *self.weights[1:]), biases=(bias, *self.biases[1:]))
