"""A compiled env defined by pure `reset` and `step` functions."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Self

import equinox as eqx
import gymnasium as gym
import jax
from jaxtyping import PyTree

from rpgrad.envs.compiled import CompiledEnv, Transition
from rpgrad.errors import InputError, check_count
from rpgrad.spaces import Layout


def compiled_env(
    reset: Callable[[jax.Array], Any],
    step: Callable[[Any, Any, jax.Array], tuple[Any, ...]],
    observation_space: gym.Space,
    action_space: gym.Space,
    observe: Callable[[Any], Any] | None = None,
    action_mask: Callable[[Any], jax.Array] | None = None,
    episode_steps: int | None = None,
) -> CompiledEnv:
    """Create an env from functions that JAX can trace, each written for one unbatched state.

    Args:
        reset: `reset(key)` returns an initial state, which is any pytree of arrays.
        step: `step(state, action, key)` returns `(state, reward, terminated)`, optionally followed by an `info`
            dict of scalars. It neither resets nor applies a time limit.
        observation_space: The Gymnasium space of the observations.
        action_space: The Gymnasium space of the actions that `step` takes.
        observe: `observe(state)` returns the observation. By default the observation is the state.
        action_mask: `action_mask(state)` returns one boolean for each discrete option, true where it is allowed.
        episode_steps: The episode length for which a mean return is reported in addition to the value.
    """
    functions = {"reset": reset, "step": step, "observe": observe, "action_mask": action_mask}
    for name, function in functions.items():
        if not callable(function) and (function is not None or name in ("reset", "step")):
            raise InputError(f"{name} must be a function, not {function!r}.")
    if episode_steps is not None:
        episode_steps = check_count("episode_steps", episode_steps)
    description = EnvDescription.from_spaces(observation_space, action_space, episode_steps)
    return FunctionEnv(description, reset, step, observe, action_mask)


@dataclass(frozen=True)
class EnvDescription:
    """An env's spaces and episode length. Unlike a space it is hashable, so equal envs share compiled programs."""

    observation_space: gym.Space = field(compare=False)
    action_space: gym.Space = field(compare=False)
    episode_steps: int | None
    layouts: tuple[Layout, Layout] = field(repr=False)

    @classmethod
    def from_spaces(cls, observation_space: gym.Space, action_space: gym.Space, episode_steps: int | None) -> Self:
        layouts = Layout.from_space(observation_space), Layout.from_space(action_space)
        return cls(observation_space, action_space, episode_steps, layouts)


class DescribedEnv(CompiledEnv):
    """A compiled env that reads its spaces and episode length from an `EnvDescription`."""

    description: EnvDescription = eqx.field(static=True)

    @property
    def observation_space(self) -> gym.Space:
        return self.description.observation_space

    @property
    def action_space(self) -> gym.Space:
        return self.description.action_space

    @property
    def episode_steps(self) -> int | None:
        return self.description.episode_steps


class FunctionEnv(DescribedEnv):
    """The env that `compiled_env` returns, which delegates to the user's functions."""

    reset_fn: Callable[[jax.Array], PyTree]
    step_fn: Callable[[PyTree, Any, jax.Array], Any]
    observe_fn: Callable[[PyTree], Any] | None
    action_mask_fn: Callable[[PyTree], jax.Array] | None

    def reset(self, key: jax.Array) -> PyTree:
        return self.reset_fn(key)

    def step(self, state: PyTree, action: Any, key: jax.Array) -> Transition:
        result = self.step_fn(state, action, key)
        if not isinstance(result, tuple) or not 2 <= len(result) <= 4:
            actual = f"{len(result)} values" if isinstance(result, tuple) else type(result).__name__
            raise InputError(f"step must return (state, reward, terminated) and optionally info, not {actual}.")
        transition = Transition(*result)
        if not isinstance(transition.info, dict | None):
            raise InputError(
                "The fourth value from step must be an info dict, as in (state, reward, terminated, info), "
                f"not {type(transition.info).__name__}."
            )
        return transition

    def observe(self, state: PyTree) -> Any:
        return state if self.observe_fn is None else self.observe_fn(state)

    def action_mask(self, state: PyTree) -> jax.Array | None:
        return None if self.action_mask_fn is None else self.action_mask_fn(state)
