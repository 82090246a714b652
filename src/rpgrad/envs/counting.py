"""The base class of problems whose state is a vector of counts.

A subclass defines its dynamics once, in `advance`, for both the compiled step and the exact table.
"""

import abc
import math
from types import ModuleType

import equinox as eqx
import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int
from numpy.typing import ArrayLike

from rpgrad.envs.compiled import CompiledEnv, Transition
from rpgrad.envs.outcomes import Ids, Outcomes, to_float_array
from rpgrad.envs.ragged_categorical import RaggedCategorical
from rpgrad.envs.tabular import TabularMDP
from rpgrad.errors import InputError
from rpgrad.spaces import MAX_OPTION_COUNT

_MAX_OUTCOME_COUNT = 10_000_000

type Counts = Int[np.ndarray | jax.Array, "*batch count"]
type Indices = Int[np.ndarray | jax.Array, " *batch"]
type Scalar = Float[np.ndarray, ""]


class CountingEnv(CompiledEnv):
    """The state is a vector of counts from 0 to `highest`, initially 0.

    Each step samples one event, from a distribution that depends on neither the state nor the action.
    """

    max_counts: tuple[int, ...] = eqx.field(static=True)
    action_count: int = eqx.field(static=True)
    event_probabilities: Float[np.ndarray, " event"]
    event_distribution: RaggedCategorical

    def __init__(
        self, max_counts: tuple[int, ...], action_count: int, event_weights: Float[np.ndarray, " event"]
    ) -> None:
        if max(max_counts) >= MAX_OPTION_COUNT:
            raise InputError(f"A count in {type(self).__name__} must be at most 2²⁴ − 1, not {max(max_counts):,}.")
        if not event_weights.sum() > 0:
            raise InputError(f"Every rate or probability of {type(self).__name__} is 0.")
        self.max_counts, self.action_count = max_counts, action_count
        self.event_probabilities = event_weights / event_weights.sum()
        self.event_distribution = RaggedCategorical(self.event_probabilities, np.array([len(event_weights)]))

    @abc.abstractmethod
    def advance(self, state: Counts, action: Indices, event: Indices, xp: ModuleType) -> Transition:
        """Return the transition from `state` under `action` and `event`. `xp` is `numpy` or `jax.numpy`."""

    @property
    def observation_space(self) -> gym.spaces.Box:
        return gym.spaces.Box(0, np.array(self.max_counts, np.int32), dtype=np.int32)

    @property
    def action_space(self) -> gym.spaces.Discrete:
        return gym.spaces.Discrete(self.action_count)

    def reset(self, key: jax.Array) -> jax.Array:
        return jnp.zeros(len(self.max_counts), jnp.int32)

    def step(self, state: jax.Array, action: jax.Array, key: jax.Array) -> Transition:
        transition = self.advance(state, jnp.asarray(action), self.event_distribution.sample(0, key), jnp)
        return transition._replace(state=transition.state.astype(jnp.int32))

    def table(self) -> tuple[TabularMDP, Int[np.ndarray, "state count"]]:
        """Return the equivalent `TabularMDP`, and the observation for each of its states."""
        shape = tuple(max_count + 1 for max_count in self.max_counts)
        if math.prod(shape) * self.action_count * len(self.event_probabilities) > _MAX_OUTCOME_COUNT:
            raise InputError(
                f"This {type(self).__name__} is too large for a table: states × actions × events exceeds "
                f"{_MAX_OUTCOME_COUNT:,}. Reduce its size, or train a policy and compare it with rule()."
            )
        observations = np.indices(shape, np.int32).reshape(len(shape), -1).T
        ids = Ids(list(map(tuple, observations.tolist())), range(self.action_count))
        states, events = np.indices((len(observations), len(self.event_probabilities))).reshape(2, -1)
        is_possible = self.event_probabilities[events] > 0
        states, events = states[is_possible], events[is_possible]

        def compute_outcomes(actions: np.ndarray) -> Outcomes:
            transition = self.advance(observations[states], actions, events, np)
            successors = np.ravel_multi_index(transition.state.T, shape)
            return Outcomes(
                states, actions, successors, self.event_probabilities[events], transition.reward
            ).merge_duplicates(ids)

        action_outcomes = [compute_outcomes(np.full_like(states, action)) for action in range(self.action_count)]
        return TabularMDP(Outcomes(*map(np.concatenate, zip(*action_outcomes, strict=True))), ids=ids), observations


def check_non_negative_scalar(name: str, value: ArrayLike) -> Scalar:
    """Validate `value`, and return it as an array, so that a different value requires no recompilation."""
    if (array := check_non_negative_vector(name, value)).size != 1:
        raise InputError(f"{name} must be one number, not {value!r}.")
    return array.reshape(())


def check_non_negative_vector(name: str, values: ArrayLike) -> Float[np.ndarray, " size"]:
    array = np.array(to_float_array(name, values), ndmin=1)
    if array.ndim != 1 or not array.size or not np.all(np.isfinite(array) & (array >= 0)):
        raise InputError(f"{name} must be finite and non-negative, not {values!r}.")
    return array
