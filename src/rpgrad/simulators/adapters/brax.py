"""The adapter for Brax envs. It removes the training wrappers, which truncate episodes and reuse one initial state."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import gymnasium as gym
import jax
import numpy as np
from brax import envs
from brax.envs.wrappers import training
from jaxtyping import PyTree

from rpgrad.envs.compiled import Transition
from rpgrad.errors import InputError
from rpgrad.simulators.adapters.shared import AdaptedEnv, ObservedState, select_scalars
from rpgrad.simulators.arguments import call_builder, raise_if_arguments_given
from rpgrad.simulators.functions import EnvDescription

_DEFAULT_EPISODE_STEPS = 1000
_TRAINING_WRAPPERS = (
    training.AutoResetWrapper,
    training.EpisodeWrapper,
    training.EvalWrapper,
    training.VmapWrapper,
)


class BraxEnv(AdaptedEnv):
    def reset(self, key: jax.Array) -> ObservedState:
        env_state = self.env.reset(key)
        return ObservedState(env_state, env_state.obs)

    def step(self, state: ObservedState, action: jax.Array, key: jax.Array) -> Transition:
        # Brax envs mutate the dicts in the input state, so pass a copy.
        env_state = self.env.step(jax.tree.map(lambda leaf: leaf, state.env_state), action)
        next_state = ObservedState(env_state, env_state.obs)
        return Transition(next_state, env_state.reward, env_state.done != 0, select_scalars(env_state.metrics))


def list_env_ids() -> list[str]:
    return [f"brax/{name}" for name in envs._envs]


def make_env(name: str, arguments: Mapping[str, Any]) -> BraxEnv:
    return adapt_env(call_builder(f"brax/{name}", partial(envs.get_environment, name), arguments), {})


def adapt_env(env: envs.Env, arguments: Mapping[str, Any]) -> BraxEnv:
    name, episode_steps = type(env).__name__, _DEFAULT_EPISODE_STEPS
    raise_if_arguments_given(name, arguments)
    if not isinstance(env, envs.Env):
        raise InputError(f"{name} is not a Brax env. Pass the result of brax.envs.get_environment.")
    # These wrappers delegate unknown attributes, so `getattr` would read those of an inner wrapper.
    while isinstance(env, envs.Wrapper) and type(env) in _TRAINING_WRAPPERS and vars(env).get("action_repeat", 1) == 1:
        episode_steps = vars(env).get("episode_length", episode_steps)
        env = env.env
    _raise_if_training_wrapper_remains(env)
    observation_space = _infer_observation_space(jax.eval_shape(env.reset, jax.random.key(0)).obs)
    action_space = gym.spaces.Box(-1, 1, (env.action_size,))
    return BraxEnv(EnvDescription.from_spaces(observation_space, action_space, episode_steps), env)


def _raise_if_training_wrapper_remains(env: envs.Env) -> None:
    while isinstance(env, envs.Wrapper):
        if isinstance(env, (*_TRAINING_WRAPPERS, training.DomainRandomizationVmapWrapper)):
            raise InputError(
                f"Brax's {type(env).__name__} cannot be taken off this env without changing the task. "
                "Build the env with brax.envs.get_environment, which adds no wrapper."
            )
        env = env.env


def _infer_observation_space(observation: PyTree) -> gym.Space:
    if isinstance(observation, Mapping):
        return gym.spaces.Dict({name: _infer_observation_space(part) for name, part in observation.items()})
    return gym.spaces.Box(-np.inf, np.inf, observation.shape)
