"""The interface of a simulator that is written in JAX."""

import abc
from collections.abc import Mapping
from typing import Any, NamedTuple

import equinox as eqx
import gymnasium as gym
import jax
import numpy as np

REWARD_RESIDUAL_KEY = "reward_residual"
"""The key in `Transition.info` of the part of a reward that float32 cannot hold. It is added in float64."""


class Transition(NamedTuple):
    """The result of one step. `info` holds scalars that can be used as a duration or a measure."""

    state: Any
    reward: jax.Array | np.ndarray | float
    terminated: jax.Array | bool = False
    info: Mapping[str, jax.Array | np.ndarray] | None = None


class CompiledEnv(eqx.Module):
    """A simulator as pure functions of one state, which rpgrad vectorises and compiles.

    It has no time limit and never resets itself. Array fields are inputs of the compiled program.
    Any other field must be hashable or static, and a new value triggers a recompilation.
    """

    @property
    @abc.abstractmethod
    def observation_space(self) -> gym.Space: ...

    @property
    @abc.abstractmethod
    def action_space(self) -> gym.Space: ...

    @abc.abstractmethod
    def reset(self, key: jax.Array) -> Any:
        """Return an initial state, which is any pytree of arrays."""

    @abc.abstractmethod
    def step(self, state: Any, action: Any, key: jax.Array) -> Transition:
        """Return the transition from `state` under `action`, an element of the action space."""

    def observe(self, state: Any) -> Any:
        """Return the observation of `state`, an element of the observation space."""
        return state

    def action_mask(self, state: Any) -> jax.Array | None:
        """Return one boolean for each discrete option, true where `state` allows it, or None if there is no mask."""
        return None

    def is_truncated(self, state: Any) -> jax.Array | bool:
        """Return whether other libraries would truncate an episode in `state`. Only `truncation="end"` applies this."""
        return False

    @property
    def episode_steps(self) -> int | None:
        """The time limit that other libraries apply. It is used only to report a comparable episode return."""
        return None
