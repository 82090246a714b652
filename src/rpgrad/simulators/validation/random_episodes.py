"""Episodes of random actions in a Gymnasium env, with each returned value checked against the env contract."""

import copy
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from jaxtyping import Float64, Shaped

from rpgrad.simulators.returned_values import (
    EnvContractError,
    check_step_result,
    convert_reward,
    unpack_reset_result,
)
from rpgrad.spaces import MASK_KEY, Layout, Part, Spaces


class Finding(NamedTuple):
    """One contract violation. `kind` is a machine-readable category, and `message` describes the cause and the fix."""

    kind: str
    message: str


class TimeStep(NamedTuple):
    """The result of one call to `reset` or `step`."""

    flat_observation: Float64[np.ndarray, " observation_size"]
    reward: float = 0.0
    terminated: bool = False
    truncated: bool = False


def run_random_episode(env: gym.Env, seed: int, max_steps: int, findings: list[Finding]) -> Iterator[TimeStep]:
    """Yield the reset and up to `max_steps` steps of an episode. Append non-fatal violations to `findings`."""
    observation_layout, action_layout = Layout.from_space(env.observation_space), Layout.from_space(env.action_space)
    action_space = copy.deepcopy(env.action_space)  # seeding must not affect the generator of the env's own space
    action_space.seed(seed)
    observation, info = unpack_reset_result(env.reset(seed=seed))
    reward_and_flags: list[Any] = []
    for step_index in range(max_steps + 1):
        location = f"at step {step_index}" if step_index else "after reset"
        for part in observation_layout.parts:
            _check_observation_part(part, observation, location, findings)
        time_step = TimeStep(observation_layout.flatten(observation, dtype=float), *reward_and_flags)
        yield time_step
        if time_step.terminated or time_step.truncated or step_index == max_steps:
            return
        action = sample_action(action_space, observation_layout, action_layout, observation, info, location)
        observation, *reward_and_flags, info = _unpack_step_result(env.step(action), step_index + 1)


def sample_action(
    action_space: gym.Space,
    observation_layout: Layout,
    action_layout: Layout,
    observation: Any,
    info: Mapping[str, Any],
    location: str,
) -> Any:
    """Return a random action that the mask in `observation` or `info` allows. `location` is for error messages."""
    action = action_space.sample()
    if (mask := get_action_mask(observation, info)) is None or not action_layout.option_counts:
        return action
    spaces = Spaces(observation_layout, action_layout, masked=True)
    try:
        flat_mask = spaces.get_allowed_options(spaces.flatten_observation(observation, mask))
    except ValueError as error:
        raise EnvContractError("mask", f"The action mask {location} is invalid: {error}") from None
    return _resample_discrete_actions(action, action_layout, flat_mask, action_space.np_random, location)


def _unpack_step_result(result: Any, step_index: int) -> tuple[Any, ...]:
    check_step_result(result)
    observation, reward, terminated, truncated, info = result
    if not np.isfinite(reward := convert_reward(reward)):
        raise EnvContractError("non-finite", f"The reward at step {step_index} is {reward}.")
    return observation, reward, bool(terminated), bool(truncated), info


def _check_observation_part(part: Part, observation: Any, location: str, findings: list[Finding]) -> None:
    name = part.format_name("observation")
    try:
        values = np.asarray(part.get_leaf(observation), float)
    except LookupError, TypeError, ValueError:
        message = f"{name} {location} is missing, or its elements are not numbers: {observation!r:.200}"
        raise EnvContractError("space", message) from None
    if values.shape != part.shape:
        finding = Finding("space", f"{name} {location} has the shape {values.shape}, but its space has {part.shape}.")
        if not part.accepts_shape(values.shape):
            raise EnvContractError(*finding)
        findings.append(finding)
    values = values.ravel()
    if not np.isfinite(values).all():
        raise EnvContractError("non-finite", f"{name} {location} contains {values[~np.isfinite(values)][0]}.")
    low, high = part.bounds
    tolerance = 1e-6 * np.abs(values)  # for the float32 rounding of a bound
    is_invalid = (values + tolerance < low) | (values - tolerance > high) | (part.is_integer & (values % 1 != 0))
    for index in np.flatnonzero(is_invalid)[:1]:
        label = f"{name}, coordinate {index}," if part.size > 1 else name
        domain = f"{'whole numbers' if part.is_integer else 'values'} from {low[index]:g} to {high[index]:g}"
        findings.append(Finding("space", f"{label} is {values[index]:g} {location}, but its space contains {domain}."))


def get_action_mask(observation: Any, info: Mapping[str, Any]) -> Any:
    return info.get(MASK_KEY, observation.get(MASK_KEY) if isinstance(observation, Mapping) else None)


def _resample_discrete_actions(
    action: Any, layout: Layout, flat_mask: Shaped[np.ndarray, " option"], rng: np.random.Generator, location: str
) -> Any:
    """Return `action` with each discrete component resampled from the options that `flat_mask` allows."""
    flat_action = layout.flatten(action)
    component_masks = np.split(flat_mask, np.cumsum(layout.option_counts)[:-1])
    for index, component_mask in enumerate(component_masks, layout.continuous_size):
        if not component_mask.any():
            raise EnvContractError(
                "mask", f"The action mask {location} allows no action, although the episode has not ended."
            )
        flat_action[index] = rng.choice(np.flatnonzero(component_mask))
    return layout.unflatten(flat_action)
