"""Picklable factories of Gymnasium envs, which can be sent to a worker process."""

import logging
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import cycle
from typing import Any

import gymnasium as gym

from rpgrad.errors import InputError
from rpgrad.simulators import global_rng
from rpgrad.simulators.argument_checkpoint import ArgumentCheckpoint
from rpgrad.simulators.arguments import call_builder
from rpgrad.simulators.host import expose_action_masks
from rpgrad.simulators.working_directory import (
    enter_env_directory,
    get_working_directory,
    preserve_directory,
    record_env_directory,
)

log = logging.getLogger("rpgrad")

_DRAWS_ATTRIBUTE_NAME = "_rpgrad_construction_draws"


class EnvFactory:
    """Each call returns the next of `cached_envs` or, once none is left, what the next of `builders` builds.

    `checkpoint` precedes the first build, and `seed` seeds the global generators for one build.
    """

    def __init__(
        self,
        name: str,
        builders: Sequence[Callable[..., object]],
        arguments: Mapping[str, Any],
        cached_envs: Iterable[gym.Env] = (),
        checkpoint: ArgumentCheckpoint | None = None,
    ) -> None:
        self._name, self._builders, self._arguments = name, builders, arguments
        self.checkpoint = checkpoint or ArgumentCheckpoint(builders, arguments)
        self._builder_cycle = cycle(builders)
        self._cached_envs = list(cached_envs)
        weakref.finalize(self, _close_envs, self._cached_envs)

    def __call__(self, seed: int = 0) -> gym.Env:
        if self._cached_envs and not seed:
            return expose_action_masks(self._cached_envs.pop(0))
        env = build_env(self._name, next(self._builder_cycle), self._arguments, seed)
        if not isinstance(env, gym.Env):
            raise make_invalid_env_error(self._name, env)
        return expose_action_masks(env)

    def __reduce__(self) -> tuple[type, tuple[Any, ...]]:
        return EnvFactory, (self._name, self._builders, self._arguments)  # cached envs may not be picklable

    def close_cached_envs(self) -> None:
        _close_envs(self._cached_envs)


def build_env(name: str, builder: Callable[..., object], arguments: Mapping[str, Any], seed: int = 0) -> object:
    """Return `call_builder(...)`. If the call changes the working directory, that change applies to its env only."""

    def build_and_record_draws(**keywords: Any) -> object:
        with global_rng.preserve_state() as has_drawn:
            env = builder(**keywords)
            if isinstance(env, gym.Env) and has_drawn():
                vars(env.unwrapped)[_DRAWS_ATTRIBUTE_NAME] = global_rng.draw_from_used_generators(seed)
        return env

    initial_directory = get_working_directory()
    with preserve_directory():
        env = call_builder(name, build_and_record_draws, arguments, seed)
        if isinstance(env, gym.Env):
            record_env_directory(env, initial_directory)
    return env


def get_construction_draws(env: gym.Env) -> tuple[float, ...]:
    """Return a number that identifies the final state of each global generator that the constructor of `env` used."""
    return vars(env.unwrapped).get(_DRAWS_ATTRIBUTE_NAME, ())


def close_env(env: gym.Env) -> None:
    """Close `env`. An exception is only logged, since the results that the env produced are valid."""
    try:
        with enter_env_directory(env):
            env.close()
    except (Exception, SystemExit) as error:
        log.warning(f"The close method of {type(env.unwrapped).__name__} raised {type(error).__name__}: {error}")


def make_invalid_env_error(name: str, value: object) -> InputError:
    """Return the error for `value`, which was passed or returned where an env is required."""
    if isinstance(value, gym.vector.VectorEnv) or hasattr(value, "num_envs"):
        return InputError(
            f"{name} is a vector env whose sub-envs cannot be reset separately. Pass the id of a single env, a "
            "function that builds one, or a SyncVectorEnv or AsyncVectorEnv without vector wrappers."
        )
    if "gym" in get_defining_packages(value):
        return InputError(
            f"{name} is written for the old gym package. Derive it from gymnasium.Env, with reset returning "
            "(observation, info) and step returning (observation, reward, terminated, truncated, info)."
        )
    return InputError(
        f"Expected an env from {name}, but got {type(value).__name__}. An env is a gymnasium.Env, a compiled "
        "env, a function or class that returns one, an id such as 'CartPole-v1', or the path of a table."
    )


def get_defining_packages(value: object) -> set[str]:
    """Return the top-level packages that define the class of `value` and its bases, without importing them."""
    return {base.__module__.partition(".")[0] for base in type(value).__mro__}


def _close_envs(envs: list[gym.Env]) -> None:
    while envs:
        close_env(envs.pop())
