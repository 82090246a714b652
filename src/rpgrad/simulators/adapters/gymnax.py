"""The adapter for gymnax envs. It calls `reset_env` and `step_env`, which neither auto-reset nor truncate."""

import dataclasses
from collections.abc import Mapping
from functools import partial
from typing import Any

import gymnasium as gym
import gymnax
import jax
import jax.numpy as jnp
from gymnax.environments import environment, spaces
from jaxtyping import PyTree

from rpgrad.envs.compiled import Transition
from rpgrad.errors import InputError
from rpgrad.simulators.adapters.shared import (
    AdaptedEnv,
    ObservedState,
    get_parameter_names,
    override_parameters,
    select_scalars,
)
from rpgrad.simulators.arguments import call_builder, check_argument_names, get_argument_names
from rpgrad.simulators.functions import EnvDescription

_UNLIMITED_STEPS = 2**31 - 1


class GymnaxEnv(AdaptedEnv):
    """Wraps an env whose `terminated` flag excludes the time limit, as in the envs that gymnax provides."""

    params: PyTree

    def reset(self, key: jax.Array) -> ObservedState:
        observation, env_state = self.env.reset_env(key, self.params)
        return ObservedState(env_state, observation)

    def step(self, state: ObservedState, action: Any, key: jax.Array) -> Transition:
        observation, env_state, reward, terminated, info = self.env.step_env(key, state.env_state, action, self.params)
        return Transition(ObservedState(env_state, observation), reward, terminated, select_scalars(info))

    def is_truncated(self, state: ObservedState) -> jax.Array | bool:
        env_state = self._get_gymnax_state(state)
        # gymnax's default reads the state's own clock, which need not start at 0, and which a legacy env may lack.
        has_clock = self.episode_steps is not None and hasattr(env_state, "time")
        return (has_clock or _overrides_truncation(self.env)) and self.env.is_truncated(env_state, self.params)

    def _get_gymnax_state(self, state: ObservedState) -> PyTree:
        return state.env_state


class LegacyGymnaxEnv(GymnaxEnv):
    """Wraps an env that may report its time limit as termination, as those written for gymnax 0.0.9 do.

    Raising the limit from the first step would change any reward or observation that is scaled by it. So each
    step is also computed without the limit, and that result is used once the limit alone has ended an episode.
    """

    def reset(self, key: jax.Array) -> ObservedState:
        observation, env_state = self.env.reset_env(key, self.params)
        return ObservedState((env_state, jnp.array(False)), observation)

    def step(self, state: ObservedState, action: Any, key: jax.Array) -> Transition:
        env_state, is_past_limit = state.env_state
        observation, *limited_result, info = self.env.step_env(key, env_state, action, self.params)
        unlimited_params = dataclasses.replace(self.params, max_steps_in_episode=_UNLIMITED_STEPS)
        _, *unlimited_result, _ = self.env.step_env(key, env_state, action, unlimited_params)
        is_past_limit |= limited_result[-1] != unlimited_result[-1]
        select_result = partial(jnp.where, is_past_limit)
        env_state, reward, terminated = jax.tree.map(select_result, unlimited_result, limited_result)
        next_state = ObservedState((env_state, is_past_limit), observation)
        return Transition(next_state, reward, terminated, select_scalars(info))

    def _get_gymnax_state(self, state: ObservedState) -> PyTree:
        return state.env_state[0]


def list_env_ids() -> list[str]:
    return [f"gymnax/{name}" for name in gymnax.registered_envs]


def make_env(name: str, arguments: Mapping[str, Any]) -> AdaptedEnv:
    """Build the env `name`. Pass its constructor the `arguments` that it declares, and set the rest in `EnvParams`."""
    env_id, factory = f"gymnax/{name}", gymnax.registration._registry[name]
    constructor_names = get_argument_names(factory)
    env = call_builder(env_id, factory, {key: value for key, value in arguments.items() if key in constructor_names})
    check_argument_names(env_id, arguments, [*constructor_names, *get_parameter_names(env.default_params)])
    return adapt_env(env, {key: value for key, value in arguments.items() if key not in constructor_names})


def adapt_env(env: object, arguments: Mapping[str, Any], params: PyTree = None) -> AdaptedEnv:
    if not isinstance(env, environment.Environment):
        raise InputError(
            f"{type(env).__name__} is not an unwrapped gymnax Environment. gymnax's wrappers apply to `step`, "
            "which resets automatically, so give the env inside the wrapper."
        )
    params = override_parameters(env, env.default_params if params is None else params, arguments)
    time_limit = getattr(params, "max_steps_in_episode", None)
    is_library_env = type(env).__module__.startswith("gymnax.")
    # An env that sets no time limit inherits a placeholder of 1, and one with its own truncation need not apply it.
    has_episode_steps = time_limit and (is_library_env or time_limit > 1) and not _overrides_truncation(env)
    description = EnvDescription.from_spaces(
        _convert_space(env.observation_space(params)),
        _convert_space(env.action_space(params)),
        int(time_limit) if has_episode_steps else None,
    )
    env_class = GymnaxEnv if is_library_env or time_limit is None else LegacyGymnaxEnv
    return env_class(description, env, params)


def _overrides_truncation(env: environment.Environment) -> bool:
    return type(env).is_truncated is not environment.Environment.is_truncated


def _convert_space(space: spaces.Space) -> gym.Space:
    """Return the Gymnasium equivalent of `space`. Unlike gymnax's own conversion, this keeps a Dict's key order."""
    if isinstance(space, spaces.Dict):
        return gym.spaces.Dict([(key, _convert_space(child)) for key, child in space.spaces.items()])
    if isinstance(space, spaces.Tuple):
        return gym.spaces.Tuple(list(map(_convert_space, space.spaces)))
    return spaces.gymnax_space_to_gym_space(space)
