"""Gymnasium envs, which are stepped from Python, and their wrappers."""

import math
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import gymnasium as gym

from rpgrad.simulators.returned_values import unpack_reset_result
from rpgrad.spaces import MASK_KEY

_CHECKER_WRAPPERS = (gym.wrappers.OrderEnforcing, gym.wrappers.PassiveEnvChecker)


@dataclass(frozen=True)
class HostEnv:
    """A source of Gymnasium envs.

    Attributes:
        make: returns a new instance or, if `is_borrowed`, the user's instance, which must not be closed.
        variant_count: the number of different functions that `make` calls in turn.
    """

    make: Callable[[], gym.Env]
    is_borrowed: bool = False
    variant_count: int = 1


class _ActionMaskWrapper(gym.Wrapper):
    """Adds the result of the env's `action_masks()` to each `info` that has no mask."""

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        get_attribute = partial(env.get_wrapper_attr, "action_masks")
        self._get_mask = get_attribute if _has_mask_property(env) else get_attribute()

    def reset(self, **keywords: Any) -> tuple[Any, dict[str, Any]]:
        observation, info = unpack_reset_result(self.env.reset(**keywords))
        return observation, self._add_mask(info)

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        return observation, reward, terminated, truncated, info if terminated or truncated else self._add_mask(info)

    def _add_mask(self, info: dict[str, Any]) -> dict[str, Any]:
        return info if MASK_KEY in info else {**info, MASK_KEY: self._get_mask()}


def expose_action_masks(env: gym.Env) -> gym.Env:
    """Return `env`, wrapped if it or an env that it wraps has `action_masks`, as a method or a property."""
    has_masks = _has_mask_property(env) or (
        env.has_wrapper_attr("action_masks") and callable(env.get_wrapper_attr("action_masks"))
    )
    return _ActionMaskWrapper(env) if has_masks and not isinstance(env, _ActionMaskWrapper) else env


def _has_mask_property(env: gym.Env) -> bool:
    """Inspect the classes, since a property may raise before the first reset."""
    layers = (*iter_wrappers(env), env.unwrapped)
    return any(isinstance(getattr(type(layer), "action_masks", None), property) for layer in layers)


def iter_wrappers(env: gym.Env) -> Iterator[gym.Wrapper]:
    while isinstance(env, gym.Wrapper):
        yield env
        env = env.env


def find_time_limits(env: gym.Env) -> list[gym.wrappers.TimeLimit]:
    return [wrapper for wrapper in iter_wrappers(env) if isinstance(wrapper, gym.wrappers.TimeLimit)]


def get_max_episode_steps(env: gym.Env) -> int | None:
    """Return the step at which the TimeLimit wrappers of `env` truncate an episode, or None if it has none."""
    return min((wrapper._max_episode_steps for wrapper in find_time_limits(env)), default=None)


@contextmanager
def disable_time_limits(time_limits: list[gym.wrappers.TimeLimit]) -> Generator[None]:
    """Disable `time_limits` in place, so at any depth of a wrapper stack, and restore them on exit."""
    original_limits = [wrapper._max_episode_steps for wrapper in time_limits]
    for wrapper in time_limits:
        _ = wrapper.spec  # the wrapper caches its limit in `spec` on first access
    for wrapper in time_limits:
        wrapper._max_episode_steps = math.inf  # ty: ignore[invalid-assignment]
    try:
        yield
    finally:
        for wrapper, max_episode_steps in zip(time_limits, original_limits, strict=True):
            wrapper._max_episode_steps = max_episode_steps


def strip_default_wrappers(env: gym.Env, keep_time_limit: bool) -> gym.Env:
    """Return `env` without the outer wrappers that `gymnasium.make` adds, which only add overhead to each step."""
    removable_types = _CHECKER_WRAPPERS if keep_time_limit else (*_CHECKER_WRAPPERS, gym.wrappers.TimeLimit)
    while isinstance(env, gym.Wrapper) and type(env) in removable_types:
        env = env.env
    return env
