"""Sampling from categorical distributions of different sizes inside a compiled step."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int


class RaggedCategorical(eqx.Module):
    """Categorical distributions in CSR layout: row i has the entries `offsets[i]` to `offsets[i + 1] - 1`.

    Sampling inverts the CDF at one uniform variate. Rollouts with common random numbers therefore get correlated
    outcomes in different rows, which the alias method would not provide.
    """

    offsets: Int[np.ndarray, " row+1"]
    cumulative: Float[np.ndarray, " entry"]
    search_depth: int = eqx.field(static=True)

    def __init__(self, probabilities: Float[np.ndarray, " entry"], row_lengths: Int[np.ndarray, " row"]) -> None:
        self.offsets = np.concatenate([[0], np.cumsum(row_lengths)]).astype(np.int32)
        prefix_sums = np.concatenate([[0], np.cumsum(probabilities)])
        self.cumulative = (prefix_sums[1:] - np.repeat(prefix_sums[self.offsets[:-1]], row_lengths)).astype(np.float32)
        self.search_depth = int(row_lengths.max() - 1).bit_length()

    def sample(self, row_index: jax.Array | int, key: jax.Array) -> jax.Array:
        """Sample an entry of row `row_index` by binary search, and return its index among the entries of all rows."""
        offsets, cumulative = jnp.asarray(self.offsets), jnp.asarray(self.cumulative)
        index, last_index = offsets[row_index], offsets[row_index + 1] - 1
        uniform = jax.random.uniform(key)
        for exponent in reversed(range(self.search_depth)):
            candidate_index = jnp.minimum(index + 2**exponent, last_index)
            index = jnp.where(cumulative[candidate_index - 1] <= uniform, candidate_index, index)
        return index
