"""The random input of one action, which depends only on the rollout's request and the step index."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, UInt32


class ActionNoise(NamedTuple):
    """Uniform numbers on (0, 1) for `Distribution.sample`, and whether to take the mode instead."""

    uniforms: Float[Array, " noise_size"]
    is_deterministic: Bool[Array, ""] | bool = False


def generate_noise(noise_size: int, noise_words: UInt32[Array, " 4"], step_index: jax.Array) -> ActionNoise:
    """Return the noise of step `step_index`, by hashing `noise_words`, a row of `Requests.noise_words`.

    JAX's generators lower to loops on a CPU, which cost more than the policy. This hash fuses with the sampling.
    """
    counter = 2 * step_index + (step_index >= noise_words[2])
    coordinates = np.arange(noise_size, dtype=np.uint32) * np.uint32(0x9E3779B9)
    bits = _mix_bits(_mix_bits(_mix_bits(noise_words[0] + coordinates) ^ counter) + noise_words[1])
    return ActionNoise(((bits >> 9).astype(jnp.float32) + 0.5) * 2.0**-23, noise_words[3] != 0)


def _mix_bits(word: jax.Array) -> jax.Array:
    """Apply MurmurHash3's 32-bit finaliser, a bijection in which every input bit affects every output bit."""
    word = (word ^ (word >> 16)) * np.uint32(0x85EBCA6B)
    word = (word ^ (word >> 13)) * np.uint32(0xC2B2AE35)
    return word ^ (word >> 16)
