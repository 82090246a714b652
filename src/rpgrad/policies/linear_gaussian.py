"""Linear state feedback with Gaussian noise, the policy of linear-quadratic control."""

from typing import Any

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Float

from rpgrad.errors import InputError
from rpgrad.policies.distributions import Gaussian


class LinearGaussianPolicy(eqx.Module):
    """a = −gain · s + N(0, diag(exp(log_std))²). A scalar `log_std` applies to every action coordinate."""

    gain: Float[Any, "action state"]
    log_std: Float[Any, " action"]

    def __init__(self, gain: Any, log_std: Any = 0.0) -> None:
        try:
            self.gain = np.array(gain, float, ndmin=2)
            self.log_std = np.full(len(self.gain), log_std, float)
        except (TypeError, ValueError) as error:
            raise InputError(
                f"gain must have the shape [action, state], and log_std the shape [] or [action]: {error}"
            ) from error

    def __call__(self, state: jax.Array) -> Gaussian:
        return Gaussian(-self.gain @ state, self.log_std)
