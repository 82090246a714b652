"""Distributions over one flat action, in the policy's units.

Each transforms uniform noise that the caller supplies, so that a rollout's request determines its samples.
"""

import abc
import math
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import erf, erfinv
from jaxtyping import Array, Float

_MASKED_LOGIT = -1e30  # has probability zero but, unlike -inf, gives no NaN in a gradient
_LOG_SQRT_TWO_PI = 0.5 * math.log(2 * math.pi)
_MAX_ERF = 1 - 2.0**-24  # the largest float32 below 1


class Distribution(eqx.Module):
    """The output of a policy for one observation."""

    @abc.abstractmethod
    def sample(self, noise: jax.Array) -> jax.Array:
        """Return a flat action. `noise` is uniform on (0, 1), for each continuous coordinate and then each option."""

    @abc.abstractmethod
    def mode(self) -> jax.Array: ...

    @abc.abstractmethod
    def log_prob(self, action: jax.Array) -> jax.Array: ...

    @abc.abstractmethod
    def entropy(self) -> jax.Array: ...

    @abc.abstractmethod
    def kl(self, other: Self) -> jax.Array:
        """Return KL(self ‖ other)."""

    def masked(self, allowed: jax.Array) -> Self:
        """Return this distribution conditioned on the `allowed` options."""
        return self

    def outline(self) -> tuple[int, tuple[int, ...]]:
        """Return the number of continuous coordinates, and the number of options of each categorical one."""
        return jnp.size(self.mode()), ()


class Gaussian(Distribution):
    """Independent normals. The env receives the sample clipped to its bounds; the score uses the unclipped sample."""

    mean: jax.Array
    log_std: jax.Array

    def sample(self, noise: jax.Array) -> jax.Array:
        return self.mean + self.jitter(noise)

    def jitter(self, noise: jax.Array) -> jax.Array:
        """Return the deviation from the mean of the sample for `noise`."""
        return jnp.exp(self.log_std) * math.sqrt(2) * erfinv(2 * noise - 1)

    def mode(self) -> jax.Array:
        return self.mean

    def log_prob(self, action: jax.Array) -> jax.Array:
        z = (action - self.mean) * jnp.exp(-self.log_std)
        return jnp.sum(-0.5 * z**2 - self.log_std - _LOG_SQRT_TWO_PI)

    def entropy(self) -> jax.Array:
        return jnp.sum(jnp.zeros_like(self.mean) + self.log_std + 0.5 + _LOG_SQRT_TWO_PI)

    def kl(self, other: Self) -> jax.Array:
        log_std_ratio = self.log_std - other.log_std
        mean_shift = (self.mean - other.mean) * jnp.exp(-other.log_std)
        return jnp.sum(0.5 * (jnp.expm1(2 * log_std_ratio) + mean_shift**2) - log_std_ratio)


class TruncatedGaussian(Distribution):
    """Independent normals conditioned on [-1, 1], the bounds of the action. `mean` must lie within them."""

    mean: jax.Array
    log_std: jax.Array

    def sample(self, noise: jax.Array) -> jax.Array:
        low, high = erf(self._standardise_bounds() / math.sqrt(2))
        z = math.sqrt(2) * erfinv(jnp.clip(low + noise * (high - low), -_MAX_ERF, _MAX_ERF))
        return jnp.clip(self.mean + jnp.exp(self.log_std) * z, -1, 1)

    def mode(self) -> jax.Array:
        return self.mean

    def log_prob(self, action: jax.Array) -> jax.Array:
        return Gaussian(self.mean, self.log_std).log_prob(action) - jnp.log(self._compute_mass()).sum()

    def entropy(self) -> jax.Array:
        log_normaliser = self.log_std + _LOG_SQRT_TWO_PI + jnp.log(self._compute_mass())
        return jnp.sum(log_normaliser + 0.5 * self._compute_moments()[1])

    def kl(self, other: Self) -> jax.Array:
        first_moment, second_moment = self._compute_moments()
        std_ratio = jnp.exp(self.log_std - other.log_std)
        mean_shift = (self.mean - other.mean) * jnp.exp(-other.log_std)
        quadratic = (std_ratio**2 - 1) * second_moment + 2 * std_ratio * mean_shift * first_moment + mean_shift**2
        return jnp.sum(0.5 * quadratic + jnp.log(other._compute_mass() / (self._compute_mass() * std_ratio)))

    def _standardise_bounds(self) -> Float[Array, "2 coordinate"]:
        return jnp.stack([-1 - self.mean, 1 - self.mean]) * jnp.exp(-self.log_std)

    def _compute_mass(self) -> jax.Array:
        """Return the probability of [-1, 1] under the untruncated normal."""
        low, high = erf(self._standardise_bounds() / math.sqrt(2))
        return (high - low) / 2

    def _compute_moments(self) -> tuple[jax.Array, jax.Array]:
        """Return E z and E z² for z = (sample − mean) / std."""
        bounds = self._standardise_bounds()
        densities = jnp.exp(-0.5 * bounds**2 - _LOG_SQRT_TWO_PI) / self._compute_mass()
        return densities[0] - densities[1], 1 + bounds[0] * densities[0] - bounds[1] * densities[1]


class Categorical(Distribution):
    """Independent softmaxes. `choices` splits `logits` among several coordinates; by default there is one."""

    logits: jax.Array
    choices: tuple[int, ...] = eqx.field(static=True, default=())

    def sample(self, noise: jax.Array) -> jax.Array:
        # Without the barrier, XLA computes the logarithms inside the argmax loop, which it does not vectorise.
        return self._select_argmax(self.logits + jax.lax.optimization_barrier(self.jitter(noise)))

    def jitter(self, noise: jax.Array) -> jax.Array:
        """Return the Gumbel noise that `sample` adds to the logits before taking the argmax."""
        return -jnp.log(-jnp.log(noise))

    def mode(self) -> jax.Array:
        return self._select_argmax(self.logits)

    def log_prob(self, action: jax.Array) -> jax.Array:
        log_probs = self._compute_log_probs()
        return jnp.where(action[:, None] == np.arange(log_probs.shape[1]), log_probs, 0).sum()

    def entropy(self) -> jax.Array:
        log_probs = self._compute_log_probs()
        return -jnp.sum(jnp.exp(log_probs) * log_probs)

    def kl(self, other: Self) -> jax.Array:
        log_probs = self._compute_log_probs()
        return jnp.sum(jnp.exp(log_probs) * (log_probs - other._compute_log_probs()))

    def masked(self, allowed: jax.Array) -> Self:
        return type(self)(jnp.where(allowed, self.logits, _MASKED_LOGIT), self.choices)

    def outline(self) -> tuple[int, tuple[int, ...]]:
        return 0, tuple(self.choices or self.logits.shape)

    def scale_logits(self, factor: jax.Array | float) -> Self:
        """Return the distribution with each unmasked logit multiplied by `factor`."""
        return type(self)(jnp.where(self.logits > _MASKED_LOGIT, factor * self.logits, _MASKED_LOGIT), self.choices)

    def compute_log_probabilities(self) -> Float[Array, " option"]:
        """Return the log probability of each option within its coordinate, in the order of `logits`."""
        option_counts = np.array(self.choices or self.logits.shape)
        log_probs = self._compute_log_probs()
        if option_counts.min() == option_counts.max():
            return log_probs.ravel()
        return log_probs[np.nonzero(np.arange(option_counts.max()) < option_counts[:, None])]

    def _select_argmax(self, logits: jax.Array) -> Float[Array, " coordinate"]:
        return jnp.argmax(self._split_by_coordinate(logits), axis=1).astype(logits.dtype)

    def _compute_log_probs(self) -> Float[Array, "coordinate option"]:
        return jax.nn.log_softmax(self._split_by_coordinate(jnp.maximum(self.logits, _MASKED_LOGIT)))

    def _split_by_coordinate(self, logits: jax.Array) -> Float[Array, "coordinate option"]:
        """Return one row of `logits` for each coordinate, padded with `_MASKED_LOGIT`."""
        option_counts = np.array(self.choices or logits.shape)
        if option_counts.min() == option_counts.max():
            return logits.reshape(len(option_counts), -1)
        is_option = np.arange(option_counts.max()) < option_counts[:, None]
        return jnp.where(is_option, logits[np.cumsum(is_option).reshape(is_option.shape) - 1], _MASKED_LOGIT)


class Mixed(Distribution):
    """Continuous and categorical coordinates, sampled independently."""

    continuous: Gaussian | TruncatedGaussian
    categorical: Categorical

    def sample(self, noise: jax.Array) -> jax.Array:
        continuous_noise, categorical_noise = self._split_vector(noise)
        return jnp.concatenate([self.continuous.sample(continuous_noise), self.categorical.sample(categorical_noise)])

    def mode(self) -> jax.Array:
        return jnp.concatenate([self.continuous.mode(), self.categorical.mode()])

    def log_prob(self, action: jax.Array) -> jax.Array:
        continuous_action, categorical_action = self._split_vector(action)
        return self.continuous.log_prob(continuous_action) + self.categorical.log_prob(categorical_action)

    def entropy(self) -> jax.Array:
        return self.continuous.entropy() + self.categorical.entropy()

    def kl(self, other: Self) -> jax.Array:
        # Both come from one policy, so their continuous parts have the same class.
        continuous_kl = self.continuous.kl(other.continuous)  # ty: ignore[invalid-argument-type]
        return continuous_kl + self.categorical.kl(other.categorical)

    def masked(self, allowed: jax.Array) -> Self:
        return type(self)(self.continuous, self.categorical.masked(allowed))

    def outline(self) -> tuple[int, tuple[int, ...]]:
        return self.continuous.outline()[0], self.categorical.outline()[1]

    def _split_vector(self, vector: jax.Array) -> tuple[jax.Array, jax.Array]:
        continuous_size = len(self.continuous.mean)
        return vector[:continuous_size], vector[continuous_size:]


def get_continuous_part(distribution: Distribution) -> Any:
    """Return the distribution of the continuous coordinates if it is `Mixed`, and otherwise `distribution`."""
    return distribution.continuous if isinstance(distribution, Mixed) else distribution
