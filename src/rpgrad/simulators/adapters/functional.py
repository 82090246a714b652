"""The adapter for Gymnasium's functional envs (`FuncEnv`) that are written in JAX."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from jaxtyping import PyTree

from rpgrad.envs.compiled import Transition
from rpgrad.simulators.adapters.shared import AdaptedEnv, ObservedState, override_parameters, select_scalars
from rpgrad.simulators.functions import EnvDescription

if TYPE_CHECKING:
    from gymnasium.experimental.functional import FuncEnv


class FunctionalEnv(AdaptedEnv):
    """Wraps a `FuncEnv`. As in Gymnasium's own conversion, the functions of one step share a random key.

    `params` is an empty tuple for an env without parameters, whose functions may not accept that argument.
    """

    params: tuple[PyTree, ...]

    def reset(self, key: jax.Array) -> ObservedState:
        env_state = self.env.initial(key, *self.params)
        return ObservedState(env_state, self.env.observation(env_state, key, *self.params))

    def step(self, state: ObservedState, action: Any, key: jax.Array) -> Transition:
        env, env_state = self.env, state.env_state
        next_state = env.transition(env_state, action, key, *self.params)
        # A compiled loop requires fixed shapes, and Gymnasium's CliffWalking turns a scalar into an array.
        reshaped_state = jax.tree.map(lambda new, old: jnp.reshape(new, jnp.shape(old)), next_state, env_state)
        return Transition(
            ObservedState(reshaped_state, env.observation(next_state, key, *self.params)),
            jnp.reshape(env.reward(env_state, action, next_state, key, *self.params), ()),
            jnp.reshape(env.terminal(next_state, key, *self.params), ()),
            select_scalars(env.transition_info(env_state, action, next_state, *self.params)),
        )


def adapt_env(env: FuncEnv, arguments: Mapping[str, Any]) -> FunctionalEnv:
    params = override_parameters(env, getattr(env, "default_params", None), arguments)
    description = EnvDescription.from_spaces(env.observation_space, env.action_space, None)
    return FunctionalEnv(description, env, () if params is None else (params,))
