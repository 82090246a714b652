"""The scale of a `Network`'s unbounded or wide action coordinates, which training must find.

A natural step moves a mean by a fraction of its standard deviation, and a distant optimum gives that deviation no
gradient. So it follows the steps of the mean, as in the step-size adaptation of evolution strategies.
"""

from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Bool, Float

from rpgrad.policies.distributions import Distribution, get_continuous_part
from rpgrad.policies.network import Network
from rpgrad.policies.spec import PolicySpec

MIN_MAGNITUDE = 2.0  # of a mean or σ, in units of the initial scale, which suits smaller ones
GROWTH_RATE = 1.1  # the change in log σ for each σ by which the mean moves twice in the same direction
MIN_SHARED_GROWTH = 0.2  # per unit of step length; less is mostly noise

type _CoordinateArray = Float[Array, " continuous_size"]


@dataclass(frozen=True)
class ActionScale:
    """The magnitudes of the means of `network` on a sample of states. It is used inside a compiled program."""

    network: Network
    stds: _CoordinateArray
    relative_stds: _CoordinateArray  # in units of the initial scale
    units: _CoordinateArray  # of the network's outputs
    is_large: Bool[Array, " continuous_size"]
    is_open: Bool[np.ndarray, " continuous_size"]  # unbounded or wide

    @staticmethod
    def is_needed(spec: PolicySpec) -> bool:
        scaling = spec.spaces.action.scaling
        is_gaussian_network = spec.module_type is Network and spec.template.static.distribution == "gaussian"
        return is_gaussian_network and bool((scaling.is_unbounded | scaling.is_wide).any())

    @classmethod
    def measure(cls, spec: PolicySpec, parameters: jax.Array, distributions: Distribution) -> ActionScale:
        network, gaussians = spec.build_module(parameters), get_continuous_part(distributions)
        scaling = spec.spaces.action.scaling
        is_open = scaling.is_unbounded | scaling.is_wide
        centres, scales = np.array(network.frame).T[:, : len(is_open)] if network.frame else scaling.initial_frame
        stds = jnp.exp(gaussians.log_std[0])
        magnitudes = jnp.maximum(jnp.sqrt(jnp.square(gaussians.mean - centres).mean(axis=0)), stds)
        factors = jnp.where(is_open, jnp.maximum(magnitudes / (MIN_MAGNITUDE * scales), 1), 1)
        return cls(network, stds, stds / scales, factors if network.frame else factors * scales, factors > 1, is_open)

    def compute_parameter_units(self) -> Float[Array, " parameter"]:
        """Return the unit in which each parameter is damped. That of an output weight follows its mean's magnitude."""
        ones = jax.tree.map(jnp.ones_like, self.network)
        units = ones.biases[-1].at[: len(self.units)].set(self.units)
        scaled = replace(
            ones, weights=(*ones.weights[:-1], ones.weights[-1] * units), biases=(*ones.biases[:-1], units)
        )
        return ravel_pytree(scaled)[0]

    def compute_std_direction(
        self, tangent: Distribution, previous_tangent: Distribution
    ) -> Float[Array, " parameter"]:
        """Return the direction that raises log σ where two steps move a mean alike, and lowers it where they differ.

        The tangents are the changes in the distributions along the unit directions of this step and the previous one.
        """
        shifts, previous_shifts = (get_continuous_part(t).mean / self.stds for t in (tangent, previous_tangent))
        products = (shifts * previous_shifts).mean(axis=0).clip(-1, 1)
        growth = jnp.where(self.is_large, GROWTH_RATE * jnp.sign(products) * jnp.sqrt(jnp.abs(products)), 0)
        # The noise of a growing coordinate would drown the gradient of the others, so they grow with it.
        shared_growth = growth.max() * (self.is_open & (self.relative_stds < self.relative_stds[growth.argmax()]))
        growth = jnp.where(shared_growth > MIN_SHARED_GROWTH, shared_growth, growth)
        zeros = jax.tree.map(jnp.zeros_like, self.network)
        return ravel_pytree(replace(zeros, log_std=zeros.log_std.at[: len(growth)].set(growth)))[0]
