"""A softmax over a table of logits."""

from typing import Any

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Float

from rpgrad.errors import InputError
from rpgrad.policies.distributions import Categorical


class TabularPolicy(eqx.Module):
    """π(a | s) ∝ exp(logits[s, a]), over the actions that the env allows in s."""

    logits: Float[Any, "state action"]

    def __init__(self, logits: Any) -> None:
        try:
            self.logits = logits if isinstance(logits, jax.Array) else np.array(logits, float)
        except (TypeError, ValueError) as error:
            raise InputError(f"logits must be a numeric array of shape [state, action]: {error}") from error
        if self.logits.ndim != 2:
            raise InputError(f"logits must have the shape [state, action], not {self.logits.shape}.")

    def __call__(self, state: jax.Array) -> Categorical:
        return Categorical(jax.numpy.asarray(self.logits)[state])

    def scale_noise(self, std_factor: float, temperature: float) -> TabularPolicy:
        """Like `Network.scale_noise`."""
        return TabularPolicy(self.logits / temperature)
