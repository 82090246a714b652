"""Action selection within one rollout, as pure functions that JAX can trace."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jaxtyping import PyTree

from rpgrad.policies.distributions import Distribution
from rpgrad.policies.noise import ActionNoise

type DistributionFunction = Callable[[jax.Array], Distribution]
"""A policy with its parameters bound, from a flat observation to the distribution of the action."""


class Actor(Protocol):
    """Selects the actions of one rollout. The samplers keep one state for each rollout in progress."""

    def init_state(self) -> PyTree:
        """Return the state before the first step, as a pytree of arrays."""

    def select_action(
        self, state: PyTree, flat_observation: jax.Array, noise: ActionNoise | None
    ) -> tuple[jax.Array, PyTree]:
        """Return the flat action, in the policy's units, and the next state. Without `noise` it is the mode."""


class FeedForwardActor(NamedTuple):
    """The actor of a policy that depends only on the current observation."""

    compute_distribution: DistributionFunction

    def init_state(self) -> PyTree:
        return ()

    def select_action(
        self, state: PyTree, flat_observation: jax.Array, noise: ActionNoise | None
    ) -> tuple[jax.Array, PyTree]:
        distribution = self.compute_distribution(flat_observation)
        if noise is None:
            return distribution.mode(), state
        return jnp.where(noise.is_deterministic, distribution.mode(), distribution.sample(noise.uniforms)), state


type ActorFactory = Callable[[DistributionFunction], Actor]
